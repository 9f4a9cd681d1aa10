//! Tensor-core sums, as Khattak and Mikaitis measured them (arXiv 2512.07004).
//!
//! Products are exact and stay unnormalised. A block of them and the addend are aligned to their largest
//! exponent, truncated towards zero, and added exactly. The sum is truncated too, and is the next block's addend.

use std::array::from_fn;
use std::hint::black_box;

use super::{Format, Rounding};
use crate::{Card, simd};

pub(crate) const ROWS: usize = 16;
pub(crate) const COLUMNS: usize = 8;
pub(crate) const MAX_DEPTH: usize = 32;

/// The exponent given to zero, which takes no part in the alignment.
const ZERO_EXPONENT: i32 = -1000;

#[derive(Clone, Copy, Debug)]
pub(crate) struct TensorCore {
    inputs: [Format; 2],
    accumulator: Format,
    /// Products in one block.
    block: usize,
    /// Fractional bits that survive the alignment.
    fraction_bits: u32,
}

/// Numbers as `significand * 2^exponent`, with signed fixed-point significands below 2.
#[derive(Clone, Copy)]
struct Split<const N: usize> {
    significands: [i32; N],
    exponents: [i32; N],
    all_finite: bool,
}

impl<const N: usize> Split<N> {
    const EMPTY: Self = Self { significands: [0; N], exponents: [0; N], all_finite: true };

    /// Splits codes of `format`, giving the significands `fraction_bits` bits after the point.
    #[inline(always)]
    fn new(codes: &[u32; N], format: Format, fraction_bits: u32) -> Self {
        let (exponent_bits, mantissa_bits, unused_bits) = match format {
            Format::E4M3 => (4, 3, 0),
            Format::E5M2 => (5, 2, 0),
            Format::F16 => (5, 10, 0),
            Format::BF16 => (8, 7, 0),
            Format::TF32 => (8, 10, 13),
            _ => (8, 23, 0),
        };
        let top = (1i32 << exponent_bits) - 1;
        // E4M3 has no infinity, and only one NaN of each sign.
        let least_special = if format == Format::E4M3 { 0x7f } else { top << mantissa_bits };
        let widening = fraction_bits - mantissa_bits;
        let (mut split, mut highest) = (Self::EMPTY, 0);
        for (index, code) in codes.iter().enumerate() {
            let code = (code >> unused_bits) as i32;
            let biased = (code >> mantissa_bits) & top;
            let mantissa = code & ((1 << mantissa_bits) - 1);
            let magnitude = (mantissa | biased.min(1) << mantissa_bits) << widening;
            let negative = (code >> (exponent_bits + mantissa_bits)) & 1 == 1;
            split.significands[index] = if negative { magnitude.wrapping_neg() } else { magnitude };
            split.exponents[index] =
                if magnitude == 0 { ZERO_EXPONENT } else { biased.max(1).wrapping_sub(top >> 1) };
            highest = highest.max(biased << mantissa_bits | mantissa);
        }
        Self { all_finite: highest < least_special, ..split }
    }
}

/// `significand / 2^distance`, truncated towards zero.
#[inline(always)]
fn align(significand: i32, distance: i32) -> i32 {
    let magnitude = significand.unsigned_abs().wrapping_shr((distance as u32).min(31)) as i32;
    if significand < 0 { magnitude.wrapping_neg() } else { magnitude }
}

/// The `f32` towards zero from `value`; past the last binade, infinity.
#[inline(always)]
fn truncate(value: f64) -> u32 {
    let nearest = value as f32;
    let overshot = (f64::from(nearest).abs() > value.abs()) & (value.abs() < 2.0 * (1u128 << 127) as f64);
    nearest.to_bits().wrapping_sub(overshot.into())
}

/// As [`TensorCore::accumulate`] for bytes, each side `signed` or not, and `i32` sums.
pub(crate) fn accumulate_integers(
    signed: [bool; 2],
    saturates: bool,
    a: &[[u32; ROWS]],
    b: &[[u32; COLUMNS]],
    sums: &mut [[u32; ROWS]; COLUMNS],
) {
    let value =
        |side: usize, code: u32| if signed[side] { i32::from(code as i8) } else { (code as u8).into() };
    for (column, sums) in sums.iter_mut().enumerate() {
        let mut products = [0i32; ROWS];
        for (a, b) in a.iter().zip(b) {
            let right = value(1, b[column]);
            products = from_fn(|row| products[row].wrapping_add(value(0, a[row]).wrapping_mul(right)));
        }
        let add = if saturates { i32::saturating_add } else { i32::wrapping_add };
        *sums = from_fn(|row| add(sums[row] as i32, products[row]) as u32);
    }
}

impl TensorCore {
    /// The sums of `mma`, or of `wgmma`. `accumulator` is `F32` or `F16`.
    pub fn new(card: Card, inputs: [Format; 2], accumulator: Format, is_wgmma: bool) -> Self {
        // Only `wgmma` has FP8 units. `mma` widens its factors to f16.
        let bits = inputs[0].bits().max(if is_wgmma { 8 } else { 16 });
        let (block_bits, fraction_bits) = match card {
            Card::A100 => (128, 24),
            Card::H100 if bits == 8 => (256, 13),
            Card::H100 => (256, 25),
        };
        Self { inputs, accumulator, block: (block_bits / bits) as usize, fraction_bits }
    }

