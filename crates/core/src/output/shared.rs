//! The bytes that connections are written to from, without a copy in their own buffers: the shard's read buffer, and one
//! copy of the packets that many connections get alike.
//!
//! A *position* counts through the read buffer, and then on through the copies.

use std::ops::Range;
use std::sync::Arc;

/// The read buffer has room for the packets that wait in it, the start of a packet from an earlier read, and one read.
const READ_BUFFER_LEN: usize = 256 << 10;
/// A shard with less memory than this for its output has a read buffer of half the length. The buffer is not charged.
const MIN_SHARE_FOR_WHOLE_BUFFER: usize = 1 << 20;
/// Packets wait in the read buffer only if they leave this much of it for further reads.
const MIN_FREE: usize = 4 << 10;
/// The position of the first copy. It leaves a gap behind the read buffer, so that no range can span both.
const COPIES_START: usize = READ_BUFFER_LEN + 1;

pub struct SharedOutput {
    /// It is behind an `Arc`, so that its packets can be handled while the rest of the shard's state changes.
    read_buffer: Arc<Vec<u8>>,
    /// The read buffer has packets up to here that wait for the next flush.
    waiting_end: usize,
    /// Where the latest read began.
    read_start: usize,
    pub(super) copies: Vec<u8>,
}

/// The bytes of the latest read.
pub struct ReadBytes(Arc<Vec<u8>>, Range<usize>);

impl std::ops::Deref for ReadBytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0[self.1.clone()]
    }
}

impl SharedOutput {
    pub fn new(memory_share: usize) -> Self {
        let len = if memory_share < MIN_SHARE_FOR_WHOLE_BUFFER { READ_BUFFER_LEN / 2 } else { READ_BUFFER_LEN };
        Self { read_buffer: Arc::new(vec![0; len]), waiting_end: 0, read_start: 0, copies: Vec::new() }
    }

    /// Room for a read of up to `limit` bytes. If possible, `gap` bytes before it are left free for
    /// [`Self::read_behind`].
    #[inline]
    pub fn room_to_read(&mut self, gap: usize, limit: usize) -> &mut [u8] {
        let len = self.read_buffer.len();
        let has_room_for_gap = self.waiting_end + gap + MIN_FREE <= len;
        let start = self.waiting_end + if has_room_for_gap { gap } else { 0 };
        self.read_start = start;
        &mut self.read_buffer_mut()[start..len.min(start + limit)]
    }

    #[inline]
    fn read_buffer_mut(&mut self) -> &mut [u8] {
        Arc::get_mut(&mut self.read_buffer).expect("the bytes of a read are let go before the next read")
    }

    /// The `len` bytes that have been read into [`Self::room_to_read`].
    #[inline]
    pub fn read(&self, len: usize) -> ReadBytes {
        ReadBytes(Arc::clone(&self.read_buffer), self.read_start..self.read_start + len)
    }

    /// Like [`Self::read`], with a copy of `earlier` before the bytes. `None` if no gap was left for that.
    #[inline]
    pub fn read_behind(&mut self, earlier: &[u8], len: usize) -> Option<ReadBytes> {
        let start = self.read_start.checked_sub(earlier.len()).filter(|start| *start >= self.waiting_end)?;
        self.read_buffer_mut()[start..][..earlier.len()].copy_from_slice(earlier);
        Some(ReadBytes(Arc::clone(&self.read_buffer), start..self.read_start + len))
    }

    /// Keeps `packets` where they are until the next flush, and returns their position. `None` if they are not in the
    /// read buffer, or leave too little of it.
    #[inline]
    pub(super) fn keep_in_read_buffer(&mut self, packets: &[u8]) -> Option<u32> {
        let start = packets.as_ptr().addr().checked_sub(self.read_buffer.as_ptr().addr())?;
        if start + packets.len() + MIN_FREE > self.read_buffer.len() {
            return None;
        }
        self.waiting_end = self.waiting_end.max(start + packets.len());
        Some(start as u32)
    }

    /// Copies `packets`, and returns the position of the copy.
    #[inline]
    pub(super) fn copy(&mut self, packets: &[u8]) -> u32 {
        let position = COPIES_START + self.copies.len();
        self.copies.extend_from_slice(packets);
        position as u32
    }

    /// How much of the read buffer is taken until the next flush.
    #[inline]
    pub(super) fn waiting_len(&self) -> usize {
        self.waiting_end
    }

    /// Frees the read buffer for the next read. No connection may have a range in it.
    #[inline]
    pub(super) fn release_read_buffer(&mut self) {
        self.waiting_end = 0;
    }

    #[inline]
    pub(super) fn is_in_read_buffer(range: &Range<u32>) -> bool {
        (range.start as usize) < COPIES_START
    }

    #[inline]
    pub fn get(&self, range: &Range<u32>) -> &[u8] {
        let (start, end) = (range.start as usize, range.end as usize);
        if Self::is_in_read_buffer(range) {
            &self.read_buffer[start..end]
        } else {
            &self.copies[start - COPIES_START..end - COPIES_START]
        }
    }
}
