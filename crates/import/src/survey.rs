//! The first pass. It checks the structure of the whole file before anything is written, and notes where things are.

use std::collections::{BTreeSet, HashMap};
use std::io::{Read, Seek};
use std::ops::Range;

use weir_store::SessionKey;

use crate::chunk::{Entry, Stage};
use crate::file::{Chunk, File, Kind};
use crate::messages::Index;
use crate::room::{COPIES_OF_NAMES, EXCHANGE_COST, MESSAGE_COST, Room, SESSION_COST};
use crate::{Error, Report, Skip, Terms, sessions};

/// One that will be imported.
pub struct Session {
    pub key: SessionKey,
    pub chunk: Chunk,
    pub absent_secs: u32,
    /// Its entries follow its own chunk.
    end: u64,
    /// Where the last of its open exchanges ends, in either direction.
    exchanges_end: u64,
    /// What Mosquitto would send the first queued message with.
    pub next_packet_id: Option<u16>,
}

impl Session {
    pub fn entries(&self) -> Range<u64> {
        self.chunk.end()..self.end
    }

    /// Other entries may lie between them.
    pub fn exchanges(&self) -> Range<u64> {
        self.chunk.end()..self.exchanges_end
    }
}

#[derive(Default)]
pub struct Survey {
    pub messages: Index,
    pub sessions: Vec<Session>,
    pub keys: HashMap<Box<[u8]>, SessionKey>,
    pub report: Report,
}

/// The client whose entries are being read.
struct Owner {
    client_id: Vec<u8>,
    is_imported: bool,
    outgoing_ids: BTreeSet<u16>,
}

impl Survey {
    pub fn of(file: &mut File<impl Read + Seek>, room: &mut Room, terms: &Terms<'_>) -> Result<Self, Error> {
        let (mut survey, mut offset, mut owner) = (Self::default(), file.start, None::<Owner>);
        while let Some(chunk) = file.chunk_at(offset)? {
            match chunk.kind {
                Kind::Preamble => return Err(chunk.damaged("it starts again")),
                Kind::Message => {
                    room.take(MESSAGE_COST)?;
                    survey.messages.add(file.message_head(chunk)?.id, chunk.offset);
                }
                Kind::Client => owner = Some(survey.add_client(file, chunk, room, terms)?),
                Kind::Entry => {
                    let (entry, client_id) = file.entry(chunk)?;
                    let owner = owner.as_mut().filter(|owner| owner.client_id == client_id);
                    let owner = owner.ok_or(chunk.damaged("a queue's entry is apart from its session"))?;
                    survey.add_entry(entry, chunk, owner, room)?;
                }
                Kind::Subscription => _ = file.subscription(chunk)?,
                Kind::Retained => _ = file.retained(chunk)?,
                Kind::Unknown => survey.report.skip(Skip::UnknownChunk, 1),
            }
            offset = chunk.end();
        }
        survey.messages.sort()?;
        Ok(survey)
    }

    fn add_client(
        &mut self,
        file: &mut File<impl Read + Seek>,
        chunk: Chunk,
        room: &mut Room,
        terms: &Terms<'_>,
    ) -> Result<Owner, Error> {
        let client = file.client(chunk)?;
        let absence = sessions::absence(&client, terms);
        match absence {
            Ok(absent_secs) => {
                room.take(SESSION_COST + COPIES_OF_NAMES * (client.id.len() + client.username.len()))?;
                let (key, end) = (self.sessions.len() as SessionKey + 1, chunk.end());
                if self.keys.insert(client.id.into(), key).is_some() {
                    return Err(chunk.damaged("a client has a second session"));
                }
                self.sessions.push(Session { key, chunk, absent_secs, end, exchanges_end: end, next_packet_id: None });
            }
            Err(reason) => self.report.skip(reason, 1),
        }
        Ok(Owner { client_id: client.id.into(), is_imported: absence.is_ok(), outgoing_ids: BTreeSet::new() })
    }

    fn add_entry(&mut self, entry: Entry, chunk: Chunk, owner: &mut Owner, room: &mut Room) -> Result<(), Error> {
        let Some(session) = self.sessions.last_mut().filter(|_| owner.is_imported) else {
            self.report.skip(Skip::MessageWithoutSession, 1);
            return Ok(());
        };
        session.end = chunk.end();
        if entry.stage == Stage::Queued {
            session.next_packet_id = session.next_packet_id.or(Some(entry.packet_id).filter(|id| *id != 0));
            return Ok(());
        }
        if entry.packet_id == 0 || (entry.is_outgoing_exchange() && !owner.outgoing_ids.insert(entry.packet_id)) {
            return Err(chunk.damaged("a message in flight has no packet identifier of its own"));
        }
        session.exchanges_end = chunk.end();
        room.take(EXCHANGE_COST)
    }
}
