//! Charges the budget for the TLS and WebSocket layers of an accepted connection, by what they hold at each moment.
//!
//! An idle connection has no buffers. OpenSSL needs one while it has part of a record, or more than the caller has read.
//! A slow socket needs one for the chunk that it has not taken. When there is no room for buffers that a peer could hold,
//! the connection leaves a record in the socket until it is whole, and writes small chunks.

use std::io;

use weir_core::{RECORD_BUFFER_BYTES, TransportBudget, TransportCharge, heap_size};

use super::{BufferedSocket, MAX_CHUNK_BYTES, Wrapped};
use crate::platform;

/// The size of a chunk while there is no room for a buffer.
const SMALL_CHUNK_BYTES: usize = 768;
/// Every connection has paid for this much unsent output: a small chunk, its framing, and a pong or an alert.
const PREPAID_UNSENT_BYTES: usize = 1 << 10;

/// What the layers of a connection hold when its handshake ends.
pub struct LayerSizes {
    /// The net bytes that OpenSSL has allocated for the connection.
    pub openssl_bytes: isize,
    /// The least that is charged for OpenSSL. `openssl_bytes` is too low if shared state was freed in the same calls.
    pub min_openssl_bytes: usize,
    /// The bytes that never change, apart from the stream's own structures.
    pub other_bytes: usize,
}

impl LayerSizes {
    /// The bytes to charge while `unsent_bytes` wait for the socket.
    pub fn total(&self, unsent_bytes: usize) -> usize {
        let openssl = self.min_openssl_bytes.max(self.openssl_bytes.try_into().unwrap_or(0));
        heap_size(size_of::<Wrapped>()) + self.other_bytes + openssl + unsent_bytes.max(PREPAID_UNSENT_BYTES)
    }
}

/// The charge for one connection's layers.
pub struct LayerMemory {
    budget: TransportBudget,
    charge: TransportCharge,
    sizes: LayerSizes,
    has_passed_limit: bool,
}

impl LayerMemory {
    pub fn new(budget: TransportBudget, charge: TransportCharge, sizes: LayerSizes) -> Self {
        Self { budget, charge, sizes, has_passed_limit: false }
    }

    #[inline]
    pub fn has_room_for_buffer(&self) -> bool {
        self.budget.has_room_for_buffer(RECORD_BUFFER_BYTES)
    }

    /// The most bytes that may be sent at once.
    #[inline]
    pub fn chunk_len(&self) -> usize {
        if self.has_room_for_buffer() { MAX_CHUNK_BYTES } else { SMALL_CHUNK_BYTES }
    }

    /// Charges for what OpenSSL has allocated since [`platform::openssl_bytes`] was `before`, and for the unsent bytes.
    #[inline]
    pub fn update(&mut self, before: Option<isize>, socket: &BufferedSocket) {
        let growth = platform::openssl_bytes().zip(before).map_or(0, |(after, before)| after.wrapping_sub(before));
        self.sizes.openssl_bytes += growth;
        let total = self.sizes.total(socket.heap_bytes());
        if total != self.charge.bytes() {
            let is_within_limit = self.budget.set(&mut self.charge, total);
            let is_unreserved = growth > PREPAID_UNSENT_BYTES as isize && !socket.has_record_reservation;
            self.has_passed_limit |= is_unreserved && !is_within_limit;
        }
    }

    /// Fails if OpenSSL has taken the budget past its limit for this connection. A peer can make it allocate without a
    /// long record, by beginning a handshake message and not finishing it.
    #[inline]
    pub fn check_within_limit(&self) -> io::Result<()> {
        if self.has_passed_limit {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "out of memory (no room for its TLS state)"));
        }
        Ok(())
    }
}
