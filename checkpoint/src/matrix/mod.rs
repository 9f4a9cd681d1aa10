//! A memory-mapped weight matrix, dequantised as it is used.

mod decoder;
mod gemm;
mod linear;
mod views;

pub(crate) use decoder::{Decoder, Nearest, Plane, Usual, WHOLE};

pub(crate) struct Matrix {
    pub rows: usize,
    pub columns: usize,
    /// `None` if its values are exact, or were not simply rounded.
    pub nearest: Option<Nearest>,
    /// The absolute error that underflow allows, whatever a block's scale.
    pub underflow: f64,
    pub decoder: Box<dyn Decoder>,
}

impl Matrix {
    /// Fills `out` with whole rows, from `first_row` on.
    pub fn decode_rows(&self, first_row: usize, out: &mut [f64]) {
        for (row, out) in (first_row..).zip(out.chunks_mut(self.columns.max(1))) {
            self.decoder.decode(row, 0, out);
        }
    }

    pub fn row(&self, row: usize) -> Vec<f64> {
        let mut values = vec![0.0; self.columns];
        self.decode_rows(row, &mut values);
        values
    }

    /// All rows, one after another.
    pub fn values(&self) -> Vec<f64> {
        let mut values = vec![0.0; self.rows * self.columns];
        self.decode_rows(0, &mut values);
        values
    }

    pub fn row_norms(&self) -> Vec<f64> {
        (0..self.rows)
            .map(|row| self.row(row).iter().map(|value| value * value).sum::<f64>().sqrt())
            .collect()
    }

    /// Whether it is known to hold the same values as `other`, which has the same format.
    pub fn has_bytes_of(&self, other: &Self) -> bool {
        self.decoder.stored().is_some_and(|own| Some(own) == other.decoder.stored())
    }
}
