//! [`Store`], the crate's entry point. It owns the components, and passes each operation the ones that it needs.
//!
//! This file has appending, syncing and the store's sizes. `open` has the start, `messages` has reading, `room` has
//! compaction and dropping, and `disk_faults` has what happens while the disk fails.

mod disk_faults;
mod messages;
mod open;
mod room;

use std::fs::File;
use std::io;

pub use disk_faults::InMemoryUsage;
pub use open::OpenReport;
pub use room::ShedProgress;
use room::Shedding;

use crate::checkpoint::{self, Checkpoint};
use crate::compaction::Compactor;
use crate::dropping::Expiry;
use crate::quarantine::Quarantines;
use crate::recovery::Recovered;
use crate::segments::{SegmentWriter, Segments, Surveyor};
use crate::volume::Volume;
use crate::{Disk, DroppedRange, FileName, Folder, Losses, Options, QueueLoss, Record, RecordGroup, Seq, State, Time};

/// Between syncs, a mark record is still written this often, so that the stored time stays close to the real one.
const MARK_INTERVAL_MILLIS: u64 = 1000;

/// The journal's files in one folder, and the state that their records add up to.
pub struct Store<D> {
    volume: Volume<D>,
    options: Options,
    state: State,
    segments: Segments,
    writer: SegmentWriter,
    checkpoint: Checkpoint,
    surveyor: Surveyor,
    compactor: Compactor,
    expiry: Expiry,
    shedding: Option<Shedding>,
    /// See [`Self::take_dropped`].
    dropped: Vec<DroppedRange>,
    quarantines: Quarantines,
    /// The last sequence number when the store was opened, or when it last made a quarantine.
    last_seq_at_quarantine: Seq,
    /// The current time, as the caller last set it.
    time: Time,
    /// What the next mark record will give as [`State::default_limit`].
    default_limit: Option<u64>,
}

/// Totals since the store was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub bytes_written: u64,
    pub syncs: u64,
    /// Stretches of files that were found to have wrong checksums.
    pub damaged_ranges: u64,
}

/// The room on the disk, beside what the store's segments and checkpoint take.
#[derive(Clone, Copy, Debug)]
pub struct Space {
    /// Bytes that any program can use.
    pub free: u64,
    /// Bytes that the store holds in its reserve file.
    pub reserved: u64,
}

impl<D: Disk> Store<D> {
    fn new(volume: Volume<D>, options: Options, recovered: Recovered) -> Self {
        let Recovered { state, segments, writer, checkpoint, quarantines } = recovered;
        Self {
            volume,
            options,
            time: state.time,
            state,
            segments,
            writer,
            checkpoint,
            surveyor: Surveyor::default(),
            compactor: Compactor::new(),
            expiry: Expiry::default(),
            shedding: None,
            dropped: Vec::new(),
            quarantines: Quarantines::new(quarantines),
            last_seq_at_quarantine: 0,
            default_limit: None,
        }
    }

    /// Writes the group, which then survives a crash of the process but not yet a power cut.
    ///
    /// On success the group is emptied. After a failure it is unchanged, and the call can be repeated.
    pub fn append(&mut self, group: &mut RecordGroup) -> io::Result<()> {
        self.append_with(group, false)
    }

    /// Like [`Self::append`], for a caller whose next call after a success is [`Self::sync`]. The disk then works while
    /// the records are applied to the state.
    pub fn append_before_sync(&mut self, group: &mut RecordGroup) -> io::Result<()> {
        self.append_with(group, true)
    }

    fn append_with(&mut self, group: &mut RecordGroup, begins_sync: bool) -> io::Result<()> {
        if self.writer.is_full(&self.segments, &self.options) {
            self.seal()?;
        }
        if self.segments.open_segment().is_none() {
            if self.checkpoint.is_outdated(&self.segments) {
                self.write_checkpoint()?;
            }
            let number = self.next_segment_number();
            self.writer.start_segment(&mut self.volume, &mut self.segments, number)?;
        }
        // A mark follows each sync, to tell recovery how much of the segment that sync covered.
        if self.is_synced() || self.time.broker_millis >= self.state.time.broker_millis + MARK_INTERVAL_MILLIS {
            let mut mark = RecordGroup::default();
            mark.push(&self.mark(self.writer.synced_len()));
            self.writer.append(&mut self.volume, &mut self.segments, &mut self.state, &mut mark, false)?;
        }
        self.writer.append(&mut self.volume, &mut self.segments, &mut self.state, group, begins_sync)?;
        if !self.state.unaccounted.is_empty() {
            let gone = self.state.unaccounted.drain(..);
            let queued = gone.map(|(session, count)| QueueLoss { session, count, payload_bytes: 0 }).collect();
            self.segments.damage_log_mut().add_lost(Losses { queued, ..Losses::default() });
        }
        Ok(())
    }

    /// Makes everything that has been appended survive a power cut. After a failure, the call can be repeated.
    pub fn sync(&mut self) -> io::Result<()> {
        self.writer.sync(&mut self.volume, &mut self.segments)
    }

    pub fn is_synced(&self) -> bool {
        self.writer.is_synced(&self.segments)
    }

