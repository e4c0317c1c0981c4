//! One network connection: its phase, its unprocessed input, its unwritten output, its deadlines and its limits.
//!
//! A connection knows its session only by id. `client/` and `bridge/` speak the protocol over it.

mod alias_ranking;
mod aliases;
mod close_reason;
mod connect_request;
mod extras;
mod framing;
mod input;
mod partial_request;
mod pause;
mod peer;
mod phase;
mod record_reservation;
mod stall_debt;
mod table;
mod timeouts;
mod transmit;
mod weir_peer;

use std::time::Duration;

use weir_codec::{MAX_PACKET_BYTES, Version};

pub use close_reason::CloseReason;
pub use connect_request::{ConnectRequest, WaitingConnect};
use extras::Extras;
pub use framing::next_header;
pub use input::{Input, MIN_READ, READ_CHUNK, SMALL_PACKET, SMALL_READ, read_size};
pub use partial_request::PartialRequest;
pub use pause::{Pause, PausedLists, Stop};
pub use peer::Peer;
pub use phase::ConnectWait;
use phase::Phase;
pub use record_reservation::{RECORD_BUFFER_BYTES, RECORD_RESERVATION_ROOM};
pub use stall_debt::StallDebt;
pub use table::{Connections, MovedConnection};
pub use transmit::TooLarge;
pub use weir_peer::{COMPRESSION_BYTES, ReceivedPath};

use crate::base::{ConnectionId, Instant, Stat, steps};
use crate::broker::Env;
use crate::context::{Context, TurnOutput};
use crate::journal::Waiter;
use crate::memory::heap_size;
use crate::output::{Output, OutputBuffers, SocketState};
use crate::settings::NO_LISTENER;

/// The protocol version and the limits that CONNECT and CONNACK have fixed for a connection.
#[derive(Clone, Copy, Debug)]
pub struct Negotiated {
    pub version: Version,
    /// The CONNECT had the flag that marks a bridge.
    pub is_bridge: bool,
    /// The client accepts a Reason String in acknowledgements [MQTT-3.1.2-29].
    pub wants_problem_information: bool,
    pub keepalive_secs: u16,
    /// The most unacknowledged messages that the client accepts: its Receive Maximum.
    pub window: u16,
    pub max_packet_size: u32,
    /// The highest topic alias that this broker may use towards the client. 0 means none.
    pub max_outbound_alias: u16,
    /// The highest topic alias that the peer may use, unless its listener allows more.
    pub max_inbound_alias: u16,
    /// The length of the listener's `mount_point`, which is cut from each topic that is sent.
    pub mount_len: u16,
}

impl Negotiated {
    /// The values that hold before CONNECT.
    pub const INITIAL: Self = Self {
        version: Version::V311,
        is_bridge: false,
        wants_problem_information: false,
        keepalive_secs: 0,
        window: 0,
        max_packet_size: MAX_PACKET_BYTES as u32,
        max_outbound_alias: 0,
        max_inbound_alias: 0,
        mount_len: 0,
    };
}

/// How often a packet that is partly read, or partly written, is checked for progress.
pub const PROGRESS_INTERVAL: Duration = Duration::from_secs(3);

/// A socket that has more bytes waiting is read again within this time.
const NEXT_READ_WITHIN: Duration = Duration::from_millis(10);

/// The state of one socket. An idle connection owns nothing on the heap but this, so every field counts.
pub struct Connection {
    pub id: ConnectionId,
    pub peer: Peer,
    pub negotiated: Negotiated,
    pub output: Output,
    phase: Phase,
    pause: Option<Pause>,
    /// When bytes last arrived, or a pause that the broker caused last ended. The keepalive counts from here.
    last_activity: Instant,
    /// Until this time, more bytes are probably waiting in the socket.
    backed_up_until: Instant,
    /// The last read was at least [`SMALL_READ`].
    had_large_read: bool,
    input: Option<Box<Input>>,
    extras: Option<Box<Extras>>,
}

