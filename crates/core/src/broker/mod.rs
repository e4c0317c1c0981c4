//! [`Broker`]: the state that all shards share, such as the subscriptions, the retained messages and the memory budget.
//!
//! `ARCHITECTURE.md` gives the reason why each part is shared, and the order of the locks.

mod backend;
mod bridge_protocol;
mod env;
mod mailbox;
mod overview;
mod status;
mod sys_tree;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::Duration;

use weir_codec::{TopicFilter, TopicName};

pub use backend::{
    Admission, Announcement, Backend, Capabilities, Event, NewState, NoPersistence, Offer, PreviousSession, RetryWhen,
    TransferredSession,
};
pub use bridge_protocol::{
    BrokerId, COMPRESSION_MARKER, COMPRESSION_TOPIC, HOP_LEN, Introduction, LEAST_LIFTED_MAXIMUM, MOST_HOPS,
    NO_ROOM_ID, PATH_TOPIC, REFUSED_ID, opposite_loop_tag, signal,
};
pub use env::Env;
pub use mailbox::{Batch, Mailbox, Mailed, ShardCommand, ShedRequest};
pub use overview::Overview;
pub use status::{SharedStatus, Status};
pub use sys_tree::SysTree;

use crate::base::{Instant, Priorities, Priority, ShardId, Stats, unpoisoned};
use crate::journal::Journal;
use crate::memory::{Account, Budget, Heap, Quota, RefundCounter, Tier, TransportBudget};
use crate::retained::{Retained, RetainedView};
use crate::routing::Routes;
use crate::settings::{Settings, main_client_id};

/// How long memory counts as short after something had to wait for it. See [`Broker::is_memory_short`].
const SHORTAGE_DURATION: Duration = Duration::from_secs(1);

/// The part of a shard that other threads can reach.
pub(crate) struct ShardHandle {
    pub mailbox: Mailbox,
    /// Counts the memory of this shard that other threads have freed.
    pub refunds: &'static RefundCounter,
    /// A [`crate::memory::ShedRank`]. No backlog on the shard ranks higher for shedding than this.
    pub rank: AtomicU64,
    /// A shard or the backend that this shard waited for has done its part, so its paused publishers may go on.
    pub may_resume: AtomicBool,
    pub stats: Mutex<Stats>,
}

/// Where a new broker keeps its journal.
pub(crate) struct Persistence {
    pub backend: Arc<dyn Backend>,
    pub journal: Option<Arc<Journal>>,
    /// See [`Broker::started`].
    pub started: Instant,
}

/// The state that all shards share. The server and each shard hold it in an `Arc`.
pub struct Broker {
    /// The latest settings. Each shard works from a copy of its own.
    settings: Mutex<Arc<Settings>>,
    pub(crate) priorities: Priorities,
    pub(crate) id: BrokerId,
    /// A client has behaved like another broker's bridge since the start, so messages could loop.
    pub(crate) has_bridge_client: AtomicBool,
    pub(crate) budget: Arc<Budget>,
    pub(crate) shard_handles: Box<[ShardHandle]>,
    pub(crate) journal: Option<Arc<Journal>>,
    pub(crate) backend: Arc<dyn Backend>,
    /// Where the broker's clock starts. With a store, that is where the last run's clock stopped, plus the time since.
    pub started: Instant,
    /// Every session's subscriptions.
    routes: RwLock<Routes>,
    /// How often a change of the routes has had to wait for their lock.
    pub(crate) route_waits: AtomicUsize,
    /// May be locked while `routes` is, and never the other way round.
    retained: RwLock<Retained>,
    /// A copy of `retained`'s size, which can be read without its lock.
    retained_bytes: AtomicUsize,
    pub(crate) connections: Quota,
    pub(crate) connections_by_listener: Box<[Quota]>,
    pub(crate) clients: Quota,
    /// The bytes of partly received packets that have no reservation for their whole length.
    pub(crate) unreserved_input: Quota,
    /// How many sessions are so far behind that their publishers may be paused.
    pub(crate) congested: AtomicUsize,
    pub(crate) status: SharedStatus,
    /// The bytes of the `$CONTROL` requests that plugins hold.
    pub(crate) control_bytes: Arc<AtomicUsize>,
    memory_short_until: AtomicU64,
    most_clients: AtomicU64,
    /// The secret of [`Self::keyed_hash`].
    seed: u128,
}

