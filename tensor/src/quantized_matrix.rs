//! Weights as checkpoints store them: block-scaled FP8, or packed FP4 with a scale for each group of a row.
//!
//! ```text
//! W[i, j] = value(code[i, j]) · scale[floor(i / height), floor(j / group)] · global_scale
//! ```
//!
//! A block at an edge takes its scale from the elements that it has.

use crate::{DType, FloatFormat, Quantizer, ScaleRule, Tensor};

/// A quantised matrix.
#[derive(Clone, Debug)]
pub struct QuantizedMatrix {
    /// Row by row. In FP4, element `2j` is the low nibble of byte `j` and `2j + 1` the high one.
    pub bytes: Vec<u8>,
    /// `[ceil(rows / height), ceil(columns / group)]`, as float32, ue8m0 or e4m3.
    pub scales: Tensor,
    /// NVFP4's per-tensor scale. It is 1 in the other formats.
    pub global_scale: f64,
    quantizer: Quantizer,
    height: usize,
    columns: usize,
}

impl QuantizedMatrix {
    /// Quantises row-major `values` in blocks of `height` rows by the quantiser's group.
    pub fn new(values: &[f64], columns: usize, quantizer: Quantizer, height: usize) -> Self {
        Self::quantize(values, columns, quantizer, height, None)
    }

    /// Quantises to NVFP4 as ModelOpt does. The global scale maps the largest block scale to e4m3's largest value.
    pub fn nvfp4(values: &[f64], columns: usize, group: usize) -> Self {
        let quantizer = Quantizer { group, scale_rule: ScaleRule::Quotient, ..Quantizer::fp4() };
        let global_scale = f64::from(quantizer.scale(values.iter().copied())) / FloatFormat::E4M3.largest();
        Self::quantize(values, columns, quantizer, 1, Some(FloatFormat::F32.round(global_scale)))
    }

    /// With a `global` scale, block scales are relative to it and are rounded to e4m3.
    fn quantize(
        values: &[f64],
        columns: usize,
        quantizer: Quantizer,
        height: usize,
        global: Option<f64>,
    ) -> Self {
        const E4M3: FloatFormat = FloatFormat::E4M3;
        let group = quantizer.group;
        let global_scale = global.unwrap_or(1.0);
        let stored = |scale: f64| {
            global.map_or(scale, |global| E4M3.round((scale / global).clamp(E4M3.ulp(0.0), E4M3.largest())))
        };
        let mut scales = Vec::new();
        let mut bytes = Vec::new();
        for band in values.chunks(height * columns) {
            let block =
                |start| band.chunks(columns).flat_map(move |row| &row[start..columns.min(start + group)]);
            let scale = |start| stored(quantizer.scale(block(start).copied()).into());
            let own = Vec::from_iter((0..columns).step_by(group).map(scale));
            for row in band.chunks(columns) {
                let code = |j: usize| quantizer.code(row[j], (own[j / group] * global_scale) as f32);
                let codes = Vec::from_iter((0..columns).map(code));
                let pack = |codes: &[u8]| codes.iter().rev().fold(0, |byte, code| byte << 4 | code);
                bytes.extend(codes.chunks(codes_per_byte(quantizer.format)).map(pack));
            }
            scales.extend(own);
        }
        let shape = [(values.len() / columns).div_ceil(height), columns.div_ceil(group)];
        let dtype = if global.is_some() { DType::F8E4M3 } else { quantizer.scale_dtype() };
        let scales = Tensor::from_fn(dtype, &shape, |index| scales[index]);
        Self { bytes, scales, global_scale, quantizer, height, columns }
    }

    /// The dequantised values, row by row.
    pub fn values(&self) -> Vec<f64> {
        let Quantizer { format, group, .. } = self.quantizer;
        let scales = &self.scales.to_f64();
        let per_byte = codes_per_byte(format);
        let rows = self.bytes.chunks(self.columns.div_ceil(per_byte)).enumerate();
        let row_values = rows.flat_map(|(i, row)| {
            (0..self.columns).map(move |j| {
                let code = row[j / per_byte] >> (4 * (j % per_byte)); // `decode` ignores higher bits
                format.decode(code.into()) * scales[i / self.height * self.scales.row_len() + j / group]
            })
        });
        row_values.map(|value| value * self.global_scale).collect()
    }
}

fn codes_per_byte(format: FloatFormat) -> usize {
    if format == FloatFormat::E2M1 { 2 } else { 1 }
}
