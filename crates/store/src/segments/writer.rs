//! Writes the open segment: starts it, appends groups of records, syncs it, and seals it with its index.
//!
//! Any of these operations may fail. It then leaves the journal as it was, so the same call can be made again.

use std::io;

use super::survey::count_released;
use super::{AudienceWriter, Segment, SegmentIndex, Segments};
use crate::disk::BLOCK;
use crate::format::audience::Definition;
use crate::format::frame::{FIRST_FRAME_OFFSET, FRAME_HEADER_LEN, FileHeader};
use crate::format::index::ENTRY_LEN;
use crate::format::index_builder::IndexBuilder;
use crate::state::Released;
use crate::volume::Volume;
use crate::{Disk, FileName, Options, Record, RecordGroup, Seq, State};

/// How far the open segment is synced, and what failed writes or syncs have left to repair in it.
#[derive(Default)]
pub(crate) struct SegmentWriter {
    /// How much of the open segment is known to be on the medium.
    synced_len: u64,
    /// A sync has failed, so the bytes after `synced_len` must be written again before the next one.
    must_rewrite: bool,
    /// A failed write may have left bytes past the end of the open segment.
    has_stray_tail: bool,
    /// No further record may be appended to the open segment.
    must_seal: bool,
    /// The audiences that this process has written to the open segment.
    audiences: Option<AudienceWriter>,
    /// A message that comes with its own list of recipients is written with it.
    pub is_without_audiences: bool,
}

/// Applies the records in the frame at `offset`, and adds what `index` needs of the frame.
#[inline]
pub(super) fn apply_frame(
    state: &mut State,
    mut index: Option<&mut IndexBuilder>,
    (offset, body): (u64, &[u8]),
    release: &mut impl FnMut(Released),
) {
    let len = (FRAME_HEADER_LEN + body.len()) as u32;
    if let (Some(definition), Some(index)) = (Definition::decode(body), &mut index) {
        return index.define(definition);
    }
    for record in Record::decode_all(body) {
        if let (Record::Message(message), Some(index)) = (&record, &mut index) {
            index.add(message, offset, len, |_| true);
        }
        state.apply_and_release(&record, len, release);
    }
}

fn open_segment(segments: &mut Segments) -> &mut Segment {
    segments.list.last_mut().expect("the caller has checked that a segment is open")
}

fn index_of(unsealed: &mut Segment) -> &mut IndexBuilder {
    let SegmentIndex::InMemory(index) = &mut unsealed.index else { unreachable!("the segment has not been sealed") };
    index
}

impl SegmentWriter {
    /// A writer for the last segment of an earlier process, of which `synced_len` bytes are known to have been synced.
    pub(super) fn resume(synced_len: u64, must_seal: bool) -> Self {
        Self { synced_len, must_seal, ..Self::default() }
    }

    pub fn synced_len(&self) -> u64 {
        self.synced_len
    }

    pub fn heap_bytes(&self) -> usize {
        self.audiences.as_ref().map_or(0, AudienceWriter::heap_bytes)
    }

    /// Whether everything that has been appended would survive a power cut.
    pub fn is_synced(&self, segments: &Segments) -> bool {
        segments.open_segment().is_none_or(|open| open.len == self.synced_len)
    }

    /// Whether a segment is open that must be sealed before the next append.
    pub fn is_full(&self, segments: &Segments, options: &Options) -> bool {
        let Some(open) = segments.open_segment() else { return false };
        let entries = if let SegmentIndex::InMemory(index) = &open.index { index.size() } else { 0 };
        let entries = entries + self.heap_bytes() / (2 * ENTRY_LEN);
        // Damage may have destroyed the definition of an audience that later messages would be written for.
        self.must_seal || open.is_damaged || open.len >= options.segment_bytes || entries >= options.segment_entries
    }

    /// Makes the next append go to a new segment.
    pub fn seal_before_next_append(&mut self) {
        self.must_seal = true;
    }

