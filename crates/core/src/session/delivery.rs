//! Delivers messages to a session's client, and takes its acknowledgements.
//!
//! [`Session::deliver`] sends a new message at once if nothing is ahead of it, and otherwise queues or drops it.
//! [`Session::send_waiting`] sends from the queues whenever the connection or the in-flight window has room again.

use weir_codec::{Ack, AckKind, PacketId, QoS};
use weir_store::Record;

use super::Session;
use super::direct::{must_keep_in_flight, report_if_busy};
use super::flow_control::{backlog_allowance, end_lag_if_caught_up, end_stall};
use super::outgoing::{Growth, Head, Queue, Receiver, fetch, send_release};
use super::replay::Advance;
use super::sender::{InOrder, Sender};
use super::transmit::{SendResult, log_sent, may_open_exchange, may_record, send};
use crate::auth::{Action, Verdict};
use crate::base::{Barrier, DropReason, Priority};
use crate::broker::Announcement;
use crate::connection::{CloseReason, Connection, TooLarge};
use crate::context::{Context, TurnOutput};
use crate::memory::{Stay, Tier};
use crate::message::{Content, PublishOptions, RoutedMessage};
use crate::routing::{CopyStorage, Delivery, FlowState, PacketLimit, QUEUE_ENTRY_COST, Recipient, outgoing_qos};

/// How many retained topics a session's replay may look at before other sessions get a turn.
const REPLAY_STEPS: usize = 4096;
/// Looking at one retained topic counts towards the work of a turn like this many bytes of output.
const REPLAY_STEP_WORK: usize = 128;

/// How one copy of a message is to be sent.
#[derive(Clone, Copy)]
struct CopyOptions {
    qos: QoS,
    retain: bool,
    /// Set if the publisher has recorded the copy in the journal.
    lane: Option<weir_store::Lane>,
}

/// New messages.
impl Session {
    /// Sends, queues or drops one copy of a new message. `connection` is the session's own.
    pub fn deliver(
        &mut self,
        routed: &mut RoutedMessage<'_>,
        copy: &Recipient,
        mut connection: Option<&mut Connection>,
        cx: &mut Context,
    ) {
        let envelope = routed.content.envelope;
        let mut qos = outgoing_qos(envelope.qos, copy.qos, &cx.env.settings);
        if routed.content.is_clear() && self.upgrades_clears() {
            qos = qos.max(QoS::AtLeastOnce);
        }
        let retain = envelope.retain && copy.retain_as_published;
        let lane = match copy.storage {
            CopyStorage::Journal(lane) if envelope.seq != 0 => Some(lane),
            _ => None,
        };
        if copy.storage == CopyStorage::OverLimit && (qos != QoS::AtMostOnce || cx.env.settings.queue_qos0_messages) {
            return self.count_drops(DropReason::QueueLimit, 1, cx);
        }
        super::catch_up(self, cx);
        // Catching up with a later message may have extended the queue on disk past this one, which is then read from
        // there.
        if lane.is_some_and(|lane| envelope.seq < self.outgoing.last_stored(lane == weir_store::Lane::Critical)) {
            return;
        }
        if let Some(connection) = connection.as_deref_mut()
            && !self.has_waiting()
            && (!self.credentials.may_be_pending()
                || self.check_access(Action::Receive, routed.content.topic.as_bytes(), &cx.env) == Verdict::Allow)
            && self.send_at_once(routed, CopyOptions { qos, retain, lane }, copy, connection, cx)
        {
            return;
        }

        let to_delivery = |message| Delivery::new(message, qos, retain, copy).recorded_in(lane);
        if let Some(lane) = lane {
            let is_read = self.connection.is_some() || self.reads_offline();
            if let Some(stored) = self.outgoing.stored_mut().filter(|stored| stored.key() == copy.key) {
                stored.append(routed, lane, is_read, to_delivery, cx);
                self.update_accounting(cx);
            }
        } else if let Some(reason) = self.reason_not_to_queue(routed, qos, cx) {
            // This is no loss even for a forwarding session, whose next connection sends the topic's current value.
            if reason == DropReason::Offline && envelope.retain && envelope.qos == QoS::AtMostOnce {
                return self.drops.count(Some((self.id, &self.client_id)), reason, 1, cx.env.now, &mut cx.out);
            }
            return self.count_drops(reason, 1, cx);
        } else {
            let growth = self.outgoing.push(to_delivery(routed.ensure_owned(&mut cx.memory).clone()));
            self.account_for(growth, cx);
            cx.schedule_expiry(envelope.expires());
            if qos != QoS::AtMostOnce {
                report_if_busy(self, 1, cx);
            }
        }
        if let Some(connection) = connection.filter(|connection| connection.output.accepts_messages()) {
            // The flush calls `send_waiting` for a dirty connection.
            connection.mark_dirty(&mut cx.out.buffers);
        } else if self.queues_qos0_offline() || self.ended.is_some() {
            // The timer has a bridge take the message or connect on demand, or an ended session hand it over.
            self.set_timer(cx.env.now, &mut cx.out);
        }
    }

