//! The load: clients that send on time and account for every message.
//!
//! Clients that share a topic are on one worker thread, so a subscriber's books and its publishers' are the same.
//! An agent runs only its [`Share`] of the clients, and tallies from the others make its books whole.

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
mod shares;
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
pub use ledger::StreamTally;
pub use outcome::{ListedFlow, Outcome};
pub use ranges::Ranges;
pub use shares::{Share, Shares};
pub use stamp::STAMP_BYTES;
pub use ticks::{Tick, Ticks};

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::Duration;

use anyhow::{Error, Result};

use crate::clock::{Clock, NEVER, Nanos};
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
    /// None for all of the layout's clients.
    pub share: Option<Share<'t>>,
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
    /// For each stream's number, its place among the parts' streams.
    places: Vec<u32>,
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
        let Brief { plan, layout, share, .. } = brief;
        let parts = layout.split(&share.map_or_else(|| layout.whole(), |share| share.cast(layout)), brief.threads);
        let mut places = vec![u32::MAX; layout.publishers.last().map_or(0, |last| last.streams.end)];
        let numbers =
            parts.iter().flat_map(|part| &part.publishers).flat_map(|at| layout.publishers[*at].streams.clone());
        numbers.zip(0..).for_each(|(number, place)| places[number] = place);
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
            ticks: Mutex::new(if share.is_some() { Ticks::of_agent(parts.len()) } else { Ticks::new(parts.len()) }),
            places,
            parts,
            brief,
        }
    }

    fn streams_of(&self, part: &Part) -> usize {
        part.publishers.iter().map(|at| self.layout.publishers[*at].streams.len()).sum()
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
    Tallies(Vec<StreamTally>),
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
    pub job: &'t Job<'t>,
    workers: Vec<ScopedJoinHandle<'scope, Option<Outcome>>>,
    reports: Receiver<Report>,
    /// How many are ready, loaded and drained.
    reached: [usize; 3],
    /// Those that workers have handed in, and the ways to tell them the other agents'.
    tallies: Vec<Vec<StreamTally>>,
    tellers: Vec<Sender<Arc<[StreamTally]>>>,
}

impl<'scope, 't: 'scope> Load<'scope, 't> {
    pub fn start(scope: &'scope Scope<'scope, '_>, job: &'t Job<'t>) -> Result<Self> {
        let (sender, reports) = mpsc::channel();
        let mut load =
            Self { job, workers: Vec::new(), reports, reached: [0; 3], tallies: Vec::new(), tellers: Vec::new() };
        let mut first_stream = 0;
        for part in &job.parts {
            let (sender, (teller, told)) = (sender.clone(), mpsc::channel());
            load.tellers.push(teller);
            let work = move || {
                let outcome = Worker::new(job, part, first_stream, sender.clone(), told).and_then(Worker::run);
                outcome.map_err(|error| sender.send(Report::Failed(error))).ok()
            };
            load.workers.push(thread::Builder::new().name("load".into()).spawn_scoped(scope, work)?);
            first_stream += job.streams_of(part);
        }
        Ok(load)
    }

    /// Returns as soon as a worker has news, and by `until`.
    pub fn wait(&mut self, until: Nanos) -> Result<Progress> {
        match self.reports.recv_timeout(Duration::from_nanos(until.saturating_sub(self.job.clock.now()))) {
            Ok(Report::Ready) => self.reached[0] += 1,
            Ok(Report::Loaded) => self.reached[1] += 1,
            Ok(Report::Drained) => self.reached[2] += 1,
            Ok(Report::Tallies(tallies)) => self.tallies.push(tallies),
            Ok(Report::Failed(error)) => return Err(error),
            Err(_) => {
                anyhow::ensure!(!self.workers.iter().any(ScopedJoinHandle::is_finished), "a thread of the lab failed")
            }
        }
        let stages = self.reached.iter().take_while(|reached| **reached == self.workers.len()).count();
        Ok([Progress::Connecting, Progress::Ready, Progress::Loaded, Progress::Drained][stages])
    }

    pub fn begin_at(&self, origin: Nanos) {
        self.job.origin.store(origin, Relaxed);
    }

    /// An agent's workers hand them in when they have sent all, and again when they are closed. Each time they wait
    /// for [`Self::tell`].
    pub fn take_tallies(&mut self) -> Option<Vec<StreamTally>> {
        (self.tallies.len() == self.workers.len()).then(|| self.tallies.drain(..).flatten().collect())
    }

    pub fn tell(&self, tallies: Vec<StreamTally>) {
        let tallies = Arc::from(tallies);
        // A worker that has failed has reported it.
        self.tellers.iter().for_each(|teller| drop(teller.send(Arc::clone(&tallies))));
    }

    pub fn close(&self) {
        self.job.is_closing.store(true, Relaxed);
    }

    pub fn join(mut self) -> Result<Outcome> {
        self.close();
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
