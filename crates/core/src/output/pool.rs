//! A shard's pool of output buffers, and the count of how much a turn has added to them.
//!
//! A connection borrows a buffer only while it has something to write, so an idle one owns none, and steady traffic
//! allocates nothing.

use std::collections::VecDeque;

use weir_codec::QoS;

use super::Output;
use super::shared::SharedOutput;
use crate::base::{ConnectionId, steps};
use crate::memory::{Account, Charge, Tier};
use crate::message::Verbatim;

/// The largest that a buffer may grow for messages. Replies may go beyond this.
pub const MAX_FILL: usize = 256 << 10;
/// A buffer this full is worth writing before the turn ends.
const WORTH_WRITING: usize = 64 << 10;
/// A buffer may grow to this size even when the shard's share of memory is spent.
pub const SMALL_FILL: usize = 4 << 10;
/// For fewer recipients than this, writing from one shared copy saves nothing.
const MIN_RECIPIENTS_TO_SHARE: usize = 8;
/// The packets of a shorter read are copied, which costs little and leaves the read buffer free.
const MIN_READ_TO_SHARE: usize = 8 << 10;
const MIN_CAPACITY: usize = 128;
/// What a buffer costs beyond its capacity: its slot in the pool, and the allocator's overhead.
const BUFFER_OVERHEAD: usize = 64;

/// The output buffers of one shard, lent or spare, and the list of connections to write to.
pub struct OutputBuffers {
    /// Connections with something to write, in the order that they got it.
    pub dirty: Vec<ConnectionId>,
    /// An empty list that takes the place of `dirty` during a flush, so that neither is allocated again.
    next_dirty: Vec<ConnectionId>,
    /// Connections with something to write that wait for a later turn, because one turn would take too long for all.
    deferred: VecDeque<ConnectionId>,
    /// How many connections one flush should write to.
    most_writes: usize,
    /// The bytes that have been added while writes were deferred.
    added_while_deferred: usize,
    /// How many deferred writes must be made before turns do their full work again.
    writes_owed: usize,
    pub shared: SharedOutput,
    /// The length of the latest read.
    read_len: usize,
    /// Empty buffers that no connection has borrowed.
    spare: Vec<Vec<u8>>,
    /// The total capacity of `spare`.
    spare_bytes: usize,
    /// The fewest buffers that were spare at once since [`Self::free_unused`] last ran. That many were never needed.
    fewest_spare: usize,
    /// Pays for every buffer, spare or lent, and for the copies in `shared`.
    charge: Charge,
    /// The memory that the buffers may grow to for messages. Replies and small buffers may exceed it.
    memory_share: usize,
    /// Bytes added since the last flush.
    added: usize,
    /// How many bytes may be added before publishers must give way to a flush.
    turn_limit: usize,
    /// A buffer has reached [`WORTH_WRITING`] since the last flush.
    has_full_buffer: bool,
    /// A buffer was refused memory in this turn. The pool's buffers are then the wrong sizes for the traffic, so they
    /// are freed as they come back.
    has_failed_to_grow: bool,
}

fn cost(buffer: &Vec<u8>) -> usize {
    if buffer.capacity() == 0 { 0 } else { buffer.capacity() + BUFFER_OVERHEAD }
}

impl OutputBuffers {
    pub fn new(memory_share: usize, steps_per_slice: usize, account: &Account) -> Self {
        Self {
            dirty: Vec::new(),
            next_dirty: Vec::new(),
            deferred: VecDeque::new(),
            most_writes: (2 * steps_per_slice).div_ceil(steps::WRITE),
            added_while_deferred: 0,
            writes_owed: 0,
            shared: SharedOutput::new(memory_share),
            read_len: 0,
            spare: Vec::new(),
            spare_bytes: 0,
            fewest_spare: 0,
            charge: account.charge(0),
            memory_share,
            added: 0,
            turn_limit: (memory_share / 4).min(4 << 20),
            has_full_buffer: false,
            has_failed_to_grow: false,
        }
    }

    /// Whether stalled clients hold so much memory in their buffers that replies must be kept small.
    #[inline]
    pub fn is_overdrawn(&self) -> bool {
        self.charge.bytes() > 2 * self.memory_share
    }

    /// Whether there should be a flush before any more messages are routed.
    #[inline]
    pub fn is_turn_spent(&self) -> bool {
        self.added >= self.turn_limit
    }

    /// How many more bytes may be added before a flush is due.
    #[inline]
    pub fn bytes_left_in_turn(&self) -> usize {
        self.turn_limit.saturating_sub(self.added)
    }

    #[inline]
    pub fn wants_flush(&self) -> bool {
        self.has_full_buffer || self.is_turn_spent() || self.shared.waiting_len() >= WORTH_WRITING
    }

