//! Whether two matrices can both be roundings of one original.
//!
//! Each stored value stands for an interval: all that its format rounds to it. The two intervals of every element
//! must meet. Intervals grow with the stored scale, so a scale that is far too large would let any error pass. Hence
//! each block's error must also stay within a multiple of the two formats' usual quantisation error.

use dsconform_tensor::FloatFormat;
use rayon::prelude::*;

use super::difference::{BLOCK, Difference, SumsOfSquares};
use crate::formats::{QUANTIZER_ARITHMETIC, WeightFormat};
use crate::matrix::{Matrix, Plane};

/// MXFP4's worst correct group has one code of 3 and 31 values just under 0.25: an error of 42%, or 3.6 times the usual.
const BLOCK_MARGIN: f64 = 4.0;
/// A code is recovered by an inexact division. This moves one at a binade's edge towards the other copy's value.
const NUDGE: f64 = 1e-6;

/// The relative error between correct copies in two formats.
pub(super) fn usual_error([a, b]: [WeightFormat; 2]) -> f64 {
    if a == b && !a.is_quantized() { 0.0 } else { a.relative_error().hypot(b.relative_error()) }
}

/// How one side's values were rounded.
struct Rounding {
    /// `None` for exact values.
    codes: Option<FloatFormat>,
    /// The largest code, and how far beyond it a value may have been.
    clip: (f64, f64),
    arithmetic: f64,
    /// The absolute error that underflow allows, whatever the scale.
    floor: f64,
}

impl Rounding {
    fn new(matrix: &Matrix, has_same_format: bool) -> Self {
        let exact = Self { codes: None, clip: (f64::INFINITY, 0.0), arithmetic: 0.0, floor: 0.0 };
        let codes = matrix.nearest.map(|nearest| nearest.codes);
        if matrix.nearest.is_none_or(|nearest| nearest.group.is_none()) {
            // Rounding one original to one type gives one value.
            return Self { codes: codes.filter(|_| !has_same_format), ..exact };
        }
        let fp4_top = FloatFormat::E2M1.largest();
        // The MX standard rounds its scale down, and clips values of up to 8.
        let clip = if codes == Some(FloatFormat::E2M1) { (fp4_top, 8.0 - fp4_top) } else { exact.clip };
        Self { codes, clip, arithmetic: QUANTIZER_ARITHMETIC, floor: matrix.underflow }
    }

    /// How far the original of `value` can lie in the direction of `other`.
    #[inline]
    fn tolerance(&self, value: f64, scale: f64, other: f64) -> f64 {
        let Some(codes) = self.codes else { return 0.0 };
        let is_outward = (other - value) * value >= 0.0;
        let code = (value / scale).abs() * if is_outward { 1.0 + NUDGE } else { 1.0 - NUDGE };
        let steps = if code > self.clip.0 { self.clip.1 } else { codes.ulp(code) / 2.0 };
        steps * scale.abs() + self.arithmetic * value.abs() + self.floor
    }
}

/// Compares two matrices of one shape. NaN and infinity are violations.
pub(super) fn compare(matrices: [&Matrix; 2], formats: [WeightFormat; 2]) -> Difference {
    let panels = (0..matrices[0].rows).into_par_iter().step_by(BLOCK);
    let blocks: Vec<Difference> =
        panels.flat_map_iter(|first_row| compare_panel(matrices, formats, first_row)).collect();
    let mut squares = SumsOfSquares::default();
    blocks.iter().for_each(|block| squares.add(block.squares));
    let violations = Vec::from_iter(blocks.iter().filter_map(|block| block.violation.as_ref()));
    let (bad, all) = (violations.len(), blocks.len());
    Difference {
        squares,
        violation: violations
            .first()
            .map(|first| format!("in {bad} of {all} blocks of {BLOCK}x{BLOCK}: {first}")),
    }
}

#[derive(Clone, Default)]
struct Block {
    squares: SumsOfSquares,
    elements: usize,
    /// The element that exceeds its tolerance most: by how much, its place, its two values and that tolerance.
    worst: Option<(f64, [usize; 2], [f64; 3])>,
}

/// The difference of each block of some rows.
fn compare_panel([a, b]: [&Matrix; 2], formats: [WeightFormat; 2], first_row: usize) -> Vec<Difference> {
    let roundings = [a, b].map(|matrix| Rounding::new(matrix, formats[0] == formats[1]));
    let mut blocks = vec![Block::default(); a.columns.div_ceil(BLOCK)];
    let [mut values_a, mut values_b, mut scales_a, mut scales_b] = [(); 4].map(|()| vec![1.0; a.columns]);
    for row in first_row..a.rows.min(first_row + BLOCK) {
        for (matrix, values, scales) in [(a, &mut values_a, &mut scales_a), (b, &mut values_b, &mut scales_b)]
        {
            matrix.decode_rows(row, values);
            if matrix.nearest.is_some_and(|nearest| nearest.group.is_some()) {
                matrix.decoder.read(Plane::Scales, row, scales);
            }
        }
        for (number, block) in blocks.iter_mut().enumerate() {
            let columns = number * BLOCK..a.columns.min((number + 1) * BLOCK);
            let mut squares = block.squares;
            block.elements += columns.len();
            for column in columns {
                let x = values_a[column];
                let y = values_b[column];
                squares.add(SumsOfSquares::of(x, y));
                let allowed = roundings[0].tolerance(x, scales_a[column], y)
                    + roundings[1].tolerance(y, scales_b[column], x);
                let excess = (x - y).abs() - allowed;
                if (excess > 0.0 || excess.is_nan()) && block.worst.is_none_or(|(worst, ..)| excess > worst) {
                    block.worst = Some((excess, [row, column], [x, y, allowed]));
                }
            }
            block.squares = squares;
        }
    }

    let allowed = BLOCK_MARGIN * usual_error(formats);
    let floor = roundings[0].floor + roundings[1].floor;
    let is_scaled = formats.iter().any(|format| format.is_quantized());
    let judge = |(number, Block { squares, elements, worst }): (usize, Block)| {
        let is_noisy =
            is_scaled && squares.error > allowed * allowed * squares.size() + elements as f64 * floor * floor;
        let element = worst.map(|(_, at, [x, y, allowed])| {
            format!("element {at:?} is {y:.4e} against {x:.4e}, and rounding explains {allowed:.1e}")
        });
        let noise = || {
            let (at, error) = ([first_row, number * BLOCK], squares.relative_error());
            format!(
                "the block at {at:?} has a relative error of {error:.3}, and the formats allow {allowed:.3}"
            )
        };
        Difference { squares, violation: element.or_else(|| is_noisy.then(noise)) }
    };
    blocks.into_iter().enumerate().map(judge).collect()
}