    /// Tries to send a message that has nothing ahead of it. Returns false if it must be queued.
    #[inline]
    fn send_at_once(
        &mut self,
        routed: &mut RoutedMessage<'_>,
        CopyOptions { qos, retain, lane }: CopyOptions,
        copy: &Recipient,
        connection: &mut Connection,
        cx: &mut Context,
    ) -> bool {
        // At QoS 0 the message is encoded straight from the publisher's buffer, with no allocation.
        if qos == QoS::AtMostOnce && lane.is_none() && self.forwarding.is_none() {
            let subscription_id = copy.subscription_id;
            let options = PublishOptions { qos, retain, dup: false, packet_id: None, subscription_id };
            match connection.try_publish(&routed.content, routed.owned.as_ref(), options, cx) {
                Ok(true) => log_sent(&self.client_id, &routed.content, options, cx),
                Ok(false) => return false,
                Err(TooLarge) if copy.share_group == 0 => self.count_drops(DropReason::TooLarge, 1, cx),
                Err(TooLarge) => {
                    let delivery = Delivery::new(routed.ensure_owned(&mut cx.memory).clone(), qos, retain, copy);
                    self.drop_or_reassign(delivery, DropReason::TooLarge, cx);
                }
            }
            return true;
        }
        // A message that is still only in the publisher's buffer has not been granted memory. Unless it is recorded,
        // it goes through the queue, where `reason_not_to_queue` checks the budget.
        if !may_open_exchange(&self.outgoing.window, lane.is_some(), cx) || (routed.owned.is_none() && lane.is_none()) {
            return false;
        }
        let delivery = Delivery::new(routed.ensure_owned(&mut cx.memory).clone(), qos, retain, copy).recorded_in(lane);
        let is_persistent = self.persistent_key().is_some();
        let result = if self.forwarding.is_none() {
            send(&delivery, &self.client_id, is_persistent, &mut self.outgoing.window, &mut InOrder, connection, cx)
        } else {
            self.send_through_owner(&delivery, is_persistent, connection, cx)
        };
        let Some(result) = result else { return false };
        let growth = self.finish_send(delivery, result, cx);
        self.account_for(growth, cx);
        true
    }

    /// Calls [`send`] with the owner's sender. The message must wait if the owner is busy.
    #[inline(never)]
    fn send_through_owner(
        &mut self,
        delivery: &Delivery,
        is_persistent: bool,
        connection: &mut Connection,
        cx: &mut Context,
    ) -> Option<SendResult> {
        let owner = self.owner()?;
        let mut owner = owner.try_lock().ok()?;
        send(delivery, &self.client_id, is_persistent, &mut self.outgoing.window, owner.sender(), connection, cx)
    }

    /// Tells the journal of a message that [`send`] has sent or dropped, and puts it in the window if it awaits an
    /// acknowledgement.
    #[inline]
    fn finish_send(&mut self, delivery: Delivery, result: SendResult, cx: &mut Context) -> Growth {
        let copy_index = self.record_dequeued(&delivery, result.unwrap_or(None), &mut cx.out);
        match result {
            Ok(Some(_)) if !must_keep_in_flight(self, delivery.share_group, cx) => {
                cx.memory.spares.recycle(delivery.message);
                return self.outgoing.window.push_without_messages(1, delivery.qos);
            }
            Ok(Some(_)) => {
                let is_recorded = delivery.is_recorded_when_sent(self.persistent_key().is_some());
                return self.outgoing.window.push(delivery, copy_index, is_recorded);
            }
            Ok(None) => cx.memory.spares.recycle(delivery.message),
            Err(reason) => self.drop_or_reassign(delivery, reason, cx),
        }
        Growth::Major
    }

