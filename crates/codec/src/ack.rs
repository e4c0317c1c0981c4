//! The packets that are little more than a reason code: the four acknowledgements of a PUBLISH
//! (MQTT 5 §3.4–§3.7), DISCONNECT (§3.14) and AUTH (§3.15).

use crate::property_id::PropertyOwner;
use crate::wire::{Reader, put_packet, put_u16};
use crate::{AckKind, Error, PacketId, PacketKind, Properties, Reason, Version};

/// Whether the specification lists this reason code for this kind of acknowledgement.
#[inline]
fn is_allowed(kind: AckKind, reason: Reason) -> bool {
    match kind {
        AckKind::PubAck | AckKind::PubRec => {
            matches!(reason.0, 0x00 | 0x10 | 0x80 | 0x83 | 0x87 | 0x90 | 0x91 | 0x97 | 0x99)
        }
        AckKind::PubRel | AckKind::PubComp => matches!(reason.0, 0x00 | 0x92),
    }
}

/// A PUBACK, PUBREC, PUBREL or PUBCOMP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ack<'a> {
    pub kind: AckKind,
    pub packet_id: PacketId,
    pub status: ReasonAndProperties<'a>,
}

impl<'a> Ack<'a> {
    /// The longest that an encoded acknowledgement without properties can be.
    pub const MAX_LEN_WITHOUT_PROPERTIES: usize = 5;

    /// The length of an acknowledgement that has only its packet identifier.
    pub const SHORTEST_LEN: usize = 4;

    /// Decodes the packet that `bytes` starts with, if it is a valid acknowledgement of [`Self::SHORTEST_LEN`]. That form
    /// is the same in every version, and nearly all acknowledgements have it.
    #[inline]
    pub fn decode_shortest(bytes: &[u8]) -> Option<Self> {
        let [first, 2, high, low, ..] = *bytes else { return None };
        let kinds = [AckKind::PubAck, AckKind::PubRec, AckKind::PubRel, AckKind::PubComp];
        let kind = kinds.into_iter().find(|kind| kind.packet_kind().first_byte() == first)?;
        Some(Self::new(kind, PacketId::new(u16::from_be_bytes([high, low]))?, Reason::SUCCESS))
    }

    #[inline]
    pub fn new(kind: AckKind, packet_id: PacketId, reason: Reason) -> Self {
        Self { kind, packet_id, status: ReasonAndProperties::new(reason) }
    }

    #[inline]
    pub fn decode(kind: AckKind, body: &'a [u8], version: Version) -> Result<Self, Error> {
        let mut reader = Reader(body);
        let packet_id = reader.packet_id()?;
        let status = ReasonAndProperties::decode(kind.packet_kind(), reader.0, version)?;
        if !is_allowed(kind, status.reason) {
            return Err(Error::InvalidReason(status.reason.0));
        }
        Ok(Self { kind, packet_id, status })
    }

    #[inline]
    pub fn encode(&self, version: Version, out: &mut Vec<u8>) {
        let first = self.kind.packet_kind().first_byte();
        if self.status.is_implied(version) {
            let [high, low] = self.packet_id.get().to_be_bytes();
            return out.extend_from_slice(&[first, 2, high, low]);
        }
        self.encode_long(first, version, out);
    }

    /// Encodes the form that has a reason code. It is kept out of line, so that the usual form stays small.
    fn encode_long(&self, first: u8, version: Version, out: &mut Vec<u8>) {
        put_packet(out, first, |out| {
            put_u16(out, self.packet_id.get());
            self.status.encode_fields(version, out);
        });
    }
}

/// The reason code and properties that end an acknowledgement, a DISCONNECT or an AUTH. Either may be left off the
/// packet, and MQTT 3 has neither.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReasonAndProperties<'a> {
    pub reason: Reason,
    pub properties: Properties<'a>,
}

impl<'a> ReasonAndProperties<'a> {
    #[inline]
    pub fn new(reason: Reason) -> Self {
        Self { reason, properties: Properties::default() }
    }

    #[inline]
    pub(crate) fn decode(kind: PacketKind, bytes: &'a [u8], version: Version) -> Result<Self, Error> {
        let mut reader = Reader(bytes);
        let mut status = Self::default();
        if version.is_5() && !reader.is_empty() {
            status.reason = Reason(reader.u8()?);
            if !reader.is_empty() {
                status.properties = Properties::decode(&mut reader, version, PropertyOwner::of(kind))?;
            }
        }
        reader.finish()?;
        Ok(status)
    }

    /// Whether both fields can be left off the packet.
    #[inline]
    fn is_implied(&self, version: Version) -> bool {
        !version.is_5() || (self.reason == Reason::SUCCESS && self.properties.is_empty())
    }

    pub(crate) fn encode_fields(&self, version: Version, out: &mut Vec<u8>) {
        if !self.is_implied(version) {
            out.push(self.reason.0);
            if !self.properties.is_empty() {
                self.properties.encode(version, out);
            }
        }
    }
}
