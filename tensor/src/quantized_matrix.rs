//! Weights as checkpoints store them: FP8 with a scale for each block, or packed FP4 with one for each run.
//!
//! ```text
//! W[i, j] = value(code[i, j]) · scale[floor(i / height), floor(j / group)]
//! ```
//!
//! A block at an edge takes its scale from the elements that it has.

use crate::{FloatFormat, Quantizer, Tensor};

/// A quantised matrix.
#[derive(Clone, Debug)]
pub struct QuantizedMatrix {
    /// Row by row. In FP4, element `2j` is the low nibble of byte `j` and `2j + 1` the high one.
    pub bytes: Vec<u8>,
    /// `[ceil(rows / height), ceil(columns / group)]`, as float32 or ue8m0.
    pub scales: Tensor,
    quantizer: Quantizer,
    height: usize,
    columns: usize,
}

impl QuantizedMatrix {
    /// Quantises row-major `values` in blocks of `height` rows by the quantiser's group.
    pub fn new(values: &[f64], columns: usize, quantizer: Quantizer, height: usize) -> Self {
        let group = quantizer.group;
        let mut scales = Vec::new();
        let mut bytes = Vec::new();
        for band in values.chunks(height * columns) {
            let block =
                |start| band.chunks(columns).flat_map(move |row| &row[start..columns.min(start + group)]);
            let own = Vec::from_iter(
                (0..columns).step_by(group).map(|start| quantizer.scale(block(start).copied())),
            );
            for row in band.chunks(columns) {
                let codes = Vec::from_iter((0..columns).map(|j| quantizer.code(row[j], own[j / group])));
                let pack = |codes: &[u8]| codes.iter().rev().fold(0, |byte, code| byte << 4 | code);
                bytes.extend(codes.chunks(codes_per_byte(quantizer.format)).map(pack));
            }
            scales.extend(own);
        }
        let shape = [(values.len() / columns).div_ceil(height), columns.div_ceil(group)];
        let scales = Tensor::from_fn(quantizer.scale_dtype(), &shape, |index| scales[index].into());
        Self { bytes, scales, quantizer, height, columns }
    }

    /// The values that the codes and scales stand for, row by row.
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
        row_values.collect()
    }
}

fn codes_per_byte(format: FloatFormat) -> usize {
    if format == FloatFormat::E2M1 { 2 } else { 1 }
}