    /// Adds `a[k][row] * b[k][column]` over `k` to `sums[column][row]`, which are `f32` codes.
    pub fn accumulate(self, a: &[[u32; ROWS]], b: &[[u32; COLUMNS]], sums: &mut [[u32; ROWS]; COLUMNS]) {
        simd::widest(
            #[inline(always)]
            || {
                for (a, b) in a.chunks(self.block).zip(b.chunks(self.block)) {
                    self.add_block(a, b, sums);
                }
            },
        );
    }

    /// The loops over rows vectorise; wrapping operations keep overflow checks out of them.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "one index walks several arrays of lanes")]
    fn add_block(self, a: &[[u32; ROWS]], b: &[[u32; COLUMNS]], sums: &mut [[u32; ROWS]; COLUMNS]) {
        const RIGHT_FRACTION_BITS: u32 = 10;
        let (mut left, mut right) = ([Split::EMPTY; MAX_DEPTH], [Split::EMPTY; MAX_DEPTH]);
        let mut factors_finite = true;
        // The low bits of an `f32` for which the adder has no room, going in or coming out.
        let lost_bits = 23u32.saturating_sub(self.fraction_bits);
        for k in 0..a.len() {
            left[k] = Split::new(&a[k], self.inputs[0], self.fraction_bits - RIGHT_FRACTION_BITS);
            right[k] = Split::new(&b[k], self.inputs[1], RIGHT_FRACTION_BITS);
            factors_finite &= left[k].all_finite & right[k].all_finite;
        }
        // Hiding the pointer stops the compiler from vectorising over `k` instead, with slow gathers.
        let terms = || left[..a.len()].iter().map(black_box).zip(&right);

        let mut values = None;
        for (column, sums) in sums.iter_mut().enumerate() {
            let before = *sums;
            let addend = Split::new(&before, Format::F32, self.fraction_bits + lost_bits);
            let mut largest = addend.exponents;
            for (left, right) in terms() {
                for row in 0..ROWS {
                    largest[row] =
                        largest[row].max(left.exponents[row].wrapping_add(right.exponents[column]));
                }
            }
            // Sixteen products below 4 * 2^25 fit an i32. With the addend they might not.
            let mut products = [0i32; ROWS];
            for (left, right) in terms() {
                for row in 0..ROWS {
                    let product = left.significands[row].wrapping_mul(right.significands[column]);
                    let exponent = left.exponents[row].wrapping_add(right.exponents[column]);
                    products[row] =
                        products[row].wrapping_add(align(product, largest[row].wrapping_sub(exponent)));
                }
            }
            let mut exact = [0.0; ROWS];
            for row in 0..ROWS {
                let distance =
                    largest[row].wrapping_sub(addend.exponents[row]).wrapping_add(lost_bits as i32);
                let aligned = align(addend.significands[row], distance);
                let unit = largest[row].wrapping_add(1023).wrapping_sub(self.fraction_bits as i32).max(1);
                exact[row] =
                    (f64::from(products[row]) + f64::from(aligned)) * f64::from_bits((unit as u64) << 52);
                sums[row] = truncate(exact[row]) & u32::MAX << lost_bits;
            }
            if self.accumulator == Format::F16 {
                let round =
                    |sum: f64| Format::F16.decode(Format::F16.encode(sum.into(), Rounding::NearestEven));
                *sums = from_fn(|row| (round(exact[row]) as f32).to_bits());
            }
            if !(factors_finite && addend.all_finite) {
                self.apply_non_finite(
                    values.get_or_insert_with(|| self.left_values(a)),
                    b,
                    column,
                    &before,
                    sums,
                );
            }
        }
    }

    #[cold]
    fn left_values(self, a: &[[u32; ROWS]]) -> Vec<[f64; ROWS]> {
        a.iter().map(|codes| codes.map(|code| self.inputs[0].decode(code.into()))).collect()
    }

    /// Overwrites the sums that involve an infinity or a NaN, which follow IEEE 754.
    #[cold]
    fn apply_non_finite(
        self,
        a: &[[f64; ROWS]],
        b: &[[u32; COLUMNS]],
        column: usize,
        addends: &[u32; ROWS],
        sums: &mut [u32; ROWS],
    ) {
        let mut totals = addends.map(|addend| f64::from(f32::from_bits(addend)));
        for (a, b) in a.iter().zip(b) {
            let right = self.inputs[1].decode(b[column].into());
            totals.iter_mut().zip(a).for_each(|(total, left)| *total += left * right);
        }
        for (sum, total) in sums.iter_mut().zip(totals) {
            if !total.is_finite() {
                *sum = Format::F32.encode(total.into(), Rounding::NearestEven) as u32;
            }
        }
    }
}
