//! The load: clients that send on time and account for every message.
//!
//! Clients that share a topic are on one worker thread, so a subscriber's books and its publishers' are the same.

mod books;
mod client;
mod counts;
mod flights;
mod flow;
mod latency;
mod layout;
mod ledger;
mod meter;
mod outcome;
mod publisher;
mod ranges;
mod recorder;
mod roster;
mod site;
mod stamp;
mod subscriber;
mod ticks;
mod timetable;
mod worker;

pub use counts::Counts;
pub use flow::{Flow, Intervals};
pub use latency::{Quantiles, Sample, Spread};
pub use layout::Layout;
pub use outcome::{ListedFlow, Outcome};
pub use ranges::Ranges;
pub use stamp::STAMP_BYTES;
pub use ticks::{Tick, Ticks};

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver};
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::Duration;

use anyhow::{Error, Result};

use crate::clock::{Clock, MILLISECOND, NEVER, Nanos};
use crate::net::Endpoint;
use crate::scenario::{Plan, Publishers, Rate};
use layout::Part;
use stamp::Payloads;
use timetable::{Pace, Presence};
use worker::Worker;

/// Within the 23 letters and digits that every broker must take. `group` counts publishers' groups first.
pub fn client_id(run: &str, group: usize, index: usize) -> String {
    format!("lab{run}g{group}c{index}")
}

/// What a trial's load is to do, and where.
pub struct Brief<'t> {
    pub plan: &'t Plan,
    pub layout: &'t Layout,
    /// In topics and client identifiers, and, as a number, in payloads.
    pub run: &'t str,
    pub tag: u32,
    pub seed: u64,
    pub clock: Clock,
    /// The broker's addresses.
    pub nodes: &'t [Endpoint],
    /// The first of them, if there is no far broker.
    pub far: &'t Endpoint,
    /// One for each of the plan's links.
    pub linked: &'t [Endpoint],
    pub probe_topic: &'t str,
    /// What the broker's topics start with.
    pub prefix: &'t str,
    /// Its status is not `ok`.
    pub is_strained: &'t AtomicBool,
    pub threads: usize,
    /// Whether workers have cores to themselves.
    pub may_spin: bool,
}

/// What the workers share.
pub struct Job<'t> {
    brief: Brief<'t>,
    parts: Vec<Part>,
    payloads: Payloads,
    presences: Vec<Presence>,
    paces: Vec<Option<Pace>>,
    origin: AtomicU64,
    is_closing: AtomicBool,
    ticks: Mutex<Ticks>,
}

impl<'t> std::ops::Deref for Job<'t> {
    type Target = Brief<'t>;

    fn deref(&self) -> &Brief<'t> {
        &self.brief
    }
}

impl<'t> Job<'t> {
    pub fn new(brief: Brief<'t>) -> Self {
        let (plan, parts) = (brief.plan, brief.layout.split(brief.threads));
        let pace = |role: &Publishers| match role.rate {
            Rate::PerSecond(rate) => Some(Pace::new(plan, &role.group, rate)),
            Rate::Max | Rate::Search => None,
        };
        Self {
            payloads: Payloads::new(brief.tag, plan.largest_size(), plan.filler),
            presences: plan.groups().map(|group| Presence::new(plan, group)).collect(),
            paces: plan.publishers.iter().map(pace).collect(),
            origin: AtomicU64::new(NEVER),
            is_closing: AtomicBool::new(false),
            ticks: Mutex::new(Ticks::new(parts.len())),
            parts,
            brief,
        }
    }

    fn streams_of(&self, publishers: impl Iterator<Item = usize>) -> usize {
        let members = publishers.map(|at| &self.layout.publishers[at]);
        members.map(|member| member.topics.len() * self.plan.publishers[member.group].qos.len()).sum()
    }

    pub fn workers(&self) -> usize {
        self.parts.len()
    }

    pub fn take_ticks(&self) -> Vec<Tick> {
        std::mem::take(&mut self.ticks.lock().expect("no worker panics").closed)
    }
}

enum Report {
    Ready,
    Loaded,
    Drained,
    Failed(Error),
}

/// How far the slowest worker has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd)]
pub enum Progress {
    Connecting,
    Ready,
    Loaded,
    Drained,
}

/// The running workers. They stop when it is dropped.
pub struct Load<'scope, 't> {
    job: &'t Job<'t>,
    workers: Vec<ScopedJoinHandle<'scope, Option<Outcome>>>,
    reports: Receiver<Report>,
    /// How many are ready, loaded and drained.
    reached: [usize; 3],
}

impl<'scope, 't: 'scope> Load<'scope, 't> {
    pub fn start(scope: &'scope Scope<'scope, '_>, job: &'t Job<'t>) -> Result<Self> {
        let (sender, reports) = mpsc::channel();
        let (mut load, mut first_stream) = (Self { job, workers: Vec::new(), reports, reached: [0; 3] }, 0);
        for part in &job.parts {
            let sender = sender.clone();
            let work = move || {
                let outcome = Worker::new(job, part, first_stream, sender.clone()).and_then(Worker::run);
                outcome.map_err(|error| sender.send(Report::Failed(error))).ok()
            };
            load.workers.push(thread::Builder::new().name("load".into()).spawn_scoped(scope, work)?);
            first_stream += job.streams_of(part.publishers.iter().copied());
        }
        Ok(load)
    }

    /// Returns as soon as a worker has news, and by `until`.
    pub fn wait(&mut self, until: Nanos) -> Result<Progress> {
        match self.reports.recv_timeout(Duration::from_nanos(until.saturating_sub(self.job.clock.now()))) {
            Ok(Report::Ready) => self.reached[0] += 1,
            Ok(Report::Loaded) => self.reached[1] += 1,
            Ok(Report::Drained) => self.reached[2] += 1,
            Ok(Report::Failed(error)) => return Err(error),
            Err(_) => {
                anyhow::ensure!(!self.workers.iter().any(ScopedJoinHandle::is_finished), "a thread of the lab failed")
            }
        }
        let stages = self.reached.iter().take_while(|reached| **reached == self.workers.len()).count();
        Ok([Progress::Connecting, Progress::Ready, Progress::Loaded, Progress::Drained][stages])
    }

    /// Returns when the load will start: soon, but late enough for every worker to have set its timers.
    pub fn begin(&self) -> Nanos {
        let origin = self.job.clock.now() + 30 * MILLISECOND + 2_000 * self.job.plan.clients() as Nanos;
        self.job.origin.store(origin, Relaxed);
        origin
    }

    pub fn finish(mut self) -> Result<Outcome> {
        self.job.is_closing.store(true, Relaxed);
        let mut total = Outcome::default();
        for worker in std::mem::take(&mut self.workers) {
            worker.join().expect("no worker panics").into_iter().for_each(|outcome| total.add(outcome));
        }
        match self
            .reports
            .try_iter()
            .find_map(|report| if let Report::Failed(error) = report { Some(error) } else { None })
        {
            Some(error) => Err(error),
            None => Ok(total),
        }
    }
}

impl Drop for Load<'_, '_> {
    fn drop(&mut self) {
        self.job.is_closing.store(true, Relaxed);
    }
}