// With the allocator's header this fills a block of 176 bytes, and another field would take 16 more.
const _: () = assert!(size_of::<Connection>() <= 168);

impl Connection {
    /// The memory charged for each connection: this struct and its extras, its timer and table slots here and in the
    /// server, and the smallest read with the replies to it.
    pub const COST: usize = heap_size(size_of::<Self>()) + heap_size(size_of::<Extras>()) + 160 + 2 * MIN_READ;

    fn new(id: ConnectionId, peer: Peer, phase: Phase, now: Instant) -> Self {
        Self {
            id,
            peer,
            negotiated: Negotiated::INITIAL,
            output: Output::default(),
            phase,
            pause: None,
            last_activity: now,
            backed_up_until: Instant::START,
            had_large_read: false,
            input: None,
            extras: None,
        }
    }

    /// Allocates the extras if there are none yet. [`Self::COST`] includes them.
    fn extras_mut(&mut self) -> &mut Extras {
        self.extras.get_or_insert_default()
    }

    /// Whether this broker made the connection, and is the MQTT client on it.
    #[inline]
    pub fn is_outgoing(&self) -> bool {
        self.peer.listener == NO_LISTENER
    }

    /// Has the next flush write to this connection, and send its session's queued messages.
    #[inline]
    pub fn mark_dirty(&mut self, buffers: &mut OutputBuffers) {
        buffers.mark_dirty(self.id, &mut self.output);
    }

    /// Makes the connection's timer fire no later than `deadline`. Its deadlines are all checked when it does.
    #[inline]
    pub fn set_timer(&mut self, deadline: Instant, out: &mut TurnOutput) {
        out.timers.set_for_connection(self.id, deadline);
    }

    /// When bytes last arrived, or a pause that the broker caused last ended.
    #[inline]
    pub fn last_activity(&self) -> Instant {
        self.last_activity
    }

    /// Counts the keepalive from `now`, because the silence until now was the broker's doing.
    pub fn restart_keepalive(&mut self, now: Instant) {
        self.last_activity = now;
    }

    /// Records that `len` bytes have been read from the socket.
    #[inline]
    pub fn count_received(&mut self, len: usize, cx: &mut Context) {
        self.last_activity = cx.env.now;
        // No read is limited to less than `MIN_READ`, so a shorter one has emptied the socket.
        self.backed_up_until = if len < MIN_READ { Instant::START } else { cx.env.now + NEXT_READ_WITHIN };
        self.had_large_read = len >= SMALL_READ;
        cx.out.stats[Stat::BytesReceived] += len as u64;
        cx.out.work.count(steps::for_bytes(len));
    }

    /// Whether the peer sends faster than it is read, so that its next read will be large too.
    #[inline]
    pub fn is_streaming(&self, now: Instant) -> bool {
        self.had_large_read && now < self.backed_up_until
    }

    /// Whether packets that the peer has sent are probably still waiting to be processed, through no fault of its own.
    pub fn may_have_unread_packets(&self, now: Instant) -> bool {
        self.is_paused_by_broker() || now < self.backed_up_until
    }

    #[inline]
    pub fn is_paused(&self) -> bool {
        self.pause.is_some()
    }

    /// Whether the connection is paused for any reason other than the peer's failure to read its replies.
    pub fn is_paused_by_broker(&self) -> bool {
        self.pause.is_some_and(|pause| pause != Pause::UnreadReplies)
    }

    /// Whether this publisher may be paused for a slow subscriber. The time for which it may is limited.
    #[inline]
    pub fn may_stall(&self, now: Instant) -> bool {
        self.extras.as_ref().is_none_or(|extras| extras.stall_debt.has_credit(now))
    }

