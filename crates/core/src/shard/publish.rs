//! PUBLISH, from the packet to the acknowledgement.

use std::sync::Arc;
use std::time::Duration;

use weir_codec::{Header, PacketId, PacketKind, Publish, QoS, Reason, TopicName, Version};

use super::Shard;
use super::admission::{Admission, must_be_stored};
use super::intake::{Stop, next_header};
use super::mount::mounted_topic;
use super::record::{Entry, is_recorded_for};
use super::room::Room;
use super::seats::go_elsewhere;
use crate::budget::{Charge, Tier};
use crate::cluster::Cluster;
use crate::connection::{Barrier, ConnectionId, Ending, Pause};
use crate::drops::DropReason;
use crate::journal::{Journal, Share};
use crate::log::Summary;
use crate::message::{Content, Envelope, MAX_COPIED_LEN, Parcel, SortedProperties, Verbatim};
use crate::routes::{Address, Routes};
use crate::session::{Class, SessionId};
use crate::stats::Stat;
use crate::{BridgeSettings, Instant, LogKind, sys};

const LONGEST_WAIT_FOR_ROOM: Duration = Duration::from_millis(500);

/// What holds for a run of PUBLISH packets from one client.
struct Run<'a> {
    connection: ConnectionId,
    session: SessionId,
    /// What `routes` call it.
    publisher: Address,
    version: Version,
    max_qos: QoS,
    mount_point: Option<Arc<str>>,
    has_acl: bool,
    /// The publisher is this bridge's peer.
    bridge: Option<Arc<BridgeSettings>>,
    routes: &'a Routes,
    journal: Option<&'a Journal>,
    cluster: Option<&'a Cluster>,
    /// Whether a plain QoS 0 packet may be forwarded as it is.
    is_verbatim: bool,
    /// Whether the publisher can be asked to wait for a reader.
    may_stall: bool,
}

impl Shard {
    /// Takes the whole PUBLISH packets that `rest` starts with, under one lock of the routes.
    #[inline]
    pub(super) fn take_publishes(
        &mut self,
        id: ConnectionId,
        session: SessionId,
        rest: &mut &[u8],
    ) -> Result<(), Stop> {
        if self.awaits_mailbox() {
            return Err(Stop::Pause(Pause::Shard));
        } else if self.is_onlooker(session) {
            return Err(go_elsewhere().into());
        }
        let (broker, connection) = (Arc::clone(&self.cx.broker), &self.connections[id]);
        let settings = self.cx.settings();
        let listener = settings.listeners.get(usize::from(connection.peer.listener));
        let may_store_qos0 =
            settings.upgrade_outgoing_qos || (settings.queue_qos0_messages && broker.journal.is_some());
        let run = Run {
            connection: id,
            session,
            publisher: self.public_address(session),
            version: connection.terms.version,
            max_qos: listener.map_or(QoS::ExactlyOnce, |listener| listener.max_qos),
            mount_point: listener.and_then(|listener| listener.mount_point.clone()),
            has_acl: listener.is_some_and(|listener| listener.security.acl.is_some()),
            bridge: connection.uplink.as_ref().map(|uplink| Arc::clone(&uplink.settings)),
            routes: &broker.public_routes(),
            journal: broker.journal.as_deref(),
            cluster: broker.cluster.as_deref(),
            may_stall: connection.stall_debt.has_credit(self.cx.now),
            is_verbatim: !(may_store_qos0
                || broker.cluster.is_some()
                || listener.is_none_or(|listener| listener.mount_point.is_some())
                || self.cx.log.kinds.contains(LogKind::Debug)),
        };
        self.audience.forget();
        self.audience.shunned = self.shunned_by(session);
        let mut scratch = std::mem::take(&mut self.scratch);
        let result = self.take_run(&run, rest, &mut scratch);
        self.scratch = if scratch.capacity() <= 2 * MAX_COPIED_LEN { scratch } else { Vec::new() };
        self.audience.shunned = 0;
        if std::mem::take(&mut self.audience.has_shunned) {
            self.report_cycle(session);
        }
        let connection = &mut self.connections[id];
        connection.uplink.iter_mut().for_each(|uplink| uplink.contact.used = self.cx.now);
        // Its acknowledgements are written after the messages that they are for.
        if !connection.output.bytes.is_empty() {
            self.cx.buffers.mark_dirty(connection);
        }
        result
    }

