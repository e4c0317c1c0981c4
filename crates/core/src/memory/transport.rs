//! Lets the server charge the memory of TLS and WebSocket state to the broker's budget, from any of its threads.

use super::{Account, Charge, Tier};

/// Memory that a transport holds. It returns to the budget when this value is dropped.
pub struct TransportCharge(Charge);

impl TransportCharge {
    pub fn bytes(&self) -> usize {
        self.0.bytes()
    }
}

/// Access to the budget for one thread or one connection, in the tier for connections.
pub struct TransportBudget(pub(crate) Account);

impl TransportBudget {
    /// Charges `bytes`, or returns `None` if there is no room.
    pub fn grant(&self, bytes: usize) -> Option<TransportCharge> {
        self.0.has_room(bytes, Tier::Client).then(|| TransportCharge(self.0.charge(bytes)))
    }

    /// Whether half of the budget would still be free with `bytes` more.
    pub fn is_plentiful(&self, bytes: usize) -> bool {
        self.0.budget().excess_over_half(bytes) == 0
    }

    /// Whether there is room for a buffer that a peer could hold for as long as it likes.
    #[inline]
    pub fn has_room_for_buffer(&self, bytes: usize) -> bool {
        self.0.has_room(bytes, Tier::Persistent)
    }

    /// Changes a charge to the size of what has been allocated already. Says whether the budget is still within its limit.
    pub fn set(&self, charge: &mut TransportCharge, bytes: usize) -> bool {
        charge.0.resize(bytes, &self.0);
        // Each connection has its own access to the budget, so none may keep credit.
        self.0.flush_charges();
        self.0.budget().used() <= self.0.budget().limit()
    }

    /// Changes the size of a charge, and says whether there was room for that.
    #[must_use]
    pub fn resize(&self, charge: &mut TransportCharge, bytes: usize) -> bool {
        let fits = bytes <= charge.0.bytes() || self.0.has_room(bytes - charge.0.bytes(), Tier::Client);
        if fits {
            charge.0.resize(bytes, &self.0);
        }
        fits
    }
}
