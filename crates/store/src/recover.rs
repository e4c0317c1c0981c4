//! Opens a store: the newest checkpoint, the records since, and the indexes of the older segments.
//!
//! Reading changes nothing on the disk, so a store that is refused, or only checked, is left as it was.

use std::io;

use crate::frame::{FIRST_FRAME, FRAME_HEAD, Found, Header, Scanner};
use crate::index::Builder;
use crate::segment::{Index, Segment};
use crate::{Counters, Disk, FORMAT_VERSION, Name, Options, Record, State, Store, Time};

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("{0} has format version {1}, and this Weir reads only up to {FORMAT_VERSION}")]
    Newer(Name, u32),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// What was amiss.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Findings {
    /// Bytes at the end of the journal that a crash left unfinished. None of them had been synced.
    pub torn_bytes: u64,
    /// Files without a header, of which nothing can be trusted.
    unreadable: Vec<Name>,
    leftovers: Vec<Name>,
    is_checkpoint_damaged: bool,
}

/// Applies a frame that is, or has just been put, at `offset`.
#[inline]
pub(crate) fn take_frame(state: &mut State, mut builder: Option<&mut Builder>, offset: u64, body: &[u8]) {
    let len = (FRAME_HEAD + body.len()) as u32;
    for record in Record::all_in(body) {
        if let (Record::Message(message), Some(builder)) = (&record, &mut builder) {
            builder.add(message, offset, len, |_| true);
        }
        state.apply(&record, len);
    }
}

impl<D: Disk> Store<D> {
    /// Reads the store. Call [`Self::mend`] before changing it.
    pub fn read(mut disk: D, options: Options) -> Result<(Self, Findings), OpenError> {
        let (mut files, mut findings) = (Vec::new(), Findings::default());
        let mut listed = disk.list()?;
        listed.sort();
        for (name, len) in listed {
            match name {
                Name::Reserve => {}
                Name::Draft | Name::Compacted => findings.leftovers.push(name),
                Name::Segment(_) | Name::Checkpoint(_) => match Header::read(&mut disk, name, len)? {
                    Some(header) if header.version > FORMAT_VERSION => {
                        return Err(OpenError::Newer(name, header.version));
                    }
                    Some(header) => files.push((name, len, header)),
                    None => findings.unreadable.push(name),
                },
            }
        }
        let mut store = Self {
            disk,
            options,
            state: State::default(),
            segments: Vec::new(),
            checkpoint: (0, 0),
            synced_len: 0,
            must_rewrite: false,
            has_stray_tail: false,
            job: None,
            time: Time::default(),
            counters: Counters { damaged_ranges: findings.unreadable.len() as u64, ..Counters::default() },
            newly_damaged: findings.unreadable.clone(),
        };
        if let Some((Name::Checkpoint(number), len, header)) = files.last().copied() {
            files.pop();
            store.read_checkpoint(number, len, header, &mut findings)?;
        }
        for (name, len, header) in files {
            match name {
                Name::Segment(number) if store.segments.last().is_none_or(|last| last.covers < number) => {
                    let index = Index::Written(Vec::new());
                    store.segments.push(Segment::new(number, header, len, index));
                }
                _ => findings.leftovers.push(name),
            }
        }
        (0..store.segments.len()).try_for_each(|at| store.read_segment(at, &mut findings))?;
        store.time = store.state.time;
        Ok((store, findings))
    }

    fn read_checkpoint(&mut self, number: u64, len: u64, header: Header, findings: &mut Findings) -> io::Result<()> {
        let (mut scanner, mut marks) = (Scanner::new(Name::Checkpoint(number), header.salt, FIRST_FRAME, len), 0);
        let before = self.counters.damaged_ranges;
        while let Some(found) = scanner.next(&mut self.disk)? {
            match found {
                Found::Frame { offset, body } => {
                    marks += usize::from(matches!(Record::all_in(body).next(), Some(Record::Mark { .. })));
                    take_frame(&mut self.state, None, offset, body);
                }
                Found::Gap { .. } => self.counters.damaged_ranges += 1,
            }
        }
        if marks < 2 || self.counters.damaged_ranges > before {
            self.counters.damaged_ranges = self.counters.damaged_ranges.max(before + 1);
            self.newly_damaged.push(Name::Checkpoint(number));
            findings.is_checkpoint_damaged = true;
        }
        self.checkpoint = (number, len);
        Ok(())
    }

