//! A disk that can fill up, fail, and lose any part of what was not synced.

use std::cell::{RefCell, RefMut};
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::rc::Rc;

use fastrand::Rng;
use weir_store::{Disk, Name};

const SECTOR: usize = 512;
const EIO: i32 = 5;

#[derive(Default)]
struct File {
    /// What a read sees.
    cached: Vec<u8>,
    /// What is on the medium.
    durable: Vec<u8>,
    dirty: BTreeSet<usize>,
}

impl File {
    fn write_back(&mut self, len: usize, mut is_written: impl FnMut() -> bool) {
        self.durable.resize(len, 0);
        for start in std::mem::take(&mut self.dirty).into_iter().map(|sector| sector * SECTOR).filter(|_| is_written())
        {
            let end = (start + SECTOR).min(len).min(self.cached.len());
            if start < end {
                self.durable[start..end].copy_from_slice(&self.cached[start..end]);
            }
        }
    }
}

/// A name that goes, and one that comes to stand for a file.
type Renaming = (Option<Name>, Option<(Name, usize)>);

pub struct Medium {
    files: Vec<File>,
    names: BTreeMap<Name, usize>,
    durable_names: BTreeMap<Name, usize>,
    unsynced_renamings: Vec<Renaming>,
    pub capacity: u64,
    /// Writes stop half-way. A sync fails, and like Linux forgets what it was to write.
    pub is_failing: bool,
    /// After this many more changes, the process is gone and no more are made.
    pub fuse: Option<u32>,
    pub is_blown: bool,
    /// Pretends to sync, to show that this would be noticed.
    pub ignores: Option<fn(Option<Name>) -> bool>,
    /// Reads that touch this stretch of a file fail.
    pub unreadable: Option<(Name, Range<u64>)>,
    pub set_aside: Vec<Name>,
    /// The most that has been in use.
    pub peak: u64,
    rng: Rng,
}

fn rename(names: &mut BTreeMap<Name, usize>, (gone, new): Renaming) {
    gone.inspect(|name| _ = names.remove(name));
    names.extend(new);
}

impl Medium {
    pub fn used(&self) -> u64 {
        self.names.values().map(|file| self.files[*file].cached.len() as u64).sum()
    }

    /// What is not synced stays in the cache.
    pub fn kill(&mut self) {
        (self.fuse, self.is_blown, self.is_failing) = (None, false, false);
    }

    pub fn cut_power(&mut self) {
        self.kill();
        let share = self.rng.u8(..);
        for renaming in std::mem::take(&mut self.unsynced_renamings) {
            if self.rng.u8(..) < share {
                rename(&mut self.durable_names, renaming);
            }
        }
        self.names = self.durable_names.clone();
        for (number, file) in self.files.iter_mut().enumerate() {
            let (old, new) = (file.durable.len(), file.cached.len());
            let len = if self.rng.bool() { new } else { self.rng.usize(old.min(new)..=old.max(new)) };
            file.write_back(len, || self.rng.u8(..) < share);
            file.cached =
                if self.names.values().any(|named| *named == number) { file.durable.clone() } else { Vec::new() };
        }
    }

    /// Changes bytes of a file behind the store's back.
    pub fn corrupt(&mut self, name: Name, change: impl Fn(&mut Vec<u8>)) {
        let file = &mut self.files[self.names[&name]];
        change(&mut file.cached);
        file.durable = file.cached.clone();
    }

    fn file(&mut self, name: Name) -> io::Result<&mut File> {
        Ok(&mut self.files[*self.names.get(&name).ok_or(ErrorKind::NotFound)?])
    }

    fn change_name(&mut self, renaming: Renaming) {
        let names = [renaming.0, renaming.1.map(|(name, _)| name)];
        self.unreadable.take_if(|(name, _)| names.contains(&Some(*name)));
        rename(&mut self.names, renaming);
        self.unsynced_renamings.push(renaming);
    }
}

/// Clones share one medium.
#[derive(Clone)]
pub struct SimulatedDisk(Rc<RefCell<Medium>>);

impl SimulatedDisk {
    pub fn new(seed: u64, capacity: u64) -> Self {
        Self(Rc::new(RefCell::new(Medium {
            files: Vec::new(),
            names: BTreeMap::new(),
            durable_names: BTreeMap::new(),
            unsynced_renamings: Vec::new(),
            capacity,
            is_failing: false,
            fuse: None,
            is_blown: false,
            ignores: None,
            unreadable: None,
            set_aside: Vec::new(),
            peak: 0,
            rng: Rng::with_seed(seed),
        })))
    }

