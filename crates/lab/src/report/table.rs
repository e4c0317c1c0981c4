//! The tables that the terminal and the page share.

use crate::results::{Metric, Results, Scores, Tally};
use crate::stats::Summary;
use crate::text;
use crate::units::show;

/// Where no cell has a figure, its column is left out.
const COLUMNS: [(&str, &str); 12] = [
    ("rate", "rate"),
    ("delivered", "delivered"),
    ("lost", "lost"),
    ("duplicated", "dup"),
    ("out_of_order", "order"),
    ("delivered_per_s", "delivery"),
    ("p50", "p50"),
    ("p99", "p99"),
    ("max", "max"),
    ("cpu", "CPU"),
    ("per_cpu_s", "per CPU-s"),
    ("memory", "memory"),
];
const SUMMED: [&str; 4] = ["delivered", "lost", "duplicated", "out_of_order"];

pub struct Table {
    pub header: Vec<String>,
    pub rows: Vec<Vec<String>>,
}

fn remark(tally: &Tally<'_>, is_search: bool) -> String {
    let missed = tally.trials.iter().any(|trial| trial.valid && !trial.holds && trial.step <= 1);
    let remarks = [
        (tally.trials.is_empty(), "not run".to_owned()),
        (tally.invalid() > 0, format!("{} invalid", tally.invalid())),
        (missed, if is_search { "no rate holds" } else { "threshold missed" }.to_owned()),
        (tally.scored.iter().any(|(_, scores)| scores.lab.was_bottleneck), "lab-bound".to_owned()),
    ];
    remarks.into_iter().filter(|(applies, _)| *applies).map(|(_, remark)| remark).collect::<Vec<_>>().join(", ")
}

impl Table {
    /// Counts are sums over the repeats. The rest are means, with their 95% intervals.
    pub fn of_cells(results: &Results) -> Self {
        let tallies = results.tallies();
        let columns = COLUMNS.iter().map(|(name, heading)| (Metric::named(name), *heading));
        let columns: Vec<_> =
            columns.filter(|(metric, _)| tallies.iter().any(|tally| tally.mean(metric).is_some())).collect();
        let field = |tally: &Tally<'_>, metric: &Metric| match tally.summary(metric) {
            None => "-".to_owned(),
            Some(_) if SUMMED.contains(&metric.name) => show(tally.values(metric).iter().sum()),
            Some(Summary { mean, margin: Some(margin), .. }) if mean != 0.0 => {
                format!("{} ±{:.0}%", metric.unit.show(mean), 100.0 * margin / mean.abs())
            }
            Some(summary) => metric.unit.show(summary.mean),
        };
        let row = |tally: &Tally<'_>| {
            let fields = columns.iter().map(|(metric, _)| field(tally, metric));
            [text::tame(&tally.label)].into_iter().chain(fields).chain([remark(tally, results.run.is_search)]).collect()
        };
        let header = ["cell"].into_iter().chain(columns.iter().map(|(_, heading)| *heading)).chain([""]);
        Self { header: header.map(str::to_owned).collect(), rows: tallies.iter().map(row).collect() }
    }

    /// Groups of subscribers and phases, where there are several.
    pub fn of_parts(scores: &Scores) -> Self {
        let parts = [&scores.groups, &scores.phases].into_iter().filter(|parts| parts.len() > 1).flatten();
        let row = |part: &crate::results::Share| {
            let counts = [part.expected, part.lost].map(|count| count.map(|count| show(count as f64)));
            let times = part.latency_ms.map_or([None; 3], |latency| [latency.p50, latency.p99, latency.max].map(Some));
            let fields = counts.into_iter().chain(times.map(|time| time.map(crate::units::show_millis)));
            [text::tame(&part.name)]
                .into_iter()
                .chain(fields.map(|field| field.unwrap_or("-".to_owned())))
                .chain([String::new()])
                .collect()
        };
        let header = ["group or phase", "expected", "lost", "p50", "p99", "max", ""];
        Self { header: header.map(str::to_owned).to_vec(), rows: parts.map(row).collect() }
    }

    /// The first and the last column hold words, and the others figures.
    pub fn text(&self) -> String {
        let lines = || [&self.header].into_iter().chain(&self.rows);
        let width = |column: usize| lines().map(|line| line[column].chars().count()).max().unwrap_or(0);
        let widths: Vec<usize> = (0..self.header.len()).map(width).collect();
        let line = |fields: &Vec<String>| {
            let pad = |(column, (field, width)): (usize, (&String, &usize))| match column {
                _ if column == 0 || column + 1 == widths.len() => format!("{field:width$}"),
                _ => format!("{field:>width$}"),
            };
            fields.iter().zip(&widths).enumerate().map(pad).collect::<Vec<_>>().join("  ").trim_end().to_owned() + "\n"
        };
        lines().map(line).collect()
    }
}
