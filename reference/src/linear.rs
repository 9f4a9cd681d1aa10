//! A weight matrix, as the reference applies it.

use std::ops::Range;

use candle_core::{Result, Tensor};

/// A matrix `[out, in]` that need never be in memory whole.
pub trait Linear: Send + Sync {
    /// `W x` for each row `x` of `[rows, in]`.
    fn apply(&self, x: &Tensor) -> Result<Tensor>;

    /// Some of the matrix's rows.
    fn rows(&self, rows: Range<usize>) -> Result<Tensor>;
}

impl Linear for Tensor {
    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        x.matmul(&self.t()?)
    }

    fn rows(&self, rows: Range<usize>) -> Result<Tensor> {
        self.narrow(0, rows.start, rows.len())
    }
}
