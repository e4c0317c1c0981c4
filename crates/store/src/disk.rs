//! The file operations that the store needs, as the trait [`Disk`], and the names of its files.
//!
//! The broker uses a real folder. The simulator supplies a disk in memory that can fail and lose power.

use std::sync::mpsc::Receiver;
use std::time::Duration;
use std::{fmt, io};

/// The size of a disk block. Each sync pads the open segment to a multiple of it, so that a later write never touches a
/// block that holds acknowledged data.
pub const BLOCK: u64 = 4096;

/// A file in the store's folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum FileName {
    /// A file of the journal's records. Segments are numbered in the order that they were started.
    Segment(u64),
    /// A checkpoint: the state just before the segment with this number.
    Checkpoint(u64),
    /// A second copy of the checkpoint with this number.
    Spare(u64),
    /// The temporary name of a checkpoint or a new segment, until it is complete and synced.
    Draft,
    /// The temporary name of the segment that compaction is writing.
    Compacted,
    /// Space that the store holds, so that it can still write when another program fills the disk.
    Reserve,
    /// While this empty file exists, the other files hold only part of an import.
    Importing,
    /// Says which `mosquitto.db` was imported, so that a later start can tell whether that file has changed.
    ImportNote,
    /// Only in a quarantine folder: lists the contents that have not been restored to the store yet.
    Manifest,
}

impl FileName {
    /// The number of a segment, a checkpoint or a spare. Those are the files that hold records.
    pub fn number(self) -> Option<u64> {
        match self {
            Self::Segment(number) | Self::Checkpoint(number) | Self::Spare(number) => Some(number),
            _ => None,
        }
    }

    /// Parses a file name. Returns `None` for a file that is not one of the store's.
    pub fn parse(text: &str) -> Option<Self> {
        let number = text.split_once('.').and_then(|(number, _)| number.parse().ok()).unwrap_or(0);
        let names = [
            Self::Segment(number),
            Self::Checkpoint(number),
            Self::Spare(number),
            Self::Draft,
            Self::Compacted,
            Self::Reserve,
            Self::Importing,
            Self::ImportNote,
            Self::Manifest,
        ];
        names.into_iter().find(|name| name.to_string() == text)
    }
}

impl fmt::Display for FileName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Segment(number) => write!(f, "{number:012}.log"),
            Self::Checkpoint(number) => write!(f, "{number:012}.state"),
            Self::Spare(number) => write!(f, "{number:012}.spare"),
            Self::Draft => f.write_str("draft.tmp"),
            Self::Compacted => f.write_str("compacted.tmp"),
            Self::Reserve => f.write_str("reserve"),
            Self::Importing => f.write_str("importing"),
            Self::ImportNote => f.write_str("imported"),
            Self::Manifest => f.write_str("manifest"),
        }
    }
}

/// Where the result of a read or a write in the background arrives. For a read, it is the bytes.
pub type Completion = Receiver<io::Result<Vec<u8>>>;

/// One folder of files.
///
/// A power cut may lose any part of what was written since a file's last `sync`, and any file creation, rename or
/// removal since the last `sync_folder`.
pub trait Disk: Sized {
    /// Lists the store's files with their lengths.
    fn list(&mut self) -> io::Result<Vec<(FileName, u64)>>;
    /// Creates an empty file, replacing any with that name.
    fn create(&mut self, name: FileName) -> io::Result<()>;
    fn write(&mut self, name: FileName, offset: u64, bytes: &[u8]) -> io::Result<()>;
    /// Fills all of `into`, or fails.
    fn read(&mut self, name: FileName, offset: u64, into: &mut [u8]) -> io::Result<()>;
    /// Starts a read on another thread, and unparks the calling thread when it has finished. Returns `None` if the caller
    /// should use [`Self::read`], because the disk is fast or the read cannot be started.
    fn read_in_background(&mut self, name: FileName, offset: u64, len: usize) -> Option<Completion>;
    /// Like [`Self::read_in_background`], for a write that is followed by a sync of the file.
    fn write_and_sync_in_background(&mut self, name: FileName, offset: u64, bytes: &[u8]) -> Option<Completion>;
    /// Blocks until work in the background has finished, or fails after `timeout`.
    fn wait_for(&mut self, completion: Completion, timeout: Duration) -> io::Result<Vec<u8>> {
        completion.recv_timeout(timeout).map_err(io::Error::other)?
    }
    fn truncate(&mut self, name: FileName, len: u64) -> io::Result<()>;
    /// Allocates `len` bytes of disk space to a file without writing them.
    fn allocate(&mut self, name: FileName, len: u64) -> io::Result<()>;
    fn sync(&mut self, name: FileName) -> io::Result<()>;
    /// Lets the disk begin the [`Self::sync`] that the caller is about to ask for, while the caller does other work. The
    /// caller must not change the disk in between.
    fn begin_sync(&mut self, _name: FileName) {}
    fn rename(&mut self, from: FileName, to: FileName) -> io::Result<()>;
    /// Removes a file. It is not an error if the file does not exist.
    fn remove(&mut self, name: FileName) -> io::Result<()>;
    fn sync_folder(&mut self) -> io::Result<()>;
    /// Keeps a damaged file as `NAME.damaged`, so that an operator can examine it after the store has replaced it.
    fn keep_damaged_copy(&mut self, name: FileName) -> io::Result<()>;
    fn free_bytes(&mut self) -> io::Result<u64>;
    /// The size past which a file cannot be written.
    fn max_file_bytes(&self) -> u64;
    /// Opens the folder's path again if it now names another folder, as it does after a remount.
    fn reopen_if_replaced(&mut self) -> Option<Self>;
    /// Lists the numbers of the quarantines, which are subfolders.
    fn quarantines(&mut self) -> io::Result<Vec<u64>>;
    /// Opens a quarantine's folder, creating it if it is missing.
    fn open_quarantine(&mut self, number: u64) -> io::Result<Self>;
    /// Hard-links a file into a quarantine under the same name, which needs no read of the file.
    fn link(&mut self, name: FileName, quarantine: &mut Self) -> io::Result<()>;
    fn remove_quarantine(&mut self, number: u64) -> io::Result<()>;
}
