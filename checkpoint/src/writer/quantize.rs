//! Rounds a matrix to a weight format, the way that format's own quantiser does.

use dsconform_tensor::{DType, FloatFormat, Quantizer, ScaleRule};

use crate::WeightFormat;

/// A matrix in a quantised format.
pub(super) struct Quantized {
    /// One for each element.
    codes: Vec<u8>,
    /// One for each block, row by row.
    pub scales: Vec<f64>,
    pub global: f64,
}

impl Quantized {
    pub fn new(values: &[f64], columns: usize, format: WeightFormat, [height, width]: [usize; 2]) -> Self {
        let quantizer = match format {
            WeightFormat::Fp8 { power_of_two: true, .. } => Quantizer::fp8(width, ScaleRule::PowerOfTwo),
            WeightFormat::Fp8 { .. } => Quantizer::fp8(width, ScaleRule::Quotient),
            WeightFormat::Nvfp4 { .. } => Quantizer { scale_rule: ScaleRule::Quotient, ..Quantizer::fp4() },
            _ => Quantizer::fp4(),
        };
        let is_nvfp4 = matches!(format, WeightFormat::Nvfp4 { .. });
        // The global scale takes the largest block scale to the top of e4m3's range.
        let top = FloatFormat::E4M3.largest();
        let global = if is_nvfp4 {
            FloatFormat::F32.round(f64::from(quantizer.scale(values.iter().copied())) / top)
        } else {
            1.0
        };

        let mut quantized = Self { codes: Vec::with_capacity(values.len()), scales: Vec::new(), global };
        for band in values.chunks(height * columns) {
            let first = quantized.scales.len();
            for start in (0..columns).step_by(width) {
                let block = band.chunks(columns).flat_map(|row| &row[start..columns.min(start + width)]);
                let scale = f64::from(quantizer.scale(block.copied()));
                let least = FloatFormat::E4M3.ulp(0.0);
                quantized.scales.push(if is_nvfp4 {
                    FloatFormat::E4M3.round((scale / global).clamp(least, top))
                } else {
                    scale
                });
            }
            for (index, &value) in band.iter().enumerate() {
                let scale = quantized.scales[first + index % columns / width] * global;
                quantized.codes.push(quantizer.code(value, scale as f32));
            }
        }
        quantized
    }

    /// The codes as they are stored.
    pub fn bytes(&self, columns: usize, format: WeightFormat) -> Vec<u8> {
        if !format.is_packed() {
            return self.codes.clone();
        }
        let pairs = self.codes.chunks(columns).flat_map(|row| row.chunks(2));
        pairs.map(|pair| pair[0] | pair.get(1).map_or(0, |code| code << 4)).collect()
    }
}

/// What the rows of `values` become when they are stored in `format`.
pub(crate) fn round_trip(values: &[f64], columns: usize, format: WeightFormat) -> Vec<f64> {
    let Some(codes) = format.code_format() else { return values.to_vec() };
    let Some(block @ [height, width]) = format.block() else {
        return values.iter().map(|&value| codes.round(value)).collect();
    };
    let quantized = Quantized::new(values, columns, format, block);
    let scale = |index: usize| {
        quantized.scales[index / columns / height * columns.div_ceil(width) + index % columns / width]
    };
    let decode = |(index, &code): (usize, &u8)| codes.decode(code.into()) * scale(index) * quantized.global;
    quantized.codes.iter().enumerate().map(decode).collect()
}

pub(super) fn encode(dtype: DType, values: &[f64]) -> Vec<u8> {
    dsconform_tensor::Tensor::from_fn(dtype, &[values.len()], |index| values[index]).to_bytes()
}
