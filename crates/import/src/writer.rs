//! Numbers messages, and hands records to the store in groups.

use weir_store::{Disk, Group, Message, Record, Seq, State, Store, Time};

use crate::Error;
use crate::room::Room;

pub struct Writer<'a, D> {
    store: &'a mut Store<D>,
    group: Group,
    last_seq: Seq,
    pub room: Room,
}

impl<'a, D: Disk> Writer<'a, D> {
    pub fn new(store: &'a mut Store<D>, room: Room) -> Self {
        Self { store, group: Group::default(), last_seq: 0, room }
    }

    pub fn set_time(&mut self, time: Time) {
        self.store.set_time(time);
    }

    /// As of the last [`Self::flush`].
    pub fn state(&self) -> &State {
        self.store.state()
    }

    pub fn record(&mut self, record: &Record<'_>) -> Result<(), Error> {
        self.group.push(record);
        if self.group.claim() >= self.room.group_bytes() { self.flush() } else { Ok(()) }
    }

    /// Gives it the next number.
    pub fn message(&mut self, message: Message<'_>) -> Result<Seq, Error> {
        self.last_seq += 1;
        self.record(&Record::Message(Message { seq: self.last_seq, ..message }))?;
        Ok(self.last_seq)
    }

    pub fn flush(&mut self) -> Result<(), Error> {
        self.room.check_disk(self.store.claimed_bytes() + self.group.len() as u64)?;
        self.store.append(&mut self.group).map_err(Error::Store)?;
        self.room.check_memory(self.store.index_bytes())
    }

    /// Even with no records this leaves a segment, so the store is new no longer.
    pub fn finish(mut self) -> Result<(), Error> {
        // The second round writes only a mark, by which damage to the last records can be told from a torn write.
        for _ in 0..2 {
            self.flush()?;
            self.store.sync().map_err(Error::Store)?;
        }
        self.room.check_disk(self.store.claimed_bytes())
    }
}
