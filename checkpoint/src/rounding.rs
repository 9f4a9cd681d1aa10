//! How far quantisation can have moved a stored matrix's values, read from its own codes and scales.
//!
//! FP8 keeps each value's relative precision. In FP4 and in integers, an outlier coarsens the step of its whole group, so a trained
//! matrix's small columns can have several times the error that normal weights do.

use std::ops::Range;

use crate::CheckpointWeights;
use crate::error::Result;
use crate::matrix::{Matrix, Nearest, Plane};

/// The rows that estimate each column's error, to within about a tenth.
const SAMPLED_ROWS: usize = 256;

/// The quantisation error of one column of a matrix, as a multiple of a stored column.
#[derive(Clone, Copy, Debug)]
pub struct ColumnError {
    /// That column: the same one, unless rounding has left less of it than its error.
    pub carrier: usize,
    /// The root mean square of the error, over that of the carrier.
    pub size: f64,
}

/// One row of a matrix. Its values are `codes · scales`.
pub(crate) struct Row {
    pub codes: Vec<f64>,
    pub scales: Vec<f64>,
}

impl Row {
    pub fn new(matrix: &Matrix) -> Self {
        Self { codes: vec![0.0; matrix.columns], scales: vec![1.0; matrix.columns] }
    }

    pub fn read(&mut self, matrix: &Matrix, row: usize) {
        if matrix.nearest.is_some_and(|nearest| nearest.group.is_some()) {
            matrix.decoder.read(Plane::Codes, row, &mut self.codes);
            matrix.decoder.read(Plane::Scales, row, &mut self.scales);
        } else {
            matrix.decode_rows(row, &mut self.codes);
        }
    }

    /// Lowers each scale to the largest that a sound quantiser would give its group, so that a scale that is too large
    /// excuses no error. A group of zeros may have any scale, often 1, and gets 0.
    #[inline(always)]
    pub fn limit_scales(&mut self, nearest: Nearest) {
        let Nearest { group: Some(width), least_top_code, .. } = nearest else { return };
        for (codes, scales) in self.codes.chunks(width).zip(self.scales.chunks_mut(width)) {
            let reaches = |least: f64| codes.iter().any(|code| code.abs() >= least);
            if !reaches(least_top_code) {
                let top_code = codes.iter().fold(0.0, |top, code| code.abs().max(top));
                scales.fill(scales[0] * top_code / least_top_code);
            } else if !reaches(f64::MIN_POSITIVE) {
                scales.fill(0.0);
            }
        }
    }
}

impl CheckpointWeights {
    /// The error of each column in some `rows` of the matrix `name`. `None` for a format in which all columns have the same.
    pub fn column_errors(&self, name: &str, rows: Range<usize>) -> Result<Option<Vec<ColumnError>>> {
        let weight = self.layout()?.named(name)?;
        if weight.format().kind().usual().group == 1 {
            return Ok(None);
        }
        let matrix = weight.matrix()?;
        let mut row = Row::new(&matrix);
        let mut errors = vec![0.0; matrix.columns];
        let mut sums = vec![[0.0; 2]; matrix.columns];
        // An odd stride meets every row of a head.
        for index in rows.clone().step_by((rows.len() / SAMPLED_ROWS) | 1) {
            row.read(&matrix, index);
            for ((code, scale), [_, square]) in row.codes.iter().zip(&row.scales).zip(&mut sums) {
                *square += (code * scale).powi(2);
            }
            if let Some(nearest) = matrix.nearest {
                row.limit_scales(nearest);
                for ((code, scale), error) in row.codes.iter().zip(&row.scales).zip(&mut errors) {
                    // The errors are uniform within a step. Most of the values of a code lie in the step below it.
                    *error = nearest.codes.ulp(0.9 * code) * scale / 12f64.sqrt();
                }
            } else {
                matrix.decoder.read(Plane::Errors, index, &mut errors);
            }
            sums.iter_mut().zip(&errors).for_each(|([variance, _], error)| *variance += error * error);
        }
        let kept = Vec::from_iter((0..sums.len()).filter(|&column| sums[column][0] < sums[column][1]));
        if kept.is_empty() {
            return Ok(None);
        }
        let error = |column: usize| {
            let carrier = kept[kept.partition_point(|&own| own < column) % kept.len()];
            ColumnError { carrier, size: (sums[column][0] / sums[carrier][1]).sqrt() }
        };
        Ok(Some((0..sums.len()).map(error).collect()))
    }
}