/// The least memory for which another shard is worth its buffers.
const MEMORY_PER_SHARD: usize = 2 << 20;

impl Broker {
    /// How many shards the memory limit allows, if `wanted` are asked for.
    pub(crate) fn shard_count(settings: &Settings, wanted: usize) -> usize {
        wanted.min(settings.memory_limit / MEMORY_PER_SHARD).clamp(1, u16::MAX.into())
    }

    pub(crate) fn new(
        settings: Settings,
        shards: usize,
        seed: u128,
        heap: Option<Box<dyn Heap>>,
        persistence: Persistence,
    ) -> Arc<Self> {
        let Persistence { backend, journal, started } = persistence;
        let budget = Arc::new(Budget::new(settings.memory_limit, shards, heap));
        let shard_handle = |_| ShardHandle {
            mailbox: Mailbox::new(&budget, shards),
            refunds: RefundCounter::new(Arc::clone(&budget)),
            rank: AtomicU64::new(0),
            may_resume: AtomicBool::new(false),
            stats: Mutex::default(),
        };
        let shard_handles: Box<[ShardHandle]> = (0..shards).map(shard_handle).collect();
        Arc::new(Self {
            id: BrokerId::new(&settings.bridges, seed),
            has_bridge_client: AtomicBool::new(false),
            journal,
            backend,
            started,
            routes: RwLock::default(),
            route_waits: AtomicUsize::new(0),
            retained: RwLock::new(Retained::new(&Account::new(shard_handles[0].refunds))),
            retained_bytes: AtomicUsize::new(0),
            connections: Quota::new(settings.max_connections),
            connections_by_listener: settings.listeners.iter().map(|it| Quota::new(it.max_connections)).collect(),
            clients: Quota::new(settings.max_clients),
            unreserved_input: Quota::new(Some(settings.memory_limit / 16)),
            congested: AtomicUsize::new(0),
            status: SharedStatus::default(),
            control_bytes: Arc::default(),
            memory_short_until: AtomicU64::new(0),
            most_clients: AtomicU64::new(0),
            priorities: settings.priorities.clone(),
            settings: Mutex::new(Arc::new(settings)),
            budget,
            shard_handles,
            seed,
        })
    }

    pub fn settings(&self) -> Arc<Settings> {
        unpoisoned(self.settings.lock()).clone()
    }

    #[inline]
    pub fn memory_limit(&self) -> usize {
        self.budget.limit()
    }

    /// Replaces the settings after a reload. The listeners with their mount points, the memory limit and the priorities
    /// must be as they were. The caller must then wake every shard.
    pub fn reconfigure(&self, settings: Settings) {
        self.connections.set_limit(settings.max_connections);
        self.clients.set_limit(settings.max_clients);
        for (quota, listener) in self.connections_by_listener.iter().zip(&settings.listeners) {
            quota.set_limit(listener.max_connections);
        }
        *unpoisoned(self.settings.lock()) = Arc::new(settings);
        self.command_all(ShardCommand::Reconfigure);
    }

    /// Has everything that waits to be written or synced made durable now. The caller must then wake every shard.
    pub fn save(&self) {
        self.command_all(ShardCommand::Save);
    }

    /// Returns a function that says whether all the records submitted before this call are durable. The caller must
    /// wake the backend.
    pub fn watch_records(&self) -> impl Fn() -> bool {
        let watched = self.journal.as_deref().map(|journal| (journal, journal.take_ticket()));
        move || watched.is_none_or(|(journal, ticket)| journal.committed() >= ticket)
    }

