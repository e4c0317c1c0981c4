//! Bytes that have been read but not processed yet: the start of a packet, or packets that had to wait.
//!
//! The length in a packet's header is only a claim, so input is charged as it arrives, against a small shared quota. If
//! every packet grew that way, they could all stop half-finished. So once that quota is spent, a packet goes on only
//! with a reservation for all of it, and large reservations have a quota of their own.

use std::sync::Arc;

use weir_codec::{Header, PacketKind, TopicName};

use super::{Connection, PROGRESS_INTERVAL};
use crate::base::Instant;
use crate::broker::Broker;
use crate::context::Context;
use crate::memory::{Charge, Quota, Tier, heap_size};
use crate::message::{Allocator, MAX_COPIED_LEN};

/// The most that is read from a socket at once.
pub const READ_CHUNK: usize = 128 << 10;
/// The size of a read while memory is short, or once the turn has done its work.
pub const SMALL_READ: usize = 4 << 10;
/// The size of a read when memory is full. Every connection has paid for this much, so acknowledgements always flow,
/// unless they are in a longer TLS record.
pub const MIN_READ: usize = 256;
/// A packet up to this size may use the budget's reserve, so that it flows when the rest of memory is taken.
pub const SMALL_PACKET: usize = 16 << 10;

/// How much can be read such that all of it, and the replies to it, could be kept.
#[inline]
pub fn read_size(cx: &Context) -> usize {
    let unreserved = &cx.env.broker.unreserved_input;
    let chunk = READ_CHUNK.min(unreserved.limit() / 4);
    if unreserved.has_room(chunk) && !cx.out.buffers.is_overdrawn() && cx.memory.has_room(chunk, Tier::Persistent) {
        chunk
    } else if cx.memory.has_room(SMALL_READ, Tier::InTransit) {
        SMALL_READ
    } else {
        MIN_READ
    }
}

/// The memory charged for unprocessed input, and its share of one of the two quotas for input.
pub(super) struct InputCharge {
    charge: Charge,
    broker: Arc<Broker>,
    /// `counted` is taken from the quota for large reservations, and not from the one for unreserved input.
    is_reserved: bool,
    /// The bytes taken from the quota, which are given back on drop.
    counted: usize,
}

impl InputCharge {
    fn new(cost: usize, cx: &Context) -> Self {
        Self { charge: cx.memory.charge(cost), broker: Arc::clone(&cx.env.broker), is_reserved: false, counted: 0 }
    }

    /// Charges for `len` bytes that are kept of a decoded packet, and that take `cost` of memory. They count against
    /// the quota that the packet would be read under, so that a crowd of large waiting packets holds up further reads.
    pub fn for_waiting_packet(len: usize, cost: usize, cx: &Context) -> Self {
        let mut charge = Self::new(cost, cx);
        charge.is_reserved = len > SMALL_PACKET && !cx.env.broker.unreserved_input.has_room(len);
        charge.counted = len;
        charge.quota().take(len);
        charge
    }

    fn quota(&self) -> &Quota {
        if self.is_reserved { &self.broker.budget.large_packets } else { &self.broker.unreserved_input }
    }
}

impl Drop for InputCharge {
    fn drop(&mut self) {
        self.quota().give(self.counted);
    }
}

/// A connection's unprocessed bytes. They always start at the start of a packet.
pub struct Input {
    bytes: Vec<u8>,
    charge: InputCharge,
    /// The reserved bytes that have yet to arrive. They are counted in [`crate::memory::Budget::large_packets_unread`].
    awaited: usize,
    /// When the first packet's progress was last checked, and how many bytes had arrived by then.
    pub(super) checked_at: Instant,
    pub(super) checked_len: usize,
}

impl Input {
    /// Copies `pieces`, one after the other.
    pub fn new(pieces: &[&[u8]], cx: &Context) -> Box<Self> {
        let (bytes, charge) = (pieces.concat(), InputCharge::new(0, cx));
        let mut input = Box::new(Self { checked_at: cx.env.now, checked_len: bytes.len(), bytes, charge, awaited: 0 });
        input.recharge(&cx.memory);
        input
    }

