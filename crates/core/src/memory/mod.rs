//! The memory budget. Everything that grows holds a [`Charge`], and asks for room before it allocates.
//!
//! Charges say what is in use. The allocator may hold more than that, in holes that it cannot give back, so room is
//! also checked against the memory that the process really has resident.

mod account;
mod critical;
mod quota;
mod read_back;
mod reservation_queue;
mod shed_order;
mod transport;

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

pub use account::{Account, Charge, RefundCounter};
pub use critical::Stay;
pub use quota::Quota;
use read_back::ReadBack;
pub use read_back::ReadRequest;
use reservation_queue::ReservationQueue;
pub use shed_order::{ShedClass, ShedRank};
pub use transport::{TransportBudget, TransportCharge};

/// What memory is asked for. Each tier may fill the budget further than the one before it. So a broker that is full of
/// backlog still passes live traffic, admits the client that will drain it, and reads acknowledgements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    /// Queued and retained messages.
    Backlog,
    /// Sessions that outlive their connection, and their subscriptions.
    Persistent,
    /// Messages on their way to subscribers that are keeping up.
    InTransit,
    /// Connections, and the sessions that end with them.
    Client,
    /// Small packets, and the bookkeeping for messages that have been accepted already.
    Reserve,
    /// A `critical` message that is still arriving, or is being read back from the journal.
    CriticalInput,
    /// A `critical` message, and its places in queues.
    Critical,
}

impl Tier {
    /// How far each tier may fill the budget.
    const PERCENT_OF_LIMIT: [u64; 7] = [80, 84, 88, 92, 96, 98, 100];
    /// How far resident memory may exceed the limit for each tier. Weir promises at most 8 MiB, and code and libraries
    /// take the rest of that.
    const RESIDENT_SLACK: [usize; 7] = [0, 512 << 10, 1 << 20, 2 << 20, 2304 << 10, 2560 << 10, 3 << 20];

    /// How far resident data may exceed the limit for this tier, however much of the program is resident. Code that is
    /// in use comes back as soon as it is released, and can grow by more than the distance between two tiers at once.
    /// Without this slack, it would close every tier of a broker that is full of backlog.
    fn assured_slack(self) -> Option<usize> {
        match self {
            Self::Backlog | Self::Persistent => None,
            Self::InTransit => Some(1 << 20),
            Self::Client => Some(1280 << 10),
            Self::Reserve => Some(1536 << 10),
            Self::CriticalInput => Some(1792 << 10),
            Self::Critical => Some(2 << 20),
        }
    }
}

/// A measurement of the process's resident memory.
#[derive(Clone, Copy, Default)]
pub struct Resident {
    /// The bytes that are not mapped from a file, such as the heap and the stacks.
    pub data: usize,
    /// The bytes of the program and its libraries, beyond the share that they are allowed.
    pub program_excess: usize,
}

/// The process's allocator, as the operating system sees it.
pub trait Heap: Send + Sync {
    fn resident(&self) -> Resident;
    /// Gives free pages back to the system.
    fn trim(&self);
}

/// An estimate of how many bytes the allocator takes for a block of `len` bytes, with its header and padding.
pub const fn heap_size(len: usize) -> usize {
    block_size(len) + 16
}

/// Like [`heap_size`], without its margin. It is for small blocks that there may be millions of.
pub const fn block_size(len: usize) -> usize {
    (len + 8).next_multiple_of(16)
}

/// Measuring or trimming again is pointless until this much has been allocated or freed.
const CHURN_BETWEEN_MEASURES: usize = 256 << 10;
/// Freeing less than this is not worth a call to [`Heap::trim`].
const MIN_TRIM: usize = 1 << 20;

