//! `moe/matmul`. No peer multiplies block-scaled FP8 on a CPU, so both operands are dequantised beforehand.

use anyhow::Result;
use dsconform_tensor::Call;

use crate::ops::tensors::{counts, floats};

const BLOCK: usize = 128;

pub(crate) struct Experts {
    /// `[tokens, k]`, sorted by expert.
    pub x: Vec<f32>,
    /// `[experts, rows, k]`.
    pub w: Vec<f32>,
    /// Each expert's first token, and the end of the last expert's tokens.
    pub offsets: Vec<usize>,
    pub rows: usize,
    pub k: usize,
    pub is_gated: bool,
    pub limit: Option<f64>,
}

impl Experts {
    pub fn of(call: &Call) -> Result<Self> {
        let [_, rows, k] = call.inputs.dims("w")?;
        let dequantized = |codes, scales, scale_row: &dyn Fn(usize) -> usize| -> Result<_> {
            let mut values = floats(call.inputs.require(codes)?);
            let scales = floats(call.inputs.require(scales)?);
            for (row, values) in values.chunks_mut(k).enumerate() {
                for (block, scale) in
                    values.chunks_mut(BLOCK).zip(&scales[scale_row(row) * k.div_ceil(BLOCK)..])
                {
                    block.iter_mut().for_each(|value| *value *= scale);
                }
            }
            Ok(values)
        };
        Ok(Self {
            x: dequantized("x", "x_scales", &|row| row)?,
            w: dequantized("w", "w_scales", &|row| row / rows * rows.div_ceil(BLOCK) + row % rows / BLOCK)?,
            offsets: counts(call, "offsets")?,
            rows,
            k,
            is_gated: call.settings.flag("swiglu").unwrap_or(false),
            limit: call.settings.number("limit").ok(),
        })
    }

    /// The tokens and the weights of each expert that has tokens.
    pub fn groups(&self) -> impl Iterator<Item = (&[f32], &[f32])> {
        let tokens = self.offsets.windows(2).map(|ends| &self.x[ends[0] * self.k..ends[1] * self.k]);
        tokens.zip(self.w.chunks(self.rows * self.k)).filter(|(x, _)| !x.is_empty())
    }
}
