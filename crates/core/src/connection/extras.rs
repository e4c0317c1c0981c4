//! The state that few connections ever need. It has an allocation of its own, so that an idle connection stays small.

use super::StallDebt;
use super::aliases::Aliases;
use super::record_reservation::RecordReservation;
use super::weir_peer::WeirPeer;
use crate::base::Instant;

#[derive(Default)]
pub(super) struct Extras {
    pub aliases: Option<Box<Aliases>>,
    pub weir_peer: Option<Box<WeirPeer>>,
    /// How long this publisher has lately been paused for slow subscribers.
    pub stall_debt: StallDebt,
    /// When the connection is closed at the latest, if it [is draining](super::Connection::is_draining).
    pub drain_deadline: Option<Instant>,
    /// The store, and not memory, had no room for the last message that was refused.
    pub is_refused_by_store: bool,
    /// How many bytes are still to come of a packet that has been refused unread.
    pub bytes_to_skip: u32,
    /// The connection has TLS. See `record_reservation.rs` for both fields.
    pub reads_records: bool,
    pub record_reservation: Option<RecordReservation>,
}
