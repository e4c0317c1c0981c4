//! Each shard's mailbox, through which other threads send it messages and requests.
//!
//! A shard collects one [`Batch`] of messages for each destination, and posts it at its next flush. Batches are
//! appended and read in order, which keeps each publisher's order. Their buffers are swapped and reused, and freed only
//! by the timer that releases spare memory.

use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use weir_codec::QoS;

use super::Broker;
use crate::auth::{AccessWaiter, LoginAnswer, LoginJob};
use crate::base::Instant;
use crate::base::{ConnectionId, SessionId, ShardId, unpoisoned};
use crate::journal::BackendReport;
use crate::memory::{Account, Budget, Charge, ShedClass, Tier};
use crate::message::{Content, Envelope, Layout, Message, RoutedMessage, Verbatim, cost_of};
use crate::routing::{QUEUE_ENTRY_COST, Recipient};

/// What a recipient takes here, plus the queue entry that it may turn into.
const RECIPIENT_WEIGHT: usize = size_of::<Recipient>() + QUEUE_ENTRY_COST;

/// A message in a batch. A small QoS 0 message is copied into the batch's bytes, which saves an allocation.
enum Body {
    Copied {
        envelope: Envelope,
        layout: Layout,
        len: u32,
    },
    Owned(Message),
    /// Packets of `len` bytes, which are in the batch's bytes and not in `verbatim`.
    Verbatim {
        verbatim: Verbatim<'static>,
        received: Instant,
        len: u32,
    },
}

