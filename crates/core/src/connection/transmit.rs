//! Encodes packets into a connection's output, in the client's protocol version and within its limits.

use weir_codec::{
    Ack, AckKind, MAX_PACKET_BYTES, Packet, PacketId, Properties, Property, PropertyId, Publish, PublishField, Reason,
    TopicName,
};

use weir_store::Seq;

use super::Connection;
use super::aliases::OutboundAlias;
use crate::base::{Barrier, Stat};
use crate::context::{Context, TurnOutput};
use crate::memory::Tier;
use crate::message::{Content, MAX_COPIED_LEN, Message, PublishOptions, Verbatim};
use crate::output::{MAX_FILL, SMALL_FILL, SocketState, ZeroCopyPublish};

/// The packet is above the client's Maximum Packet Size [MQTT-3.1.2-24].
pub struct TooLarge;

impl Connection {
    /// Whether so much output is waiting that no more requests may be read from the connection.
    #[inline]
    pub fn has_too_many_unread_replies(&self, cx: &Context) -> bool {
        let len = self.output.bytes.len();
        (self.output.socket == SocketState::Blocked || self.output.is_held())
            && (len > 2 * MAX_FILL
                || (len > SMALL_FILL && cx.out.buffers.is_overdrawn())
                || !cx.memory.has_room(0, Tier::InTransit))
    }

    /// Makes whatever is sent from now on wait until the journal has committed all that this turn records.
    #[inline]
    pub fn hold_until_commit(&mut self, barrier: Barrier, cx: &mut Context) {
        if cx.env.settings.skips(barrier) {
            return;
        }
        if !self.output.is_held() {
            cx.out.records.held.push(self.id);
        }
        cx.out.buffers.unshare(&mut self.output, &cx.memory.account);
        self.output.hold(cx.out.records.epoch);
        cx.out.records.needs_commit = true;
    }

    /// Whether a packet is within the client's Maximum Packet Size. Leaves the packet encoded in `out.scratch`.
    pub fn fits_packet_limit(&self, packet: &Packet<'_>, out: &mut TurnOutput) -> bool {
        out.scratch.clear();
        packet.encode(self.negotiated.version, &mut out.scratch);
        out.scratch.len() <= self.negotiated.max_packet_size as usize
    }

    /// Sends a packet that carries no routed message, and so never has to wait for room.
    pub fn send(&mut self, packet: &Packet<'_>, cx: &mut Context) -> Result<(), TooLarge> {
        if !self.fits_packet_limit(packet, &mut cx.out) {
            return Err(TooLarge);
        }
        cx.out.buffers.reserve(&mut self.output, cx.out.scratch.len(), &cx.memory.account);
        self.output.bytes.extend_from_slice(&cx.out.scratch);
        cx.out.stats[Stat::PacketsSent] += 1;
        cx.out.buffers.count_added(self.id, &mut self.output, cx.out.scratch.len());
        Ok(())
    }

    /// Adds an acknowledgement to the output. The caller marks the connection dirty later, so that subscribers are
    /// written to before the publisher.
    #[inline]
    pub fn add_ack(&mut self, kind: AckKind, packet_id: PacketId, reason: Reason, cx: &mut Context) {
        cx.out.buffers.reserve(&mut self.output, Ack::MAX_LEN_WITHOUT_PROPERTIES, &cx.memory.account);
        Ack::new(kind, packet_id, reason).encode(self.negotiated.version, &mut self.output.bytes);
        cx.out.stats[Stat::PacketsSent] += 1;
    }

    /// Sends an acknowledgement with the reason Success.
    #[inline]
    pub fn send_ack(&mut self, kind: AckKind, packet_id: PacketId, cx: &mut Context) {
        self.add_ack(kind, packet_id, Reason::SUCCESS, cx);
        self.mark_dirty(&mut cx.out.buffers);
    }

    /// Counts `count` PUBLISH packets, of `len` bytes in all, that were added to the output.
    #[inline]
    fn count_published(&mut self, count: usize, len: usize, payload_len: usize, out: &mut TurnOutput) {
        out.stats[Stat::PacketsSent] += count as u64;
        out.stats[Stat::PublishesSent] += count as u64;
        out.stats[Stat::PayloadBytesSent] += payload_len as u64;
        out.buffers.count_added(self.id, &mut self.output, len);
    }

