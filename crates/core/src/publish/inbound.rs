//! Handles the PUBLISH packets that a connection has sent: decodes each, asks `admission`, acknowledges it and routes
//! it.

use std::sync::Arc;

use weir_codec::{Header, PacketId, PacketKind, Publish, QoS, Reason, TopicName, Version};

use super::acknowledge::{acknowledge, refuse, refuse_unauthorised, success_reason};
use super::admission::decide_admission;
use super::matching::Query;
use super::mount_point::mounted_topic;
use super::retain::decide_retain_change;
use super::ring::would_loop;
use super::route::{count_drop, public_address};
use super::shed::{Room, make_room};
use super::{InboundFilter, Router};
use crate::base::{Barrier, ConnectionId, DropReason, LogKind, PublishSummary, SessionId, Stat, steps};
use crate::broker::{Admission, Env, PATH_TOPIC, ShardCommand, opposite_loop_tag};
use crate::connection::{CloseReason, Pause, ReceivedPath, Stop, next_header};
use crate::context::Context;
use crate::journal::{Journal, MessageEffects, RecordClass};
use crate::memory::{Charge, ShedClass, Tier};
use crate::message::{Content, Envelope, MAX_COPIED_LEN, RoutedMessage, SortedProperties, Verbatim};
use crate::routing::{Routes, SessionAddress, is_recorded_for};
use crate::session::Clients;

/// What is looked up once for all the PUBLISH packets that one client has sent in a row.
pub(super) struct Publisher<'a> {
    pub connection: ConnectionId,
    pub session: SessionId,
    /// The session's address in `routes`, for No Local.
    pub address: SessionAddress,
    version: Version,
    max_qos: QoS,
    mount_point: Option<Arc<str>>,
    pub has_acl: bool,
    /// Set on an outgoing connection, where the publisher is a remote broker.
    pub filter: Option<&'a mut (dyn InboundFilter + 'static)>,
    /// The publisher is another Weir, and this is the path of its messages once it has sent one.
    is_weir: bool,
    pub path: Option<ReceivedPath>,
    pub routes: &'a Routes,
    pub journal: Option<&'a Journal>,
    /// Whether packets may be forwarded [verbatim](Verbatim). They may not if one at QoS 0 could be recorded or have its
    /// QoS raised, if the backend delivers them, if a bridge or a mount point may change their topics, if they have a
    /// path, or if each packet is logged.
    pub may_forward_verbatim: bool,
    /// Whether the publisher may be paused for a slow subscriber. The time for which it may is limited.
    pub may_stall: bool,
}

impl<'a> Publisher<'a> {
    #[inline]
    pub fn query<'c>(&self, content: &'c Content<'c>) -> Query<'c>
    where
        'a: 'c,
    {
        Query { routes: self.routes, content, publisher: Some(self.address) }
    }
}

