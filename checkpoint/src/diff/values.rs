//! Whether two matrices can both be roundings of one original.
//!
//! Each stored value stands for an interval: all that its format rounds to it. The two intervals of every element
//! must meet. Intervals grow with the stored scale, so a scale that is far too large would let any error pass. Hence
//! each block's error must also stay within a multiple of the two formats' usual quantisation error.

use dsconform_tensor::FloatFormat;
use rayon::prelude::*;

use crate::WeightFormat;
use crate::format::QUANTIZER_ARITHMETIC;
use crate::matrix::Matrix;

pub(super) const BLOCK: usize = 128;
/// MXFP4's worst correct group has one code of 3 and 31 values just under 0.25: an error of 42%, or 3.6 times the usual.
const BLOCK_MARGIN: f64 = 4.0;
/// A code is recovered by an inexact division. This moves one at a binade's edge towards the other copy's value.
const NUDGE: f64 = 1e-6;

/// How two matrices differ.
#[derive(Clone, Debug, Default)]
pub(super) struct Difference {
    pub squares: SumsOfSquares,
    pub blocks: usize,
    pub bad_blocks: usize,
    /// The worst violation in the first bad block.
    pub violation: Option<Violation>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Violation {
    Element { at: [usize; 2], values: [f64; 2], allowed: f64 },
    Block { at: [usize; 2], error: f64, allowed: f64 },
}

/// The sums of squares of the error, and of each side's values.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct SumsOfSquares {
    error: f64,
    values: [f64; 2],
}

impl SumsOfSquares {
    fn add(&mut self, other: Self) {
        self.error += other.error;
        self.values = [0, 1].map(|side| self.values[side] + other.values[side]);
    }

    fn size(self) -> f64 {
        self.values[0].max(self.values[1])
    }

    pub fn relative_error(self) -> f64 {
        if self.error == 0.0 { 0.0 } else { (self.error / self.size()).sqrt() }
    }
}

/// The relative error between correct copies in two formats.
pub(super) fn usual_error([a, b]: [WeightFormat; 2]) -> f64 {
    if a == b && a.block().is_none() { 0.0 } else { a.relative_error().hypot(b.relative_error()) }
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
    fn new(matrix: &Matrix, other: WeightFormat) -> Self {
        let exact = Self { codes: None, clip: (f64::INFINITY, 0.0), arithmetic: 0.0, floor: 0.0 };
        let codes = matrix.format.code_format();
        let Some(scales) = &matrix.scales else {
            // Rounding one original to one type gives one value.
            return Self { codes: codes.filter(|_| matrix.format != other), ..exact };
        };
        let fp4_top = FloatFormat::E2M1.largest();
        let floor = matrix.format.underflow(scales.factor);
        // The MX standard rounds its scale down, and clips values of up to 8.
        let clip = if matrix.format.is_packed() { (fp4_top, 8.0 - fp4_top) } else { exact.clip };
        Self { codes, clip, arithmetic: QUANTIZER_ARITHMETIC, floor }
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
pub(super) fn compare(matrices: [&Matrix; 2]) -> Difference {
    let panels = (0..matrices[0].rows).into_par_iter().step_by(BLOCK);
    let panels: Vec<Difference> = panels.map(|first_row| compare_panel(matrices, first_row)).collect();
    let mut difference = Difference::default();
    for panel in panels {
        difference.squares.add(panel.squares);
        difference.blocks += panel.blocks;
        difference.bad_blocks += panel.bad_blocks;
        difference.violation = difference.violation.or(panel.violation);
    }
    difference
}

#[derive(Clone, Default)]
struct Block {
    squares: SumsOfSquares,
    elements: usize,
    /// The element that exceeds its tolerance most, and by how much.
    worst: Option<(f64, Violation)>,
}

fn compare_panel([a, b]: [&Matrix; 2], first_row: usize) -> Difference {
    let roundings = [Rounding::new(a, b.format), Rounding::new(b, a.format)];
    let mut blocks = vec![Block::default(); a.columns.div_ceil(BLOCK)];
    let [mut values_a, mut values_b, mut scales_a, mut scales_b] = [(); 4].map(|()| vec![1.0; a.columns]);
    for row in first_row..a.rows.min(first_row + BLOCK) {
        for (matrix, values, scales) in [(a, &mut values_a, &mut scales_a), (b, &mut values_b, &mut scales_b)]
        {
            matrix.decode_rows(row, values);
            matrix.scales.iter().for_each(|own| own.spread(row, scales));
        }
        for (number, block) in blocks.iter_mut().enumerate() {
            let columns = number * BLOCK..a.columns.min((number + 1) * BLOCK);
            let mut squares = block.squares;
            block.elements += columns.len();
            for column in columns {
                let x = values_a[column];
                let y = values_b[column];
                squares.add(SumsOfSquares { error: (x - y) * (x - y), values: [x * x, y * y] });
                let allowed = roundings[0].tolerance(x, scales_a[column], y)
                    + roundings[1].tolerance(y, scales_b[column], x);
                let excess = (x - y).abs() - allowed;
                if (excess > 0.0 || excess.is_nan()) && block.worst.is_none_or(|(worst, _)| excess > worst) {
                    block.worst =
                        Some((excess, Violation::Element { at: [row, column], values: [x, y], allowed }));
                }
            }
            block.squares = squares;
        }
    }

    let allowed = BLOCK_MARGIN * usual_error([a.format, b.format]);
    let floor = roundings[0].floor + roundings[1].floor;
    let is_scaled = a.scales.is_some() || b.scales.is_some();
    let mut difference = Difference { blocks: blocks.len(), ..Difference::default() };
    for (number, Block { squares, elements, worst }) in blocks.into_iter().enumerate() {
        let is_noisy =
            is_scaled && squares.error > allowed * allowed * squares.size() + elements as f64 * floor * floor;
        let noise =
            Violation::Block { at: [first_row, number * BLOCK], error: squares.relative_error(), allowed };
        let violation = worst.map(|(_, violation)| violation).or(is_noisy.then_some(noise));
        difference.squares.add(squares);
        difference.bad_blocks += usize::from(violation.is_some());
        difference.violation = difference.violation.or(violation);
    }
    difference
}
