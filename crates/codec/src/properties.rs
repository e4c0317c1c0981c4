//! MQTT 5 properties (§2.2.2). They stay encoded, so that forwarding them is a copy.

use crate::wire::{Reader, check_text, check_text_bytes, put_binary, put_u16, put_varint};
use crate::{Error, PacketKind, TopicName, Version};

/// Where properties stand: a bit for each packet type, and bit 0 for a will.
#[derive(Clone, Copy)]
pub(crate) struct Place(u16);

impl Place {
    pub const WILL: Self = Self(1);

    pub const fn of(kind: PacketKind) -> Self {
        Self(1 << kind as u16)
    }
}

const CONNECT: u16 = Place::of(PacketKind::Connect).0;
const CONNACK: u16 = Place::of(PacketKind::ConnAck).0;
const PUBLISH: u16 = Place::of(PacketKind::Publish).0;
const SUBSCRIBE: u16 = Place::of(PacketKind::Subscribe).0;
const UNSUBSCRIBE: u16 = Place::of(PacketKind::Unsubscribe).0;
const DISCONNECT: u16 = Place::of(PacketKind::Disconnect).0;
const AUTH: u16 = Place::of(PacketKind::Auth).0;
const WILL: u16 = Place::WILL.0;
const REPLIES: u16 = !(CONNECT | PUBLISH | SUBSCRIBE | UNSUBSCRIBE | WILL);

#[derive(Clone, Copy)]
enum Type {
    /// Every one-byte property is 0 or 1.
    Flag,
    U16,
    U32,
    Varint,
    Text,
    Binary,
    Pair,
}

