//! PUBLISH packets that subscribers can be sent as they arrived, so that they need not be encoded again.

use weir_codec::{Header, PacketId, PacketKind, Properties, Publish, QoS, TopicName, Version};

use super::{Content, Envelope, MAX_COPIED_LEN, RoutedMessage, SortedProperties};
use crate::base::Instant;

/// The two bytes of the topic's length.
const TOPIC_LEN_BYTES: usize = 2;

/// One or more whole packets in a row, with the same topic and QoS. None has DUP, Retain, or a property that the broker
/// acts on. So a subscriber's copy differs only in its packet identifiers.
#[derive(Clone, Copy)]
pub struct Verbatim<'a> {
    pub packets: &'a [u8],
    /// The position of `packets` in the shard's shared output, if they can be written from there.
    pub shared_at: Option<u32>,
    pub qos: QoS,
    pub version: Version,
    topic_len: u16,
    pub count: usize,
    /// The total length of the payloads.
    pub payload_len: usize,
}

/// The limits within which [`Verbatim::find_following`] takes packets.
pub struct BurstLimits {
    pub most_packets: usize,
    pub packet_len: usize,
    pub payload_len: usize,
}

impl<'a> Verbatim<'a> {
    /// Returns `None` if the packet, which was decoded as `publish`, must be changed for its subscribers or is too large
    /// to be copied for each of them.
    #[inline]
    pub fn of(header: Header, packet: &'a [u8], publish: &Publish<'_>, version: Version) -> Option<Self> {
        let is_verbatim = !publish.dup
            && !publish.retain
            && header.is_shortest()
            && packet.len() <= MAX_COPIED_LEN
            && SortedProperties::are_all_forwarded(publish.properties);
        let (qos, topic_len) = (publish.qos, publish.topic?.as_bytes().len() as u16);
        let payload_len = publish.payload.len();
        is_verbatim.then_some(Self { packets: packet, shared_at: None, qos, version, topic_len, count: 1, payload_len })
    }

    /// The same packets at another place in memory.
    #[inline]
    pub fn moved_to<'b>(&self, packets: &'b [u8]) -> Verbatim<'b> {
        Verbatim { packets, shared_at: None, ..*self }
    }

    /// The topic with its length, as it is in each packet.
    #[inline]
    fn topic_field(&self) -> &'a [u8] {
        &self.packets[header_of(self.packets).header_len.into()..][..TOPIC_LEN_BYTES + usize::from(self.topic_len)]
    }

    /// Where the topic ends in the packet that has this header.
    #[inline]
    fn topic_end(&self, header: Header) -> usize {
        usize::from(header.header_len) + TOPIC_LEN_BYTES + usize::from(self.topic_len)
    }

    #[inline]
    pub fn topic(&self) -> TopicName<'a> {
        TopicName::trusted(&self.topic_field()[TOPIC_LEN_BYTES..])
    }

    /// Whether `bytes` may start with a packet like these. It is quicker to ask than [`Self::find_following`].
    #[inline]
    pub fn may_be_followed_by(&self, bytes: &[u8]) -> bool {
        bytes.first() == self.packets.first()
    }

    /// Finds the packets like these that `bytes` starts with, which may be none. At QoS 1 and 2, a packet that passes
    /// every other check is taken only if `accept` returns true for its identifier.
    #[inline(never)]
    pub fn find_following<'b>(
        &self,
        bytes: &'b [u8],
        limits: BurstLimits,
        mut accept: impl FnMut(PacketId) -> bool,
    ) -> Verbatim<'b> {
        let (topic_field, mut rest, mut count, mut payload_len) = (self.topic_field(), bytes, 0, 0);
        while count < limits.most_packets
            && self.may_be_followed_by(rest)
            && let Ok(Some(header)) = Header::decode(rest)
            && let Some((packet, after)) = rest.split_at_checked(header.packet_len())
            && let Some((id, payload)) = self.parse_alike(header, packet, topic_field)
            && packet.len() <= limits.packet_len
            && payload.len() <= limits.payload_len
            && id.is_none_or(&mut accept)
        {
            // At QoS 0, a packet that is the same up to its payload needs no other check. Devices often send many such.
            let head = &packet[..packet.len() - payload.len()];
            let most_repeats = if id.is_none() { limits.most_packets - count - 1 } else { 0 };
            let repeats = count_repeats(after, head, packet.len(), most_repeats);
            rest = &after[repeats * packet.len()..];
            count += 1 + repeats;
            payload_len += (1 + repeats) * payload.len();
        }
        Verbatim { count, payload_len, ..self.moved_to(&bytes[..bytes.len() - rest.len()]) }
    }

    /// Returns the identifier and the payload of a packet that has the same first byte as these, if it is valid and is
    /// like them in all else.
    #[inline(always)]
    fn parse_alike<'b>(
        &self,
        header: Header,
        packet: &'b [u8],
        topic_field: &[u8],
    ) -> Option<(Option<PacketId>, &'b [u8])> {
        let (own_field, rest) = packet[header.header_len.into()..].split_at_checked(topic_field.len())?;
        if !is_equal(own_field, topic_field) || !header.is_shortest() || packet.len() > MAX_COPIED_LEN {
            return None;
        }
        let (id, properties, payload) = self.parse_after_topic(header, packet, rest)?;
        SortedProperties::are_all_forwarded(properties).then_some((id, payload))
    }

    /// Parses `rest`, which follows the topic in `packet`, into the identifier, the properties and the payload.
    #[inline(always)]
    fn parse_after_topic<'b>(
        &self,
        header: Header,
        packet: &'b [u8],
        mut rest: &'b [u8],
    ) -> Option<(Option<PacketId>, Properties<'b>, &'b [u8])> {
        let mut id = None;
        if self.qos != QoS::AtMostOnce {
            let id_bytes;
            (id_bytes, rest) = rest.split_first_chunk()?;
            id = Some(PacketId::new(u16::from_be_bytes(*id_bytes))?);
        }
        match rest {
            _ if !self.version.is_5() => Some((id, Properties::default(), rest)),
            // The length of the properties is 0.
            [0, payload @ ..] => Some((id, Properties::default(), payload)),
            _ => self.decode(header, packet).map(|publish| (id, publish.properties, publish.payload)),
        }
    }

    #[inline(never)]
    fn decode<'b>(&self, header: Header, packet: &'b [u8]) -> Option<Publish<'b>> {
        Publish::decode_after(Some(self.topic()), header.flags, header.body(packet)?, self.version).ok()
    }

    /// Replaces the packet identifiers in `copy`, which is a copy of these packets at QoS 1 or 2.
    #[inline]
    pub fn renumber(&self, mut copy: &mut [u8], ids: impl Iterator<Item = PacketId>) {
        for id in ids.take(self.count) {
            let header = header_of(copy);
            let at = self.topic_end(header);
            copy[at..at + 2].copy_from_slice(&id.get().to_be_bytes());
            copy = &mut copy[header.packet_len()..];
        }
    }

    /// Each packet as a message of its own, which the broker received at `received`.
    #[inline]
    pub fn messages(self, received: Instant) -> impl Iterator<Item = RoutedMessage<'a>> {
        let (mut rest, envelope, topic) = (self.packets, Envelope::new(self.qos, false, received, None), self.topic());
        (0..self.count).map(move |_| {
            let header = header_of(rest);
            let packet = rest.split_off(..header.packet_len()).expect("the packets are whole");
            let after_topic = &packet[self.topic_end(header)..];
            let (_, properties, payload) =
                self.parse_after_topic(header, packet, after_topic).expect("the packets are valid");
            let verbatim = Self { count: 1, payload_len: payload.len(), ..self.moved_to(packet) };
            let content = Content { envelope, topic, properties, payload, source: &[] };
            RoutedMessage { content, verbatim: Some(verbatim), owned: None }
        })
    }
}