    fn seal(&mut self) -> io::Result<()> {
        self.writer.seal(&mut self.volume, &mut self.segments, &mut self.state)
    }

    fn mark(&self, synced_len: u64) -> Record<'static> {
        self.state.mark(synced_len, self.time, self.default_limit)
    }

    /// Never below the checkpoint's number, even if compaction has removed every segment, because recovery does not
    /// apply the records of a segment with a lower number.
    fn next_segment_number(&self) -> u64 {
        self.segments.next_number().max(self.checkpoint.number())
    }

    /// Writes a checkpoint and its spare. No segment may be open.
    fn write_checkpoint(&mut self) -> io::Result<()> {
        // A checkpoint's totals are trusted at the next start. Counting them can fail only where reads do, and those
        // files are then quarantined, with another count.
        _ = self.segments.recount_if_required(&mut self.volume, &mut self.state);
        let (mark, number) = (self.mark(0), self.next_segment_number());
        self.checkpoint.write(&mut self.volume, &self.state, mark, number)?;
        self.segments.has_unsaved_totals = false;
        self.checkpoint.ensure_spare(&mut self.volume, self.options.segment_bytes);
        Ok(())
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn options(&self) -> Options {
        self.options
    }

    /// Adapts the store to the room that it has: sets the size of a segment, and the most that one compaction may copy.
    pub fn set_file_sizes(&mut self, segment_bytes: u64, max_copy_bytes: u64) {
        self.options.segment_bytes = segment_bytes;
        self.compactor.set_max_copy_bytes(max_copy_bytes);
    }

    /// Sets what the next records will give as [`State::default_limit`].
    pub fn set_default_limit(&mut self, bytes: Option<u64>) {
        self.default_limit = bytes;
    }

    /// The time that was last set or, before that, the time of the last record.
    pub fn time(&self) -> Time {
        self.time
    }

    /// Sets the time that the next records are stamped with, and that messages expire by.
    pub fn set_time(&mut self, time: Time) {
        self.time = time;
    }

    pub fn disk(&mut self) -> &mut D {
        self.volume.disk()
    }

    pub fn into_disk(self) -> D {
        self.volume.into_disk()
    }

    pub fn counters(&self) -> Counters {
        Counters {
            bytes_written: self.volume.bytes_written(),
            syncs: self.volume.syncs(),
            damaged_ranges: self.segments.damage_log().damaged_ranges(),
        }
    }

    /// The files in which damage has been found since the last call.
    pub fn take_damaged(&mut self) -> Vec<FileName> {
        self.segments.damage_log_mut().take_damaged_files()
    }

    /// The messages that damage has destroyed since the last call.
    pub fn take_losses(&mut self) -> Losses {
        self.segments.damage_log_mut().take_lost()
    }

    /// The size of the segments and of the checkpoint's copies.
    pub fn disk_bytes(&self) -> u64 {
        self.checkpoint.disk_bytes() + self.segments.disk_bytes()
    }

    /// The size that counts against `disk_limit`: what the files take, and what they must be free to grow by without
    /// another record. That growth is the open segment's index, and two copies of the next checkpoint.
    ///
    /// A message's recipients are not known when it is admitted. So this also includes the room to index one message
    /// for every session, and to compact that.
    pub fn projected_bytes(&self) -> u64 {
        checkpoint::projected_bytes(&self.segments, &self.checkpoint, &self.state)
    }

    /// About how much memory the store takes, apart from its [`State`] and the files that are [`Self::in_memory`].
    pub fn index_heap_bytes(&self) -> usize {
        let shedding = self.shedding.as_ref().map_or(0, |shedding| shedding.round.heap_bytes());
        let indexes = self.segments.heap_bytes() + self.writer.heap_bytes();
        indexes + self.compactor.heap_bytes() + shedding + self.volume.background_heap_bytes()
    }

    /// Resizes the reserve file to `target` bytes. While the disk is full, it may grow to `max_len` with freed space.
    pub fn maintain_reserve(&mut self, target: u64, max_len: u64) -> io::Result<Space> {
        let free = self.volume.maintain_reserve(target, max_len)?;
        Ok(Space { free, reserved: self.reserved_bytes() })
    }

    /// The size of the reserve file.
    pub fn reserved_bytes(&self) -> u64 {
        self.volume.reserved_bytes()
    }
}

impl Store<Folder> {
    /// Opens the files that make up the store as it is now, and gives for each the length to copy. A file is only ever
    /// appended to or replaced, so those bytes stay the same while the store goes on.
    pub fn backup_files(&mut self) -> io::Result<Vec<(FileName, File, u64)>> {
        if self.in_memory().is_some() {
            return Err(io::Error::other("the disk takes no writes, so a part of the store is only in memory"));
        }
        let mut files = self.disk().list()?;
        files.retain(|(name, _)| matches!(name, FileName::Checkpoint(_) | FileName::Spare(_) | FileName::ImportNote));
        files.extend(self.segments.iter().map(|segment| (segment.name(), segment.len)));
        files.into_iter().map(|(name, len)| Ok((name, self.disk().open_for_backup(name)?, len))).collect()
    }
}
