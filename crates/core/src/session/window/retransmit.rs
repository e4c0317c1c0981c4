//! Retransmission: going on with the open exchanges after a reconnect or a restart [MQTT-4.4.0-1].

use weir_codec::{AckKind, PacketId, QoS};
use weir_store::Seq;

use super::{EITHER, Exchanges, IDS, Slot, Window, first_ack, id_of};
use crate::routing::Delivery;

/// How many messages are read back from the journal in one request.
const LOADED_AT_ONCE: usize = 256;

/// The next step of retransmitting.
pub enum Retransmit<'a> {
    Publish(PacketId, &'a Delivery),
    /// PUBREL must be sent.
    Release(PacketId),
    /// The messages with these sequence numbers must first be read from the journal.
    Load(Vec<Seq>),
}

impl Window {
    /// What to retransmit next. `None` if nothing is left, or the client's Receive Maximum allows no more for now.
    pub fn next_retransmit(&self) -> Option<Retransmit<'_>> {
        let Exchanges { ref slots, sent, .. } = *self.open();
        let slot = slots.get(sent)?;
        match &slot.delivery {
            None if slot.is_unloaded() && sent >= self.limit.into() => None,
            None if slot.is_unloaded() => {
                let unloaded = slots.range(sent..).take(LOADED_AT_ONCE).filter(|slot| slot.is_unloaded());
                Some(Retransmit::Load(unloaded.map(|slot| slot.seq).collect()))
            }
            None => Some(Retransmit::Release(id_of(slot.serial))),
            Some(delivery) => (sent < self.limit.into()).then(|| Retransmit::Publish(id_of(slot.serial), delivery)),
        }
    }

    /// Moves on, after what [`Self::next_retransmit`] returned has been sent.
    pub fn advance_retransmit(&mut self) {
        self.open_mut().sent += 1;
    }

    /// Gives up on the message that [`Self::next_retransmit`] returned. Returns whether its exchange is in the journal.
    pub fn abandon_retransmit(&mut self) -> bool {
        let open = self.open_mut();
        let is_recorded = open.slots[open.sent].is_recorded;
        open.abandon(open.sent);
        is_recorded
    }

    /// Ends the exchange that [`Self::next_retransmit`] returned, without PUBREL. Returns whether it is in the journal.
    pub fn finish_retransmit(&mut self) -> bool {
        let open = self.open_mut();
        // `abandon` removes an exchange that awaits PUBACK, and would keep any other to send PUBREL.
        open.slots[open.sent].awaits = AckKind::PubAck;
        self.abandon_retransmit()
    }

    /// Marks every exchange for retransmission, and sets the limit to 0. Returns how many messages are now lost,
    /// because they were shed while in flight.
    pub fn rewind(&mut self) -> usize {
        self.limit = 0;
        let Some(open) = &mut self.open else { return 0 };
        let mut lost = 0;
        open.slots.retain_mut(|slot| {
            let is_shed = slot.delivery.is_none() && slot.seq == 0 && slot.awaits != AckKind::PubComp;
            if !is_shed {
                return true;
            }
            lost += 1;
            // An exchange that awaited PUBREC is at QoS 2, and stays to send PUBREL. One at QoS 1 is removed.
            std::mem::replace(&mut slot.awaits, AckKind::PubComp) == AckKind::PubRec
        });
        open.sent = 0;
        lost
    }

    /// Frees the messages that can be read back from the journal.
    pub fn unload(&mut self) {
        if self.recorded_weight() > 0 {
            let open = self.open_mut();
            for slot in open.slots.iter_mut().filter(|slot| slot.seq != 0) {
                open.totals.take(slot);
            }
        }
    }

    /// Puts back the messages that were found of those numbered `seqs`. Returns the missing numbers, and the
    /// identifiers of the exchanges that end because of it.
    ///
    /// The exchange of a missing message goes on with PUBREL if it may be at QoS 2, so that the client frees the
    /// identifier. The others end, because a client without QoS 2 may never answer a PUBREL. `has_qos2` decides for a
    /// restored exchange, whose QoS is not known.
    pub fn reload(&mut self, seqs: &[Seq], found: Vec<Delivery>, has_qos2: bool) -> (Vec<Seq>, Vec<PacketId>) {
        let (mut missing, mut ended) = (Vec::new(), Vec::new());
        let Some(open) = &mut self.open else { return (missing, ended) };
        for slot in open
            .slots
            .range_mut(open.sent..)
            .take(LOADED_AT_ONCE)
            .filter(|it| it.is_unloaded() && seqs.contains(&it.seq))
        {
            let has_matching_qos = |it: &&Delivery| {
                it.qos != QoS::AtMostOnce && (slot.awaits == EITHER || slot.awaits == first_ack(it.qos))
            };
            match found.iter().filter(|it| it.seq() == slot.seq).skip(slot.copy as usize).find(has_matching_qos) {
                Some(delivery) => {
                    open.totals.apply(delivery, |total, part| *total += part);
                    slot.awaits = first_ack(delivery.qos);
                    slot.delivery = Some(delivery.clone());
                }
                None => {
                    if slot.awaits == AckKind::PubAck || (slot.awaits == EITHER && !has_qos2) {
                        ended.push(id_of(slot.serial));
                    }
                    slot.awaits = AckKind::PubComp;
                    missing.push(slot.seq);
                }
            }
        }
        if !ended.is_empty() {
            open.slots.retain(|slot| !ended.contains(&id_of(slot.serial)));
        }
        (missing, ended)
    }

    /// Adds an exchange from the journal, without its message. With `seq` 0, only PUBREL is left to send.
    pub fn restore(&mut self, id: PacketId, seq: Seq, copy: u32) {
        // The first serial number, from `next_serial` on, for which `id_of` gives `id`.
        let serial = self.next_serial + (u64::from(id.get()) - 1 + IDS - self.next_serial % IDS) % IDS;
        let awaits = if seq == 0 { AckKind::PubComp } else { EITHER };
        self.open_mut().slots.push_back(Slot { seq, copy, is_recorded: true, ..Slot::new(serial, awaits) });
        self.next_serial = serial + 1;
    }

    /// Adds an exchange from the journal for a replayed retained message, which may be a stub without its payload.
    pub fn restore_replayed(&mut self, id: PacketId, delivery: Delivery) {
        self.restore(id, 0, 0);
        let open = self.open_mut();
        open.totals.apply(&delivery, |total, part| *total += part);
        if let Some(slot) = open.slots.back_mut() {
            slot.awaits = first_ack(delivery.qos);
            slot.delivery = Some(delivery);
        }
    }

    /// Of the next messages to retransmit, the sequence numbers of the stubs: retained messages whose payload is only
    /// on disk.
    pub fn next_stubs(&self) -> Vec<Seq> {
        let open = self.open();
        let next = open.slots.range(open.sent..).take(LOADED_AT_ONCE).filter_map(|slot| slot.delivery.as_ref());
        next.map(|it| it.message.envelope()).filter(|envelope| envelope.is_stub).map(|envelope| envelope.seq).collect()
    }

    /// Replaces stubs with the whole messages that have been read.
    pub fn fill_stubs(&mut self, found: &[Delivery]) {
        let Some(open) = &mut self.open else { return };
        for slot in open.slots.range_mut(open.sent..).take(LOADED_AT_ONCE) {
            if let Some(stub) = slot.delivery.as_mut().filter(|it| it.message.envelope().is_stub)
                && let Some(whole) = found.iter().find(|it| it.message.envelope().seq == stub.message.envelope().seq)
            {
                open.totals.apply(stub, |total, part| *total -= part);
                stub.message = whole.message.clone();
                open.totals.apply(stub, |total, part| *total += part);
            }
        }
    }
}
