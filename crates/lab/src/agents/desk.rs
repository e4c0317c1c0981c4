//! An agent's end of the line: it admits one controller at a time, and ends that one's load when it is gone.
//!
//! A line opens only with a frame that is signed over the nonce which the agent has on offer. That is replaced as the
//! line opens, so nothing that was recorded can open another, here or on an agent that has started anew.

use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::Result;

use super::Control;
use super::duty::{Duty, Keys};
use super::envelope::{self, Nonce, VERSION};
use super::line::{Heard, Line};
use super::wire::{self, Body, Content, LOOK_EVERY, Letter, Wire};
use crate::clock::{Clock, MILLISECOND, Nanos, SECOND};

const IDLE_LOOK_EVERY: Nanos = 100 * MILLISECOND;
const REDIAL_AFTER: Nanos = SECOND;
/// Strangers must not be able to fill the log.
const COMPLAIN_EVERY: Nanos = 10 * SECOND;

/// Dropping it stops the load.
struct Engagement {
    call: Nonce,
    offer: Nonce,
    line: Line,
    orders: Sender<Vec<u8>>,
    answers: Receiver<Vec<u8>>,
}

struct Desk<'d> {
    topic: String,
    keys: &'d Keys,
    is_control_local: bool,
    clock: Clock,
    log: fn(&str),
    offer: Nonce,
    engagement: Option<Engagement>,
    /// It outlasts its engagement while its clients leave.
    duty: Option<JoinHandle<()>>,
    complain_at: Nanos,
}

/// Serves until `is_over`. It fails only if the control broker cannot be reached at first.
pub fn serve(
    name: &str,
    control: &Control,
    keys: &Keys,
    on_ready: impl FnOnce() -> Result<()>,
    log: fn(&str),
    is_over: impl Fn() -> bool,
) -> Result<()> {
    let (clock, topic, offer) = (Clock::start(), wire::from_agent(name), envelope::nonce()?);
    let is_control_local = control.endpoints.iter().all(|endpoint| endpoint.is_loopback());
    let mut desk =
        Desk { topic, keys, is_control_local, clock, log, offer, engagement: None, duty: None, complain_at: 0 };
    let connect = || Wire::connect(control, vec![wire::to_agent(name)], clock);
    let (mut wire, mut redial_at) = (Some(connect()?), 0);
    on_ready()?;
    while !is_over() {
        match wire.as_mut().map(|wire| desk.attend(wire)) {
            Some(Ok(())) => {}
            Some(Err(error)) => {
                log(&format!("The control broker was lost: {error:#}. Any load stops, and the agent dials again."));
                (wire, desk.engagement, redial_at) = (None, None, clock.now() + REDIAL_AFTER);
            }
            None if clock.now() < redial_at => thread::sleep(Duration::from_nanos(IDLE_LOOK_EVERY)),
            None => {
                wire = connect().ok().inspect(|_| log("The control broker is back."));
                redial_at = clock.now() + REDIAL_AFTER;
            }
        }
    }
    if let Some(mut wire) = wire {
        // A controller that misses it gives up after the timeout.
        let _ = desk.leave(&mut wire);
        wire.close();
    }
    desk.duty.map(JoinHandle::join);
    Ok(())
}

impl Desk<'_> {
    fn attend(&mut self, wire: &mut Wire) -> Result<()> {
        for letter in wire.receive(if self.engagement.is_some() { LOOK_EVERY } else { IDLE_LOOK_EVERY })? {
            self.read(letter, wire)?;
        }
        if std::mem::take(&mut wire.unsigned) > 0 {
            self.complain("A message that was not signed with this agent's token was ignored.");
        }
        let Some(Engagement { call, offer, line, answers, .. }) = &mut self.engagement else { return Ok(()) };
        let posted = answers.try_iter().try_for_each(|answer| line.post(&answer));
        while !wire.is_backed_up()
            && let Some(frame) = line.next(self.clock.now())
        {
            wire.send(&self.topic, *call, &Body::Frame(*offer, frame))?;
        }
        let fault = match posted {
            Err(error) => format!("{error:#}"),
            Ok(()) if line.is_dead(self.clock.now()) => "the controller has fallen silent".to_owned(),
            Ok(()) if self.duty.as_ref().is_some_and(JoinHandle::is_finished) => "a thread failed".to_owned(),
            Ok(()) => return Ok(()),
        };
        (self.log)(&format!("Any load stops: {fault}."));
        self.leave(wire)
    }

    fn read(&mut self, Letter { at, call, content, .. }: Letter, wire: &mut Wire) -> Result<()> {
        let is_free = self.engagement.is_none() && self.duty.as_ref().is_none_or(JoinHandle::is_finished);
        let reply = match content {
            Content::OtherVersion(version) => {
                self.complain(&format!("A controller is weir-lab {version}, and this agent is {VERSION}."));
                Body::Busy
            }
            Content::Body(Body::Hello) if is_free => Body::Offer(self.offer),
            Content::Body(Body::Hello) => Body::Busy,
            Content::Body(Body::Offer(_) | Body::Busy) => return Ok(()),
            Content::Body(Body::Frame(offer, frame)) => {
                if is_free && offer == self.offer {
                    self.engage(call, Line::new(frame.timeout, at))?;
                }
                let Some(own) = self.engagement.as_mut().filter(|own| (own.call, own.offer) == (call, offer)) else {
                    return Ok(());
                };
                match own.line.take(frame, at) {
                    // A thread that has failed is noticed where it is waited for.
                    Ok(Some(Heard::Message(order))) => drop(own.orders.send(order)),
                    Ok(Some(Heard::Goodbye)) => self.engagement = None,
                    Ok(_) => {}
                    Err(error) => {
                        (self.log)(&format!("Any load stops: {error:#}."));
                        self.leave(wire)?;
                    }
                }
                return Ok(());
            }
        };
        // The controller asks again.
        if wire.is_backed_up() { Ok(()) } else { wire.send(&self.topic, call, &reply) }
    }

    fn engage(&mut self, call: Nonce, line: Line) -> Result<()> {
        let offer = std::mem::replace(&mut self.offer, envelope::nonce()?);
        let ((orders, ordered), (answerer, answers)) = (mpsc::channel(), mpsc::channel());
        let Self { is_control_local, clock, log, .. } = *self;
        let duty = Duty { keys: self.keys.clone(), is_control_local, clock, log, orders: ordered, answers: answerer };
        self.duty = Some(thread::Builder::new().name("duty".into()).spawn(move || duty.run())?);
        self.engagement = Some(Engagement { call, offer, line, orders, answers });
        Ok(())
    }

    fn leave(&mut self, wire: &mut Wire) -> Result<()> {
        let Some(mut own) = self.engagement.take() else { return Ok(()) };
        wire.send(&self.topic, own.call, &Body::Frame(own.offer, own.line.goodbye()))
    }

    fn complain(&mut self, complaint: &str) {
        if self.clock.now() >= self.complain_at {
            self.complain_at = self.clock.now() + COMPLAIN_EVERY;
            (self.log)(complaint);
        }
    }
}
