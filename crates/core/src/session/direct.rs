//! The fast paths of delivery, on which a message goes from the publisher's bytes to the subscriber's output without a
//! copy of its own.
//!
//! A session that ends with its connection never retransmits [MQTT-4.4.0-1]. So even at QoS 1 and 2 its window needs
//! only the packet identifier, and not the message.

use weir_codec::QoS;

use super::outgoing::Growth;
use super::transmit::log_sent;
use super::{Clients, Session};
use crate::connection::Connection;
use crate::context::Context;
use crate::memory::Tier;
use crate::message::{MAX_COPIED_LEN, PublishOptions, RoutedMessage, Verbatim};
use crate::routing::{CopyStorage, Recipient, outgoing_qos};

/// A read that finds no acknowledgement costs about as much as queuing a few messages, so it is tried only once in this
/// many.
const BUSY_STEP: usize = 256;

impl Clients {
    /// Copies packets to the connection of a session on this shard. Returns false if it cannot take them all as they
    /// are, at once.
    #[inline]
    pub fn try_forward(&mut self, verbatim: &Verbatim<'_>, copy: &Recipient, cx: &mut Context) -> bool {
        self.sessions.get_mut(copy.address.session).is_some_and(|session| {
            session.connection.is_some_and(|id| try_forward(session, verbatim, copy, &mut self.connections[id], cx))
        })
    }
}

/// Sends a new message if a fast path can. Otherwise it returns false, and [`Session::deliver`] must follow.
#[inline]
pub fn try_send_directly(
    session: &mut Session,
    routed: &RoutedMessage<'_>,
    copy: &Recipient,
    connection: &mut Connection,
    cx: &mut Context,
) -> bool {
    routed.verbatim.as_ref().is_some_and(|verbatim| try_forward(session, verbatim, copy, connection, cx))
        || (routed.content.envelope.qos != QoS::AtMostOnce && try_encode(session, routed, copy, connection, cx))
}

#[inline]
fn try_forward(
    session: &mut Session,
    verbatim: &Verbatim<'_>,
    copy: &Recipient,
    connection: &mut Connection,
    cx: &mut Context,
) -> bool {
    if copy.subscription_id != 0 || !may_send_directly(session) {
        return false;
    } else if verbatim.qos == QoS::AtMostOnce {
        return connection.try_forward(verbatim, cx);
    }
    let is_sent = verbatim.qos <= copy.qos
        && may_open_without_messages(session, verbatim.count, copy, cx)
        && connection.try_forward_renumbered(verbatim, session.outgoing.window.next_ids(), cx);
    if is_sent {
        open_without_messages(session, verbatim.count, verbatim.qos, cx);
    }
    is_sent
}

/// Encodes a message that was published at QoS 1 or 2 straight into the output.
#[inline]
fn try_encode(
    session: &mut Session,
    routed: &RoutedMessage<'_>,
    copy: &Recipient,
    connection: &mut Connection,
    cx: &mut Context,
) -> bool {
    let (content, envelope) = (&routed.content, &routed.content.envelope);
    let qos = outgoing_qos(envelope.qos, copy.qos, &cx.env.settings);
    if !may_open_without_messages(session, 1, copy, cx)
        || !may_send_directly(session)
        || qos == QoS::AtMostOnce
        || content.len() > MAX_COPIED_LEN
        || envelope.expires() <= cx.env.now
    {
        return false;
    }
    let (retain, packet_id) = (envelope.retain && copy.retain_as_published, session.outgoing.window.next_ids().next());
    let options = PublishOptions { qos, retain, dup: false, packet_id, subscription_id: copy.subscription_id };
    let is_sent = matches!(connection.try_publish(content, None, options, cx), Ok(true));
    if is_sent {
        log_sent(&session.client_id, content, options, cx);
        open_without_messages(session, 1, qos, cx);
    }
    is_sent
}

/// Whether a new message has nothing to wait for: no other message, no bridge's pacing and no plugin's verdict.
#[inline]
fn may_send_directly(session: &Session) -> bool {
    session.forwarding.is_none() && !session.credentials.may_be_pending() && !session.has_waiting()
}

/// Whether a message must stay in the window once it has been sent. A session that can be resumed retransmits it, a
/// share group gives it to another member, and `max_inflight_bytes` counts it.
#[inline]
pub(super) fn must_keep_in_flight(session: &Session, share_group: u32, cx: &Context) -> bool {
    session.is_persistent()
        || session.outgoing.stored().is_some()
        || session.forwarding.is_some()
        || share_group != 0
        || cx.env.settings.max_inflight_bytes.is_some()
}

/// Whether the window can take `count` exchanges now, and needs none of their messages.
#[inline]
fn may_open_without_messages(session: &Session, count: usize, copy: &Recipient, cx: &Context) -> bool {
    let window = &session.outgoing.window;
    !must_keep_in_flight(session, copy.share_group, cx)
        && copy.storage == CopyStorage::Memory
        && window.has_consecutive_ids(count)
        && window.allocation_for(count).is_none_or(|bytes| cx.memory.has_room(bytes, Tier::Backlog))
}

#[inline]
fn open_without_messages(session: &mut Session, count: usize, qos: QoS, cx: &mut Context) {
    if session.outgoing.window.push_without_messages(count, qos) == Growth::Major {
        session.update_accounting(cx);
    }
    report_if_busy(session, count, cx);
}

/// Has the client's acknowledgements read early, each time that the last `added` messages take its unacknowledged
/// ones past another [`BUSY_STEP`].
#[inline]
pub(super) fn report_if_busy(session: &Session, added: usize, cx: &mut Context) {
    let unacknowledged = session.outgoing.window.len() + session.outgoing.queued_len();
    if unacknowledged % BUSY_STEP < added && unacknowledged >= BUSY_STEP && session.connection.is_some() {
        cx.out.busy_subscriber = session.connection;
    }
}