    /// Counts work other than filling a buffer towards the turn, as if it had added this many bytes.
    #[inline]
    pub fn count_work(&mut self, bytes: usize) {
        self.added = self.added.saturating_add(bytes);
    }

    #[inline]
    pub fn mark_dirty(&mut self, id: ConnectionId, output: &mut Output) {
        if !output.is_dirty {
            output.is_dirty = true;
            self.dirty.push(id);
        }
    }

    /// Counts `len` bytes that were added to a connection's output, and has the next flush write them.
    #[inline]
    pub fn count_added(&mut self, id: ConnectionId, output: &mut Output, len: usize) {
        self.count_work(len);
        self.has_full_buffer |= output.bytes.len() >= WORTH_WRITING;
        self.mark_dirty(id, output);
    }

    /// Has packets at QoS 0 written to their recipients from the shard's buffers, if that saves copies.
    ///
    /// Packets for many recipients are copied once, because a write that is deferred outlives the read buffer.
    #[inline]
    pub fn share(&mut self, verbatim: &mut Verbatim<'_>, recipients: usize, account: &Account) {
        let packets = verbatim.packets;
        if verbatim.qos != QoS::AtMostOnce {
            return;
        }
        if recipients >= MIN_RECIPIENTS_TO_SHARE {
            let others = self.charge.bytes() - cost(&self.shared.copies);
            verbatim.shared_at = Some(self.shared.copy(packets));
            self.charge.resize(others + cost(&self.shared.copies), account);
        } else if !self.has_deferred() && self.read_len >= MIN_READ_TO_SHARE {
            verbatim.shared_at = self.shared.keep_in_read_buffer(packets);
        }
    }

    /// Says that the packets of a read of `len` bytes are about to be handled.
    #[inline]
    pub fn set_read_len(&mut self, len: usize) {
        self.read_len = len;
    }

    /// Copies a connection's packets from the shared output into its own buffer, so that more can follow them, or so that they
    /// outlive the flush.
    #[inline]
    pub fn unshare(&mut self, output: &mut Output, account: &Account) {
        if !output.shared_range.is_empty() {
            let range = std::mem::take(&mut output.shared_range);
            if !self.try_grow(&mut output.bytes, range.len(), account) {
                self.resize(&mut output.bytes, range.len(), account);
            }
            output.bytes.extend_from_slice(self.shared.get(&range));
        }
    }

    /// Makes room for a message of `len` bytes, if the limits allow.
    #[inline]
    pub fn try_reserve(&mut self, output: &mut Output, len: usize, account: &Account) -> bool {
        self.unshare(output, account);
        output.bytes.capacity() - output.bytes.len() >= len || self.try_grow(&mut output.bytes, len, account)
    }

    /// Makes room for a reply, whatever the limits. Replies are bounded by how much is read.
    #[inline]
    pub fn reserve(&mut self, output: &mut Output, len: usize, account: &Account) {
        if !self.try_reserve(output, len, account) {
            // The buffer still grows by a factor, or each of a run of replies would reallocate it.
            let capacity = output.bytes.len() + len.max(output.bytes.len() / 8);
            self.resize(&mut output.bytes, capacity, account);
        }
    }

    /// Makes room for `len` more bytes if the limits allow. If they do not, the turn counts as spent, so that a flush
    /// frees buffers.
    fn try_grow(&mut self, buffer: &mut Vec<u8>, len: usize, account: &Account) -> bool {
        if buffer.capacity() == 0
            && let Some(spare) = self.spare.pop()
        {
            self.spare_bytes -= spare.capacity();
            self.fewest_spare = self.fewest_spare.min(self.spare.len());
            *buffer = spare;
        }
        let needed = buffer.len() + len;
        if needed <= buffer.capacity() {
            return true;
        }
        let capacity = needed.next_power_of_two().max(MIN_CAPACITY);
        let growth = capacity - buffer.capacity();
        let is_allowed = match capacity {
            _ if capacity > MAX_FILL => false,
            ..=SMALL_FILL => account.has_room(growth, Tier::Client),
            _ => self.charge.bytes() + growth <= self.memory_share && account.has_room(growth, Tier::InTransit),
        };
        if is_allowed {
            self.resize(buffer, capacity, account);
        } else {
            self.has_failed_to_grow |= capacity <= MAX_FILL;
            self.count_work(self.turn_limit);
        }
        is_allowed
    }

    fn resize(&mut self, buffer: &mut Vec<u8>, capacity: usize, account: &Account) {
        let others = self.charge.bytes() - cost(buffer);
        buffer.reserve_exact(capacity - buffer.len());
        buffer.shrink_to(capacity);
        self.charge.resize(others + cost(buffer), account);
    }

