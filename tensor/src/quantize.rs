//! Group quantisation to FP8 and FP4, with the float32 steps that decide the bits.
//!
//! ```text
//! A = max(max|x|, floor),   s = A / largest,   optionally s ← 2^ceil(log2 s)
//! code = round(clamp(x / s, ±largest)),   x̂ = s · value(code)
//! ```

use crate::{DType, FloatFormat};

/// How a scale follows from `A`, the group's amax.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScaleRule {
    /// `A / largest`, as V3 computes it.
    Quotient,
    /// `A · (1 / largest)`, as V3.2 and V4 compute it; the last bit can differ.
    Reciprocal,
    /// The reciprocal form, rounded up to a power of two (ue8m0).
    PowerOfTwo,
    /// The quotient, rounded to the nearest e4m3 value.
    E4m3,
}

/// Per-group quantisation: each group of channels has one scale. The last group of a row may be shorter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quantizer {
    /// The format of the codes.
    pub format: FloatFormat,
    /// The group size, in channels.
    pub group: usize,
    /// How the scale is formed.
    pub scale_rule: ScaleRule,
    /// The lower bound on `A`, which keeps an all-zero group from dividing by 0.
    pub floor: f32,
}

impl Quantizer {
    /// DeepSeek's e4m3 quantiser.
    pub const fn fp8(group: usize, scale_rule: ScaleRule) -> Self {
        Self { format: FloatFormat::E4M3, group, scale_rule, floor: 1e-4 }
    }

    /// V4's e2m1 quantiser, with a ue8m0 scale for each 32 channels.
    pub const fn fp4() -> Self {
        let floor = 6.0 * f32::MIN_POSITIVE;
        Self { format: FloatFormat::E2M1, group: 32, scale_rule: ScaleRule::PowerOfTwo, floor }
    }

    /// V4.1's e2m1 quantiser for compressed KV entries, with an e4m3 scale for each 16 channels.
    pub const fn fp4_by_16() -> Self {
        Self { group: 16, scale_rule: ScaleRule::E4m3, floor: 6.0 / 512.0, ..Self::fp4() }
    }

    /// The narrowest type that holds its scales exactly.
    pub fn scale_dtype(&self) -> DType {
        match self.scale_rule {
            ScaleRule::Quotient | ScaleRule::Reciprocal => DType::F32,
            ScaleRule::PowerOfTwo => DType::F8E8M0,
            ScaleRule::E4m3 => DType::F8E4M3,
        }
    }

    /// The scale of one group or block.
    pub fn scale(&self, values: impl IntoIterator<Item = f64>) -> f32 {
        let amax = values.into_iter().fold(self.floor, |largest, value| largest.max(value.abs() as f32));
        let largest = self.format.largest() as f32;
        match self.scale_rule {
            ScaleRule::Quotient => amax / largest,
            ScaleRule::Reciprocal => amax * largest.recip(),
            ScaleRule::E4m3 => {
                FloatFormat::E4M3.round(f64::from(amax / largest).min(FloatFormat::E4M3.largest())) as f32
            }
            // Any mantissa bit carries into the exponent.
            ScaleRule::PowerOfTwo => {
                f32::from_bits(((amax * largest.recip()).to_bits() + 0x7f_ffff) & !0x7f_ffff)
            }
        }
    }

    /// The code of `value` under `scale`.
    pub fn code(&self, value: f64, scale: f32) -> u8 {
        let largest = self.format.largest();
        self.format.encode(f64::from(value as f32 / scale).clamp(-largest, largest)) as u8
    }

    /// Replaces each value of a row by the most that quantising can move it, also under the next scale that a slightly
    /// different row would get.
    pub fn reach_of_row(&self, row: &mut [f64]) {
        const SLIGHTLY: f64 = 1.0 + 1.0 / 16.0;
        // The tie above a power of two is furthest from its codes, for its size.
        let relative = self.format.epsilon() / (2.0 + self.format.epsilon());
        for group in row.chunks_mut(self.group) {
            let scale = self.scale(group.iter().map(|value| SLIGHTLY * value));
            let absolute = f64::from(scale) * self.format.ulp(0.0) / 2.0;
            group.iter_mut().for_each(|value| *value = absolute.max(relative * value.abs()));
        }
    }

    /// Quantises and dequantises a row in place.
    pub fn round_row(&self, row: &mut [f64]) {
        for group in row.chunks_mut(self.group) {
            let scale = self.scale(group.iter().copied());
            for value in group {
                *value = f64::from(scale) * self.format.decode(self.code(*value, scale).into());
            }
        }
    }
}
