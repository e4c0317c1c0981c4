//! Delivers a message with more recipients than a slice over several turns, and keeps each session's order meanwhile.
//!
//! Such a message has been recorded and acknowledged, and waits here much as it would in a mailbox. A later message
//! waits behind it only for the sessions that have a copy here. Every other session gets that message at once.

use std::collections::VecDeque;

use super::fan_out::{count_fan_out, deliver_from_elsewhere, share_if_needed};
use crate::base::{DropReason, HashSet, Instant, SessionId, ShardId, steps};
use crate::context::Context;
use crate::memory::{Charge, heap_size};
use crate::message::{Message, RoutedMessage, Verbatim};
use crate::routing::{CopyStorage, Delivery, Recipient};
use crate::session::Clients;

/// Takes the place of the shard in a copy that has been delivered ahead of its turn. No shard has this number.
const DELIVERED: ShardId = ShardId(u16::MAX);

/// One message, and how far it has got through its recipients on this shard.
struct FanOut {
    message: Message,
    /// The message had an owned copy when it was routed, and so has been granted the memory to be queued.
    was_owned: bool,
    /// Sorted by session.
    recipients: Vec<Recipient>,
    next: usize,
    /// The bytes that this counts towards the shard's mailbox. A large fan-out counts none, so that it pauses no
    /// publisher but that of the next large one.
    weight: usize,
    _charge: Charge,
}

/// The fan-outs of one shard that are not finished, oldest first.
#[derive(Default)]
pub struct FanOutQueue {
    queue: VecDeque<FanOut>,
    /// The sessions that have had a copy in the queue since it was last empty.
    sessions: HashSet<SessionId>,
    /// The total of [`FanOut::weight`].
    weight: usize,
    large_count: usize,
    /// Messages of shared subscriptions whose session had gone when they arrived. The routes may be locked then, so
    /// they go to other members at the end of the turn. There are no more than the mailbox and the queue held.
    pub(super) undeliverable: VecDeque<Delivery>,
    /// An empty list that [`Self::deliver_verbatim`] reuses.
    pub(super) spare_list: Vec<Recipient>,
}

impl FanOutQueue {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Whether the session may have a copy that waits here.
    #[inline]
    pub fn has_copies_for(&self, id: SessionId) -> bool {
        !self.is_empty() && self.sessions.contains(&id)
    }

    /// Delivers a message to its recipients on this shard, or queues the copies that must wait. The sessions may have
    /// changed since they were found.
    #[inline]
    pub(super) fn deliver_or_queue(
        &mut self,
        routed: &mut RoutedMessage<'_>,
        recipients: &[Recipient],
        clients: &mut Clients,
        cx: &mut Context,
    ) {
        let is_large = recipients.len() > cx.out.work.slice() && !cx.env.is_stopping;
        let (mut waiting, dirty_before, shard) = (Vec::new(), cx.out.buffers.dirty.len(), cx.env.shard);
        for copy in recipients.iter().filter(|copy| copy.address.shard == shard) {
            if is_large || self.has_copies_for(copy.address.session) {
                waiting.push(*copy);
            } else {
                deliver_copy(routed, copy, &mut self.undeliverable, clients, cx);
            }
        }
        // Queuing a copy is far less work than delivering it.
        count_fan_out(if is_large { cx.out.work.slice() } else { recipients.len() }, dirty_before, clients, cx);
        if !waiting.is_empty() {
            self.push(routed, waiting, is_large, cx);
        }
    }

    /// Like [`Self::deliver_or_queue`], for packets that another shard received at `received`.
    #[inline]
    pub(super) fn deliver_verbatim(
        &mut self,
        mut verbatim: Verbatim<'_>,
        received: Instant,
        recipients: &[Recipient],
        clients: &mut Clients,
        cx: &mut Context,
    ) {
        let mut others = std::mem::take(&mut self.spare_list);
        if self.is_empty() && recipients.len() <= cx.out.work.slice() {
            let (topic, dirty_before) = (verbatim.topic(), cx.out.buffers.dirty.len());
            cx.out.buffers.share(&mut verbatim, recipients.len(), &cx.memory.account);
            let mut is_forwarded = |copy: &Recipient| {
                clients.sessions.get(copy.address.session).is_some_and(|session| session.may_read(topic))
                    && clients.try_forward(&verbatim, copy, cx)
            };
            others.extend(recipients.iter().filter(|copy| !is_forwarded(copy)));
            count_fan_out(recipients.len(), dirty_before, clients, cx);
        } else {
            others.extend(recipients);
        }
        if !others.is_empty() {
            for mut routed in verbatim.messages(received) {
                share_if_needed(&mut routed, cx);
                self.deliver_or_queue(&mut routed, &others, clients, cx);
            }
        }
        others.clear();
        self.spare_list = others;
    }