impl Router {
    /// Handles the whole PUBLISH packets that `rest` starts with, under one lock of the routes, and moves `rest` past
    /// them.
    #[inline]
    pub fn handle_publishes(
        &mut self,
        id: ConnectionId,
        session: SessionId,
        rest: &mut &[u8],
        filter: Option<&mut (dyn InboundFilter + 'static)>,
        clients: &mut Clients,
        cx: &mut Context,
    ) -> Result<(), Stop> {
        let is_mailbox_full = self.awaits_mailbox(cx);
        if is_mailbox_full {
            if clients.connections[id].is_streaming(cx.env.now) || self.mail.has_overfull_mailbox(&cx.env) {
                return Err(Stop::Pause(Pause::ShardOrJournal));
            }
            cx.out.work.reduce_share();
        }
        if clients.sessions[session].is_sys_only(&cx.env) {
            return Err(CloseReason::cut_off_from_cluster().into());
        }
        let (broker, connection) = (Arc::clone(&cx.env.broker), &clients.connections[id]);
        let settings = &cx.env.settings;
        // An outgoing connection has no listener.
        let listener = settings.listeners.get(usize::from(connection.peer.listener));
        let may_store_qos0 =
            settings.upgrade_outgoing_qos || (settings.queue_qos0_messages && broker.journal.is_some());
        let mut from = Publisher {
            connection: id,
            session,
            address: public_address(session, &clients.sessions, &cx.env),
            version: connection.negotiated.version,
            max_qos: listener.map_or(QoS::ExactlyOnce, |listener| listener.max_qos),
            mount_point: listener.and_then(|listener| listener.mount_point.clone()),
            has_acl: listener.is_some_and(|listener| listener.security.checks_access()),
            filter,
            is_weir: connection.has_weir_peer(),
            path: connection.received_path(),
            routes: &broker.public_routes(),
            journal: broker.journal.as_deref(),
            may_stall: connection.may_stall(cx.env.now),
            may_forward_verbatim: !(may_store_qos0
                || cx.env.backend.delivers_messages
                || connection.has_weir_peer()
                || listener.is_none_or(|listener| listener.mount_point.is_some())
                || cx.out.log.kinds.contains(LogKind::Debug)),
        };
        // The cached recipients were found for another publisher, or before the routes were last unlocked.
        self.recipients.invalidate_cache();
        // A message is not sent back to the broker that it came from, which would be a loop.
        self.recipients.origin_loop_tag = opposite_loop_tag(clients.sessions[session].loop_tag());
        let mut scratch = std::mem::take(&mut self.scratch);
        let result = self.handle_each_publish(&mut from, rest, &mut scratch, clients, cx);
        // A buffer that grew for large properties is not kept, because the budget was charged only for that packet.
        self.scratch = if scratch.capacity() <= 2 * MAX_COPIED_LEN { scratch } else { Vec::new() };
        // Tag 0 leaves no session out.
        self.recipients.origin_loop_tag = 0;
        if std::mem::take(&mut self.recipients.has_skipped_origin)
            && !self.commands.contains(&ShardCommand::ReportLoop(session))
        {
            self.commands.push(ShardCommand::ReportLoop(session));
        }
        let connection = &mut clients.connections[id];
        // The publisher is listed for the flush last, so its acknowledgements are written after the messages
        // themselves.
        if !connection.output.bytes.is_empty() {
            connection.mark_dirty(&mut cx.out.buffers);
        }
        match result {
            // The next turn would find the mailbox just as full.
            Err(Stop::Pause(Pause::NextTurn)) if is_mailbox_full => Err(Stop::Pause(Pause::ShardOrJournal)),
            other => other,
        }
    }

    #[inline]
    fn handle_each_publish(
        &mut self,
        from: &mut Publisher<'_>,
        rest: &mut &[u8],
        scratch: &mut Vec<u8>,
        clients: &mut Clients,
        cx: &mut Context,
    ) -> Result<(), Stop> {
        while let Some(header) = next_header(rest, &cx.env)?
            && header.kind == PacketKind::Publish
            && let Some((packet, after)) = rest.split_at_checked(header.packet_len())
        {
            if self.is_share_spent(&cx.out) {
                return Err(Stop::Pause(Pause::NextTurn));
            }
            *rest = match self.handle_publish(from, header, packet, scratch, clients, cx)? {
                Some(first) => self.forward_burst(after, &first, from, clients, cx),
                None => after,
            };
        }
        Ok(())
    }

    /// Handles one PUBLISH. If it was granted and is verbatim, returns it, so that the packets like it that follow can be
    /// forwarded in one burst.
    #[inline]
    fn handle_publish<'a>(
        &mut self,
        from: &mut Publisher<'_>,
        header: Header,
        packet: &'a [u8],
        scratch: &mut Vec<u8>,
        clients: &mut Clients,
        cx: &mut Context,
    ) -> Result<Option<Verbatim<'a>>, Stop> {
        let publish = Publish::decode_after(
            self.recipients.cached_topic(),
            header.flags,
            &packet[header.header_len.into()..],
            from.version,
        )
        .map_err(|error| CloseReason::invalid(Some(PacketKind::Publish), error))?;
        let has_large_properties = publish.properties.as_bytes().len() > MAX_COPIED_LEN;
        let _scratch_charge =
            if has_large_properties { Some(reserve_scratch(from, &publish, scratch, clients, cx)?) } else { None };
        let sorted = SortedProperties::new(publish.properties, scratch);
        check_publish(from, &publish, &sorted, &cx.env)?;
        let aliased = match sorted.topic_alias {
            Some(alias) => clients.connections[from.connection].resolve_alias(alias, publish.topic, cx)?,
            None => None,
        };
        let topic = aliased.as_deref().map(TopicName::trusted).or(publish.topic);
        let topic = topic.expect("a PUBLISH without a topic has an alias");
        let Publish { qos, mut retain, packet_id, payload, .. } = publish;
        if from.is_weir && qos == QoS::AtMostOnce && topic.as_bytes() == PATH_TOPIC.as_bytes() {
            clients.connections[from.connection].receive_path(payload, cx)?;
            from.path = clients.connections[from.connection].received_path();
            cx.out.work.count(steps::PACKET);
            return Ok(None);
        }
        let mut renamed = Vec::new();
        let topic = match (&mut from.filter, &from.mount_point) {
            (Some(filter), _) => {
                let (session, connection) =
                    (&clients.sessions[from.session], &mut clients.connections[from.connection]);
                let Some(mapped) = filter.map(&publish, topic, &mut renamed, session, connection, cx)? else {
                    return Ok(None);
                };
                retain = mapped.retain;
                from.address.session = mapped.publisher;
                mapped.topic
            }
            (None, Some(mount_point)) => {
                renamed = mounted_topic(mount_point, topic)?;
                TopicName::trusted(&renamed)
            }
            (None, None) => topic,
        };
        let path = from.path.clone();
        let source = retain.then(|| {
            let mut source = clients.sessions[from.session].publisher_identity(&cx.env);
            source.extend_from_slice(path.as_ref().map_or(&[], ReceivedPath::hops));
            source
        });
        let content = Content {
            envelope: Envelope::new(qos, retain, cx.env.now, sorted.lifetime_secs),
            topic,
            properties: sorted.forwarded,
            payload,
            source: source.as_deref().or(path.as_ref().map(|path| &*path.source)).unwrap_or_default(),
        };
        let verbatim =
            from.may_forward_verbatim.then(|| Verbatim::of(header, packet, &publish, from.version)).flatten();

