//! Exchanges whose messages are not kept, because their session will never retransmit them.

use weir_codec::{AckKind, PacketId, QoS};

use super::{IDS, Slot, USUAL_CAPACITY, Window, first_ack, id_of};
use crate::session::outgoing::Growth;

impl Window {
    /// Whether the client accepts `count` more exchanges, and the first `count` of [`Self::next_ids`] are free for them.
    #[inline]
    pub fn has_consecutive_ids(&self, count: usize) -> bool {
        let open = self.open();
        count <= self.free_slots()
            && open.reserved.is_none()
            && open.slots.front().is_none_or(|oldest| self.next_serial + count as u64 - oldest.serial <= IDS)
    }

    /// The packet identifiers from the next one on.
    #[inline]
    pub fn next_ids(&self) -> impl Iterator<Item = PacketId> + use<> {
        std::iter::successors(Some(id_of(self.next_serial)), |id| Some(id.checked_add(1).unwrap_or(PacketId::MIN)))
    }

    /// The bytes that `count` more exchanges could allocate, if any.
    #[inline]
    pub fn allocation_for(&self, count: usize) -> Option<usize> {
        self.open().capacity_for(count).map(|capacity| capacity * size_of::<Slot>())
    }

    /// Opens the exchanges for `count` messages that have been sent with [`Self::next_ids`].
    #[inline]
    pub fn push_without_messages(&mut self, count: usize, qos: QoS) -> Growth {
        let serials = self.next_serial..self.next_serial + count as u64;
        let mut has_allocated = false;
        if self.open.is_none() && qos == QoS::AtLeastOnce && self.len() + count <= USUAL_CAPACITY {
            self.counted += count as u16;
        } else {
            let open = self.open_mut();
            has_allocated = open.reserve(count);
            open.slots.extend(serials.clone().map(|serial| Slot::without_message(serial, first_ack(qos))));
            open.sent += count;
        }
        self.next_serial = serials.end;
        if has_allocated || self.free_slots() == 0 { Growth::Major } else { Growth::Minor }
    }

    /// Removes the exchanges without messages, once their connection has closed. Returns how many of those messages the
    /// client had not confirmed.
    pub fn remove_without_messages(&mut self) -> usize {
        let Some(open) = &mut self.open else { return std::mem::take(&mut self.counted).into() };
        let is_unconfirmed = |slot: &&Slot| slot.is_without_message && slot.awaits != AckKind::PubComp;
        let (unconfirmed, before) = (open.slots.iter().filter(is_unconfirmed).count(), open.slots.len());
        open.slots.retain(|slot| !slot.is_without_message);
        open.sent -= before - open.slots.len();
        unconfirmed
    }
}
