//! The bytes that a connection is owed. Everything that leaves the broker passes through here.
//!
//! The buffer always starts at a packet boundary: it is reset only once all of it is written. Messages
//! are added only while the socket takes them, so a stalled client holds one bufferful and its replies.

use std::io::IoSlice;

use weir_codec::{Header, PacketKind, Part};

use crate::Instant;
use crate::message::Message;

/// A PUBLISH whose long parts are written straight from the stored message.
pub struct Loan {
    pub message: Message,
    /// Where its packet starts in the buffer.
    pub start: usize,
    /// Where each part belongs in the buffer.
    pub gaps: [Option<(usize, Part)>; 3],
    /// When progress was last checked, and how much had been written.
    pub checkpoint: (Instant, usize),
}

impl Loan {
    fn gaps(&self) -> impl Iterator<Item = (usize, &[u8])> {
        self.gaps.iter().flatten().map(|(at, part)| (*at, self.message.part(*part)))
    }

    pub fn len(&self) -> usize {
        self.gaps().map(|(_, part)| part.len()).sum()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Flow {
    #[default]
    Open,
    /// The socket is full.
    Blocked,
    /// A write failed. What the client sent before it went may still be waiting to be read.
    Broken,
}

#[derive(Default)]
pub struct Output {
    pub bytes: Vec<u8>,
    pub loan: Option<Box<Loan>>,
    /// Counts the lent parts too.
    pub written: usize,
    pub flow: Flow,
    /// It is in [`super::Buffers::dirty`].
    pub is_listed: bool,
}

impl Output {
    /// Whether another message may be added.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.flow == Flow::Open && self.loan.is_none()
    }

    #[inline]
    pub fn unwritten(&self) -> usize {
        self.bytes.len() + self.loan.as_ref().map_or(0, |loan| loan.len()) - self.written
    }

    /// Offers everything unwritten to `write`, which says how much it took.
    #[inline]
    pub fn write<E>(&mut self, write: impl FnOnce(&[IoSlice<'_>]) -> Result<usize, E>) -> Result<usize, E> {
        let count = match &self.loan {
            None => write(&[IoSlice::new(&self.bytes[self.written..])])?,
            Some(loan) => {
                let mut slices = [IoSlice::new(&[]); 7];
                let mut from = 0;
                for (pair, (at, part)) in slices.chunks_exact_mut(2).zip(loan.gaps()) {
                    pair.copy_from_slice(&[IoSlice::new(&self.bytes[from..at]), IoSlice::new(part)]);
                    from = at;
                }
                slices[6] = IoSlice::new(&self.bytes[from..]);
                let mut unwritten = &mut slices[..];
                IoSlice::advance_slices(&mut unwritten, self.written);
                write(unwritten)?
            }
        };
        self.written += count;
        Ok(count)
    }

    /// The packets that have not been written whole.
    pub fn unwritten_packets(&self) -> impl Iterator<Item = Header> {
        let (mut at, mut end) = (0, 0);
        let packets = std::iter::from_fn(move || {
            let header = Header::decode(&self.bytes[at..]).ok()??;
            let lent = self.loan.as_ref().filter(|loan| loan.start == at).map_or(0, |loan| loan.len());
            at += header.packet_len() - lent;
            end += header.packet_len();
            Some((header, end))
        });
        packets.filter(|(_, end)| *end > self.written).map(|(header, _)| header)
    }

    /// How many messages would be lost with the connection. At QoS 1 and 2 the session still has them.
    pub fn unwritten_qos0(&self) -> usize {
        self.unwritten_packets().filter(|header| header.kind == PacketKind::Publish && header.flags & 6 == 0).count()
    }

    /// Empties it, and returns the buffer.
    #[inline]
    pub fn reset(&mut self) -> Vec<u8> {
        (self.loan, self.written) = (None, 0);
        std::mem::take(&mut self.bytes)
    }
}