    /// Whether these packets are what the client must get, apart from their identifiers, and may be added now.
    #[inline]
    fn takes_verbatim(&self, verbatim: &Verbatim<'_>) -> bool {
        self.negotiated.version.is_5() == verbatim.version.is_5()
            && self.negotiated.max_outbound_alias == 0
            && self.negotiated.mount_len == 0
            && !self.has_weir_peer()
            && verbatim.packets.len() <= self.negotiated.max_packet_size as usize
            && self.output.accepts_messages()
    }

    /// Forwards QoS 0 packets exactly as they arrived. Returns `false` if this client needs them encoded differently,
    /// or if there is no room.
    #[inline]
    pub fn try_forward(&mut self, verbatim: &Verbatim<'_>, cx: &mut Context) -> bool {
        if !self.takes_verbatim(verbatim) {
            return false;
        }
        let (Verbatim { packets, shared_at, count, payload_len, .. }, output) = (*verbatim, &mut self.output);
        // The shared output can serve a connection only if that has nothing else to write, and only in one range.
        match shared_at.filter(|_| output.bytes.is_empty() && !output.is_held()) {
            Some(at) if output.shared_range.is_empty() => output.shared_range = at..at + packets.len() as u32,
            Some(at) if output.shared_range.end == at => output.shared_range.end += packets.len() as u32,
            _ if cx.out.buffers.try_reserve(output, packets.len(), &cx.memory.account) => {
                output.bytes.extend_from_slice(packets)
            }
            _ => return false,
        }
        self.count_published(count, packets.len(), payload_len, &mut cx.out);
        true
    }

    /// Like [`Self::try_forward`], for packets at QoS 1 or 2, which are given the packet identifiers in `ids`.
    #[inline]
    pub fn try_forward_renumbered(
        &mut self,
        verbatim: &Verbatim<'_>,
        ids: impl Iterator<Item = PacketId>,
        cx: &mut Context,
    ) -> bool {
        let len = verbatim.packets.len();
        if !self.takes_verbatim(verbatim) || !cx.out.buffers.try_reserve(&mut self.output, len, &cx.memory.account) {
            return false;
        }
        let start = self.output.bytes.len();
        self.output.bytes.extend_from_slice(verbatim.packets);
        verbatim.renumber(&mut self.output.bytes[start..], ids);
        self.count_published(verbatim.count, len, verbatim.payload_len, &mut cx.out);
        true
    }

    /// Sends a message, or returns `false` if it must wait for the output to be written. If the message has an `owned`
    /// copy, an empty output always accepts it: what does not fit in the buffer is written from that copy.
    #[inline]
    pub fn try_publish(
        &mut self,
        content: &Content<'_>,
        owned: Option<&Message>,
        options: PublishOptions,
        cx: &mut Context,
    ) -> Result<bool, TooLarge> {
        if !self.output.accepts_messages() {
            return Ok(false);
        }
        if self.has_weir_peer() {
            self.send_path(content.source, cx);
        }
        let PublishOptions { qos, retain, dup, packet_id, subscription_id } = options;
        let topic = match usize::from(self.negotiated.mount_len) {
            0 => content.topic,
            len => TopicName::trusted(&content.topic.as_bytes()[len..]),
        };
        let (topic, properties, payload) = (Some(topic), content.properties, content.payload);
        let added_properties = Properties::default();
        let publish = Publish { qos, dup, retain, topic, packet_id, properties, added_properties, payload };
        let needs_added_properties = self.negotiated.version.is_5()
            && (self.negotiated.max_outbound_alias > 0
                || content.envelope.lifetime_secs.is_some()
                || subscription_id != 0);
        if needs_added_properties {
            self.try_encode_with_added_properties(publish, content, owned, subscription_id, cx)
        } else {
            self.try_encode(&publish, content, owned, cx)
        }
    }

