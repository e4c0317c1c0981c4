//! The load's share of the timeline. Workers hand in each tick, and it is closed when the last has.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::latency::{Quantiles, Spread};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tick {
    pub sent: u64,
    pub delivered: u64,
    pub bytes_to_broker: u64,
    pub bytes_from_broker: u64,
    pub connected: u64,
    /// Of the busiest worker, from 0 to 1.
    pub busy: f64,
    pub latency_ms: Option<Quantiles>,
    /// Only on an agent, whose ticks are still to be merged with the others'.
    pub latencies: Option<Spread>,
}

pub struct Ticks {
    workers: usize,
    keeps_latencies: bool,
    open: BTreeMap<usize, (usize, Tick, Spread)>,
    pub closed: Vec<Tick>,
}

impl Ticks {
    /// Later ones are left out.
    pub const MOST: usize = 10_000;

    pub fn new(workers: usize) -> Self {
        Self { workers, keeps_latencies: false, open: BTreeMap::new(), closed: Vec::new() }
    }

    pub fn of_agent(workers: usize) -> Self {
        Self { keeps_latencies: true, ..Self::new(workers) }
    }

    /// Each worker hands in every tick, in order.
    pub fn hand_in(&mut self, index: usize, part: &Tick, latencies: &Spread) {
        if index >= Self::MOST {
            return;
        }
        let (parts, tick, spread) = self.open.entry(index).or_default();
        *parts += 1;
        tick.sent += part.sent;
        tick.delivered += part.delivered;
        tick.bytes_to_broker += part.bytes_to_broker;
        tick.bytes_from_broker += part.bytes_from_broker;
        tick.connected += part.connected;
        tick.busy = tick.busy.max(part.busy);
        spread.add(latencies);
        if *parts == self.workers {
            let latencies = self.keeps_latencies.then(|| spread.clone());
            self.closed.push(Tick { latency_ms: spread.quantiles_ms(), latencies, ..tick.clone() });
            self.open.remove(&index);
        }
    }
}
