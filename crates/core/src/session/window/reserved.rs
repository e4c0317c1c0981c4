//! Packet identifiers that a bridge keeps for QoS 2 messages outside its window, which the remote broker may hold
//! already.

use weir_codec::PacketId;

use super::{IDS, Window};
use crate::session::packet_id_set::PacketIdSet;

impl Window {
    #[inline]
    pub fn is_reserved(&self, id: PacketId) -> bool {
        self.open().reserved.as_ref().is_some_and(|ids| ids.contains(id))
    }

    pub fn set_reserved(&mut self, ids: &PacketIdSet) {
        self.open_mut().reserved = (ids.count() > 0).then(|| Box::new(ids.clone()));
    }

    /// Calls `begin` with this reserved identifier as the next one. If that begins an exchange, the identifier is
    /// reserved no longer. The numbering then goes on where it was, because other packets may be using the identifiers
    /// in between.
    pub fn with_reserved_id<T>(&mut self, id: PacketId, begin: impl FnOnce(&mut Self) -> T) -> T {
        let (serial, count, mut reserved) =
            (self.next_serial, self.open().slots.len(), self.open_mut().reserved.take());
        // Skip ahead to the first serial number that has this identifier.
        self.next_serial += (u64::from(id.get()) - 1 + IDS - serial % IDS) % IDS;
        let result = begin(self);
        let has_begun = self.open().slots.len() > count;
        if let Some(ids) = reserved.as_mut().filter(|_| has_begun) {
            ids.remove(id);
        }
        // Serial numbers must only go up. `serial + IDS` is beyond the new exchange's, and has the identifier of
        // `serial`.
        self.next_serial = if has_begun { serial + IDS } else { serial };
        self.open_mut().reserved = reserved;
        result
    }
}
