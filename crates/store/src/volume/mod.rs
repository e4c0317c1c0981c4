//! The store's view of its [`Disk`], which handles the faults of a medium that is shared, cheap or loose.
//!
//! Reads go through [`ReadFaults`]. Writes take space from the [`Reserve`] when the disk is full. An [`Overlay`] in
//! memory takes every change while the disk cannot be written at all. [`Background`] spares the wait for a slow disk.

mod background;
mod overlay;
mod read_faults;
mod reserve;

use std::io;
use std::ops::Range;

pub use background::Activity;
use background::Background;
pub(crate) use overlay::{Overlay, PendingQuarantine};
pub use read_faults::FailedRead;
pub(crate) use read_faults::ReadFaults;
use reserve::Reserve;
pub(crate) use reserve::is_full;

use crate::{Disk, FileName};

const REWRITE_CHUNK: usize = 128 << 10;

/// A [`Disk`], with its fault handling and a count of what has been written to it.
pub(crate) struct Volume<D> {
    disk: D,
    read_faults: ReadFaults,
    reserve: Reserve,
    background: Background,
    /// Present while changes are kept in memory.
    overlay: Option<Overlay>,
    /// The state of the generator behind [`Self::next_salt`].
    salt_seed: u64,
    bytes_written: u64,
    syncs: u64,
}

impl<D: Disk> Volume<D> {
    pub fn new(disk: D, salt_seed: u64) -> Self {
        Self {
            disk,
            read_faults: ReadFaults::default(),
            reserve: Reserve::default(),
            background: Background::default(),
            overlay: None,
            salt_seed,
            bytes_written: 0,
            syncs: 0,
        }
    }

    /// The disk itself, bypassing the masks, the reserve and the overlay.
    pub fn disk(&mut self) -> &mut D {
        &mut self.disk
    }

    pub fn into_disk(self) -> D {
        self.disk
    }

    pub fn bytes_written(&self) -> u64 {
        self.bytes_written
    }

    pub fn syncs(&self) -> u64 {
        self.syncs
    }

    /// A salt for a new file's checksums, from a linear congruential generator.
    pub fn next_salt(&mut self) -> u32 {
        self.salt_seed = self.salt_seed.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
        (self.salt_seed >> 32) as u32
    }

    /// Fills `into`. Bytes that are masked, or past the end of the file, come back as filler that is never a frame.
    pub fn read(&mut self, name: FileName, offset: u64, into: &mut [u8]) -> io::Result<()> {
        match &self.overlay {
            Some(overlay) if overlay.files.contains_key(&name) => overlay.read(name, offset, into),
            _ => self.read_faults.read(&mut self.disk, name, offset, into),
        }
    }

    pub fn create(&mut self, name: FileName) -> io::Result<()> {
        match &mut self.overlay {
            Some(overlay) => overlay.create(name),
            None => self.reserve.retry_with_space(&mut self.disk, 0, |disk| disk.create(name))?,
        }
        Ok(())
    }

    pub fn write(&mut self, name: FileName, offset: u64, bytes: &[u8]) -> io::Result<()> {
        // A write that fails may still have worn the medium, so it is counted too.
        self.bytes_written += bytes.len() as u64;
        self.write_uncounted(name, offset, bytes)
    }

    fn write_uncounted(&mut self, name: FileName, offset: u64, bytes: &[u8]) -> io::Result<()> {
        match &mut self.overlay {
            Some(overlay) => overlay.write(name, offset, bytes),
            None => self.reserve.write(&mut self.disk, name, offset, bytes),
        }
    }

    /// Reads a range from the kernel's cache and writes it again. After a failed sync, the kernel may treat those bytes
    /// as written although they never reached the medium.
    pub fn rewrite(&mut self, name: FileName, range: Range<u64>) -> io::Result<()> {
        let mut bytes = vec![0; REWRITE_CHUNK];
        for offset in range.clone().step_by(REWRITE_CHUNK) {
            let bytes = &mut bytes[..(range.end - offset).min(REWRITE_CHUNK as u64) as usize];
            self.read(name, offset, bytes)?;
            self.write(name, offset, bytes)?;
        }
        Ok(())
    }

