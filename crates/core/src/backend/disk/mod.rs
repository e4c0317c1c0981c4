//! The disk backend. A [`JournalWriter`] on a thread of its own commits the shards' records to the store, reads
//! messages back, and keeps the store within its limit. [`DiskBackend`] is the side that the shards call.

mod admission;
mod faults;
mod fetch;
mod fetch_queue;
mod missed;
mod restoring;
mod room;
mod space;

use std::io;
use std::sync::Arc;
use std::time::Duration;

pub use admission::DiskBackend;
use faults::Faults;
use fetch::{Obstacle, Progress};
use fetch_queue::FetchQueue;
use missed::Placeholder;
use restoring::Restoring;
use room::RoomRequest;
use space::{READING_LIFETIME, SpaceWatch};
use weir_store::{Disk, Losses, Record, RecordGroup, SessionKey, Store, Time};

use crate::backend::BackendIo;
use crate::base::{DropReason, Instant, LogKind, ShardId};
use crate::broker::{Broker, Env};
use crate::journal::{BackendReport, BackendStats, Fetch, Journal};
use crate::memory::Charge;
use crate::message::Allocator;

/// Records that nothing waits for are synced this much later, if nothing else has caused a sync.
const LAZY_SYNC: Duration = Duration::from_secs(5);
const COMPACTION_INTERVAL: Duration = Duration::from_secs(1);
/// A round of work starts no further fetch after this many lookups in the store, so that a crowd of returning clients
/// does not delay commits.
const LOOKUPS_PER_ROUND: usize = 32;
/// The disk wakes the thread when work in the background has finished. If it never does, this lets the store notice.
const BACKGROUND_CHECK: Duration = Duration::from_secs(1);
/// The memory that the store's state takes for each retained message.
const RETAINED_ENTRY_COST: usize = 32;

/// Owns the store. Its thread calls [`Self::work`] whenever a shard wakes it, or the returned deadline passes.
pub struct JournalWriter<D> {
    store: Store<D>,
    journal: Arc<Journal>,
    env: Env,
    memory: Allocator,
    /// The records that have been taken from the shards, and are not written yet.
    group: RecordGroup,
    /// How many bytes of `group` are records of the class `RecordClass::Bookkeeping`.
    bookkeeping: usize,
    /// The ticket that is committed once `group` has been synced.
    ticket: u64,
    fetches: FetchQueue,
    /// The fetch for which the disk is reading in the background.
    reading: Option<(Fetch, Progress)>,
    /// Making room waits for the disk or for a shard, which then wakes the thread.
    is_making_room: bool,
    /// Set while publishers wait for room.
    room_request: Option<RoomRequest>,
    sync_due: Instant,
    compaction_due: Instant,
    /// The store's count of written bytes at the last compaction.
    written_at_compaction: u64,
    last_append: Instant,
    /// Records have been appended since the last sync that left all of the store on the disk, and none of it in memory.
    has_unstored_records: bool,
    faults: Faults,
    space: SpaceWatch,
    restoring: Restoring<D>,
    /// Exists from a start at which the store could not be opened, until its sessions have been given the messages that
    /// they missed.
    placeholder: Option<Placeholder>,
    /// Pays for the groups, and for what the store holds in memory.
    charge: Charge,
}

impl<D: Disk> JournalWriter<D> {
    pub(crate) fn new(store: Store<D>, broker: Arc<Broker>) -> Self {
        let journal = Arc::clone(broker.journal.as_ref().expect("a broker with a store has a journal"));
        let env = Env::new(ShardId::FIRST, broker);
        let memory = env.new_allocator();
        journal.set_disk_used(store.projected_bytes());
        let mut writer = Self {
            space: SpaceWatch::new(store.options()),
            store,
            journal,
            group: RecordGroup::default(),
            bookkeeping: 0,
            ticket: 0,
            fetches: FetchQueue::default(),
            reading: None,
            is_making_room: false,
            room_request: None,
            sync_due: Instant::NEVER,
            compaction_due: env.now,
            written_at_compaction: 0,
            last_append: env.now,
            has_unstored_records: false,
            faults: Faults::default(),
            restoring: Restoring::new(env.now),
            placeholder: None,
            charge: memory.charge(0),
            env,
            memory,
        };
        if writer.store.is_unopened() {
            writer.begin_placeholder();
            // The placeholder's record alone is not worth an error at shutdown, if it can never be stored.
            _ = writer.append();
            writer.has_unstored_records = false;
        }
        writer.update_capacity();
        writer.raise_default_limit(writer.store.projected_bytes(), writer.store.state().default_limit);
        writer.fall_back_if_out_of_space();
        writer.set_first_condition();
        writer
    }

