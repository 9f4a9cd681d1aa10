//! A memory-mapped weight matrix, dequantised as it is used.

mod decode;
mod gemm;
mod linear;

use dsconform_tensor::DType;
use memmap2::Mmap;
use pulp::{Arch, Simd, WithSimd};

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
    /// Fills `out` with the scale of each element of `row`, the global factor included.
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

    /// Fills `out` with consecutive unscaled values of one row. `first_column` is even.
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
    // FP4's groups are too short for a loop of unknown length to reach its vector body.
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
