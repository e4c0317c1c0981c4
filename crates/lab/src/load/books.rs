//! What all of a worker's clients write to.

use std::ops::Range;

use super::Counts;
use super::latency::Spread;
use super::ledger::Ledger;
use super::recorder::Recorder;
use super::stamp::Payloads;
use crate::clock::Nanos;

pub struct Books<'t> {
    pub ledger: Ledger<'t>,
    pub counts: Counts,
    pub recorder: Recorder,
    /// From a message's planned time to its PUBACK or PUBREC.
    pub acknowledgements: Spread,
    pub payloads: &'t Payloads,
    /// A wildcard may bring these, which are neither the load's nor a stranger's.
    pub probe_topic: &'t str,
    pub prefix: &'t str,
    pub is_strained: &'t std::sync::atomic::AtomicBool,
    pub random: fastrand::Rng,
    /// Packets for the client that is being served.
    pub out: Vec<u8>,
    /// Messages handed to connections: all of them, and those since the warm-up.
    pub sent: u64,
    pub sent_since_zero: u64,
    pub last_sent: Nanos,
    /// When something last happened that brings the end nearer.
    pub progress_at: Nanos,
    /// From the first to the last of a series of windows that were written off with nothing arriving between.
    pub starved: Range<Nanos>,
    pub in_flight: u64,
    pub retained_awaited: u64,
}
