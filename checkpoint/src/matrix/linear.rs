//! A stored matrix as a linear layer of the reference.

use std::ops::Range;

use dsconform_reference::math::{tensor, values};
use dsconform_reference::{Error, Linear, Result, Tensor};
use rayon::prelude::*;

use super::{Matrix, gemm};

impl Linear for Matrix {
    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        let (inputs, width) = x.dims2()?;
        if width != self.columns {
            let cause =
                format!("a matrix with {} input features cannot multiply rows of {width}", self.columns);
            return Err(Error::Msg(cause));
        }
        tensor(gemm::multiply(self, &values(x)?), (inputs, self.rows))
    }

    fn rows(&self, rows: Range<usize>) -> Result<Tensor> {
        const PANEL: usize = 64;
        if rows.end > self.rows {
            let cause = format!("row {} is out of range: the table has {}", rows.end - 1, self.rows);
            return Err(Error::Msg(cause));
        }
        let mut decoded = vec![0.0; rows.len() * self.columns];
        let panels = decoded.par_chunks_mut(PANEL * self.columns.max(1)).enumerate();
        panels.for_each(|(panel, out)| self.decode_rows(rows.start + panel * PANEL, out));
        tensor(decoded, (rows.len(), self.columns))
    }
}
