//! The fixed header, which says what a packet is and where it ends (MQTT 5 §2.1).

use std::fmt;

use crate::wire::{Reader, varint_len};
use crate::{AckKind, Error, Version};

/// The longest packet that a fixed header can describe.
pub const MAX_PACKET_BYTES: usize = 5 + 0x0fff_ffff;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PacketKind {
    Connect = 1,
    ConnAck,
    Publish,
    PubAck,
    PubRec,
    PubRel,
    PubComp,
    Subscribe,
    SubAck,
    Unsubscribe,
    UnsubAck,
    PingReq,
    PingResp,
    Disconnect,
    Auth,
}

impl PacketKind {
    #[inline]
    pub fn from_first_byte(first: u8) -> Result<Self, Error> {
        Ok(match first >> 4 {
            1 => Self::Connect,
            2 => Self::ConnAck,
            3 => Self::Publish,
            4 => Self::PubAck,
            5 => Self::PubRec,
            6 => Self::PubRel,
            7 => Self::PubComp,
            8 => Self::Subscribe,
            9 => Self::SubAck,
            10 => Self::Unsubscribe,
            11 => Self::UnsubAck,
            12 => Self::PingReq,
            13 => Self::PingResp,
            14 => Self::Disconnect,
            15 => Self::Auth,
            _ => return Err(Error::ReservedType),
        })
    }

    #[inline]
    pub fn ack_kind(self) -> Option<AckKind> {
        match self {
            Self::PubAck => Some(AckKind::PubAck),
            Self::PubRec => Some(AckKind::PubRec),
            Self::PubRel => Some(AckKind::PubRel),
            Self::PubComp => Some(AckKind::PubComp),
            _ => None,
        }
    }

    /// The type with the flags that [MQTT-2.1.3-1] reserves for it.
    #[inline]
    pub(crate) fn first_byte(self) -> u8 {
        let flags = if matches!(self, Self::PubRel | Self::Subscribe | Self::Unsubscribe) { 2 } else { 0 };
        (self as u8) << 4 | flags
    }
}

impl fmt::Display for PacketKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_uppercase())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub kind: PacketKind,
    /// The low four bits of the first byte.
    pub flags: u8,
    pub header_len: u8,
    /// The peer's claim. The body may not have arrived.
    pub body_len: u32,
}

impl Header {
    /// Reads the header at the start of `bytes`, or returns `None` if more must arrive first.
    #[inline]
    pub fn decode(bytes: &[u8]) -> Result<Option<Self>, Error> {
        match *bytes {
            // Most packets are a short PUBLISH or its acknowledgement.
            [first @ 0x30..0x80, len @ 0..0x80, ..] => {
                let kind = PacketKind::from_first_byte(first)?;
                Ok(Some(Self { kind, flags: first & 0x0f, header_len: 2, body_len: len.into() }))
            }
            _ => Self::decode_any(bytes),
        }
    }

    fn decode_any(bytes: &[u8]) -> Result<Option<Self>, Error> {
        let Some((&first, rest)) = bytes.split_first() else { return Ok(None) };
        let kind = PacketKind::from_first_byte(first)?;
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

    /// Whether its length is not padded, which MQTT 5 forbids [MQTT-1.5.5-1].
    #[inline]
    pub fn is_shortest(self) -> bool {
        usize::from(self.header_len) == 1 + varint_len(self.body_len as usize)
    }

    /// The body of this header's packet, if `bytes` holds all of it.
    #[inline]
    pub fn body(self, bytes: &[u8]) -> Option<&[u8]> {
        bytes.get(self.header_len.into()..self.packet_len())
    }

    #[inline]
    pub fn check_flags(self, version: Version) -> Result<(), Error> {
        let reserved = self.kind.first_byte() & 0x0f;
        // MQTT 3.1 sets DUP on any packet that it repeats, and leaves the flags of CONNECT unused.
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
