//! The statistics, against SciPy's on seeded samples.

use std::process::Command;

use serde_json::{Value, json};
use weir_lab::stats;

use crate::support::*;

/// Skewed, and with ties in every other pair.
fn samples(seed: u64) -> [Vec<f64>; 2] {
    let mut random = fastrand::Rng::with_seed(seed);
    let (most, steps) = ([8, 30, 400][seed as usize % 3], if seed.is_multiple_of(2) { 4.0 } else { 1e12 });
    [0.0, random.f64()].map(|shift| {
        let (len, scale) = (random.usize(4..=most), 1.0 + 3.0 * random.f64());
        (0..len).map(|_| ((shift - scale * (1.0 - random.f64()).ln()) * steps).round() / steps).collect()
    })
}

fn ours([a, b]: &[Vec<f64>; 2]) -> Value {
    let (welch, ranks, summary) =
        (stats::welch(a, b).unwrap(), stats::mann_whitney(a, b).unwrap(), stats::summarise(a).unwrap());
    let (xs, ys) = (&a[..a.len().min(b.len())], &b[..a.len().min(b.len())]);
    let (pearson, spearman) = (stats::pearson(xs, ys).unwrap(), stats::spearman(xs, ys).unwrap());
    json!({
        "quantiles": ([0.0, 0.25, 0.5, 0.99, 1.0].map(|share| stats::quantile(a, share))),
        "summary": [summary.mean, summary.sd, summary.margin],
        "welch": [welch.t, welch.df, welch.p, welch.low, welch.high, welch.hedges_g],
        "mann_whitney": [ranks.u, ranks.p, ranks.rank_biserial],
        "correlation": [pearson.r, pearson.p, spearman.r, spearman.p, stats::slope(xs, ys)],
    })
}

#[test]
fn every_statistic_matches_scipy() {
    let (lab, cases) = (Lab::new(), (0..120).map(samples).collect::<Vec<_>>());
    lab.write("cases.json", json!(cases).to_string());
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/outside/reference.py");
    let theirs = finish(Command::new("python3").arg(script).arg(lab.path("cases.json"))).with_status(0).json();
    for (seed, case) in cases.iter().enumerate() {
        for (name, values) in ours(case).as_object().unwrap() {
            for (at, value) in values.as_array().unwrap().iter().enumerate() {
                let (ours, theirs) = (value.as_f64().unwrap(), figure(&theirs, &format!("{seed}/{name}/{at}")));
                assert!(
                    (ours - theirs).abs() <= 1e-6 * theirs.abs() + 1e-12,
                    "{name} {at} of {seed}: {ours}, {theirs}"
                );
            }
        }
    }
}