    /// Encodes a PUBLISH with the properties that differ for each recipient: the remaining lifetime, the topic alias
    /// and the subscription identifier.
    #[inline(never)]
    fn try_encode_with_added_properties(
        &mut self,
        publish: Publish<'_>,
        content: &Content<'_>,
        owned: Option<&Message>,
        subscription_id: u32,
        cx: &mut Context,
    ) -> Result<bool, TooLarge> {
        let mut added = std::mem::take(&mut cx.out.scratch);
        let mut alias = OutboundAlias::Unused;
        if self.negotiated.max_outbound_alias > 0 {
            alias = self.outbound_alias(content.topic, cx);
        }
        added.clear();
        if let Some(secs) = content.envelope.remaining_secs(cx.env.now) {
            Property::number(PropertyId::MessageExpiry, secs).encode(&mut added);
        }
        let alias_at = added.len();
        if let OutboundAlias::New(alias) | OutboundAlias::Known(alias) = alias {
            Property::number(PropertyId::TopicAlias, alias).encode(&mut added);
        }
        let alias_end = added.len();
        if subscription_id != 0 {
            Property::number(PropertyId::SubscriptionId, subscription_id).encode(&mut added);
        }

        let topic = if let OutboundAlias::Known(_) = alias { None } else { publish.topic };
        let aliased = Publish { topic, added_properties: Properties::trusted(&added), ..publish };
        let mut result = self.try_encode(&aliased, content, owned, cx);
        match (&result, alias) {
            (Ok(true), OutboundAlias::New(alias)) => self.remember_outbound_alias(content.topic, alias, &cx.memory),
            // An alias must not be what makes a message too large.
            (Err(TooLarge), OutboundAlias::New(_) | OutboundAlias::Known(_)) => {
                added.drain(alias_at..alias_end);
                let plain = Publish { added_properties: Properties::trusted(&added), ..publish };
                result = self.try_encode(&plain, content, owned, cx);
            }
            _ => {}
        }
        cx.out.scratch = added;
        result
    }

    /// Copies a PUBLISH into the output or, failing that, has it written from the `owned` message.
    #[inline(always)]
    fn try_encode(
        &mut self,
        publish: &Publish<'_>,
        content: &Content<'_>,
        owned: Option<&Message>,
        cx: &mut Context,
    ) -> Result<bool, TooLarge> {
        let len = publish.encoded_len(self.negotiated.version);
        if len > MAX_PACKET_BYTES.min(self.negotiated.max_packet_size as usize) {
            return Err(TooLarge);
        }
        let is_large = content.len() > MAX_COPIED_LEN;
        if !is_large && cx.out.buffers.try_reserve(&mut self.output, len, &cx.memory.account) {
            publish.encode(self.negotiated.version, &mut self.output.bytes);
        } else if let Some(message) = owned.filter(|_| is_large || self.output.bytes.is_empty()) {
            self.encode_zero_copy(publish, message, cx);
        } else {
            return Ok(false);
        }
        self.count_published(1, len, content.payload.len(), &mut cx.out);
        Ok(true)
    }

    /// Goes on writing a PUBLISH whose message `seq` was unloaded. `message` is what the journal has of it.
    pub fn resume_publish(&mut self, seq: Seq, message: Option<&Message>, cx: &mut Context) {
        let Some(publish) = self.output.zero_copy.as_mut().filter(|publish| publish.unloaded() == Some(seq)) else {
            return;
        };
        if message.is_some_and(|message| publish.reload(message, cx.env.now)) {
            self.unblock_output(&mut cx.out.buffers);
        } else {
            // The timer closes the connection.
            publish.is_in_journal = false;
            self.set_timer(cx.env.now, &mut cx.out);
        }
    }

    /// Encodes a PUBLISH without its long parts, which are written straight from `message`.
    #[inline(never)]
    fn encode_zero_copy(&mut self, publish: &Publish<'_>, message: &Message, cx: &mut Context) {
        // The fixed header, the topic's length, the packet identifier and the properties' length.
        const LONGEST_FRAMING: usize = 5 + 2 + 2 + 4;
        // Under a mount point or over a bridge, the topic may differ from the message's. It is then copied.
        let changed_topic =
            publish.topic.map(TopicName::as_bytes).filter(|it| !std::ptr::eq(*it, message.topic_bytes()));
        let changed_topic = changed_topic.unwrap_or_default();
        let len = LONGEST_FRAMING + publish.added_properties.as_bytes().len() + changed_topic.len();
        cx.out.buffers.reserve(&mut self.output, len, &cx.memory.account);
        let (start, mut gaps) = (self.output.bytes.len(), [None; 3]);
        publish.encode_with(self.negotiated.version, &mut self.output.bytes, |out, part, bytes| {
            if part == PublishField::Topic && !changed_topic.is_empty() {
                return out.extend_from_slice(changed_topic);
            }
            if !bytes.is_empty() {
                gaps[part as usize] = Some((out.len(), part));
            }
        });
        self.output.zero_copy = Some(Box::new(ZeroCopyPublish::new(message.clone(), start, gaps, cx.env.now)));
    }
}
