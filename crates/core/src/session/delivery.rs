//! Gets a session its messages: at once if it can, or by way of the queue.

use weir_codec::{Ack, AckKind, PacketId, QoS, TopicFilter};

use super::Session;
use super::pacing::allowance;
use super::queue::{Delivery, ENTRY_COST, Head, Lane};
use super::window::{OutOfTurn, Repeat, Window};
use crate::Priority;
use crate::budget::Tier;
use crate::connection::{Connection, Ending, Handling, TooLarge};
use crate::context::Context;
use crate::drops::DropReason;
use crate::log::Summary;
use crate::message::{Content, Message, Parcel, Verbatim};
use crate::retained::Replayed;
use crate::routes::{Pace, Recipient};

/// How many retained topics a session may look at before others get a turn.
const REPLAY_STEPS: usize = 4096;
/// What looking at one counts towards the turn, as if it were that many bytes of output.
const REPLAY_STEP_WORK: usize = 128;

fn outgoing_qos(published: QoS, granted: QoS, cx: &Context) -> QoS {
    if cx.settings().upgrade_outgoing_qos { granted } else { published.min(granted) }
}

impl Window {
    #[inline]
    fn takes_another(&self, cx: &Context) -> bool {
        self.has_room(cx.settings().max_inflight_bytes)
            && self.growth().is_none_or(|bytes| cx.account.has_room(bytes, Tier::Client))
    }
}

/// Sends one copy if the connection can take it now.
#[inline]
fn transmit(
    client_id: &str,
    content: &Content<'_>,
    stored: Option<&Message>,
    handling: Handling<impl Iterator<Item = u32>>,
    connection: &mut Connection,
    cx: &mut Context,
) -> Result<bool, TooLarge> {
    let Handling { dup, qos, retain, packet_id, .. } = handling;
    let is_sent = connection.try_publish(content, stored, handling, cx)?;
    if is_sent {
        let summary =
            || Summary { dup, qos, retain, packet_id, topic: content.topic, payload_len: content.payload.len() };
        log!(cx, Debug, "Sending PUBLISH to {client_id:.200} {}", summary());
    }
    Ok(is_sent)
}

impl Session {
    /// `copy` is the subscriptions that share this copy, and `connection` is the session's own.
    #[inline]
    pub fn deliver(
        &mut self,
        parcel: &mut Parcel<'_>,
        copy: &[Recipient],
        mut connection: Option<&mut Connection>,
        cx: &mut Context,
    ) {
        let forward = |(verbatim, connection)| self.try_forward(verbatim, copy, connection, cx);
        if !parcel.verbatim.as_ref().zip(connection.as_deref_mut()).is_some_and(forward) {
            self.deliver_encoded(parcel, copy, connection, cx);
        }
    }

    #[inline]
    pub fn try_forward(
        &self,
        verbatim: &Verbatim<'_>,
        copy: &[Recipient],
        connection: &mut Connection,
        cx: &mut Context,
    ) -> bool {
        matches!(copy, [only] if only.subscription_id == 0)
            && !self.has_waiting()
            && connection.try_forward(verbatim, cx)
    }

    fn deliver_encoded(
        &mut self,
        parcel: &mut Parcel<'_>,
        copy: &[Recipient],
        mut connection: Option<&mut Connection>,
        cx: &mut Context,
    ) {
        let envelope = parcel.content.envelope;
        let qos = outgoing_qos(envelope.qos, copy[0].qos, cx);
        let retain = envelope.retain && copy[0].retain_as_published;
        if let Some(connection) = connection.as_deref_mut()
            && !self.has_waiting()
        {
            match self.send_at_once(parcel, qos, retain, copy, connection, cx) {
                Ok(true) => return,
                Ok(false) => {}
                Err(TooLarge) => return self.count_drops(DropReason::TooLarge, 1, cx),
            }
        }

        if let Some(reason) = self.objection(parcel, qos, cx) {
            return self.count_drops(reason, 1, cx);
        }
        let delivery = Delivery::new(parcel.store(cx).clone(), qos, retain, copy);
        let growth = self.queue.get_or_insert_default().push(delivery);
        self.settle_after(growth, cx);
        cx.sweep_after(envelope.expires());
        if let Some(connection) = connection.filter(|connection| connection.output.is_open()) {
            // The flush pumps the queue.
            cx.buffers.mark_dirty(connection);
        }
    }

