//! Converts stored codes to float64, in branch-free loops that the compiler vectorises. Everything is inlined into the caller's
//! instruction set, and no step makes a subnormal, which would be slow.

use dsconform_tensor::DType;

/// The type of a matrix's codes.
#[derive(Clone, Copy)]
pub(super) enum Codes {
    Of(DType),
    /// Two in a byte, the earlier in its low half.
    E2M1,
}

impl Codes {
    /// The bytes that `count` codes take.
    pub fn bytes(self, count: usize) -> usize {
        match self {
            Self::Of(dtype) => count * dtype.size(),
            Self::E2M1 => count.div_ceil(2),
        }
    }

    /// Decodes `out.len()` elements, before any scale.
    #[inline(always)]
    pub fn decode(self, bytes: &[u8], out: &mut [f64]) {
        match self {
            Self::Of(DType::F32) => each(bytes, out, f32::from_le_bytes),
            Self::Of(DType::BF16) => each(bytes, out, bfloat16),
            Self::Of(DType::F16) => each(bytes, out, float16),
            Self::Of(DType::F8E4M3) => each(bytes, out, e4m3),
            Self::Of(dtype) => {
                for (value, element) in out.iter_mut().zip(bytes.chunks_exact(dtype.size())) {
                    *value = dtype.decode(element);
                }
            }
            Self::E2M1 => {
                let (pairs, odd) = out.as_chunks_mut::<2>();
                for (pair, &byte) in pairs.iter_mut().zip(bytes) {
                    *pair = [e2m1(byte & 0xf).into(), e2m1(byte >> 4).into()];
                }
                if let ([value], Some(byte)) = (odd, bytes.last()) {
                    *value = e2m1(byte & 0xf).into();
                }
            }
        }
    }
}

/// Element `index` of a tensor of scales.
#[inline(always)]
pub(super) fn scale(dtype: DType, bytes: &[u8], index: usize) -> f64 {
    match dtype {
        DType::F32 => f32::from_le_bytes(bytes.as_chunks().0[index]).into(),
        DType::BF16 => bfloat16(bytes.as_chunks().0[index]).into(),
        DType::F16 => float16(bytes.as_chunks().0[index]).into(),
        DType::F8E4M3 => e4m3([bytes[index]]).into(),
        DType::F8E8M0 if bytes[index] < 255 => f64::from_bits((u64::from(bytes[index]) + 1023 - 127) << 52),
        _ => dtype.decode(&bytes[index * dtype.size()..][..dtype.size()]),
    }
}

#[inline(always)]
fn each<const SIZE: usize>(bytes: &[u8], out: &mut [f64], decode: impl Fn([u8; SIZE]) -> f32) {
    for (value, &element) in out.iter_mut().zip(bytes.as_chunks().0) {
        *value = decode(element).into();
    }
}

/// The value of a code of `EXPONENT` and `MANTISSA` bits. Magnitudes from `special` on are infinity or NaN.
#[inline(always)]
fn minifloat<const EXPONENT: u32, const MANTISSA: u32>(code: u32, special: u32) -> f32 {
    let bias = (1 << (EXPONENT - 1)) - 1;
    let magnitude = code & ((1 << (EXPONENT + MANTISSA)) - 1);
    let widened = magnitude << (23 - MANTISSA);
    let least_step = f32::from_bits((127 + 1 - bias - MANTISSA) << 23);
    let subnormal = (magnitude as i32 as f32 * least_step).to_bits();
    let finite = if magnitude < 1 << MANTISSA { subnormal } else { widened.wrapping_add((127 - bias) << 23) };
    let bits = if magnitude >= special { widened | f32::INFINITY.to_bits() } else { finite };
    f32::from_bits(bits | (code ^ magnitude) << (31 - EXPONENT - MANTISSA))
}

#[inline(always)]
fn bfloat16(bytes: [u8; 2]) -> f32 {
    f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16)
}

#[inline(always)]
fn float16(bytes: [u8; 2]) -> f32 {
    minifloat::<5, 10>(u16::from_le_bytes(bytes).into(), 0x7c00)
}

#[inline(always)]
fn e4m3([code]: [u8; 1]) -> f32 {
    minifloat::<4, 3>(code.into(), 0x7f)
}

#[inline(always)]
fn e2m1(code: u8) -> f32 {
    minifloat::<2, 1>(code.into(), u32::MAX)
}

#[cfg(test)]
mod tests {
    use dsconform_tensor::FloatFormat;

    use super::*;

    fn same(got: impl Into<f64>, expected: f64) -> bool {
        let got = got.into();
        got.to_bits() == expected.to_bits() || (got.is_nan() && expected.is_nan())
    }

    #[test]
    fn every_code_has_its_defined_value() {
        for code in 0..=u16::MAX {
            assert!(same(float16(code.to_le_bytes()), FloatFormat::F16.decode(code.into())), "{code:x}");
            assert!(same(bfloat16(code.to_le_bytes()), FloatFormat::BF16.decode(code.into())), "{code:x}");
        }
        for code in 0..=u8::MAX {
            assert!(same(e2m1(code & 0xf), FloatFormat::E2M1.decode((code & 0xf).into())), "{code:x}");
            for dtype in [DType::F8E4M3, DType::F8E8M0] {
                assert!(same(scale(dtype, &[code], 0), dtype.decode(&[code])), "{dtype} {code:x}");
            }
        }
    }
}
