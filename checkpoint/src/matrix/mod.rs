//! A stored matrix, read in place.

mod decode;
mod product;

use std::ops::Range;

use dsconform_reference::math::{tensor, values};
use dsconform_reference::{Error, Linear, Result, Tensor};
use dsconform_tensor::DType;
use memmap2::Mmap;
use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;

use crate::WeightFormat;

/// `W[i, j] = value(code[i, j]) · scale[i / height, j / width] · factor`.
pub(crate) struct Matrix {
    pub rows: usize,
    pub columns: usize,
    pub format: WeightFormat,
    pub codes: Mmap,
    pub scales: Option<Scales>,
}

/// The rows of a grid of scales that cover one matrix.
pub(crate) struct Scales {
    pub bytes: Mmap,
    pub dtype: DType,
    /// The height and width of a block.
    pub block: [usize; 2],
    pub per_row: usize,
    /// The rows of the first block that belong to an earlier member of a fused matrix.
    pub first_row: usize,
    pub factor: f64,
}

impl Scales {
    /// Gives each element of `row` its full scale.
    pub fn spread(&self, row: usize, out: &mut [f64]) {
        for (index, run) in (self.row_start(row)..).zip(out.chunks_mut(self.block[1])) {
            run.fill(self.at(index));
        }
    }

    /// Whether the scale of block number `block` along `row` is zero or, in E8M0, a zero byte.
    pub fn is_zero(&self, row: usize, block: usize) -> bool {
        decode::scale(self.dtype, &self.bytes, self.row_start(row) + block).abs() < f32::MIN_POSITIVE.into()
    }

    #[inline(always)]
    fn row_start(&self, row: usize) -> usize {
        (self.first_row + row) / self.block[0] * self.per_row
    }

    #[inline(always)]
    fn at(&self, index: usize) -> f64 {
        decode::scale(self.dtype, &self.bytes, index) * self.factor
    }
}

impl Matrix {
    /// Fills `out` with whole rows, from `first_row` on.
    pub fn decode_rows(&self, first_row: usize, out: &mut [f64]) {
        struct Rows<'a>(&'a Matrix, usize, &'a mut [f64]);

        impl WithSimd for Rows<'_> {
            type Output = ();

            #[inline(always)]
            fn with_simd<S: Simd>(self, _: S) {
                let Self(matrix, first_row, out) = self;
                for (row, out) in out.chunks_mut(matrix.columns.max(1)).enumerate() {
                    matrix.decode(first_row + row, 0, out);
                }
            }
        }

        Arch::new().dispatch(Rows(self, first_row, out));
    }

    /// Fills `out` with a run of one row, before any scale. `first_column` is even.
    #[inline(always)]
    pub fn decode_codes(&self, row: usize, first_column: usize, out: &mut [f64]) {
        let start = row * self.format.row_bytes(self.columns) + self.format.row_bytes(first_column);
        decode::codes(self.format, &self.codes[start..][..self.format.row_bytes(out.len())], out);
    }

    #[inline(always)]
    fn decode(&self, row: usize, first_column: usize, out: &mut [f64]) {
        self.decode_codes(row, first_column, out);
        let Some(scales) = &self.scales else { return };
        let width = scales.block[1];
        let first = scales.row_start(row) + first_column / width;
        let (head, rest) = out.split_at_mut(out.len().min(width - first_column % width));
        scale_run(head, scales.at(first));
        for (block, run) in rest.chunks_mut(width).enumerate() {
            scale_run(run, scales.at(first + 1 + block));
        }
    }
}

#[inline(always)]
fn scale_run(run: &mut [f64], scale: f64) {
    // FP4's runs are too short for a loop of unknown length to reach its vector body.
    let (sixteens, rest) = run.as_chunks_mut::<16>();
    for sixteen in sixteens {
        for value in sixteen {
            *value *= scale;
        }
    }
    for value in rest {
        *value *= scale;
    }
}

impl Linear for Matrix {
    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        let (inputs, width) = x.dims2()?;
        if width != self.columns {
            return Err(Error::Msg(format!(
                "a matrix of {} columns cannot take rows of {width}",
                self.columns
            )));
        }
        tensor(product::multiply(self, &values(x)?), (inputs, self.rows))
    }

    fn rows(&self, rows: Range<usize>) -> Result<Tensor> {
        const BAND: usize = 64;
        if rows.end > self.rows {
            return Err(Error::Msg(format!(
                "row {} is out of range: the table has {}",
                rows.end - 1,
                self.rows
            )));
        }
        let mut decoded = vec![0.0; rows.len() * self.columns];
        let bands = decoded.par_chunks_mut(BAND * self.columns.max(1)).enumerate();
        bands.for_each(|(band, out)| self.decode_rows(rows.start + band * BAND, out));
        tensor(decoded, (rows.len(), self.columns))
    }
}
