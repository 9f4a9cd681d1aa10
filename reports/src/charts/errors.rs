//! Charts of errors: against their budgets, by layer, and within one tensor.

use std::collections::BTreeSet;

use itertools::Itertools;
use plotters::style::RGBColor;

use super::Chart;
use super::axis::Axis;
use super::plot::{FAILED, HEIGHT, INK, PANEL, Plot, UNDECIDED, colour};
use crate::text::{amount, budget_share, leading};
use crate::{CaseResult, HeatMap, StageResult, Verdict};

/// Shares of a budget beyond these are drawn at them.
const SHARES: [f64; 2] = [0.01, 1000.0];

/// A NaN exceeds every budget, though it has no size.
fn share(verdict: Verdict, used: f64) -> f64 {
    if verdict == Verdict::Fail && used <= 1.0 { SHARES[1] } else { used.clamp(SHARES[0], SHARES[1]) }
}

fn share_axis(shares: impl Iterator<Item = f64>) -> Option<Axis> {
    Axis::logarithmic("share of the error budget used", shares.chain([SHARES[0], 2.0]), budget_share)
}

/// The name and the colour of a verdict that stands out.
fn trouble(verdict: Verdict) -> Option<(&'static str, RGBColor)> {
    [None, Some(("inconclusive", UNDECIDED)), Some(("failed", FAILED))][verdict as usize]
}

pub(crate) fn error_against_budget(cases: &[CaseResult]) -> Option<Chart> {
    // Drift fails a case that is within budget, and a known failure passes one that is not.
    let used = |case: &CaseResult| {
        let verdict = if case.breach.is_some() { Verdict::Fail } else { Verdict::Pass };
        case.measure.filter(|_| !case.expected_failure).map(|measure| share(verdict, measure.budget_used))
    };
    let mut points = Vec::from_iter(cases.iter().filter_map(|case| Some((case, used(case)?))));
    points.first()?;
    let areas = points.iter().map(|(case, _)| leading(&case.name, 1)).unique().collect_vec();
    let backends = points.iter().map(|(case, _)| case.backend.as_str()).unique().collect_vec();
    let x = share_axis(points.iter().map(|&(_, used)| used))?;
    let subtitle = "A dot for each case. Right of the line it fails.";
    let mut plot =
        Plot::new("Error against budget", subtitle, x, Axis::rows(&areas), 24 * areas.len() as i32);
    plot.vertical(1.0, INK);
    points.sort_by_key(|(case, _)| case.verdict);
    for (case, used) in points {
        let row = areas.iter().position(|&area| area == leading(&case.name, 1))?;
        let lane = backends.iter().position(|&backend| backend == case.backend)?;
        let (name, colour) = trouble(case.verdict).unwrap_or((&case.backend, colour(lane)));
        plot.dot((used, row as f64 + 0.7 * ((lane as f64 + 0.5) / backends.len() as f64 - 0.5)), colour);
        plot.key(name, colour);
    }
    Some(plot.finish().saved_as("error-against-budget"))
}

