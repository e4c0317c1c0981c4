//! Reads the broker's figures at the start, at each tick, and where the scored time begins and ends.

use anyhow::Result;

use crate::clock::{Clock, MILLISECOND, NEVER, Nanos};
use crate::load::Ticks;
use crate::scenario::Plan;
use crate::units::nanos;
use crate::watch::{Heard, Listeners, Machine, Reading, Watcher};

/// A reading takes a core from the load for a moment, and messages are due at the same round times as ticks. So each is
/// taken this much before the time that it stands for.
const LEAD: Nanos = 3 * MILLISECOND;

/// Those that are on the timeline. The others' last values are kept too.
pub const SYS_TOPICS: [&str; 13] = [
    "heap/current",
    "clients/connected",
    "clients/active",
    "subscriptions/count",
    "messages/stored",
    "messages/received",
    "messages/sent",
    "publish/messages/received",
    "publish/messages/sent",
    "publish/messages/dropped",
    "load/messages/received/1min",
    "load/messages/sent/1min",
    "disk/used",
];

pub struct Snapshot {
    pub at: Nanos,
    pub is_tick: bool,
    pub reading: Reading,
    pub sys: Vec<Option<f64>>,
}

pub struct Observed {
    pub origin: Nanos,
    /// The end of the warm-up.
    pub zero: Nanos,
    pub snapshots: Vec<Snapshot>,
    pub heard: Heard,
}

pub struct Observer {
    watcher: Watcher,
    listeners: Listeners,
    clock: Clock,
    step: Nanos,
    warmup: Nanos,
    origin: Nanos,
    tick_at: Nanos,
    zero_at: Nanos,
    snapshots: Vec<Snapshot>,
    heard: Heard,
}

impl Observer {
    pub fn new(watcher: Watcher, listeners: Listeners, plan: &Plan, clock: Clock) -> Self {
        let (step, warmup) = (nanos(plan.sample), nanos(plan.warmup));
        Self {
            watcher,
            listeners,
            clock,
            step,
            warmup,
            origin: NEVER,
            tick_at: NEVER,
            zero_at: NEVER,
            snapshots: Vec::new(),
            heard: Heard::default(),
        }
    }

    pub fn start(&mut self, origin: Nanos) {
        (self.origin, self.tick_at, self.zero_at) = (origin, origin, origin + self.warmup);
    }

    pub fn next_at(&self) -> Nanos {
        self.tick_at.min(self.zero_at) - LEAD
    }

    pub fn catch_up(&mut self) -> Result<()> {
        while self.next_at() <= self.clock.now() {
            let at = self.next_at() + LEAD;
            self.snap(at == self.tick_at, LEAD)?;
            if at == self.tick_at {
                self.tick_at = if self.snapshots.len() > Ticks::MOST { NEVER } else { at + self.step };
            }
            if at == self.zero_at {
                self.zero_at = NEVER;
            }
        }
        Ok(())
    }

    pub fn mark(&mut self) -> Result<()> {
        self.snap(false, 0)
    }

    /// Ends the last, short tick, and takes `$SYS` as it stands before the clients leave.
    pub fn close(&mut self) -> Result<()> {
        self.catch_up()?;
        self.heard = self.listeners.heard();
        self.snap(self.tick_at < NEVER, 0)
    }

    fn snap(&mut self, is_tick: bool, lead: Nanos) -> Result<()> {
        let at = (self.clock.now() + lead).max(self.snapshots.last().map_or(0, |last| last.at));
        let reading = self.watcher.read()?;
        self.snapshots.push(Snapshot { at, is_tick, reading, sys: self.listeners.sys_numbers(&SYS_TOPICS) });
        Ok(())
    }

    pub fn machine(&self) -> Option<Machine> {
        if let Watcher::Remote(client) = &self.watcher { Some(client.machine.clone()) } else { None }
    }

    pub fn finish(self) -> Observed {
        Observed { origin: self.origin, zero: self.origin + self.warmup, heard: self.heard, snapshots: self.snapshots }
    }
}
