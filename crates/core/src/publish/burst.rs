//! The fast path for a burst: [verbatim](Verbatim) packets that follow one another to the same topic.
//!
//! The first packet has been admitted and routed as usual. What held for it holds for the rest, so each subscriber gets
//! them all with a single copy of the bytes. Messages that the journal must record never come here.

use std::sync::atomic::Ordering::Relaxed;

use weir_codec::{PacketId, QoS};

use super::Router;
use super::acknowledge::{ack_kind, success_reason};
use super::fan_out::count_fan_out;
use super::inbound::Publisher;
use crate::base::Stat;
use crate::context::Context;
use crate::memory::Tier;
use crate::message::{BurstLimits, Verbatim, cost_of};
use crate::routing::{QUEUE_ENTRY_COST, Recipient};
use crate::session::Clients;

const LONGEST_BURST: usize = 64 << 10;
/// A burst has at most this many slices of copies. Nearly all are forwarded together, at a fraction of a step each.
const BURST_SLICES: usize = 4;
/// The most packets in a burst at QoS 1 or 2. There must be room to queue that many before any is acknowledged.
const MOST_ACKNOWLEDGED: usize = 128;

impl Router {
    /// Sends the packets like `first` that `bytes` starts with to the recipients of `first`. Returns the bytes after them.
    #[inline]
    pub(super) fn forward_burst<'a>(
        &mut self,
        bytes: &'a [u8],
        first: &Verbatim<'_>,
        from: &Publisher<'_>,
        clients: &mut Clients,
        cx: &mut Context,
    ) -> &'a [u8] {
        if !first.may_be_followed_by(bytes) {
            return bytes;
        }
        let Some((most_bytes, limits)) = self.burst_limits(bytes.len(), first, from, clients, cx) else { return bytes };
        let burst = if first.qos == QoS::AtMostOnce {
            first.find_following(&bytes[..most_bytes], limits, |_| true)
        } else {
            self.find_and_acknowledge(&bytes[..most_bytes], first, limits, from, clients, cx)
        };
        if burst.count > 0 {
            cx.out.stats[Stat::PacketsReceived] += burst.count as u64;
            cx.out.stats[Stat::PublishesReceived] += burst.count as u64;
            cx.out.stats[Stat::PayloadBytesReceived] += burst.payload_len as u64;
            self.fan_out_burst(burst, clients, cx);
        }
        &bytes[burst.packets.len()..]
    }

    /// How many of the `len` bytes behind `first` may be a burst, and its other limits. A burst skips admission, so
    /// there is none if that would have any reason to pause or look closer.
    #[inline]
    fn burst_limits(
        &self,
        len: usize,
        first: &Verbatim<'_>,
        from: &Publisher<'_>,
        clients: &Clients,
        cx: &Context,
    ) -> Option<(usize, BurstLimits)> {
        let recipient_count = self.recipients.as_slice().len().max(1);
        // A burst would overtake the fan-outs that wait, and it is more work than a small share allows.
        if !self.recipients.is_cached_for(first.topic())
            || !self.fan_outs.is_empty()
            || (!cx.out.work.has_whole_share() && recipient_count > 1)
            || cx.env.broker.congested.load(Relaxed) > 0
        {
            return None;
        }
        let most_bytes = (cx.out.buffers.bytes_left_in_turn() / recipient_count).min(LONGEST_BURST).min(len);
        // In the worst case, each recipient is sent each packet singly.
        let mut most_packets = BURST_SLICES * cx.out.work.step_limit() / recipient_count;
        let mut memory = most_bytes;
        if first.qos != QoS::AtMostOnce {
            if self.may_be_recorded(first.qos, from, clients) {
                return None;
            }
            most_packets =
                (most_packets / BURST_SLICES).min(MOST_ACKNOWLEDGED).min(most_bytes / first.packets.len() + 1);
            memory += most_packets * (cost_of(0) + recipient_count * QUEUE_ENTRY_COST);
        }
        let payload_len = cx.env.settings.max_payload_size.unwrap_or(usize::MAX);
        let limits = BurstLimits { most_packets, packet_len: cx.env.packet_limit, payload_len };
        cx.memory.has_room(memory, Tier::Backlog).then_some((most_bytes, limits))
    }

    /// Whether a message at QoS 1 or 2 for the present recipients could need a record, or goes to a set of offline
    /// sessions.
    #[inline]
    fn may_be_recorded(&self, qos: QoS, from: &Publisher<'_>, clients: &Clients) -> bool {
        !self.recipients.offline_sets().is_empty()
            || from.journal.is_some_and(|journal| {
                self.recipients.has_stored()
                    || journal.placeholder_session().is_some()
                    || (qos == QoS::ExactlyOnce && clients.sessions[from.session].persistent_key().is_some())
            })
    }

    /// Finds a burst at QoS 1 or 2, and acknowledges its packets. It ends before a retransmission at QoS 2, and before an
    /// identifier that needs memory.
    #[inline]
    fn find_and_acknowledge<'a>(
        &self,
        bytes: &'a [u8],
        first: &Verbatim<'_>,
        limits: BurstLimits,
        from: &Publisher<'_>,
        clients: &mut Clients,
        cx: &mut Context,
    ) -> Verbatim<'a> {
        let (session, connection) = (&mut clients.sessions[from.session], &mut clients.connections[from.connection]);
        let (kind, reason) = (ack_kind(first.qos), success_reason(first.qos, &self.recipients));
        let burst = first.find_following(bytes, limits, |id: PacketId| {
            if first.qos == QoS::ExactlyOnce {
                if session.inbound().contains(id) || session.inbound().next_allocation().is_some() {
                    return false;
                }
                // The set does not allocate, so the session's charge stays as it is.
                session.inbound_mut().insert(id);
            }
            connection.add_ack(kind, id, reason, cx);
            true
        });
        cx.out.work.count(burst.count);
        burst
    }

    #[inline]
    fn fan_out_burst(&mut self, mut burst: Verbatim<'_>, clients: &mut Clients, cx: &mut Context) {
        let (recipients, dirty_before) = (self.recipients.as_slice(), cx.out.buffers.dirty.len());
        let is_mailed = Self::may_mail_verbatim(&burst, recipients);
        if is_mailed && self.mail.add_recipients(recipients, cx.env.shard) {
            self.mail.add_verbatim(&burst, cx);
        }
        cx.out.buffers.share(&mut burst, recipients.len(), &cx.memory.account);
        let mut others = std::mem::take(&mut self.recipients.spare_list);
        for copy in self.recipients.as_slice() {
            let is_local = copy.address.shard == cx.env.shard;
            if !(if is_local { clients.try_forward(&burst, copy, cx) } else { is_mailed }) {
                others.push(*copy);
            }
        }
        count_fan_out(self.recipients.as_slice().len().max(1), dirty_before, clients, cx);
        if !others.is_empty() || !self.recipients.offline_sets().is_empty() {
            self.fan_out_singly(burst, &mut others, clients, cx);
        }
        self.recipients.spare_list = others;
    }

    /// Sends a burst one message at a time, to recipients that cannot take it whole. It empties `to`.
    fn fan_out_singly(
        &mut self,
        burst: Verbatim<'_>,
        to: &mut Vec<Recipient>,
        clients: &mut Clients,
        cx: &mut Context,
    ) {
        // `fan_out` sends to `self.recipients`, so `to` takes their place until the second swap.
        self.recipients.swap(to);
        for mut routed in burst.messages(cx.env.now) {
            self.fan_out(&mut routed, clients, cx);
        }
        self.recipients.swap(to);
        to.clear();
    }
}
