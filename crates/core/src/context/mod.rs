//! The context that a shard hands to its components: what they read, where they allocate, and what the turn produces.
//!
//! A function that needs only one of the three takes only that one.

mod drops;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub use drops::{DropCounts, Drops, ReportRate};

use crate::auth::LoginJob;
use crate::base::{
    ConnectionId, DropReason, Instant, Log, SessionId, ShardId, Stats, Timer, TimerHandle, Timers, Work, steps,
};
use crate::broker::{Announcement, Broker, Env};
use crate::journal::{DiskTier, PendingRecords, Waiter};
use crate::memory::ShedRank;
use crate::message::Allocator;
use crate::output::OutputBuffers;
use crate::routing::{Delivery, SessionAddress};

pub struct Context {
    pub env: Env,
    pub memory: Allocator,
    pub out: TurnOutput,
    /// Each reservation for a TLS record holds a clone, so the count of references says how many the shard has.
    pub record_reservations: Arc<()>,
    /// Counts of dropped messages that belong to no session.
    unowned_drops: Drops,
    /// The handle of the timer for the next sweep for expired messages.
    pub expiry_timer: TimerHandle,
    /// A sweep for expired messages visits every queue, so the next one waits in proportion to what the last one cost.
    pub earliest_sweep: Instant,
    /// A copy of [`crate::broker::ShardHandle::rank`], which saves reading an atomic for each queued message.
    rank: ShedRank,
    /// [`Broker::route_waits`] when a change of subscription was last counted.
    route_waits: usize,
}

/// What a turn has produced so far. The next flush writes it to sockets, the journal and the log.
pub struct TurnOutput {
    pub buffers: OutputBuffers,
    pub records: PendingRecords,
    pub timers: Timers,
    pub work: Work,
    pub stats: Stats,
    pub log: Log,
    pub report_rate: ReportRate,
    /// A buffer for encoding one outgoing packet.
    pub scratch: Vec<u8>,
    /// Other shards that have been sent mail, or told to resume.
    pub shards_to_wake: Vec<ShardId>,
    /// See [`crate::Shard::take_busy_subscriber`].
    pub busy_subscriber: Option<ConnectionId>,
    pub login_jobs: Vec<LoginJob>,
    /// The connections that start to compress or decompress at the next flush.
    pub compression_starts: Vec<ConnectionId>,
    /// Clean sessions that have fallen behind, and whose backlog goes to disk from the next flush on.
    pub lagging: Vec<SessionId>,
    /// Offline sessions that may be able to become dormant. Each is listed at most once.
    pub sessions_to_pack: Vec<SessionId>,
    /// Sessions that have reconnected, each with the filters of the share groups that it has yet to rejoin.
    pub groups_to_rejoin: VecDeque<(SessionId, Vec<Arc<[u8]>>)>,
    /// Members of share groups that have gained their first persistent member since the last flush.
    pub members_to_store: Vec<SessionAddress>,
    /// Shared messages that exceeded their member's Maximum Packet Size. Other members get them at the end of the turn.
    pub too_large: VecDeque<(SessionId, Delivery)>,
}

impl TurnOutput {
    /// Has the next flush wake another shard.
    pub fn wake(&mut self, shard: ShardId) {
        if !self.shards_to_wake.contains(&shard) {
            self.shards_to_wake.push(shard);
        }
    }
}

impl Context {
    pub fn new(shard: ShardId, broker: Arc<Broker>) -> Self {
        let env = Env::new(shard, broker);
        let memory = env.new_allocator();
        let out = TurnOutput {
            buffers: OutputBuffers::new(
                env.settings.memory_limit / 16 / env.broker.shard_handles.len(),
                env.settings.steps_per_slice,
                &memory.account,
            ),
            records: PendingRecords::default(),
            timers: Timers::default(),
            work: Work::new(env.settings.steps_per_slice),
            stats: Stats::default(),
            log: Log::new(env.settings.log_kinds),
            report_rate: ReportRate::default(),
            scratch: Vec::new(),
            shards_to_wake: Vec::new(),
            busy_subscriber: None,
            login_jobs: Vec::new(),
            compression_starts: Vec::new(),
            lagging: Vec::new(),
            sessions_to_pack: Vec::new(),
            groups_to_rejoin: VecDeque::new(),
            members_to_store: Vec::new(),
            too_large: VecDeque::new(),
        };
        let (unowned_drops, expiry_timer) = Default::default();
        Self {
            env,
            memory,
            out,
            record_reservations: Arc::default(),
            unowned_drops,
            expiry_timer,
            earliest_sweep: Instant::START,
            rank: ShedRank::NONE,
            route_waits: 0,
        }
    }

