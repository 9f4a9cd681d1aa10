//! ggml's quantised types, as weight formats.

use std::fmt;
use std::ops::Range;

use memmap2::Mmap;

use super::format::{Activations, Format};
use super::parts::Parts;
use crate::error::Result;
use crate::ggml::{BlockType, LARGEST_BLOCK};
use crate::matrix::{Decoder, Matrix, Plane, Usual};

impl Format for BlockType {
    fn check(&self, parts: &Parts) -> Result<()> {
        parts.require_shape(parts.values, &parts.with_width(parts.columns()), "the settings give")?;
        parts.check_global()
    }

    fn open(&self, parts: &Parts, rows: Range<usize>) -> Result<Matrix> {
        let factor = parts.global_factor()?;
        let bytes = parts.values.map(parts.bytes_of(parts.values, rows.clone()))?;
        let row_bytes = parts.values.entry.row_bytes();
        let least_scale = self.scale_type().float_format().map_or(0.0, |format| format.ulp(0.0));
        Ok(Matrix {
            rows: rows.len(),
            columns: parts.columns(),
            // Most of its quantisers search for the scale that gives the least weighted error.
            nearest: None,
            underflow: self.reach * least_scale / 2.0 * factor.abs(),
            decoder: Box::new(Mapped { kind: *self, bytes, row_bytes, factor: factor.to_le_bytes() }),
        })
    }

    fn usual(&self) -> Usual {
        // Below 2 bits, the types but IQ1 have no scale within a block.
        Usual { error: self.error, group: if self.reach <= 2.0 { self.values } else { 32 } }
    }

    fn reach(&self) -> Option<f64> {
        Some(self.reach)
    }

    /// As on a CPU. The GPU kernels always take groups of 32, or float16.
    fn activations(&self) -> Option<Activations> {
        match self.values {
            1 => None,
            LARGEST_BLOCK => Some(Activations::Int8(LARGEST_BLOCK)),
            _ => Some(Activations::Int8(32)),
        }
    }
}

impl fmt::Display for BlockType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name)
    }
}

struct Mapped {
    kind: BlockType,
    bytes: Mmap,
    row_bytes: usize,
    factor: [u8; 8],
}

impl Decoder for Mapped {
    fn decode(&self, row: usize, first_column: usize, out: &mut [f64]) {
        let (kind, factor) = (&*self.kind, f64::from_le_bytes(self.factor));
        let blocks =
            self.bytes[row * self.row_bytes + first_column / kind.values * kind.bytes..].chunks(kind.bytes);
        let values = &mut [0.0; LARGEST_BLOCK][..kind.values];
        for (out, block) in out.chunks_mut(kind.values).zip(blocks) {
            (kind.decode)(block, values);
            out.iter_mut().zip(&*values).for_each(|(out, &value)| *out = f64::from(value) * factor);
        }
    }

    fn read(&self, plane: Plane, row: usize, out: &mut [f64]) {
        self.decode(row, 0, out);
        if plane == Plane::Errors {
            self.kind.usual().estimate_errors(out);
        }
    }

    fn stored(&self) -> Option<(Vec<&[u8]>, usize)> {
        Some((vec![&self.bytes, &self.factor], 0))
    }
}
