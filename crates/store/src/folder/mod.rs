//! The real [`Disk`]: a folder in the file system, locked against a second broker.
//!
//! Files are opened relative to the folder's descriptor, so a broker that has given up root needs no permission on the
//! folders above it.

mod background_thread;
mod read_speed;
mod sync_thread;

use std::collections::BTreeMap;
use std::fs::{DirBuilder, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use background_thread::BackgroundThread;
use nix::sys::resource::{Resource, getrlimit};
use read_speed::ReadSpeed;
// Unlike the C library's plain calls, these take 64-bit offsets, sizes and inode numbers on 32 bits too.
use rustix::fs::{
    AtFlags, Dir, FallocateFlags, FlockOperation, Mode, OFlags, fallocate, flock, fstatvfs, linkat, mkdirat, openat,
    renameat, unlinkat,
};
use rustix::io::Errno;
use sync_thread::SyncThread;

use crate::{Completion, Disk, FileName};

const MAX_OPEN_FILES: usize = 6;
/// A slow disk is read in pieces of this size, so that a commit does not wait behind more.
const BACKGROUND_READ_LEN: usize = 64 << 10;
/// How many `NAME.damaged` files are kept.
const MAX_DAMAGED_COPIES: usize = 4;
const QUARANTINE_PREFIX: &str = "quarantine-";

struct OpenFile {
    name: FileName,
    file: Arc<File>,
    /// Files are opened for writing only when they are written, so that a read-only disk can still be read.
    is_writable: bool,
}

/// The store's folder, or one of its quarantine subfolders.
#[derive(Default)]
pub struct Folder {
    path: PathBuf,
    /// `None` until the folder could be opened. The lock is on the folder itself, so that taking it changes nothing.
    folder: Option<Arc<File>>,
    /// A cache of open files, most recently used first.
    open: Vec<OpenFile>,
    /// Descriptors that are closed when the process has run out, so that many clients cannot keep the store from
    /// opening files.
    spare_descriptors: Vec<File>,
    /// The bytes written to each file since its last sync.
    unsynced: BTreeMap<FileName, u64>,
    /// Started by the first sync.
    sync_thread: Option<SyncThread>,
    /// The file whose sync has begun and has not been waited for, with the bytes that it has to write.
    begun_sync: Option<(FileName, u64)>,
    /// Started when the disk first proves to be slow.
    background_thread: Option<BackgroundThread>,
    read_speed: ReadSpeed,
}

/// Opens the folder and takes an exclusive lock on it.
fn lock(path: &Path) -> io::Result<Arc<File>> {
    let folder = File::options().read(true).custom_flags(nix::libc::O_DIRECTORY).open(path)?;
    match flock(&folder, FlockOperation::NonBlockingLockExclusive) {
        Err(Errno::WOULDBLOCK) => Err(io::Error::new(ErrorKind::ResourceBusy, "another process has it locked")),
        locked => Ok(locked.map(|()| Arc::new(folder))?),
    }
}

/// Locks the folder. A missing folder is first created and given to `owner`, a user id and a group id.
fn make_and_lock(path: &Path, owner: Option<(u32, u32)>) -> io::Result<Arc<File>> {
    if !path.try_exists()? {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        let made = File::options().read(true).custom_flags(nix::libc::O_NOFOLLOW).open(path)?;
        if let Some((user, group)) = owner {
            fchown(made, Some(user), Some(group))?;
        }
        File::open(path.join(".."))?.sync_all()?;
    }
    lock(path)
}

impl Folder {
    /// Opens and locks the folder. A missing folder is first created and given to `owner`, a user id and a group id.
    ///
    /// It fails only if another process has locked the folder, or the path cannot be a folder. After any other error,
    /// each later operation tries to open it again, because the disk may come back.
    pub fn open(path: &Path, owner: Option<(u32, u32)>) -> io::Result<Self> {
        match make_and_lock(path, owner) {
            Err(error) if matches!(error.kind(), ErrorKind::ResourceBusy | ErrorKind::NotADirectory) => Err(error),
            folder => Self::new(path, folder.ok()),
        }
    }

    /// Opens and locks a folder that must exist.
    pub fn open_existing(path: &Path) -> io::Result<Self> {
        Self::new(path, Some(lock(path)?))
    }

    fn new(path: &Path, folder: Option<Arc<File>>) -> io::Result<Self> {
        let spare_descriptors = (0..=MAX_OPEN_FILES).map(|_| File::open("/")).collect::<io::Result<_>>()?;
        Ok(Self { path: path.into(), folder, spare_descriptors, ..Self::default() })
    }

    /// The open folder. If it could not be opened so far, this tries again.
    fn folder(&mut self) -> io::Result<Arc<File>> {
        if self.folder.is_none() {
            self.folder = Some(make_and_lock(&self.path, None)?);
        }
        Ok(Arc::clone(self.folder.as_ref().expect("it has just been opened")))
    }

    /// Fails while a sync is stuck, because any other change to the disk would block too.
    fn check_not_stuck(&mut self) -> io::Result<()> {
        self.sync_thread.as_mut().map_or(Ok(()), SyncThread::check_not_stuck)
    }

    /// The open folder, for an operation that changes it.
    fn folder_to_change(&mut self) -> io::Result<Arc<File>> {
        self.check_not_stuck()?;
        self.folder()
    }

    /// Opens a file. If the process is out of descriptors, this closes spare or cached ones until it succeeds.
    fn open_file(&mut self, name: &str, flags: OFlags) -> io::Result<File> {
        let folder = self.folder()?;
        loop {
            match openat(&*folder, name, flags | OFlags::CLOEXEC, Mode::RUSR | Mode::WUSR) {
                Err(Errno::MFILE) if self.spare_descriptors.pop().is_some() || self.open.pop().is_some() => {}
                opened => return Ok(opened?.into()),
            }
        }
    }

    /// A file from the cache of open files, opened first if necessary.
    fn file(&mut self, name: FileName, must_be_writable: bool) -> io::Result<&Arc<File>> {
        if must_be_writable {
            self.check_not_stuck()?;
        }
        match self.open.iter().position(|open| open.name == name && (open.is_writable || !must_be_writable)) {
            Some(at) => self.open[..=at].rotate_right(1),
            None => self.reopen(name, if must_be_writable { OFlags::RDWR } else { OFlags::RDONLY })?,
        }
        Ok(&self.open[0].file)
    }

    fn reopen(&mut self, name: FileName, flags: OFlags) -> io::Result<()> {
        self.close(name);
        self.open.truncate(MAX_OPEN_FILES - 1);
        let file = Arc::new(self.open_file(&name.to_string(), flags)?);
        self.open.insert(0, OpenFile { name, file, is_writable: flags.contains(OFlags::RDWR) });
        Ok(())
    }

    fn close(&mut self, name: FileName) {
        self.open.retain(|open| open.name != name);
    }

    /// The names of everything in the folder, including files that are not the store's.
    fn names(&mut self) -> io::Result<Vec<String>> {
        let entries = Dir::new(self.open_file(".", OFlags::RDONLY)?)?;
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
    }

    fn unlink(&mut self, name: &str, flags: AtFlags) -> io::Result<()> {
        match unlinkat(&*self.folder_to_change()?, name, flags) {
            Err(Errno::NOENT) => Ok(()),
            other => Ok(other?),
        }
    }

    fn sync_thread(&mut self) -> io::Result<&mut SyncThread> {
        Ok(match &mut self.sync_thread {
            Some(thread) => thread,
            none => none.insert(SyncThread::start()?),
        })
    }

    fn sync_with(&mut self, file: Arc<File>, sync: fn(&File) -> io::Result<()>, unsynced_bytes: u64) -> io::Result<()> {
        let thread = self.sync_thread()?;
        thread.begin((file, sync))?;
        thread.finish(unsynced_bytes)
    }

    fn background_thread(&mut self) -> Option<&BackgroundThread> {
        if self.background_thread.is_none() {
            self.background_thread = BackgroundThread::start().ok();
        }
        self.background_thread.as_ref()
    }

    /// Opens a file for a backup to read. It does not use the spare descriptors, which are for the store's own work.
    pub(crate) fn open_for_backup(&mut self, name: FileName) -> io::Result<File> {
        Ok(openat(&*self.folder()?, &*name.to_string(), OFlags::CLOEXEC, Mode::empty())?.into())
    }
}

impl Disk for Folder {
    fn list(&mut self) -> io::Result<Vec<(FileName, u64)>> {
        let names = self.names()?;
        let mut len = |name: FileName| self.open_file(&name.to_string(), OFlags::PATH)?.metadata().map(|it| it.len());
        names.iter().filter_map(|name| FileName::parse(name)).map(|name| Ok((name, len(name)?))).collect()
    }

    fn create(&mut self, name: FileName) -> io::Result<()> {
        self.folder_to_change()?; // Fails while a sync is stuck.
        self.reopen(name, OFlags::RDWR | OFlags::CREATE | OFlags::TRUNC)
    }

    fn write(&mut self, name: FileName, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.file(name, true)?.write_all_at(bytes, offset)?;
        *self.unsynced.entry(name).or_default() += bytes.len() as u64;
        Ok(())
    }

    fn read(&mut self, name: FileName, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.file(name, false)?;
        self.read_speed.read(&self.open[0].file, offset, into)
    }

    fn read_in_background(&mut self, name: FileName, offset: u64, len: usize) -> Option<Completion> {
        if !self.read_speed.is_slow() {
            return None;
        }
        let (speed, file, mut bytes) =
            (self.read_speed.clone(), Arc::clone(self.file(name, false).ok()?), vec![0; len]);
        self.background_thread()?.run(move || {
            let mut pieces = bytes.chunks_mut(BACKGROUND_READ_LEN).zip((offset..).step_by(BACKGROUND_READ_LEN));
            pieces.try_for_each(|(piece, offset)| speed.read(&file, offset, piece)).map(|()| bytes)
        })
    }

    fn write_and_sync_in_background(&mut self, name: FileName, offset: u64, bytes: &[u8]) -> Option<Completion> {
        if !self.sync_thread.as_ref().is_some_and(SyncThread::is_slow) {
            return None;
        }
        let (file, bytes) = (Arc::clone(self.file(name, true).ok()?), bytes.to_vec());
        let write = move || file.write_all_at(&bytes, offset).and_then(|()| file.sync_data()).map(|()| Vec::new());
        self.background_thread()?.run(write)
    }

    fn truncate(&mut self, name: FileName, len: u64) -> io::Result<()> {
        self.file(name, true)?.set_len(len)
    }

    fn allocate(&mut self, name: FileName, len: u64) -> io::Result<()> {
        Ok(fallocate(&**self.file(name, true)?, FallocateFlags::empty(), 0, len)?)
    }

    fn sync(&mut self, name: FileName) -> io::Result<()> {
        if let Some((begun, unsynced_bytes)) = self.begun_sync.take() {
            let is_unchanged = self.unsynced.get(&name).is_none_or(|bytes| *bytes == 0);
            assert!(begun == name && is_unchanged, "a sync that has begun is finished before the disk changes");
            return self.sync_thread()?.finish(unsynced_bytes);
        }
        let (file, unsynced_bytes) = (Arc::clone(self.file(name, true)?), self.unsynced.remove(&name));
        self.sync_with(file, File::sync_data, unsynced_bytes.unwrap_or(0))
    }

    /// If the sync cannot begin, [`Self::sync`] meets the same error and reports it.
    fn begin_sync(&mut self, name: FileName) {
        let file = self.file(name, true).cloned();
        if file.and_then(|file| self.sync_thread()?.begin((file, File::sync_data))).is_ok() {
            self.begun_sync = Some((name, self.unsynced.remove(&name).unwrap_or(0)));
            // On one core, the disk would otherwise get its request only after the caller's work.
            std::thread::yield_now();
        }
    }

    fn rename(&mut self, from: FileName, to: FileName) -> io::Result<()> {
        let folder = self.folder_to_change()?;
        renameat(&*folder, &*from.to_string(), &*folder, &*to.to_string())?;
        self.close(to);
        if let Some(open) = self.open.iter_mut().find(|open| open.name == from) {
            open.name = to;
        }
        Ok(())
    }

    fn remove(&mut self, name: FileName) -> io::Result<()> {
        self.close(name);
        self.unsynced.remove(&name);
        self.unlink(&name.to_string(), AtFlags::empty())
    }

    fn sync_folder(&mut self) -> io::Result<()> {
        let folder = self.folder()?;
        self.sync_with(folder, File::sync_all, self.unsynced.values().sum())
    }

    fn keep_damaged_copy(&mut self, name: FileName) -> io::Result<()> {
        let (mut older, aside, folder) = (self.names()?, format!("{name}.damaged"), self.folder_to_change()?);
        older.retain(|older| older.ends_with(".damaged"));
        older.sort();
        // This keeps the copies with the highest numbers, and leaves room for the new one.
        for file in older.iter().rev().skip(MAX_DAMAGED_COPIES - 1).chain([&aside]) {
            self.unlink(file, AtFlags::empty())?;
        }
        match linkat(&*folder, &*name.to_string(), &*folder, &*aside, AtFlags::empty()) {
            Ok(()) | Err(Errno::NOENT) => {}
            // Some file systems have no hard links. The copy is only for examination, so it may end where a read fails.
            Err(_) => {
                let mut copy = self.open_file(&aside, OFlags::WRONLY | OFlags::CREATE)?;
                _ = io::copy(&mut self.open_file(&name.to_string(), OFlags::RDONLY)?, &mut copy);
            }
        }
        Ok(())
    }

    fn free_bytes(&mut self) -> io::Result<u64> {
        let stats = fstatvfs(&*self.folder()?)?;
        Ok(stats.f_bavail.saturating_mul(stats.f_frsize))
    }

    fn max_file_bytes(&self) -> u64 {
        #[allow(clippy::useless_conversion, reason = "the limit has 32 bits on some targets")]
        getrlimit(Resource::RLIMIT_FSIZE).map_or(u64::MAX, |(soft, _)| soft.into())
    }

    fn reopen_if_replaced(&mut self) -> Option<Self> {
        let identity = |metadata: io::Result<Metadata>| metadata.ok().map(|it| (it.dev(), it.ino()));
        let (own, named) = (identity(self.folder.as_ref()?.metadata()), identity(self.path.metadata())?);
        if own == Some(named) { None } else { Self::open_existing(&self.path).ok() }
    }

    fn quarantines(&mut self) -> io::Result<Vec<u64>> {
        Ok(self.names()?.iter().filter_map(|name| name.strip_prefix(QUARANTINE_PREFIX)?.parse().ok()).collect())
    }

    fn open_quarantine(&mut self, number: u64) -> io::Result<Self> {
        let (name, flags) = (format!("{QUARANTINE_PREFIX}{number}"), OFlags::DIRECTORY | OFlags::NOFOLLOW);
        let folder = match self.open_file(&name, flags) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                mkdirat(&*self.folder_to_change()?, &*name, Mode::RWXU)?;
                self.open_file(&name, flags)?
            }
            opened => opened?,
        };
        Ok(Self { folder: Some(Arc::new(folder)), ..Self::default() })
    }

    fn link(&mut self, name: FileName, quarantine: &mut Self) -> io::Result<()> {
        let (text, from, to) = (name.to_string(), self.folder_to_change()?, quarantine.folder()?);
        quarantine.remove(name)?;
        match linkat(&*from, &*text, &*to, &*text, AtFlags::empty()) {
            // A file system without links gets a copy, which can be made only once the file is readable again.
            Err(Errno::PERM | Errno::OPNOTSUPP) => {
                let mut copy = quarantine.open_file(&text, OFlags::WRONLY | OFlags::CREATE)?;
                io::copy(&mut self.open_file(&text, OFlags::RDONLY)?, &mut copy)?;
                copy.sync_data()
            }
            linked => Ok(linked?),
        }
    }

    fn remove_quarantine(&mut self, number: u64) -> io::Result<()> {
        let mut quarantine = self.open_quarantine(number)?;
        // Without its manifest, what a crash leaves of the quarantine is not restored again.
        quarantine.remove(FileName::Manifest)?;
        for name in quarantine.names()?.iter().filter(|name| !matches!(name.as_str(), "." | "..")) {
            quarantine.unlink(name, AtFlags::empty())?;
        }
        self.unlink(&format!("{QUARANTINE_PREFIX}{number}"), AtFlags::REMOVEDIR)
    }
}