    #[inline]
    fn send_at_once(
        &mut self,
        parcel: &Parcel<'_>,
        qos: QoS,
        retain: bool,
        copy: &[Recipient],
        connection: &mut Connection,
        cx: &mut Context,
    ) -> Result<bool, TooLarge> {
        let (content, stored) = (&parcel.content, parcel.stored.as_ref());
        let subscription_ids = Recipient::subscription_ids(copy);
        let mut handling = Handling { qos, retain, dup: false, packet_id: None, subscription_ids };
        if qos == QoS::AtMostOnce {
            return transmit(&self.client_id, content, stored, handling, connection, cx);
        }
        let Some(message) = stored.filter(|_| self.window.takes_another(cx)) else { return Ok(false) };
        handling.packet_id = Some(self.window.next_id());
        let is_sent = transmit(&self.client_id, content, stored, handling, connection, cx)?;
        if is_sent {
            let growth = self.window.push(Delivery::new(message.clone(), qos, retain, copy));
            self.settle_after(growth, cx);
        }
        Ok(is_sent)
    }

    /// Why a message may not join the queue.
    fn objection(&self, parcel: &Parcel<'_>, qos: QoS, cx: &Context) -> Option<DropReason> {
        let (settings, queue) = (cx.settings(), self.queue.as_deref());
        if qos == QoS::AtMostOnce && self.connection.is_none() && !settings.queue_qos0_messages {
            return Some(DropReason::Offline);
        }
        // Mosquitto's limits are on top of what may be in flight.
        let vacancies = self.window.vacancies();
        let (len, bytes) = queue.map_or((0, 0), |queue| (queue.len(), queue.payload_bytes()));
        if settings.max_queued_messages.is_some_and(|most| len >= most.saturating_add(vacancies))
            || settings.max_queued_bytes.is_some_and(|most| bytes >= most)
        {
            return Some(DropReason::QueueLimit);
        }

        let cost = ENTRY_COST + if parcel.stored.is_some() { 0 } else { parcel.content.cost() };
        if qos == QoS::AtMostOnce && self.pace == Pace::Lagging {
            let is_critical = cx.broker.priority_of(parcel.content.topic) == Priority::Critical;
            let allowed = allowance(cx) * if is_critical { 2 } else { 1 };
            let tier = if is_critical { Tier::Passing } else { Tier::Backlog };
            let is_within = queue.is_none_or(|queue| queue.qos0_bytes() < allowed) && cx.account.has_room(cost, tier);
            return (!is_within).then_some(DropReason::SlowReader);
        }
        // A stored message has been admitted, and perhaps acknowledged.
        let tier = match self.pace {
            Pace::Lagging | Pace::Offline if parcel.content.envelope.is_unbidden => Tier::Lasting,
            _ if parcel.stored.is_some() => Tier::Reserve,
            Pace::Offline => Tier::Lasting,
            _ => Tier::Client,
        };
        (!cx.account.has_room(cost, tier)).then_some(DropReason::NoRoom)
    }

    #[inline]
    pub fn has_waiting(&self) -> bool {
        self.queue.is_some() || self.window.has_repeats()
    }

    pub fn is_owed_messages(&self) -> bool {
        self.queued_weight() + self.window.weight() > 0
    }

    /// Sends what has been waiting, as far as the connection and the window allow.
    #[inline]
    pub fn pump(&mut self, connection: &mut Connection, cx: &mut Context) {
        if self.has_waiting() && self.send_repeats(connection, cx) {
            let before = self.queued_weight();
            self.send_queued(connection, cx);
            self.note_reading(before, cx);
        }
        self.settle(cx);
    }

    /// Says whether none are left.
    fn send_repeats(&mut self, connection: &mut Connection, cx: &mut Context) -> bool {
        while connection.output.is_open() {
            match self.window.next_repeat() {
                None => break,
                Some(Repeat::Release(id)) => self.send_release(id, connection, cx),
                Some(Repeat::Publish(id, delivery)) => {
                    let (message, handling) = (&delivery.message, delivery.handling(Some(id), true));
                    match transmit(&self.client_id, &message.content(), Some(message), handling, connection, cx) {
                        Ok(true) => {}
                        Ok(false) => break,
                        Err(TooLarge) => {
                            self.window.abandon_repeat();
                            self.count_drops(DropReason::TooLarge, 1, cx);
                            continue;
                        }
                    }
                }
            }
            self.window.note_repeated();
        }
        !self.window.has_repeats()
    }

