//! One session's copy of a message, and the rules that say at which QoS a copy is sent and whether it must be kept.

use weir_codec::{PacketId, QoS};
use weir_store::{Lane, Seq};

use super::{FlowState, Matches, Recipient, SessionAddress};
use crate::memory::heap_size;
use crate::message::{Content, MAX_COPIED_LEN, Message, PublishOptions};
use crate::settings::Settings;

/// The bytes charged for one entry of a session's queue. It is more than the entry takes, so that the queue's next
/// chunk is paid for by the time that it is allocated, even when every session needs one at once.
pub const QUEUE_ENTRY_COST: usize = 72;

/// The bytes that the store holds in memory for a replayed retained message in flight, apart from its topic.
const REPLAYED_ENTRY_COST: usize = 96;

/// One session's copy of a message, with the QoS and the flags that it is sent with.
#[derive(Clone)]
pub struct Delivery {
    pub message: Message,
    pub qos: QoS,
    pub retain: bool,
    /// The session's queue in the journal that this copy is recorded in. `None` for a copy that is only in memory.
    pub journal_lane: Option<Lane>,
    /// Another copy of the message is recorded for the session, and comes next.
    pub has_more_copies: bool,
    /// The Subscription Identifier, or 0 for none.
    pub subscription_id: u32,
    /// The id of the share group that the copy is for, or 0. See [`weir_store::StoredRecipient::share_group`].
    pub share_group: u32,
    /// For a retained message that is sent to a new subscription: the number of that replay in the journal. 0 for any
    /// other message, and for a replay that is not recorded.
    pub replay_number: u32,
}

impl Delivery {
    #[inline]
    pub fn new(message: Message, qos: QoS, retain: bool, copy: &Recipient) -> Self {
        let Recipient { has_more_copies, subscription_id, share_group, .. } = *copy;
        Self {
            message,
            qos,
            retain,
            journal_lane: None,
            has_more_copies,
            subscription_id,
            share_group,
            replay_number: 0,
        }
    }

    #[inline]
    pub fn recorded_in(self, lane: Option<Lane>) -> Self {
        Self { journal_lane: lane, ..self }
    }

    /// The message's sequence number in the journal if this copy is recorded there, or else 0.
    #[inline]
    pub fn seq(&self) -> Seq {
        self.journal_lane.map_or(0, |_| self.message.envelope().seq)
    }

    /// Whether sending this copy makes a record in the journal, even if the copy itself is not recorded. A persistent
    /// session's client will hold a QoS 2 identifier, and a recorded replay must be able to retransmit what is in
    /// flight.
    #[inline]
    pub fn is_recorded_when_sent(&self, is_persistent: bool) -> bool {
        self.journal_lane.is_some()
            || (is_persistent && self.qos == QoS::ExactlyOnce)
            || (self.replay_number != 0 && self.qos != QoS::AtMostOnce)
    }

    /// The header fields of the PUBLISH for this copy.
    #[inline]
    pub fn publish_options(&self, packet_id: Option<PacketId>, dup: bool) -> PublishOptions {
        PublishOptions { qos: self.qos, retain: self.retain, dup, packet_id, subscription_id: self.subscription_id }
    }

    /// The bytes charged beyond the message and its queue entry. While a replayed retained message is in flight, the
    /// store holds a copy of its topic in memory.
    #[inline]
    pub fn extra_cost(&self) -> usize {
        if self.replay_number == 0 { 0 } else { heap_size(self.message.topic_bytes().len()) + REPLAYED_ENTRY_COST }
    }

    /// The bytes that this copy adds to the size of a backlog. A message that several sessions hold counts in full for
    /// each, so weights compare backlogs and do not add up to the memory in use.
    #[inline]
    pub fn weight(&self) -> usize {
        self.message.cost() + QUEUE_ENTRY_COST + self.extra_cost()
    }
}

/// The QoS at which a message goes to a subscription.
#[inline]
pub fn outgoing_qos(published: QoS, granted: QoS, settings: &Settings) -> QoS {
    if settings.upgrade_outgoing_qos { granted } else { published.min(granted) }
}

/// Whether a message is recorded for a session in the journal, through a subscription that was granted this QoS.
#[inline]
pub fn is_recorded_for(content: &Content<'_>, granted: QoS, is_persistent: bool, settings: &Settings) -> bool {
    outgoing_qos(content.envelope.qos, granted, settings) != QoS::AtMostOnce
        || (is_persistent && settings.queue_qos0_messages)
}

/// Appends a delivery to `into` for each of `copies`, which are all that one session gets of a recorded message.
pub fn add_deliveries(
    message: &Message,
    lane: Lane,
    copies: &mut [Recipient],
    into: &mut Vec<Delivery>,
    settings: &Settings,
) {
    let (last, published) = (copies.len().saturating_sub(1), message.envelope());
    for (index, copy) in copies.iter_mut().enumerate() {
        copy.has_more_copies = index < last;
        let (qos, retain) =
            (outgoing_qos(published.qos, copy.qos, settings), published.retain && copy.retain_as_published);
        into.push(Delivery::new(message.clone(), qos, retain, copy).recorded_in(Some(lane)));
    }
}

/// Whether any subscriber could get the message at QoS 1 or 2.
#[inline]
pub fn may_be_acknowledged(content: &Content<'_>, settings: &Settings) -> bool {
    content.envelope.qos != QoS::AtMostOnce || settings.upgrade_outgoing_qos
}

/// Whether a message may need an owned copy even for a subscriber that takes it at once. It is granted the memory for one.
#[inline]
pub fn needs_owned_copy(content: &Content<'_>, settings: &Settings) -> bool {
    may_be_acknowledged(content, settings) || content.len() > MAX_COPIED_LEN
}

/// Whether the message would be queued for a recipient that is offline or lagging, and so stay for a long time.
pub fn joins_backlog(
    content: &Content<'_>,
    routes: Matches<'_>,
    publisher: Option<SessionAddress>,
    settings: &Settings,
) -> bool {
    let is_acknowledged = may_be_acknowledged(content, settings);
    routes.any_flow_state(content.topic, publisher, |state, _| match state {
        FlowState::Lagging => is_acknowledged,
        FlowState::Offline => is_acknowledged || settings.queue_qos0_messages,
        _ => false,
    })
}

/// A client with no more than this many messages waiting is keeping up.
pub const SHORT_BACKLOG: u64 = 64;
