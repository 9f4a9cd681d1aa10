//! The IQ types, whose codes index a codebook. Below 4 bits, an entry has the magnitudes of 4 or 8 neighbours.

use half::f16;

use super::bits::{code, fill, float16, word16, word32};
use super::codebooks::{IQ1, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS, IQ4};

/// The IQ1 types shift all of a group's values by this, up or down.
const IQ1_SHIFT: f32 = 0.125;

/// The values of an entry of `magnitudes`. Bit `i % 8` of `signs` negates element `i`.
#[inline(always)]
fn signed<const SIZE: usize>(
    scale: f32,
    magnitudes: &[f32],
    entry: usize,
    signs: u8,
) -> impl Fn(usize) -> f32 {
    let magnitudes = magnitudes.as_chunks::<SIZE>().0[entry];
    move |i| scale * magnitudes[i % SIZE] * if signs >> (i % 8) & 1 == 1 { -1.0 } else { 1.0 }
}

/// Eight signs from the lowest seven of `bits`: the last makes the number of negative ones even.
#[inline(always)]
fn with_parity(bits: usize) -> u8 {
    let seven = bits as u8 & 127;
    seven | (seven.count_ones() as u8 & 1) << 7
}

/// `d · (n + 1/2)`, which each type multiplies by a power of two.
#[inline(always)]
fn odd_multiple(block: &[u8], n: i32) -> f32 {
    float16(block, 0) * (0.5 + n as f32)
}

/// Each 32 elements have 4 entries, and a word with 4 sets of signs and their scale.
pub(super) fn iq2_xxs(block: &[u8], out: &mut [f32]) {
    fill::<8, _>(out, |eighth| {
        let group = &block[2 + eighth / 4 * 8..];
        let word = word32(group, 4);
        let scale = odd_multiple(block, (word >> 28) as i32) / 4.0;
        signed::<8>(scale, &IQ2_XXS, group[eighth % 4].into(), with_parity(word >> (eighth % 4 * 7)))
    });
}

pub(super) fn iq2_xs(block: &[u8], out: &mut [f32]) {
    fill::<8, _>(out, |eighth| {
        let word = word16(block, 2 + 2 * eighth);
        let scale = odd_multiple(block, code::<4, 1>(&block[66..], eighth / 2)) / 4.0;
        signed::<8>(scale, &IQ2_XS, word & 511, with_parity(word >> 9))
    });
}

pub(super) fn iq2_s(block: &[u8], out: &mut [f32]) {
    fill::<8, _>(out, |eighth| {
        let entry = (code::<2, 1>(&block[66..], eighth) as usize) << 8 | usize::from(block[2 + eighth]);
        let scale = odd_multiple(block, code::<4, 1>(&block[74..], eighth / 2)) / 4.0;
        signed::<8>(scale, &IQ2_S, entry, block[34 + eighth])
    });
}

pub(super) fn iq3_xxs(block: &[u8], out: &mut [f32]) {
    fill::<4, _>(out, |quad| {
        let word = word32(block, 66 + quad / 8 * 4);
        let scale = odd_multiple(block, (word >> 28) as i32) / 2.0;
        signed::<4>(scale, &IQ3_XXS, block[2 + quad].into(), with_parity(word >> (quad / 2 % 4 * 7)))
    });
}

pub(super) fn iq3_s(block: &[u8], out: &mut [f32]) {
    fill::<4, _>(out, |quad| {
        let entry = (code::<1, 1>(&block[66..], quad) as usize) << 8 | usize::from(block[2 + quad]);
        let scale = odd_multiple(block, code::<4, 1>(&block[106..], quad / 8)) * 2.0;
        signed::<4>(scale, &IQ3_S, entry, block[74 + quad / 2])
    });
}

/// The entry whose index has the lowest 3 bits of `high` above `low`. Its values are -1, 0 or 1.
#[inline(always)]
fn shifted(scale: f32, low: u8, high: usize, is_down: bool) -> impl Fn(usize) -> f32 {
    let values = IQ1.as_chunks::<8>().0[(high & 7) << 8 | usize::from(low)];
    move |i| scale * (values[i % 8] + if is_down { -IQ1_SHIFT } else { IQ1_SHIFT })
}

pub(super) fn iq1_s(block: &[u8], out: &mut [f32]) {
    fill::<8, _>(out, |eighth| {
        let word = word16(block, 34 + eighth / 4 * 2);
        let scale = odd_multiple(block, (word >> 12 & 7) as i32) * 2.0;
        shifted(scale, block[2 + eighth], word >> (eighth % 4 * 3), word >> 15 == 1)
    });
}

/// The bits of IQ1_M's float16 `d`, which are the top nibbles of its four words of scales.
pub(super) fn iq1_m_scale(block: &[u8]) -> u16 {
    (0..4).map(|word| u16::from(block[49 + 2 * word] >> 4) << (4 * word)).sum()
}

pub(super) fn iq1_m(block: &[u8], out: &mut [f32]) {
    let d = f16::from_bits(iq1_m_scale(block)).to_f32_const();
    fill::<8, _>(out, |eighth| {
        let multiple = word16(block, 48 + eighth / 8 * 2) >> (eighth / 2 % 4 * 3) & 7;
        let high = code::<4, 1>(&block[32..], eighth) as usize;
        shifted(d * (2 * multiple + 1) as f32, block[eighth], high, high >= 8)
    });
}

pub(super) fn iq4_nl(block: &[u8], out: &mut [f32]) {
    let d = float16(block, 0);
    fill::<32, _>(out, |_| |i| d * IQ4[code::<4, 16>(&block[2..18], i) as usize]);
}

pub(super) fn iq4_xs(block: &[u8], out: &mut [f32]) {
    let d = float16(block, 0);
    fill::<32, _>(out, |group| {
        let scale =
            d * ((code::<2, 1>(&block[2..], group) << 4 | code::<4, 1>(&block[4..], group)) - 32) as f32;
        move |i| scale * IQ4[code::<4, 16>(&block[8..136], i) as usize]
    });
}
