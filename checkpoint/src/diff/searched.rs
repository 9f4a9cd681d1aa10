//! Whether one matrix can be what a searching quantiser made of another.
//!
//! The error of the whole matrix, and of each run of a row, must stay within a multiple of the formats' typical one. That could
//! hide a wrong scale in a coarse format. So the copy's slope on the original must be near 1 too: in the whole matrix, in each
//! row and in each band of columns.

use rayon::prelude::*;

use super::difference::{BLOCK, Difference, SumsOfSquares};
use crate::formats::QUANTIZER_ARITHMETIC;
use crate::matrix::{Matrix, Plane};
use crate::search::{error_margin, gain_slack};

/// The columns of a run, which is ggml's largest block.
const RUN: usize = 256;
/// The columns that share a scale, in most formats.
const GROUP: usize = 32;
/// The most that fitted scales shrink a copy on average. ggml's do by 3% where small weights meet the largest activations.
const MOST_SHRINKAGE: f64 = 0.04;
/// A whole matrix and one run may have so many times the error that `error_margin` gives.
const WHOLE_MARGIN: f64 = 1.25;
const RUN_MARGIN: f64 = 3.0;
/// V3 has 150 million rows, and each exceeds 7σ with a chance of 3e-12.
const SIGMAS: f64 = 7.0;

/// Sums over some elements, of the original `x` and the copy `y`, whose typical errors are `σ`.
#[derive(Clone, Copy, Default)]
struct Sums {
    squares: SumsOfSquares,
    /// `Σ σ²`.
    typical: f64,
    /// `Σ x² σ²`, which sets the variance of the slope.
    weighted: f64,
    /// The largest `‖x‖ ‖σ‖` of a group.
    largest_group: f64,
}

impl Sums {
    fn add(&mut self, other: Self) {
        self.squares.add(other.squares);
        self.typical += other.typical;
        self.weighted += other.weighted;
        self.largest_group = self.largest_group.max(other.largest_group);
    }

    fn margin(self) -> f64 {
        error_margin((self.typical / self.squares.size().max(f64::MIN_POSITIVE)).sqrt())
    }

    /// `limit` is in multiples of the typical error.
    fn excess_error(self, limit: f64) -> Option<String> {
        let allowed = limit * (self.typical / self.squares.size()).sqrt();
        let error = self.squares.relative_error();
        let is_within = self.squares.error <= limit * limit * self.typical;
        (!is_within).then(|| format!("a relative error of {error:.3}, and the formats allow {allowed:.3}"))
    }

    /// The best multiple of a copy is shorter than its original, by the square of the sine between them.
    ///
    /// An importance matrix can fit a group's scale to one small element, which moves all the others with it. So one group's
    /// whole error may lie along the original. If many do, the scales scatter, and their mean falls by less than that.
    fn wrong_slope(self) -> Option<String> {
        let SumsOfSquares { error, values: [of_original, of_copy] } = self.squares;
        let product = (of_original + of_copy - error) / 2.0;
        let slope = product / of_original;
        let sine_squared = (1.0 - product * product / (of_original * of_copy)).max(0.0);
        let noise = (SIGMAS * self.weighted.sqrt()).hypot(RUN_MARGIN * self.largest_group);
        let slack = gain_slack(sine_squared.sqrt()) + self.margin() * noise / of_original;
        let scatter = (sine_squared - self.typical / of_copy).max(0.0).sqrt();
        let (least, most) = (1.0 - sine_squared - slack - scatter.min(MOST_SHRINKAGE), 1.0 + slack);
        (slope < least || slope > most)
            .then(|| format!("{slope:.3} times as large, and the formats allow {least:.3} to {most:.3}"))
    }
}

#[derive(Default)]
struct Panel {
    /// Those of each band of [`RUN`] columns.
    bands: Vec<Sums>,
    bad_rows: usize,
    violation: Option<String>,
}

