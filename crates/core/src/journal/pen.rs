//! A shard's side of the journal: its records until the flush, and what its connections wait for.
//!
//! The time between two flushes is an epoch. A connection that is held in an epoch sends nothing more until
//! every record made in that epoch is safe.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use weir_store::{Group, Record};

use super::{Fetch, Journal, Open};
use crate::ShardId;
use crate::connection::ConnectionId;

#[derive(Default)]
pub struct Pen {
    group: Group,
    pub fetches: Vec<Fetch>,
    pub epoch: u64,
    /// The epochs before this one are safe.
    pub safe_epoch: u64,
    /// Epochs that have ended and are not safe yet, with the ticket that each waits for.
    tickets: VecDeque<(u64, u64)>,
    pub needs_ticket: bool,
    pub held: Vec<ConnectionId>,
    /// The scribe has been given something, or is needed.
    pub must_wake: bool,
}

impl Pen {
    #[inline]
    pub fn write(&mut self, record: &Record<'_>) {
        self.group.push(record);
    }

    #[inline]
    pub fn has_business(&self) -> bool {
        !self.group.is_empty() || !self.fetches.is_empty() || self.needs_ticket || self.must_wake
    }

    /// Adds its records to the open group, and then `record`.
    #[inline]
    pub fn hand_in(&mut self, journal: &Journal, open: &mut Open, record: Option<&Record<'_>>) {
        let before = open.group.len();
        open.group.append(&mut self.group);
        record.inspect(|record| open.group.push(record));
        journal.backlog.fetch_add(open.group.len() - before, Relaxed);
        self.must_wake = true;
    }

    pub fn end_epoch(&mut self, journal: &Journal, shard: ShardId) {
        let mut open = journal.open();
        self.hand_in(journal, &mut open, None);
        open.fetches.append(&mut self.fetches);
        if std::mem::take(&mut self.needs_ticket) {
            open.ticket += 1;
            self.tickets.push_back((self.epoch, open.ticket));
            self.epoch += 1;
            journal.is_awaited[shard.index()].store(true, SeqCst);
        }
        if self.group.capacity() > 64 << 10 {
            self.group = Group::default();
        }
    }

    /// Has the scribe recall the shard after its next round.
    pub fn await_scribe(&mut self, journal: &Journal, shard: ShardId) {
        journal.is_awaited[shard.index()].store(true, SeqCst);
        self.must_wake = true;
    }

    #[inline]
    pub fn is_waiting(&self) -> bool {
        !self.tickets.is_empty()
    }

    /// Says whether another epoch has become safe.
    pub fn catch_up(&mut self, journal: &Journal, shard: ShardId) -> bool {
        // Before looking, so that a commit just after the look wakes it.
        journal.is_awaited[shard.index()].store(true, SeqCst);
        let (committed, before) = (journal.committed(), self.safe_epoch);
        while let Some(&(epoch, ticket)) = self.tickets.front()
            && ticket <= committed
        {
            self.tickets.pop_front();
            self.safe_epoch = epoch + 1;
        }
        self.safe_epoch > before
    }
}