    pub fn truncate(&mut self, name: FileName, len: u64) -> io::Result<()> {
        self.background.forget_file(name);
        match &mut self.overlay {
            Some(overlay) => overlay.truncate(name, len),
            None => self.disk.truncate(name, len),
        }
    }

    /// Syncs a file. A failed sync is never repeated here, because the kernel forgets what it could not write. If the
    /// cause was a full disk, the reserve makes room for the caller to [`Self::rewrite`] those bytes.
    pub fn sync(&mut self, name: FileName) -> io::Result<()> {
        self.syncs += 1;
        if self.overlay.is_some() {
            return Ok(());
        }
        let result = self.disk.sync(name);
        if let Err(error) = &result {
            self.reserve.release_after_failed_sync(&mut self.disk, error);
        }
        result
    }

    /// See [`Disk::begin_sync`].
    pub fn begin_sync(&mut self, name: FileName) {
        if self.overlay.is_none() {
            self.disk.begin_sync(name);
        }
    }

    pub fn sync_folder(&mut self) -> io::Result<()> {
        self.syncs += 1;
        if self.overlay.is_some() { Ok(()) } else { self.disk.sync_folder() }
    }

    pub fn rename(&mut self, from: FileName, to: FileName) -> io::Result<()> {
        match &mut self.overlay {
            Some(overlay) => overlay.rename(from, to)?,
            None => self.reserve.reclaim_freed_space(&mut self.disk, |disk| disk.rename(from, to))?,
        }
        self.read_faults.forget(to);
        self.background.forget_file(to);
        Ok(())
    }

    /// Syncs [`FileName::Draft`], renames it to `name`, and syncs the folder. A crash then leaves all of the file or
    /// none.
    pub fn commit_draft(&mut self, name: FileName) -> io::Result<()> {
        self.sync(FileName::Draft)?;
        self.rename(FileName::Draft, name)?;
        self.sync_folder()
    }

    pub fn remove(&mut self, name: FileName) -> io::Result<()> {
        self.background.forget_file(name);
        match &mut self.overlay {
            Some(overlay) => overlay.remove(name),
            None => self.reserve.reclaim_freed_space(&mut self.disk, |disk| disk.remove(name))?,
        }
        self.read_faults.forget(name);
        Ok(())
    }

    /// Keeps a copy of a damaged file. A masked file is skipped: it is not damaged, and a quarantine already holds it.
    pub fn keep_damaged_copy(&mut self, name: FileName) -> io::Result<()> {
        if self.is_masked(name) {
            return Ok(());
        }
        match &mut self.overlay {
            Some(overlay) => overlay.damaged.push(name),
            None => self.disk.keep_damaged_copy(name)?,
        }
        Ok(())
    }

    /// Fails unless a new file can be written, synced and renamed. It uses the two temporary names, which recovery
    /// removes if a crash leaves them behind.
    pub fn test_writing(&mut self) -> io::Result<()> {
        self.create(FileName::Draft)?;
        let written =
            self.write_uncounted(FileName::Draft, 0, &[0]).and_then(|()| self.commit_draft(FileName::Compacted));
        written.and(self.remove(FileName::Draft)).and(self.remove(FileName::Compacted))
    }
}

/// Reads and writes that need not wait for a slow disk.
impl<D: Disk> Volume<D> {
    pub fn background(&mut self) -> &mut Background {
        &mut self.background
    }

    pub fn background_heap_bytes(&self) -> usize {
        self.background.heap_bytes()
    }

