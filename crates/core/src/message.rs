//! An application message: borrowed while it passes through, owned once it has to wait.

use std::time::Duration;

use triomphe::ThinArc;
use weir_codec::{Part, Properties, PropertyId, QoS, TopicName};

use crate::budget::{Account, Ledger, block};
use crate::context::Context;
use crate::{Instant, Priority};

/// A QoS 0 message up to this size is copied straight to its subscribers' buffers. A larger one is stored
/// once, and written from there.
pub const MAX_COPIED_LEN: usize = 64 << 10;

/// Everything about a message but its bytes.
#[derive(Clone, Copy, Debug)]
pub struct Envelope {
    pub qos: QoS,
    pub retain: bool,
    pub received: Instant,
    pub lifetime_secs: Option<u32>,
}

impl Envelope {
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

#[derive(Clone, Copy, Debug)]
pub struct Content<'a> {
    pub envelope: Envelope,
    pub topic: TopicName<'a>,
    /// Only those that subscribers get unaltered.
    pub properties: Properties<'a>,
    pub payload: &'a [u8],
}

impl<'a> Content<'a> {
    #[inline]
    pub fn len(&self) -> usize {
        self.topic.as_bytes().len() + self.properties.as_bytes().len() + self.payload.len()
    }

    /// What a [`Message`] with this content is charged.
    #[inline]
    pub fn cost(&self) -> usize {
        cost_of(self.len())
    }

    #[inline]
    fn layout(&self) -> Layout {
        Layout {
            topic_len: self.topic.as_bytes().len() as u16,
            properties_len: self.properties.as_bytes().len() as u32,
        }
    }

    #[inline]
    pub fn append_to(&self, bytes: &mut Vec<u8>) -> Layout {
        bytes.extend_from_slice(self.topic.as_bytes());
        bytes.extend_from_slice(self.properties.as_bytes());
        bytes.extend_from_slice(self.payload);
        self.layout()
    }

    #[inline]
    pub fn from_bytes(envelope: Envelope, layout: Layout, bytes: &'a [u8]) -> Self {
        let (topic, rest) = bytes.split_at(layout.topic_len.into());
        let (properties, payload) = rest.split_at(layout.properties_len as usize);
        Self { envelope, topic: TopicName::trusted(topic), properties: Properties::trusted(properties), payload }
    }
}

/// Where the parts of a message lie in one run of bytes.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    topic_len: u16,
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
    /// Uses `scratch` only where something has to be taken out.
    #[inline]
    pub fn new(properties: Properties<'a>, scratch: &'a mut Vec<u8>) -> Self {
        if properties.is_empty() { Self::default() } else { Self::sort(properties, scratch) }
    }

    fn sort(properties: Properties<'a>, scratch: &'a mut Vec<u8>) -> Self {
        use PropertyId::{MessageExpiry, SubscriptionId, TopicAlias, WillDelay};
        let is_forwarded = |id| !matches!(id, MessageExpiry | TopicAlias | WillDelay | SubscriptionId);
        if properties.iter().all(|property| is_forwarded(property.id)) {
            return Self { forwarded: properties, ..Self::default() };
        }
        scratch.clear();
        let mut sorted = Self::default();
        for property in properties.iter() {
            match (property.id, property.value) {
                (MessageExpiry, weir_codec::Value::Number(secs)) => sorted.lifetime_secs = Some(secs),
                (TopicAlias, weir_codec::Value::Number(alias)) => sorted.topic_alias = Some(alias as u16),
                (WillDelay, weir_codec::Value::Number(secs)) => sorted.will_delay_secs = secs,
                (SubscriptionId, _) => sorted.has_subscription_id = true,
                _ => property.encode(scratch),
            }
        }
        Self { forwarded: Properties::trusted(scratch), ..sorted }
    }
}

/// What is stored ahead of a message's bytes.
struct Label {
    envelope: Envelope,
    priority: Priority,
    layout: Layout,
    payload_len: u32,
    ledger: &'static Ledger,
}

