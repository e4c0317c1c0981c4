//! An application message. It is a borrowed [`Content`] while it passes through, and an owned [`Message`] once it has
//! to wait.

mod allocator;
mod owned;
mod record;
mod verbatim;

use std::time::Duration;

use weir_codec::{PacketId, Properties, PropertyId, QoS, TopicName};
use weir_store::{Lane, Seq};

pub use allocator::Allocator;
pub use owned::{Message, SpareBlocks, cost_of};
pub use record::{content_of, lane_of, qos_of};
pub use verbatim::{BurstLimits, Verbatim};

use crate::base::Instant;

/// A message up to this size is copied into its subscribers' buffers. A larger one becomes a [`Message`], and is written
/// to every socket from there.
pub const MAX_COPIED_LEN: usize = 64 << 10;

/// Everything about a message apart from its bytes.
#[derive(Clone, Copy, Debug)]
pub struct Envelope {
    pub qos: QoS,
    pub retain: bool,
    /// The message is a will or the broker's own, so there is no publisher to pause or refuse.
    pub is_internal: bool,
    /// The message is a placeholder for a retained one whose properties and payload are only on disk.
    pub is_stub: bool,
    /// The message's sequence number in the journal, or 0 if it is not recorded.
    pub seq: Seq,
    pub received: Instant,
    /// The Message Expiry Interval, counted from `received`.
    pub lifetime_secs: Option<u32>,
}

impl Envelope {
    #[inline]
    pub fn new(qos: QoS, retain: bool, received: Instant, lifetime_secs: Option<u32>) -> Self {
        Self { qos, retain, is_internal: false, is_stub: false, seq: 0, received, lifetime_secs }
    }

    /// The first moment at which the message counts as expired.
    #[inline]
    pub fn expires(&self) -> Instant {
        let after = |secs: u32| self.received + Duration::from_millis(u64::from(secs) * 1000 + 1);
        self.lifetime_secs.map_or(Instant::NEVER, after)
    }

    /// The Message Expiry Interval to forward [MQTT-3.3.2-6].
    pub fn remaining_secs(&self, now: Instant) -> Option<u32> {
        let waited = u32::try_from((now - self.received).as_secs()).unwrap_or(u32::MAX);
        self.lifetime_secs.map(|secs| secs.saturating_sub(waited))
    }
}

/// A message whose bytes are borrowed, from a read buffer, a record or a [`Message`].
#[derive(Clone, Copy, Debug)]
pub struct Content<'a> {
    pub envelope: Envelope,
    pub topic: TopicName<'a>,
    /// The properties that subscribers get unaltered. See [`SortedProperties`].
    pub properties: Properties<'a>,
    pub payload: &'a [u8],
    /// Who published a retained message, as an encoded [`weir_store::StoredIdentity`]. The path of a message that
    /// has come from another Weir follows that, even if it is not retained. It is empty for other messages.
    pub source: &'a [u8],
}

impl<'a> Content<'a> {
    /// The length of all its bytes together.
    #[inline]
    pub fn len(&self) -> usize {
        self.topic.as_bytes().len() + self.properties.as_bytes().len() + self.payload.len() + self.source.len()
    }

    /// Whether the message removes its topic's retained value.
    #[inline]
    pub fn is_clear(&self) -> bool {
        self.envelope.retain && self.payload.is_empty()
    }

    /// The bytes that a [`Message`] with this content is charged.
    #[inline]
    pub fn cost(&self) -> usize {
        cost_of(self.len())
    }

    /// Makes a journal record with no recipients and no effect on the retained messages. The caller fills those in.
    #[inline]
    pub fn to_record(self, lane: Lane) -> weir_store::Message<'a> {
        let Envelope { qos, retain, seq, received, lifetime_secs, .. } = self.envelope;
        weir_store::Message {
            seq,
            lane,
            qos: qos as u8,
            retain,
            is_retained_value: false,
            replaces_retained: 0,
            inbound_qos2: None,
            received_at: received.0,
            lifetime_secs,
            stored_recipients: &[],
            topic: self.topic.as_bytes(),
            properties: self.properties.as_bytes(),
            payload: self.payload,
            publisher_identity: self.source,
        }
    }

    /// The same message without its properties and payload. See [`Envelope::is_stub`].
    pub fn stub(&self) -> Self {
        let envelope = Envelope { is_stub: true, ..self.envelope };
        Self { envelope, properties: Properties::default(), payload: &[], ..*self }
    }

    #[inline]
    fn layout(&self) -> Layout {
        Layout {
            topic_len: self.topic.as_bytes().len() as u16,
            source_len: self.source.len() as u16,
            properties_len: self.properties.as_bytes().len() as u32,
        }
    }

    /// Appends the message's bytes, which [`Self::from_bytes`] reads back.
    #[inline]
    pub fn append_to(&self, bytes: &mut Vec<u8>) -> Layout {
        bytes.extend_from_slice(self.topic.as_bytes());
        bytes.extend_from_slice(self.source);
        bytes.extend_from_slice(self.properties.as_bytes());
        bytes.extend_from_slice(self.payload);
        self.layout()
    }

    #[inline]
    pub fn from_bytes(envelope: Envelope, layout: Layout, bytes: &'a [u8]) -> Self {
        let (topic, rest) = bytes.split_at(layout.topic_len.into());
        let (source, rest) = rest.split_at(layout.source_len.into());
        let (properties, payload) = rest.split_at(layout.properties_len as usize);
        Self {
            envelope,
            topic: TopicName::trusted(topic),
            properties: Properties::trusted(properties),
            payload,
            source,
        }
    }
}

