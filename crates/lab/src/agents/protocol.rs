//! What a controller and an agent say to each other. No order can name a file or a command, or carry a secret.

use serde::{Deserialize, Serialize};

use crate::broker::{Place, Remote};
use crate::clock::Nanos;
use crate::load::{Outcome, StreamTally, Tick};
use crate::scenario::{Cell, Plan};
use crate::watch::Machine;

/// What all agents are told of a trial. Each works out the same layout and shares from it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Assignment {
    pub(super) plan: Plan,
    pub(super) urls: Vec<String>,
    /// The agent then gives its own.
    pub(super) needs_login: bool,
    pub(super) prefix: String,
    pub(super) probe_topic: String,
    pub(super) run: String,
    pub(super) tag: u32,
    pub(super) seed: u64,
}

impl Assignment {
    pub fn new(cell: &Cell, plan: &Plan, (tag, run, prefix): (u32, &str, &str), probe_topic: &str, seed: u64) -> Self {
        let Place::Remote(remote) = &cell.broker.place else { unreachable!("spawned brokers are refused before") };
        let credentials = &cell.broker.credentials;
        Self {
            plan: plan.clone(),
            urls: Remote::urls(remote).map(ToString::to_string).collect(),
            needs_login: credentials.username.is_some() || credentials.password.is_some(),
            prefix: prefix.to_owned(),
            probe_topic: probe_topic.to_owned(),
            run: run.to_owned(),
            tag,
            seed,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Task {
    pub assignment: Assignment,
    pub agent: usize,
    pub agents: usize,
    pub is_owner: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Whether it could run this. With `must_log_in`, it tries the broker too.
    Check {
        task: Box<Task>,
        must_log_in: bool,
    },
    /// Connect the clients. `offset` is how far its clock is ahead; all times from here on are the controller's.
    Prepare {
        task: Box<Task>,
        offset: i64,
    },
    Begin {
        origin: Nanos,
    },
    /// From the other agents: once for the drain, and once more to close the books.
    Tallies(Vec<StreamTally>),
    Close,
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    Fit,
    Ready,
    Ticks(Vec<Tick>),
    /// Once when it has sent all, and once more when its clients have left.
    Tallies(Vec<StreamTally>),
    Drained,
    Done(Box<Work>),
    Failed(String),
}

#[derive(Serialize, Deserialize)]
pub struct Work {
    pub outcome: Outcome,
    pub machine: Machine,
    pub threads: usize,
}
