//! Charts of change: between two builds, and over the commits of a history.

use std::collections::HashMap;

use itertools::Itertools;

use super::Chart;
use super::axis::Axis;
use super::plot::{FAILED, HEIGHT, INK, MUTED, Plot, UNDECIDED, colour};
use crate::bench::geometric_mean;
use crate::text::leading;
use crate::{BenchReport, Comparison, Verdict};

/// A trend shows this many of the latest runs.
const RUNS: usize = 60;

fn signed_percent(growth: f64) -> String {
    if growth == 0.0 { "0".to_owned() } else { format!("{:+}%", (1e4 * growth).round() / 100.0) }
}

/// Each time's change, with its bounds.
pub(crate) fn changes(comparison: &Comparison) -> Option<Chart> {
    let rows = Vec::from_iter(comparison.changes.iter().filter_map(|change| {
        Some((change, change.new? / change.old? - 1.0, change.interval?.map(|ratio| ratio - 1.0)))
    }));
    rows.first()?;
    let ends = rows.iter().flat_map(|&(_, growth, bounds)| {
        [growth.min(1.0), bounds[0].clamp(-0.5, 0.5), bounds[1].clamp(-0.5, 0.5)]
    });
    let x = Axis::linear(
        "change in time",
        ends.chain([-comparison.threshold, 2.0 * comparison.threshold]),
        signed_percent,
    )?;
    let names = Vec::from_iter(rows.iter().map(|(change, ..)| &change.name));
    let subtitle = "Bounds that lie right of the threshold are a regression.";
    let mut plot = Plot::new("Change in time", subtitle, x, Axis::rows(&names), 16 * rows.len() as i32 + 16);
    plot.vertical(0.0, MUTED);
    plot.vertical(comparison.threshold, INK);
    plot.key("threshold", INK);
    for ((change, growth, bounds), row) in rows.into_iter().zip(0..) {
        let (name, colour) = match change.outcome.verdict() {
            Some(Verdict::Fail) => ("regressed", FAILED),
            Some(Verdict::Inconclusive) => ("undecided", UNDECIDED),
            _ => ("held or improved", colour(0)),
        };
        plot.line(&bounds.map(|end| (end, f64::from(row))), colour);
        plot.dot((growth, f64::from(row)), colour);
        plot.key(name, colour);
    }
    Some(plot.finish().saved_as("changes"))
}

/// The time on each platform, and the CUDA kernels' traffic.
pub(crate) fn trends(history: &[BenchReport]) -> Vec<Chart> {
    let platforms = history.iter().rev().flat_map(|run| &run.timings).map(|timing| &timing.platform);
    let times = platforms.filter(|platform| !platform.is_peer()).unique().filter_map(|platform| {
        trend(&format!("Time over commits: {}", platform.backend), &platform.to_string(), history, |run| {
            let own = run.timings.iter().filter(|timing| timing.platform == *platform);
            own.map(|timing| (timing.name.as_str(), timing.quartiles[1])).collect()
        })
    });
    let subtitle = "Sectors that the CUDA kernels request, on the emulator";
    let traffic = trend("Traffic over commits", subtitle, history, |run| {
        let has_candidate = run.counters.iter().any(|case| case.is_candidate);
        let own = run.counters.iter().filter(|case| case.is_candidate == has_candidate);
        own.map(|case| (case.name.as_str(), case.sectors_read as f64 + case.sectors_written as f64)).collect()
    });
    times.chain(traffic).collect()
}

/// A line for each area: the geometric mean of its cases' `figures`, each over its own first one.
fn trend<'a>(
    title: &str,
    subtitle: &str,
    history: &'a [BenchReport],
    figures: impl Fn(&'a BenchReport) -> Vec<(&'a str, f64)>,
) -> Option<Chart> {
    let runs = history.iter().rev().map(|run| (run, figures(run))).filter(|(_, figures)| !figures.is_empty());
    let mut runs = Vec::from_iter(runs.take(RUNS));
    runs.reverse();
    runs.get(1)?;
    let all = || runs.iter().flat_map(|(_, figures)| figures.iter().copied());
    // Of equal keys the last is kept.
    let first: HashMap<_, _> = all().rev().collect();
    let line = |area| {
        let point = |((_, figures), at): (&(_, Vec<(&str, f64)>), u32)| {
            let own = figures.iter().filter(|(name, _)| leading(name, 1) == area);
            Some((f64::from(at), geometric_mean(own.map(|(name, figure)| figure / first[name]))? - 1.0))
        };
        (area, Vec::from_iter(runs.iter().zip(0..).filter_map(point)))
    };
    let lines = Vec::from_iter(all().map(|(name, _)| leading(name, 1)).unique().map(line));
    let growths = lines.iter().flat_map(|(_, points)| points).map(|point| point.1);
    let y = Axis::linear("change since the first run shown", growths.chain([-0.05, 0.05]), signed_percent)?;
    let commits = Vec::from_iter(runs.iter().map(|(run, _)| run.revision.to_string().replace("-dirty", "*")));
    let x = Axis::bands("commit; * has changes", &commits, commits.len().div_ceil(6));
    let mut plot = Plot::new(title, subtitle, x, y, HEIGHT);
    lines.iter().enumerate().for_each(|(index, (area, points))| plot.series(area, points, colour(index)));
    Some(plot.finish().saved_as("trend"))
}
