//! How many of the injected faults each rule catches.

use super::Chart;
use super::axis::Axis;
use super::plot::{Plot, colour};

/// `scores` has each rule's count in each of `dtypes`.
pub(crate) fn scorecard(dtypes: &[&str], scores: &[(&str, Vec<usize>)], injected: usize) -> Option<Chart> {
    let whole = |count: f64| if count.fract() == 0.0 { count.to_string() } else { String::new() };
    let x = Axis::linear("faults caught", [0.0, 1.05 * injected as f64], whole)?;
    let rules = Vec::from_iter(scores.iter().map(|&(rule, _)| rule));
    let subtitle = format!("Of {injected} injected faults. The usual rules get plain inputs.");
    let height = (rules.len() * (16 * dtypes.len() + 12)) as i32;
    let mut plot = Plot::new("Fault scorecard", &subtitle, x, Axis::rows(&rules), height);
    let thickness = 0.8 / dtypes.len() as f64;
    for ((_, counts), row) in scores.iter().zip(0..) {
        for (lane, (&count, dtype)) in counts.iter().zip(dtypes).enumerate() {
            let top = f64::from(row) - 0.4 + thickness * lane as f64;
            plot.block([(0.0, top), (count as f64, top + 0.85 * thickness)], colour(lane));
            plot.label((count as f64, top + thickness / 2.0), &count.to_string());
            plot.key(dtype, colour(lane));
        }
    }
    Some(plot.finish().saved_as("fault-scorecard"))
}