/// The broker's one memory limit, and how much of it is in use.
pub struct Budget {
    limit: usize,
    /// How many bytes each [`Tier`] may fill.
    ceilings: [usize; 7],
    /// How much an account takes or returns at once, to keep shards off this cache line.
    step: usize,
    used: AtomicUsize,
    peak: AtomicUsize,
    peak_since_trim: AtomicUsize,
    /// `None` in tests and the simulator, where resident memory is not measured.
    heap: Option<Box<dyn Heap>>,
    /// An upper estimate of [`Resident::data`]: the last measurement plus every charge since.
    resident: AtomicUsize,
    /// [`Resident::program_excess`] at the last measurement.
    program_excess: AtomicUsize,
    /// Bytes allocated or freed since the last measurement.
    churn: AtomicUsize,
    /// Bytes allocated or freed between the last trim and the last measurement.
    untrimmed_churn: AtomicUsize,
    /// The large incoming packets for which a whole buffer has been reserved.
    pub large_packets: Quota,
    /// The bytes of those packets that have not arrived yet. Their pages become resident later, with no further charge.
    pub large_packets_unread: Quota,
    pub reservation_queue: ReservationQueue,
    /// The memory that `critical` messages take, which shedding cannot free.
    pub critical: Quota,
    /// The part of `critical` that was allocated while backlogs had no room, apart from wills and retained messages.
    pub critical_reserve: Quota,
    pub read_back: ReadBack,
}

