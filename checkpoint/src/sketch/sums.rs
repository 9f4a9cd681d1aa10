//! One pass over a matrix: the sums of a sketch, and how far rounding to the matrix's format can have moved them.
//!
//! The bounds come from the step `h` between each stored code and the next, times its scale. They therefore hold for
//! trained weights, whose outliers coarsen the steps of their blocks, as they do for normal ones.

use dsconform_tensor::Generator;
use pulp::Arch;
use rayon::prelude::*;

use crate::formats::QUANTIZER_ARITHMETIC;
use crate::matrix::{Matrix, Nearest, Plane};
use crate::rounding::Row;

/// The side of a tile, which is FP8's usual block.
pub(super) const BAND: usize = 128;
/// Column `j` adds to projection `j mod 32`, so all projections together cost one multiply-add for each value.
pub(super) const PROJECTIONS: usize = 32;

/// How a matrix came from its original.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rounding {
    /// It has the same values.
    None,
    /// The original had few distinct values within a step, so that all may have been rounded the same way.
    Coherent,
    /// The original's values were spread over each step.
    Scattered,
    /// Only the typical error `σ` of each value is known. The step `h` then stands for `2σ`.
    Searched,
}

/// Sums over some elements of the matrix.
#[derive(Clone, Copy, Default)]
pub(super) struct Patch {
    /// `Σ |x|`.
    pub magnitude: f64,
    /// The sum of the squares of the tiles' magnitudes.
    pub tile_squares: f64,
    /// `Σ x²`, if the rounding is [`Rounding::Searched`].
    pub squares: f64,
    /// `Σ h²`.
    pub step_squares: f64,
    /// How far rounding can move `magnitude` by favouring one direction.
    pub bias: f64,
}

impl Patch {
    /// The typical relative error of a [`Rounding::Searched`] matrix.
    pub fn typical_error(self) -> f64 {
        (self.step_squares / 4.0 / self.squares.max(f64::MIN_POSITIVE)).sqrt()
    }
}

impl std::iter::Sum for Patch {
    fn sum<I: Iterator<Item = Self>>(patches: I) -> Self {
        patches.fold(Self::default(), |sum, patch| Self {
            magnitude: sum.magnitude + patch.magnitude,
            tile_squares: sum.tile_squares + patch.tile_squares,
            squares: sum.squares + patch.squares,
            step_squares: sum.step_squares + patch.step_squares,
            bias: sum.bias + patch.bias,
        })
    }
}

/// `Σ r[i] · c[j] · x[i, j]` over some columns, with seeded factors `r` and `c`.
#[derive(Clone, Copy, Default)]
pub(super) struct Projection {
    pub value: f64,
    /// `Σ (h / 2)²`. The factors have random signs and are at most 1, so this bounds the variance of its error.
    pub variance: f64,
}

pub(super) struct Sums {
    pub rounding: Rounding,
    /// By band of rows, and then by band of columns.
    pub tiles: Vec<Vec<Patch>>,
    pub projections: [Projection; PROJECTIONS],
}

/// Their sizes differ, so that no two rows can change places unnoticed.
fn factors(axis: &str, count: usize) -> Vec<f64> {
    let mut generator = Generator::new(0, axis);
    let mut factor = || (1.0 - generator.uniform() / 4.0).copysign(generator.uniform() - 0.5);
    (0..count).map(|_| factor()).collect()
}

impl Sums {
    /// The order of the additions is fixed, so equal values give equal sums in any layout and on any machine.
    pub fn of(matrix: &Matrix, rounding: Rounding) -> Self {
        let row_factors = factors("sketch rows", matrix.rows);
        let column_factors = factors("sketch columns", matrix.columns);
        let sum_band = |(band, factors): (usize, &[f64])| {
            let columns = Arch::new().dispatch(
                #[inline(always)]
                || Columns::of(matrix, rounding, band * BAND, factors),
            );
            (columns.tiles(), columns.projections(&column_factors))
        };
        let (tiles, parts): (Vec<_>, Vec<_>) = row_factors.par_chunks(BAND).enumerate().map(sum_band).unzip();
        let projections = std::array::from_fn(|index| Projection {
            value: parts.iter().map(|part| part[index].value).sum(),
            variance: parts.iter().map(|part| part[index].variance).sum(),
        });
        Self { rounding, tiles, projections }
    }

    /// The bands of rows, and then the bands of columns.
    pub fn bands(&self) -> impl Iterator<Item = Patch> {
        let of_rows = self.tiles.iter().map(|band| band.iter().copied().sum());
        let of_column = |column: usize| self.tiles.iter().map(|band| band[column]).sum();
        of_rows.chain((0..self.tiles.first().map_or(0, Vec::len)).map(of_column))
    }
}

