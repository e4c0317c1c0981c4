//! A bridge's caps on bytes and messages a second.

use super::BridgeSettings;
use crate::Instant;

/// How far it may run ahead, which lets a fast cap be met with timers of a millisecond.
const BURST_NANOS: u128 = 50 * MILLI;
const MILLI: u128 = 1_000_000;

/// The time in nanoseconds up to which what has been sent is paid for.
#[derive(Default)]
pub struct Throttle(u128);

impl Throttle {
    /// When the next message may leave, unless it may now.
    #[inline]
    pub fn wait(&self, now: Instant) -> Option<Instant> {
        (self.0 > u128::from(now.0) * MILLI + BURST_NANOS)
            .then(|| Instant((self.0 - BURST_NANOS / 2).div_ceil(MILLI) as u64))
    }

    #[inline]
    pub fn pay(&mut self, len: usize, settings: &BridgeSettings, now: Instant) {
        let nanos = |count: usize, cap: Option<u64>| cap.map(|cap| count as u128 * 1000 * MILLI / u128::from(cap));
        if let Some(cost) = nanos(len, settings.max_bytes_per_sec).max(nanos(1, settings.max_messages_per_sec)) {
            self.0 = self.0.max(u128::from(now.0) * MILLI) + cost;
        }
    }
}
