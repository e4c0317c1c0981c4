//! The in-flight window: the sender's side of QoS 1 and 2 (MQTT 5 §4.3).
//!
//! An *exchange* lasts from a PUBLISH to its PUBACK or PUBCOMP. The window has the open exchanges, oldest first. Each
//! has a serial number that only goes up, from which its packet identifier is derived.
//!
//! A message may be shed while it is in flight, because freeing memory must not depend on the client. Its exchange goes
//! on, and the message is lost only if it has to be retransmitted.

mod packed;
mod reserved;
mod retransmit;
mod without_messages;

use std::collections::VecDeque;

use weir_codec::{AckKind, PacketId, QoS};
use weir_store::Seq;

pub use retransmit::Retransmit;

use super::outgoing::Growth;
use super::packet_id_set::PacketIdSet;
use crate::base::{Instant, Priority};
use crate::memory::heap_size;
use crate::message::SpareBlocks;
use crate::routing::Delivery;

/// How many packet identifiers there are. They run from 1 to 65,535.
const IDS: u64 = u16::MAX as u64;
/// A window begins with this capacity, because one message for many subscribers opens a window for each.
const SMALLEST_CAPACITY: usize = 4;
/// Most windows never hold more exchanges than this. A window grows to it without asking for room.
const USUAL_CAPACITY: usize = 16;

/// The packet identifier of the exchange with this serial number. Serial numbers that are [`IDS`] apart share one.
#[inline]
fn id_of(serial: u64) -> PacketId {
    PacketId::MIN.saturating_add((serial % IDS) as u16)
}

/// One open exchange.
struct Slot {
    serial: u64,
    /// The acknowledgement that must come next.
    awaits: AckKind,
    /// `None` after PUBREC, while the message is shed or only on disk, and if it was never kept.
    delivery: Option<Delivery>,
    /// The message's sequence number in the journal, or 0 if it is not recorded.
    seq: Seq,
    /// Which of the session's copies of that message this is.
    copy: u32,
    /// The journal has a record of the exchange.
    is_recorded: bool,
    /// The message was never kept, as opposed to shed.
    is_without_message: bool,
}

impl Slot {
    /// An exchange with no message and no record.
    #[inline]
    fn new(serial: u64, awaits: AckKind) -> Self {
        Self { serial, awaits, delivery: None, seq: 0, copy: 0, is_recorded: false, is_without_message: false }
    }

    #[inline]
    fn without_message(serial: u64, awaits: AckKind) -> Self {
        Self { is_without_message: true, ..Self::new(serial, awaits) }
    }

    /// Whether the message is needed for a retransmission, and is only on disk.
    fn is_unloaded(&self) -> bool {
        self.seq != 0 && self.delivery.is_none() && self.awaits != AckKind::PubComp
    }
}

/// What a restored exchange awaits until its message has been read back: PUBACK or PUBREC, since its QoS is not known.
/// A sender never awaits PUBREL, so that value is free to mean this.
const EITHER: AckKind = AckKind::PubRel;
/// The index in [`Totals::weights`] for messages that are recorded in the journal.
const RECORDED: usize = 3;

#[inline]
fn weight_index(delivery: &Delivery) -> usize {
    if delivery.journal_lane.is_some() { RECORDED } else { delivery.message.priority() as usize }
}

#[inline]
fn first_ack(qos: QoS) -> AckKind {
    if qos == QoS::ExactlyOnce { AckKind::PubRec } else { AckKind::PubAck }
}

/// An acknowledgement of the wrong kind for its exchange.
pub struct UnexpectedAck;

/// What an acknowledgement did to the window.
#[derive(Clone, Copy, Default)]
pub struct AckOutcome {
    /// The packet identifier belonged to an open exchange.
    pub is_known: bool,
    /// The exchange has advanced, and the journal must be told.
    pub must_record: bool,
}

/// A message that has been taken out of a session to make room.
pub struct Evicted {
    pub delivery: Delivery,
    /// False if it has been sent on the current connection, so that the client may still acknowledge it.
    pub is_lost: bool,
}