    pub fn store(&mut self) -> &mut Store<D> {
        &mut self.store
    }

    /// Does one round of work: commit, read back, restore, and make room. Returns when the next round is due.
    pub fn work(&mut self, now: Instant, wall_millis: u64, io: &mut impl BackendIo) -> Option<Instant> {
        self.env.now = self.env.now.max(now);
        self.store.set_time(Time { broker_millis: self.env.now.0, wall_millis });
        self.env.settings = self.env.broker.settings();
        // A request for a sync stays open while an earlier group is unwritten, because the records that it is for
        // cannot be taken yet.
        if self.group.is_empty() && self.journal.take_sync_request() {
            self.sync_due = self.env.now;
        }
        let may_write = self.faults.commit.as_ref().is_none_or(|failure| failure.retry_due <= now);
        let has_taken_all = self.take_from_shards();
        if may_write {
            self.write_back();
            let written_before = self.store.counters().bytes_written;
            let result = self.commit();
            self.handle_commit_result(result, written_before);
            self.update_capacity();
            self.fall_back_if_out_of_space();
            self.report_condition(io);
            self.publish_progress(io);
        }
        self.retry_reads(io);
        self.serve_fetches(io);
        self.restore(io);
        let is_writing = self.faults.commit.is_none();
        let is_compaction_due =
            std::mem::take(&mut self.is_making_room) || self.compaction_due <= now || self.has_grown();
        if is_writing && (self.room_request.is_some() || is_compaction_due) {
            // Commits can succeed while compaction fails, so its failure does not impair the journal.
            let failing_before = self.store.failing_files();
            match self.make_room(io) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    (self.is_making_room, self.compaction_due) = (true, now + BACKGROUND_CHECK);
                }
                Err(error) => self.postpone_compaction(&error, failing_before, io),
                Ok(()) => {}
            }
            self.update_capacity();
            self.publish_progress(io);
        }
        self.report_damage(io);
        self.report_condition(io);
        // Compaction may have replaced the file on which a fetch has failed, before the failure was noticed.
        if self.faults.read.is_none() {
            self.fetches.retry_failed();
        }

        let reads_due = self.has_fetches_to_serve(io).then_some(now);
        let reads_due = if self.reading.is_some() { Some(now + BACKGROUND_CHECK) } else { reads_due };
        let space_check_due = self.space.is_full.then_some(now + READING_LIFETIME);
        let can_make_room = self.room_request.is_some() && !self.is_making_room;
        let has_work = can_make_room || !self.group.is_empty() || !has_taken_all;
        let writes_due = is_writing.then(|| if has_work { now } else { self.sync_due.min(self.compaction_due) });
        let due = [reads_due, space_check_due, writes_due]
            .into_iter()
            .flatten()
            .chain([self.next_retry(), self.restoring_due()])
            .min();
        due.filter(|due| *due != Instant::NEVER)
    }

    /// Writes and syncs all that is left, at shutdown.
    pub fn finish(&mut self, now: Instant, wall_millis: u64) -> io::Result<()> {
        self.store.set_time(Time { broker_millis: self.env.now.max(now).0, wall_millis });
        self.store.limit_memory(u64::MAX);
        // The first pass writes a group that was taken earlier, and the second the open group.
        for _ in 0..2 {
            self.take_from_shards();
            self.append()?;
        }
        if self.store.in_memory().is_some() && !self.has_unstored_records {
            return Ok(());
        }
        while self.store.in_memory().is_some() {
            self.write_back_step()?;
        }
        self.store.sync()?;
        // The empty group leaves a mark, by which damage to the last records can be told from a torn write.
        self.store.append(&mut self.group)?;
        self.store.sync()
    }

    /// Takes the shards' requests, and their records unless an earlier group is still unwritten. Says whether it took
    /// the records.
    fn take_from_shards(&mut self) -> bool {
        let (mut open, takes_records) = (self.journal.lock(), self.group.is_empty());
        if takes_records {
            std::mem::swap(&mut self.group, &mut open.group);
            (self.ticket, self.bookkeeping) = (open.ticket, std::mem::take(&mut open.bookkeeping));
        }
        let fetches = std::mem::take(&mut open.fetches);
        if let Some(reach) = open.shed_reach.take() {
            let bytes = std::mem::take(&mut open.needed_bytes);
            // The lesser `ShedClass` is the more valuable one, so `min` gives the reach that goes furthest.
            let request = self.room_request.get_or_insert(RoomRequest { reach, bytes });
            request.reach = request.reach.min(reach);
            request.bytes = request.bytes.max(bytes);
        }
        drop(open);
        for fetch in fetches {
            self.fetches.push(fetch);
        }
        takes_records
    }

    /// Adds a record of the writer's own to the group that is written next.
    fn record(&mut self, record: &Record<'_>) {
        let before = self.group.projected_bytes();
        self.group.push(record);
        self.journal.add_unwritten(self.group.projected_bytes() - before);
    }

    /// Writes the group to the store, without a sync.
    fn append(&mut self) -> io::Result<()> {
        self.append_by(Store::append)
    }

    fn append_by(&mut self, append: fn(&mut Store<D>, &mut RecordGroup) -> io::Result<()>) -> io::Result<()> {
        let projected = self.group.projected_bytes();
        if projected > 0 {
            append(&mut self.store, &mut self.group)?;
            self.after_append();
            self.journal.remove_unwritten(projected, std::mem::take(&mut self.bookkeeping));
            if self.group.capacity() > 2 * self.journal.write_buffer_bytes {
                self.group = RecordGroup::default();
            }
        }
        Ok(())
    }

    /// Publishes the store's size, and sets the times of the sync and the compaction that an append calls for.
    fn after_append(&mut self) {
        let now = self.env.now;
        self.has_unstored_records = true;
        self.journal.set_disk_used(self.store.projected_bytes());
        self.sync_due = self.sync_due.min(now + self.journal.settings.sync_interval.unwrap_or(LAZY_SYNC));
        (self.compaction_due, self.last_append) = (self.compaction_due.min(self.next_compaction()), now);
    }

    /// Writes the group and publishes its ticket. In between it syncs if an acknowledgement waits for that, a sync is
    /// due, or the last commit failed.
    fn commit(&mut self) -> io::Result<()> {
        let is_awaited = self.ticket > self.journal.committed() && self.journal.settings.sync_interval.is_none();
        self.append_by(if is_awaited { Store::append_before_sync } else { Store::append })?;
        if is_awaited || self.sync_due <= self.env.now || self.faults.commit.is_some() {
            self.store.sync()?;
            self.sync_due = Instant::NEVER;
            self.has_unstored_records &= self.store.in_memory().is_some();
        }
        if self.may_acknowledge() {
            self.journal.set_committed(self.ticket);
        }
        Ok(())
    }

    /// Reads what the sessions have asked for.
    fn serve_fetches(&mut self, io: &mut impl BackendIo) {
        let mut lookups = 0;
        while lookups < LOOKUPS_PER_ROUND {
            // Quarantining may have taken messages out of the queue that is being read.
            self.report_damage(io);
            let (last_seq, budget) = (self.store.state().last_seq, &self.env.broker.budget);
            let next = || self.fetches.pop(last_seq, budget).map(|fetch| (fetch, Progress::default()));
            let Some((fetch, mut progress)) = self.reading.take().or_else(next) else { return };
            lookups += 1;
            if !fetch.is_open() {
                self.store.cancel_reading();
                continue;
            }
            match fetch.serve(&mut progress, &mut self.store, &self.env, &mut self.memory) {
                Ok(fetched) => {
                    // The shard must learn of messages that have left the queue before it is given those behind them.
                    self.report_damage(io);
                    self.report(fetch.address.shard, BackendReport::Fetched(fetched), io);
                }
                Err(Obstacle::Disk) => return self.reading = Some((fetch, progress)),
                Err(obstacle) => self.fetches.postpone(fetch, obstacle),
            }
            lookups += progress.lookups.saturating_sub(2);
        }
    }

    /// Whether a fetch can be served now. If one waits for memory, the shards are asked to make
    /// room, and one of them wakes this thread.
    fn has_fetches_to_serve(&mut self, io: &mut impl BackendIo) -> bool {
        let broker = &self.env.broker;
        if broker.budget.read_back.set_waiting(self.fetches.wanted_memory()) {
            for shard in broker.shard_ids() {
                io.wake(shard);
            }
        }
        self.fetches.has_ready(self.store.state().last_seq, &broker.budget)
    }

    fn report(&self, shard: ShardId, report: BackendReport, io: &mut impl BackendIo) {
        if self.env.broker.shard_handle(shard).mailbox.report(report) {
            io.wake(shard);
        }
    }

    /// Reports to a session's shard that messages have left its queues. `report` makes that from the client id.
    fn report_to(
        &mut self,
        session: SessionKey,
        report: impl FnOnce(Box<str>) -> BackendReport,
        io: &mut impl BackendIo,
    ) {
        // A fetch that is under way may have read those messages already, and must not deliver them.
        if let Some((_, progress)) = self.reading.as_mut().filter(|(fetch, _)| fetch.key == session) {
            *progress = Progress::default();
        }
        let client_id = self.store.state().sessions.client_id(session).unwrap_or_default();
        let client_id: Box<str> = String::from_utf8_lossy(client_id).into();
        self.report(self.env.broker.shard_of(&client_id), report(client_id), io);
    }

    /// Tells the shards which messages the store has found damaged or has quarantined.
    fn report_damage(&mut self, io: &mut impl BackendIo) {
        for name in self.store.take_damaged() {
            let line = format!("Error: {name} in the store is damaged. It is set aside, and the rest of it salvaged.");
            io.log(LogKind::Error, line);
            self.compaction_due = self.env.now;
        }
        let Losses { queued, retained, unattributed } = self.store.take_losses();
        for loss in queued {
            self.report_to(loss.session, |client_id| BackendReport::Damaged(client_id, loss), io);
        }
        if !retained.is_empty() {
            self.report(ShardId::FIRST, BackendReport::DamagedRetained(retained), io);
        }
        if unattributed > 0 {
            self.report(ShardId::FIRST, BackendReport::LostUnattributed(unattributed, DropReason::Damaged), io);
        }
        let Losses { queued, retained, .. } = self.store.take_quarantined();
        for loss in queued {
            self.report_to(loss.session, |client_id| BackendReport::Quarantined(client_id, loss), io);
        }
        if !retained.is_empty() {
            self.report(ShardId::FIRST, BackendReport::QuarantinedRetained(retained), io);
        }
    }

    /// Updates the writer's memory charge and the journal's figures, and resumes the shards that wait for the backend.
    fn publish_progress(&mut self, io: &mut impl BackendIo) {
        let journal = &self.journal;
        let groups = self.group.capacity() + journal.lock().group.capacity();
        let state = self.store.index_heap_bytes() + self.store.state().retained.len() * RETAINED_ENTRY_COST;
        let files = self.store.in_memory().map_or(0, |in_memory| in_memory.heap_bytes as usize);
        self.charge.resize(groups + state + files + self.restoring.heap_bytes(), &self.memory.account);
        journal.set_stats(BackendStats { counters: self.store.counters(), loaded: self.memory.account.allocated() });
        let used = self.store.projected_bytes();
        let used_before = journal.set_disk_used(used);
        if used_before > used {
            // The first shard publishes the status, which may have improved.
            journal.mark_waiting(ShardId::FIRST);
        }
        self.env.broker.resume_waiting_shards(journal, |shard| io.wake(shard));
    }
}
