//! The deadlines of one shard, in a sorted set.

use std::collections::BTreeSet;

use super::{ConnectionId, Instant, SessionId};

/// The sorted set has one entry for this many connections.
const CONNECTIONS_PER_PAGE: usize = 32;

/// The owner of a deadline, which the shard calls when that deadline passes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    /// The connection with this [`ConnectionId::index`]. See [`Timers::set_for_connection`].
    Connection(usize),
    Session(SessionId),
    /// Log the counts of dropped messages, of one session or of no session.
    DropReport(Option<SessionId>),
    /// Wake an expired session in the page of dormant sessions that starts at this slot. It sorts after `Session`, so
    /// that the session ends before another with the same deadline is woken.
    DormantExpiry(usize),
    /// Log the counts of dropped messages in the page of dormant sessions that starts at this slot.
    DormantDropReport(usize),
    /// Retry the connections that are paused for a slow subscriber, or for a predecessor with the same client id.
    RetryOtherClient,
    /// Retry the connections that are paused until there is memory for their packet.
    RetryInputMemory,
    /// Free the queued and retained messages that have expired.
    MessageExpiry,
    /// Write the retained values that are only in memory so far.
    WriteRetained,
    /// Free spare buffers, and return memory to the system.
    ReleaseMemory,
    /// Check whether `$SYS/broker/status` has changed.
    Status,
    /// Publish the figures in `$SYS`.
    Sys,
}

/// The deadline that a timer is set to. The timer's owner keeps it, so that the entry can be found to move or cancel
/// it.
#[derive(Debug)]
pub struct TimerHandle(Instant);

impl TimerHandle {
    /// [`Instant::NEVER`] if the timer is not set.
    pub fn deadline(&self) -> Instant {
        self.0
    }
}

impl Default for TimerHandle {
    fn default() -> Self {
        Self(Instant::NEVER)
    }
}

/// A deadline only ever moves earlier. A handler checks whether its moment has really come, and sets the timer again if
/// not, so traffic that postpones a keepalive costs nothing here.
#[derive(Default)]
pub struct Timers {
    sorted: BTreeSet<(Instant, Timer)>,
    /// The deadline of each connection, by its index. Only the earliest of each page is in `sorted`, where an entry
    /// takes six times as much memory.
    connection_pages: Vec<[Instant; CONNECTIONS_PER_PAGE]>,
}

impl Timers {
    /// Makes `timer` fire no later than `deadline`.
    #[inline]
    pub fn set(&mut self, timer: Timer, handle: &mut TimerHandle, deadline: Instant) {
        if deadline < handle.0 {
            self.clear(timer, handle);
            self.sorted.insert((deadline, timer));
            handle.0 = deadline;
        }
    }

    /// Cancels `timer`. A handler calls this first, or it could not set the timer to a later deadline.
    pub fn clear(&mut self, timer: Timer, handle: &mut TimerHandle) {
        let deadline = std::mem::take(handle).0;
        if deadline != Instant::NEVER {
            self.sorted.remove(&(deadline, timer));
        }
    }

    /// Makes a connection's timer fire no later than `deadline`.
    #[inline]
    pub fn set_for_connection(&mut self, id: ConnectionId, deadline: Instant) {
        let page = self.connection_pages.get(id.index() / CONNECTIONS_PER_PAGE);
        if deadline < page.map_or(Instant::NEVER, |page| page[id.index() % CONNECTIONS_PER_PAGE]) {
            self.replace_for_connection(id, deadline);
        }
    }

    /// Like [`Self::clear`], for a connection's timer. Its handler must call this, or no other timer of its page fires.
    pub fn clear_for_connection(&mut self, id: ConnectionId) {
        self.replace_for_connection(id, Instant::NEVER);
    }

    fn replace_for_connection(&mut self, id: ConnectionId, deadline: Instant) {
        let (number, place) = (id.index() / CONNECTIONS_PER_PAGE, id.index() % CONNECTIONS_PER_PAGE);
        if self.connection_pages.len() <= number {
            self.connection_pages.resize(number + 1, [Instant::NEVER; CONNECTIONS_PER_PAGE]);
        }
        let earliest = |page: &[Instant]| {
            let (deadline, index) = page.iter().copied().zip(number * CONNECTIONS_PER_PAGE..).min()?;
            (deadline != Instant::NEVER).then_some((deadline, Timer::Connection(index)))
        };
        let page = &mut self.connection_pages[number];
        if let Some(entry) = earliest(page) {
            self.sorted.remove(&entry);
        }
        page[place] = deadline;
        self.sorted.extend(earliest(page));
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.sorted.first().map(|(deadline, _)| *deadline)
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<Timer> {
        self.next_deadline().filter(|deadline| *deadline <= now)?;
        self.sorted.pop_first().map(|(_, timer)| timer)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::base::Key;

    #[test]
    fn the_timers_of_connections_fire_in_order_whatever_page_they_are_in() {
        let (mut random, mut timers, mut expected) = (fastrand::Rng::with_seed(1), Timers::default(), BTreeMap::new());
        let id = |index: usize| ConnectionId::from(Key::from(index as u64));
        for _ in 0..20_000 {
            let (index, deadline) = (random.usize(..100), Instant(random.u64(..50)));
            match random.u8(..4) {
                0 => {
                    timers.clear_for_connection(id(index));
                    expected.remove(&index);
                }
                1 => {
                    let first = expected.iter().map(|(index, at)| (*at, *index)).min().filter(|it| it.0 <= deadline);
                    assert_eq!(timers.pop_due(deadline), first.map(|(_, index)| Timer::Connection(index)));
                    if let Some((_, index)) = first {
                        timers.clear_for_connection(id(index));
                        expected.remove(&index);
                    }
                }
                _ => {
                    timers.set_for_connection(id(index), deadline);
                    expected.entry(index).and_modify(|at: &mut Instant| *at = deadline.min(*at)).or_insert(deadline);
                }
            }
            assert_eq!(timers.next_deadline(), expected.values().min().copied());
        }
    }
}