/// How much a session has in flight.
#[derive(Clone, Copy)]
pub struct InFlightTotals {
    /// The open exchanges that have been sent on the current connection.
    pub count: usize,
    /// The [weight](Delivery::weight) of the messages in flight that are in memory.
    pub weight: usize,
}

/// Sums over the messages that the window has in memory.
struct Totals {
    /// The weights of unrecorded messages by [`Priority`], and then that of all recorded ones.
    weights: [usize; 4],
    payload_bytes: usize,
    extra_cost: usize,
}

impl Totals {
    /// Adds a message to the sums, or subtracts it, depending on `change`.
    #[inline]
    fn apply(&mut self, delivery: &Delivery, change: impl Fn(&mut usize, usize)) {
        change(&mut self.weights[weight_index(delivery)], delivery.weight());
        change(&mut self.payload_bytes, delivery.message.payload_len());
        change(&mut self.extra_cost, delivery.extra_cost());
    }

    /// Takes the message out of a slot, and out of the sums.
    #[inline]
    fn take(&mut self, slot: &mut Slot) -> Option<Delivery> {
        let delivery = slot.delivery.take()?;
        self.apply(&delivery, |total, part| *total -= part);
        Some(delivery)
    }
}

/// A session's open exchanges.
#[derive(Default)]
pub struct Window {
    /// `None` while there is nothing in it, so that an idle session stays small.
    open: Option<Box<Exchanges>>,
    next_serial: u64,
    /// The most exchanges that the client accepts at once. 0 while it is offline.
    pub limit: u16,
    /// The last this many serial numbers are open exchanges at QoS 1 without messages. They need no slots while they are
    /// few and are acknowledged in order. This is 0 unless `open` is `None`.
    counted: u16,
}

/// The part of a [`Window`] that only open exchanges need.
struct Exchanges {
    slots: VecDeque<Slot>,
    /// How many slots, from the front, have been sent on the current connection. The rest wait to be retransmitted.
    sent: usize,
    totals: Totals,
    /// For `low` and for `normal` priority: no message that can be shed has a lower serial number, so a search starts
    /// there.
    shed_from: [u64; 2],
    /// Identifiers that no new exchange may take. Only a bridge has any.
    reserved: Option<Box<PacketIdSet>>,
}

static NO_EXCHANGES: Exchanges = Exchanges::new();

impl Exchanges {
    const fn new() -> Self {
        let totals = Totals { weights: [0; 4], payload_bytes: 0, extra_cost: 0 };
        Self { slots: VecDeque::new(), sent: 0, totals, shed_from: [0; 2], reserved: None }
    }

    /// The capacity that the slots must grow to for `more` exchanges, if they must.
    #[inline]
    fn capacity_for(&self, more: usize) -> Option<usize> {
        let needed = self.slots.len() + more;
        (needed > self.slots.capacity()).then(|| needed.max(2 * self.slots.len()).max(SMALLEST_CAPACITY))
    }

    /// Makes room for `more` exchanges, and says whether that took an allocation.
    #[inline]
    fn reserve(&mut self, more: usize) -> bool {
        self.capacity_for(more).inspect(|capacity| self.slots.reserve_exact(capacity - self.slots.len())).is_some()
    }

    /// Removes a slot, whose message must have been taken out.
    #[inline]
    fn remove(&mut self, at: usize) {
        if at == 0 {
            self.slots.pop_front();
        } else {
            self.slots.remove(at);
        }
        self.sent -= usize::from(at < self.sent);
    }

    /// Gives up on a message. A QoS 1 exchange ends. One at QoS 2 goes on with PUBREL, because the client may hold its
    /// identifier already.
    fn abandon(&mut self, at: usize) {
        let slot = &mut self.slots[at];
        self.totals.take(slot);
        if std::mem::replace(&mut slot.awaits, AckKind::PubComp) == AckKind::PubAck {
            self.remove(at);
        }
    }
}

impl Window {
    #[inline]
    fn open(&self) -> &Exchanges {
        self.open.as_deref().unwrap_or(&NO_EXCHANGES)
    }

