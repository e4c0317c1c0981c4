//! Those who put a trial's load on the broker: this process's workers, or agents.

use anyhow::Result;

use crate::clock::Nanos;
use crate::load::{Load, Outcome, Progress, Tick};
use crate::results::AgentShare;

pub struct Measured {
    pub outcome: Outcome,
    pub ticks: Vec<Tick>,
    pub threads: usize,
    pub agents: Vec<AgentShare>,
    /// The most by which agents' clocks can have put a latency out.
    pub clock_error: Option<Nanos>,
}

pub trait Loaders {
    /// Returns as soon as there is news, and by `until`.
    fn wait(&mut self, until: Nanos) -> Result<Progress>;

    /// Returns when the load will start, which is `lead` from now at least.
    fn begin(&mut self, lead: Nanos) -> Result<Nanos>;

    fn finish(self) -> Result<Measured>;
}

impl<'scope, 't: 'scope> Loaders for Load<'scope, 't> {
    fn wait(&mut self, until: Nanos) -> Result<Progress> {
        Load::wait(self, until)
    }

    fn begin(&mut self, lead: Nanos) -> Result<Nanos> {
        let origin = self.job.clock.now() + lead;
        self.begin_at(origin);
        Ok(origin)
    }

    fn finish(self) -> Result<Measured> {
        let (job, outcome) = (self.job, self.join()?);
        Ok(Measured { outcome, ticks: job.take_ticks(), threads: job.workers(), agents: Vec::new(), clock_error: None })
    }
}
