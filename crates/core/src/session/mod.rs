//! A session: what the broker keeps for one client id, whether or not its client is connected.
//!
//! [`Session`] is made of components, each of which has its own file or folder: `credentials`, `subscriptions`,
//! `outgoing` (the queues and the in-flight `window`), `flow_control` and `will`. The session's methods tie them
//! together:
//!
//! | File | What the methods there do |
//! |---|---|
//! | this one | Connect, disconnect and end the session, and account for its memory and its drops |
//! | `subscribe` | Subscribe and unsubscribe |
//! | `delivery` | Send a message, at once or from a queue, and handle acknowledgements |
//! | `persistence` | Keep the session's entry in the journal |
//! | `forwarding`, `owner_access`, `owner_queue` | Serve a bridge. A client's session needs none of them. |
//!
//! `direct` has the fast paths, which send a new message without a copy of its own.
//! `transmit` sends one PUBLISH, in the way that a `sender` decides. `replay` finds the retained messages for a new
//! subscription. `table` and `owned_ids` are a shard's tables of sessions. `dormant` keeps offline sessions in a packed
//! form, and `memberships` lets a message reach many of them without a visit to each.

mod credentials;
mod delivery;
mod direct;
mod dormant;
mod flow_control;
mod forwarding;
mod memberships;
mod outgoing;
mod owned_ids;
mod owner_access;
mod owner_queue;
mod packet_id_set;
mod persistence;
mod replay;
mod sender;
mod subscribe;
mod subscriptions;
mod table;
mod transmit;
mod will;
mod window;

use std::sync::Arc;
use std::time::Duration;

use compact_str::CompactString;
use weir_codec::{PacketId, QoS, TopicName};
use weir_store::Record;

use credentials::Credentials;
pub use direct::try_send_directly;
pub use dormant::{has_room_to_wake, pack_if_idle};
use flow_control::{Backpressure, FlowControl, stall_deadline};
pub use forwarding::{Forwarding, ReplayScope, is_imported_without_port, stored_owner_name};
use memberships::Memberships;
pub use memberships::{catch_up, leave_sets};
pub use outgoing::{Ended, Head, HeldMessage, NextHeld};
use outgoing::{Growth, Outgoing, Queue};
pub use owner_access::{Backlog, QueueEnd};
pub use owner_queue::{NextRestored, NextRetry};
use packet_id_set::PacketIdSet;
pub use sender::{Decision, Sender, SessionOwner};
use subscriptions::Subscriptions;
pub use subscriptions::continue_rejoining;
pub use table::{Clients, Sessions};
pub use will::Will;
pub use window::InFlightTotals;

use crate::auth::{AccessWaiter, Action, Login, Verdict};
use crate::base::{ConnectionId, DropReason, Instant, SessionId, Timer, TimerHandle};
use crate::broker::Env;
use crate::connection::Connection;
use crate::context::{Context, Drops, TurnOutput};
use crate::memory::{Charge, ShedRank, Tier, heap_size};
use crate::message::Allocator;
use crate::routing::{Delivery, FlowState, PacketLimit, QUEUE_ENTRY_COST, SessionAddress, SessionStatus};

/// The Session Expiry Interval of a session that never ends.
pub const NEVER_EXPIRES: u32 = u32::MAX;

/// The store has its own copy of each session's state in memory. This is charged for the session's entry there.
const STORE_SESSION_COST: usize = 512;
/// This is charged for each exchange or packet identifier in the store's copy.
const STORE_ENTRY_COST: usize = 48;