impl Budget {
    pub fn new(limit: usize, shards: usize, heap: Option<Box<dyn Heap>>) -> Self {
        let resident = heap.as_ref().map(|heap| heap.resident()).unwrap_or_default();
        Self {
            limit,
            ceilings: Tier::PERCENT_OF_LIMIT.map(|percent| (limit as u64 / 100 * percent) as usize),
            step: (limit / 512 / shards).min(32 << 10),
            used: AtomicUsize::new(0),
            peak: AtomicUsize::new(0),
            peak_since_trim: AtomicUsize::new(0),
            resident: AtomicUsize::new(resident.data),
            program_excess: AtomicUsize::new(resident.program_excess),
            heap,
            churn: AtomicUsize::new(0),
            untrimmed_churn: AtomicUsize::new(0),
            large_packets: Quota::new(Some(limit / 4)),
            large_packets_unread: Quota::new(None),
            critical: Quota::new(None),
            critical_reserve: Quota::new(None),
            read_back: ReadBack::new(),
            reservation_queue: ReservationQueue::default(),
        }
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    #[inline]
    pub fn ceiling(&self, tier: Tier) -> usize {
        self.ceilings[tier as usize]
    }

    #[inline]
    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub fn peak(&self) -> usize {
        self.peak.load(Relaxed)
    }

    /// Whether `bytes` more fit, both in the tier's share of the budget and in resident memory.
    #[inline]
    pub fn has_room(&self, bytes: usize, tier: Tier) -> bool {
        self.used().saturating_add(bytes) <= self.ceiling(tier)
            && (self.fits_resident(bytes, tier) && self.is_measure_fresh() || self.fits_once_measured(bytes, tier))
    }

    /// Whether the estimate of resident memory can still be trusted. Some pages become resident without a charge.
    #[inline]
    fn is_measure_fresh(&self) -> bool {
        self.churn.load(Relaxed) < CHURN_BETWEEN_MEASURES.max(self.limit / 8)
    }

    #[inline]
    fn fits_resident(&self, bytes: usize, tier: Tier) -> bool {
        let bytes = bytes.saturating_add(self.program_excess.load(Relaxed));
        self.fits_data(bytes, Tier::RESIDENT_SLACK[tier as usize])
    }

    #[inline]
    fn fits_data(&self, bytes: usize, slack: usize) -> bool {
        self.resident.load(Relaxed).saturating_add(bytes) <= self.limit + slack
    }

    /// Measures resident memory again, and trims the heap if that might help.
    #[cold]
    fn fits_once_measured(&self, bytes: usize, tier: Tier) -> bool {
        let Some(heap) = &self.heap else {
            self.resident.store(0, Relaxed);
            self.churn.store(0, Relaxed);
            return true;
        };
        let is_worthwhile = |churn: &AtomicUsize| churn.load(Relaxed).saturating_add(bytes) >= CHURN_BETWEEN_MEASURES;
        if is_worthwhile(&self.churn) {
            self.measure(&**heap);
        }
        // The last measurement may have been for a higher tier, which fitted without a trim.
        if !self.fits_resident(bytes, tier) && is_worthwhile(&self.untrimmed_churn) {
            self.trim();
        }
        self.fits_resident(bytes, tier) || tier.assured_slack().is_some_and(|slack| self.fits_data(bytes, slack))
    }

    fn measure(&self, heap: &dyn Heap) {
        let churn = self.churn.swap(0, Relaxed);
        _ = self.untrimmed_churn.fetch_update(Relaxed, Relaxed, |before| Some(before.saturating_add(churn)));
        let resident = heap.resident();
        self.resident.store(resident.data + self.large_packets_unread.used(), Relaxed);
        self.program_excess.store(resident.program_excess, Relaxed);
    }

    /// Whether use has fallen so far below its peak that a trim would return a useful amount.
    #[inline]
    pub fn is_worth_trimming(&self) -> bool {
        let peak = self.peak_since_trim.load(Relaxed);
        peak.saturating_sub(self.used()) >= MIN_TRIM.max(peak / 8)
    }

    pub fn trim(&self) {
        self.peak_since_trim.store(self.used(), Relaxed);
        if let Some(heap) = &self.heap {
            heap.trim();
            self.measure(&**heap);
            self.untrimmed_churn.store(0, Relaxed);
        }
    }

    fn take(&self, bytes: usize) {
        let used = self.used.fetch_add(bytes, Relaxed) + bytes;
        self.peak.fetch_max(used, Relaxed);
        self.peak_since_trim.fetch_max(used, Relaxed);
        for counter in [&self.resident, &self.churn] {
            _ = counter.fetch_update(Relaxed, Relaxed, |count| Some(count.saturating_add(bytes)));
        }
    }

    fn give(&self, bytes: usize) {
        self.used.fetch_sub(bytes, Relaxed);
        self.churn.fetch_add(bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    /// It keeps what is freed until it is trimmed.
    struct Hoarding(Arc<AtomicUsize>);

    impl Heap for Hoarding {
        fn resident(&self) -> Resident {
            Resident { data: self.0.load(Relaxed), program_excess: 0 }
        }

        fn trim(&self) {
            self.0.store(0, Relaxed);
        }
    }

    /// All that it holds is in use, so a trim changes nothing.
    struct InUse(Resident);

    impl Heap for InUse {
        fn resident(&self) -> Resident {
            self.0
        }

        fn trim(&self) {}
    }

    #[test]
    fn code_in_use_stops_backlogs_but_not_connections_or_live_traffic() {
        const LIMIT: usize = 8 << 20;
        let open_tiers = |data, program_excess| {
            let budget = Budget::new(LIMIT, 1, Some(Box::new(InUse(Resident { data, program_excess }))));
            [Tier::Backlog, Tier::Persistent, Tier::InTransit, Tier::Client].map(|tier| budget.has_room(10_000, tier))
        };
        let full_of_wills = LIMIT + Tier::RESIDENT_SLACK[Tier::Persistent as usize];
        assert_eq!(open_tiers(LIMIT - (1 << 20), 0), [true; 4]);
        assert_eq!(open_tiers(LIMIT - (1 << 20), 2 << 20), [false, false, true, true]);
        assert_eq!(open_tiers(full_of_wills, 2 << 20), [false, false, true, true]);
        // The code still takes the rest of a tier's slack, so that the total stays within its bound.
        assert_eq!(open_tiers(LIMIT + (1536 << 10), 0), [false, false, false, true]);
        assert_eq!(open_tiers(LIMIT + (1536 << 10), 2 << 20), [false; 4]);
    }

    #[test]
    fn a_drained_backlog_makes_room_though_a_higher_tier_measured_last() {
        let (limit, resident) = (8 << 20, Arc::new(AtomicUsize::new(0)));
        let budget = Budget::new(limit, 1, Some(Box::new(Hoarding(resident.clone()))));
        budget.take(2 * limit);
        resident.store(limit + 1, Relaxed);
        budget.give(2 * limit);
        assert!(budget.has_room(100, Tier::Client));
        assert!(budget.has_room(100, Tier::Backlog));
    }
}
