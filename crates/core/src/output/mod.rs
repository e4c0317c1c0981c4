//! The bytes that wait to be written to one connection. Everything that the broker sends passes through here.
//!
//! Messages are added only while the socket accepts bytes, so a stalled client holds one full buffer and its replies.
//! Three things keep the buffer from being a plain queue of bytes:
//!
//! - A *hold* makes the bytes behind it wait until the journal has committed an epoch, so that no acknowledgement
//!   leaves before its message is safe.
//! - A large PUBLISH is not copied in whole. Its long parts are written from the message ([`ZeroCopyPublish`]).
//! - Packets that many connections get alike, and long runs of packets, are written from buffers of the shard
//!   ([`Output::shared_range`]).
//!
//! The buffer always starts at the start of a packet, because it is only ever cut at its end or at a hold.

mod pool;
mod shared;
mod zero_copy;

use std::collections::VecDeque;
use std::io::IoSlice;
use std::ops::Range;

use weir_codec::{Header, PacketKind};

pub use pool::{MAX_FILL, OutputBuffers, SMALL_FILL};
pub use zero_copy::ZeroCopyPublish;

/// Once a connection has this many holds, a new one only makes the last wait for a later epoch.
const MAX_HOLDS: usize = 256;

/// Whether a connection can be written to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SocketState {
    #[default]
    Open,
    /// The socket is full, or the broker has suspended writing to it.
    Blocked,
    /// A write has failed. What the client sent before it went may still be waiting to be read.
    Broken,
}

/// One connection's unwritten packets.
#[derive(Default)]
pub struct Output {
    /// Encoded packets. The buffer is borrowed from [`OutputBuffers`], and returned once it has all been written.
    pub bytes: Vec<u8>,
    /// The connection's packets in the shard's shared output. While this is not empty, `bytes` is.
    pub shared_range: Range<u32>,
    pub zero_copy: Option<Box<ZeroCopyPublish>>,
    /// See [`Self::written`]. It fits, because an output has one large packet at most.
    written: u32,
    /// The holds in order: the position, counted as `written` is, from which bytes wait, and the epoch that they wait
    /// for.
    #[expect(clippy::box_collection, reason = "most connections never have one, and one word keeps them small")]
    holds: Option<Box<VecDeque<(usize, u64)>>>,
    pub socket: SocketState,
    /// The connection is in the list of those that the next flush writes to.
    pub is_dirty: bool,
    /// A SUBSCRIBE is partly handled. Messages wait for its SUBACK, as they do when it is handled at once.
    pub awaits_suback: bool,
}

impl Output {
    /// How many bytes have been written since the buffer was last cut, the parts of `zero_copy` included.
    #[inline]
    pub fn written(&self) -> usize {
        self.written as usize
    }

    /// Counts `count` more bytes as written.
    #[inline]
    pub fn advance(&mut self, count: usize) {
        self.written += count as u32;
    }

    /// Whether another message may be added.
    #[inline]
    pub fn accepts_messages(&self) -> bool {
        self.socket == SocketState::Open && self.zero_copy.is_none() && !self.awaits_suback
    }

    #[inline]
    pub fn unwritten(&self) -> usize {
        self.bytes.len() + self.zero_copy.as_ref().map_or(0, |publish| publish.len()) - self.written()
    }

    /// How many unwritten bytes come before the first hold.
    #[inline]
    pub fn sendable(&self) -> usize {
        self.holds
            .as_ref()
            .and_then(|holds| holds.front())
            .map_or_else(|| self.unwritten(), |(at, _)| at - self.written())
    }

    /// Whether any bytes, or any that are added now, wait for the journal.
    #[inline]
    pub fn is_held(&self) -> bool {
        self.holds.is_some()
    }