/// The state of one client id. Parts that most sessions do not need are boxed, because there may be millions of them.
pub struct Session {
    pub id: SessionId,
    /// Up to 24 bytes need no allocation of their own.
    pub client_id: CompactString,
    /// `None` while the client is offline.
    pub connection: Option<ConnectionId>,
    listener: u16,
    credentials: Credentials,
    /// Set for a bridge's session, and `None` for a client's.
    forwarding: Option<Box<Forwarding>>,
    subscriptions: Subscriptions,
    memberships: Memberships,
    outgoing: Outgoing,
    flow: FlowControl,
    /// The packet identifiers of the client's QoS 2 messages that await PUBREL.
    inbound: PacketIdSet,
    will: Option<Box<Will>>,
    /// Set once the session has ended, if it stays to hand its messages to other members of its share groups.
    ended: Option<Box<Ended>>,
    expiry_secs: u32,
    disconnected_at: Instant,
    /// Messages left at the session's end count as lost even if `expiry_secs` is 0 by then, because it has been
    /// persistent or a crash has ended it.
    is_end_a_loss: bool,
    /// See [`Self::may_hold_shared`].
    may_hold_shared: bool,
    /// The journal has a will for the session.
    has_stored_will: bool,
    /// The journal had no room for a change to the session's record. It gets the record and the will once it has.
    is_record_postponed: bool,
    /// The session is in [`TurnOutput::sessions_to_pack`].
    is_listed_to_pack: bool,
    drops: Drops,
    /// The deadline of the session's one timer.
    timer_handle: TimerHandle,
    /// The memory charged for everything above, except messages and the will, which have their own charges.
    charge: Charge,
}

impl Session {
    /// The bytes charged for an empty session. The 16 are the counts of the status's `Arc`. The last term is for the
    /// session's slots in the shard's tables and timers, its counts of drops, and its share of one message that goes to
    /// every session.
    pub fn cost(client_id: &str) -> usize {
        heap_size(size_of::<Self>()) + heap_size(client_id.len()) + heap_size(size_of::<SessionStatus>() + 16) + 400
    }

    /// How far the state of a session with this Session Expiry Interval may fill the memory budget.
    pub fn memory_tier(expiry_secs: u32) -> Tier {
        if expiry_secs == 0 { Tier::Client } else { Tier::Persistent }
    }

    /// An empty, clean session whose client is offline.
    pub fn new(id: SessionId, client_id: &str, cx: &Context) -> Self {
        Self {
            id,
            client_id: client_id.into(),
            connection: None,
            listener: 0,
            credentials: Credentials::default(),
            forwarding: None,
            subscriptions: Subscriptions::default(),
            memberships: None,
            outgoing: Outgoing::default(),
            flow: FlowControl::new(),
            inbound: PacketIdSet::default(),
            will: None,
            ended: None,
            expiry_secs: 0,
            disconnected_at: cx.env.now,
            is_end_a_loss: false,
            may_hold_shared: false,
            has_stored_will: false,
            is_record_postponed: false,
            is_listed_to_pack: false,
            drops: Drops::default(),
            timer_handle: TimerHandle::default(),
            charge: cx.memory.charge(Self::cost(client_id)),
        }
    }

    #[inline]
    pub fn address(&self, env: &Env) -> SessionAddress {
        SessionAddress { shard: env.shard, session: self.id }
    }

    /// What publishers on any shard can see of the session.
    #[inline]
    pub fn status(&self) -> &Arc<SessionStatus> {
        self.flow.status()
    }

    /// The Session Expiry Interval.
    #[inline]
    pub fn expiry_secs(&self) -> u32 {
        self.expiry_secs
    }

    /// Sets the Session Expiry Interval. The journal learns of it with the session's next record.
    pub fn set_expiry_secs(&mut self, secs: u32) {
        self.expiry_secs = secs;
    }

    /// Whether the session outlives its connection.
    #[inline]
    pub fn is_persistent(&self) -> bool {
        self.expiry_secs > 0
    }

    pub fn will(&self) -> Option<&Will> {
        self.will.as_deref()
    }

    /// Replaces the will in memory. The journal learns of it from [`Self::record_will`].
    pub fn set_will(&mut self, will: Option<Box<Will>>) {
        self.will = will;
    }

    /// Whether the session has had a shared subscription, or has a restored backlog that may come from one.
    pub fn may_hold_shared(&self) -> bool {
        self.may_hold_shared
    }

    /// The packet identifiers of the client's QoS 2 messages that await PUBREL.
    #[inline]
    pub fn inbound(&self) -> &PacketIdSet {
        &self.inbound
    }

    /// The caller must bring the session's charge up to date afterwards, with [`Self::update_accounting`].
    pub fn inbound_mut(&mut self) -> &mut PacketIdSet {
        &mut self.inbound
    }

    /// Remembers the identifier of a QoS 2 message from the client, until PUBREL.
    #[inline]
    pub fn await_pubrel(&mut self, id: PacketId, memory: &Allocator) {
        self.inbound.insert(id);
        self.update_charge(memory);
    }

    /// The index of the listener that the client last connected to.
    pub fn listener(&self) -> u16 {
        self.listener
    }

