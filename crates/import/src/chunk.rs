//! The bodies of chunks. Each starts with a C struct as it lay in memory, and strings follow.
//!
//! Fields of 16 and 32 bits are big-endian, and those of 64 are in the writer's own order. Every machine puts the
//! fields at the same offsets, but pads a struct's end differently, and some releases leave rubbish there:
//!
//! | Struct | Fields | On i386 | Elsewhere |
//! |---|---|---|---|
//! | Preamble | 10 | 12 | 16 |
//! | Client, version 6 | 20 | 20 | 24 |
//! | Subscription | 10 | 12 | 12 |
//!
//! The others have no padding. So strings are found from the end of a padded chunk, whatever wrote it.

use weir_codec::{Properties, PropertyId, Publish, Version};

pub const NEVER_EXPIRES: u32 = u32::MAX;
const MOST_PADDING: usize = 6;

struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.take(N)?.try_into().ok()
    }

    fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    fn u16(&mut self) -> Option<u16> {
        self.array().map(u16::from_be_bytes)
    }

    fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_be_bytes)
    }

    fn id(&mut self, is_big_endian: bool) -> Option<u64> {
        self.array().map(if is_big_endian { u64::from_be_bytes } else { u64::from_le_bytes })
    }

    /// Seconds since 1970, or `None` within for a time that is unset or has overflowed a 32-bit `time_t`.
    /// In the wrong byte order it would be absurdly large.
    fn time(&mut self) -> Option<Option<u64>> {
        let bytes = self.array()?;
        let (little, big) = (i64::from_le_bytes(bytes), i64::from_be_bytes(bytes));
        let time = if big.unsigned_abs() < little.unsigned_abs() { big } else { little };
        Some((time > 0).then_some(time as u64))
    }

    /// The two strings that follow the padding.
    fn last_strings(mut self, first: u16, second: u16) -> Option<(&'a [u8], &'a [u8])> {
        let padding = self.0.len().checked_sub(usize::from(first) + usize::from(second))?;
        self.take(padding).filter(|_| padding <= MOST_PADDING && padding.is_multiple_of(2))?;
        self.0.split_at_checked(first.into())
    }
}

pub struct Preamble {
    /// A guess, which only puts message ids in order. A wrong one costs space, as queues then share fewer messages.
    pub is_big_endian: bool,
}

impl Preamble {
    pub fn decode(body: &[u8]) -> Option<Self> {
        let mut fields = Fields(body);
        let (last_id, [_is_clean_stop, id_width]) = (fields.array()?, fields.array()?);
        fields.last_strings(0, 0).filter(|_| id_width == 8)?;
        Some(Self { is_big_endian: u64::from_be_bytes(last_id) < u64::from_le_bytes(last_id) })
    }
}

pub struct Client<'a> {
    pub expires: Option<u64>,
    pub expiry_secs: u32,
    pub last_id: u16,
    pub port: u16,
    pub id: &'a [u8],
    pub username: &'a [u8],
}

impl<'a> Client<'a> {
    pub fn decode(body: &'a [u8], version: u32) -> Option<Self> {
        let mut fields = Fields(body);
        let (expires, expiry_secs, last_id, id_len) = (fields.time()?, fields.u32()?, fields.u16()?, fields.u16()?);
        let (port, username_len) = if version == 5 { (0, 0) } else { (fields.u16()?, fields.u16()?) };
        let (id, username) = fields.last_strings(id_len, username_len)?;
        // Mosquitto 2.0 gives a bridge's own session no interval and no listener, and keeps it for good.
        let expiry_secs = if (expiry_secs, port) == (0, 0) { NEVER_EXPIRES } else { expiry_secs };
        Some(Self { expires, expiry_secs, last_id, port, id, username })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// From the client, and waiting for its PUBREL.
    Held,
    Queued,
    /// The client may have seen its packet identifier.
    Sent,
    /// Only PUBREL is owed.
    Received,
}

/// A message's place in one session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    pub message: u64,
    pub packet_id: u16,
    pub qos: u8,
    pub stage: Stage,
    pub retain: bool,
    /// 0 for none.
    pub subscription_id: u32,
}