    /// Makes whatever is added from now on wait until the journal has committed `epoch`.
    #[inline]
    pub fn hold(&mut self, epoch: u64) {
        let end = self.written() + self.unwritten();
        let holds = self.holds.get_or_insert_default();
        if let Some((_, last)) = holds.get_mut(MAX_HOLDS - 1) {
            *last = epoch;
        } else if holds.back().is_none_or(|(_, last)| *last < epoch) {
            holds.push_back((end, epoch));
        }
    }

    /// Removes the holds for the epochs before `committed_epoch`, and returns whether there were any.
    pub fn release(&mut self, committed_epoch: u64) -> bool {
        let Some(holds) = &mut self.holds else { return false };
        let ended = holds.drain(..holds.partition_point(|(_, epoch)| *epoch < committed_epoch)).count();
        self.holds.take_if(|holds| holds.is_empty());
        ended > 0
    }

    /// Cuts the written bytes from the buffer. Everything up to the first hold must have been written.
    pub fn discard_written(&mut self) {
        // A zero-copy PUBLISH that has not been begun has positions in the buffer, which a cut would move.
        if self.zero_copy.as_ref().is_some_and(|publish| publish.start >= self.written()) {
            return;
        }
        let written = std::mem::take(&mut self.written) as usize;
        self.bytes.drain(..written - self.zero_copy.take().map_or(0, |publish| publish.len()));
        if let Some(holds) = &mut self.holds {
            for (at, _) in holds.iter_mut() {
                *at -= written;
            }
        }
    }

    /// Offers all bytes before the first hold to `write`, which returns how many it has written.
    #[inline]
    pub fn write<E>(&mut self, write: impl FnOnce(&[IoSlice<'_>]) -> Result<usize, E>) -> Result<usize, E> {
        let end = self.written() + self.sendable();
        let count = match self.zero_copy.as_ref().filter(|publish| publish.start < end) {
            None => write(&[IoSlice::new(&self.bytes[self.written()..end])])?,
            Some(publish) => {
                // Pieces of the buffer alternate with the three parts that were left out of it.
                let mut slices = [IoSlice::new(&[]); 7];
                let mut from = 0;
                for (pair, (at, part)) in slices.chunks_exact_mut(2).zip(publish.parts()) {
                    pair.copy_from_slice(&[IoSlice::new(&self.bytes[from..at]), IoSlice::new(part)]);
                    from = at;
                }
                slices[6] = IoSlice::new(&self.bytes[from..end - publish.len()]);
                let mut unwritten = &mut slices[..];
                IoSlice::advance_slices(&mut unwritten, self.written());
                write(unwritten)?
            }
        };
        self.advance(count);
        Ok(count)
    }

    /// The headers of the packets that have not been written whole.
    pub fn unwritten_packets(&self) -> impl Iterator<Item = Header> {
        // `at` is a position in the buffer. `end` is counted as `written` is, with the parts of `zero_copy`.
        let (mut at, mut end) = (0, 0);
        let packets = std::iter::from_fn(move || {
            let header = Header::decode(&self.bytes[at..]).ok()??;
            let left_out =
                self.zero_copy.as_ref().filter(|publish| publish.start == at).map_or(0, |publish| publish.len());
            at += header.packet_len() - left_out;
            end += header.packet_len();
            Some((header, end))
        });
        packets.filter(|(_, end)| *end > self.written()).map(|(header, _)| header)
    }

    /// How many messages would be lost with the connection. At QoS 1 and 2 the session accounts for them.
    pub fn unwritten_qos0(&self) -> usize {
        const QOS_BITS: u8 = 0b110;
        self.unwritten_packets()
            .filter(|header| header.kind == PacketKind::Publish && header.flags & QOS_BITS == 0)
            .count()
    }

    /// Empties the output, and returns its buffer for [`OutputBuffers::recycle`].
    #[inline]
    pub fn reset(&mut self) -> Vec<u8> {
        self.zero_copy = None;
        self.holds = None;
        self.written = 0;
        std::mem::take(&mut self.bytes)
    }
}
