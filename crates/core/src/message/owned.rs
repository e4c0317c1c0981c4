//! The owned form of a message, for one that has to wait in a queue or be retained.

use std::sync::Arc;

use triomphe::ThinArc;
use weir_codec::PublishField;

use super::{Allocator, Content, Envelope, Layout};
use crate::base::Priority;
use crate::memory::{Budget, Quota, RefundCounter, Tier, heap_size};

/// Blocks grow in steps of this size. The allocator's do so anyway, and messages of similar length can then reuse blocks.
const SIZE_STEP: usize = 16;
/// Larger blocks are freed at once, and not kept in [`SpareBlocks`].
const LONGEST_SPARE: usize = 2 << 10;

/// A kind of message of which the budget keeps a sum.
#[derive(Clone, Copy)]
enum Pool {
    ReadBack,
    CriticalReserve,
}

impl Pool {
    fn quota(self, budget: &Budget) -> &Quota {
        match self {
            Self::ReadBack => &budget.read_back.messages,
            Self::CriticalReserve => &budget.critical_reserve,
        }
    }
}

/// The fixed part at the start of a message's block. Dropping it refunds the message's charge.
struct MessageHeader {
    envelope: Envelope,
    priority: Priority,
    pool: Option<Pool>,
    layout: Layout,
    payload_len: u32,
    refunds: &'static RefundCounter,
    /// The buffer in which a large packet arrived. The payload is then the end of that, and is not in the block.
    packet: Option<Arc<Vec<u8>>>,
}

impl MessageHeader {
    #[inline]
    fn len(&self) -> usize {
        let Layout { topic_len, source_len, properties_len } = self.layout;
        usize::from(topic_len) + usize::from(source_len) + properties_len as usize + self.payload_len as usize
    }
}

/// What a block takes before a message's bytes. The two words are the [`ThinArc`]'s reference count and length.
const HEADER_LEN: usize = 2 * size_of::<usize>() + size_of::<MessageHeader>();

/// The room for a message's bytes in the smallest block that has `len`. The allocator adds one word to each block.
const fn room_for(len: usize) -> usize {
    let fixed = HEADER_LEN + size_of::<usize>();
    (fixed + len).next_multiple_of(SIZE_STEP) - fixed
}

/// The bytes that a message of this length is charged.
pub const fn cost_of(len: usize) -> usize {
    heap_size(HEADER_LEN + room_for(len))
}

impl Drop for MessageHeader {
    #[inline]
    fn drop(&mut self) {
        if self.priority == Priority::Critical {
            self.refunds.budget().critical.give(cost_of(self.len()));
        }
        if let Some(pool) = self.pool {
            pool.quota(self.refunds.budget()).give(cost_of(self.len()));
        }
        self.refunds.refund_message(cost_of(self.len()), self.payload_len as usize);
    }
}

/// Whether `payload` is the end of `packet`, and so much of it that the payload's charge can stand for the whole.
fn is_nearly_all_of(payload: &[u8], packet: &Vec<u8>) -> bool {
    payload.as_ptr_range().end == packet.as_ptr_range().end && packet.capacity() - payload.len() <= payload.len() / 256
}

/// A message, shared by every queue that holds it. It is one allocation, unless it has taken over the buffer of a large
/// packet. It is never a small slice of a larger buffer, which it would keep alive.
#[derive(Clone)]
pub struct Message(ThinArc<MessageHeader, u8>);

impl Message {
    /// Copies `content` and charges it. The caller has asked for room.
    #[inline]
    pub fn new(content: &Content<'_>, memory: &mut Allocator) -> Self {
        Self::allocate(content, None, memory)
    }

    /// Like [`Self::new`], for a queued message that has been read from the journal. The budget keeps a sum of those.
    pub fn read_back(content: &Content<'_>, memory: &mut Allocator) -> Self {
        Self::allocate(content, Some(Pool::ReadBack), memory)
    }