    /// See [`super::outgoing::Outgoing::record_dequeued`].
    #[inline]
    pub(super) fn record_dequeued(&mut self, delivery: &Delivery, id: Option<PacketId>, out: &mut TurnOutput) -> u32 {
        self.outgoing.record_dequeued(delivery, id, self.is_persistent(), self.flow.status(), out)
    }

    /// Why a message must be dropped instead of being queued in memory, if it must.
    fn reason_not_to_queue(&self, routed: &RoutedMessage<'_>, qos: QoS, cx: &Context) -> Option<DropReason> {
        let (settings, queue) = (&cx.env.settings, self.outgoing.queue());
        let is_kept_clear = || routed.content.is_clear() && self.status().queues_retained_clears();
        if qos == QoS::AtMostOnce
            && self.connection.is_none()
            && !settings.queue_qos0_messages
            && !self.queues_qos0_offline()
            && !is_kept_clear()
        {
            return Some(DropReason::Offline);
        }
        // Mosquitto's limits are on top of what may be in flight.
        let free_slots = if self.has_owner() { 0 } else { self.outgoing.window.free_slots() };
        let (len, bytes) = queue.map_or((0, 0), |queue| (queue.len(), queue.payload_bytes()));
        let is_full = settings.max_queued_messages.is_some_and(|max| len >= max.saturating_add(free_slots))
            || settings.max_queued_bytes.is_some_and(|max| bytes >= max);
        if is_full && self.status().has_queue_limits() {
            return Some(DropReason::QueueLimit);
        }

        let cost = QUEUE_ENTRY_COST + if routed.owned.is_some() { 0 } else { routed.content.cost() };
        if qos == QoS::AtMostOnce && self.flow.state() == FlowState::Lagging {
            let is_critical = cx.env.broker.priority_of(routed.content.topic) == Priority::Critical;
            let allowed = backlog_allowance(&cx.memory) * if is_critical { 2 } else { 1 };
            let has_room = cx.memory.has_room(cost, if is_critical { Tier::InTransit } else { Tier::Backlog })
                || (is_critical && cx.memory.budget().reserve_admits(cost, 0, Stay::Queued));
            let fits = queue.is_none_or(|queue| queue.qos0_weight() < allowed) && has_room;
            return (!fits).then_some(DropReason::SlowReader);
        }
        let tier = match self.flow.state() {
            FlowState::Lagging | FlowState::Offline if routed.content.envelope.is_internal => Tier::Persistent,
            // A message that has a copy of its own has been admitted, and perhaps acknowledged to its publisher.
            _ if routed.owned.is_some() => Tier::Reserve,
            FlowState::Offline => Tier::Persistent,
            _ => Tier::Client,
        };
        let fits_critical_reserve = || {
            let is_admitted = routed.owned.is_some() && !routed.content.envelope.is_internal;
            cx.env.broker.priority_of(routed.content.topic) == Priority::Critical
                && if is_admitted || self.flow.state() <= FlowState::Congested {
                    cx.memory.has_room(cost, Tier::Critical)
                } else {
                    cx.memory.budget().reserve_admits(cost, 0, Stay::Uncounted)
                }
        };
        (!cx.memory.has_room(cost, tier) && !fits_critical_reserve()).then_some(DropReason::NoRoom)
    }

    /// Counts a message that cannot be sent as dropped. If it is a share group's and only too large for this client, it
    /// is offered to the other members instead.
    #[cold]
    fn drop_or_reassign(&mut self, delivery: Delivery, reason: DropReason, cx: &mut Context) {
        if reason == DropReason::TooLarge && delivery.share_group != 0 && self.forwarding.is_none() {
            // A node that has joined since the last announcement would otherwise choose this session again.
            self.announce_packet_limit(cx);
            cx.out.too_large.push_back((self.id, delivery));
        } else {
            self.count_drops(reason, 1, cx);
        }
    }

    /// Tells the other nodes of a cluster of the client's Maximum Packet Size, if it has one.
    pub(super) fn announce_packet_limit(&self, cx: &mut Context) {
        let limit = self.status().packet_limit();
        if limit != PacketLimit::NONE
            && let Some(key) = self.key()
        {
            cx.announce(Announcement::PacketLimit(key, limit));
        }
    }
}

/// Waiting messages.
impl Session {
    /// Whether anything is queued, or waits to be retransmitted.
    #[inline]
    pub fn has_waiting(&self) -> bool {
        self.outgoing.has_waiting()
    }