/// Each column's sums over one band of rows. No sum crosses columns, so the loops vectorise.
struct Columns {
    magnitudes: Vec<f64>,
    projected: Vec<f64>,
    squares: Vec<f64>,
    step_squares: Vec<f64>,
    biases: Vec<f64>,
}

impl Columns {
    #[inline(always)]
    fn of(matrix: &Matrix, rounding: Rounding, first_row: usize, row_factors: &[f64]) -> Self {
        let zeros = || vec![0.0; matrix.columns];
        let mut sums = Self {
            magnitudes: zeros(),
            projected: zeros(),
            squares: zeros(),
            step_squares: zeros(),
            biases: zeros(),
        };
        let (mut row, mut errors) = (Row::new(matrix), zeros());
        for (index, &factor) in (first_row..).zip(row_factors) {
            row.read(matrix, index);
            let outputs = sums.magnitudes.iter_mut().zip(&mut sums.projected);
            for ((code, scale), (magnitude, projected)) in row.codes.iter().zip(&row.scales).zip(outputs) {
                *magnitude += (code * scale).abs();
                *projected += factor * (code * scale);
            }
            match (rounding, matrix.nearest) {
                (Rounding::Searched, _) => {
                    matrix.decoder.read(Plane::Errors, index, &mut errors);
                    sums.add_errors(&row, &errors, matrix.underflow);
                }
                (Rounding::Coherent | Rounding::Scattered, Some(nearest)) => {
                    row.limit_scales(nearest);
                    sums.add_steps(nearest, matrix.underflow, rounding, &row);
                }
                _ => {}
            }
        }
        sums
    }

    /// Only the values near zero can favour one direction: those that become zero, whose mean is at most a quarter of a step,
    /// and those that a format without a zero pushes outwards.
    #[inline(always)]
    fn add_errors(&mut self, row: &Row, errors: &[f64], underflow: f64) {
        let outputs = self.squares.iter_mut().zip(&mut self.step_squares).zip(&mut self.biases);
        for (((code, scale), error), ((square, step_square), bias)) in
            row.codes.iter().zip(&row.scales).zip(errors).zip(outputs)
        {
            let magnitude = (code * scale).abs();
            let error = error + underflow + QUANTIZER_ARITHMETIC / 4.0 * magnitude;
            *square += magnitude * magnitude;
            *step_square += 4.0 * error * error;
            *bias += error
                * if magnitude == 0.0 {
                    0.75f64.sqrt()
                } else if magnitude < 2.0 * error {
                    0.5
                } else {
                    0.0
                };
        }
    }

    #[inline(always)]
    fn add_steps(
        &mut self,
        Nearest { codes: format, clips, .. }: Nearest,
        underflow: f64,
        rounding: Rounding,
        row: &Row,
    ) {
        // The MX standard rounds its scale down and clips values of up to 8, so its last step counts double.
        let clipped = if clips { format.largest() } else { f64::INFINITY };
        let outputs = self.step_squares.iter_mut().zip(&mut self.biases);
        for ((code, scale), (square, bias)) in row.codes.iter().zip(&row.scales).zip(outputs) {
            let step = format.ulp(*code) * if code.abs() < clipped { 1.0 } else { 2.0 };
            // Where the density of the values falls as 1/x, their mean lies h²/12x from the middle of a step. The
            // values that round to zero have a mean of at most h/4.
            let shift = match rounding {
                Rounding::Scattered => {
                    step * step / (12.0 * code.abs() + if *code == 0.0 { 4.0 * step } else { 0.0 })
                }
                _ => step / 2.0,
            };
            *square += (step * scale.abs() + 2.0 * underflow).powi(2);
            *bias += shift * scale.abs() + underflow;
        }
    }

    fn tiles(&self) -> Vec<Patch> {
        let tile = |start: usize| {
            let sum = |sums: &[f64]| sums[start..].iter().take(BAND).sum::<f64>();
            let magnitude = sum(&self.magnitudes);
            Patch {
                magnitude,
                tile_squares: magnitude * magnitude,
                squares: sum(&self.squares),
                step_squares: sum(&self.step_squares),
                bias: sum(&self.biases),
            }
        };
        (0..self.magnitudes.len()).step_by(BAND).map(tile).collect()
    }

    fn projections(&self, column_factors: &[f64]) -> [Projection; PROJECTIONS] {
        let mut projections = [Projection::default(); PROJECTIONS];
        for (column, factor) in column_factors.iter().enumerate() {
            let projection = &mut projections[column % PROJECTIONS];
            projection.value += factor * self.projected[column];
            projection.variance += factor * factor * self.step_squares[column] / 4.0;
        }
        projections
    }
}