    /// Ends the connection's pause if it is of this kind, and returns whether it was.
    #[inline]
    pub fn end_pause(&mut self, pause: Pause, now: Instant) -> bool {
        if self.pause != Some(pause) {
            return false;
        }
        self.pause = None;
        match pause {
            Pause::OtherClient => {
                let since = self.last_activity;
                self.extras_mut().stall_debt.add(since, now);
                self.restart_keepalive(now);
            }
            Pause::NextTurn | Pause::ShardOrJournal | Pause::LongMatch | Pause::AccessCheck | Pause::Kick => {
                self.restart_keepalive(now)
            }
            // The wait for memory has a limit that counts from `last_activity`, and must not start again at each retry.
            Pause::InputMemory | Pause::UnreadReplies | Pause::Confirmation => {}
        }
        true
    }

    /// Prepares to read again after a pause, which must not count against the progress of a half-read packet.
    pub fn prepare_to_resume(&mut self, now: Instant) {
        self.backed_up_until = now + NEXT_READ_WITHIN;
        if let Some(input) = &mut self.input {
            input.restart_progress_check(now);
        }
    }

    /// Pauses the connection until the backend confirms that every broker knows of its session's subscriptions. An open
    /// connection is not written to meanwhile. A closed one writes its last bytes, but keeps its socket open.
    pub fn await_confirmation(&mut self, cx: &mut Context) {
        self.pause = Some(Pause::Confirmation);
        if !self.is_closed() {
            self.block_output(cx);
        }
        cx.request_confirmation(Waiter::Connection(self.id));
    }

    /// Stops writing as if the socket were full, until [`Self::unblock_output`].
    fn block_output(&mut self, cx: &mut Context) {
        cx.out.buffers.unshare(&mut self.output, &cx.memory.account);
        if self.output.socket == SocketState::Open {
            self.output.socket = SocketState::Blocked;
        }
    }

    /// Has the next flush write to a blocked connection again, unless it awaits a confirmation or an unloaded
    /// message. Returns whether it will.
    #[inline]
    pub fn unblock_output(&mut self, buffers: &mut OutputBuffers) -> bool {
        if self.output.socket != SocketState::Blocked
            || self.pause == Some(Pause::Confirmation)
            || self.output.zero_copy.as_ref().is_some_and(|publish| publish.unloaded().is_some())
        {
            return false;
        }
        self.output.socket = SocketState::Open;
        self.mark_dirty(buffers);
        true
    }

    /// Whether the connection is about to be closed because one of its messages was refused. An MQTT 3 acknowledgement
    /// cannot say no, so closing is the only way to refuse. Until then the client may receive the messages that are
    /// queued for it, and none of its own is acknowledged.
    #[inline]
    pub fn is_draining(&self) -> bool {
        self.drain_deadline().is_some()
    }

    #[inline]
    fn drain_deadline(&self) -> Option<Instant> {
        self.extras.as_ref()?.drain_deadline
    }

    /// Makes the connection [drain](Self::is_draining), and closes it by `deadline` or by an earlier one that it has.
    pub fn begin_drain(&mut self, deadline: Instant, cx: &mut Context) {
        self.extras_mut().drain_deadline =
            Some(self.drain_deadline().map_or(deadline, |earlier| earlier.min(deadline)));
        self.set_timer(cx.env.now, &mut cx.out);
    }

    /// Records whether the store was the cause of a refusal. A draining connection is refused every message, and keeps
    /// the cause that made it drain.
    pub fn set_refused_by_store(&mut self, is_refused_by_store: bool) {
        if !self.is_draining() {
            self.extras_mut().is_refused_by_store = is_refused_by_store;
        }
    }

    /// Why the store had no room for the last message that was refused. `None` if the store was not the cause.
    pub fn store_refusal(&self, env: &Env) -> Option<&'static str> {
        let is_refused_by_store = self.extras.as_ref().is_some_and(|extras| extras.is_refused_by_store);
        env.broker.journal.as_ref().filter(|_| is_refused_by_store).map(|journal| journal.refusal_cause())
    }

    /// The reason for closing an MQTT 3 connection whose message was refused.
    pub fn refusal_close_reason(&self, env: &Env) -> Box<CloseReason> {
        CloseReason::silent(format!("{} (its message was refused)", self.store_refusal(env).unwrap_or("out of memory")))
    }
}
