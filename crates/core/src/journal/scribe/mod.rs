//! Does the journal's work, on a thread of its own: commits, reads, and making room.

mod room;

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use weir_store::{Disk, Group, Losses, Name, SessionKey, Store, Time};

use super::{Fetch, Figures, Journal, Report};
use crate::broker::unpoisoned;
use crate::budget::Charge;
use crate::context::Context;
use crate::session::Class;
use crate::{Broker, Instant, LogKind, ShardId};

/// Records that nothing waits for are synced this much later, if nothing else has caused a sync.
const LAZY_SYNC: Duration = Duration::from_secs(5);
const RETRY_AFTER_FAILURE: Duration = Duration::from_millis(500);
const RETRY_FETCH: Duration = Duration::from_millis(5);
const TIDY_INTERVAL: Duration = Duration::from_secs(1);
/// So that a crowd of returning clients does not hold up commits.
const FETCHES_PER_ROUND: usize = 16;
const RETAINED_ENTRY_COST: usize = 32;

pub trait ScribeIo {
    fn wake(&mut self, shard: ShardId);
    fn log(&mut self, kind: LogKind, line: String);
    /// It has taken another step of a round that may be long.
    fn note_step(&mut self) {}
}

pub struct Scribe<D> {
    store: Store<D>,
    journal: Arc<Journal>,
    cx: Context,
    /// Taken from the shards, and not written yet.
    group: Group,
    /// How much of it is bookkeeping.
    bookkeeping: usize,
    ticket: u64,
    fetches: VecDeque<Fetch>,
    need: Option<(Class, u64)>,
    sync_due: Instant,
    tidy_due: Instant,
    /// In [`TIDY_INTERVAL`]s.
    tidy_spacing: u32,
    /// What the store had written when it was last tidied.
    tidied: u64,
    last_append: Instant,
    /// When to try again, while writes fail.
    retry_due: Option<Instant>,
    has_reserve: bool,
    /// What the store had written when the free space was last looked at, and when that was.
    looked: (u64, Instant),
    is_short_of_space: bool,
    charge: Charge,
}

impl<D: Disk> Scribe<D> {
    pub(crate) fn new(mut store: Store<D>, broker: Arc<Broker>) -> Self {
        let journal = Arc::clone(broker.journal.as_ref().expect("a broker with a store has a journal"));
        let cx = Context::new(ShardId::FIRST, broker);
        journal.disk_used.store(store.claimed_bytes(), Relaxed);
        let has_reserve =
            store.disk().list().is_ok_and(|files| files.iter().any(|(name, len)| *name == Name::Reserve && *len > 0));
        Self {
            store,
            journal,
            group: Group::default(),
            bookkeeping: 0,
            ticket: 0,
            fetches: VecDeque::new(),
            need: None,
            sync_due: Instant::NEVER,
            tidy_due: cx.now,
            tidy_spacing: 1,
            tidied: 0,
            last_append: cx.now,
            retry_due: None,
            has_reserve,
            looked: (0, Instant::START),
            is_short_of_space: false,
            charge: cx.account.charge(0),
            cx,
        }
    }

    pub fn store(&mut self) -> &mut Store<D> {
        &mut self.store
    }

    /// Does a round of work, and says when the next is due if no shard asks for one sooner.
    pub fn work(&mut self, now: Instant, wall_millis: u64, io: &mut impl ScribeIo) -> Option<Instant> {
        self.cx.now = self.cx.now.max(now);
        self.store.set_time(Time { own: self.cx.now.0, wall: wall_millis });
        self.cx.settings = self.cx.broker.settings();
        // While an earlier group waits, the records that the sync is for cannot be taken.
        if self.group.is_empty() && self.journal.is_sync_asked.swap(false, SeqCst) {
            self.sync_due = self.cx.now;
        }
        let may_write = self.retry_due.is_none_or(|due| due <= now);
        let has_taken_all = self.take_business();
        if may_write {
            let result = self.commit();
            self.note(result, io);
        }
        self.share(io);
        let has_more_reads = self.serve_fetches(io);
        self.report_damage(io);
        if may_write && (self.need.is_some() || self.tidy_due <= now || self.has_grown()) {
            match self.make_room(io) {
                // Compaction can do without space that commits cannot, so its failure impairs nothing.
                Err(error) if self.retry_due.is_none() => self.put_off_tidying(&error, io),
                _ => {}
            }
            self.report_damage(io);
            self.share(io);
        }

        let reads = (!self.fetches.is_empty()).then(|| if has_more_reads { now } else { now + RETRY_FETCH });
        let watch = self.is_short_of_space.then_some(now + RETRY_AFTER_FAILURE);
        let writes = match self.retry_due {
            Some(due) => due,
            None if self.need.is_some() || !self.group.is_empty() || !has_taken_all => now,
            None => self.sync_due.min(self.tidy_due),
        };
        [reads, watch, Some(writes)].into_iter().flatten().min().filter(|due| *due != Instant::NEVER)
    }

    /// Writes and syncs all that is left.
    pub fn finish(&mut self, now: Instant, wall_millis: u64) -> io::Result<()> {
        self.store.set_time(Time { own: self.cx.now.max(now).0, wall: wall_millis });
        for _ in 0..2 {
            self.take_business();
            self.append()?;
        }
        self.store.sync()?;
        // Only a mark, by which damage to the last records can be told from a torn write.
        self.store.append(&mut self.group)?;
        self.store.sync()
    }

