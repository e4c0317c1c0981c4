//! Keeps a broker that the lab starts and the load on different cores, so that neither waits for the other.

use anyhow::{Context, Result};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

const THIS_THREAD: Pid = Pid::from_raw(0);

/// While it lives, this thread and those it starts keep to the lab's cores.
pub struct Cores {
    all: Vec<usize>,
    pub broker: Vec<usize>,
    pub lab: Vec<usize>,
}

fn keep_to(cores: &[usize]) -> Result<()> {
    let mut set = CpuSet::new();
    cores.iter().try_for_each(|core| set.set(*core))?;
    sched_setaffinity(THIS_THREAD, &set).context("cannot choose cores; try without `pin`")
}

impl Cores {
    pub fn share(is_split: bool) -> Result<Self> {
        let allowed = sched_getaffinity(THIS_THREAD)?;
        let all: Vec<usize> = (0..CpuSet::count()).filter(|core| allowed.is_set(*core) == Ok(true)).collect();
        let (broker, lab) = if is_split && all.len() > 1 { all.split_at(all.len() / 2) } else { (&all[..], &all[..]) };
        let cores = Self { broker: broker.to_vec(), lab: lab.to_vec(), all };
        if cores.is_split() {
            keep_to(&cores.lab)?;
        }
        Ok(cores)
    }

    pub fn is_split(&self) -> bool {
        self.lab != self.all
    }

    /// A process that `start` starts inherits the broker's cores.
    pub fn for_broker<T>(&self, start: impl FnOnce() -> T) -> Result<T> {
        if !self.is_split() {
            return Ok(start());
        }
        keep_to(&self.broker)?;
        let started = start();
        keep_to(&self.lab).map(|()| started)
    }
}

impl Drop for Cores {
    fn drop(&mut self) {
        // It was allowed before.
        let _ = keep_to(&self.all);
    }
}
