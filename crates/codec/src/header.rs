//! The fixed header, which says what a packet is and where it ends (MQTT 5 §2.1).

use crate::wire::{Reader, varint_len};
use crate::{Error, PacketKind, Version};

/// The longest packet that a fixed header can describe.
pub const MAX_PACKET_BYTES: usize = 5 + 0x0fff_ffff;

/// A packet's fixed header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub kind: PacketKind,
    /// The low four bits of the first byte.
    pub flags: u8,
    /// The length of the fixed header itself, from 2 to 5 bytes.
    pub header_len: u8,
    /// The Remaining Length as the sender gave it. The body may not have arrived, so nothing should be allocated on the
    /// strength of this alone.
    pub body_len: u32,
}

impl Header {
    /// Reads the header at the start of `bytes`, or returns `None` if more must arrive first.
    #[inline(always)]
    pub fn decode(bytes: &[u8]) -> Result<Option<Self>, Error> {
        match *bytes {
            // Most packets are a short PUBLISH or its acknowledgement.
            [first @ 0x30..0x80, len @ 0..0x80, ..] => {
                let kind = PacketKind::from_first_byte(first).ok_or(Error::ReservedType)?;
                Ok(Some(Self { kind, flags: first & 0x0f, header_len: 2, body_len: len.into() }))
            }
            [first @ 0x30..0x40, low @ 0x80..=0xff, high @ 0..0x80, ..] => {
                let body_len = u32::from(low & 0x7f) | u32::from(high) << 7;
                Ok(Some(Self { kind: PacketKind::Publish, flags: first & 0x0f, header_len: 3, body_len }))
            }
            _ => Self::decode_any(bytes),
        }
    }

    /// Decodes any header, without the shortcut for short packets.
    fn decode_any(bytes: &[u8]) -> Result<Option<Self>, Error> {
        let Some((&first, rest)) = bytes.split_first() else { return Ok(None) };
        let kind = PacketKind::from_first_byte(first).ok_or(Error::ReservedType)?;
        let mut reader = Reader(rest);
        let body_len = match reader.padded_varint() {
            Ok(len) => len,
            Err(Error::Truncated) => return Ok(None),
            Err(_) => return Err(Error::LengthOverflow),
        };
        if matches!(kind, PacketKind::PingReq | PacketKind::PingResp) && body_len != 0 {
            return Err(Error::ImpossibleLength(kind));
        }
        Ok(Some(Self { kind, flags: first & 0x0f, header_len: (bytes.len() - reader.0.len()) as u8, body_len }))
    }

    #[inline]
    pub fn packet_len(self) -> usize {
        usize::from(self.header_len) + self.body_len as usize
    }

    /// Whether the Remaining Length is encoded in as few bytes as possible, as MQTT 5 requires [MQTT-1.5.5-1].
    #[inline]
    pub fn is_shortest(self) -> bool {
        usize::from(self.header_len) == 1 + varint_len(self.body_len as usize)
    }

    /// The body of this header's packet, if `bytes` holds all of it.
    #[inline]
    pub fn body(self, bytes: &[u8]) -> Option<&[u8]> {
        bytes.get(self.header_len.into()..self.packet_len())
    }

    /// Fails unless the flags are the ones reserved for the packet's type [MQTT-2.1.3-1]. Those of a PUBLISH are
    /// checked when it is decoded.
    #[inline]
    pub fn check_flags(self, version: Version) -> Result<(), Error> {
        let reserved = self.kind.first_byte() & 0x0f;
        // MQTT 3.1 sets DUP on any packet that it retransmits, and leaves the flags of CONNECT unused.
        let ignored = match (version, self.kind) {
            (Version::V31, PacketKind::Connect) => 0x0f,
            (Version::V31, _) => 0x08,
            _ => 0,
        };
        if self.kind == PacketKind::Publish || self.flags & !ignored == reserved {
            Ok(())
        } else {
            Err(Error::ReservedFlags)
        }
    }
}
