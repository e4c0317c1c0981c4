//! Handles what a connected client sends, other than PUBLISH: acknowledgements, PINGREQ and DISCONNECT here, and
//! subscriptions in `subscribe.rs`.

use weir_codec::{
    Ack, Header, Packet, PacketKind, PropertyId, Reason, ReasonAndProperties, Subscribe, Unsubscribe, Version,
};

use super::subscribe::{check_subscribe, handle_subscribe, handle_unsubscribe};
use crate::base::{Barrier, ConnectionId, SessionId, Stat, steps};
use crate::broker::Env;
use crate::connection::{CloseReason, Pause, SMALL_READ, Stop, TooLarge, next_header};
use crate::context::Context;
use crate::publish::Router;
use crate::session::Clients;

/// Handles the whole acknowledgements that `rest` starts with, and moves it past them. Then sends the messages that
/// they have made room for.
#[inline]
pub fn handle_acks(
    id: ConnectionId,
    session: SessionId,
    rest: &mut &[u8],
    clients: &mut Clients,
    cx: &mut Context,
) -> Result<(), Stop> {
    let (session, connection) = (&mut clients.sessions[session], &mut clients.connections[id]);
    while let Some((ack, len)) = next_ack(rest, connection.negotiated.version, &cx.env)? {
        session.handle_ack(&ack, connection, cx)?;
        cx.out.work.count(1);
        cx.out.stats[Stat::PacketsReceived] += 1;
        *rest = &rest[len..];
    }
    session.send_waiting(connection, cx);
    if connection.is_draining() && !session.has_undelivered_messages() {
        return Err(connection.refusal_close_reason(&cx.env).into());
    }
    Ok(())
}

/// The acknowledgement that `bytes` starts with, and its length, once all of it has arrived.
#[inline(always)]
fn next_ack<'a>(bytes: &'a [u8], version: Version, env: &Env) -> Result<Option<(Ack<'a>, usize)>, Box<CloseReason>> {
    if let Some(ack) = Ack::decode_shortest(bytes) {
        return Ok(Some((ack, Ack::SHORTEST_LEN)));
    }
    let Some(header) = next_header(bytes, env)? else { return Ok(None) };
    let (Some(kind), Some(body)) = (header.kind.ack_kind(), header.body(bytes)) else { return Ok(None) };
    let ack = header.check_flags(version).and_then(|()| Ack::decode(kind, body, version));
    Ok(Some((ack.map_err(|error| CloseReason::invalid(Some(header.kind), error))?, header.packet_len())))
}