#[inline(always)]
fn header_of(packets: &[u8]) -> Header {
    let header = Header::decode(packets).ok().flatten().filter(|header| header.kind == PacketKind::Publish);
    header.expect("verbatim packets have been decoded before")
}

/// How many packets in a row, up to `most`, are `len` bytes long and start with `head`. The position of each is known
/// without reading the one before, so the processor can check several at once.
#[inline(always)]
fn count_repeats(bytes: &[u8], head: &[u8], len: usize, most: usize) -> usize {
    if most == 0 || !bytes.get(..head.len()).is_some_and(|next| is_equal(next, head)) {
        return 0;
    }
    let packets = bytes.chunks_exact(len).take(most);
    // Three words, which may overlap, cover the usual head and stay in registers.
    match head.len() {
        8..=24 => count_with_words::<8>(packets, head),
        25..=48 => count_with_words::<16>(packets, head),
        _ => packets.take_while(|packet| packet.starts_with(head)).count(),
    }
}

/// How many of the first `packets` start with `head`, which is from one to three words long.
#[inline(never)]
fn count_with_words<'a, const WORD: usize>(packets: impl Iterator<Item = &'a [u8]>, head: &[u8]) -> usize {
    let last = head.len() - WORD;
    let word = |bytes: &[u8], at: usize| -> [u8; WORD] { bytes[at..at + WORD].try_into().expect("it is one word") };
    let (first_word, middle_word, last_word) = (word(head, 0), word(head, last / 2), word(head, last));
    let has_head =
        |it: &&[u8]| word(it, 0) == first_word && word(it, last / 2) == middle_word && word(it, last) == last_word;
    packets.take_while(has_head).count()
}

/// Compares slices of one length a word at a time. For a topic, the call that `==` makes costs more than the comparison.
#[inline(always)]
fn is_equal(left: &[u8], right: &[u8]) -> bool {
    let (Some(left_end), Some(right_end)) = (left.last_chunk::<8>(), right.last_chunk::<8>()) else {
        return left.iter().eq(right);
    };
    left_end == right_end && left.as_chunks::<8>().0.iter().zip(right.as_chunks::<8>().0).all(|(a, b)| a == b)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeats_end_at_a_packet_that_differs_in_any_byte_of_a_head_of_any_length() {
        for head_len in 1..60 {
            let packet: Vec<u8> = (0..head_len as u8 + 2).collect();
            let count = |bytes: &[u8], most| count_repeats(bytes, &packet[..head_len], packet.len(), most);
            for (changed, at) in (0..3).flat_map(|changed| (0..packet.len()).map(move |at| (changed, at))) {
                let mut bytes = packet.repeat(3);
                bytes[changed * packet.len() + at] ^= 0x80;
                assert_eq!(count(&bytes, 9), if at < head_len { changed } else { 3 }, "byte {at} of {head_len}");
            }
            assert_eq!((count(&packet.repeat(3), 2), count(&packet.repeat(2)[1..], 9)), (2, 0));
            assert_eq!(count(&packet.repeat(2)[..2 * packet.len() - 1], 9), 1);
        }
    }
}
