//! The start of a bridge's MQTT connection: CONNECT, the remote broker's CONNACK, and what is sent straight after it.

use std::net::SocketAddr;
use std::sync::Arc;

use weir_codec::{AckKind, ConnAck, Header, Packet, PacketId, PropertyId, QoS, Reason, ReasonAndProperties, Version};

use super::connect_fallback::Acceptance;
use super::connect_options::Request;
use super::receive::describe;
use super::{Bridge, State};
use crate::base::{ConnectionId, Instant, Stat};
use crate::broker::{BrokerId, Introduction};
use crate::connection::{CloseReason, Connection, Negotiated, Peer};
use crate::context::{Context, TurnOutput};
use crate::publish::Router;
use crate::session::{Clients, Session};
use crate::settings::NO_LISTENER;

/// How many PUBRELs for stale identifiers are sent ahead of the remote broker's answers.
const RELEASED_AT_ONCE: u16 = 4096;

/// Checks the first bytes from the remote broker, to name the usual mix-ups of an address.
pub(super) fn check_first_bytes(bytes: &[u8]) -> Result<(), Box<CloseReason>> {
    const CONNACK: u8 = 0x20;
    const TLS_ALERT: u8 = 0x15;
    const TLS_HANDSHAKE: u8 = 0x16;
    match bytes {
        [] | [CONNACK, ..] => Ok(()),
        [TLS_ALERT | TLS_HANDSHAKE, ..] => Err(CloseReason::silent("it speaks TLS, so the bridge needs bridge_cafile")),
        _ => Err(CloseReason::silent("what answers there does not speak MQTT")),
    }
}

impl Bridge {
    /// Makes the [`Connection`] for a socket that has been dialled, and sends CONNECT on it.
    pub(super) fn send_connect(
        &mut self,
        address: SocketAddr,
        clients: &mut Clients,
        cx: &mut Context,
    ) -> ConnectionId {
        let (link, now) = (&mut self.link, cx.env.now);
        let peer = Peer::new(Some(address), NO_LISTENER);
        let id = clients.connections.add_outgoing(peer, cx);
        let connection = &mut clients.connections[id];
        connection.negotiated.version = link.options.version;
        connection.negotiated.max_inbound_alias = link.settings.max_inbound_aliases;
        link.budget.start_connection(id);
        let introduction = link.introduction_for_connect(&clients.sessions[link.session], connection, cx);
        _ = connection.send(&link.options.connect(&link.settings, introduction, &mut Vec::new()), cx);
        log!(cx.out.log, Debug, "Bridge {} sending CONNECT", link.settings.remote_client_id);
        link.current.began = now;
        link.watchdog.start(link.settings.keepalive_secs, now);
        connection.set_timer(now, &mut cx.out);
        self.state = State::AwaitingConnAck(id);
        id
    }

    pub(super) fn handle_connack(
        &mut self,
        id: ConnectionId,
        header: Header,
        body: &[u8],
        router: &mut Router,
        clients: &mut Clients,
        cx: &mut Context,
    ) -> Result<(), Box<CloseReason>> {
        // A remote broker that does not speak the version asked for answers in its own. Only in MQTT 3 does a CONNACK
        // have a body of two bytes.
        let version = if body.len() == 2 { self.link.options.version.min(Version::V311) } else { Version::V5 };
        let Ok(Packet::ConnAck(connack)) = Packet::decode(header, body, version) else {
            return Err(CloseReason::silent("its CONNACK is malformed"));
        };
        log!(cx.out.log, Debug, "Received CONNACK on connection {}.", self.link.settings.local_client_id);
        if let Some(what) = self.link.options.fall_back(connack.reason) {
            return Err(CloseReason::routine(format!("the remote broker refuses {what}, so the next try is without")));
        } else if connack.reason != Reason::SUCCESS {
            let status = ReasonAndProperties { reason: connack.reason, properties: connack.properties };
            return Err(CloseReason::silent(format!("the remote broker refuses it: {}", describe(&status))));
        }
        match self.link.options.fallback.handle_accepted() {
            Acceptance::Keep => {}
            Acceptance::TryFullForm => {
                return Err(CloseReason::routine("it was accepted with fewer options, and the next try has all again"));
            }
            Acceptance::Adopted(form) => {
                let fault =
                    format_args!("the remote broker closes the connection before CONNACK, so it connects {form}");
                self.link.warn(fault, &mut cx.out);
            }
        }
        self.apply_limits(&connack, &mut clients.connections[id].negotiated, cx.env.now);
        let (session, connection) = (&clients.sessions[self.link.session], &mut clients.connections[id]);
        self.handle_introduction(Introduction::find(connack.properties), session, connection, cx);
        self.reconcile_packet_ids(connack.session_present, &mut clients.sessions[self.link.session], &mut cx.out);
        self.refused.apply_reserved_ids(&mut self.link, &mut clients.sessions);
        let has_refused = self.refused.backlog(&clients.sessions).messages > 0;
        let session = &mut clients.sessions[self.link.session];
        self.retained_sync.handle_connack(connack.session_present, has_refused, &self.link, session, &cx.env);
        self.start_traffic(id, connack.session_present, router, clients, cx);
        Ok(())
    }

