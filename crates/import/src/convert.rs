//! The order in which a surveyed file is written, and its retained messages.

use std::collections::BTreeMap;
use std::io::{Read, Seek};
use std::ops::Range;

use weir_store::{Disk, Message, Record, Seq, Time};

use crate::chunk::{Entry, Stage};
use crate::file::{File, Kind};
use crate::messages::Index;
use crate::room::{COPIES_OF_NAMES, RETAINED_COST};
use crate::survey::{Session, Survey};
use crate::writer::Writer;
use crate::{Error, Report, Skip, Terms};

pub struct Converter<'a, R, D> {
    pub file: File<R>,
    pub messages: Index,
    pub writer: Writer<'a, D>,
    pub terms: &'a Terms<'a>,
    pub report: Report,
    /// On the broker's own clock.
    pub now: u64,
    retained: BTreeMap<Box<[u8]>, Seq>,
}

pub fn run<'a>(
    file: File<impl Read + Seek>,
    Survey { messages, sessions, keys, report }: Survey,
    mut writer: Writer<'a, impl Disk>,
    terms: &'a Terms<'a>,
) -> Result<Report, Error> {
    // That clock has no negative times, so it starts when the first client left.
    let now = sessions.iter().map(|session| u64::from(session.absent_secs) * 1000).max().unwrap_or(0);
    writer.set_time(Time { own: now, wall: terms.wall_millis });
    let mut converter = Converter { file, messages, writer, terms, report, now, retained: BTreeMap::new() };

    sessions.iter().try_for_each(|session| converter.add_session(session))?;
    let mut offset = converter.file.start;
    while let Some(chunk) = converter.file.chunk_at(offset)? {
        match chunk.kind {
            Kind::Subscription => converter.add_subscription(chunk, &keys)?,
            Kind::Retained => converter.file.retained(chunk).and_then(|id| converter.retain(id))?,
            _ => {}
        }
        offset = chunk.end();
    }
    // Sending a message takes all before it from its lane, so those that were sent come first.
    converter.add_queues(&sessions, Session::exchanges, Entry::is_outgoing_exchange)?;
    converter.add_queues(&sessions, Session::entries, |entry| entry.stage == Stage::Queued)?;
    converter.release_held(&sessions)?;

    let Converter { messages, writer, mut report, retained, .. } = converter;
    report.retained = retained.len() as u64;
    report.skip(Skip::UnclaimedMessage, messages.unclaimed());
    writer.finish().map(|()| report)
}

impl<R: Read + Seek, D: Disk> Converter<'_, R, D> {
    /// Takes the first wanted entry off `rest`.
    pub fn next_entry(&mut self, rest: &mut Range<u64>, is_wanted: fn(Entry) -> bool) -> Result<Option<Entry>, Error> {
        while !rest.is_empty()
            && let Some(chunk) = self.file.chunk_at(rest.start)?
        {
            rest.start = chunk.end();
            if chunk.kind == Kind::Entry
                && let (entry, _) = self.file.entry(chunk)?
                && is_wanted(entry)
            {
                return Ok(Some(entry));
            }
        }
        Ok(None)
    }

    /// Makes it its topic's retained message, or clears the topic if it is empty.
    pub fn retain(&mut self, id: u64) -> Result<(), Error> {
        let loaded = self.messages.load(id, &mut self.file, &mut self.writer.room, self.terms)?;
        // Those topics are the broker's own to set.
        let is_allowed = |topic: &[u8]| !topic.starts_with(b"$SYS/");
        let message = match loaded {
            Ok(message) if is_allowed(message.topic.as_bytes()) => message,
            other => {
                self.report.skip(other.err().unwrap_or(Skip::InvalidMessage), 1);
                return Ok(());
            }
        };
        let (topic, source) = (message.topic.as_bytes(), &message.source);
        if let Some(seq) = self.retained.remove(topic) {
            self.writer.record(&Record::Retained { seq, len: 0 })?;
        }
        if !message.payload.is_empty() {
            self.writer.room.take(RETAINED_COST + COPIES_OF_NAMES * topic.len())?;
            let seq =
                self.writer.message(Message { retain: true, is_kept: true, source, ..message.record(self.now) })?;
            self.retained.insert(topic.into(), seq);
        }
        Ok(())
    }
}
