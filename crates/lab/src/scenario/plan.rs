//! What one cell does. Times count from the end of the warm-up.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use weir_codec::{QoS, Version};

use super::levels;
use crate::link::Faults;
use crate::net::Scheme;

/// Agents are sent all of it but what only their controller can do.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    pub warmup: Duration,
    /// Empty where the run ends when every publisher has sent its `count`.
    pub phases: Vec<Phase>,
    /// How long to wait without progress before what is missing counts as lost.
    pub drain: Duration,
    pub sample: Duration,
    pub threads: Option<usize>,
    pub publishers: Vec<Publishers>,
    pub subscribers: Vec<Subscribers>,
    #[serde(skip)]
    pub links: Vec<Faults>,
    #[serde(skip)]
    pub far: Option<Far>,
    /// After the last message that is owed, so that a repeat of it is seen.
    pub linger: Duration,
    pub filler: Filler,
    #[serde(skip)]
    pub sides: Sides,
}

/// What follows the stamp in a payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Filler {
    Random,
    Hex,
    Latin1,
    Utf8,
    Utf32,
}

/// What goes on beside the load.
#[derive(Clone, Debug, Default)]
pub struct Sides {
    pub pings: u32,
    pub board: Option<Board>,
    pub sensor: Option<Sensor>,
    pub malformed_per_s: Option<f64>,
    pub has_trace: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Board {
    Own,
    External,
}

#[derive(Clone, Copy, Debug)]
pub struct Sensor {
    pub interval: Duration,
    pub count: u64,
}

/// A second broker of the same make, for the first to bridge to.
#[derive(Clone, Debug)]
pub struct Far {
    pub config: Vec<String>,
    pub link: Option<usize>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Phase {
    pub name: String,
    pub duration: Duration,
    /// By the name of a group of publishers.
    pub rates: Vec<(String, f64)>,
    pub offline: Vec<String>,
}

/// What publishers and subscribers have in common.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Group {
    pub name: String,
    pub clients: usize,
    #[serde(with = "levels::VersionName")]
    pub version: Version,
    /// With `{run}`, `{n}` for the topic's number and `{i}` for the client's.
    pub topic: String,
    pub topics: usize,
    pub persistent: bool,
    pub keepalive_secs: u16,
    pub start: Duration,
    pub ramp: Duration,
    pub stay: Option<Duration>,
    pub away: Duration,
    /// The pause before dialling again. Without one, a lost connection makes the trial invalid.
    pub reconnect: Option<Duration>,
    pub link: Option<usize>,
    pub is_far: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Rate {
    /// For each publisher.
    PerSecond(f64),
    Max,
    Search,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Publishers {
    pub group: Group,
    /// Each message takes one of these at random.
    #[serde(with = "levels::list")]
    pub qos: Vec<QoS>,
    pub size: usize,
    pub rate: Rate,
    pub window: u64,
    pub inflight: u16,
    pub count: Option<u64>,
    pub per_connection: Option<u64>,
    pub retain: bool,
    /// It holds back while `$SYS/broker/status` says anything but `ok`.
    pub heeds_status: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Subscribers {
    pub group: Group,
    #[serde(with = "levels::QoSName")]
    pub qos: QoS,
    pub share: Option<String>,
    /// What a bridge or a board has put between the broker's prefix and the topics by the time that they reach it.
    pub remapped: String,
}

/// How the lab sets up a broker that it starts.
#[derive(Clone, Debug)]
pub struct Setup {
    pub transport: Scheme,
    pub mutual_tls: bool,
    pub config: Vec<String>,
    pub pin: bool,
}

impl Plan {
    /// Without the warm-up.
    pub fn duration(&self) -> Option<Duration> {
        (!self.phases.is_empty()).then(|| self.phases.iter().map(|phase| phase.duration).sum())
    }

    /// With the warm-up. It is unknown for a count at the highest rate.
    pub fn likely_duration(&self) -> Option<Duration> {
        let sending = |publishers: &Publishers| match (publishers.count, publishers.rate) {
            (Some(count), Rate::PerSecond(rate)) => {
                let sending = Duration::try_from_secs_f64(count as f64 / rate).ok()?;
                sending.checked_add(publishers.group.start + publishers.group.ramp)
            }
            _ => None,
        };
        let longest = || self.publishers.iter().try_fold(Duration::ZERO, |most, group| Some(most.max(sending(group)?)));
        self.duration().or_else(longest)?.checked_add(self.warmup)
    }

    pub fn groups(&self) -> impl Iterator<Item = &Group> + Clone {
        self.publishers.iter().map(|role| &role.group).chain(self.subscribers.iter().map(|role| &role.group))
    }

    pub fn leads_far(&self, link: usize) -> bool {
        self.far.as_ref().is_some_and(|far| far.link == Some(link))
            || self.groups().any(|group| group.is_far && group.link == Some(link))
    }

    pub fn clients(&self) -> usize {
        self.groups().map(|group| group.clients).sum()
    }

    pub fn largest_size(&self) -> usize {
        self.publishers.iter().map(|publishers| publishers.size).max().unwrap_or(0)
    }

    /// Whether its clients disconnect on purpose before the end.
    pub fn leaves(&self, group: &Group) -> bool {
        let is_offline = |phase: &Phase| phase.offline.contains(&group.name);
        group.stay.is_some() || self.phases.iter().skip_while(|phase| is_offline(phase)).any(is_offline)
    }

    pub fn with_searched_rate(&self, rate: f64) -> Self {
        let mut plan = self.clone();
        for publishers in plan.publishers.iter_mut().filter(|publishers| publishers.rate == Rate::Search) {
            publishers.rate = Rate::PerSecond(rate);
        }
        plan
    }
}

impl Group {
    /// Clients share the topics round the ring; where topics are more, each client takes several.
    pub fn topic_numbers(&self, client: usize) -> impl ExactSizeIterator<Item = usize> + use<> {
        let first = client.checked_rem(self.topics).unwrap_or(0);
        (first..self.topics).step_by(self.clients.max(1))
    }

    pub fn name_of(&self, client: usize) -> String {
        format!("{} {client}", self.name)
    }

    pub fn topic_of(&self, run: &str, client: usize, number: usize) -> String {
        self.topic.replace("{run}", run).replace("{i}", &client.to_string()).replace("{n}", &number.to_string())
    }
}