const fn cost_of(len: usize) -> usize {
    block(2 * size_of::<usize>() + size_of::<Label>() + len)
}

impl Drop for Label {
    #[inline]
    fn drop(&mut self) {
        let payload_len = self.payload_len as usize;
        let len = usize::from(self.layout.topic_len) + self.layout.properties_len as usize + payload_len;
        self.ledger.refund_message(cost_of(len), payload_len);
    }
}

/// One copy in one allocation, shared by every queue that holds it. It is never a slice of a read buffer,
/// which it would pin.
#[derive(Clone)]
pub struct Message(ThinArc<Label, u8>);

impl Message {
    #[inline]
    pub fn new(content: &Content<'_>, priority: Priority, account: &Account) -> Self {
        let (layout, payload_len) = (content.layout(), content.payload.len() as u32);
        let ledger = account.charge_message(content.cost(), content.payload.len());
        let label = Label { envelope: content.envelope, priority, layout, payload_len, ledger };
        let mut stored = ThinArc::from_header_and_iter(label, std::iter::repeat_n(0, content.len()));
        stored.with_arc_mut(|stored| {
            let bytes = triomphe::Arc::get_mut(stored).expect("nothing else holds it yet").slice_mut();
            let (topic, rest) = bytes.split_at_mut(layout.topic_len.into());
            let (properties, payload) = rest.split_at_mut(layout.properties_len as usize);
            topic.copy_from_slice(content.topic.as_bytes());
            if !properties.is_empty() {
                properties.copy_from_slice(content.properties.as_bytes());
            }
            payload.copy_from_slice(content.payload);
        });
        Self(stored)
    }

    #[inline]
    fn label(&self) -> &Label {
        &self.0.header.header
    }

    #[inline]
    pub fn envelope(&self) -> &Envelope {
        &self.label().envelope
    }

    #[inline]
    pub fn priority(&self) -> Priority {
        self.label().priority
    }

    #[inline]
    pub fn content(&self) -> Content<'_> {
        Content::from_bytes(self.label().envelope, self.label().layout, &self.0.slice)
    }

    #[inline]
    pub fn topic_bytes(&self) -> &[u8] {
        &self.0.slice[..self.label().layout.topic_len.into()]
    }

    #[inline]
    pub fn payload_len(&self) -> usize {
        self.label().payload_len as usize
    }

    pub fn part(&self, part: Part) -> &[u8] {
        match part {
            Part::Topic => self.topic_bytes(),
            Part::Properties => self.content().properties.as_bytes(),
            Part::Payload => self.content().payload,
        }
    }

    #[inline]
    pub fn cost(&self) -> usize {
        cost_of(self.0.slice.len())
    }

    pub fn holders(&self) -> usize {
        ThinArc::strong_count(&self.0)
    }
}

/// QoS 0 packets as they arrived, which is also how an ordinary subscriber gets them.
#[derive(Clone, Copy)]
pub struct Verbatim<'a> {
    pub packets: &'a [u8],
    pub is_5: bool,
    pub count: usize,
    /// Of them all.
    pub payload_len: usize,
}

/// A message on its way to its recipients.
pub struct Parcel<'a> {
    pub content: Content<'a>,
    pub verbatim: Option<Verbatim<'a>>,
    /// Made when the message is admitted, or for QoS 0 when the first recipient needs it.
    pub stored: Option<Message>,
}

impl<'a> Parcel<'a> {
    pub fn from_stored(message: &'a Message) -> Self {
        Self { content: message.content(), verbatim: None, stored: Some(message.clone()) }
    }

    #[inline]
    pub fn store(&mut self, cx: &Context) -> &Message {
        let content = &self.content;
        let new = || Message::new(content, cx.broker.priority_of(content.topic), &cx.account);
        self.stored.get_or_insert_with(new)
    }
}
