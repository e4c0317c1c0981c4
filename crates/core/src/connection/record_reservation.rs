//! Memory that lets a TLS connection finish what it has begun to read, while memory is short.
//!
//! TLS is decrypted a record at a time, and records do not end where packets do. So a connection may need a buffer for the
//! rest of a record and one for a packet, both at once. If connections took the two separately, each could hold one and wait
//! for the other. A connection therefore reserves both before it takes either, until it has neither.

use std::sync::Arc;

use super::{Connection, MIN_READ, PROGRESS_INTERVAL, SMALL_PACKET};
use crate::context::Context;
use crate::memory::{Charge, Tier};

/// The most that the buffer of a record takes, which is more than a small packet does.
pub const RECORD_BUFFER_BYTES: usize = SMALL_PACKET + (2 << 10);

/// The room that a reservation needs.
pub const RECORD_RESERVATION_ROOM: usize = 2 * RECORD_BUFFER_BYTES;

pub(super) struct RecordReservation {
    _charge: Charge,
    /// A clone of [`Context::record_reservations`].
    _counted: Arc<()>,
}

impl Connection {
    /// Says that the connection's transport reads whole records.
    pub fn set_reads_records(&mut self) {
        self.extras_mut().reads_records = true;
    }

    #[inline]
    pub fn reads_records(&self) -> bool {
        self.extras.as_ref().is_some_and(|extras| extras.reads_records)
    }

    #[inline]
    pub fn has_record_reservation(&self) -> bool {
        self.extras.as_ref().is_some_and(|extras| extras.record_reservation.is_some())
    }

    /// Makes the reservation unless the connection has it, and says whether it has it now. The charge is for the second
    /// buffer, because the first is charged as the caller takes it.
    ///
    /// A shard's first reservation needs no room, so that its TLS connections go on even if `critical` messages fill memory.
    pub fn reserve_for_record(&mut self, tier: Tier, cx: &mut Context) -> bool {
        let is_first = Arc::strong_count(&cx.record_reservations) == 1;
        if is_first || (!self.has_record_reservation() && cx.memory.has_room(RECORD_RESERVATION_ROOM, tier)) {
            let (_charge, _counted) = (cx.memory.charge(RECORD_BUFFER_BYTES), Arc::clone(&cx.record_reservations));
            self.extras_mut().record_reservation = Some(RecordReservation { _charge, _counted });
            self.set_timer(cx.env.now + PROGRESS_INTERVAL, &mut cx.out);
        }
        self.has_record_reservation()
    }

    /// Ends the reservation unless the input holds more than every connection has paid for. The transport must hold no
    /// part of a record.
    pub fn release_record_reservation(&mut self) {
        if self.input.as_ref().is_none_or(|input| input.capacity() <= MIN_READ) {
            self.extras_mut().record_reservation = None;
        }
    }
}