    /// Gives the [counted](Self::counted) exchanges slots, so call it before `next_serial` changes.
    #[inline]
    fn open_mut(&mut self) -> &mut Exchanges {
        self.open.get_or_insert_with(|| {
            let serials = self.next_serial - u64::from(std::mem::take(&mut self.counted))..self.next_serial;
            let slots: VecDeque<_> = serials.map(|serial| Slot::without_message(serial, AckKind::PubAck)).collect();
            Box::new(Exchanges { sent: slots.len(), slots, ..Exchanges::new() })
        })
    }

    /// The heap bytes that the window takes, apart from its messages.
    #[inline]
    pub fn overhead(&self) -> usize {
        self.open.as_ref().map_or(0, |open| {
            let slots = heap_size(open.slots.capacity() * size_of::<Slot>());
            heap_size(size_of::<Exchanges>()) + slots + open.totals.extra_cost
        })
    }

    /// The weight of the unrecorded messages of one priority.
    #[inline]
    pub fn weight_of(&self, priority: Priority) -> usize {
        self.open().totals.weights[priority as usize]
    }

    /// The weight of the messages that are not recorded in the journal.
    #[inline]
    pub fn unrecorded_weight(&self) -> usize {
        self.open().totals.weights[..RECORDED].iter().sum()
    }

    /// The weight of the messages that are in memory and could be read back from the journal.
    #[inline]
    pub fn recorded_weight(&self) -> usize {
        self.open().totals.weights[RECORDED]
    }

    #[inline]
    pub fn capacity(&self) -> usize {
        self.open().slots.capacity()
    }

