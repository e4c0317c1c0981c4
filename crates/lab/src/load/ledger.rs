//! Which messages were sent, which each subscriber is owed, and which it got.
//!
//! A stream is one publisher's messages on one topic at one QoS: the unit whose order MQTT keeps. An account is what
//! one subscriber, or one share, is owed of a stream. Loss is what is left on the accounts at the end.
//!
//! An account is kept where its subscriber is. If the publisher is on another agent, the stream here stands in for
//! its own, and learns from a tally what became of the messages.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use weir_codec::QoS;

use super::flow::Flow;
use super::ranges::{Ranges, minus, size};

/// Over all of a trial's sets, some 150 MB. A trial that needs more is invalid.
pub const MOST_HOLES: usize = 4_000_000;

#[derive(Default)]
pub struct Stream<'t> {
    /// What its stamps say: its place among all of the trial's streams.
    pub number: usize,
    /// Its place among the worker's clients, unless it is `elsewhere`.
    pub publisher: usize,
    pub elsewhere: Option<Box<Elsewhere>>,
    /// A bit for each other agent that reads it.
    pub other_readers: u64,
    pub topic: usize,
    pub topic_name: &'t str,
    pub qos: QoS,
    pub size: usize,
    pub retain: bool,
    /// A PUBLISH up to its payload, and where its packet identifier is in that.
    pub head: Box<[u8]>,
    pub packet_id_at: usize,
    /// The next sequence number.
    pub sent: u64,
    pub acknowledged: Ranges,
    pub refused: Ranges,
    /// Still in the lab when their connection ended.
    pub stranded: Ranges,
    pub flows: Range<usize>,
    pub accounts: Range<usize>,
    /// For a publisher with a window: how far its readers have come, and whether that needs a new look.
    pub window: Option<u64>,
    pub floor: u64,
    pub is_stirred: bool,
}

/// What is known beforehand of a publisher on another agent.
pub struct Elsewhere {
    pub publisher: String,
    pub planned: u64,
}

/// What a publisher's agent tells its subscribers' of one stream.
#[derive(Clone, Serialize, Deserialize)]
pub struct StreamTally {
    number: usize,
    readers: u64,
    sent: u64,
    acknowledged: Ranges,
    refused: Ranges,
    stranded: Ranges,
}

impl StreamTally {
    pub fn is_read_by(&self, agent: usize) -> bool {
        self.readers >> agent & 1 == 1
    }
}

#[derive(Default)]
pub struct Account {
    pub received: Ranges,
    /// Stints that are over, and the start of the one that is not.
    owed: Ranges,
    owed_from: Option<u64>,
    online: u32,
    pub is_shared: bool,
    /// Whether the broker must keep its messages while it is offline.
    pub is_kept: bool,
    /// How many of the stream's messages no longer hold its publisher's window.
    pub position: u64,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Balance {
    pub expected: u64,
    pub lost: u64,
    pub lost_acknowledged: u64,
    pub gaps: u64,
    pub unowed: u64,
}

impl Stream<'_> {
    #[inline]
    pub fn may_have_sent(&self, sequence: u64) -> bool {
        sequence < self.sent || self.elsewhere.as_ref().is_some_and(|elsewhere| sequence < elsewhere.planned)
    }

    /// One that was sent again, and answered, was written after all.
    pub fn unwritten(&self) -> impl Iterator<Item = Range<u64>> + Clone {
        minus(minus(self.stranded.iter(), self.acknowledged.iter()), self.refused.iter())
    }

    /// Without those that the broker never took.
    pub fn taken(&self, ranges: impl Iterator<Item = Range<u64>> + Clone) -> impl Iterator<Item = Range<u64>> + Clone {
        minus(minus(ranges, self.refused.iter()), self.unwritten())
    }
}

impl Account {
    pub fn new(is_shared: bool, is_kept: bool) -> Self {
        Self { is_shared, is_kept, ..Self::default() }
    }

    /// A subscription is confirmed, so all that is sent from now on is owed.
    pub fn join(&mut self, stream: &Stream<'_>) {
        self.online += 1;
        if self.owed_from.is_none() {
            self.owed_from = Some(stream.sent);
            self.position = stream.sent;
        }
    }

    /// What is sent during a planned absence is not owed, unless the session keeps it. An outage excuses nothing.
    pub fn leave(&mut self, stream: &Stream<'_>, is_planned: bool, holes: &mut usize) {
        self.online -= 1;
        if is_planned {
            self.excuse(stream, holes);
        }
    }

    pub fn excuse(&mut self, stream: &Stream<'_>, holes: &mut usize) {
        if let Some(from) = self.owed_from.take_if(|_| self.online == 0 && !self.is_kept) {
            self.owed.append(from..stream.sent, holes);
        }
    }