impl Entry {
    pub fn decode(body: &[u8], is_big_endian: bool) -> Option<(Self, &[u8])> {
        const RESEND_PUBREL: u8 = 6;
        const AWAITS_PUBCOMP: u8 = 9;
        const QUEUED: u8 = 11;
        let mut fields = Fields(body);
        let (message, packet_id, id_len) = (fields.id(is_big_endian)?, fields.u16()?, fields.u16()?);
        let [qos, state, retain_and_dup, direction] = fields.array()?;
        let stage = match (direction, qos, state) {
            (2.., ..) | (_, 3.., _) | (.., 12..) => return None,
            (0, ..) => Stage::Held,
            (_, 0, _) | (.., QUEUED) => Stage::Queued,
            (_, 2, RESEND_PUBREL | AWAITS_PUBCOMP) => Stage::Received,
            _ => Stage::Sent,
        };
        let client_id = fields.take(id_len.into())?;
        let subscription_id = with_properties(fields.0, |it| it.number(PropertyId::SubscriptionId).unwrap_or(0))?;
        Some((Self { message, packet_id, qos, stage, retain: retain_and_dup >> 4 != 0, subscription_id }, client_id))
    }

    pub fn is_outgoing_exchange(self) -> bool {
        matches!(self.stage, Stage::Sent | Stage::Received)
    }
}

/// Checks a list that starts with its length, or is absent, by the rules for a PUBLISH.
pub fn with_properties<T>(list: &[u8], look: impl FnOnce(Properties<'_>) -> T) -> Option<T> {
    if list.is_empty() {
        return Some(look(Properties::default()));
    }
    let body = [b"\0\x01t", list].concat();
    let publish = Publish::decode(0, &body, Version::V5).ok()?;
    publish.payload.is_empty().then(|| look(publish.properties))
}

pub struct Subscription<'a> {
    pub id: u32,
    /// As in SUBSCRIBE.
    pub options: u8,
    pub client_id: &'a [u8],
    pub filter: &'a [u8],
}

impl<'a> Subscription<'a> {
    pub fn decode(body: &'a [u8]) -> Option<Self> {
        let mut fields = Fields(body);
        let (id, id_len, filter_len, [qos, options]) = (fields.u32()?, fields.u16()?, fields.u16()?, fields.array()?);
        let (client_id, filter) = fields.last_strings(id_len, filter_len)?;
        Some(Self { id, options: qos | options, client_id, filter })
    }
}

pub fn retained(body: &[u8], is_big_endian: bool) -> Option<u64> {
    Fields(body).id(is_big_endian).filter(|_| body.len() == 8)
}

#[derive(Clone, Copy)]
pub struct MessageHead {
    pub id: u64,
    pub expires: Option<u64>,
    pub port: u16,
    pub qos: u8,
    /// Of the publisher's id, its user name, the topic and the payload.
    lens: [u32; 4],
}

pub struct Message<'a> {
    pub client_id: &'a [u8],
    pub username: &'a [u8],
    pub topic: &'a [u8],
    pub payload: &'a [u8],
    pub properties: &'a [u8],
}

impl MessageHead {
    pub const LEN: usize = 32;

    pub fn decode(bytes: &[u8], body_len: u32, is_big_endian: bool) -> Option<Self> {
        let mut fields = Fields(bytes);
        let (id, expires, payload_len) = (fields.id(is_big_endian)?, fields.time()?, fields.u32()?);
        let _publishers_packet_id = fields.u16()?;
        let lens = [fields.u16()?.into(), fields.u16()?.into(), fields.u16()?.into(), payload_len];
        let (port, [qos, _retain]) = (fields.u16()?, fields.array()?);
        let least = Self::LEN as u64 + lens.into_iter().map(u64::from).sum::<u64>();
        (qos <= 2 && least <= body_len.into()).then_some(Self { id, expires, port, qos, lens })
    }

    /// Of a body of this length.
    pub fn properties_len(self, body_len: u32) -> u32 {
        body_len - Self::LEN as u32 - self.lens.iter().sum::<u32>()
    }

    pub fn split(self, body: &[u8]) -> Message<'_> {
        let mut fields = Fields(&body[Self::LEN..]);
        let [client_id, username, topic, payload] =
            self.lens.map(|len| fields.take(len as usize).expect("decoding checked the lengths against the body's"));
        Message { client_id, username, topic, payload, properties: fields.0 }
    }
}