    fn send_queued(&mut self, connection: &mut Connection, cx: &mut Context) {
        let mut steps = (cx.buffers.left_of_turn() / REPLAY_STEP_WORK).clamp(1, REPLAY_STEPS);
        while connection.output.is_open() {
            match self.queue.as_ref().and_then(|queue| queue.head()) {
                Some(Head::Message(lane)) if self.send_front(lane, connection, cx) => {}
                Some(Head::Replay) if steps == 0 => return cx.buffers.mark_dirty(connection),
                Some(Head::Replay) => {
                    let before = steps;
                    self.advance_replay(&mut steps, cx);
                    steps = steps.min(before - 1);
                    cx.buffers.spend((before - steps) * REPLAY_STEP_WORK);
                }
                _ => return,
            }
        }
    }

    /// Says whether the lane's first message has left it.
    #[inline]
    fn send_front(&mut self, lane: Lane, connection: &mut Connection, cx: &mut Context) -> bool {
        let Some(queue) = &mut self.queue else { return false };
        let Some(delivery) = queue.front(lane) else { return false };
        let (message, needs_ack) = (&delivery.message, delivery.qos != QoS::AtMostOnce);
        let fate = if message.envelope().expires() <= cx.now {
            self.window.skip_ids(needs_ack.into());
            Err(DropReason::Expired) // [MQTT-3.3.2-5]
        } else if needs_ack && !self.window.takes_another(cx) {
            return false;
        } else {
            let handling = delivery.handling(needs_ack.then(|| self.window.next_id()), false);
            match transmit(&self.client_id, &message.content(), Some(message), handling, connection, cx) {
                Ok(true) => Ok(()),
                Ok(false) => return false,
                Err(TooLarge) => Err(DropReason::TooLarge),
            }
        };
        match (queue.pop(lane), fate) {
            (Some(delivery), Ok(())) if needs_ack => _ = self.window.push(delivery),
            (delivery, Ok(())) => delivery.into_iter().for_each(|delivery| cx.spares.keep(delivery.message)),
            (_, Err(reason)) => self.count_drops(reason, 1, cx),
        }
        true
    }

    fn advance_replay(&mut self, steps: &mut usize, cx: &Context) {
        let Some(queue) = &mut self.queue else { return };
        let Some(replay) = queue.replay() else { return };
        let found = replay.filter.upgrade().map_or(Replayed::Finished, |filter| {
            cx.broker.retained().replay(TopicFilter::trusted(&filter), &mut replay.cursor, steps, cx.now)
        });
        match found {
            Replayed::Message(message) => {
                let recipient = replay.recipient;
                let qos = outgoing_qos(message.envelope().qos, recipient.qos, cx);
                queue.push_replayed(Delivery::new(message, qos, true, &[recipient]));
            }
            Replayed::Unfinished => {}
            Replayed::Finished => queue.end_replay(),
        }
    }

    fn send_release(&self, id: PacketId, connection: &mut Connection, cx: &mut Context) {
        log!(cx, Debug, "Sending PUBREL to {:.200} (m{id})", self.client_id);
        connection.send_ack(AckKind::PubRel, id, cx);
    }

    /// Takes any of the four acknowledgements. Like Mosquitto, it answers those for unknown exchanges as if
    /// it knew them. The caller pumps afterwards.
    #[inline]
    pub fn acknowledge(
        &mut self,
        ack: &Ack<'_>,
        connection: &mut Connection,
        cx: &mut Context,
    ) -> Result<(), Box<Ending>> {
        let (Ack { kind, packet_id: id, .. }, reason) = (*ack, ack.notice.reason);
        log!(cx, Debug, "Received {} from {:.200} (Mid: {id}, RC:{})", kind.packet_kind(), self.client_id, reason.0);
        if kind == AckKind::PubRel {
            self.inbound.remove(id);
            log!(cx, Debug, "Sending PUBCOMP to {:.200} (m{id})", self.client_id);
            connection.send_ack(AckKind::PubComp, id, cx);
            return Ok(());
        }
        let is_known = self.window.acknowledge(kind, id, reason.is_failure(), &mut cx.spares).map_err(|OutOfTurn| {
            Ending::protocol_error(format_args!("message {id} is not waiting for a {}", kind.packet_kind()))
        })?;
        match kind {
            AckKind::PubRec if !reason.is_failure() => self.send_release(id, connection, cx),
            AckKind::PubAck | AckKind::PubRec if is_known && reason.is_failure() => {
                self.count_drops(DropReason::Rejected, 1, cx);
            }
            _ => {}
        }
        Ok(())
    }
}