    pub fn medium(&self) -> RefMut<'_, Medium> {
        self.0.borrow_mut()
    }

    fn change(&self) -> io::Result<RefMut<'_, Medium>> {
        let mut medium = self.medium();
        medium.is_blown |= medium.fuse == Some(0);
        medium.fuse = medium.fuse.map(|left| left.saturating_sub(1));
        if medium.is_blown { Err(ErrorKind::Other.into()) } else { Ok(medium) }
    }
}

impl Disk for SimulatedDisk {
    fn list(&mut self) -> io::Result<Vec<(Name, u64)>> {
        let medium = self.medium();
        Ok(medium.names.iter().map(|(name, file)| (*name, medium.files[*file].cached.len() as u64)).collect())
    }

    fn create(&mut self, name: Name) -> io::Result<()> {
        let mut medium = self.change()?;
        // As with O_TRUNC, a file of that name is emptied and not replaced.
        if let Ok(file) = medium.file(name) {
            file.cached.clear();
            file.durable.clear();
            return Ok(());
        }
        medium.files.push(File::default());
        let number = medium.files.len() - 1;
        medium.change_name((None, Some((name, number))));
        Ok(())
    }

    fn write(&mut self, name: Name, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let mut medium = self.change()?;
        let (offset, free) = (offset as usize, medium.capacity.saturating_sub(medium.used()) as usize);
        let (most, error) = match medium.is_failing {
            true => (medium.rng.usize(..bytes.len().max(1)), ErrorKind::Other),
            false => (free + medium.file(name)?.cached.len().saturating_sub(offset), ErrorKind::StorageFull),
        };
        let (file, end) = (medium.file(name)?, offset + bytes.len().min(most));
        file.cached.resize(file.cached.len().max(end), 0);
        file.cached[offset..end].copy_from_slice(&bytes[..end - offset]);
        file.dirty.extend(offset / SECTOR..end.div_ceil(SECTOR));
        medium.peak = medium.peak.max(medium.used());
        if most < bytes.len() { Err(error.into()) } else { Ok(()) }
    }

    fn read(&mut self, name: Name, offset: u64, into: &mut [u8]) -> io::Result<()> {
        let mut medium = self.medium();
        let end = offset + into.len() as u64;
        if medium.unreadable.as_ref().is_some_and(|(own, bad)| *own == name && offset < bad.end && bad.start < end) {
            return Err(io::Error::from_raw_os_error(EIO));
        }
        let bytes = medium.file(name)?.cached.get(offset as usize..offset as usize + into.len());
        into.copy_from_slice(bytes.ok_or(ErrorKind::UnexpectedEof)?);
        Ok(())
    }

    fn truncate(&mut self, name: Name, len: u64) -> io::Result<()> {
        let mut medium = self.change()?;
        let file = medium.file(name)?;
        file.dirty.extend(len as usize / SECTOR..file.cached.len().div_ceil(SECTOR));
        file.cached.resize(len as usize, 0);
        Ok(())
    }

    fn allocate(&mut self, name: Name, len: u64) -> io::Result<()> {
        self.write(name, 0, &vec![0; len as usize])
    }

    fn sync(&mut self, name: Name) -> io::Result<()> {
        let mut medium = self.change()?;
        let (is_failing, is_ignored) = (medium.is_failing, medium.ignores.is_some_and(|ignores| ignores(Some(name))));
        let file = medium.file(name)?;
        if !is_ignored {
            file.write_back(file.cached.len(), || !is_failing);
        }
        if is_failing { Err(ErrorKind::Other.into()) } else { Ok(()) }
    }

    fn rename(&mut self, from: Name, to: Name) -> io::Result<()> {
        let mut medium = self.change()?;
        let file = *medium.names.get(&from).ok_or(ErrorKind::NotFound)?;
        medium.change_name((Some(from), Some((to, file))));
        Ok(())
    }

    fn remove(&mut self, name: Name) -> io::Result<()> {
        self.change()?.change_name((Some(name), None));
        Ok(())
    }

    fn sync_folder(&mut self) -> io::Result<()> {
        let mut medium = self.change()?;
        if medium.is_failing {
            return Err(ErrorKind::Other.into());
        } else if !medium.ignores.is_some_and(|ignores| ignores(None)) {
            (medium.durable_names, medium.unsynced_renamings) = (medium.names.clone(), Vec::new());
        }
        Ok(())
    }

    fn set_aside(&mut self, name: Name) -> io::Result<()> {
        self.change()?.set_aside.push(name);
        Ok(())
    }

    fn free_bytes(&mut self) -> io::Result<u64> {
        let medium = self.medium();
        Ok(medium.capacity.saturating_sub(medium.used()))
    }
}
