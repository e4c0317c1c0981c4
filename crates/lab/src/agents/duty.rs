//! What an agent does for its controller: it checks its share of a trial, and runs it.

use std::sync::atomic::AtomicBool;
use std::sync::mpsc::{Receiver, Sender, TryRecvError};
use std::thread;

use anyhow::{Context, Error, Result, bail, ensure};

use super::protocol::{Answer, Assignment, Order, Task, Work};
use crate::broker::consent;
use crate::clock::{Clock, MILLISECOND, Nanos};
use crate::cores::Cores;
use crate::load::{Brief, Job, Layout, Load, Outcome, Progress, Share, Shares};
use crate::net::{Credentials, Endpoint, TlsFiles, Url};
use crate::session::preflight;
use crate::units::plural;
use crate::watch::Machine;
use crate::{text, trial};

const LOOK_EVERY: Nanos = 10 * MILLISECOND;

/// How the agent's own user lets it into the brokers under test.
#[derive(Clone)]
pub struct Keys {
    pub credentials: Credentials,
    pub tls: TlsFiles,
}

pub struct Duty {
    pub keys: Keys,
    pub is_control_local: bool,
    pub clock: Clock,
    pub log: fn(&str),
    /// It is closed when the controller is gone.
    pub orders: Receiver<Vec<u8>>,
    pub answers: Sender<Vec<u8>>,
}

/// A task that has been found possible.
struct Vetted {
    layout: Layout,
    shares: Shares,
    /// For each URL, the addresses of its host.
    addresses: Vec<Vec<Endpoint>>,
}

fn decode(order: &[u8]) -> Result<Order> {
    postcard::from_bytes(order).context("the controller is of another build")
}

fn reach(addresses: &[Vec<Endpoint>], assignment: &Assignment) -> Result<Vec<Endpoint>> {
    let reach = |(endpoints, url): (&Vec<_>, _)| {
        preflight::reach(endpoints, trial::version_of(&assignment.plan))
            .with_context(|| format!("cannot connect to {url}"))
    };
    addresses.iter().zip(&assignment.urls).map(reach).collect()
}

impl Duty {
    pub fn run(self) {
        for order in &self.orders {
            let answer = decode(&order).and_then(|order| self.obey(order)).unwrap_or_else(|error| {
                let why = text::tame(&format!("{error:#}"));
                (self.log)(&format!("Given up: {why}."));
                Answer::Failed(why)
            });
            let _ = self.answer(&answer);
        }
    }

    fn answer(&self, answer: &Answer) -> Result<()> {
        self.answers.send(postcard::to_stdvec(answer)?).ok().context("the controller has gone")
    }

    fn obey(&self, order: Order) -> Result<Answer> {
        match order {
            Order::Check { task, must_log_in } => {
                let Vetted { addresses, .. } = self.vet(&task)?;
                must_log_in.then(|| reach(&addresses, &task.assignment)).transpose().map(|_| Answer::Fit)
            }
            Order::Prepare { task, offset } => Ok(Answer::Done(Box::new(self.work(&task, offset)?))),
            _ => bail!("an order came for a trial that is over"),
        }
    }

    fn resolve(&self, url: &str, Task { assignment, is_owner, .. }: &Task) -> Result<Vec<Endpoint>> {
        let (mut url, own) = (Url::parse(url).map_err(Error::msg)?, &self.keys.credentials);
        if assignment.needs_login {
            let has_login = own.username.is_some() || own.password.is_some();
            ensure!(has_login, "{url} needs a login, and none is sent to agents: start the agent with --username");
            url.credentials = own.clone();
        }
        let endpoints = Endpoint::resolve(&url, &self.keys.tls)?;
        for endpoint in &endpoints {
            // It would be another broker than the controller means, and one that was never open to other hosts.
            ensure!(
                self.is_control_local || !endpoint.is_loopback(),
                "{url} would be the agent's own host: name the broker by an address that all hosts can reach"
            );
            let objection = consent::objection(endpoint.address.ip(), &assignment.prefix, &assignment.plan);
            objection.filter(|_| !is_owner).map_or(Ok(()), |why| Err(consent::refusal(&url, &why)))?;
        }
        Ok(endpoints)
    }

    fn vet(&self, task: &Task) -> Result<Vetted> {
        let Assignment { plan, urls, prefix, run, .. } = &task.assignment;
        let addresses = urls.iter().map(|url| self.resolve(url, task)).collect::<Result<_>>()?;
        let layout = Layout::new(plan, prefix, run)?;
        let shares = Shares::new(plan, &layout, task.agents);
        preflight::check_room(plan, &layout, Share { of: &shares, agent: task.agent })?;
        Ok(Vetted { layout, shares, addresses })
    }