    /// Says whether it took the open group, which has to wait for any earlier one to be written.
    fn take_business(&mut self) -> bool {
        let (mut open, is_free) = (self.journal.open(), self.group.is_empty());
        if is_free {
            std::mem::swap(&mut self.group, &mut open.group);
            (self.ticket, self.bookkeeping) = (open.ticket, std::mem::take(&mut open.bookkeeping));
        }
        self.fetches.extend(open.fetches.drain(..));
        if let Some(reach) = open.need.take() {
            let bytes = std::mem::take(&mut open.needed_bytes);
            self.need = Some(self.need.map_or((reach, bytes), |(other, most)| (other.min(reach), most.max(bytes))));
        }
        is_free
    }

    fn append(&mut self) -> io::Result<()> {
        let (claim, now) = (self.group.claim(), self.cx.now);
        if claim > 0 {
            self.store.append(&mut self.group)?;
            self.journal.disk_used.store(self.store.claimed_bytes(), Relaxed);
            self.journal.backlog.fetch_sub(claim, Relaxed);
            self.journal.bookkeeping.fetch_sub(std::mem::take(&mut self.bookkeeping), Relaxed);
            self.sync_due = self.sync_due.min(now + self.journal.settings.sync_interval.unwrap_or(LAZY_SYNC));
            (self.tidy_due, self.last_append) = (self.tidy_due.min(self.next_tidy()), now);
            if self.group.capacity() > 2 * self.journal.most_backlog {
                self.group = Group::default();
            }
        }
        Ok(())
    }

    fn commit(&mut self) -> io::Result<()> {
        self.append()?;
        let is_awaited = self.ticket > self.journal.committed() && self.journal.settings.sync_interval.is_none();
        if is_awaited || self.sync_due <= self.cx.now || self.retry_due.is_some() {
            self.store.sync()?;
            self.sync_due = Instant::NEVER;
        }
        self.journal.committed.store(self.ticket, SeqCst);
        Ok(())
    }

    fn note(&mut self, result: io::Result<()>, io: &mut impl ScribeIo) {
        let now = self.cx.now;
        match result {
            Ok(()) => self.retry_due = None,
            Err(error) if is_full(&error) && std::mem::take(&mut self.has_reserve) => {
                _ = self.store.disk().remove(Name::Reserve);
                (self.retry_due, self.is_short_of_space) = (Some(now), true);
            }
            Err(error) => {
                if self.retry_due.replace(now + RETRY_AFTER_FAILURE).is_none_or(|due| due + RETRY_AFTER_FAILURE < now) {
                    io.log(LogKind::Error, format!("Error: cannot write to the store: {error}."));
                }
            }
        }
        self.watch_space();
        let is_impaired = self.retry_due.is_some() || self.is_short_of_space;
        match (self.journal.is_impaired.swap(is_impaired, SeqCst), is_impaired) {
            (false, true) => {
                let cause = if self.is_short_of_space { "its disk is full" } else { "it cannot be written" };
                io.log(LogKind::Error, format!("Error: refusing what needs the store, because {cause}."));
            }
            (true, false) => io.log(LogKind::Warning, "The store takes messages again.".into()),
            _ => return,
        }
        io.wake(ShardId::FIRST);
    }

    /// Says whether it stopped with reads that could be made at once.
    fn serve_fetches(&mut self, io: &mut impl ScribeIo) -> bool {
        let mut served = 0;
        for _ in 0..self.fetches.len() {
            let Some(fetch) = self.fetches.pop_front() else { break };
            // A read that fails for any reason but damage is tried again.
            let Ok(Some(fetched)) = fetch.serve(&mut self.store, &mut self.cx) else {
                self.fetches.push_back(fetch);
                continue;
            };
            self.report(fetch.address.shard, Report::Fetched(fetched), io);
            served += 1;
            if served == FETCHES_PER_ROUND {
                return true;
            }
        }
        false
    }

    fn report(&self, shard: ShardId, report: Report, io: &mut impl ScribeIo) {
        if self.cx.broker.outpost(shard).mailbox.report(report) {
            io.wake(shard);
        }
    }

    fn report_to(&self, session: SessionKey, report: impl FnOnce(Box<str>) -> Report, io: &mut impl ScribeIo) {
        let client_id = self.store.state().sessions.get(&session).map_or(&[][..], |it| &it.client_id);
        let client_id: Box<str> = String::from_utf8_lossy(client_id).into();
        self.report(self.cx.broker.home_of(&client_id), report(client_id), io);
    }

    fn report_damage(&mut self, io: &mut impl ScribeIo) {
        for name in self.store.take_damaged() {
            let line = format!("Error: {name} in the store is damaged. It is set aside, and the rest of it salvaged.");
            io.log(LogKind::Error, line);
            self.tidy_due = self.cx.now;
        }
        let Losses { waiting, retained, .. } = self.store.take_losses();
        for loss in waiting {
            self.report_to(loss.session, |client_id| Report::Damaged(client_id, loss), io);
        }
        if !retained.is_empty() {
            self.report(ShardId::FIRST, Report::DamagedRetained(retained), io);
        }
    }

    /// Tells the shards how things stand.
    fn share(&mut self, io: &mut impl ScribeIo) {
        let (journal, cx) = (&self.journal, &self.cx);
        let groups = self.group.capacity() + journal.open().group.capacity();
        let state = self.store.index_bytes() + self.store.state().retained.len() * RETAINED_ENTRY_COST;
        self.charge.resize(groups + state, &cx.account);
        *unpoisoned(journal.figures.lock()) = Figures { counters: self.store.counters(), loaded: cx.account.stored() };
        let claimed = self.store.claimed_bytes();
        let has_shrunk = journal.disk_used.swap(claimed, Relaxed) > claimed;
        journal.is_awaited[ShardId::FIRST.index()].fetch_or(has_shrunk, SeqCst);
        journal.recall(&cx.broker).for_each(|shard| io.wake(shard));
    }
}

fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}