    /// Creates a new open segment. Its first block holds only the header and padding.
    pub fn start_segment(
        &mut self,
        volume: &mut Volume<impl Disk>,
        segments: &mut Segments,
        number: u64,
    ) -> io::Result<()> {
        let header = FileHeader::new(volume.next_salt(), number);
        let mut bytes = header.encode();
        let mut padding = RecordGroup::default();
        padding.push_raw(|bytes| bytes.resize((BLOCK - FIRST_FRAME_OFFSET) as usize, 0));
        bytes.extend(padding.fill_checksums(header.salt, FIRST_FRAME_OFFSET));
        volume.create(FileName::Draft)?;
        volume.write(FileName::Draft, 0, &bytes)?;
        volume.commit_draft(FileName::Segment(number))?;
        let (index, last_seq) = (SegmentIndex::InMemory(Box::default()), segments.last_seq_before(segments.len()));
        segments.list.push(Segment { is_open: true, last_seq, ..Segment::new(number, header, BLOCK, index) });
        self.audiences = None;
        self.synced_len = BLOCK;
        self.must_seal = false;
        Ok(())
    }

    /// Writes a group to the open segment. On success it applies the records to `state` and the index, and empties the
    /// group. With `begins_sync`, the disk syncs meanwhile, and [`Self::sync`] must come next.
    pub fn append(
        &mut self,
        volume: &mut Volume<impl Disk>,
        segments: &mut Segments,
        state: &mut State,
        group: &mut RecordGroup,
        begins_sync: bool,
    ) -> io::Result<()> {
        let (open, closed) = segments.list.split_last_mut().expect("the caller has checked that a segment is open");
        let start = open.len;
        let mut rewritten = group.has_long_list().then(|| {
            let first_number = index_of(open).unused_audience();
            self.audiences.get_or_insert_with(|| AudienceWriter::new(first_number)).rewrite(
                group,
                start,
                self.is_without_audiences,
            )
        });
        let written = rewritten.as_mut().unwrap_or(group);
        // After a failure, the file may lack definitions that the writer of the audiences counts as written.
        self.write_at_end(volume, open, written).inspect_err(|_| self.audiences = None)?;
        // If the padding fails, the sync tries it again and reports the error.
        if begins_sync && !self.must_rewrite && self.pad(volume, open).is_ok() {
            volume.begin_sync(open.name());
        }
        let (index, release) = (index_of(open), &mut |released| count_released(closed, released));
        for (offset, body) in written.frames() {
            apply_frame(state, Some(index), (start + offset, body), release);
        }
        open.follow_index();
        group.clear();
        Ok(())
    }

    fn write_at_end(
        &mut self,
        volume: &mut Volume<impl Disk>,
        open: &mut Segment,
        group: &mut RecordGroup,
    ) -> io::Result<()> {
        if self.has_stray_tail {
            // Recovery must not take intact frames that a failed write left there for a part of the journal.
            volume.truncate(open.name(), open.len)?;
            self.sync_file(volume, open.name())?;
            self.has_stray_tail = false;
        }
        if let Err(error) = volume.write(open.name(), open.len, group.fill_checksums(open.salt, open.len)) {
            self.has_stray_tail = true;
            return Err(error);
        }
        open.len += group.len() as u64;
        Ok(())
    }

    /// Pads the open segment to a whole block and syncs it, unless it is already synced.
    pub fn sync(&mut self, volume: &mut Volume<impl Disk>, segments: &mut Segments) -> io::Result<()> {
        if self.is_synced(segments) {
            return Ok(());
        }
        let open = open_segment(segments);
        self.pad(volume, open)?;
        self.sync_without_padding(volume, open)
    }

    /// Fills the last block of the open segment, so that a later write never touches a block that has been synced.
    fn pad(&mut self, volume: &mut Volume<impl Disk>, open: &mut Segment) -> io::Result<()> {
        if open.len.is_multiple_of(BLOCK) && !self.has_stray_tail {
            return Ok(());
        }
        let mut padding = RecordGroup::default();
        if !open.len.is_multiple_of(BLOCK) {
            // A frame's body has at least one byte.
            let body_start = open.len + FRAME_HEADER_LEN as u64;
            let zeros = (body_start + 1).next_multiple_of(BLOCK) - body_start;
            padding.push_raw(|bytes| bytes.resize(bytes.len() + zeros as usize, 0));
        }
        self.write_at_end(volume, open, &mut padding)
    }

    fn sync_without_padding(&mut self, volume: &mut Volume<impl Disk>, open: &Segment) -> io::Result<()> {
        if self.must_rewrite {
            volume.rewrite(open.name(), self.synced_len..open.len)?;
        }
        self.sync_file(volume, open.name())?;
        self.synced_len = open.len;
        self.must_rewrite = false;
        Ok(())
    }

    fn sync_file(&mut self, volume: &mut Volume<impl Disk>, name: FileName) -> io::Result<()> {
        let result = volume.sync(name);
        self.must_rewrite |= result.is_err();
        result
    }