/// Compares two matrices of one shape. NaN and infinity are violations.
pub(super) fn compare(original: &Matrix, copy: &Matrix) -> Difference {
    let panels = (0..original.rows).into_par_iter().step_by(BLOCK);
    let panels: Vec<Panel> = panels.map(|first_row| compare_panel(original, copy, first_row)).collect();
    let mut bands = vec![Sums::default(); original.columns.div_ceil(RUN)];
    let mut whole = Sums::default();
    for (band, sums) in panels.iter().flat_map(|panel| panel.bands.iter().enumerate()) {
        bands[band].add(*sums);
        whole.add(*sums);
    }
    // Scales that are too large would raise the typical error with them.
    let [of_original, of_copy] = whole.squares.values;
    let limit = WHOLE_MARGIN
        * whole.margin()
        * if of_original > 0.0 { (of_original / of_copy).sqrt().min(1.0) } else { 1.0 };
    let bad_rows: usize = panels.iter().map(|panel| panel.bad_rows).sum();
    let in_rows = || {
        let first = panels.iter().find_map(|panel| panel.violation.as_ref())?;
        Some(format!("in {bad_rows} of {} rows: {first}", original.rows))
    };
    let in_whole = || {
        let slope = whole.wrong_slope().map(|fault| format!("as a whole: its values are {fault}"));
        slope.or_else(|| Some(format!("as a whole: it has {}", whole.excess_error(limit)?)))
    };
    let in_columns = || {
        let mut faults =
            bands.iter().enumerate().filter_map(|(band, sums)| Some((band * RUN, sums.wrong_slope()?)));
        faults.next().map(|(first, fault)| format!("in the {RUN} columns from {first}: they are {fault}"))
    };
    let violation =
        if 2 * bad_rows < original.rows { in_rows().or_else(in_whole) } else { in_whole().or_else(in_rows) };
    Difference { squares: whole.squares, violation: violation.or_else(in_columns) }
}

fn compare_panel(original: &Matrix, copy: &Matrix, first_row: usize) -> Panel {
    let mut panel =
        Panel { bands: vec![Sums::default(); original.columns.div_ceil(RUN)], ..Panel::default() };
    let [mut x, mut y, mut errors_x, mut errors_y] = [(); 4].map(|()| vec![0.0; original.columns]);
    let floor = original.underflow + copy.underflow;
    for row in first_row..original.rows.min(first_row + BLOCK) {
        for (matrix, values, errors) in [(original, &mut x, &mut errors_x), (copy, &mut y, &mut errors_y)] {
            matrix.decode_rows(row, values);
            matrix.decoder.read(Plane::Errors, row, errors);
        }
        let (mut of_row, mut violation) = (Sums::default(), None);
        for (first, band) in (0..).step_by(RUN).zip(&mut panel.bands) {
            let mut run = Sums::default();
            let end = original.columns.min(first + RUN);
            for start in (first..end).step_by(GROUP) {
                let mut group = Sums::default();
                for column in start..end.min(start + GROUP) {
                    let arithmetic = QUANTIZER_ARITHMETIC / 4.0 * x[column];
                    let typical = errors_x[column].powi(2)
                        + errors_y[column].powi(2)
                        + arithmetic * arithmetic
                        + floor * floor;
                    group.squares.add(SumsOfSquares::of(x[column], y[column]));
                    group.typical += typical;
                    group.weighted += typical * x[column].powi(2);
                }
                run.add(Sums { largest_group: (group.squares.values[0] * group.typical).sqrt(), ..group });
            }
            let fault = || {
                Some(format!(
                    "from {:?} on, it has {}",
                    [row, first],
                    run.excess_error(RUN_MARGIN * run.margin())?
                ))
            };
            violation = violation.or_else(fault);
            band.add(run);
            of_row.add(run);
        }
        let violation = violation.or_else(|| Some(format!("row {row} is {}", of_row.wrong_slope()?)));
        panel.bad_rows += usize::from(violation.is_some());
        panel.violation = panel.violation.or(violation);
    }
    panel
}