    /// Like [`Self::read`], but within [`crate::Store::without_waiting`] it may fail with `WouldBlock`.
    pub fn try_read(&mut self, name: FileName, offset: u64, into: &mut [u8]) -> io::Result<()> {
        let is_on_disk = !self.is_in_memory(name) && !self.is_masked(name);
        if is_on_disk && self.background.read(&mut self.disk, name, offset, into)? {
            return Ok(());
        }
        self.read(name, offset, into)
    }

    /// Like [`Self::write`], but within [`crate::Store::without_waiting`] it may fail with `WouldBlock`.
    pub fn try_write(&mut self, name: FileName, offset: u64, bytes: &[u8]) -> io::Result<()> {
        if self.overlay.is_none() && self.background.write(&mut self.disk, name, offset, bytes)? {
            self.bytes_written += bytes.len() as u64;
            self.syncs += 1;
            return Ok(());
        }
        self.write(name, offset, bytes)
    }

    /// Runs `work` so that it never fails with `WouldBlock`, for work that is too long to repeat for each read.
    pub fn waiting_for_disk<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let current = self.background.current.take();
        let result = work(self);
        self.background.current = current;
        result
    }
}

/// Reads that fail.
impl<D: Disk> Volume<D> {
    pub fn read_faults(&self) -> &ReadFaults {
        &self.read_faults
    }

    pub fn read_faults_mut(&mut self) -> &mut ReadFaults {
        &mut self.read_faults
    }

    /// Whether the store treats any part of the file as absent, because the disk would not read it.
    pub fn is_masked(&self, name: FileName) -> bool {
        self.read_faults.masks().has(name)
    }

    /// Reads each failing block again.
    pub fn retry_reads(&mut self) {
        self.read_faults.retry(&mut self.disk);
    }
}

/// The reserve of disk space.
impl<D: Disk> Volume<D> {
    pub fn reserved_bytes(&self) -> u64 {
        self.reserve.len()
    }

    /// Takes over the reserve file that an earlier process left.
    pub fn adopt_reserve(&mut self, len: u64) {
        self.reserve.adopt(len);
    }

    /// Resizes the reserve, unless the disk takes no writes. Returns the disk's free bytes.
    pub fn maintain_reserve(&mut self, target: u64, max_len: u64) -> io::Result<u64> {
        match self.overlay {
            Some(_) => self.disk.free_bytes(),
            None => self.reserve.maintain(&mut self.disk, target, max_len),
        }
    }

    /// Runs `change` on the disk itself, and repeats it with space from the reserve while the disk is full.
    pub fn retry_with_space(&mut self, change: impl FnMut(&mut D) -> io::Result<()>) -> io::Result<()> {
        self.reserve.retry_with_space(&mut self.disk, 0, change)
    }

    /// Like [`Self::retry_with_space`]. If the disk is full, the reserve then takes the space that `change` freed.
    pub fn reclaim_freed_space(&mut self, change: impl FnMut(&mut D) -> io::Result<()>) -> io::Result<()> {
        self.reserve.reclaim_freed_space(&mut self.disk, change)
    }
}

/// The overlay in memory.
impl<D: Disk> Volume<D> {
    pub fn overlay(&self) -> Option<&Overlay> {
        self.overlay.as_ref()
    }

    pub fn overlay_mut(&mut self) -> Option<&mut Overlay> {
        self.overlay.as_mut()
    }

    pub fn set_overlay(&mut self, overlay: Option<Overlay>) {
        self.overlay = overlay;
    }

    /// Whether the file exists only in the overlay.
    pub fn is_in_memory(&self, name: FileName) -> bool {
        self.overlay.as_ref().is_some_and(|overlay| overlay.files.contains_key(&name))
    }

    /// Runs `work` with the overlay detached, so that its operations on the volume reach the disk.
    pub fn bypass_overlay(&mut self, work: impl FnOnce(&mut Self, &mut Overlay) -> io::Result<()>) -> io::Result<()> {
        let mut overlay = self.overlay.take().expect("only a store that is in memory is written back");
        let result = work(self, &mut overlay);
        self.overlay = Some(overlay);
        result
    }
}