/// Handles one packet that is neither a PUBLISH nor an acknowledgement.
pub fn handle_request(
    id: ConnectionId,
    session: SessionId,
    header: Header,
    body: &[u8],
    router: &mut Router,
    clients: &mut Clients,
    cx: &mut Context,
) -> Result<(), Stop> {
    use PacketKind::{Auth, ConnAck, Connect, PingResp, SubAck, UnsubAck};
    let must_catch_up = header.kind != PacketKind::PingReq && router.fan_outs.has_copies_for(session);
    let needs_whole_share = must_catch_up || body.len() > SMALL_READ;
    if router.is_share_spent(&cx.out) || (needs_whole_share && !cx.out.work.has_whole_share()) {
        return Err(Stop::Pause(Pause::NextTurn));
    } else if must_catch_up {
        router.fan_outs.catch_up(session, clients, cx);
    }
    let (kind, version) = (header.kind, clients.connections[id].negotiated.version);
    let invalid = |error| CloseReason::invalid(Some(kind), error);
    let unexpected = || CloseReason::protocol_error(format_args!("a connected client may not send {kind}"));
    // For a forbidden packet that also has wrong flags, this order reports the same fault as Mosquitto.
    if !matches!(kind, ConnAck | Auth) {
        header.check_flags(version).map_err(invalid)?;
    }
    if matches!(kind, Connect | ConnAck | SubAck | UnsubAck | PingResp | Auth) {
        return Err(unexpected().into());
    }
    let handled_len = clients.connections.partial_requests.get(&id).map(|partial| partial.handled_len);
    let packet = match (handled_len, kind) {
        (None, _) => Packet::decode(header, body, version),
        (Some(len), PacketKind::Subscribe) => Subscribe::decode_rest(body, version, len).map(Packet::Subscribe),
        (Some(len), _) => Unsubscribe::decode_rest(body, version, len).map(Packet::Unsubscribe),
    }
    .map_err(invalid)?;
    cx.out.work.count(steps::PACKET);
    if let Packet::Subscribe(subscribe) = &packet {
        check_subscribe(&clients.sessions[session], subscribe, cx)?;
    }
    if handled_len.is_none() {
        log!(cx.out.log, Debug, "Received {kind} from {:.200}", clients.sessions[session].client_id);
    }
    match packet {
        Packet::Subscribe(subscribe) => handle_subscribe(id, session, &subscribe, clients, cx)?,
        Packet::Unsubscribe(unsubscribe) => handle_unsubscribe(id, session, &unsubscribe, clients, cx)?,
        Packet::PingReq => {
            hold_until_effects_are_shared(id, session, clients, cx);
            reply(id, session, &Packet::PingResp, clients, cx)?;
        }
        Packet::Disconnect(notice) => return Err(handle_disconnect(id, session, notice, clients, cx).into()),
        _ => return Err(unexpected().into()),
    }
    Ok(())
}

/// Sends the answer to a request. An answer above the client's Maximum Packet Size closes the connection.
pub(super) fn reply(
    id: ConnectionId,
    session: SessionId,
    packet: &Packet<'_>,
    clients: &mut Clients,
    cx: &mut Context,
) -> Result<(), Box<CloseReason>> {
    log!(cx.out.log, Debug, "Sending {} to {:.200}", packet.kind(), clients.sessions[session].client_id);
    clients.connections[id].send(packet, cx).map_err(|TooLarge| {
        let cause = format!("oversize packet (its Maximum Packet Size is too small for the {})", packet.kind());
        CloseReason::new(Reason::PACKET_TOO_LARGE, cause)
    })
}

/// In a cluster, makes a PINGRESP or the close of the socket wait until all that the client has sent is committed. A
/// client that has seen either may go to another node, and expect all that it did here to have happened there.
pub(super) fn hold_until_effects_are_shared(
    id: ConnectionId,
    session: SessionId,
    clients: &mut Clients,
    cx: &mut Context,
) {
    if cx.env.backend.grants_client_ids
        && !clients.sessions[session].is_sys_only(&cx.env)
        && !clients.sessions[session].only_reads_sys()
    {
        clients.connections[id].hold_until_commit(Barrier::PingOrClose, cx);
    }
}

/// Applies the Session Expiry Interval of a DISCONNECT, cancels the will if the client leaves normally, and returns the
/// reason to close the connection with.
fn handle_disconnect(
    id: ConnectionId,
    session: SessionId,
    notice: ReasonAndProperties<'_>,
    clients: &mut Clients,
    cx: &mut Context,
) -> Box<CloseReason> {
    let session = &mut clients.sessions[session];
    if let Some(secs) = notice.properties.number(PropertyId::SessionExpiry) {
        if !session.is_persistent() && secs > 0 {
            return CloseReason::protocol_error("DISCONNECT sets a Session Expiry Interval, and CONNECT had none");
        }
        session.set_expiry_secs(cx.env.settings.cap_expiry(secs));
    }
    if notice.reason == Reason::SUCCESS {
        // Once the client has seen the connection close, no crash may bring the will back.
        if session.has_stored_will() && cx.env.broker.is_journal_working() {
            clients.connections[id].hold_until_commit(Barrier::PingOrClose, cx);
        }
        session.cancel_will(cx); // [MQTT-3.14.4-3]
    }
    cx.out.stats[Stat::PacketsReceived] += 1;
    CloseReason::silent("")
}