    pub fn login(&self) -> Option<&Login> {
        self.credentials.login()
    }

    pub fn username(&self) -> Option<&str> {
        self.credentials.username()
    }

    #[inline]
    pub fn may_read(&self, topic: TopicName<'_>) -> bool {
        self.credentials.may_read(topic)
    }

    /// See [`Login::check`]. If the verdict is pending, the session's connection is woken when it is known.
    #[inline]
    pub fn check_access(&self, action: Action, topic: &[u8], env: &Env) -> Verdict {
        self.credentials.check(action, topic, self.connection.map(|id| AccessWaiter::Connection(env.shard, id)))
    }

    /// Changes the login. It applies to the subscriptions at once, and to each queued message when that is sent.
    pub fn set_login(&mut self, listener: u16, login: Option<Arc<Login>>, cx: &mut Context) {
        leave_sets(self, cx);
        self.listener = listener;
        if self.credentials.replace(login) {
            self.subscriptions.update_login(&self.credentials, self.address(&cx.env), cx);
        }
        self.update_charge(&cx.memory);
    }

    /// Makes the session's timer fire no later than `deadline`.
    pub fn set_timer(&mut self, deadline: Instant, out: &mut TurnOutput) {
        out.timers.set(Timer::Session(self.id), &mut self.timer_handle, deadline);
    }

    pub fn clear_timer(&mut self, out: &mut TurnOutput) {
        out.timers.clear(Timer::Session(self.id), &mut self.timer_handle);
    }
}

/// Accounting: memory, flow state and drops.
impl Session {
    /// Brings the session's flow state, memory charge and shed rank up to date. Call it after any change to the queues
    /// or the window.
    #[inline]
    pub fn update_accounting(&mut self, cx: &mut Context) {
        self.outgoing.window.shrink();
        let state = self.flow.assess(&mut self.outgoing, self.connection.is_some(), cx);
        if let Some(deadline) = stall_deadline(&self.outgoing) {
            self.set_timer(deadline, &mut cx.out);
        }
        self.spill_while_lagging(state, cx);
        self.flow.set_state(state, self.outgoing.key(), &self.subscriptions, cx);
        self.update_charge(&cx.memory);
        cx.raise_rank(self.shed_rank());
        pack_if_idle(self, cx);
    }

    /// Accounts for one more message. After a minor growth, the flow state and the shed rank are still near enough.
    #[inline]
    fn account_for(&mut self, growth: Growth, cx: &mut Context) {
        match growth {
            Growth::Minor => self.charge.grow(QUEUE_ENTRY_COST, &cx.memory.account),
            Growth::Major => self.update_accounting(cx),
        }
    }

    /// Resizes the memory charge to what the session now holds.
    #[inline]
    fn update_charge(&mut self, memory: &Allocator) {
        let (window, subscriptions, inbound) =
            (&self.outgoing.window, self.subscriptions.cost(), self.inbound.overhead());
        let mut bytes = Self::cost(&self.client_id) + self.credentials.cost() + self.subscriptions.own_cost() + inbound;
        bytes += self.outgoing.queue().map_or(0, Queue::overhead) + window.overhead();
        if let Some(stored) = self.outgoing.stored() {
            // This estimates the store's copy of the session. Its inbound identifiers and its subscriptions are
            // estimated from the bytes that they take here.
            let entries = window.capacity() + inbound / 4;
            bytes += stored.overhead() + STORE_SESSION_COST + self.client_id.len();
            bytes += subscriptions / 2 + entries * STORE_ENTRY_COST;
        }
        self.charge.resize(bytes, &memory.account);
    }

    /// When memory is full, the session that ranks highest is shed first.
    #[inline]
    pub fn shed_rank(&self) -> ShedRank {
        self.outgoing.shed_rank(self.flow.state())
    }

    /// Drops one message, or unloads those that are on disk too. Returns an estimate of the bytes that this frees.
    pub fn shed_one(&mut self, cx: &mut Context) -> usize {
        let step = self.outgoing.shed(self.flow.state());
        if let Some(reason) = step.drop_reason {
            self.count_drops(reason, 1, cx);
        }
        step.freed_bytes
    }

