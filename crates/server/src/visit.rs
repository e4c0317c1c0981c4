//! Work that one thread has another do between its turns. An answer also shows that the other is alive.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::time::{Duration, Instant};

/// No more than this many wait for a thread that is stuck.
const MOST_WAITING: usize = 64;
pub const PATIENCE: Duration = Duration::from_secs(5);

type Visit<Host> = Box<dyn FnOnce(&mut Host) + Send>;

/// The end by which others call on a thread.
pub struct Bell<Host> {
    name: String,
    sender: SyncSender<Visit<Host>>,
    wake: Box<dyn Fn() + Send + Sync>,
}

pub struct Visits<Host>(Receiver<Visit<Host>>);

pub struct Answer<T> {
    name: Arc<str>,
    receiver: Receiver<T>,
    asked: Instant,
}

pub fn bell<Host>(name: String, wake: impl Fn() + Send + Sync + 'static) -> (Bell<Host>, Visits<Host>) {
    let (sender, receiver) = mpsc::sync_channel(MOST_WAITING);
    (Bell { name, sender, wake: Box::new(wake) }, Visits(receiver))
}

impl<Host> Bell<Host> {
    /// Nobody waits for it.
    pub fn post(&self, work: impl FnOnce(&mut Host) + Send + 'static) {
        // One that is turned away is dropped, which ends any wait for its answer.
        _ = self.sender.try_send(Box::new(work));
        (self.wake)();
    }

    /// The work is not begun once its answer has been given up on.
    pub fn ring<T: Send + 'static>(&self, work: impl FnOnce(&mut Host) -> T + Send + 'static) -> Answer<T> {
        let ((sender, receiver), name) = (mpsc::sync_channel(1), Arc::<str>::from(&*self.name));
        let asker = Arc::downgrade(&name);
        self.post(move |host| _ = asker.upgrade().map(|_| sender.send(work(host))));
        Answer { name, receiver, asked: Instant::now() }
    }

    pub fn ask<T: Send + 'static>(&self, work: impl FnOnce(&mut Host) -> T + Send + 'static) -> Result<T, String> {
        self.ring(work).wait(PATIENCE)
    }
}

impl<Host> Visits<Host> {
    /// Those that have come by now.
    pub fn take(&self) -> Vec<Visit<Host>> {
        self.0.try_iter().take(MOST_WAITING).collect()
    }
}

impl<T> Answer<T> {
    pub fn wait(self, patience: Duration) -> Result<T, String> {
        self.receiver.recv_timeout(patience.saturating_sub(self.asked.elapsed())).map_err(|error| match error {
            RecvTimeoutError::Timeout => format!("{} has not answered for {patience:.0?}", self.name),
            RecvTimeoutError::Disconnected => format!("{} is not answering", self.name),
        })
    }
}
