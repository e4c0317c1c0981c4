//! Syncs files on a thread of its own, so that a disk that never answers becomes an error and does not stop the store.
//!
//! The caller waits on a condition variable. A channel would park its thread, and so use up an `unpark` that was meant
//! to tell that thread of new work.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

/// Every sync may take at least this long. A busy memory card can need several seconds without having failed.
const MIN_TIMEOUT: Duration = Duration::from_secs(8);
/// A sync gets one more second for each multiple of this many bytes that it has to write.
const SLOWEST_BYTES_PER_SECOND: u64 = 1 << 20;
const UNPOISONED: &str = "nothing panics while it holds the result";

/// A file, and the function to sync it with.
type Request = (Arc<File>, fn(&File) -> io::Result<()>);
/// The result of a sync, and the time that it took.
type Outcome = (io::Result<()>, Duration);

/// A handle to the thread named `sync`, which ends when the handle is dropped.
pub struct SyncThread {
    requests: Sender<Request>,
    /// Where the thread leaves the result of the current sync.
    outcome: Arc<(Mutex<Option<Outcome>>, Condvar)>,
    /// A sync has timed out, and has not returned since.
    is_stuck: bool,
    /// The longest of the recent syncs. The timeout is at least twice this, so that a disk that is always slow and
    /// never fails is still used.
    slowest: Duration,
}

impl SyncThread {
    pub fn start() -> io::Result<Self> {
        let ((requests, inbox), outcome) = (channel::<Request>(), Arc::new((Mutex::new(None), Condvar::new())));
        let shared = Arc::clone(&outcome);
        std::thread::Builder::new().name("sync".into()).spawn(move || {
            for (file, sync) in inbox {
                let (began, result) = (Instant::now(), sync(&file));
                drop(file);
                *shared.0.lock().expect(UNPOISONED) = Some((result, began.elapsed()));
                shared.1.notify_one();
            }
        })?;
        Ok(Self { requests, outcome, is_stuck: false, slowest: Duration::ZERO })
    }

    /// Whether recent syncs have taken so long that the sync of a large file would hold up others.
    pub fn is_slow(&self) -> bool {
        self.slowest > Duration::from_millis(2)
    }

    /// Waits for the result of the current sync.
    fn wait(&mut self, timeout: Duration) -> io::Result<Outcome> {
        let (slot, is_filled) = &*self.outcome;
        let waited = is_filled.wait_timeout_while(slot.lock().expect(UNPOISONED), timeout, |slot| slot.is_none());
        let outcome = waited.expect(UNPOISONED).0.take();
        self.is_stuck = outcome.is_none();
        outcome.ok_or_else(|| io::Error::new(ErrorKind::TimedOut, "the disk does not answer"))
    }

    /// Fails while a sync that timed out is still running, because any other change to the disk would block too.
    pub fn check_not_stuck(&mut self) -> io::Result<()> {
        if self.is_stuck {
            // If the sync has returned at last, the time that it took lengthens the next timeouts, within a limit.
            self.slowest = self.wait(Duration::ZERO)?.1.min(8 * MIN_TIMEOUT);
        }
        Ok(())
    }

    /// Starts a sync on the thread. If that succeeds, [`Self::finish`] must come next.
    pub fn begin(&mut self, request: Request) -> io::Result<()> {
        self.check_not_stuck()?;
        self.requests.send(request).map_err(|_| io::Error::other("the sync thread has ended"))
    }

    /// Waits for the sync, for a time that grows with `unsynced_bytes`.
    pub fn finish(&mut self, unsynced_bytes: u64) -> io::Result<()> {
        let timeout = MIN_TIMEOUT + Duration::from_secs(unsynced_bytes / SLOWEST_BYTES_PER_SECOND);
        let (result, took) = self.wait(timeout.max(2 * self.slowest))?;
        // A slow sync is forgotten gradually, by an eighth at each later one.
        self.slowest = took.max(self.slowest * 7 / 8);
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sync_leaves_the_callers_unpark_for_its_next_park() {
        let (done, is_done) = channel();
        std::thread::spawn(move || {
            let slow = |_: &File| {
                std::thread::sleep(Duration::from_millis(20));
                Ok(())
            };
            std::thread::current().unpark();
            let mut thread = SyncThread::start().unwrap();
            thread.begin((Arc::new(File::open("/").unwrap()), slow)).unwrap();
            thread.finish(0).unwrap();
            std::thread::park();
            done.send(()).unwrap();
        });
        assert!(is_done.recv_timeout(Duration::from_secs(60)).is_ok(), "the unpark was used up");
    }
}