    /// Drops the queued messages that have expired. Returns how many messages it had to look at.
    pub fn drop_expired(&mut self, cx: &mut Context) -> usize {
        if self.earliest_expiry() > cx.env.now {
            return 0;
        }
        let looked_at = self.outgoing.queued_len();
        let expired = self.outgoing.remove_queued_if(|delivery| delivery.message.envelope().expires() <= cx.env.now);
        self.outgoing.window.skip_ids(expired);
        self.count_drops(DropReason::Expired, expired, cx);
        self.update_accounting(cx);
        looked_at
    }

    /// No message that is queued in memory expires before this.
    pub fn earliest_expiry(&self) -> Instant {
        self.outgoing.queue().map_or(Instant::NEVER, Queue::earliest_expiry)
    }

    /// How many of the session's messages have been dropped, by reason.
    pub fn drops(&self) -> &Drops {
        &self.drops
    }

    /// Counts messages that were meant for the session and have been dropped.
    pub fn count_drops(&mut self, reason: DropReason, count: usize, cx: &mut Context) {
        // A client expects to miss messages while it is away. A bridge exists to forward them, so they are lost.
        let is_absence = matches!(reason, DropReason::Offline | DropReason::Disconnected);
        let reason = if is_absence && self.forwarding.is_some() { DropReason::BridgeDown } else { reason };
        self.drops.count(Some((self.id, &self.client_id)), reason, count, cx.env.now, &mut cx.out);
    }

    /// Logs the counts of drops, when their timer fires.
    pub fn report_drops(&mut self, cx: &mut Context) {
        self.drops.on_timer(Some((self.id, &self.client_id)), cx.env.now, &mut cx.out);
    }
}

/// Connecting, disconnecting and ending.
impl Session {
    /// Makes `connection` the session's own, once its CONNECT has been accepted.
    pub fn attach(&mut self, connection: &Connection, cx: &mut Context) {
        self.connection = Some(connection.id);
        self.is_end_a_loss |= self.is_persistent();
        self.outgoing.window.limit = connection.negotiated.window;
        let (max_packet_size, mount_len) = (connection.negotiated.max_packet_size, connection.negotiated.mount_len);
        self.status().set_packet_limit(PacketLimit { max_packet_size, mount_len });
        // No publisher waits for a returning client to work through its backlog.
        if let Some(queue) = self.outgoing.queue_mut() {
            queue.backpressure = Backpressure::Lagging;
        }
        self.flow.set_state(FlowState::Busy, self.outgoing.key(), &self.subscriptions, cx);
        self.rejoin_groups(cx);
    }

    /// Takes the session offline. Its messages in flight are retransmitted on its next connection.
    pub fn detach(&mut self, cx: &mut Context) {
        self.connection = None;
        self.disconnected_at = cx.env.now;
        self.outgoing.unload();
        if let Some(stored) = self.outgoing.stored_mut() {
            stored.cancel_fetches();
        }
        // A clean session that ends at once needs no new record, because it is about to be removed from the journal.
        let needs_record = self.is_persistent() || self.status().recording().key != 0 || self.expires_at() > cx.env.now;
        if needs_record {
            self.write_session_record(cx);
        }
        let unconfirmed = self.outgoing.window.remove_without_messages();
        self.count_drops(self.drop_reason_at_end(), unconfirmed, cx);
        let shed = self.outgoing.window.rewind();
        self.count_drops(DropReason::Shed, shed, cx);
        self.drop_qos0(cx);
        self.update_accounting(cx);
    }

    #[inline]
    fn reads_offline(&self) -> bool {
        self.forwarding.as_ref().is_some_and(|forwarding| forwarding.reads_offline)
    }

    #[inline]
    fn queues_qos0_offline(&self) -> bool {
        self.forwarding.as_ref().is_some_and(|forwarding| forwarding.queues_qos0_offline)
    }

    /// Drops the QoS 0 messages that are queued for an offline session, unless `queue_qos0_messages` is set.
    fn drop_qos0(&mut self, cx: &mut Context) {
        if cx.env.settings.queue_qos0_messages || self.outgoing.queue().is_none_or(|queue| queue.qos0_weight() == 0) {
            return;
        }
        // Retained messages are no loss for a bridge, because its next connection replays the current values.
        if self.forwarding.is_some() {
            let count = self.outgoing.remove_queued_if(|delivery| delivery.qos == QoS::AtMostOnce && delivery.retain);
            self.drops.count(Some((self.id, &self.client_id)), DropReason::Offline, count, cx.env.now, &mut cx.out);
        }
        let queues_retained_clears = self.status().queues_retained_clears();
        let is_kept = |delivery: &Delivery| queues_retained_clears && delivery.message.content().is_clear();
        let count = self.outgoing.remove_queued_if(|delivery| delivery.qos == QoS::AtMostOnce && !is_kept(delivery));
        self.count_drops(DropReason::Disconnected, count, cx);
    }

