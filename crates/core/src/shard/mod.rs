//! A shard: the sessions and connections of one thread, and the *turn* that moves them on.
//!
//! A turn is one pass of the thread's event loop: [`Shard::begin_turn`], then whatever the sockets have to report, then
//! [`Shard::finish_turn`]. Nothing is written in between unless [`Shard::wants_flush`] asks for it, so the messages of
//! one turn share a write.
//!
//! A turn has phases: the reads, the paused connections, each kind of [`QUEUED_WORK`], the timers and the deferred writes.
//! Each does a bounded amount of work, which `base/work.rs` counts, and leaves the rest for the next turn.
//!
//! The shard holds no logic of MQTT. It passes each event to the component that owns it:
//!
//! | File | Event |
//! |---|---|
//! | `sockets`, `read` | A socket has opened, become writable or closed, or has bytes |
//! | `flush` | The turn's output is to be written |
//! | `timers` | A timer has fired |
//! | `commands` | Another thread, or the backend, has sent something |
//! | `operator` | The HTTP API or `weir ctl` has a request |
//! | `restore`, `quarantine` | The store has been read at the start, or a part of it has become readable again |
//! | `shutdown` | The broker is stopping |
//! | `housekeeping` | `$SYS` and the status are due, or memory can be given back |

mod commands;
mod flush;
mod housekeeping;
mod operator;
mod quarantine;
mod read;
mod restore;
mod shutdown;
mod sockets;
mod timers;

use std::io::IoSlice;
use std::sync::Arc;

pub use operator::{RightsChange, SessionView};
pub(crate) use restore::restore;

use crate::auth::LoginJob;
use crate::base::{ConnectionId, Instant, LogKind, ShardId};
use crate::bridge::{Bridges, Dial, Registry, Traffic};
use crate::broker::Broker;
use crate::client::{continue_packing, continue_recheck, continue_unsubscribing, continue_wills, has_offline_work};
use crate::connection::{MovedConnection, Pause};
use crate::context::Context;
use crate::publish::{Router, publish_queued_sys, reassign_undeliverable, take_resume_flag};
use crate::session::{Clients, continue_rejoining};
use housekeeping::Housekeeping;

/// Does one piece of some kind of work, and says whether to go on.
type Job = fn(&mut Router, &mut Clients, &mut Context) -> bool;

/// The work that waits in queues. Each kind has a phase of its own, so that none holds up another.
const QUEUED_WORK: [Job; 8] = [
    |router, clients, cx| router.fan_outs.advance(clients, cx),
    reassign_undeliverable,
    publish_queued_sys,
    |_, clients, cx| continue_rejoining(clients, cx),
    continue_unsubscribing,
    continue_wills,
    continue_packing,
    continue_recheck,
];

/// One thread's share of the broker.
pub struct Shard {
    cx: Context,
    clients: Clients,
    router: Router,
    bridges: Bridges,
    housekeeping: Housekeeping,
}