    #[inline]
    fn take_run(&mut self, run: &Run<'_>, rest: &mut &[u8], scratch: &mut Vec<u8>) -> Result<(), Stop> {
        while let Some(header) = next_header(rest, &self.cx)?
            && header.kind == PacketKind::Publish
            && let Some((packet, after)) = rest.split_at_checked(header.packet_len())
        {
            if self.is_turn_spent() {
                return Err(Stop::Pause(Pause::Turn));
            }
            *rest = match self.take_publish(run, header, packet, scratch)? {
                Some(topic) => self.take_burst(after, topic, run.version),
                None => after,
            };
        }
        Ok(())
    }

    /// Returns the topic of a packet that may be the first of a burst.
    #[inline]
    fn take_publish<'a>(
        &mut self,
        run: &Run<'_>,
        header: Header,
        packet: &'a [u8],
        scratch: &mut Vec<u8>,
    ) -> Result<Option<TopicName<'a>>, Stop> {
        let publish = Publish::decode_after(
            self.audience.topic(),
            header.flags,
            &packet[header.header_len.into()..],
            run.version,
        )
        .map_err(|error| Ending::invalid(Some(PacketKind::Publish), error))?;
        let is_bulky = publish.properties.as_bytes().len() > MAX_COPIED_LEN;
        let _room_to_sort = is_bulky.then(|| self.reserve_scratch(run, &publish, scratch)).transpose()?;
        let sorted = SortedProperties::new(publish.properties, scratch);
        self.check_publish(run, &publish, &sorted)?;
        let aliased = match sorted.topic_alias {
            Some(alias) => self.connections[run.connection].resolve_alias(alias, publish.topic, &self.cx)?,
            None => None,
        };
        let topic = aliased.as_deref().map(TopicName::trusted).or(publish.topic);
        let topic = topic.expect("a PUBLISH without a topic has an alias");
        let Publish { qos, mut retain, packet_id, payload, .. } = publish;
        let mut renamed = Vec::new();
        let topic = match (&run.bridge, &run.mount_point) {
            (Some(_), _) if qos == QoS::AtMostOnce && self.take_answer(run.connection, run.session, topic) => {
                return Ok(None);
            }
            (Some(bridge), _) => {
                retain &= self.cx.settings().retain_available;
                let unmappable =
                    |_| Ending::new(Reason::IMPLEMENTATION_SPECIFIC, "its topic is not valid with the local prefix");
                bridge.rules.to_local(topic, &mut renamed).map_err(unmappable)?
            }
            (None, Some(mount_point)) => {
                renamed = mounted_topic(mount_point, topic)?;
                TopicName::trusted(&renamed)
            }
            (None, None) => topic,
        };
        let source = retain.then(|| self.sessions[run.session].source(&self.cx));
        let content = Content {
            envelope: Envelope::new(qos, retain, self.cx.now, sorted.lifetime_secs),
            topic,
            properties: sorted.forwarded,
            payload,
            source: source.as_deref().unwrap_or_default(),
        };
        let is_plain = header.flags == 0
            && run.is_verbatim
            && sorted.forwarded.as_bytes().len() == publish.properties.as_bytes().len()
            && header.is_shortest()
            && !must_be_stored(&content, &self.cx);
        let verbatim = is_plain.then_some(Verbatim {
            packets: packet,
            common_at: None,
            is_5: run.version.is_5(),
            count: 1,
            payload_len: payload.len(),
        });

        let admission = self.judge(run, &content, packet_id).map_err(Stop::Pause)?;
        self.cx.stats[Stat::PacketsReceived] += 1;
        self.cx.stats[Stat::PublishesReceived] += 1;
        self.cx.stats[Stat::PayloadBytesReceived] += payload.len() as u64;
        let (dup, topic, payload_len) = (publish.dup, content.topic, payload.len());
        let summary = || Summary { dup, qos, retain, packet_id, topic, payload_len };
        log!(self.cx, Debug, "Received PUBLISH from {:.200} {}", self.sessions[run.session].client_id, summary());
        self.carry_out(run, Parcel { content, verbatim, stored: None }, packet_id, admission)?;
        Ok(publish.topic.filter(|_| is_plain && admission == Admission::Granted))
    }

    /// Sorting properties may copy them.
    #[cold]
    fn reserve_scratch(&mut self, run: &Run<'_>, publish: &Publish<'_>, scratch: &mut Vec<u8>) -> Result<Charge, Stop> {
        let len = publish.properties.as_bytes().len();
        match self.make_room(len, Tier::Passing, Class::Low) {
            Room::Made => {
                *scratch = Vec::with_capacity(len);
                Ok(self.cx.account.charge(len))
            }
            Room::Pending => Err(Stop::Pause(Pause::Shard)),
            Room::Lacking => {
                self.count_drop(Some(run.session), DropReason::Refused);
                Err(Ending::new(
                    Reason::QUOTA_EXCEEDED,
                    format!("out of memory (no room for {len} bytes of properties)"),
                )
                .into())
            }
        }
    }

    #[inline]
    fn check_publish(
        &self,
        run: &Run<'_>,
        publish: &Publish<'_>,
        sorted: &SortedProperties<'_>,
    ) -> Result<(), Box<Ending>> {
        if run.bridge.is_some() {
            Ok(())
        } else if publish.qos > run.max_qos {
            Err(Ending::new(Reason::QOS_NOT_SUPPORTED, "protocol error (the QoS of a PUBLISH is above max_qos)"))
        } else if publish.retain && !self.cx.settings().retain_available {
            Err(Ending::new(Reason::RETAIN_NOT_SUPPORTED, "protocol error (retain_available is false)"))
        } else if sorted.has_subscription_id {
            Err(Ending::protocol_error("its PUBLISH has a Subscription Identifier")) // [MQTT-3.3.4-6]
        } else {
            Ok(())
        }
    }

    #[inline]
    fn judge(&mut self, run: &Run<'_>, content: &Content<'_>, packet_id: Option<PacketId>) -> Result<Admission, Pause> {
        if packet_id.is_some() && self.connections[run.connection].dismissal != Instant::NEVER {
            return Ok(Admission::Refused(DropReason::Refused));
        }
        if let Some(id) = packet_id.filter(|_| content.envelope.qos == QoS::ExactlyOnce) {
            let inbound = &self.sessions[run.session].inbound;
            if inbound.contains(id) {
                return Ok(Admission::Repeated); // [MQTT-4.3.3-10]
            } else if inbound.growth().is_some_and(|bytes| !self.cx.account.has_room(bytes, Tier::Client)) {
                return Ok(Admission::Refused(DropReason::Refused));
            }
        }
        if self.cx.settings().max_payload_size.is_some_and(|most| content.payload.len() > most) {
            Ok(Admission::Refused(DropReason::TooLarge))
        } else if !self.may_write(run, content.topic) {
            Ok(Admission::Refused(DropReason::NotAuthorised))
        } else {
            match self.admit(content, run.routes, run.publisher, run.may_stall)? {
                Admission::Refused(DropReason::Refused | DropReason::NoRoom) if self.may_soon_fit(run, content) => {
                    Err(Pause::Intake)
                }
                admission @ (Admission::Granted | Admission::LiveOnly | Admission::ClearOnly) => {
                    match (run.journal, run.cluster) {
                        (None, _) => Ok(admission),
                        (Some(journal), None) => self.judge_for_disk(journal, run, content, admission),
                        (Some(journal), Some(cluster)) => {
                            self.judge_for_cluster((cluster, journal), content, (run.routes, run.publisher), admission)
                        }
                    }
                }
                admission => Ok(admission),
            }
        }
    }

    /// An audience is kept only for a topic that this run has been allowed already.
    #[inline]
    fn may_write(&self, run: &Run<'_>, topic: TopicName<'_>) -> bool {
        (sys::clients_may_publish(topic) || (run.bridge.is_some() && sys::bridges_may_publish(topic)))
            && (!run.has_acl || self.audience.is_for(topic) || self.sessions[run.session].may_write(topic))
    }

    #[inline]
    fn judge_for_disk(
        &mut self,
        journal: &Journal,
        run: &Run<'_>,
        content: &Content<'_>,
        admission: Admission,
    ) -> Result<Admission, Pause> {
        let qos = content.envelope.qos;
        let has_origin = qos == QoS::ExactlyOnce && self.sessions[run.session].lasting_key().is_some();
        let is_taken = admission != Admission::ClearOnly
            && self.admit_to_disk(journal, content, run.routes, run.publisher, has_origin)?;
        Ok(match is_taken {
            true => admission,
            false if content.envelope.retain && content.payload.is_empty() => {
                // Its exchange is recorded even if it clears nothing, and its PUBREC would wait as long.
                if has_origin && !self.cx.pen.has_room(journal) {
                    self.cx.pen.await_scribe(journal, self.cx.shard);
                    return Err(Pause::Shard);
                }
                Admission::ClearOnly
            }
            false if qos == QoS::AtMostOnce => Admission::Unrecorded,
            false if content.envelope.retain => Admission::Refused(DropReason::RetainedRefused),
            false => Admission::Refused(DropReason::Refused),
        })
    }

    /// What a large message lacks may be held only by others on their way to a socket or another shard.
    fn may_soon_fit(&self, run: &Run<'_>, content: &Content<'_>) -> bool {
        let waited = self.cx.now - self.connections[run.connection].heard;
        content.len() > MAX_COPIED_LEN.max(self.cx.settings().memory_limit / 64) && waited < LONGEST_WAIT_FOR_ROOM
    }

    /// Nothing here can fail once the message is admitted, and nothing leaves before the flush. So the
    /// acknowledgement can be encoded first, ahead of any copy that the publisher itself gets.
    #[inline]
    fn carry_out(
        &mut self,
        run: &Run<'_>,
        mut parcel: Parcel<'_>,
        packet_id: Option<PacketId>,
        admission: Admission,
    ) -> Result<(), Box<Ending>> {
        let (content, session) = (parcel.content, run.session);
        let qos = content.envelope.qos;
        let reason = match admission {
            Admission::Repeated => Reason::SUCCESS,
            Admission::Refused(DropReason::NotAuthorised) => self.deny(run.connection, session, content.topic),
            Admission::Refused(reason) => self.refuse(session, reason),
            Admission::ClearOnly => {
                self.count_drop(Some(session), DropReason::NoRoom);
                self.audience.clear();
                Reason::SUCCESS
            }
            Admission::Granted | Admission::LiveOnly | Admission::Unrecorded => {
                if !self.audience.is_for(content.topic) {
                    self.gather(run.routes, content.topic, Some(run.publisher));
                }
                let is_unheard = !self.audience.is_matched && qos == QoS::AtLeastOnce;
                if is_unheard { Reason::NO_MATCHING_SUBSCRIBERS } else { Reason::SUCCESS }
            }
        };
        let is_routed = !matches!(admission, Admission::Repeated | Admission::Refused(_));
        let share = if admission == Admission::ClearOnly { Share::Bookkeeping } else { Share::Admitted };
        let mut entry = Entry { share, ..Entry::default() };
        if let Some(id) = packet_id {
            if qos == QoS::ExactlyOnce && is_routed {
                self.sessions[session].expect_release(id, &self.cx);
                entry.origin = self.sessions[session].lasting_key().map(|key| (key, id));
            }
            // A repeat may follow its original before that is safe.
            let is_promise = match admission {
                _ if run.journal.is_none() => false,
                Admission::Refused(_) => false,
                Admission::Repeated => true,
                _ => {
                    content.envelope.retain
                        || run.cluster.is_some()
                        || entry.origin.is_some()
                        || self.audience.any_lasting(|granted| is_recorded_for(&content, granted, true, &self.cx))
                }
            };
            if is_promise {
                let barrier = if qos == QoS::AtLeastOnce { Barrier::PubAck } else { Barrier::PubRec };
                self.connections[run.connection].hold(barrier, &mut self.cx);
            }
            self.answer(run.connection, session, qos, id, reason)?;
        }
        if is_routed {
            entry.keeps = self.keeps(&content, admission == Admission::Granted, Some(session));
            let is_plain = parcel.verbatim.is_some() || admission == Admission::Unrecorded;
            self.route(&mut parcel, entry, run.journal.filter(|_| !is_plain));
        }
        Ok(())
    }
}
