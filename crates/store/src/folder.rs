//! The real [`Disk`]: a folder, locked against a second broker.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::{FallocateFlags, Flock, FlockArg, fallocate};
use nix::sys::statvfs::fstatvfs;

use crate::{Disk, Name};

const OPEN_FILES: usize = 6;
const FILES_SET_ASIDE: usize = 4;

pub struct Folder {
    path: PathBuf,
    /// The lock is on the folder itself, so that taking it changes nothing.
    folder: Flock<File>,
    is_writable: bool,
    /// Most recently used first.
    open: Vec<(Name, File)>,
}

impl Folder {
    /// Makes the folder if it is missing.
    pub fn open(path: &Path) -> io::Result<Self> {
        if !path.exists() {
            DirBuilder::new().recursive(true).mode(0o700).create(path)?;
            File::open(path.join(".."))?.sync_all()?;
        }
        Self::lock(path, true)
    }

    pub fn open_read_only(path: &Path) -> io::Result<Self> {
        Self::lock(path, false)
    }

    fn lock(path: &Path, is_writable: bool) -> io::Result<Self> {
        let folder =
            Flock::lock(File::open(path)?, FlockArg::LockExclusiveNonblock).map_err(|(_, error)| match error {
                nix::Error::EWOULDBLOCK => io::Error::new(ErrorKind::ResourceBusy, "another process has it locked"),
                other => other.into(),
            })?;
        Ok(Self { path: path.into(), folder, is_writable, open: Vec::new() })
    }

    fn path_of(&self, name: Name) -> PathBuf {
        self.path.join(name.to_string())
    }

    fn file(&mut self, name: Name) -> io::Result<&File> {
        match self.open.iter().position(|(open, _)| *open == name) {
            Some(at) => self.open[..=at].rotate_right(1),
            None => {
                // Closing comes first, so that this works with no descriptor to spare.
                self.open.truncate(OPEN_FILES - 1);
                let file = OpenOptions::new().read(true).write(self.is_writable).open(self.path_of(name))?;
                self.open.insert(0, (name, file));
            }
        }
        Ok(&self.open[0].1)
    }

    fn forget(&mut self, name: Name) {
        self.open.retain(|(open, _)| *open != name);
    }
}

impl Disk for Folder {
    fn list(&mut self) -> io::Result<Vec<(Name, u64)>> {
        let mut files = Vec::new();
        for entry in self.path.read_dir()? {
            let entry = entry?;
            if let Some(name) = entry.file_name().to_str().and_then(Name::parse) {
                files.push((name, entry.metadata()?.len()));
            }
        }
        Ok(files)
    }

    fn create(&mut self, name: Name) -> io::Result<()> {
        self.forget(name);
        OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(self.path_of(name)).map(drop)
    }

    fn write(&mut self, name: Name, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.file(name)?.write_all_at(bytes, offset)
    }

    fn read(&mut self, name: Name, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.file(name)?.read_exact_at(into, offset)
    }

    fn truncate(&mut self, name: Name, len: u64) -> io::Result<()> {
        self.file(name)?.set_len(len)
    }

    fn allocate(&mut self, name: Name, len: u64) -> io::Result<()> {
        Ok(fallocate(self.file(name)?, FallocateFlags::empty(), 0, len.try_into().map_err(io::Error::other)?)?)
    }

    fn sync(&mut self, name: Name) -> io::Result<()> {
        self.file(name)?.sync_data()
    }

    fn rename(&mut self, from: Name, to: Name) -> io::Result<()> {
        self.forget(from);
        self.forget(to);
        fs::rename(self.path_of(from), self.path_of(to))
    }

    fn remove(&mut self, name: Name) -> io::Result<()> {
        self.forget(name);
        fs::remove_file(self.path_of(name))
            .or_else(|error| (error.kind() == ErrorKind::NotFound).then_some(()).ok_or(error))
    }

    fn sync_folder(&mut self) -> io::Result<()> {
        self.folder.sync_all()
    }

    fn set_aside(&mut self, name: Name) -> io::Result<()> {
        let mut older: Vec<PathBuf> = self.path.read_dir()?.flatten().map(|entry| entry.path()).collect();
        older.retain(|path| path.extension().is_some_and(|extension| extension == "damaged"));
        older.sort();
        older.iter().rev().skip(FILES_SET_ASIDE - 1).try_for_each(fs::remove_file)?;
        let aside = self.path.join(format!("{name}.damaged"));
        // Some file systems have no links.
        if !aside.exists() && fs::hard_link(self.path_of(name), &aside).is_err() {
            fs::copy(self.path_of(name), aside)?;
        }
        Ok(())
    }

    fn free_bytes(&mut self) -> io::Result<u64> {
        let stats = fstatvfs(&*self.folder)?;
        Ok(u64::try_from(u128::from(stats.blocks_available()) * u128::from(stats.fragment_size())).unwrap_or(u64::MAX))
    }
}
