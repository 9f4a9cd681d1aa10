//! The blocks with one scale `d`, and perhaps a minimum `m`.

use dsconform_tensor::FloatFormat;

use super::bits::{code, fill, float16};

/// Twice the magnitudes of e2m1. ggml halves the scale in turn, which differs from the standard only in what overflows.
const DOUBLED_E2M1: [f32; 16] = [0., 1., 2., 3., 4., 6., 8., 12., 0., -1., -2., -3., -4., -6., -8., -12.];

pub(super) fn q1_0(block: &[u8], out: &mut [f32]) {
    let d = float16(block, 0);
    fill::<128, _>(out, |_| |i| if code::<1, 1>(&block[2..18], i) == 1 { d } else { -d });
}

pub(super) fn q2_0(block: &[u8], out: &mut [f32]) {
    let d = float16(block, 0);
    fill::<64, _>(out, |_| |i| d * (code::<2, 1>(&block[2..18], i) - 1) as f32);
}

pub(super) fn q4_0(block: &[u8], out: &mut [f32]) {
    let d = float16(block, 0);
    fill::<32, _>(out, |_| |i| d * (code::<4, 16>(&block[2..18], i) - 8) as f32);
}

pub(super) fn q4_1(block: &[u8], out: &mut [f32]) {
    let (d, m) = (float16(block, 0), float16(block, 2));
    fill::<32, _>(out, |_| |i| d * code::<4, 16>(&block[4..20], i) as f32 + m);
}

/// `codes` are 4 bytes of fifth bits, and then 16 of the other four.
#[inline(always)]
fn five_bits(codes: &[u8], index: usize) -> i32 {
    code::<1, 1>(codes, index) << 4 | code::<4, 16>(&codes[4..], index)
}

pub(super) fn q5_0(block: &[u8], out: &mut [f32]) {
    let d = float16(block, 0);
    fill::<32, _>(out, |_| |i| d * (five_bits(&block[2..22], i) - 16) as f32);
}

pub(super) fn q5_1(block: &[u8], out: &mut [f32]) {
    let (d, m) = (float16(block, 0), float16(block, 2));
    fill::<32, _>(out, |_| |i| d * five_bits(&block[4..24], i) as f32 + m);
}

pub(super) fn q8_0(block: &[u8], out: &mut [f32]) {
    let (d, codes) = (float16(block, 0), &block[2..34]);
    fill::<32, _>(out, |_| |i| d * f32::from(codes[i].cast_signed()));
}

/// A byte is a fraction of 256 whose first five digits in base 3 are codes. Runs of 32, 16 and 4 bytes follow each other.
pub(super) fn tq1_0(block: &[u8], out: &mut [f32]) {
    let d = float16(block, 52);
    fill::<256, _>(out, |_| {
        |i| {
            let (first_byte, lanes, index) = match i {
                ..160 => (0, 32, i),
                160..240 => (32, 16, i - 160),
                _ => (48, 4, i - 240),
            };
            let fraction = block[first_byte + index % lanes].wrapping_mul([1, 3, 9, 27, 81][index / lanes]);
            d * (i32::from(fraction) * 3 / 256 - 1) as f32
        }
    });
}

pub(super) fn tq2_0(block: &[u8], out: &mut [f32]) {
    let d = float16(block, 64);
    fill::<256, _>(out, |_| |i| d * (code::<2, 32>(&block[..64], i) - 1) as f32);
}

/// Unlike in safetensors, byte `j` holds the elements `j` and `j + 16`.
pub(super) fn mxfp4(block: &[u8], out: &mut [f32]) {
    let d = f64::from_bits((u64::from(block[0]) + 1023 - 128) << 52) as f32;
    fill::<32, _>(out, |_| |i| d * DOUBLED_E2M1[code::<4, 16>(&block[1..17], i) as usize]);
}

/// Four groups of 16, each with an unsigned e4m3 scale. ggml reads that format's NaN as 0.
pub(super) fn nvfp4(block: &[u8], out: &mut [f32]) {
    fill::<16, _>(out, |group| {
        let scale = if block[group] == 0xff { 480.0 } else { e4m3(block[group] & 0x7f).max(0.0) };
        move |i| scale / 2.0 * DOUBLED_E2M1[code::<4, 8>(&block[4..36], i) as usize]
    });
}

pub(super) fn f8_e4m3(block: &[u8], out: &mut [f32]) {
    out[0] = e4m3(block[0]);
}

fn e4m3(code: u8) -> f32 {
    FloatFormat::E4M3.decode(code.into()) as f32
}