    /// Whether any message is queued, or is in flight and in memory.
    pub fn has_undelivered_messages(&self) -> bool {
        self.outgoing.queued_weight() + self.outgoing.window.in_flight_totals().weight > 0 || self.queued_on_disk() > 0
    }

    /// Sends what has been waiting, as far as the connection and the window allow.
    #[inline]
    pub fn send_waiting(&mut self, connection: &mut Connection, cx: &mut Context) {
        let Some(owner) = self.owner() else { return self.send_in_order(&mut InOrder, connection, cx) };
        match owner.try_lock() {
            Ok(mut owner) => owner.poll_send(self, connection, cx),
            // The owner is busy, so the flush calls this again.
            Err(_) => connection.mark_dirty(&mut cx.out.buffers),
        }
    }

    /// Offers `sender` the retransmissions, and then the queued messages, until one has to wait.
    #[inline]
    pub fn send_in_order(&mut self, sender: &mut impl Sender, connection: &mut Connection, cx: &mut Context) {
        if self.outgoing.window.has_retransmits() {
            self.retransmit(sender, connection, cx);
        }
        if self.has_waiting() && !self.outgoing.window.has_retransmits() {
            let (weight_before, read_ahead_before) = (self.outgoing.queued_weight(), self.outgoing.read_ahead_weight());
            self.send_queued(sender, connection, cx);
            if let Some(key) = self.key()
                && let Some(replay) = self.outgoing.queue_mut().and_then(Queue::running_replay)
            {
                replay.record_progress(key, cx);
            }
            end_lag_if_caught_up(&mut self.outgoing, weight_before, &cx.memory);
            // Nothing is read for a client that has taken no message just now, and could take none. Once memory is
            // scarce, a large message does not count as taken until it has been written.
            let (address, window) = (self.address(&cx.env), &self.outgoing.window);
            let has_taken = self.outgoing.read_ahead_weight() < read_ahead_before
                && (connection.output.zero_copy.is_none() || cx.memory.budget().excess_over_half(0) == 0);
            let is_reading = has_taken
                || (self.outgoing.has_stored()
                    && connection.output.accepts_messages()
                    && may_open_exchange(window, true, cx)
                    && may_record(window, connection, cx));
            if is_reading && let Some(stored) = self.outgoing.stored_mut() {
                stored.prefetch(address, cx);
            }
        }
        self.update_accounting(cx);
    }

    fn retransmit(&mut self, sender: &mut impl Sender, connection: &mut Connection, cx: &mut Context) {
        let (address, is_persistent) = (self.address(&cx.env), self.persistent_key().is_some());
        loop {
            let to = Receiver { client_id: &self.client_id, address, credentials: &self.credentials, is_persistent };
            let Some((delivery, reason)) = self.outgoing.retransmit(to, sender, connection, cx) else { return };
            // The client may have a message that was sent at QoS 2, so no other member may get it.
            if delivery.qos == QoS::ExactlyOnce {
                self.count_drops(reason, 1, cx);
            } else {
                self.drop_or_reassign(delivery, reason, cx);
            }
        }
    }

    fn send_queued(&mut self, sender: &mut impl Sender, connection: &mut Connection, cx: &mut Context) {
        let mut steps = (cx.out.buffers.bytes_left_in_turn() / REPLAY_STEP_WORK).clamp(1, REPLAY_STEPS);
        while connection.output.accepts_messages() {
            match self.outgoing.head() {
                None => return,
                Some(Head::Replay) if steps == 0 => return connection.mark_dirty(&mut cx.out.buffers),
                Some(Head::Replay) => {
                    let before = steps;
                    if !self.advance_replay(&mut steps, cx) {
                        return;
                    }
                    // Each call costs at least one step, even if it has looked at no topic.
                    steps = steps.min(before - 1);
                    cx.out.buffers.count_work((before - steps) * REPLAY_STEP_WORK);
                }
                Some(head) => {
                    if !self.send_head(head, sender, connection, cx) {
                        return;
                    }
                }
            }
        }
    }

