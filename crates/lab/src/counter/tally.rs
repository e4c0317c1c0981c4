//! What came from one publisher in one cell, by the study's definitions.

use crate::clock::Nanos;
use crate::load::{Flow, Ranges};

#[derive(Default)]
pub struct Tally {
    seen: Ranges,
    pub holes: usize,
    pub flow: Flow,
    /// What it says that it sent.
    pub total: Option<u64>,
}

fn percent(part: u64, whole: u64) -> Option<f64> {
    (whole > 0).then(|| 100.0 * part as f64 / whole as f64)
}

impl Tally {
    pub fn note(&mut self, counter: u64, now: Nanos) {
        if self.seen.insert(counter, &mut self.holes) {
            self.flow.note(counter, now, 0, false, true);
        } else {
            self.flow.duplicated += 1;
        }
    }

    pub fn arrivals(&self) -> u64 {
        self.flow.received + self.flow.duplicated
    }

    /// Loss by the highest counter, true loss, disorder and repeats in percent, and the gaps' mean and deviation.
    pub fn figures(&self) -> [Option<f64>; 6] {
        let (flow, gaps) = (&self.flow, self.flow.rhythm.intervals_ms());
        [
            flow.formula_loss().map(|share| 100.0 * share),
            self.total.and_then(|total| percent(total.saturating_sub(flow.received), total)),
            percent(flow.out_of_order, self.arrivals()),
            percent(flow.duplicated, self.arrivals()),
            gaps.map(|gaps| gaps.mean),
            gaps.map(|gaps| gaps.sd),
        ]
    }
}