    /// Combines the limits in the CONNACK with those in the settings.
    fn apply_limits(&mut self, connack: &ConnAck<'_>, negotiated: &mut Negotiated, now: Instant) {
        let (link, number) = (&mut self.link, |id| connack.properties.number(id));
        if negotiated.version.is_5() {
            let max_qos = number(PropertyId::MaximumQoS).and_then(|level| QoS::from_level(level as u8).ok());
            link.options.max_qos = max_qos.unwrap_or(QoS::ExactlyOnce);
            link.options.retain_available = number(PropertyId::RetainAvailable) != Some(0);
            link.options.max_qos = link.options.max_qos.min(link.options.qos2.max_qos());
        } else if link.options.max_qos != QoS::AtMostOnce {
            link.options.max_qos = link.options.qos2.max_qos();
        }
        if link.options.max_qos == QoS::AtMostOnce {
            // Only acknowledgements lift the probe's limit, and at QoS 0 there are none.
            link.rejection_probe = Default::default();
        }
        // The session's limit is one above the link's, so that the link is always the one that holds a message back.
        negotiated.window = link.set_inflight_limit(number(PropertyId::ReceiveMaximum).map(|most| most as u16)) + 1;
        // A remote broker that still has the session is the same broker, so the bridge need not ask again whether it is
        // a Weir.
        if std::mem::take(&mut link.options.is_remote_weir) && connack.session_present && !negotiated.version.is_5() {
            link.handle_remote_is_weir();
        }
        let keepalive_secs = number(PropertyId::ServerKeepAlive).filter(|secs| *secs > 0);
        link.watchdog.start(keepalive_secs.map_or(link.settings.keepalive_secs, |secs| secs as u16), now);
        link.window.start_connection(now - link.current.began);
        link.current.began = now;
        link.current.last_message_at = now;
        let own_size = link.settings.max_packet_size.and_then(|most| u32::try_from(most).ok());
        let sizes = [own_size, number(PropertyId::MaximumPacketSize)];
        negotiated.max_packet_size = sizes.into_iter().flatten().fold(negotiated.max_packet_size, u32::min);
        negotiated.max_outbound_alias =
            link.settings.max_outbound_aliases.min(number(PropertyId::TopicAliasMaximum).unwrap_or(0) as u16);
    }

    /// Deals with QoS 2 identifiers that one broker still holds, although the other has lost its session.
    fn reconcile_packet_ids(&mut self, session_present: bool, session: &mut Session, out: &mut TurnOutput) {
        let link = &mut self.link;
        // An MQTT 3.1 CONNACK has no Session Present flag.
        let may_be_present = session_present || (!link.settings.clean_start && link.options.version == Version::V31);
        let sends_qos2 = link.options.max_qos == QoS::ExactlyOnce
            && link.settings.rules.outward().any(|rule| rule.qos == QoS::ExactlyOnce);
        if !may_be_present {
            link.stale_ids = None;
            session.forget_inbound_ids(out);
        } else if self.may_have_stale_ids && sends_qos2 {
            link.stale_ids.get_or_insert(1..=u16::MAX);
        }
        link.current.first_stale_id = link.stale_ids.as_ref().map_or(0, |ids| *ids.start());
    }

    /// Sends PUBREL for more of [`super::Link::stale_ids`], or records that none are left.
    pub(super) fn release_stale_ids(&mut self, session: &mut Session, connection: &mut Connection, cx: &mut Context) {
        let link = &mut self.link;
        let Some(ids) = &link.stale_ids else {
            self.may_have_stale_ids = false;
            return session.clear_stale_ids(cx);
        };
        let last = ids.start().saturating_add(RELEASED_AT_ONCE);
        let released = std::mem::replace(&mut link.current.last_released_id, last);
        link.watchdog.handle_sent(true, cx.env.now);
        for id in (*ids.start()..=last).filter(|id| *id > released).filter_map(PacketId::new) {
            connection.send_ack(AckKind::PubRel, id, cx);
        }
    }