    /// Sends or drops the message at `head`. Returns false if it must wait.
    #[inline]
    fn send_head(
        &mut self,
        head: Head,
        sender: &mut impl Sender,
        connection: &mut Connection,
        cx: &mut Context,
    ) -> bool {
        let is_persistent = self.persistent_key().is_some();
        let Some((next, window)) = self.outgoing.front_and_window(head) else { return false };
        // The client's rights may have changed while the message waited. Dropping a recorded message makes a record,
        // so that too must wait for room in the journal.
        let result = match self.credentials.check_delivery(next, connection.id, &cx.env) {
            Verdict::Allow => send(next, &self.client_id, is_persistent, window, sender, connection, cx),
            Verdict::Pending => {
                end_stall(&mut self.outgoing);
                None
            }
            _ if next.journal_lane.is_none() || may_record(window, connection, cx) => {
                Some(Err(DropReason::NotAuthorised))
            }
            _ => None,
        };
        let Some(result) = result else { return false };
        let delivery = self.outgoing.pop(head).expect("the head was in memory a moment ago");
        self.finish_send(delivery, result, cx);
        true
    }

    /// Has the running replay queue its next retained message. Returns false while it waits for the disk.
    fn advance_replay(&mut self, steps: &mut usize, cx: &mut Context) -> bool {
        let (address, key) = (self.address(&cx.env), self.key());
        let Some(queue) = self.outgoing.queue_mut() else { return false };
        let Some(replay) = queue.running_replay() else { return false };
        let granted = replay.granted_qos();
        let is_allowed = |content: &Content<'_>| {
            let is_wanted = match &self.forwarding {
                Some(forwarding) => forwarding.replays(content, granted, &self.client_id),
                None => self.credentials.may_read(content.topic),
            };
            is_wanted && cx.env.settings.is_source_allowed(content.source, content.topic)
        };
        match replay.advance(steps, is_allowed, &cx.env) {
            Advance::Waiting => return false,
            Advance::Searching => {}
            Advance::MustFetch(wanted) => replay.await_fetch(fetch(wanted, address, key.unwrap_or(0), cx)),
            Advance::Found(mut delivery) => {
                if let Some(forwarding) = &self.forwarding {
                    forwarding.prepare_replayed(&mut delivery);
                }
                queue.push_replayed(delivery);
            }
            Advance::Finished(number) => {
                queue.end_replay();
                if number != 0
                    && let Some(key) = key
                {
                    cx.out.records.write(&Record::ReplayEnd(key, number));
                }
            }
        }
        true
    }
}

/// Acknowledgements.
impl Session {
    /// Handles a PUBACK, PUBREC, PUBREL or PUBCOMP. Like Mosquitto, it answers one with an unknown packet identifier as
    /// if it knew it. The caller then calls [`Self::send_waiting`].
    #[inline]
    pub fn handle_ack(
        &mut self,
        ack: &Ack<'_>,
        connection: &mut Connection,
        cx: &mut Context,
    ) -> Result<(), Box<CloseReason>> {
        let (Ack { kind, packet_id: id, .. }, reason) = (*ack, ack.status.reason);
        log!(
            cx.out.log,
            Debug,
            "Received {} from {:.200} (Mid: {id}, RC:{})",
            kind.packet_kind(),
            self.client_id,
            reason.0
        );
        if kind == AckKind::PubRel {
            self.handle_pubrel(id, connection, cx);
            return Ok(());
        }
        let is_known = self.outgoing.apply_ack(ack, cx)?;
        match kind {
            AckKind::PubRec if !reason.is_failure() => self.send_release(id, connection, cx),
            AckKind::PubAck | AckKind::PubRec if is_known && reason.is_failure() => {
                self.count_drops(DropReason::Rejected, 1, cx);
            }
            _ => {}
        }
        Ok(())
    }

    #[inline]
    fn handle_pubrel(&mut self, id: PacketId, connection: &mut Connection, cx: &mut Context) {
        if self.inbound.remove(id) {
            self.record_if_persistent(&mut cx.out, |session| Record::InboundQos2 {
                session,
                id: id.get(),
                is_held: false,
            });
        }
        // After PUBCOMP the client uses the identifier again, and a restart must not take that for a retransmission.
        // Even an unknown identifier may have been released by a record that is not durable yet.
        if self.persistent_key().is_some() {
            connection.hold_until_commit(Barrier::PubComp, cx);
        }
        log!(cx.out.log, Debug, "Sending PUBCOMP to {:.200} (m{id})", self.client_id);
        connection.send_ack(AckKind::PubComp, id, cx);
    }

    pub(super) fn send_release(&self, id: PacketId, connection: &mut Connection, cx: &mut Context) {
        send_release(id, &self.client_id, self.persistent_key().is_some(), connection, cx);
    }
}