    pub fn is_online(&self) -> bool {
        self.online > 0
    }

    /// Whether a leaving subscriber has had the last that it is owed, or something later.
    pub fn has_caught_up(&self, stream: &Stream<'_>) -> bool {
        let awaited = self.owed.iter().last().map_or(0..0, |last| last.start.max(self.received.end())..last.end);
        stream.taken([awaited].into_iter()).next().is_none()
    }

    fn expected(&self, stream: &Stream<'_>) -> impl Iterator<Item = Range<u64>> + Clone {
        stream.taken(self.owed.iter().chain(self.owed_from.map(|from| from..stream.sent)))
    }

    pub fn is_settled(&self, stream: &Stream<'_>) -> bool {
        minus(self.expected(stream), self.received.iter()).next().is_none()
    }

    pub fn balance(&self, stream: &Stream<'_>) -> Balance {
        let missing = minus(self.expected(stream), self.received.iter());
        let (expected, lost) = (size(self.expected(stream)), size(missing.clone()));
        Balance {
            expected,
            lost,
            lost_acknowledged: lost - size(minus(missing.clone(), stream.acknowledged.iter())),
            gaps: missing.count() as u64,
            unowed: size(self.received.iter()) - (expected - lost),
        }
    }
}

#[derive(Default)]
pub struct Ledger<'t> {
    /// For the number in a stamp, the stream's place among all workers'. This worker's start at `first_stream`.
    pub places: &'t [u32],
    pub first_stream: usize,
    pub streams: Vec<Stream<'t>>,
    /// For each of the layout's topics.
    pub streams_on: Vec<Vec<usize>>,
    pub flows: Vec<Flow>,
    pub accounts: Vec<Account>,
    pub holes: usize,
    /// Streams whose floor may have moved.
    pub stirred: Vec<usize>,
}

impl Ledger<'_> {
    /// None if the trial has no such stream. The place is beyond `streams` if this worker has not.
    #[inline]
    pub fn place_of(&self, number: usize) -> Option<usize> {
        self.places.get(number).map(|place| (*place as usize).wrapping_sub(self.first_stream))
    }

    pub fn tallies(&self) -> Vec<StreamTally> {
        let tally = |stream: &Stream<'_>| StreamTally {
            number: stream.number,
            readers: stream.other_readers,
            sent: stream.sent,
            acknowledged: stream.acknowledged.clone(),
            refused: stream.refused.clone(),
            stranded: stream.stranded.clone(),
        };
        self.streams.iter().filter(|stream| stream.other_readers != 0).map(tally).collect()
    }

    pub fn learn(&mut self, tallies: &[StreamTally]) {
        for tally in tallies {
            if let Some(stream) = self.place_of(tally.number).and_then(|place| self.streams.get_mut(place)) {
                let StreamTally { sent, acknowledged, refused, stranded, .. } = tally.clone();
                (stream.sent, stream.acknowledged) = (sent, acknowledged);
                (stream.refused, stream.stranded) = (refused, stranded);
            }
        }
    }

    #[inline]
    pub fn stir(&mut self, number: usize) {
        let stream = &mut self.streams[number];
        if stream.window.is_some() && !stream.is_stirred {
            stream.is_stirred = true;
            self.stirred.push(number);
        }
    }

    /// Sets the stream's floor anew, and returns the old one. Readers that are offline hold no window.
    ///
    /// It is the readers' mean, since waiting for the last of a crowd would leave the broker idle between bursts.
    /// The slowest is still never more than one further window behind.
    pub fn find_floor(&mut self, number: usize) -> u64 {
        let stream = &mut self.streams[number];
        let online = self.accounts[stream.accounts.clone()].iter().filter(|account| account.is_online());
        let (readers, behind, furthest) = online.fold((0, 0, 0), |(readers, sum, most), account| {
            let behind = stream.sent.saturating_sub(account.position);
            (readers + 1, sum + behind, behind.max(most))
        });
        let held = behind.div_ceil(readers.max(1)).max(furthest.saturating_sub(stream.window.unwrap_or(0)));
        stream.is_stirred = false;
        std::mem::replace(&mut stream.floor, stream.sent - held)
    }

    /// Frees the window of messages that will not come. They stay owed.
    pub fn write_off(&mut self, number: usize, messages: u64) {
        let stream = &self.streams[number];
        for account in &mut self.accounts[stream.accounts.clone()] {
            account.position = account.position.saturating_add(messages).min(stream.sent);
        }
        self.stir(number);
    }

    pub fn is_settled(&self, number: usize) -> bool {
        let stream = &self.streams[number];
        self.accounts[stream.accounts.clone()].iter().all(|account| account.is_settled(stream))
    }
}