        let admission = if path.as_ref().is_some_and(|path| path.is_ring) && would_loop(from, topic, clients, cx) {
            // This broker has routed the message before.
            Admission::Duplicate
        } else {
            decide_admission(from, &content, packet_id, self, clients, cx).map_err(Stop::Pause)?
        };
        if let Some(filter) = &mut from.filter
            && packet_id.is_some()
            && admission == Admission::Refused(DropReason::TooLarge)
        {
            filter.handle_too_large(&mut cx.out);
        }
        cx.out.work.count(steps::PACKET);
        cx.out.stats[Stat::PacketsReceived] += 1;
        cx.out.stats[Stat::PublishesReceived] += 1;
        cx.out.stats[Stat::PayloadBytesReceived] += payload.len() as u64;
        let (dup, topic, payload_len) = (publish.dup, content.topic, payload.len());
        let summary = || PublishSummary { dup, qos, retain, packet_id, topic, payload_len };
        log!(
            cx.out.log,
            Debug,
            "Received PUBLISH from {:.200} {}",
            clients.sessions[from.session].client_id,
            summary()
        );
        self.acknowledge_and_route(
            from,
            RoutedMessage { content, verbatim, owned: None },
            packet_id,
            admission,
            clients,
            cx,
        )?;
        Ok(verbatim.filter(|_| admission == Admission::Granted))
    }

    /// Acts on the decision about a message. Nothing can fail once a message is admitted, and nothing is written before
    /// the flush. So the acknowledgement is encoded first, ahead of any copy that the publisher itself gets.
    #[inline]
    fn acknowledge_and_route(
        &mut self,
        from: &Publisher<'_>,
        mut routed: RoutedMessage<'_>,
        packet_id: Option<PacketId>,
        admission: Admission,
        clients: &mut Clients,
        cx: &mut Context,
    ) -> Result<(), Box<CloseReason>> {
        let (content, session) = (routed.content, from.session);
        let (qos, long_match) = (content.envelope.qos, self.long_publishes.take(from.connection));
        let reason = match admission {
            Admission::Duplicate => Reason::SUCCESS,
            Admission::Command => {
                // A retransmission at QoS 2 must not run the commands again.
                if let (Some(id), QoS::ExactlyOnce) = (packet_id, qos) {
                    clients.sessions[session].await_pubrel(id, &cx.memory);
                }
                Reason::SUCCESS
            }
            Admission::Refused(DropReason::NotAuthorised) => {
                refuse_unauthorised(from.connection, session, content.topic, clients, cx)
            }
            Admission::Refused(reason) | Admission::NotStored(reason) => {
                clients.connections[from.connection].set_refused_by_store(matches!(admission, Admission::NotStored(_)));
                refuse(session, reason, &mut clients.sessions, cx)
            }
            Admission::ClearOnly => {
                count_drop(Some(session), DropReason::NoRoom, &mut clients.sessions, cx);
                self.recipients.clear();
                Reason::SUCCESS
            }
            Admission::Granted | Admission::LiveOnly | Admission::Unrecorded => {
                from.query(&content).complete(long_match, &mut self.recipients, &cx.env);
                success_reason(qos, &self.recipients)
            }
        };
        let is_routed = matches!(
            admission,
            Admission::Granted | Admission::LiveOnly | Admission::Unrecorded | Admission::ClearOnly
        );
        let class = if admission == Admission::ClearOnly { RecordClass::Bookkeeping } else { RecordClass::Admitted };
        let mut effects = MessageEffects { class, ..MessageEffects::default() };
        if let Some(id) = packet_id {
            if qos == QoS::ExactlyOnce && is_routed {
                clients.sessions[session].await_pubrel(id, &cx.memory);
                effects.inbound_qos2 = clients.sessions[session].persistent_key().map(|key| (key, id));
            }
            // The acknowledgement waits until the record is durable if the message must survive a restart. It does not
            // wait for a message that is recorded only because a clean session lags.
            let awaits_commit = match admission {
                _ if from.journal.is_none() => false,
                Admission::Refused(_) | Admission::NotStored(_) | Admission::Command => false,
                // A retransmission may arrive before the record of its original is durable.
                Admission::Duplicate => true,
                _ => {
                    content.envelope.retain
                        || cx.env.backend.delivers_messages
                        || effects.inbound_qos2.is_some()
                        || self
                            .recipients
                            .any_persistent(|granted| is_recorded_for(&content, granted, true, &cx.env.settings))
                }
            };
            if awaits_commit {
                let barrier = if qos == QoS::AtLeastOnce { Barrier::PubAck } else { Barrier::PubRec };
                clients.connections[from.connection].hold_until_commit(barrier, cx);
            }
            acknowledge(from.connection, session, qos, id, reason, clients, cx)?;
        }
        if !is_routed {
            return Ok(());
        }
        if let (Some(journal), Admission::Unrecorded, true) = (from.journal, admission, content.envelope.retain) {
            self.retain_until_stored(journal, &mut routed, session, &mut clients.sessions, cx);
        } else {
            effects.retain_change = decide_retain_change(
                &content,
                admission == Admission::Granted,
                Some(session),
                &mut clients.sessions,
                cx,
            );
        }
        let skips_journal = (routed.verbatim.is_some() && qos == QoS::AtMostOnce) || admission == Admission::Unrecorded;
        self.route(&mut routed, effects, if skips_journal { None } else { from.journal }, clients, cx);
        Ok(())
    }
}