    fn read_segment(&mut self, at: usize, findings: &mut Findings) -> io::Result<()> {
        let is_last = at + 1 == self.segments.len();
        let segment = &mut self.segments[at];
        let needs_replay = segment.number >= self.checkpoint.0;
        if is_last && needs_replay {
            return self.read_last_segment(at, findings);
        }
        match segment.read_extents(&mut self.disk)? {
            Some(extents) => segment.index = Index::Written(extents),
            None => {
                segment.rebuild_index(&mut self.disk)?;
                self.note_damage(at);
            }
        }
        if needs_replay { self.replay(at, None) } else { Ok(()) }
    }

    /// The last segment is opened again even if it ends in an index, since that may never have been synced.
    fn read_last_segment(&mut self, at: usize, findings: &mut Findings) -> io::Result<()> {
        let (mut scanner, mut builder) = (self.segments[at].scanner(), Builder::default());
        let (mut synced_len, mut gaps) = (FIRST_FRAME, Vec::new());
        while let Some(found) = scanner.next(&mut self.disk)? {
            match found {
                Found::Frame { body, .. } => {
                    if let Some(Record::Mark { synced_len: len, .. }) = Record::all_in(body).next() {
                        synced_len = len;
                        gaps.retain(|(offset, _)| *offset >= len);
                    }
                }
                // Whatever comes after an unfinished write must go too, or records would be missing in between.
                // Such a write leaves blank sectors or a short file. Anything else is damage, and is salvaged.
                Found::Gap { offset, is_blank } => {
                    gaps.push((offset, is_blank || scanner.offset >= self.segments[at].len))
                }
            }
        }
        let segment = &mut self.segments[at];
        let torn = gaps.into_iter().find(|(offset, is_torn)| *offset >= synced_len && *is_torn);
        let end = torn.map_or(segment.len, |(offset, _)| offset);
        findings.torn_bytes = std::mem::replace(&mut segment.len, end) - end;
        self.replay(at, Some(&mut builder))?;
        (self.segments[at].index, self.segments[at].is_open) = (Index::InMemory(builder), true);
        self.synced_len = synced_len.min(end);
        Ok(())
    }

    fn replay(&mut self, at: usize, mut builder: Option<&mut Builder>) -> io::Result<()> {
        let mut scanner = self.segments[at].scanner();
        while let Some(found) = scanner.next(&mut self.disk)? {
            match found {
                Found::Frame { offset, body } => take_frame(&mut self.state, builder.as_deref_mut(), offset, body),
                Found::Gap { .. } => self.note_damage(at),
            }
        }
        Ok(())
    }

    /// Reads all that [`Self::read`] left unread, to find any damage in it.
    pub fn verify(&mut self) -> io::Result<()> {
        for at in 0..self.segments.partition_point(|segment| segment.number < self.checkpoint.0) {
            let mut scanner = self.segments[at].scanner();
            while let Some(found) = scanner.next(&mut self.disk)? {
                if matches!(found, Found::Gap { .. }) {
                    self.note_damage(at);
                }
            }
        }
        Ok(())
    }

    /// Cuts a torn tail, clears away what a crash left, and makes sure of what the last process wrote. It
    /// needs no free space.
    pub fn mend(&mut self, findings: &Findings) -> io::Result<()> {
        self.disk.sync_folder()?;
        for name in &findings.unreadable {
            self.disk.set_aside(*name)?;
        }
        findings.unreadable.iter().chain(&findings.leftovers).try_for_each(|name| self.disk.remove(*name))?;
        if findings.is_checkpoint_damaged {
            self.disk.set_aside(Name::Checkpoint(self.checkpoint.0))?;
            // So that the next is written at the first chance.
            self.checkpoint.1 = 0;
        }
        // The last process may have been killed before its sync, or after one that failed.
        (self.has_stray_tail, self.must_rewrite) = (findings.torn_bytes > 0, !self.is_synced());
        if let Some(last) = self.segments.last().filter(|last| last.is_open) {
            if self.has_stray_tail {
                self.disk.truncate(last.name(), last.len)?;
            }
            self.sync_open()?;
            self.has_stray_tail = false;
        }
        Ok(())
    }
}
