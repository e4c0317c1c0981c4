//! What a worker's clients share beside the books: the act, the waits, and the turn to dial.

use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use super::Job;
use super::latency::Spread;
use crate::clock::{NEVER, Nanos, Poller, SECOND, seconds};
use crate::net::{Solo, Traffic};
use crate::units::{LONGEST, nanos};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd)]
pub enum Act {
    Connecting,
    Loading,
    /// Only on an agent: its publishers wait for their last answers, and then it waits for the others' tallies.
    Landing,
    Conferring,
    Draining,
    /// Late repeats are still counted.
    Drained,
}

pub struct Site<'t> {
    pub job: &'t Job<'t>,
    pub poller: Poller,
    pub traffic: Rc<Traffic>,
    pub act: Act,
    /// When the load starts, and how long after that it ends.
    pub origin: Nanos,
    pub end: Nanos,
    /// How long to wait without progress for messages, for a handshake, and with a full window.
    pub patience: Nanos,
    pub answer_within: Nanos,
    pub write_off_after: Nanos,
    pub session_secs: u32,
    pub queue: VecDeque<usize>,
    pub handshakes: usize,
    pub connected: u64,
    /// From dialling to CONNACK.
    pub connect_times: Spread,
}

impl<'t> Site<'t> {
    pub fn new(job: &'t Job<'t>) -> io::Result<Self> {
        let plan = job.plan;
        let round_trip = nanos(plan.links.iter().map(|link| link.round_trip(plan.largest_size())).sum());
        let redial = nanos(plan.groups().filter_map(|group| group.reconnect).max().unwrap_or_default());
        Ok(Self {
            job,
            poller: Poller::new()?,
            traffic: Rc::default(),
            act: Act::Connecting,
            origin: NEVER,
            end: plan.duration().map_or(NEVER, |duration| nanos(plan.warmup + duration)),
            patience: nanos(plan.drain) + redial + 4 * round_trip,
            answer_within: Solo::PATIENCE + 8 * round_trip,
            write_off_after: 2 * SECOND + 2 * round_trip,
            // So that what an interrupted run leaves on a broker goes away by itself.
            session_secs: (plan.likely_duration().unwrap_or(LONGEST) + Duration::from_secs(3600)).as_secs() as u32,
            queue: VecDeque::new(),
            handshakes: 0,
            connected: 0,
            connect_times: Spread::default(),
        })
    }

    pub fn describe(&self, now: Nanos) -> String {
        match now.checked_sub(self.origin.saturating_add(nanos(self.job.plan.warmup))) {
            Some(since) => format!("at {:.1} s", seconds(since)),
            None if self.act == Act::Connecting => format!("before the load, with {} connected", self.connected),
            None => "in the warm-up".to_owned(),
        }
    }
}