/// Takes memory from the budget for the copy that sorting a packet's properties may make.
#[cold]
fn reserve_scratch(
    from: &Publisher<'_>,
    publish: &Publish<'_>,
    scratch: &mut Vec<u8>,
    clients: &mut Clients,
    cx: &mut Context,
) -> Result<Charge, Stop> {
    let len = publish.properties.as_bytes().len();
    match make_room(len, Tier::InTransit, ShedClass::Low, clients, cx) {
        Room::Made => {
            *scratch = Vec::with_capacity(len);
            Ok(cx.memory.charge(len))
        }
        Room::Pending => Err(Stop::Pause(Pause::ShardOrJournal)),
        Room::Lacking => {
            count_drop(Some(from.session), DropReason::Refused, &mut clients.sessions, cx);
            Err(CloseReason::new(
                Reason::QUOTA_EXCEEDED,
                format!("out of memory (no room for {len} bytes of properties)"),
            )
            .into())
        }
    }
}

/// Checks a PUBLISH against what the client was told in its CONNACK. A remote broker was told nothing, and passes.
#[inline]
fn check_publish(
    from: &Publisher<'_>,
    publish: &Publish<'_>,
    sorted: &SortedProperties<'_>,
    env: &Env,
) -> Result<(), Box<CloseReason>> {
    if from.filter.is_some() {
        Ok(())
    } else if publish.qos > from.max_qos {
        Err(CloseReason::new(Reason::QOS_NOT_SUPPORTED, "protocol error (the QoS of a PUBLISH is above max_qos)"))
    } else if publish.retain && !env.settings.retain_available {
        Err(CloseReason::new(Reason::RETAIN_NOT_SUPPORTED, "protocol error (retain_available is false)"))
    } else if sorted.has_subscription_id {
        Err(CloseReason::protocol_error("its PUBLISH has a Subscription Identifier")) // [MQTT-3.3.4-6]
    } else {
        Ok(())
    }
}
