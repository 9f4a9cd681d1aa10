//! The K types: blocks of 256 with a scale `d`, in which each group of 16 or 32 has an integer scale of its own.

use super::bits::{code, fill, float16};

pub(super) fn q2_k(block: &[u8], out: &mut [f32]) {
    let (scales, codes) = (&block[..16], &block[16..80]);
    let (d, d_min) = (float16(block, 80), float16(block, 82));
    fill::<16, _>(out, |group| {
        let (scale, minimum) = (d * f32::from(scales[group] & 15), d_min * f32::from(scales[group] >> 4));
        move |i| scale * code::<2, 32>(codes, i) as f32 - minimum
    });
}

pub(super) fn q3_k(block: &[u8], out: &mut [f32]) {
    let (high, low, scales) = (&block[..32], &block[32..96], &block[96..108]);
    let d = float16(block, 108);
    fill::<16, _>(out, |group| {
        let scale = d * ((code::<2, 4>(&scales[8..], group) << 4 | code::<4, 8>(scales, group)) - 32) as f32;
        move |i| scale * ((code::<1, 32>(high, i) << 2 | code::<2, 32>(low, i)) - 4) as f32
    });
}

/// The scale and the minimum of one of Q4_K's or Q5_K's 8 groups. Each has 6 bits: those of the first four groups are in
/// bytes of their own, whose top bits complete the nibbles of the last four.
#[inline(always)]
fn scale_and_minimum(block: &[u8], group: usize) -> (f32, f32) {
    let packed = &block[4..16];
    let [scale, minimum] = [0, 4].map(|start| match group {
        ..4 => packed[start + group] & 63,
        _ => packed[start + group - 4] >> 6 << 4 | packed[4 + group] >> start & 15,
    });
    (float16(block, 0) * f32::from(scale), float16(block, 2) * f32::from(minimum))
}

pub(super) fn q4_k(block: &[u8], out: &mut [f32]) {
    let codes = &block[16..144];
    fill::<32, _>(out, |group| {
        let (scale, minimum) = scale_and_minimum(block, group);
        move |i| scale * code::<4, 32>(codes, i) as f32 - minimum
    });
}

pub(super) fn q5_k(block: &[u8], out: &mut [f32]) {
    let (high, low) = (&block[16..48], &block[48..176]);
    fill::<32, _>(out, |group| {
        let (scale, minimum) = scale_and_minimum(block, group);
        move |i| scale * (code::<1, 32>(high, i) << 4 | code::<4, 32>(low, i)) as f32 - minimum
    });
}

pub(super) fn q6_k(block: &[u8], out: &mut [f32]) {
    let (low, high, scales) = (&block[..128], &block[128..192], &block[192..208]);
    let d = float16(block, 208);
    fill::<16, _>(out, |group| {
        let scale = d * f32::from(scales[group].cast_signed());
        move |i| scale * ((code::<2, 32>(high, i) << 4 | code::<4, 64>(low, i)) - 32) as f32
    });
}
