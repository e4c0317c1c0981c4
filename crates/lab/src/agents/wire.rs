//! The connection to the control broker. Nothing that is not signed gets past it.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use weir_codec::{Packet, Reason, Version};

use super::Control;
use super::envelope::{Nonce, Opened, Token, VERSION};
use super::line::Frame;
use crate::clock::{Clock, MILLISECOND, Nanos, SECOND};
use crate::net::Solo;
use crate::session::preflight::reach;
use crate::{text, trial};

/// How long a message from another thread may wait to be sent.
pub const LOOK_EVERY: Nanos = 5 * MILLISECOND;
/// Three of the connection's pings.
const LONGEST_SILENCE: Nanos = 45 * SECOND;

pub fn to_agent(name: &str) -> String {
    format!("weir-lab/agents/{name}/orders")
}

pub fn from_agent(name: &str) -> String {
    format!("weir-lab/agents/{name}/answers")
}

#[derive(Serialize, Deserialize)]
pub enum Body {
    Hello,
    /// The agent's nonce, which opens one line and is then never good again.
    Offer(Nonce),
    Busy,
    Frame(Nonce, Frame),
}

pub enum Content {
    Body(Body),
    OtherVersion(String),
}

pub struct Letter {
    /// Among the topics that were subscribed to.
    pub topic: usize,
    pub at: Nanos,
    pub call: Nonce,
    pub content: Content,
}

pub struct Wire {
    solo: Solo,
    token: Token,
    clock: Clock,
    topics: Vec<String>,
    heard_at: Nanos,
    /// Messages that the token did not open.
    pub unsigned: u64,
}

impl Wire {
    pub fn connect(control: &Control, topics: Vec<String>, clock: Clock) -> Result<Self> {
        let url = &control.endpoints.first().context("the control broker's host has no address")?.url;
        let connect = || {
            let endpoint = match &control.endpoints[..] {
                [only] => only.clone(),
                several => reach(several, Version::V311)?,
            };
            let mut solo =
                Solo::connect(&endpoint, Version::V311, &format!("lab{}control", trial::new_tag().1), clock)?;
            topics.iter().try_for_each(|topic| subscribe(&mut solo, topic, clock)).map(|()| solo)
        };
        let solo = connect().with_context(|| format!("cannot connect to the control broker {url}"))?;
        Ok(Self { solo, token: control.token.clone(), clock, topics, heard_at: clock.now(), unsigned: 0 })
    }

    pub fn is_backed_up(&self) -> bool {
        self.solo.is_backed_up()
    }

    pub fn send(&mut self, topic: &str, call: Nonce, body: &Body) -> Result<()> {
        self.solo.publish(topic, &self.token.seal(topic, call, &postcard::to_stdvec(body)?)?, false)
    }

    /// Returns as soon as there are any, and after `wait` at the latest.
    pub fn receive(&mut self, wait: Nanos) -> Result<Vec<Letter>> {
        let mut letters = Vec::new();
        self.solo.receive(self.clock.now() + wait, |packet, at| {
            self.heard_at = at;
            let Packet::Publish(publish) = packet else { return Ok(false) };
            let is_named = |topic: &String| publish.topic.is_some_and(|name| name.as_bytes() == topic.as_bytes());
            let Some(topic) = self.topics.iter().position(is_named) else { return Ok(false) };
            let Some(Opened { call, version, body }) = self.token.open(&self.topics[topic], publish.payload) else {
                self.unsigned += 1;
                return Ok(false);
            };
            let content = match postcard::from_bytes(body) {
                _ if version != VERSION => Content::OtherVersion(text::tame(version)),
                Ok(body) => Content::Body(body),
                Err(_) => Content::OtherVersion(format!("another build of {VERSION}")),
            };
            letters.push(Letter { topic, at, call, content });
            Ok(true)
        })?;
        ensure!(self.clock.now() < self.heard_at + LONGEST_SILENCE, "it answers no ping");
        Ok(letters)
    }

    /// To close with something unread would reset the connection, and could destroy the last that was sent.
    pub fn close(mut self) {
        let _ = self.solo.send(Packet::PingReq);
        let _ = self.solo.receive(self.clock.now() + SECOND / 2, |packet, _| Ok(packet == Packet::PingResp));
        self.solo.disconnect();
    }
}

fn subscribe(solo: &mut Solo, topic: &str, clock: Clock) -> Result<()> {
    solo.subscribe(topic)?;
    let is_answered = solo.receive(clock.now() + Solo::PATIENCE, |packet, _| {
        let Packet::SubAck(outcomes) = packet else { return Ok(false) };
        ensure!(!outcomes.reasons.iter().any(|it| Reason(*it).is_failure()), "it refused a subscription to {topic}");
        Ok(true)
    })?;
    ensure!(is_answered, "it did not confirm a subscription to {topic}");
    Ok(())
}