/// Where the parts of a message lie in one run of bytes: topic, source, properties, and then the payload.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    topic_len: u16,
    source_len: u16,
    properties_len: u32,
}

/// The properties of a PUBLISH or a will, sorted into those that the broker acts on and those it forwards.
#[derive(Default)]
pub struct SortedProperties<'a> {
    pub forwarded: Properties<'a>,
    pub lifetime_secs: Option<u32>,
    pub topic_alias: Option<u16>,
    pub will_delay_secs: u32,
    pub has_subscription_id: bool,
}

impl<'a> SortedProperties<'a> {
    /// Copies the forwarded properties to `scratch`, but only if some others must be left out.
    #[inline]
    pub fn new(properties: Properties<'a>, scratch: &'a mut Vec<u8>) -> Self {
        if Self::are_all_forwarded(properties) {
            Self { forwarded: properties, ..Self::default() }
        } else {
            Self::sort(properties, scratch)
        }
    }

    /// Whether the broker acts on none of the properties.
    #[inline]
    pub fn are_all_forwarded(properties: Properties<'_>) -> bool {
        use PropertyId::{MessageExpiry, SubscriptionId, TopicAlias, WillDelay};
        let is_forwarded = |id| !matches!(id, MessageExpiry | TopicAlias | WillDelay | SubscriptionId);
        properties.is_empty() || properties.split().all(|(id, _)| is_forwarded(id))
    }

    fn sort(properties: Properties<'a>, scratch: &'a mut Vec<u8>) -> Self {
        use PropertyId::{MessageExpiry, SubscriptionId, TopicAlias, WillDelay};
        scratch.clear();
        let mut sorted = Self::default();
        for (id, property) in properties.split() {
            match id {
                MessageExpiry => sorted.lifetime_secs = property.number(id),
                TopicAlias => sorted.topic_alias = property.number(id).map(|alias| alias as u16),
                WillDelay => sorted.will_delay_secs = property.number(id).unwrap_or(0),
                SubscriptionId => sorted.has_subscription_id = true,
                _ => scratch.extend_from_slice(property.as_bytes()),
            }
        }
        Self { forwarded: Properties::trusted(scratch), ..sorted }
    }
}

/// A message on its way to its recipients, in each form that one of them may need.
pub struct RoutedMessage<'a> {
    pub content: Content<'a>,
    pub verbatim: Option<Verbatim<'a>>,
    /// The copy that queues share. It is made when the first recipient needs it.
    pub owned: Option<Message>,
}

impl<'a> RoutedMessage<'a> {
    /// A message with neither an owned copy nor its original packet.
    #[inline]
    pub fn new(content: Content<'a>) -> Self {
        Self { content, verbatim: None, owned: None }
    }

    pub fn from_owned(message: &'a Message) -> Self {
        Self { content: message.content(), verbatim: None, owned: Some(message.clone()) }
    }

    /// Returns the owned copy, and makes it if there is none yet.
    #[inline]
    pub fn ensure_owned(&mut self, memory: &mut Allocator) -> &Message {
        let content = &self.content;
        let new = || Message::new(content, memory);
        self.owned.get_or_insert_with(new)
    }
}

/// The fields of a PUBLISH that differ from one recipient to the next.
#[derive(Clone, Copy)]
pub struct PublishOptions {
    pub qos: QoS,
    pub retain: bool,
    pub dup: bool,
    pub packet_id: Option<PacketId>,
    /// The Subscription Identifier, or 0 for none.
    pub subscription_id: u32,
}