    /// Has every subscription logged. The caller must then wake every shard.
    pub fn log_subscriptions(&self) {
        self.command_all(ShardCommand::ListSubscriptions);
    }

    /// Sends a command to every shard.
    pub(crate) fn command_all(&self, command: ShardCommand) {
        for shard_handle in &self.shard_handles {
            _ = shard_handle.mailbox.send_command(command);
        }
    }

    pub fn connection_count(&self) -> usize {
        self.connections.used()
    }

    /// Raises the highest number of clients seen so far to `present`, if that is higher, and returns it.
    pub(crate) fn most_clients(&self, present: u64) -> u64 {
        self.most_clients.fetch_max(present, Relaxed).max(present)
    }

    /// Gives freed memory back, and measures again what the process holds.
    pub fn trim_memory(&self) {
        self.budget.trim();
    }

    /// Bytes charged to the budget.
    pub fn memory_used(&self) -> usize {
        self.budget.used()
    }

    pub fn shard_ids(&self) -> impl Iterator<Item = ShardId> + use<> {
        (0..self.shard_handles.len() as u16).map(ShardId)
    }

    #[inline]
    pub(crate) fn shard_handle(&self, shard: ShardId) -> &ShardHandle {
        &self.shard_handles[shard.index()]
    }

    /// A hash that clients cannot predict, and that is the same on every shard.
    pub(crate) fn keyed_hash(&self, value: impl Hash) -> u64 {
        let mut hasher = DefaultHasher::new();
        (self.seed, value).hash(&mut hasher);
        hasher.finish()
    }

    /// Stands for this broker in the path of a message. It is new at each start, so that no two brokers have the same.
    pub(crate) fn hop(&self) -> [u8; HOP_LEN] {
        self.keyed_hash(PATH_TOPIC).to_le_bytes()
    }

    /// The shard that owns a client id's session.
    pub fn shard_of(&self, client_id: &str) -> ShardId {
        // All of a bridge's sessions are on the same shard.
        let client_id = main_client_id(client_id);
        ShardId((self.keyed_hash(client_id) % self.shard_handles.len() as u64) as u16)
    }

    #[inline]
    pub(crate) fn priority_of(&self, topic: TopicName<'_>) -> Priority {
        self.priorities.of(topic)
    }

    /// The tier in which something is allocated for a message on `topic`: `usual`, unless the topic is `critical`.
    pub(crate) fn tier_for(&self, topic: TopicName<'_>, usual: Tier) -> Tier {
        if self.priority_of(topic) == Priority::Critical { Tier::Critical } else { usual }
    }

