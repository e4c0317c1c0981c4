//! Tells a publisher what became of its message, with a PUBACK or PUBREC, or by closing the connection.

use std::time::Duration;

use weir_codec::{
    Ack, AckKind, Header, Packet, PacketId, PacketKind, Properties, Property, PropertyId, Publish, QoS, Reason,
    ReasonAndProperties, SubscriptionAck, TopicName, Value,
};

use super::route::count_drop;
use crate::base::{ConnectionId, DropReason, SessionId};
use crate::broker::{NO_ROOM_ID, REFUSED_ID};
use crate::connection::{CloseReason, Connections};
use crate::context::Context;
use crate::routing::Recipients;
use crate::session::{Clients, Sessions};

/// How long a refused MQTT 3 client may go on receiving its own backlog before it is disconnected.
const LONGEST_DRAIN: Duration = Duration::from_secs(30);

/// The packet that answers a PUBLISH at QoS 1 or 2.
#[inline]
pub(super) fn ack_kind(qos: QoS) -> AckKind {
    if qos == QoS::AtLeastOnce { AckKind::PubAck } else { AckKind::PubRec }
}

/// The reason code for a message that has been taken, and goes to `recipients`.
#[inline]
pub(super) fn success_reason(qos: QoS, recipients: &Recipients) -> Reason {
    if !recipients.is_matched && qos == QoS::AtLeastOnce { Reason::NO_MATCHING_SUBSCRIBERS } else { Reason::SUCCESS }
}

/// Adds the PUBACK or PUBREC for a message to its publisher's output. `Err` closes the connection instead.
#[inline]
pub(super) fn acknowledge(
    connection: ConnectionId,
    session: SessionId,
    qos: QoS,
    id: PacketId,
    reason: Reason,
    clients: &mut Clients,
    cx: &mut Context,
) -> Result<(), Box<CloseReason>> {
    let to = &mut clients.connections[connection];
    // MQTT 3 has no way to refuse. A remote broker drops a refused message, but resends one that got no reply.
    if reason == Reason::QUOTA_EXCEEDED && (!to.negotiated.version.is_5() || to.is_outgoing()) {
        return disconnect_for_no_room(connection, session, clients, cx);
    }
    // MQTT does not allow that code in an acknowledgement, and a remote broker may close the connection over it.
    let reason =
        if reason == Reason::PACKET_TOO_LARGE && to.is_outgoing() { Reason::IMPLEMENTATION_SPECIFIC } else { reason };
    if reason.is_failure() && to.negotiated.is_bridge && !to.negotiated.version.is_5() {
        // Another Weir's bridge learns of the refusal from this packet, which other brokers ignore.
        let signal = SubscriptionAck { packet_id: REFUSED_ID, properties: Properties::default(), reasons: &[] };
        _ = to.send(&Packet::UnsubAck(signal), cx);
    }
    let kind = ack_kind(qos);
    log!(
        cx.out.log,
        Debug,
        "Sending {} to {:.200} (m{id}, rc{})",
        kind.packet_kind(),
        clients.sessions[session].client_id,
        reason.0
    );
    if reason != Reason::QUOTA_EXCEEDED || !explain_refusal(connection, kind, id, &mut clients.connections, cx) {
        clients.connections[connection].add_ack(kind, id, reason, cx);
    }
    Ok(())
}

/// Sends a refusal with a Reason String, if the store is the cause and the client takes one. Says whether it did.
#[cold]
fn explain_refusal(
    connection: ConnectionId,
    kind: AckKind,
    packet_id: PacketId,
    connections: &mut Connections,
    cx: &mut Context,
) -> bool {
    let connection = &mut connections[connection];
    let cause = connection.store_refusal(&cx.env).filter(|_| connection.negotiated.wants_problem_information);
    let Some(cause) = cause else { return false };
    let mut list = Vec::new();
    Property { id: PropertyId::ReasonString, value: Value::Text(cause) }.encode(&mut list);
    let status = ReasonAndProperties { reason: Reason::QUOTA_EXCEEDED, properties: Properties::trusted(&list) };
    connection.send(&Packet::Ack(Ack { kind, packet_id, status }), cx).is_ok()
}

