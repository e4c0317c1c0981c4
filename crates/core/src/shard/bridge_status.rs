//! What is published about a bridge: Mosquitto's notification, and its branch of `$SYS`.

use std::sync::Arc;

use weir_codec::{Properties, QoS, TopicName};

use super::Shard;
use super::bridges::State;
use crate::message::{Content, Envelope};

const LEAVES: [&str; 5] = ["state", "error", "backlog/messages", "backlog/bytes", "backlog/age"];

impl State {
    fn as_str(self) -> &'static str {
        match self {
            Self::Waiting(_) | Self::Dialling | Self::Greeting(_) => "connecting",
            Self::Dormant => "idle",
            Self::Connected(_) => "connected",
            Self::Stopped => "stopped",
        }
    }
}

impl Shard {
    pub(super) fn announce_state(&mut self, at: usize, is_connected: bool) {
        let (settings, session) = (Arc::clone(&self.bridges[at].settings), self.bridges[at].session);
        let Some(notifications) = &settings.notifications else { return };
        let content = Content {
            envelope: Envelope { is_unbidden: true, ..Envelope::new(QoS::AtLeastOnce, true, self.cx.now, None) },
            topic: TopicName::trusted(notifications.topic.as_bytes()),
            properties: Properties::default(),
            payload: if is_connected { b"1" } else { b"0" },
            source: &[],
        };
        self.publish_unbidden(&content, Some(session));
    }

    /// The age of a backlog on disk is shown once the scribe has found it.
    pub(super) fn refresh_bridges(&mut self) {
        for at in 0..self.bridges.len() {
            if !self.sessions[self.bridges[at].session].find_earliest(&mut self.cx) {
                self.show_bridge(at);
            }
        }
    }

    pub(super) fn show_bridge_state(&mut self, at: usize) {
        let bridge = &self.bridges[at];
        if bridge.shown.first().is_none_or(|shown| shown != bridge.state.as_str()) {
            self.show_bridge(at);
        }
    }

    pub(super) fn show_bridge(&mut self, at: usize) {
        if self.cx.settings().sys_interval.is_some() {
            let (state, backlog) = (self.bridges[at].state, self.sessions[self.bridges[at].session].backlog());
            let age = backlog.since.map_or(0, |since| (self.cx.now - since).as_secs());
            let [messages, bytes, age] = [backlog.messages, backlog.payload_bytes, age].map(|count| count.to_string());
            let error =
                Some(&*self.uplink_of(at).last_error).filter(|error| !error.is_empty()).unwrap_or("none").into();
            self.put_leaves(at, vec![state.as_str().into(), error, messages, bytes, age]);
        }
    }

    pub(super) fn withdraw_bridge(&mut self, at: usize) {
        if !self.bridges[at].shown.is_empty() {
            self.put_leaves(at, vec![String::new(); LEAVES.len()]);
        }
    }

    fn put_leaves(&mut self, at: usize, values: Vec<String>) {
        let (level, shown) = (self.bridges[at].settings.level(), std::mem::take(&mut self.bridges[at].shown));
        for (index, value) in values.iter().enumerate().filter(|(index, value)| shown.get(*index) != Some(value)) {
            self.publish_own(&format!("$SYS/broker/bridge/{level}/{}", LEAVES[index]), value, true);
        }
        self.bridges[at].shown = values;
    }
}