    #[inline]
    pub(crate) fn routes(&self) -> RwLockReadGuard<'_, Routes> {
        unpoisoned(self.routes.read())
    }

    /// The subscriptions that clients' messages are matched against. In a cluster they are those of all nodes, while
    /// [`Self::routes`] has only this node's, for `$SYS`.
    #[inline]
    pub(crate) fn public_routes(&self) -> RwLockReadGuard<'_, Routes> {
        unpoisoned(self.backend.routes().unwrap_or(&self.routes).read())
    }

    pub(crate) fn routes_mut(&self) -> RwLockWriteGuard<'_, Routes> {
        self.routes.try_write().unwrap_or_else(|_| {
            self.route_waits.fetch_add(1, Relaxed);
            unpoisoned(self.routes.write())
        })
    }

    pub(crate) fn retained(&self) -> RwLockReadGuard<'_, Retained> {
        unpoisoned(self.retained.read())
    }

    /// See [`Retained::list_after`].
    pub fn retained_after(
        &self,
        filter: TopicFilter<'_>,
        passed: &[u8],
        now: Instant,
    ) -> (Vec<RetainedView>, Option<Vec<u8>>) {
        self.retained().list_after(filter, passed, now)
    }

    /// Marks the shards that wait for the backend as free to resume, and passes each to `wake`.
    pub(crate) fn resume_waiting_shards(&self, journal: &Journal, mut wake: impl FnMut(ShardId)) {
        for shard in self.shard_ids() {
            if journal.take_waiting(shard) {
                self.shard_handle(shard).may_resume.store(true, Release);
                wake(shard);
            }
        }
    }

    pub(crate) fn edit_retained<T>(&self, edit: impl FnOnce(&mut Retained) -> T) -> T {
        let mut retained = unpoisoned(self.retained.write());
        let result = edit(&mut retained);
        self.retained_bytes.store(retained.bytes(), Relaxed);
        result
    }

    /// Whether there is a journal that is being written, so that waiting for a commit will not take long.
    pub(crate) fn is_journal_working(&self) -> bool {
        self.journal.as_ref().is_some_and(|journal| !journal.is_impaired())
    }

    /// Whether there is a store whose writes fail, so that records do not reach the disk. Unlike
    /// [`Journal::is_impaired`], this is also true while memory takes the disk's place.
    pub fn has_write_failure(&self) -> bool {
        self.journal.as_ref().is_some_and(|journal| journal.disk_condition().write_failure.is_some())
    }

    /// What is wrong with the store's disk, in words.
    pub fn disk_problems(&self) -> Vec<String> {
        let Some(condition) = self.journal.as_ref().map(|journal| journal.disk_condition()) else { return Vec::new() };
        let full = condition.is_full.then(|| "the store's disk is full".to_owned());
        [condition.write_failure, condition.read_failure, full].into_iter().flatten().collect()
    }

    /// Whether this is a node that has lost contact with its cluster.
    pub fn is_cut_off(&self) -> bool {
        self.backend.is_cut_off()
    }

    /// Whether this is a node whose lease has ended. It then writes nothing to clients, which another node may be
    /// serving.
    #[inline]
    pub fn lacks_lease(&self, now: Instant) -> bool {
        now >= self.backend.lease_end()
    }

    pub(crate) fn retained_bytes(&self) -> usize {
        self.retained_bytes.load(Relaxed)
    }

    /// How much memory retained messages may take.
    pub(crate) fn retained_room(&self) -> usize {
        self.backend.retained_room(self.memory_limit())
    }

    /// The status that the fullest resource calls for now, which may differ from the one last published.
    pub(crate) fn current_status(&self, now: Instant) -> Status {
        // Each resource is a pair of its bytes used and its room, so (1, 1) is full and (0, 1) is empty.
        let memory = (self.budget.used() as u64, self.budget.ceiling(Tier::Backlog) as u64);
        let disk = match &self.journal {
            Some(_) if self.is_cut_off() || self.lacks_lease(now) => return Status::CutOff,
            Some(journal) if journal.is_degraded() => return Status::Degraded,
            Some(journal) if journal.is_disk_full() => (1, 1),
            Some(journal) => (journal.disk_used(), journal.backlog_ceiling()),
            None => (0, 1),
        };
        let retained = (self.retained_bytes() as u64, self.retained_room() as u64);
        self.status.due([memory, retained, disk, self.backend.reserved_memory()], now)
    }

    /// Records that something has had to wait for memory.
    pub(crate) fn record_memory_shortage(&self, now: Instant) {
        self.memory_short_until.fetch_max((now + SHORTAGE_DURATION).0, Relaxed);
    }

    /// Whether something has just had to wait for memory. Clients that stall halfway through a large packet are then
    /// closed.
    pub(crate) fn is_memory_short(&self, now: Instant) -> bool {
        now.0 < self.memory_short_until.load(Relaxed) || self.budget.read_back.waiting().is_some()
    }
}

impl TransportBudget {
    pub fn new(broker: &Broker) -> Self {
        Self(Account::new(broker.shard_handle(ShardId::FIRST).refunds))
    }
}