/// Counts a refused message as dropped, and returns the reason code for its acknowledgement.
#[cold]
pub fn refuse(session: SessionId, reason: DropReason, sessions: &mut Sessions, cx: &mut Context) -> Reason {
    count_drop(Some(session), reason, sessions, cx);
    match reason {
        DropReason::TooLarge => Reason::PACKET_TOO_LARGE,
        DropReason::NotAuthorised => Reason::NOT_AUTHORIZED,
        _ => Reason::QUOTA_EXCEEDED,
    }
}

/// Refuses a message whose topic the client may not write. The first such message is logged, and then ever fewer.
#[cold]
pub(super) fn refuse_unauthorised(
    connection: ConnectionId,
    session: SessionId,
    topic: TopicName<'_>,
    clients: &mut Clients,
    cx: &mut Context,
) -> Reason {
    let count = clients.sessions[session].drops().of(DropReason::NotAuthorised) + 1;
    if count.is_power_of_two() && cx.out.report_rate.allows_line(cx.env.now) {
        let (client_id, address) = (&clients.sessions[session].client_id, clients.connections[connection].peer);
        log!(cx.out.log, Notice, "Client {client_id:.200} [{address}] may not publish to '{topic:.200}'.");
    }
    refuse(session, DropReason::NotAuthorised, &mut clients.sessions, cx)
}

/// Disconnects a publisher that cannot be sent a refusal, once it has been sent its own backlog. That backlog may be
/// what fills the broker. If the client were closed at once, it would come back, resend the message ahead of its
/// acknowledgements, and never drain it.
#[cold]
fn disconnect_for_no_room(
    connection: ConnectionId,
    session: SessionId,
    clients: &mut Clients,
    cx: &mut Context,
) -> Result<(), Box<CloseReason>> {
    let connection = &mut clients.connections[connection];
    if connection.negotiated.is_bridge && !connection.is_draining() {
        // Another Weir's bridge learns from this packet that the cause is room, and not the message itself.
        let signal = SubscriptionAck { packet_id: NO_ROOM_ID, properties: Properties::default(), reasons: &[] };
        _ = connection.send(&Packet::UnsubAck(signal), cx);
    }
    if !clients.sessions[session].has_undelivered_messages() {
        return Err(connection.refusal_close_reason(&cx.env));
    }
    connection.begin_drain(cx.env.now + LONGEST_DRAIN, cx);
    Ok(())
}

/// Refuses a PUBLISH that is too large for the memory that is free. Only its start is read, and the rest is skipped.
pub fn refuse_unread(
    id: ConnectionId,
    header: Header,
    clients: &mut Clients,
    cx: &mut Context,
) -> Result<(), Box<CloseReason>> {
    let no_room = || {
        let cause = format!("out of memory (no room for a {} of {} bytes)", header.kind, header.packet_len());
        CloseReason::new(Reason::QUOTA_EXCEEDED, cause)
    };
    let connection = &mut clients.connections[id];
    let session = connection.session().filter(|_| header.kind == PacketKind::Publish);
    let (session, input) = session.zip(connection.take_input()).ok_or_else(no_room)?;
    let Ok(publish) =
        Publish::decode(header.flags, &input.bytes()[header.header_len.into()..], connection.negotiated.version)
    else {
        count_drop(Some(session), DropReason::Refused, &mut clients.sessions, cx);
        return Err(no_room());
    };
    // The client's later packets may use an alias that this one sets.
    if let Some(alias) = publish.properties.number(PropertyId::TopicAlias) {
        connection.resolve_alias(alias as u16, publish.topic, cx)?;
    }
    connection.skip_next_bytes(header.packet_len() - input.bytes().len());
    let Some(packet_id) = publish.packet_id else {
        count_drop(Some(session), DropReason::NoRoom, &mut clients.sessions, cx);
        return Ok(());
    };
    let is_repeated = publish.qos == QoS::ExactlyOnce && clients.sessions[session].inbound().contains(packet_id);
    connection.set_refused_by_store(false);
    let reason =
        if is_repeated { Reason::SUCCESS } else { refuse(session, DropReason::Refused, &mut clients.sessions, cx) };
    acknowledge(id, session, publish.qos, packet_id, reason, clients, cx)?;
    clients.connections[id].mark_dirty(&mut cx.out.buffers);
    Ok(())
}