    #[cold]
    fn push(&mut self, routed: &RoutedMessage<'_>, mut recipients: Vec<Recipient>, is_large: bool, cx: &mut Context) {
        // The sort is stable, because a session's last recorded copy is marked as such.
        recipients.sort_by_key(|copy| copy.address.session);
        recipients.shrink_to_fit();
        let sessions = recipients.chunk_by(|a, b| a.address == b.address).map(|copies| copies[0].address.session);
        self.sessions.reserve(sessions.clone().count().saturating_sub(self.sessions.len()));
        self.sessions.extend(sessions);
        // The queue and the set may be half empty.
        let bytes = heap_size(size_of_val(&*recipients))
            + 2 * (size_of::<FanOut>() + recipients.len() * size_of::<SessionId>());
        let weight = if is_large { 0 } else { bytes + routed.content.cost() };
        let message = routed.owned.clone().unwrap_or_else(|| Message::new(&routed.content, &mut cx.memory));
        let (was_owned, _charge) = (routed.owned.is_some(), cx.memory.charge(bytes));
        self.queue.push_back(FanOut { message, was_owned, recipients, next: 0, weight, _charge });
        self.weight += weight;
        self.large_count += usize::from(is_large);
        self.announce(cx);
    }

    /// Shows publishers on all shards how much waits here.
    fn announce(&self, cx: &Context) {
        cx.env.broker.shard_handle(cx.env.shard).mailbox.set_undelivered(self.weight, self.large_count > 0);
    }

    /// Does about a third of a slice of work on the oldest fan-out. Returns false if there is none.
    pub fn advance(&mut self, clients: &mut Clients, cx: &mut Context) -> bool {
        let Some(fan_out) = self.queue.front_mut() else { return false };
        let rest = &fan_out.recipients[fan_out.next..];
        let mut count = cx.out.work.slice().div_ceil(8).min(rest.len());
        // A session's queue on disk must not be read between its recorded copies of one message.
        let last_recorded = rest[..count].iter().rfind(|copy| matches!(copy.storage, CopyStorage::Journal(_)));
        if let Some(copy) = last_recorded.filter(|copy| copy.has_more_copies) {
            count = count.max(rest.partition_point(|other| other.address.session <= copy.address.session));
        }
        fan_out.deliver(fan_out.next..fan_out.next + count, &mut self.undeliverable, clients, cx);
        fan_out.next += count;
        if fan_out.next == fan_out.recipients.len()
            && let Some(done) = self.queue.pop_front()
        {
            self.weight -= done.weight;
            self.large_count -= usize::from(done.weight == 0);
            if self.queue.is_empty() {
                (self.queue, self.sessions) = Default::default();
            }
            self.announce(cx);
        }
        true
    }

    /// Delivers one session's copies now. That must be done before anything that its earlier messages must precede,
    /// such as a change of its subscriptions.
    #[inline]
    pub fn catch_up(&mut self, id: SessionId, clients: &mut Clients, cx: &mut Context) {
        if self.is_empty() || !self.sessions.remove(&id) {
            return;
        }
        cx.out.work.count(self.queue.len());
        for fan_out in &mut self.queue {
            let start = fan_out.recipients.partition_point(|copy| copy.address.session < id).max(fan_out.next);
            let end = fan_out.recipients.partition_point(|copy| copy.address.session <= id);
            if start < end {
                fan_out.deliver(start..end, &mut self.undeliverable, clients, cx);
            }
        }
    }
}

impl FanOut {
    fn deliver(
        &mut self,
        range: std::ops::Range<usize>,
        undeliverable: &mut VecDeque<Delivery>,
        clients: &mut Clients,
        cx: &mut Context,
    ) {
        let mut routed = RoutedMessage::new(self.message.content());
        routed.owned = self.was_owned.then(|| self.message.clone());
        let dirty_before = cx.out.buffers.dirty.len();
        for copy in self.recipients[range.clone()].iter_mut().filter(|copy| copy.address.shard != DELIVERED) {
            deliver_copy(&mut routed, copy, undeliverable, clients, cx);
            copy.address.shard = DELIVERED;
        }
        cx.out.work.count(range.len() * steps::SLOW_COPY);
        count_fan_out(range.len(), dirty_before, clients, cx);
    }
}

/// Delivers one copy. If its session has gone, a copy for a shared subscription is kept for another member.
#[inline]
fn deliver_copy(
    routed: &mut RoutedMessage<'_>,
    copy: &Recipient,
    undeliverable: &mut VecDeque<Delivery>,
    clients: &mut Clients,
    cx: &mut Context,
) {
    if clients.sessions.get(copy.address.session).is_some() {
        deliver_from_elsewhere(copy.address.session, routed, copy, clients, cx);
    } else if clients.sessions.is_dormant(copy.address.session) {
        clients.sessions.deliver_to_dormant(routed, copy, cx);
    } else if copy.share_group != 0 {
        let message = routed.ensure_owned(&mut cx.memory).clone();
        undeliverable.push_back(Delivery::new(message, copy.qos, false, copy));
    } else {
        cx.count_drops(DropReason::Disconnected, 1);
    }
}