    /// Counts dropped messages that belong to no session.
    pub fn count_drops(&mut self, reason: DropReason, count: usize) {
        self.unowned_drops.count(None, reason, count, self.env.now, &mut self.out);
    }

    /// Logs the drops that belong to no session, when their timer fires.
    pub fn report_drops(&mut self) {
        self.unowned_drops.on_timer(None, self.env.now, &mut self.out);
    }

    /// Logs the drops that belong to no session for the last time, when the shard stops.
    pub fn finish_drops(&mut self) {
        self.unowned_drops.finish(None, &mut self.out);
    }

    /// Counts the work of adding or removing a subscription. If that had to wait for the lock of the routes, it waited
    /// for up to a slice of another shard's matching.
    pub fn count_subscription_change(&mut self, filter_len: usize) {
        let waits = self.env.broker.route_waits.load(Relaxed);
        let waited =
            if std::mem::replace(&mut self.route_waits, waits) == waits { 0 } else { self.out.work.slice() / 4 };
        self.out.work.count(steps::for_subscription(filter_len) + waited);
    }

    /// Whether there is a journal, with room for a session that is to be in it only for its backlog.
    pub fn may_enter_journal(&self) -> bool {
        let has_room =
            |journal| self.out.records.has_room(journal) && self.out.records.fits(journal, 0, DiskTier::InTransit);
        self.env.backend.spills_to_disk && self.env.broker.journal.as_deref().is_some_and(has_room)
    }

    /// Whether a request that records `bytes` must wait for the journal. If so, the backend will resume this shard.
    pub fn must_wait_for_journal(&mut self, bytes: usize) -> bool {
        self.env
            .broker
            .journal
            .as_ref()
            .is_some_and(|journal| self.out.records.must_wait(journal, bytes, self.env.shard))
    }

    /// Whether the journal has no room for `bytes` of a session's state. See [`PendingRecords::accepts`].
    pub fn journal_refuses(&self, bytes: usize, is_new: bool) -> bool {
        self.env.broker.journal.as_ref().is_some_and(|journal| !self.out.records.accepts(journal, bytes, is_new))
    }

    /// The cause of [`Self::journal_refuses`], in words for the log and for a Reason String.
    pub fn store_refusal_cause(&self) -> &'static str {
        match &self.env.broker.journal {
            Some(journal) if !self.env.broker.is_cut_off() => journal.refusal_cause(),
            _ => "this node is cut off from its cluster",
        }
    }

    /// Tells the other brokers that share the journal, if there are any. It follows the records made so far.
    pub fn announce(&mut self, announcement: Announcement<'_>) {
        self.env.broker.backend.announce(announcement, &mut self.out.records);
    }

    /// Asks for an [`crate::broker::Event::SubscriptionsConfirmed`], from a backend that delivers messages.
    pub fn request_confirmation(&mut self, waiter: Waiter) {
        self.out.records.requests.waiters.push((self.env.shard, waiter));
    }

    /// No backlog on this shard ranks higher for shedding than this.
    pub fn rank(&self) -> ShedRank {
        self.rank
    }

    /// Tells the other shards that a backlog here ranks this high for shedding.
    #[inline]
    pub fn raise_rank(&mut self, rank: ShedRank) {
        if rank > self.rank {
            self.set_rank(rank);
        }
    }

    pub fn set_rank(&mut self, rank: ShedRank) {
        self.rank = rank;
        self.env.broker.shard_handle(self.env.shard).rank.store(rank.0, Relaxed);
    }

    /// Makes sure that expired messages are looked for and dropped, soon after `expires`.
    #[inline]
    pub fn schedule_expiry(&mut self, expires: Instant) {
        if expires != Instant::NEVER {
            self.out.timers.set(Timer::MessageExpiry, &mut self.expiry_timer, expires.max(self.earliest_sweep));
        }
    }
}