    /// Measures the first packet's progress from `now` on.
    pub(super) fn restart_progress_check(&mut self, now: Instant) {
        (self.checked_at, self.checked_len) = (now, self.bytes.len());
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The first packet's header, once it has all arrived.
    fn header(&self) -> Option<Header> {
        Header::decode(&self.bytes).ok().flatten()
    }

    /// The first packet's header, if the packet is not all here.
    pub fn unfinished(&self) -> Option<Header> {
        self.header().filter(|header| header.packet_len() > self.bytes.len())
    }

    /// How many bytes the first packet lacks, if it is unfinished and small enough to be copied for its subscribers.
    #[inline]
    pub fn lacks_of_small_packet(&self) -> Option<usize> {
        let len = self.unfinished()?.packet_len();
        (len <= MAX_COPIED_LEN).then(|| len - self.bytes.len())
    }

    /// Takes the bytes out if they are exactly one packet that is not small. The input stays charged for them.
    pub fn lend_large_packet(&mut self) -> Option<Arc<Vec<u8>>> {
        let is_large = self.bytes.len() > MAX_COPIED_LEN && self.header()?.packet_len() == self.bytes.len();
        is_large.then(|| Arc::new(std::mem::take(&mut self.bytes)))
    }

    /// Undoes [`Self::lend_large_packet`], because the packet must wait.
    pub fn take_back(&mut self, packet: Arc<Vec<u8>>) {
        self.bytes = Arc::unwrap_or_clone(packet);
    }

    pub fn capacity(&self) -> usize {
        self.bytes.capacity()
    }

    /// Counts the whole PUBLISH packets.
    fn count_publishes(&self) -> usize {
        let mut rest = &self.bytes[..];
        let headers =
            std::iter::from_fn(|| Header::decode(rest).ok()?.filter(|it| rest.split_off(..it.packet_len()).is_some()));
        headers.filter(|header| header.kind == PacketKind::Publish).count()
    }

    /// Says for the log how much of the first packet has arrived. `None` if all of it has.
    pub fn describe_truncation(&self) -> Option<String> {
        let Some(header) = self.header() else {
            return Some("truncated packet: it ends within its header".into());
        };
        let (kind, arrived, len) = (header.kind, self.bytes.len(), header.packet_len());
        (arrived < len).then(|| format!("truncated packet: {arrived} of the {len} bytes of a {kind} arrived"))
    }

    /// The topic of the PUBLISH that is arriving, once the topic is all here.
    pub fn topic(&self) -> Option<TopicName<'_>> {
        let header = self.header().filter(|header| header.kind == PacketKind::Publish)?;
        let (len, rest) = self.bytes[header.header_len.into()..].split_first_chunk()?;
        TopicName::parse(rest.get(..u16::from_be_bytes(*len).into())?).ok()
    }