    /// Ends the open segment, if there is one, by writing its index and syncing it.
    pub fn seal(
        &mut self,
        volume: &mut Volume<impl Disk>,
        segments: &mut Segments,
        state: &mut State,
    ) -> io::Result<()> {
        if segments.open_segment().is_none() {
            return Ok(());
        }
        let open = open_segment(segments);
        let len = open.len;
        // The totals do not include this segment yet, so their last message is the previous one.
        let (mut frames, summary) = index_of(open)
            .finish(len, |queue| state.sessions.queue(queue.session(), queue.lane()).map_or(0, |totals| totals.last()));
        self.write_at_end(volume, open, &mut frames)?;
        self.sync_without_padding(volume, open)?;
        segments.close(volume, state);
        self.audiences = None;
        let open = open_segment(segments);
        open.index = summary.into();
        if let Some(overlay) = volume.overlay_mut() {
            overlay.shrink_file(open.name());
        }
        Ok(())
    }

    /// Makes the segment that an earlier process left open safe to append to. That process may have been killed before
    /// its sync or after one that failed, so the unsynced part is written again and synced.
    pub fn repair_tail(
        &mut self,
        volume: &mut Volume<impl Disk>,
        segments: &Segments,
        is_torn: bool,
    ) -> io::Result<()> {
        let Some(open) = segments.open_segment() else { return Ok(()) };
        self.has_stray_tail = is_torn;
        self.must_rewrite = open.len != self.synced_len;
        if is_torn {
            volume.truncate(open.name(), open.len)?;
        }
        self.sync_without_padding(volume, open)?;
        self.has_stray_tail = false;
        Ok(())
    }

    /// Closes the open segment unsealed, because the disk takes no writes. [`seal_abandoned`] finishes it later.
    ///
    /// Returns a copy of its unsynced end, which is only in the kernel's cache and would be lost if the disk were
    /// unmounted. The copy is empty if the end is longer than `max_copy_len` or cannot be read.
    pub fn abandon(
        &mut self,
        volume: &mut Volume<impl Disk>,
        segments: &mut Segments,
        state: &mut State,
        max_copy_len: usize,
    ) -> Vec<u8> {
        self.has_stray_tail = false;
        self.must_rewrite = false;
        if segments.open_segment().is_none() {
            return Vec::new();
        }
        segments.close(volume, state);
        let open = open_segment(segments);
        open.unsynced_from = Some(self.synced_len);
        let len = (open.len - self.synced_len) as usize;
        if len > max_copy_len {
            return Vec::new();
        }
        let mut unsynced = vec![0; len];
        match volume.disk().read(open.name(), self.synced_len, &mut unsynced) {
            Ok(()) => unsynced,
            Err(_) => Vec::new(),
        }
    }
}

/// Seals the segment that [`SegmentWriter::abandon`] closed, if there is one, given the copy that it returned. Returns
/// how much longer that made the file.
pub(crate) fn seal_abandoned(
    volume: &mut Volume<impl Disk>,
    segments: &mut Segments,
    unsynced: &[u8],
) -> io::Result<u64> {
    let Some(segment) = segments.list.iter_mut().find(|segment| segment.unsynced_from.is_some()) else { return Ok(0) };
    let (name, len, from) = (segment.name(), segment.len, segment.unsynced_from.unwrap_or(0));
    // A quarantine shares a masked file, so the file must not change. Compaction will replace it.
    if volume.is_masked(name) {
        segment.unsynced_from = None;
        return Ok(0);
    }
    // The totals have moved on since the segment was closed, so any older message may be a queue's previous one.
    let (mut frames, summary) = index_of(segment).finish(len, |_| Seq::MAX);
    volume.truncate(name, len)?;
    let rewritten =
        if unsynced.is_empty() { volume.rewrite(name, from..len) } else { volume.write(name, from, unsynced) };
    match rewritten.and_then(|()| volume.write(name, len, frames.fill_checksums(segment.salt, len))) {
        Ok(()) => {
            volume.sync(name)?;
            segment.len += frames.len() as u64;
            segment.index = summary.into();
        }
        // The limit on file sizes has been lowered below this file's size. Recovery will rebuild its index.
        Err(error) if error.kind() == io::ErrorKind::FileTooLarge => {
            volume.truncate(name, len)?;
            volume.sync(name)?;
        }
        Err(error) => return Err(error),
    }
    segment.unsynced_from = None;
    Ok(segment.len - len)
}
