//! What a trial can do beside its load: play or ask a board, send malformed packets, and record handshakes.

pub mod device;
mod malformed;
mod sensor;
pub mod trace;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use anyhow::{Context, Result, ensure};
use weir_codec::Version;

use crate::clock::{Clock, Nanos, millis};
use crate::net::{Endpoint, Solo};
use crate::results::Scores;
use crate::scenario::{Board, Sides};
use crate::stats;
use device::Device;

/// Where they happen.
#[derive(Clone, Copy)]
pub struct Venue<'v> {
    pub endpoint: &'v Endpoint,
    pub version: Version,
    pub clock: Clock,
    pub run: &'v str,
    /// What their topics start with.
    pub base: &'v str,
    pub seed: u64,
}

impl Venue<'_> {
    fn connect(&self, role: &str) -> Result<Solo> {
        Solo::connect(self.endpoint, self.version, &format!("lab{}{role}", self.run), self.clock)
    }

    /// The median of so many pings, which the broker answers without routing anything.
    fn baseline(&self, pings: u32) -> Result<Option<f64>> {
        let mut solo = self.connect("ping")?;
        let ping = |_| {
            let sent: Nanos = self.clock.now();
            solo.settle().map(|()| millis(self.clock.now() - sent))
        };
        let round_trips = (0..pings).map(ping).collect::<Result<Vec<_>>>()?;
        solo.disconnect();
        Ok(stats::quantile(&round_trips, 0.5))
    }
}

/// Runs `load` with the sides going on around it, and adds what they found to its scores.
pub fn around<T>(sides: &Sides, venue: Venue<'_>, load: impl FnOnce() -> Result<(Scores, T)>) -> Result<(Scores, T)> {
    let baseline = (sides.pings > 0).then(|| venue.baseline(sides.pings)).transpose().context("the baseline")?;
    let handshakes = sides.has_trace.then(|| trace::record(&venue)).transpose().context("the trace")?;
    let (is_over, (ready, has_subscribed)) = (AtomicBool::new(false), std::sync::mpsc::channel::<()>());
    let is_over_now = &|| is_over.load(Relaxed);
    let play = move || {
        let mut device = Device::new(venue.connect("board")?, venue.base)?;
        drop(ready);
        device.serve(venue.clock, is_over_now)
    };
    thread::scope(|scope| {
        let device = Some(play).filter(|_| sides.board == Some(Board::Own)).map(|play| scope.spawn(play));
        // It ends when the sender is dropped, as it also is by a failure.
        _ = has_subscribed.recv();
        let sensor = sides.sensor.map(|sensor| scope.spawn(move || sensor::listen(&venue, sensor, is_over_now)));
        let malformed =
            sides.malformed_per_s.map(|rate| scope.spawn(move || malformed::send(&venue, rate, is_over_now)));
        let loaded = load();
        // The sensor ends by itself, once its readings have come or have stopped coming.
        is_over.store(loaded.is_err(), Relaxed);
        let readings = sensor.map(|thread| thread.join().expect("the sensor does not panic"));
        is_over.store(true, Relaxed);
        let served = device.map(|thread| thread.join().expect("the board does not panic"));
        let malformed = malformed.map(|thread| thread.join().expect("the sender does not panic"));
        let (mut scores, rest) = loaded?;
        served.transpose().context("the board")?;
        (scores.ping_ms, scores.trace) = (baseline.flatten(), handshakes.unwrap_or_default());
        scores.counts.traced = scores.trace.iter().filter(|packet| packet.qos.is_some()).count() as u64;
        scores.counts.malformed = malformed.unwrap_or(0);
        if let Some(readings) = readings.transpose().context("the sensor")? {
            ensure!(readings.counts.delivered > 0, "no reading came: is a board listening under {}?", venue.base);
            scores.counts.add(&readings.counts);
            scores.interval_ms = readings.intervals;
        }
        Ok((scores, rest))
    })
}
