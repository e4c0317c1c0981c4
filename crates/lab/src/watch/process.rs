//! What some processes and their descendants use, the short-lived ones included.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::time::{clock_getcpuclockid, clock_gettime};
use nix::unistd::Pid;
use procfs::process::{Process, Stat};
use serde::{Deserialize, Serialize};

/// CPU time and switches count from some time before the first reading.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    pub cpu_s: f64,
    pub memory_bytes: u64,
    pub switches: u64,
    pub processes: u64,
}

pub struct Tree {
    /// Open handles, which never come to mean other processes of the same numbers.
    roots: Vec<Process>,
    /// Each thread's at the last reading. A thread takes its count with it when it ends.
    switches: HashMap<i32, u64>,
    strangers: HashSet<i32>,
    usage: Usage,
}

/// It counts nanoseconds, where `/proc` counts hundredths of a second.
fn cpu_clock(pid: i32) -> Option<f64> {
    let time = clock_getcpuclockid(Pid::from_raw(pid)).and_then(clock_gettime).ok()?;
    Some(Duration::from(time).as_secs_f64())
}

impl Tree {
    pub fn new(pids: &[i32]) -> Result<Self> {
        let open = |pid: &i32| Process::new(*pid).ok().with_context(|| format!("there is no process {pid}"));
        let roots = BTreeSet::from_iter(pids).into_iter().map(open).collect::<Result<_>>()?;
        Ok(Self { roots, switches: HashMap::new(), strangers: HashSet::new(), usage: Usage::default() })
    }

    fn members(&mut self, roots: Vec<Stat>) -> Vec<Stat> {
        // Not every kernel lists a process's children, so each process is asked for its parent, but a stranger only once.
        let names = std::fs::read_dir("/proc").into_iter().flatten().flatten().map(|entry| entry.file_name());
        let all: HashSet<i32> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
        // A root that descends from another must not count twice.
        let others = all.difference(&self.strangers).filter(|pid| roots.iter().all(|root| root.pid != **pid));
        let others = others.filter_map(|pid| Process::new(*pid).ok()?.stat().ok());
        let (mut others, mut members, mut asked) = (others.collect::<Vec<_>>(), roots, 0);
        while let Some(parent) = members.get(asked).map(|parent| parent.pid) {
            members.extend(others.extract_if(.., |other| other.ppid == parent));
            asked += 1;
        }
        self.strangers.retain(|pid| all.contains(pid));
        self.strangers.extend(others.iter().map(|other| other.pid));
        members
    }

    pub fn read(&mut self) -> Result<Usage> {
        let stat = |root: &Process| {
            let stat = root.stat().ok().filter(|stat| !matches!(stat.state, 'Z' | 'X'));
            stat.with_context(|| format!("the broker's process, {}, has ended", root.pid))
        };
        let members = self.members(self.roots.iter().map(stat).collect::<Result<_>>()?);
        let seconds = |ticks: u64| ticks as f64 / procfs::ticks_per_second() as f64;
        let cpu = |stat: &Stat| {
            let reaped_children = seconds((stat.cutime + stat.cstime).max(0) as u64);
            cpu_clock(stat.pid).unwrap_or(seconds(stat.utime + stat.stime)) + reaped_children
        };
        let threads = members.iter().filter_map(|stat| Process::new(stat.pid).ok()?.tasks().ok()).flatten().flatten();
        let switches: HashMap<i32, u64> = threads
            .filter_map(|thread| {
                let status = thread.status().ok()?;
                Some((thread.tid, status.voluntary_ctxt_switches? + status.nonvoluntary_ctxt_switches?))
            })
            .collect();
        let since = |(thread, now): (&i32, &u64)| now.saturating_sub(self.switches.get(thread).copied().unwrap_or(0));
        self.usage = Usage {
            cpu_s: members.iter().map(cpu).sum::<f64>().max(self.usage.cpu_s),
            memory_bytes: members.iter().map(|stat| stat.rss * procfs::page_size()).sum(),
            switches: self.usage.switches + switches.iter().map(since).sum::<u64>(),
            processes: members.len() as u64,
        };
        self.switches = switches;
        Ok(self.usage)
    }
}