    #[inline]
    fn allocate(content: &Content<'_>, mut pool: Option<Pool>, memory: &mut Allocator) -> Self {
        let (layout, payload_len) = (content.layout(), content.payload.len() as u32);
        let packet = memory.large_packet.as_ref().filter(|packet| is_nearly_all_of(content.payload, packet)).cloned();
        let own_payload = if packet.is_some() { &[] } else { content.payload };
        let own_len = content.len() - content.payload.len() + own_payload.len();
        let (priority, len) = (memory.priorities.of(content.topic), room_for(own_len));
        let refunds = memory.account.charge_message(content.cost(), content.payload.len());
        if priority == Priority::Critical {
            let (budget, Envelope { is_internal, retain, .. }) = (refunds.budget(), content.envelope);
            budget.critical.take(content.cost());
            if !is_internal && !retain && !budget.has_room(0, Tier::Backlog) {
                pool.get_or_insert(Pool::CriticalReserve);
            }
        }
        if let Some(pool) = pool {
            pool.quota(refunds.budget()).take(content.cost());
        }
        let header = MessageHeader { envelope: content.envelope, priority, pool, layout, payload_len, refunds, packet };
        let (mut block, header_for_spare) = match memory.spares.take(len) {
            Some(spare) => (spare.0, Some(header)),
            None => (ThinArc::from_header_and_iter(header, std::iter::repeat_n(0, len)), None),
        };
        block.with_arc_mut(|block| {
            let block = triomphe::Arc::get_mut(block).expect("nothing else holds a new or a spare block");
            if let Some(header) = header_for_spare {
                // This drops the spare's old header, which refunds the message that the block held before.
                *block.header_mut() = header;
            }
            let bytes = &mut block.slice_mut()[..own_len];
            let (topic, rest) = bytes.split_at_mut(layout.topic_len.into());
            let (source, rest) = rest.split_at_mut(layout.source_len.into());
            let (properties, payload) = rest.split_at_mut(layout.properties_len as usize);
            topic.copy_from_slice(content.topic.as_bytes());
            if !properties.is_empty() || !source.is_empty() {
                source.copy_from_slice(content.source);
                properties.copy_from_slice(content.properties.as_bytes());
            }
            payload.copy_from_slice(own_payload);
        });
        Self(block)
    }

    #[inline]
    fn header(&self) -> &MessageHeader {
        &self.0.header.header
    }

    #[inline]
    pub fn envelope(&self) -> &Envelope {
        &self.header().envelope
    }

    #[inline]
    pub fn priority(&self) -> Priority {
        self.header().priority
    }

    #[inline]
    pub fn content(&self) -> Content<'_> {
        let header = self.header();
        let Some(packet) = &header.packet else {
            return Content::from_bytes(header.envelope, header.layout, &self.0.slice[..header.len()]);
        };
        let payload = &packet[packet.len() - self.payload_len()..];
        Content { payload, ..Content::from_bytes(header.envelope, header.layout, &self.0.slice) }
    }

    #[inline]
    pub fn topic_bytes(&self) -> &[u8] {
        &self.0.slice[..self.header().layout.topic_len.into()]
    }

    #[inline]
    pub fn payload_len(&self) -> usize {
        self.header().payload_len as usize
    }

    pub fn part(&self, part: PublishField) -> &[u8] {
        match part {
            PublishField::Topic => self.topic_bytes(),
            PublishField::Properties => self.content().properties.as_bytes(),
            PublishField::Payload => self.content().payload,
        }
    }

    #[inline]
    pub fn cost(&self) -> usize {
        cost_of(self.header().len())
    }

    /// How many queues and tables hold the message.
    pub fn holders(&self) -> usize {
        ThinArc::strong_count(&self.0)
    }
}

/// The blocks of small messages that have just been delivered, kept so that the next ones need no allocation. They stay
/// charged to the budget.
pub struct SpareBlocks {
    /// Indexed by a block's length divided by [`SIZE_STEP`].
    by_size: Vec<Vec<Message>>,
    bytes: usize,
    most_bytes: usize,
}

impl SpareBlocks {
    pub fn new(most_bytes: usize) -> Self {
        Self { by_size: Vec::new(), bytes: 0, most_bytes }
    }

    pub fn is_empty(&self) -> bool {
        self.by_size.is_empty()
    }

    pub fn clear(&mut self) {
        *self = Self::new(self.most_bytes);
    }

    /// Drops a message, but keeps its block if nothing else holds it and there is room.
    #[inline]
    pub fn recycle(&mut self, message: Message) {
        let len = message.0.slice.len();
        if len <= LONGEST_SPARE
            && message.header().packet.is_none()
            && self.bytes < self.most_bytes
            && message.holders() == 1
        {
            if self.by_size.is_empty() {
                self.by_size.resize_with(LONGEST_SPARE / SIZE_STEP + 1, Vec::new);
            }
            self.bytes += message.cost();
            self.by_size[len / SIZE_STEP].push(message);
        }
    }

    #[inline]
    fn take(&mut self, len: usize) -> Option<Message> {
        let spare = self.by_size.get_mut(len / SIZE_STEP)?.pop()?;
        self.bytes -= spare.cost();
        Some(spare)
    }
}