    pub fn offline_since(&self) -> Option<Instant> {
        self.connection.is_none().then_some(self.disconnected_at)
    }

    /// When the session ends, if it is offline.
    pub fn expires_at(&self) -> Instant {
        match self.expiry_secs {
            NEVER_EXPIRES => Instant::NEVER,
            0 if self.will().is_some_and(|will| will.outlives_session) => self.will_due_at(),
            secs => self.disconnected_at + Duration::from_secs(secs.into()),
        }
    }

    /// When an offline session's will is published, unless the session ends first.
    pub fn will_due_at(&self) -> Instant {
        self.will().map_or(Instant::NEVER, |will| self.disconnected_at + Duration::from_secs(will.delay_secs.into()))
    }

    /// For a session that outlives the broker's process: writes its postponed records, counts the messages that are
    /// only in memory as dropped, and logs its drops for the last time.
    pub fn prepare_for_stop(&mut self, cx: &mut Context) {
        self.record_postponed(cx);
        // The messages of a bridge's replay are still retained, so they must not be counted as dropped.
        self.forget_replayed(cx);
        self.count_drops(DropReason::Disconnected, self.outgoing.queued_len(), cx);
        self.drops.finish(Some((self.id, &self.client_id)), &mut cx.out);
    }

    /// Like [`Self::prepare_for_stop`], for a session that goes on on another node and is about to be removed here.
    pub fn prepare_for_transfer(&mut self, cx: &mut Context) {
        self.unsubscribe_all(cx);
        self.prepare_for_stop(cx);
        self.clear_timer(&mut cx.out);
    }

    /// Keeps an offline session that has ended, until [`Self::take_held`] has emptied it.
    pub fn mark_ended(&mut self, ended: Ended) {
        self.ended = Some(Box::new(ended));
        self.is_end_a_loss |= self.is_persistent();
        // With no limit, the window offers all its messages as if for retransmission.
        self.outgoing.window.limit = u16::MAX;
    }

    /// Set if the session has ended, and stays only to hand its messages to other members of its share groups.
    pub fn ended(&self) -> Option<&Ended> {
        self.ended.as_deref()
    }

    pub fn ended_mut(&mut self) -> Option<&mut Ended> {
        self.ended.as_deref_mut()
    }

    /// Takes the oldest message out of an ended session. With `skips_disk`, a message in memory need not wait for older
    /// ones to be read.
    pub fn take_held(&mut self, skips_disk: bool, cx: &mut Context) -> NextHeld {
        self.outgoing.take_oldest(skips_disk, self.is_persistent(), self.address(&cx.env), self.flow.status(), cx)
    }

    /// Drops whatever an ended session still holds, because no share group is left to take it.
    pub fn discard_held(&mut self, cx: &mut Context) {
        self.count_drops(DropReason::NoMember, self.undelivered_count(), cx);
        self.status().set_recorded((0, 0));
        self.outgoing.clear();
    }

    /// How many messages are queued or in flight, in memory or on disk.
    fn undelivered_count(&self) -> usize {
        self.outgoing.window.message_count() + self.outgoing.queued_len() + self.queued_on_disk() as usize
    }

    /// The reason that is counted for the messages that are left when the session ends.
    pub fn drop_reason_at_end(&self) -> DropReason {
        if self.is_end_a_loss || self.is_persistent() { DropReason::SessionEnded } else { DropReason::Disconnected }
    }

    /// Ends an offline session that is about to be removed: counts its messages as dropped, and tells the journal.
    pub fn end(&mut self, cx: &mut Context) {
        self.count_drops(self.drop_reason_at_end(), self.undelivered_count(), cx);
        if let Some(key) = self.key() {
            cx.out.records.write(&Record::SessionEnd(key));
        }
        self.drops.finish(Some((self.id, &self.client_id)), &mut cx.out);
        self.clear_timer(&mut cx.out);
    }
}