/// Every effect that a shard has outside itself. The server implements this with sockets, and the simulator in memory.
pub trait Io {
    /// The time at this moment, which is later than the start of the turn if the thread has been held up.
    fn now(&self) -> Instant;
    /// Writes what the socket takes without waiting. After a short count or `WouldBlock`, the shard waits
    /// for [`Shard::writable`].
    fn write(&mut self, connection: ConnectionId, bytes: &[IoSlice<'_>]) -> std::io::Result<usize>;
    fn close(&mut self, connection: ConnectionId);
    /// Has the connection read again: its [`Shard::read_buffer`] is no longer empty.
    fn resume(&mut self, connection: ConnectionId);
    /// Moves the socket to the thread of `shard`, which passes `moved` to [`Shard::adopt`].
    fn hand_over(&mut self, connection: ConnectionId, shard: ShardId, moved: MovedConnection);
    /// Has another shard take a turn.
    fn wake(&mut self, shard: ShardId);
    /// Wakes the thread that keeps the journal, because there are records or requests for it.
    fn wake_backend(&mut self);
    /// Has another thread answer a login check, so that this one never blocks.
    fn check_login(&mut self, job: LoginJob);
    /// Has another thread make the connection, and pass the result to [`Shard::take_dialled`].
    fn dial(&mut self, dial: Dial);
    fn log(&mut self, kind: LogKind, line: String);
    /// Has all that is written after the next `plain_bytes` compressed.
    fn compress_output(&mut self, connection: ConnectionId, plain_bytes: usize);
    /// Has all that is read from now on decompressed, beginning with `early`, which has been read already.
    fn decompress_input(&mut self, connection: ConnectionId, early: Vec<u8>);
    /// The bytes that a bridge's connection has put on the network so far.
    fn traffic(&mut self, connection: ConnectionId) -> Traffic;
    /// The date in milliseconds since 1970. Only a bridge's budget goes by it.
    fn wall_millis(&self) -> u64;
}

impl Shard {
    pub(crate) fn new(id: ShardId, broker: Arc<Broker>, bridges: Arc<Registry>) -> Self {
        let mut cx = Context::new(id, broker);
        Self {
            clients: Clients::default(),
            router: Router::new(&cx.env),
            bridges: Bridges::new(bridges),
            housekeeping: Housekeeping::new(&mut cx),
            cx,
        }
    }

    pub(crate) fn start_bridges(&mut self) {
        self.bridges.apply_settings(&mut self.router, &mut self.clients, &mut self.cx);
    }

    pub fn id(&self) -> ShardId {
        self.cx.env.shard
    }

    /// Sets the shard's clock, and handles what other shards have sent.
    pub fn begin_turn(&mut self, now: Instant) {
        self.cx.env.now = self.cx.env.now.max(now);
        self.cx.out.work.begin_turn(!self.cx.out.buffers.owes_writes());
        self.router.begin_turn(&self.cx);
        self.router.read_mail(&mut self.clients, &mut self.cx);
    }

    /// The steps of work that the shard has done since it started. See [`crate::Settings::steps_per_slice`].
    pub fn steps_done(&self) -> u64 {
        self.cx.out.work.done()
    }

    /// Whether [`Self::flush`] should be called before more is received.
    #[inline]
    pub fn wants_flush(&self) -> bool {
        self.cx.out.buffers.wants_flush() || self.router.is_turn_spent(&self.cx.out)
    }

    /// A subscriber that has been given hundreds of messages to acknowledge. The caller should read from it and flush,
    /// before it reads from more publishers. Many publishers would otherwise fill its window within one turn, and their
    /// messages would be queued although its acknowledgements have arrived.
    #[inline]
    pub fn take_busy_subscriber(&mut self) -> Option<ConnectionId> {
        self.cx.out.busy_subscriber.take()
    }

    /// Does the work that was put off during the turn, fires the timers that are due, and flushes.
    pub fn finish_turn(&mut self, io: &mut impl Io) {
        if self.router.has_commands() {
            self.run_commands(io);
        }
        self.handle_backend_events(io);
        if take_resume_flag(&self.cx.env) {
            self.clients.connections.paused.make_due(Pause::ShardOrJournal, &mut self.cx.out);
            self.router.departures.retry_at = None;
        }
        if self.clients.connections.paused.has_resumable() {
            self.resume_paused(|paused| &mut paused.next_turn, io);
            self.resume_paused(|paused| &mut paused.due, io);
        }
        if self.has_queued_work() || self.router.departures.next_deadline(self.cx.env.now).is_some() {
            self.do_queued_work(io);
        }
        self.flush(io);
        // Timers fire after the reads, so that a thread that was held up does not time out clients that were on time.
        let has_fired = self.fire_timers(io);
        let has_status = self.housekeeping.finish_turn(&mut self.router, &mut self.clients, &mut self.cx);
        if self.cx.out.buffers.resume_deferred() || has_status || has_fired {
            self.flush(io);
        }
        self.router.long_publishes.resume_first(&mut self.clients.connections, &mut self.cx);
    }

    /// Whether [`QUEUED_WORK`] has anything to do now, apart from departures, which have a deadline of their own.
    #[inline]
    fn has_queued_work(&self) -> bool {
        self.router.has_deferred_work()
            || !self.cx.out.too_large.is_empty()
            || !self.cx.out.groups_to_rejoin.is_empty()
            || has_offline_work(&self.clients, &self.cx)
    }

    fn do_queued_work(&mut self, io: &mut impl Io) {
        for job in QUEUED_WORK {
            self.cx.out.work.begin_phase();
            while !self.cx.out.work.is_slice_spent() && job(&mut self.router, &mut self.clients, &mut self.cx) {
                if self.wants_flush() {
                    self.flush(io);
                }
            }
        }
    }

    /// When the next turn is due, if no socket and no other shard calls for one sooner.
    pub fn next_deadline(&self) -> Option<Instant> {
        let (out, connections) = (&self.cx.out, &self.clients.connections);
        let has_work = !out.buffers.dirty.is_empty()
            || self.has_queued_work()
            || out.records.has_work()
            || out.buffers.has_deferred()
            || connections.paused.has_resumable()
            || (connections.has_fenced() && !self.cx.env.broker.lacks_lease(self.cx.env.now));
        let deadlines = [out.timers.next_deadline(), self.router.departures.next_deadline(self.cx.env.now)];
        if has_work { Some(self.cx.env.now) } else { deadlines.into_iter().flatten().min() }
    }
}
