//! Number formats, against the `half` crate and closed-form values.

use dsconform_tensor::{DType, FloatFormat, Tensor};
use half::{bf16, f16};

#[test]
fn every_code_survives_a_round_trip() {
    let formats =
        [FloatFormat::F16, FloatFormat::BF16, FloatFormat::E5M2, FloatFormat::E4M3, FloatFormat::E2M1];
    for (format, bits) in formats.into_iter().zip([16, 16, 8, 8, 4]) {
        for code in (0..1 << bits).filter(|&code| !format.decode(code).is_nan()) {
            assert_eq!(format.encode(format.decode(code)), code, "{format:?}");
        }
    }
}

#[test]
fn sixteen_bit_rounding_matches_the_half_crate() {
    // Every tie of both formats is a multiple of 2^12 in float32's bits; its neighbours lie either side.
    let near_ties = (0..=u32::MAX).step_by(1 << 12).flat_map(|bits| [bits.wrapping_sub(1), bits, bits + 1]);
    for value in near_ties.map(f32::from_bits).filter(|value| !value.is_nan()) {
        assert_eq!(
            FloatFormat::F16.encode(value.into()),
            u32::from(f16::from_f32(value).to_bits()),
            "{value}"
        );
        assert_eq!(
            FloatFormat::BF16.encode(value.into()),
            u32::from(bf16::from_f32(value).to_bits()),
            "{value}"
        );
        assert_eq!(FloatFormat::F32.encode(value.into()), value.to_bits());
    }
}

#[test]
fn rounding_agrees_with_encoding_over_all_of_float64() {
    let formats = [
        FloatFormat::F32,
        FloatFormat::F16,
        FloatFormat::BF16,
        FloatFormat::E5M2,
        FloatFormat::E4M3,
        FloatFormat::E2M1,
    ];
    for format in formats {
        for value in (0..=u64::MAX).step_by(1 << 47).map(f64::from_bits) {
            let rounded = format.round(value);
            let decoded = format.decode(format.encode(value));
            assert_eq!(rounded.to_bits(), decoded.to_bits(), "{format:?} of {value}");
            if format == FloatFormat::F32 && !value.is_nan() {
                assert_eq!(rounded, f64::from(value as f32));
            }
        }
    }
}

#[test]
fn float64_is_rounded_once() {
    let just_above_a_tie = 1.0 + 2f64.powi(-8) + 2f64.powi(-40);
    assert_eq!(FloatFormat::BF16.round(just_above_a_tie), 1.0 + 2f64.powi(-7));
}

#[test]
fn narrow_formats_have_their_published_limits() {
    assert_eq!(
        [FloatFormat::E4M3, FloatFormat::E5M2, FloatFormat::E2M1].map(FloatFormat::largest),
        [448.0, 57344.0, 6.0]
    );
    assert!(FloatFormat::E4M3.decode(0x7f).is_nan() && FloatFormat::E4M3.round(465.0).is_nan());
    assert_eq!(FloatFormat::E4M3.decode(1), 2f64.powi(-9));
    let ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 100.0];
    assert_eq!(ties.map(|value| FloatFormat::E2M1.round(value)), [0.0, 1.0, 1.0, 2.0, 2.0, 4.0, 4.0, 6.0]);
}

#[test]
fn ue8m0_rounds_up() {
    let values = [1.0, 1.001, 0.3, 2f64.powi(-127)];
    let stored = Tensor::from_fn(DType::F8E8M0, &[4], |index| values[index]);
    assert_eq!(
        (stored.to_bytes(), stored.to_f64()),
        (vec![127, 128, 126, 0], vec![1.0, 2.0, 0.5, 2f64.powi(-127)])
    );
}

#[test]
fn poison_is_nan_or_minus_one() {
    for dtype in
        [DType::F64, DType::F32, DType::F16, DType::BF16, DType::F8E4M3, DType::F8E5M2, DType::F8E8M0]
    {
        assert!(Tensor::poisoned(dtype, &[1]).to_f64()[0].is_nan(), "{dtype}");
    }
    assert_eq!(Tensor::poisoned(DType::I32, &[1]).to_i64(), [-1]);
}