    fn work(&self, task: &Task, offset: i64) -> Result<Work> {
        let Assignment { plan, prefix, probe_topic, run, tag, seed, .. } = &task.assignment;
        let Vetted { layout, shares, addresses } = &self.vet(task)?;
        let (nodes, cores) = (&reach(addresses, &task.assignment)?, Cores::share(false)?);
        let (share, (threads, may_spin)) =
            (Share { of: shares, agent: task.agent }, trial::threads(plan, &cores, &nodes[0]));
        (self.log)(&format!("Trial {run}: {} on {}.", plural(share.clients(), "client"), nodes[0].url));
        let is_strained = &AtomicBool::new(false);
        let job = Job::new(Brief {
            plan,
            layout,
            share: Some(share),
            run,
            tag: *tag,
            // Samples are merged by lots, which two agents must not draw alike.
            seed: seed.wrapping_add((task.agent as u64) << 32),
            clock: self.clock.set_back(offset),
            nodes,
            far: &nodes[0],
            linked: &[],
            probe_topic,
            prefix,
            is_strained,
            threads,
            may_spin,
        });
        let mut outcome = thread::scope(|scope| self.follow(Load::start(scope, &job)?, &job))?;
        self.hand_in_ticks(&job)?;
        // Threads that share a core can fill it between them.
        outcome.busy = (outcome.busy * (job.workers() as f64 / cores.lab.len() as f64).max(1.0)).min(1.0);
        Ok(Work { outcome, machine: Machine::this(), threads: job.workers() })
    }

    fn hand_in_ticks(&self, job: &Job<'_>) -> Result<()> {
        let ticks = job.take_ticks();
        if ticks.is_empty() { Ok(()) } else { self.answer(&Answer::Ticks(ticks)) }
    }

    fn follow<'scope, 't: 'scope>(&self, mut load: Load<'scope, 't>, job: &Job<'_>) -> Result<Outcome> {
        let (mut reached, mut is_closing) = (Progress::Connecting, false);
        loop {
            let progress = load.wait(job.clock.now() + LOOK_EVERY)?;
            match progress {
                Progress::Ready if progress > reached => self.answer(&Answer::Ready)?,
                Progress::Drained if progress > reached => self.answer(&Answer::Drained)?,
                _ => {}
            }
            reached = progress;
            self.hand_in_ticks(job)?;
            load.take_tallies().map_or(Ok(()), |tallies| self.answer(&Answer::Tallies(tallies)))?;
            match self.orders.try_recv().map(|order| decode(&order)) {
                Err(TryRecvError::Empty) => {}
                Err(TryRecvError::Disconnected) => bail!("the controller has gone, or has ended the trial"),
                Ok(order) => match order? {
                    Order::Begin { origin } => {
                        ensure!(job.clock.now() < origin, "the order to begin came too late to start with the others");
                        load.begin_at(origin);
                    }
                    Order::Close => {
                        is_closing = true;
                        load.close();
                    }
                    Order::Tallies(tallies) => {
                        load.tell(tallies);
                        if is_closing {
                            return load.join();
                        }
                    }
                    Order::Check { .. } | Order::Prepare { .. } => bail!("an order came for a second trial"),
                },
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scenario::{Scenario, Source};

    /// Addresses are only judged. Nothing is dialled.
    fn verdict(url: &str, is_control_local: bool, is_owner: bool) -> String {
        let text = format!("duration = '1s'\nbroker.url = '{url}'\npublishers.rate = 1000");
        let cell = &Scenario::parse(&Source { file: None, text }, "".as_ref(), &[]).unwrap().cells[0];
        let assignment = Assignment::new(cell, &cell.plan, (0, "0", ""), "", 0);
        let (keys, (answers, orders)) =
            (Keys { credentials: Credentials::default(), tls: TlsFiles::default() }, std::sync::mpsc::channel());
        let duty = Duty { keys, is_control_local, clock: Clock::start(), log: |_| {}, orders, answers };
        let task = Task { assignment, agent: 0, agents: 1, is_owner };
        duty.vet(&task).map_or_else(|error| error.to_string(), |_| "fit".to_owned())
    }

    #[test]
    fn an_agent_judges_the_brokers_address_from_where_it_stands() {
        assert_eq!(verdict("127.0.0.1", true, false), "fit");
        assert!(verdict("127.0.0.1", false, true).contains("the agent's own host"));
        assert!(verdict("192.0.2.1", false, false).contains("--i-own-this-broker"));
        assert_eq!(verdict("192.0.2.1", false, true), "fit");
    }
}