/// What a batch yields for each of its entries.
pub enum Mailed<'a> {
    Message(RoutedMessage<'a>),
    /// One or more packets, and when the broker received them.
    Verbatim(Verbatim<'a>, Instant),
}

struct Entry {
    body: Body,
    /// How many of the batch's recipients are this message's.
    recipients: u32,
}

/// Messages for one shard, each with its recipients there.
#[derive(Default)]
pub struct Batch {
    entries: Vec<Entry>,
    bytes: Vec<u8>,
    recipients: Vec<Recipient>,
    /// How many recipients have been added since the last message.
    new_recipients: u32,
    /// The batch's size, including the messages that it points to and the queue entries that it may turn into.
    weight: usize,
    charge: Option<Charge>,
}

impl Batch {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The batch's size in bytes, including the messages that it points to and the queue entries that it may turn into.
    pub fn weight(&self) -> usize {
        self.weight
    }

    /// Adds a recipient for the next message, and says whether it is that message's first.
    #[inline]
    pub fn add_recipient(&mut self, copy: &Recipient) -> bool {
        self.recipients.push(*copy);
        self.new_recipients += 1;
        self.new_recipients == 1
    }

    /// Adds a message for the recipients that were added since the last one. Returns the weight that it adds.
    #[inline]
    pub fn push(&mut self, routed: &RoutedMessage<'_>, account: &Account) -> usize {
        let content = &routed.content;
        let body = match &routed.owned {
            Some(message) => Body::Owned(message.clone()),
            None => {
                let layout = content.append_to(&mut self.bytes);
                Body::Copied { envelope: content.envelope, layout, len: content.len() as u32 }
            }
        };
        self.push_entry(body, content.len(), 1, account)
    }

    /// Like [`Self::push`], for one or more packets. At QoS 1 and 2 each may turn into a message that has been granted.
    #[inline]
    pub fn push_verbatim(&mut self, verbatim: &Verbatim<'_>, received: Instant, account: &Account) -> usize {
        let Verbatim { packets, count, qos, .. } = *verbatim;
        self.bytes.extend_from_slice(packets);
        let body = Body::Verbatim { verbatim: verbatim.moved_to(&[]), received, len: packets.len() as u32 };
        let len = packets.len() + if qos == QoS::AtMostOnce { 0 } else { count * cost_of(0) };
        self.push_entry(body, len, count, account)
    }

    /// Adds an entry for `count` messages of `len` bytes in all, and returns its weight.
    #[inline]
    fn push_entry(&mut self, body: Body, len: usize, count: usize, account: &Account) -> usize {
        let recipients = std::mem::take(&mut self.new_recipients);
        let weight = len + size_of::<Entry>() + count * recipients as usize * RECIPIENT_WEIGHT;
        self.weight += weight;
        self.entries.push(Entry { body, recipients });
        self.recharge(account);
        weight
    }

    #[inline]
    fn recharge(&mut self, account: &Account) {
        let capacity = self.bytes.capacity()
            + self.entries.capacity() * size_of::<Entry>()
            + self.recipients.capacity() * size_of::<Recipient>();
        self.charge.get_or_insert_with(|| account.charge(0)).resize(capacity, account);
    }

    fn append(&mut self, later: &mut Self, account: &Account) {
        if self.is_empty() {
            return std::mem::swap(self, later);
        }
        self.weight += std::mem::take(&mut later.weight);
        self.entries.append(&mut later.entries);
        self.bytes.append(&mut later.bytes);
        self.recipients.append(&mut later.recipients);
        self.recharge(account);
    }

    /// Empties the batch, and calls `deliver` for each entry in order.
    pub fn drain(&mut self, mut deliver: impl FnMut(Mailed<'_>, &[Recipient])) {
        let (mut bytes, mut recipients) = (&self.bytes[..], &self.recipients[..]);
        for entry in self.entries.drain(..) {
            let addressed;
            (addressed, recipients) = recipients.split_at(entry.recipients as usize);
            match entry.body {
                Body::Owned(message) => deliver(Mailed::Message(RoutedMessage::from_owned(&message)), addressed),
                Body::Copied { envelope, layout, len } => {
                    let own;
                    (own, bytes) = bytes.split_at(len as usize);
                    let content = Content::from_bytes(envelope, layout, own);
                    deliver(Mailed::Message(RoutedMessage::new(content)), addressed);
                }
                Body::Verbatim { verbatim, received, len } => {
                    let own;
                    (own, bytes) = bytes.split_at(len as usize);
                    deliver(Mailed::Verbatim(verbatim.moved_to(own), received), addressed);
                }
            }
        }
        self.bytes.clear();
        self.recipients.clear();
        self.weight = 0;
    }

    /// Frees the buffers, unless they hold messages.
    pub fn release_if_empty(&mut self) {
        if self.is_empty() {
            *self = Self::default();
        }
    }
}

/// Asks the shard with the worst backlog to shed until `bytes` fit in `tier`.
#[derive(Clone, Copy)]
pub struct ShedRequest {
    pub bytes: usize,
    pub tier: Tier,
    /// The most valuable kind of backlog that may be shed.
    pub reach: ShedClass,
}

/// Work that a shard does at the end of its turn, when it holds no lock.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ShardCommand {
    /// Another thread has answered this connection's login check.
    LoginAnswered(ConnectionId),
    /// A plugin has the verdict that this connection waits for.
    AccessAnswered(ConnectionId),
    /// Apply the settings of a reload.
    Reconfigure,
    /// Write and sync everything that is only in memory.
    Save,
    ListSubscriptions,
    /// Have the bridges introduce themselves, because a client has turned out to be a bridge.
    IntroduceBridges,
    /// Warn that a message from this session would have gone back to the broker that it came from.
    ReportLoop(SessionId),
    /// Bring the bridges' branches of `$SYS` up to date.
    PublishBridgeStatus,
    /// Record the batches that have come from a quarantine.
    RecordRestored,
    /// Put this clean session in the journal, because one of its share groups has gained a persistent member.
    StoreMember(SessionId),
}

/// Everything in a mailbox apart from messages.
#[derive(Default)]
pub struct Requests {
    /// There is at most one from each shard.
    pub shed_requests: Vec<ShedRequest>,
    /// The shards to resume once this mail has been handled.
    pub waiting: Vec<ShardId>,
    /// Reports from the backend.
    pub reports: Vec<BackendReport>,
    pub commands: Vec<ShardCommand>,
}

impl Requests {
    /// Whether the backend must not drop more messages until the shard has taken these reports, and has woken it. The
    /// store can expire a million queues faster than a shard can count them.
    pub fn has_many_reports(&self) -> bool {
        self.reports.len() >= 2048
    }
}

/// One shard's incoming mail. It is aligned so that two shards' mailboxes never share a cache line.
#[repr(align(128))]
pub struct Mailbox {
    contents: Mutex<(Batch, Requests)>,
    has_mail: AtomicBool,
    /// A copy of the batch's [`Batch::weight`], which can be read without the lock.
    weight: AtomicUsize,
    /// The weight of the messages that the shard has taken or routed itself, and has not delivered yet.
    undelivered: AtomicUsize,
    /// One of those messages has very many recipients.
    has_large_fan_out: AtomicBool,
    /// The shard has handled as much mail as it may in its current turn.
    is_closed: AtomicBool,
    /// The weight at which the mailbox is full.
    capacity: usize,
}

impl Mailbox {
    pub fn new(budget: &Budget, shards: usize) -> Self {
        let capacity = (budget.limit() / 64 / shards).min(4 << 20);
        let (contents, has_mail, weight, undelivered, has_large_fan_out, is_closed) = Default::default();
        Self { contents, has_mail, weight, undelivered, has_large_fan_out, is_closed, capacity }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Whether publishers must be paused. Their shard goes on reading its own mail meanwhile, so shards cannot
    /// deadlock.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.weight.load(Relaxed) + self.undelivered.load(Relaxed) >= self.capacity || self.is_closed.load(Relaxed)
    }

    /// Whether even a client with a small share must be paused. The room between this and [`Self::is_full`] keeps a
    /// flood from holding up the clients that publish little.
    pub fn is_overfull(&self) -> bool {
        self.weight.load(Relaxed) + self.undelivered.load(Relaxed) >= self.capacity + self.capacity / 2
    }

    /// Whether the shard is delivering a message with very many recipients, or may have one in the mailbox.
    pub fn has_large_fan_out(&self) -> bool {
        self.has_large_fan_out.load(Relaxed) || self.weight.load(Relaxed) >= self.capacity
    }

    pub fn set_undelivered(&self, weight: usize, has_large_fan_out: bool) {
        self.undelivered.store(weight, Relaxed);
        self.has_large_fan_out.store(has_large_fan_out, Relaxed);
    }

    /// Makes the mailbox count as full, or no longer. Mail is still accepted.
    pub fn set_closed(&self, is_closed: bool) {
        self.is_closed.store(is_closed, Relaxed);
    }

    #[inline]
    pub fn has_mail(&self) -> bool {
        self.has_mail.load(Acquire)
    }

    /// Empties `batch` into the mailbox. Returns whether its shard must be woken.
    pub fn post(&self, batch: &mut Batch, account: &Account) -> bool {
        let mut contents = unpoisoned(self.contents.lock());
        contents.0.append(batch, account);
        self.weight.store(contents.0.weight, Relaxed);
        !self.has_mail.swap(true, Release)
    }

    /// Asks that `from` be resumed once the mailbox has been emptied and `request` handled. Returns as [`Self::post`]
    /// does.
    pub fn wait_for(&self, from: ShardId, request: Option<ShedRequest>) -> bool {
        let requests = &mut unpoisoned(self.contents.lock()).1;
        if !requests.waiting.contains(&from) {
            requests.waiting.push(from);
            requests.shed_requests.extend(request);
        }
        !self.has_mail.swap(true, Release)
    }

    /// Adds a report. Returns as [`Self::post`] does.
    pub fn report(&self, report: BackendReport) -> bool {
        let requests = &mut unpoisoned(self.contents.lock()).1;
        requests.reports.push(report);
        !self.has_mail.swap(true, Release)
    }

    /// See [`Requests::has_many_reports`].
    pub fn has_many_reports(&self) -> bool {
        unpoisoned(self.contents.lock()).1.has_many_reports()
    }

    /// Adds a command. Returns as [`Self::post`] does.
    pub fn send_command(&self, command: ShardCommand) -> bool {
        let requests = &mut unpoisoned(self.contents.lock()).1;
        requests.commands.push(command);
        !self.has_mail.swap(true, Release)
    }

    /// Takes all the mail. The messages are swapped into `batch`, which must be empty.
    pub fn collect(&self, batch: &mut Batch) -> Requests {
        let mut contents = unpoisoned(self.contents.lock());
        std::mem::swap(&mut contents.0, batch);
        self.weight.store(0, Relaxed);
        self.has_mail.store(false, Release);
        std::mem::take(&mut contents.1)
    }

    pub fn release_if_empty(&self) {
        unpoisoned(self.contents.lock()).0.release_if_empty();
    }
}

impl AccessWaiter {
    /// Tells the waiter's shard that its verdict is known. Returns that shard if it must be woken.
    pub fn notify(self, broker: &Broker) -> Option<ShardId> {
        let Self::Connection(shard, connection) = self else { return None };
        broker.shard_handle(shard).mailbox.send_command(ShardCommand::AccessAnswered(connection)).then_some(shard)
    }
}

impl LoginJob {
    /// Stores the answer and tells the shard that asked. Returns that shard if it must be woken.
    pub fn finish(self, broker: &Broker, answer: LoginAnswer, now: Instant) -> Option<ShardId> {
        self.check()?.set_answer(answer, now);
        broker
            .shard_handle(self.shard)
            .mailbox
            .send_command(ShardCommand::LoginAnswered(self.connection))
            .then_some(self.shard)
    }
}
