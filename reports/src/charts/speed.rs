//! Charts of one run's timings.

use itertools::Itertools;

use super::Chart;
use super::axis::Axis;
use super::plot::{HEIGHT, INK, Plot, colour};
use crate::text::{amount, leading, significant};
use crate::{Platform, Timing};

fn op(timing: &Timing) -> &str {
    leading(&timing.name, 2)
}

fn plain(value: f64) -> String {
    amount(value, 1)
}

pub(crate) fn roofline(platform: &Platform, timings: &[&Timing]) -> Option<Chart> {
    let point =
        |timing: &Timing| (timing.work.flops as f64 / timing.work.bytes as f64, timing.figures.gflop_per_s);
    // An operation that only moves or selects cannot be drawn on logarithmic axes.
    let timings = Vec::from_iter(timings.iter().filter(|timing| timing.work.flops > 0));
    let peaks = timings
        .iter()
        .filter_map(|timing| timing.peaks)
        .unique_by(|own| [own.bytes_per_second, own.flops_per_second].map(f64::to_bits))
        .collect_vec();
    let ridges =
        peaks.iter().map(|own| (own.flops_per_second / own.bytes_per_second, own.flops_per_second / 1e9));
    let points = timings.iter().map(|timing| point(timing)).chain(ridges.clone().map(|(x, y)| (2.0 * x, y)));
    peaks.first()?;
    let x =
        Axis::logarithmic("arithmetic intensity (FLOP/byte)", points.clone().map(|point| point.0), plain)?;
    let y = Axis::logarithmic("GFLOP/s", points.clone().map(|point| point.1), plain)?;
    let mut plot =
        Plot::new(&format!("Roofline: {}", platform.backend), &platform.to_string(), x, y, HEIGHT + 20);
    let [left, right] = plot.x.limits();
    let [bottom, _] = plot.y.limits();
    for (ridge, peak) in ridges {
        let start = left.max(ridge * bottom / peak);
        plot.line(&[(start, peak * start / ridge), (ridge, peak), (right, peak)], INK);
    }
    plot.key("measured peaks", INK);
    for (index, area) in timings.iter().map(|timing| leading(&timing.name, 1)).unique().enumerate() {
        let own = timings.iter().filter(|timing| leading(&timing.name, 1) == area);
        own.for_each(|timing| plot.dot(point(timing), colour(index)));
        plot.key(area, colour(index));
    }
    Some(plot.finish().saved_as("roofline"))
}

pub(crate) fn speedups(platform: &Platform, timings: &[&Timing]) -> Option<Chart> {
    let ratios =
        timings.iter().flat_map(|timing| timing.figures.speedups.iter().map(move |own| (op(timing), own)));
    let ratios = Vec::from_iter(ratios);
    ratios.first()?;
    let ops = ratios.iter().map(|own| own.0).unique().collect_vec();
    let peers = ratios.iter().map(|own| own.1.0).unique().collect_vec();
    let values = ratios.iter().map(|(_, (_, ratio))| **ratio).chain([1.0]);
    let x = Axis::logarithmic("the peer's time over ours, for each case", values, |ratio| {
        significant(ratio, 1) + "×"
    })?;
    let title = "Speed-up of the CPU kernels";
    let mut plot = Plot::new(title, &platform.to_string(), x, Axis::rows(&ops), 22 * ops.len() as i32);
    plot.vertical(1.0, INK);
    for (op, (peer, &ratio)) in ratios {
        let row = ops.iter().position(|&own| own == op)?;
        let lane = peers.iter().position(|&own| own == peer)?;
        plot.dot((ratio, row as f64 + 0.6 * ((lane as f64 + 0.5) / peers.len() as f64 - 0.5)), colour(lane));
        plot.key(&format!("over {}", if peer == "torch" { "libtorch" } else { peer }), colour(lane));
    }
    Some(plot.finish().saved_as("speedups"))
}

/// A chart for each device, with a line for each operation.
pub(crate) fn throughput_by_size(timings: &[Timing]) -> Vec<Chart> {
    let point = |timing: &Timing| (timing.work.bytes as f64, timing.figures.gb_per_s);
    let chart = |platform: &Platform| {
        let timings = Vec::from_iter(timings.iter().filter(|timing| timing.platform == *platform));
        let bandwidth =
            timings.iter().find_map(|timing| timing.peaks).map(|peaks| peaks.bytes_per_second / 1e9);
        let x = Axis::logarithmic(
            "minimum bytes moved by a call",
            timings.iter().map(|timing| point(timing).0),
            plain,
        )?;
        let y =
            Axis::logarithmic("GB/s", timings.iter().map(|timing| point(timing).1).chain(bandwidth), plain)?;
        let title = format!("Throughput by size: {}", platform.backend);
        let mut plot = Plot::new(&title, &platform.to_string(), x, y, HEIGHT + 20);
        if let Some(bandwidth) = bandwidth {
            plot.horizontal(bandwidth, INK);
            plot.key("peak bandwidth", INK);
        }
        for (index, name) in timings.iter().map(|timing| op(timing)).unique().enumerate() {
            let mut points =
                Vec::from_iter(timings.iter().filter(|timing| op(timing) == name).map(|own| point(own)));
            points.sort_by(|a, b| a.0.total_cmp(&b.0));
            plot.series(name, &points, colour(index));
        }
        Some(plot.finish().saved_as("throughput"))
    };
    let platforms = timings
        .iter()
        .map(|timing| &timing.platform)
        .filter(|platform| !platform.is_peer())
        .unique()
        .collect_vec();
    platforms.into_iter().filter_map(chart).collect()
}
