//! How far quantisation can have moved a stored matrix's values, read from its own codes and scales.
//!
//! FP8 keeps each value's relative precision. In FP4, an outlier coarsens the step of its whole group, so a trained
//! matrix's small columns can have several times the error that normal weights do.

use dsconform_tensor::FloatFormat;

use crate::error::Result;
use crate::matrix::Matrix;
use crate::{CheckpointWeights, WeightFormat};

/// The rows that estimate each column's error, to within about a tenth.
const SAMPLED_ROWS: usize = 256;

/// One row of a matrix. Its values are `codes · scales`.
pub(crate) struct Row {
    pub codes: Vec<f64>,
    pub scales: Vec<f64>,
}

impl Row {
    pub fn new(matrix: &Matrix) -> Self {
        Self { codes: vec![0.0; matrix.columns], scales: vec![1.0; matrix.columns] }
    }

    #[inline(always)]
    pub fn read(&mut self, matrix: &Matrix, row: usize) {
        matrix.decode_codes(row, 0, &mut self.codes);
        matrix.scales.iter().for_each(|scales| scales.spread(row, &mut self.scales));
    }

    /// Lowers each scale to the largest that a sound quantiser would give its group, so that a scale that is too large
    /// excuses no error. A group of zeros may have any scale, often 1, and gets 0.
    #[inline(always)]
    pub fn limit_scales(&mut self, matrix: &Matrix) {
        let Some(width) = matrix.scales.as_ref().map(|scales| scales.block[1]) else { return };
        // MXFP4's scale may be twice too large, as it is a power of two. Some NVFP4 quantisers map the amax to 4.
        let least_top_code = if matrix.format == WeightFormat::Mxfp4 { 3.0 } else { 4.0 };
        for (codes, scales) in self.codes.chunks(width).zip(self.scales.chunks_mut(width)) {
            let reaches = |least: f64| codes.iter().any(|code| code.abs() >= least);
            if matrix.format.is_packed() && !reaches(least_top_code) {
                let top_code = codes.iter().fold(0.0, |top, code| code.abs().max(top));
                scales.fill(scales[0] * top_code / least_top_code);
            } else if !reaches(f64::MIN_POSITIVE) {
                scales.fill(0.0);
            }
        }
    }
}

impl CheckpointWeights {
    /// The root-mean-square quantisation error of each column of the matrix `name`, over the column's root mean square.
    /// `None` for a format in which all columns have the same.
    pub fn column_errors(&self, name: &str) -> Result<Option<Vec<f64>>> {
        let weight = self.layout()?.named(name)?;
        if !weight.format.is_packed() {
            return Ok(None);
        }
        let matrix = weight.matrix()?;
        let mut row = Row::new(&matrix);
        let mut sums = vec![[0.0; 2]; matrix.columns];
        // An odd stride meets every row of a head.
        for index in (0..matrix.rows).step_by((matrix.rows / SAMPLED_ROWS) | 1) {
            row.read(&matrix, index);
            for ((code, scale), [_, square]) in row.codes.iter().zip(&row.scales).zip(&mut sums) {
                *square += (code * scale).powi(2);
            }
            row.limit_scales(&matrix);
            for ((code, scale), [variance, _]) in row.codes.iter().zip(&row.scales).zip(&mut sums) {
                // The errors are uniform within a step. Most of the values of a code lie in the step below it.
                *variance += (FloatFormat::E2M1.ulp(0.9 * code) * scale).powi(2) / 12.0;
            }
        }
        let error =
            |[variance, square]: [f64; 2]| if square > 0.0 { (variance / square).sqrt() } else { 0.0 };
        Ok(Some(sums.into_iter().map(error).collect()))
    }
}
