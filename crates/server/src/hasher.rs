//! The thread that hashes passwords. It yields to the loops.

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use weir_config::Hash;
use weir_core::PasswordCheck;

use crate::fleet::Fleet;
use crate::{UNPOISONED, platform, process};

/// Once checks wait this long, the newest goes first. Otherwise each client of a storm could give up just before its
/// turn, and none would ever get in.
const OVERDUE: Duration = Duration::from_secs(3);

pub fn start(fleet: &Arc<Fleet>) -> Result<Sender<PasswordCheck>, String> {
    let ((sender, checks), fleet) = (mpsc::channel(), Arc::clone(fleet));
    process::spawn("passwords".into(), move || work(&checks, &fleet)).map(|_| sender)
}

/// One at a time, since the budget has room for one hash.
pub fn verify(hash: &str, password: &[u8]) -> bool {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().expect(UNPOISONED);
    Hash::parse(hash).is_some_and(|hash| hash.fits(password))
}

fn work(checks: &Receiver<PasswordCheck>, fleet: &Fleet) {
    platform::yield_to_other_threads();
    let (mut queue, mut live) = (VecDeque::new(), 0);
    loop {
        let first = if queue.is_empty() { checks.recv().ok() } else { None };
        queue.extend(first.into_iter().chain(checks.try_iter()).map(|check| (Instant::now(), check)));
        if queue.len() > 2 * live {
            queue.retain(|(_, check)| !check.has_lapsed());
            live = queue.len();
        }
        let is_overdue = queue.front().is_some_and(|(since, _)| since.elapsed() > OVERDUE);
        let next = if is_overdue { queue.pop_back() } else { queue.pop_front() };
        next.and_then(|(_, check)| check.settle(&fleet.broker, verify)).inspect(|shard| fleet.wake(shard.index()));
        live = live.min(queue.len());
        queue.shrink_to(4 * queue.len());
    }
}