macro_rules! properties {
    ($($name:ident = $code:literal, $type:ident, $places:expr;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum PropertyId {
            $($name = $code,)*
        }

        impl PropertyId {
            fn from_code(code: u32) -> Result<Self, Error> {
                match code {
                    $($code => Ok(Self::$name),)*
                    _ => Err(Error::UnknownProperty(code)),
                }
            }

            fn definition(self) -> (Type, u16) {
                match self {
                    $(Self::$name => (Type::$type, $places),)*
                }
            }
        }
    };
}

properties! {
    PayloadFormat = 0x01, Flag, PUBLISH | WILL;
    MessageExpiry = 0x02, U32, PUBLISH | WILL;
    ContentType = 0x03, Text, PUBLISH | WILL;
    ResponseTopic = 0x08, Text, PUBLISH | WILL;
    CorrelationData = 0x09, Binary, PUBLISH | WILL;
    SubscriptionId = 0x0b, Varint, PUBLISH | SUBSCRIBE;
    SessionExpiry = 0x11, U32, CONNECT | CONNACK | DISCONNECT;
    AssignedClientId = 0x12, Text, CONNACK;
    ServerKeepAlive = 0x13, U16, CONNACK;
    AuthenticationMethod = 0x15, Text, CONNECT | CONNACK | AUTH;
    AuthenticationData = 0x16, Binary, CONNECT | CONNACK | AUTH;
    RequestProblemInformation = 0x17, Flag, CONNECT;
    WillDelay = 0x18, U32, WILL;
    RequestResponseInformation = 0x19, Flag, CONNECT;
    ResponseInformation = 0x1a, Text, CONNACK;
    ServerReference = 0x1c, Text, CONNACK | DISCONNECT;
    ReasonString = 0x1f, Text, REPLIES;
    ReceiveMaximum = 0x21, U16, CONNECT | CONNACK;
    TopicAliasMaximum = 0x22, U16, CONNECT | CONNACK;
    TopicAlias = 0x23, U16, PUBLISH;
    MaximumQoS = 0x24, Flag, CONNACK;
    RetainAvailable = 0x25, Flag, CONNACK;
    UserProperty = 0x26, Pair, u16::MAX;
    MaximumPacketSize = 0x27, U32, CONNECT | CONNACK;
    WildcardSubscriptionAvailable = 0x28, Flag, CONNACK;
    SubscriptionIdAvailable = 0x29, Flag, CONNACK;
    SharedSubscriptionAvailable = 0x2a, Flag, CONNACK;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value<'a, Text = &'a str> {
    Number(u32),
    Text(Text),
    Binary(&'a [u8]),
    Pair(Text, Text),
}

/// Reads one property. Making a `str` is most of the cost, so each caller says what becomes of text.
#[inline(always)]
fn read<'a, Text>(
    reader: &mut Reader<'a>,
    text: impl Fn(&'a [u8]) -> Result<Text, Error>,
) -> Result<(PropertyId, Value<'a, Text>), Error> {
    let id = PropertyId::from_code(reader.varint()?)?;
    let value = match id.definition().0 {
        Type::Flag => Value::Number(reader.u8()?.into()),
        Type::U16 => Value::Number(reader.u16()?.into()),
        Type::U32 => Value::Number(reader.u32()?),
        Type::Varint => Value::Number(reader.varint()?),
        Type::Text => Value::Text(text(reader.binary()?)?),
        Type::Binary => Value::Binary(reader.binary()?),
        Type::Pair => Value::Pair(text(reader.binary()?)?, text(reader.binary()?)?),
    };
    Ok((id, value))
}

#[inline]
fn is_valid(id: PropertyId, value: Value<'_, &[u8]>) -> bool {
    use PropertyId::{MaximumPacketSize, ReceiveMaximum, ResponseTopic, SubscriptionId, TopicAlias};
    match (id, value) {
        (SubscriptionId | ReceiveMaximum | TopicAlias | MaximumPacketSize, Value::Number(0)) => false,
        (ResponseTopic, Value::Text(topic)) => TopicName::parse(topic).is_ok(),
        (id, Value::Number(2..)) => !matches!(id.definition().0, Type::Flag),
        _ => true,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Property<'a> {
    pub id: PropertyId,
    pub value: Value<'a>,
}

impl<'a> Property<'a> {
    pub fn number(id: PropertyId, value: impl Into<u32>) -> Self {
        Self { id, value: Value::Number(value.into()) }
    }

    pub fn encode(self, out: &mut Vec<u8>) {
        out.push(self.id as u8);
        match (self.id.definition().0, self.value) {
            (Type::Flag, Value::Number(flag)) => out.push(flag as u8),
            (Type::U16, Value::Number(number)) => put_u16(out, number as u16),
            (Type::U32, Value::Number(number)) => out.extend_from_slice(&number.to_be_bytes()),
            (Type::Varint, Value::Number(number)) => put_varint(out, number as usize),
            (Type::Text, Value::Text(text)) => put_binary(out, text.as_bytes()),
            (Type::Binary, Value::Binary(bytes)) => put_binary(out, bytes),
            (Type::Pair, Value::Pair(name, value)) => {
                put_binary(out, name.as_bytes());
                put_binary(out, value.as_bytes());
            }
            _ => panic!("{self:?} has a value of the wrong type"),
        }
    }
}

/// A valid list of encoded properties, without its length. Always empty before MQTT 5.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Properties<'a>(&'a [u8]);

impl<'a> Properties<'a> {
    /// For bytes that [`Property::encode`] wrote, or a copy of a decoded list.
    #[inline]
    pub fn trusted(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    #[inline]
    pub(crate) fn decode(reader: &mut Reader<'a>, version: Version, place: Place) -> Result<Self, Error> {
        if !version.is_5() {
            return Ok(Self::default());
        }
        let len = reader.varint()?;
        let properties = Self(reader.take(len as usize)?);
        if len > 0 {
            properties.check(place)?;
        }
        Ok(properties)
    }

    fn check(self, place: Place) -> Result<(), Error> {
        let mut reader = Reader(self.0);
        let mut seen = 0u64;
        while !reader.is_empty() {
            let (id, value) = read(&mut reader, check_text_bytes)?;
            let bit = 1 << id as u8;
            if id.definition().1 & place.0 == 0 {
                let kind = PacketKind::from_first_byte((place.0.trailing_zeros() as u8) << 4);
                return Err(Error::MisplacedProperty(id, kind.unwrap_or(PacketKind::Connect)));
            }
            let repeats = id == PropertyId::UserProperty || (id == PropertyId::SubscriptionId && place.0 == PUBLISH);
            if seen & bit != 0 && !repeats {
                return Err(Error::RepeatedProperty(id));
            }
            if !is_valid(id, value) {
                return Err(if place.0 == SUBSCRIBE { Error::ZeroSubscriptionId } else { Error::InvalidProperty(id) });
            }
            seen |= bit;
        }
        Ok(())
    }

    pub(crate) fn encode(self, version: Version, out: &mut Vec<u8>) {
        if version.is_5() {
            put_varint(out, self.0.len());
            out.extend_from_slice(self.0);
        }
    }

    #[inline]
    pub fn as_bytes(self) -> &'a [u8] {
        self.0
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(self) -> impl Iterator<Item = Property<'a>> {
        let mut reader = Reader(self.0);
        std::iter::from_fn(move || read(&mut reader, check_text).ok().map(|(id, value)| Property { id, value }))
    }

    /// Each property as a list of its own, with no look at its text.
    #[inline]
    pub fn split(self) -> impl Iterator<Item = (PropertyId, Self)> {
        let mut reader = Reader(self.0);
        std::iter::from_fn(move || {
            let before = reader.0;
            let (id, _) = read(&mut reader, Ok).ok()?;
            Some((id, Self(&before[..before.len() - reader.0.len()])))
        })
    }

    pub fn get(self, id: PropertyId) -> Option<Value<'a>> {
        let (_, found) = self.split().find(|(other, _)| *other == id)?;
        found.iter().next().map(|property| property.value)
    }

    pub fn number(self, id: PropertyId) -> Option<u32> {
        let mut reader = Reader(self.0);
        std::iter::from_fn(|| read(&mut reader, Ok).ok()).find_map(|property| match property {
            (other, Value::Number(number)) if other == id => Some(number),
            _ => None,
        })
    }
}
