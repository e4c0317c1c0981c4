//! Reads queued messages back from the log, for the shards or to file them.

use std::collections::BTreeMap;

use foldhash::HashMap;
use weir_store::{Lane, Record, Seq};

use super::Envoy;
use super::parts::recipients_of;
use crate::budget::{Charge, Tier};
use crate::cluster::directory::Span;
use crate::cluster::note::QueueName;
use crate::cluster::round::seq_in;
use crate::cluster::{Blob, Note, Position, Unreadable};
use crate::journal::{Fetch, Fetched, Report, Wanted, add_deliveries, content_of};
use crate::message::Message;
use crate::routes::{Recipient, Storage};

/// Of one queue in one reading.
const MOST_SPANS: usize = 256;
const MOST_FETCHES: usize = 256;

struct PlannedFetch {
    fetch: Fetch,
    places: Vec<(QueueName, Position)>,
    through: Seq,
}

/// The messages that some queues have in some blobs, each with only its own addressees.
#[derive(Default)]
pub struct Reading {
    found: BTreeMap<Position, HashMap<QueueName, Vec<u8>>>,
    /// About what they take.
    pub(super) bytes: usize,
    fetches: Vec<PlannedFetch>,
    pub(super) filings: Vec<(QueueName, Vec<Span>)>,
    pub(super) charge: Option<Charge>,
}

impl Reading {
    pub(super) fn want(&mut self, queue: QueueName, span: &Span) {
        self.found.entry(span.position).or_default().insert(queue, Vec::new());
        self.bytes += span.bytes as usize;
    }

    /// The blobs that [`Self::take`] must be shown.
    pub fn positions(&self) -> Vec<Position> {
        self.found.keys().copied().collect()
    }

    pub fn take(&mut self, position: Position, blob: &[u8]) -> Result<(), Unreadable> {
        let Some(found) = self.found.get_mut(&position) else { return Ok(()) };
        let (mut own, mut list) = (Vec::new(), Vec::new());
        for note in Note::all_in(Blob::contents(blob)) {
            let Note::Record(Record::Message(message)) = note? else { return Err(Unreadable) };
            let (is_critical, seq) = (message.lane == Lane::Critical, seq_in(position, message.seq));
            let is_wanted = |it: &Recipient| it.storage != Storage::Memory && it.storage != Storage::OverLimit;
            own.clear();
            own.extend(
                recipients_of(&message).filter(|(it, _)| is_wanted(it) && found.contains_key(&(it.key, is_critical))),
            );
            own.sort_by_key(|(recipient, _)| recipient.key);
            for copies in own.chunk_by(|a, b| a.0.key == b.0.key) {
                list.clear();
                copies.iter().for_each(|(_, addressee)| addressee.encode(&mut list));
                let record = Record::Message(weir_store::Message { seq, addressees: &list, ..message });
                found.get_mut(&(copies[0].0.key, is_critical)).into_iter().for_each(|bytes| record.write(bytes));
            }
        }
        Ok(())
    }

    pub(super) fn messages(
        &self,
        queue: QueueName,
        position: Position,
    ) -> impl Iterator<Item = weir_store::Message<'_>> {
        let bytes = self.found.get(&position).and_then(|found| found.get(&queue));
        Note::all_in(bytes.map_or(&[], Vec::as_slice)).filter_map(|note| match note {
            Ok(Note::Record(Record::Message(message))) => Some(message),
            _ => None,
        })
    }
}

/// The first of `spans`, and more while they fit.
pub fn within<'s>(spans: impl Iterator<Item = &'s Span>, most_bytes: usize) -> Vec<Span> {
    let (mut chosen, mut bytes) = (Vec::new(), 0);
    for span in spans.take(MOST_SPANS) {
        bytes += span.bytes as usize + span.waiting as usize * 128;
        if bytes > most_bytes && !chosen.is_empty() {
            break;
        }
        chosen.push(*span);
    }
    chosen
}

impl Envoy {
    pub(super) fn most_reading_bytes(&self) -> usize {
        (self.memory_limit() / 64).min(4 << 20)
    }

    pub fn has_fetches(&mut self) -> bool {
        self.fetches.extend(self.journal.take_fetches());
        !self.fetches.is_empty()
    }

    /// What the shards have asked for. `None` while there is no memory for it.
    pub fn plan_fetches(&mut self) -> Option<Reading> {
        let mut reading = Reading::default();
        while reading.bytes < self.most_reading_bytes()
            && reading.fetches.len() < MOST_FETCHES
            && let Some(fetch) = self.fetches.pop_front()
        {
            self.plan(fetch, &mut reading);
        }
        if !self.cx.account.has_room(2 * reading.bytes, Tier::Client) {
            self.cx.broker.note_contention(self.cx.now);
            self.put_back(reading);
            return None;
        }
        reading.charge = Some(self.cx.account.charge(reading.bytes));
        Some(reading)
    }

    fn plan(&self, mut fetch: Fetch, reading: &mut Reading) {
        let (directory, mut places) = (&self.directory, Vec::new());
        // Nothing that has been read from the log has a higher number.
        let mut through = seq_in(directory.position, 0);
        match &mut fetch.wanted {
            Wanted::Backlog { is_critical, after } => {
                let name = (fetch.key, *is_critical);
                let after = directory.taken(name).max(*after);
                let spans = directory.queue(name).map(|queue| within(queue.after(after), fetch.most_bytes));
                for span in spans.unwrap_or_default() {
                    reading.want(name, &span);
                    places.push((name, span.position));
                    through = span.last;
                }
            }
            Wanted::Repeats(seqs) => {
                let (most_bytes, mut count) = (reading.bytes + fetch.most_bytes, 0);
                while let Some(seq) = seqs.get(count).filter(|_| reading.bytes <= most_bytes) {
                    for name in [false, true].map(|is_critical| (fetch.key, is_critical)) {
                        let span = directory.queue(name).and_then(|queue| queue.after(seq - 1).next());
                        if let Some(span) = span.filter(|span| !places.contains(&(name, span.position))) {
                            reading.want(name, span);
                            places.push((name, span.position));
                        }
                    }
                    count += 1;
                }
                seqs.truncate(count);
            }
            // Every retained message is in memory, and a cluster has no bridges.
            Wanted::Retained(..) | Wanted::Earliest(_) => {}
        }
        reading.fetches.push(PlannedFetch { fetch, places, through });
    }

    /// For a reading that could not be made. Its messages may have been filed elsewhere by the next try.
    pub fn put_back(&mut self, reading: Reading) {
        self.fetches.extend(reading.fetches.into_iter().map(|planned| planned.fetch));
    }

    pub fn answer(&mut self, mut reading: Reading) {
        for PlannedFetch { fetch: Fetch { address, wanted, .. }, places, through } in
            std::mem::take(&mut reading.fetches)
        {
            let mut deliveries = Vec::new();
            for (queue, position) in places {
                let taken = self.directory.taken(queue);
                let is_wanted = |message: &weir_store::Message<'_>| match &wanted {
                    Wanted::Backlog { after, .. } => message.seq > taken.max(*after),
                    Wanted::Repeats(seqs) => seqs.contains(&message.seq),
                    _ => false,
                };
                for stored in reading.messages(queue, position).filter(is_wanted) {
                    let message = Message::new(&content_of(&stored), &mut self.cx);
                    let mut copies: Vec<_> = recipients_of(&stored).map(|(recipient, _)| recipient).collect();
                    add_deliveries(&message, stored.lane, &mut copies, &mut deliveries, &self.cx);
                }
            }
            self.report(address.shard, Report::Fetched(Fetched { address, wanted, deliveries, through }));
        }
    }
}