    /// Attaches the session to the accepted connection, subscribes, and starts sending.
    fn start_traffic(
        &mut self,
        id: ConnectionId,
        session_present: bool,
        router: &mut Router,
        clients: &mut Clients,
        cx: &mut Context,
    ) {
        let settings = Arc::clone(&self.link.settings);
        clients.connections.set_connected(id, self.link.session);
        let (session, connection) = (&mut clients.sessions[self.link.session], &mut clients.connections[id]);
        self.state = State::Connected(id);
        cx.out.stats[Stat::SessionsConnected] += 1;
        log!(cx.out.log, Notice, "Bridge {} is connected to {}.", settings.name, self.remote());
        session.attach(connection, cx);
        session.set_queues_qos0_offline(false, cx);
        session.write_session_record(cx);

        let link = &mut self.link;
        let must_ping = link.rejection_probe.start_connection();
        link.rate.start_connection();
        // After a disconnect over one message, sending the refused or the retained ones again would cause the next.
        link.retries.is_requested |= !link.is_quick_reconnect && !link.closes_after_refusal;
        self.retained_sync.request_replay(link.is_quick_reconnect, session);
        if link.options.is_minimal() {
            let fault = "the remote broker closes each connection straight after CONNACK, so this one has no \
                         notification and no UNSUBSCRIBE; if it stays up, set notifications_local_only true and \
                         bridge_attempt_unsubscribe false";
            link.warn(format_args!("{fault}"), &mut cx.out);
        }
        for request in link.options.requests(&settings) {
            let is_both_ways = matches!(request, Request::Subscribe(rule) if rule.is_outward());
            if !(is_both_ways && self.retained_sync.delays_subscriptions()) {
                link.send_request(request, session, connection, cx);
            }
        }
        link.request_compression(session, connection, cx);
        if self.retained_sync.held.may_be_in_ring {
            link.introduce_before_messages(session, connection, cx);
        }
        link.introduce_if_useful(session, connection, cx);
        if must_ping {
            link.ping(connection, cx);
        }
        self.release_stale_ids(session, connection, cx);
        self.check_held_retained(id, session_present, clients, cx);

        self.publish_notification(true, router, clients, cx);
        self.poll_latest(router, clients, cx);
        self.poll_replay(&mut clients.sessions, cx);
        self.poll_refused(id, router, clients, cx);
        self.retained_sync.poll_catch_up(&mut self.link, self.refused.session(), id, clients, cx);
        self.link.send_waiting(&mut clients.sessions[self.link.session], &mut clients.connections[id], cx);
        clients.connections[id].set_timer(cx.env.now, &mut cx.out);
        self.schedule_failback(&mut clients.sessions, cx);
        self.publish_status(router, clients, cx);
    }

    /// Takes the introduction in the CONNACK, if the CONNECT had one.
    fn handle_introduction(
        &mut self,
        answer: Option<Introduction>,
        session: &Session,
        connection: &mut Connection,
        cx: &mut Context,
    ) {
        if !self.link.current.has_introduction_in_connect {
            return;
        }
        if let Some(answer) = answer {
            self.link.current.has_introduced_itself = true;
            if answer.compresses && self.link.settings.compresses {
                connection.compress_output(cx);
            }
            self.handle_remote_weir(answer.id, true, session, connection, cx);
        }
        self.link.end_negotiation(connection, &mut cx.out);
    }

    /// The remote broker has said that it is the Weir with this id.
    pub(super) fn handle_remote_weir(
        &mut self,
        id: BrokerId,
        takes_paths: bool,
        session: &Session,
        connection: &mut Connection,
        cx: &mut Context,
    ) {
        self.link.handle_remote_is_weir();
        self.registry.set_remote_id(&self.link.settings.name, id);
        session.set_loop_tag(id.outgoing_loop_tag());
        connection.set_weir_peer(takes_paths, cx);
        if !self.link.current.has_introduction_in_connect {
            // This tells the remote broker that paths are understood here too.
            connection.send_path(&[], cx);
        }
        // The timer sends what the higher limit on messages in flight allows.
        self.link.current.resume_at = Some(cx.env.now);
        connection.set_timer(cx.env.now, &mut cx.out);
    }
}