    /// Shrinks a stalled client's buffer to the bytes that are in it.
    pub fn shrink(&mut self, output: &mut Output, account: &Account) {
        let len = output.bytes.len();
        if output.bytes.capacity() > 2 * len.max(MIN_CAPACITY) {
            self.resize(&mut output.bytes, len, account);
        }
    }

    /// Takes a buffer back as a spare, or frees it.
    #[inline]
    pub fn recycle(&mut self, mut buffer: Vec<u8>) {
        let capacity = buffer.capacity();
        if (1..=MAX_FILL).contains(&capacity)
            && !self.has_failed_to_grow
            && self.spare_bytes + capacity <= 3 * self.turn_limit
        {
            buffer.clear();
            self.spare_bytes += capacity;
            self.spare.push(buffer);
        } else {
            self.charge.shrink(cost(&buffer));
        }
    }

    #[inline]
    pub fn most_writes(&self) -> usize {
        self.most_writes
    }

    /// Whether more connections have output than one flush should write to.
    #[inline]
    pub fn has_too_many_writes(&self) -> bool {
        self.dirty.len() > self.most_writes || self.has_deferred()
    }

    #[inline]
    pub fn has_deferred(&self) -> bool {
        !self.deferred.is_empty()
    }

    /// Whether the deferred writes hold so many bytes that they must come before any large work.
    #[inline]
    pub fn owes_writes(&self) -> bool {
        self.writes_owed > 0
    }

    /// Leaves the write of a connection that the caller has taken out of `dirty` for a later turn.
    pub fn defer(&mut self, id: ConnectionId, output: &mut Output, account: &Account) {
        if SharedOutput::is_in_read_buffer(&output.shared_range) {
            self.unshare(output, account);
        }
        self.deferred.push_back(id);
    }

    /// Empties the shared output after a flush. The copies stay for the deferred writes while they are small. After that,
    /// `unshare` must call [`Self::unshare`] for each deferred connection that it is given.
    #[inline]
    pub fn release_shared(&mut self, mut unshare: impl FnMut(&mut Self, ConnectionId)) {
        self.shared.release_read_buffer();
        if self.has_deferred() && self.shared.copies.len() <= MAX_FILL {
            return;
        }
        for at in 0..self.deferred.len() {
            unshare(self, self.deferred[at]);
        }
        self.shared.copies.clear();
    }

    /// Has the next flush make as many of the deferred writes as it should. Returns whether there were any.
    #[inline]
    pub fn resume_deferred(&mut self) -> bool {
        if !self.has_deferred() {
            return false;
        }
        let count = self.deferred.len().min(self.most_writes);
        self.dirty.extend(self.deferred.drain(..count));
        self.writes_owed = self.writes_owed.saturating_sub(count);
        if self.deferred.is_empty() || self.added_while_deferred >= self.turn_limit {
            (self.writes_owed, self.added_while_deferred) = (self.deferred.len(), 0);
        }
        true
    }

    /// The bytes and other work that have been counted since the last flush began, up to the limit of a turn.
    #[inline]
    pub fn added(&self) -> usize {
        self.added.min(self.turn_limit)
    }

    /// Returns the connections to write to. Messages that are sent from queues during the flush get a turn limit of
    /// their own.
    pub fn begin_flush(&mut self) -> Vec<ConnectionId> {
        if self.has_deferred() && !self.owes_writes() {
            self.added_while_deferred += self.added();
        }
        self.added = 0;
        std::mem::replace(&mut self.dirty, std::mem::take(&mut self.next_dirty))
    }

    /// Takes back the list that [`Self::begin_flush`] returned, which must now be empty.
    pub fn end_flush(&mut self, emptied: Vec<ConnectionId>) {
        self.next_dirty = emptied;
        self.added = 0;
        self.has_full_buffer = false;
        self.has_failed_to_grow = false;
    }

    /// Whether [`Self::free_unused`] could have anything to free.
    pub fn has_spares(&self) -> bool {
        !self.spare.is_empty() || self.shared.copies.capacity() > 0
    }

    /// Frees the buffers that nobody has needed since the last call.
    pub fn free_unused(&mut self) {
        self.next_dirty = Vec::new();
        if self.shared.copies.is_empty() {
            self.charge.shrink(cost(&std::mem::take(&mut self.shared.copies)));
        }
        for buffer in self.spare.drain(..self.fewest_spare) {
            self.spare_bytes -= buffer.capacity();
            self.charge.shrink(cost(&buffer));
        }
        self.fewest_spare = self.spare.len();
        if self.spare.is_empty() {
            self.spare.shrink_to_fit();
            self.dirty.shrink_to_fit();
            self.deferred.shrink_to_fit();
        }
    }
}