/// The share of the budget, and the relative error.
pub(crate) fn error_by_layer(stages: &[StageResult]) -> Vec<Chart> {
    let layers = stages.iter().map(StageResult::group).unique().collect_vec();
    let short = |layer: &&str| layer.trim_start_matches("layers.").trim_start_matches("final_").to_owned();
    let labels = Vec::from_iter(layers.iter().map(short));
    let chart = |title, subtitle, y: Option<Axis>, value: &dyn Fn(&StageResult) -> f64| {
        let mut plot =
            Plot::new(title, subtitle, Axis::bands("layer", &labels, labels.len().div_ceil(9)), y?, HEIGHT);
        let own = |layer: &str| Vec::from_iter(stages.iter().filter(|stage| stage.group() == layer));
        let worst = layers
            .iter()
            .zip(0..)
            .map(|(layer, at)| (f64::from(at), own(layer).into_iter().map(value).fold(0.0, f64::max)));
        plot.line(&Vec::from_iter(worst), colour(4));
        plot.key("worst of the layer", colour(4));
        for (layer, at) in layers.iter().zip(0..) {
            for stage in own(layer) {
                let (name, colour) = trouble(stage.verdict).unwrap_or(("stage", colour(0)));
                plot.dot((f64::from(at), value(stage)), colour);
                plot.key(name, colour);
            }
        }
        Some(plot)
    };
    let used = |stage: &StageResult| share(stage.verdict, stage.measure.budget_used);
    let error = |stage: &StageResult| stage.measure.relative_error;
    let shares =
        chart("Error by layer", "Above the line a stage fails.", share_axis(stages.iter().map(used)), &used);
    let shares = shares.map(|mut plot| {
        plot.horizontal(1.0, INK);
        plot.finish().saved_as("error-by-layer")
    });
    let y = Axis::logarithmic("L2 error of the worst row", stages.iter().map(error), |error| {
        format!("{error:.0e}")
    });
    let errors = chart("Relative error by layer", "Exact stages lie on the lower edge.", y, &error);
    shares.into_iter().chain(errors.map(Plot::finish)).collect()
}

/// From errors that rounding explains to the worst, then what is not finite.
const HEATS: [RGBColor; 6] = [
    PANEL,
    RGBColor(0xfe, 0xd9, 0x76),
    RGBColor(0xfd, 0x8d, 0x3c),
    RGBColor(0xe3, 0x1a, 0x1c),
    RGBColor(0x99, 0x00, 0x30),
    RGBColor(0x7a, 0x52, 0xc7),
];
/// Errors below 2 to this power are ordinary.
const ORDINARY: u32 = 2;

pub(crate) fn heat_map(map: &HeatMap) -> Option<Chart> {
    let [rows, columns] = HeatMap::extent(&map.shape).map(|length| length as f64);
    let cells = Vec::from_iter(map.cells.iter().take(HeatMap::GRID[0]).map(String::as_bytes));
    let index = |value: f64| if value.fract() == 0.0 { value.to_string() } else { String::new() };
    let x = Axis::linear("last axis", [0.0, columns], index)?;
    let y = Axis::linear("row: all other axes", [0.0, rows], index)?.reversed();
    let subtitle = format!("Shape {:?}, in multiples of what rounding should cost", map.shape);
    let mut plot =
        Plot::new("Where the error lies", &subtitle, x, y, (14 * cells.len() as i32).clamp(56, 160));
    // Four colours share the powers of two up to the worst.
    let power = |cell: u8| char::from(cell).to_digit(33);
    let worst = cells.iter().copied().flatten().filter_map(|&cell| power(cell)).max().unwrap_or(0);
    let step = (worst + 1).saturating_sub(ORDINARY).div_ceil(4).max(1);
    let heat =
        |cell| power(cell).map_or(5, |power| power.checked_sub(ORDINARY).map_or(0, |above| 1 + above / step));
    for heat in BTreeSet::from_iter(cells.iter().copied().flatten().map(|&cell| heat(cell)).chain([0])) {
        let name = match heat {
            0 => format!("under {}", 1 << ORDINARY),
            5 => "not finite".to_owned(),
            _ => format!("from {}", amount(f64::from(ORDINARY + (heat - 1) * step).exp2(), 1)),
        };
        plot.key(&name, HEATS[heat as usize]);
    }
    let height = rows / cells.len() as f64;
    for (line, row) in cells.iter().zip(0..) {
        let line = &line[..line.len().min(HeatMap::GRID[1])];
        let width = columns / line.len() as f64;
        let top = height * f64::from(row);
        let mut left = 0.0;
        for run in line.chunk_by(|&a, &b| heat(a) == heat(b)) {
            let right = left + width * run.len() as f64;
            plot.block([(left, top), (right, top + height)], HEATS[heat(run[0]) as usize]);
            left = right;
        }
    }
    Some(plot.finish())
}