    /// How many exchanges are open.
    #[inline]
    pub fn len(&self) -> usize {
        self.open().slots.len() + usize::from(self.counted)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// How many messages the client has not confirmed, wherever they are.
    pub fn message_count(&self) -> usize {
        let is_unconfirmed = |slot: &&Slot| {
            slot.delivery.is_some()
                || slot.is_unloaded()
                || (slot.is_without_message && slot.awaits != AckKind::PubComp)
        };
        self.open().slots.iter().filter(is_unconfirmed).count() + usize::from(self.counted)
    }

    /// What is in flight now, including recorded messages.
    #[inline]
    pub fn in_flight_totals(&self) -> InFlightTotals {
        InFlightTotals {
            count: self.open().sent + usize::from(self.counted),
            weight: self.open().totals.weights.iter().sum(),
        }
    }

    pub fn payload_bytes(&self) -> usize {
        self.open().totals.payload_bytes
    }

    /// When the broker received the oldest of the messages that are in memory.
    pub fn oldest_received(&self) -> Option<Instant> {
        self.open().slots.iter().find_map(|slot| Some(slot.delivery.as_ref()?.message.envelope().received))
    }

    /// The sequence number of the oldest message in flight that is only on disk.
    pub fn first_unloaded(&self) -> Option<Seq> {
        self.open().slots.iter().find(|slot| slot.is_unloaded()).map(|slot| slot.seq)
    }

    /// The identifiers of the exchanges that may be at QoS 2, which the receiver may hold until it gets PUBREL.
    pub fn qos2_ids(&self) -> impl Iterator<Item = PacketId> {
        self.open().slots.iter().filter(|slot| slot.awaits != AckKind::PubAck).map(|slot| id_of(slot.serial))
    }

    /// The acknowledgement that an exchange awaits, and its message if that is in memory.
    #[inline]
    pub fn exchange(&self, id: PacketId) -> Option<(AckKind, Option<&Delivery>)> {
        self.position(id).map(|at| (self.open().slots[at].awaits, self.open().slots[at].delivery.as_ref()))
    }

    /// Changes the acknowledgement that an exchange awaits.
    #[inline]
    pub fn set_awaited(&mut self, id: PacketId, kind: AckKind) {
        if let Some(at) = self.position(id) {
            self.open_mut().slots[at].awaits = kind;
        }
    }

    /// How many more exchanges the client would accept.
    #[inline]
    pub fn free_slots(&self) -> usize {
        usize::from(self.limit).saturating_sub(self.len())
    }

    /// Whether another exchange may begin. `max_bytes` is `max_inflight_bytes`.
    #[inline]
    pub fn has_room(&self, max_bytes: Option<usize>) -> bool {
        // Finding a free identifier among many old ones would be slow.
        let is_crowded = self.open().slots.len() > IDS as usize / 2 && self.has_wrapped();
        // The size of an unloaded message is not known, so it counts as filling `max_bytes`.
        let is_below =
            |max| self.open().totals.payload_bytes < max && !self.open().slots.front().is_some_and(Slot::is_unloaded);
        self.free_slots() > 0 && !is_crowded && max_bytes.is_none_or(is_below)
    }

    /// The bytes that one more exchange would allocate, if the window has outgrown its usual capacity and is full.
    #[inline]
    pub fn next_allocation(&self) -> Option<usize> {
        let len = self.open().slots.len();
        (len >= USUAL_CAPACITY && len == self.open().slots.capacity()).then_some(2 * len * size_of::<Slot>())
    }

    #[inline]
    pub fn has_retransmits(&self) -> bool {
        self.open().sent < self.open().slots.len()
    }

    /// Whether the packet identifiers have wrapped around since the oldest open exchange began.
    #[inline]
    fn has_wrapped(&self) -> bool {
        self.open().slots.front().is_some_and(|oldest| self.next_serial - oldest.serial >= IDS)
    }

    /// The packet identifier for the next exchange. The window must have a free slot.
    #[inline]
    pub fn next_id(&mut self) -> PacketId {
        while self.is_reserved(id_of(self.next_serial))
            || (self.has_wrapped() && self.position(id_of(self.next_serial)).is_some())
        {
            self.next_serial += 1;
        }
        id_of(self.next_serial)
    }

    /// The packet identifier that was used last, or 0 before the first.
    pub fn last_packet_id(&self) -> u16 {
        self.next_serial.checked_sub(1).map_or(0, |serial| id_of(serial).get())
    }

    /// Leaves a gap in the packet identifiers, for dropped messages. Mosquitto numbers messages as it queues them, so
    /// its clients see such gaps too.
    pub fn skip_ids(&mut self, count: usize) {
        if self.counted > 0 {
            self.open_mut();
        }
        self.next_serial += count as u64;
    }

    /// Opens the exchange for a message that has been sent with [`Self::next_id`]. `copy` says which of the session's
    /// copies of the message it is, and `is_recorded` whether the journal has a record of the exchange.
    #[inline]
    pub fn push(&mut self, delivery: Delivery, copy: u32, is_recorded: bool) -> Growth {
        let (serial, awaits, seq) = (self.next_serial, first_ack(delivery.qos), delivery.seq());
        let open = self.open_mut();
        let growth = if open.reserve(1) {
            Growth::Major
        } else {
            Growth::of(open.totals.weights[weight_index(&delivery)], &delivery)
        };
        open.totals.apply(&delivery, |total, part| *total += part);
        open.slots.push_back(Slot { delivery: Some(delivery), seq, copy, is_recorded, ..Slot::new(serial, awaits) });
        open.sent += 1;
        self.next_serial += 1;
        if self.free_slots() == 0 { Growth::Major } else { growth }
    }

    /// The index of the exchange with this identifier. Serial numbers are usually consecutive, so it can be computed.
    #[inline]
    fn position(&self, id: PacketId) -> Option<usize> {
        let oldest = self.open().slots.front()?.serial;
        if id_of(oldest) == id {
            return Some(0);
        }
        // The distance from `oldest` to the first serial number, at or after it, that has this identifier.
        let ahead = (u64::from(id.get()) - 1 + IDS - oldest % IDS) % IDS;
        if self.open().slots.get(ahead as usize).is_some_and(|slot| slot.serial == oldest + ahead) {
            return Some(ahead as usize);
        }
        self.search(id, oldest + ahead)
    }

    /// Searches for an identifier from `serial` on, once for each time that the identifiers have wrapped around.
    fn search(&self, id: PacketId, mut serial: u64) -> Option<usize> {
        loop {
            let at = self.open().slots.partition_point(|slot| slot.serial < serial);
            let found = self.open().slots.get(at)?.serial;
            if id_of(found) == id {
                return Some(at);
            }
            // Go on at the first serial number beyond `found` that has this identifier.
            serial += (found - serial).div_ceil(IDS) * IDS;
        }
    }

    /// Applies a PUBACK, PUBREC or PUBCOMP.
    #[inline]
    pub fn acknowledge(
        &mut self,
        kind: AckKind,
        id: PacketId,
        is_failure: bool,
        spares: &mut SpareBlocks,
    ) -> Result<AckOutcome, UnexpectedAck> {
        if self.counted > 0 {
            if kind == AckKind::PubAck && id == id_of(self.next_serial - u64::from(self.counted)) {
                self.counted -= 1;
                return Ok(AckOutcome { is_known: true, must_record: false });
            }
            self.open_mut();
        }
        let Some(at) = self.position(id) else { return Ok(AckOutcome::default()) };
        let open = self.open_mut();
        let slot = &mut open.slots[at];
        let is_over = match (slot.awaits, kind) {
            // After a successful PUBREC, even a repeated one, the exchange goes on with PUBREL.
            (AckKind::PubRec | AckKind::PubComp | EITHER, AckKind::PubRec) if !is_failure => false,
            (EITHER, AckKind::PubAck | AckKind::PubRec) => true,
            (awaited, kind) if awaited == kind => true,
            _ => return Err(UnexpectedAck),
        };
        // A repeated PUBREC changes nothing, so it needs no record.
        let must_record = slot.is_recorded && (is_over || slot.awaits != AckKind::PubComp);
        slot.awaits = AckKind::PubComp;
        if let Some(delivery) = open.totals.take(slot) {
            spares.recycle(delivery.message);
        }
        if is_over {
            open.remove(at);
        }
        Ok(AckOutcome { is_known: true, must_record })
    }

    /// Frees the capacity that the open exchanges do not need.
    #[inline]
    pub fn shrink(&mut self) {
        self.open.take_if(|open| open.slots.is_empty() && open.reserved.is_none());
        if let Some(open) = &mut self.open
            && open.slots.capacity() > 8 * open.slots.len().max(USUAL_CAPACITY)
        {
            open.slots.shrink_to(2 * open.slots.len());
        }
    }

    /// The open exchanges, oldest first, each with its message if that is in memory.
    pub fn exchanges(&self) -> impl Iterator<Item = (PacketId, Option<&Delivery>)> {
        let counted =
            (self.next_serial - u64::from(self.counted)..self.next_serial).map(|serial| (id_of(serial), None));
        self.open().slots.iter().map(|slot| (id_of(slot.serial), slot.delivery.as_ref())).chain(counted)
    }

    /// The serial number of the next exchange.
    pub fn end(&self) -> u64 {
        self.next_serial
    }

    /// Whether a message from before [`Self::end`] was `end` has yet to be accepted.
    pub fn has_unanswered_before(&self, end: u64) -> bool {
        self.open().slots.iter().take_while(|slot| slot.serial < end).any(|slot| slot.awaits != AckKind::PubComp)
    }

    /// The sequence numbers of the recorded messages in flight.
    pub fn seqs(&self) -> impl Iterator<Item = Seq> {
        self.open().slots.iter().map(|slot| slot.seq).filter(|seq| *seq != 0)
    }

    /// Takes out the oldest unrecorded message of `low` or `normal` priority, to make room.
    pub fn shed(&mut self, priority: Priority) -> Option<Evicted> {
        let open = self.open.as_mut()?;
        let from = &mut open.shed_from[priority as usize];
        let start = open.slots.partition_point(|slot| slot.serial < *from);
        let is_wanted = |slot: &Slot| slot.delivery.as_ref().is_some_and(|it| weight_index(it) == priority as usize);
        let at = start + open.slots.range(start..).position(is_wanted)?;
        *from = open.slots[at].serial;
        let delivery = open.totals.take(&mut open.slots[at])?;
        let is_lost = at >= open.sent;
        if is_lost {
            open.abandon(at);
        }
        Some(Evicted { delivery, is_lost })
    }
}