    /// Appends `bytes` up to the end of the first packet, and returns the rest.
    pub fn complete_packet<'a>(&mut self, mut bytes: &'a [u8], memory: &Allocator) -> &'a [u8] {
        // The packet's length is unknown until its fixed header is whole, so that is taken a byte at a time.
        while let (Ok(None), [first, rest @ ..]) = (Header::decode(&self.bytes), bytes) {
            self.append(&[*first], memory);
            bytes = rest;
        }
        let Some(header) = self.unfinished() else { return bytes };
        let (own, rest) = bytes.split_at(bytes.len().min(header.packet_len() - self.bytes.len()));
        self.bytes.reserve_exact(self.capacity_after(own.len(), header) - self.bytes.len());
        self.append(own, memory);
        rest
    }

    pub fn append(&mut self, bytes: &[u8], memory: &Allocator) {
        self.bytes.reserve_exact(bytes.len());
        self.bytes.extend_from_slice(bytes);
        if self.awaited > 0 {
            let arrived = self.awaited.min(bytes.len());
            self.charge.broker.budget.large_packets_unread.give(arrived);
            self.awaited -= arrived;
        }
        self.recharge(memory);
    }

    /// The capacity for `more` bytes of the first packet. Doubling keeps it within twice what has really arrived.
    fn capacity_after(&self, more: usize, header: Header) -> usize {
        let (needed, capacity) = (self.bytes.len() + more, self.bytes.capacity());
        if needed <= capacity { capacity } else { needed.max(2 * capacity).min(header.packet_len()).max(capacity) }
    }

    /// What reading `more` bytes of the first packet would allocate.
    pub fn growth_for(&self, more: usize, header: Header) -> usize {
        self.capacity_after(more, header) - self.bytes.capacity()
    }

    /// Allocates the whole first packet. If it is above [`SMALL_PACKET`], the caller has taken its length from
    /// [`crate::memory::Budget::large_packets`], and this input gives that back when it is dropped.
    fn reserve(&mut self, header: Header, cx: &Context) {
        let missing = header.packet_len() - self.bytes.len();
        if header.packet_len() > SMALL_PACKET {
            self.charge.quota().give(self.charge.counted);
            self.charge.is_reserved = true;
            self.charge.counted = header.packet_len();
            self.awaited = missing;
            self.charge.broker.budget.large_packets_unread.take(missing);
        }
        self.bytes.reserve_exact(missing);
        self.restart_progress_check(cx.env.now);
        self.recharge(&cx.memory);
    }

    /// Brings the charge and the quota up to the buffer's capacity.
    fn recharge(&mut self, memory: &Allocator) {
        let (capacity, own) = (self.bytes.capacity(), &mut self.charge);
        own.charge.resize(heap_size(size_of::<Self>()) + heap_size(capacity), &memory.account);
        if !own.is_reserved && capacity > own.counted {
            own.quota().take(capacity - own.counted);
            own.counted = capacity;
        }
    }
}

impl Drop for Input {
    fn drop(&mut self) {
        if self.awaited > 0 {
            self.charge.broker.budget.large_packets_unread.give(self.awaited);
        }
    }
}

impl Connection {
    #[inline]
    pub fn input(&self) -> Option<&Input> {
        self.input.as_deref()
    }

    /// Takes the input out to process it. What is left of it goes back through [`Self::keep_input`].
    #[inline]
    pub fn take_input(&mut self) -> Option<Box<Input>> {
        self.input.take()
    }

    /// Keeps bytes for later, unless the connection is closed, and starts to watch their progress.
    pub fn keep_input(&mut self, input: Box<Input>, cx: &mut Context) {
        if !self.is_closed() {
            self.input = Some(input);
            self.set_timer(cx.env.now + PROGRESS_INTERVAL, &mut cx.out);
        }
    }

    /// Adds bytes to the input without processing them.
    pub fn append_input(&mut self, bytes: &[u8], cx: &Context) {
        match &mut self.input {
            Some(input) => input.append(bytes, &cx.memory),
            None if bytes.is_empty() => {}
            None => self.input = Some(Input::new(&[bytes], cx)),
        }
    }

    /// Allocates all of the packet that is arriving, once the caller has found room for it. See [`Input::reserve`].
    pub fn reserve_input(&mut self, header: Header, cx: &Context) {
        if let Some(input) = &mut self.input {
            input.reserve(header, cx);
        }
    }

    /// How many whole PUBLISH packets wait in the input.
    pub fn unprocessed_publishes(&self) -> usize {
        self.input().map_or(0, Input::count_publishes)
    }

    /// Has the next `len` bytes discarded, because they belong to a packet that has been refused.
    pub fn skip_next_bytes(&mut self, len: usize) {
        self.extras_mut().bytes_to_skip = len as u32;
    }

    /// Returns `bytes` without the start that [`Self::skip_next_bytes`] asked to discard.
    #[inline]
    pub fn strip_skipped<'a>(&mut self, bytes: &'a [u8]) -> &'a [u8] {
        let Some(extras) = &mut self.extras else { return bytes };
        let skipped = bytes.len().min(extras.bytes_to_skip as usize);
        extras.bytes_to_skip -= skipped as u32;
        &bytes[skipped..]
    }
}
