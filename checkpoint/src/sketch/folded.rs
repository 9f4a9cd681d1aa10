//! A form of each matrix that stays the same when a quantiser moves scales between weights. See [`crate::channels`].
//!
//! Each channel's scale is folded into the matrices that take it in: a norm's weight, or the length of a matrix's row. That row
//! then has length 1. Two models whose folded matrices agree compute the same.

use dsconform_reference::WeightSpec;
use dsconform_reference::stage::has_ending;

use crate::error::Result;
use crate::layout::Layout;
use crate::matrix::Matrix;

/// What follows a weight's name in the label of its folded sketch.
pub(super) const SUFFIX: &str = "@folded";

/// Engram's `k`, if `name` is its `q`. Only their product matters, and a GGUF stores no more.
pub(super) fn other_gate(name: &str) -> Option<String> {
    has_ending(name, "engram.q").then(|| name.replace("engram.q", "engram.k"))
}

/// The weight whose scales go into the folded form of `name`. Without one, there is no such form.
pub(super) fn partner<'a>(layout: &'a Layout, name: &str) -> Option<&'a WeightSpec> {
    other_gate(name).map_or_else(|| layout.source_of(name), |other| layout.spec(&other))
}

pub(super) fn matrix(layout: &Layout, name: &str) -> Result<Matrix> {
    if let Some(other) = other_gate(name) {
        return Ok(layout.named(name)?.matrix()?.times(layout.named(&other)?.matrix()?));
    }
    let of_columns = layout.source_of(name).map(|source| scales(layout, source)).transpose()?;
    let own = layout.named(name)?.matrix()?;
    let of_rows = match layout.sink_of(name).and(layout.spec(name)) {
        Some(spec) => {
            // Of a row that has underflowed, nothing is known.
            let least =
                own.underflow * of_columns.iter().flatten().map(|factor| factor * factor).sum::<f64>().sqrt();
            let unit = |length: f64| if length.max(least) > 0.0 { length.max(least).recip() } else { 0.0 };
            Some(scales(layout, spec)?.into_iter().map(unit).collect())
        }
        None => None,
    };
    Ok(own.rescaled(of_rows, of_columns))
}

/// The scale of each channel that `source` makes.
fn scales(layout: &Layout, source: &WeightSpec) -> Result<Vec<f64>> {
    let own = layout.weight(source)?.matrix()?;
    Ok(match layout.source_of(&source.name) {
        Some(norm) => own.rescaled(None, Some(scales(layout, norm)?)).row_norms(),
        None => own.values(),
    })
}
