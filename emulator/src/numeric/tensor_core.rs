//! Tensor-core accumulation, as Khattak and Mikaitis measured it (arXiv 2512.07004).
//!
//! Products are exact and stay unnormalised. A block of them and the addend are aligned to their largest
//! exponent, truncated towards zero, and added exactly. The sum is truncated too, and is the next block's addend.

use std::array::from_fn;
use std::hint::black_box;
use std::ops::Range;

use super::{Format, Rounding};
use crate::Card;

pub(crate) const ROWS: usize = 16;
pub(crate) const COLUMNS: usize = 8;
const MAX_K: usize = 32;

/// The exponent given to zero, which takes no part in the alignment.
const ZERO_EXPONENT: i32 = -1000;
/// The fraction bits of the significands of `b`. Those of `a` have the rest.
const RIGHT_FRACTION_BITS: u32 = 10;
/// So many products below 4 * 2^25 fit an `i32`. With the addend they might not.
const PRODUCTS_PER_SUM: usize = 16;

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
}

impl<const N: usize> Split<N> {
    const EMPTY: Self = Self { significands: [0; N], exponents: [0; N] };

    /// Splits codes of `format`, giving the significands `fraction_bits` bits after the point. Makes the lanes of
    /// `specials` positive that hold an infinity or a NaN.
    #[inline(always)]
    fn set(&mut self, codes: &[u32; N], format: Format, fraction_bits: u32, specials: &mut [i32; N]) {
        let (exponent_bits, mantissa_bits, unused_bits) = match format {
            Format::E2M1 => (2, 1, 0),
            Format::E2M3 => (2, 3, 0),
            Format::E3M2 => (3, 2, 0),
            Format::E4M3 => (4, 3, 0),
            Format::E5M2 => (5, 2, 0),
            Format::F16 => (5, 10, 0),
            Format::BF16 => (8, 7, 0),
            Format::TF32 => (8, 10, 13),
            _ => (8, 23, 0),
        };
        let top = (1i32 << exponent_bits) - 1;
        // E4M3 has no infinity, and only one NaN of each sign. The narrower formats have neither.
        let least_special =
            if format.bits() <= 8 && format != Format::E5M2 { 0x7f } else { top << mantissa_bits };
        let widening = fraction_bits - mantissa_bits;
        let mut split = Self::EMPTY;
        for (index, code) in codes.iter().enumerate() {
            let code = (code >> unused_bits) as i32;
            let biased = (code >> mantissa_bits) & top;
            let mantissa = code & ((1 << mantissa_bits) - 1);
            let magnitude = (mantissa | biased.min(1) << mantissa_bits) << widening;
            let negative = (code >> (exponent_bits + mantissa_bits)) & 1 == 1;
            split.significands[index] = if negative { magnitude.wrapping_neg() } else { magnitude };
            split.exponents[index] =
                if magnitude == 0 { ZERO_EXPONENT } else { biased.max(1).wrapping_sub(top >> 1) };
            specials[index] |= i32::from(biased << mantissa_bits | mantissa >= least_special);
        }
        *self = split;
    }
}

/// An operand tile with `N` lines, which are the rows of `a` or the columns of `b`.
#[derive(Clone)]
pub(crate) struct OperandTile<const N: usize> {
    /// Indexed by K, and then by line. A narrow value may have junk in its upper bits.
    pub by_k: [[u32; N]; MAX_K],
    /// The rest is what [`TensorCore::prepare`] makes of them.
    splits: [Split<N>; MAX_K],
    format: Format,
    all_finite: bool,
    /// A bit for each line that equals the one before it.
    repeats: u32,
}

impl<const N: usize> Default for OperandTile<N> {
    fn default() -> Self {
        let by_k = [[0; N]; MAX_K];
        let splits = [Split::EMPTY; MAX_K];
        Self { by_k, splits, format: Format::F32, all_finite: true, repeats: 0 }
    }
}

impl<const N: usize> OperandTile<N> {
    /// Multiplies the first `k` elements of each prepared line by 2 to the power of its `exponents`.
    pub(super) fn scale(&mut self, k: usize, exponents: [i32; N]) {
        for split in &mut self.splits[..k] {
            split.exponents.iter_mut().zip(exponents).for_each(|(own, shift)| *own = own.wrapping_add(shift));
        }
        self.repeats &=
            (1..N).map(|line| u32::from(exponents[line] == exponents[line - 1]) << line).sum::<u32>();
    }
}

/// A bit for each lane that has the same bits of `mask` as the lane before it, in all of `vectors`.
#[inline(always)]
fn repeated_lanes<const N: usize>(vectors: &[[u32; N]], mask: u32) -> u32 {
    let mut differences = [0; N];
    for pair in vectors.as_flattened().windows(N + 1).step_by(N) {
        for lane in 0..N {
            differences[lane] |= pair[lane] ^ pair[lane + 1];
        }
    }
    let last = &vectors[vectors.len() - 1];
    let mut repeats = 0;
    for lane in 1..N {
        repeats |= u32::from((differences[lane - 1] | last[lane - 1] ^ last[lane]) & mask == 0) << lane;
    }
    repeats
}

/// `significand / 2^distance`, truncated towards zero.
#[inline(always)]
fn align(significand: i32, distance: i32) -> i32 {
    let magnitude = significand.unsigned_abs().wrapping_shr((distance as u32).min(31)) as i32;
    if significand < 0 { magnitude.wrapping_neg() } else { magnitude }
}

/// The `f32` towards zero from `value`; past the last binade, infinity.
#[inline(always)]
pub(super) fn truncate(value: f64) -> u32 {
    let nearest = value as f32;
    let overshot = (f64::from(nearest).abs() > value.abs()) & (value.abs() < 2.0 * (1u128 << 127) as f64);
    nearest.to_bits().wrapping_sub(overshot.into())
}

/// As [`TensorCore::accumulate`] for bytes, each operand `signed` or not, and `i32` accumulators.
pub(crate) fn accumulate_integers(
    signed: [bool; 2],
    saturates: bool,
    a: &[[u32; ROWS]],
    b: &[[u32; COLUMNS]],
    acc: &mut [[u32; ROWS]; COLUMNS],
) {
    let value =
        |side: usize, code: u32| if signed[side] { i32::from(code as i8) } else { (code as u8).into() };
    for (column, acc) in acc.iter_mut().enumerate() {
        let mut products = [0i32; ROWS];
        for (a, b) in a.iter().zip(b) {
            let right = value(1, b[column]);
            products = from_fn(|row| products[row].wrapping_add(value(0, a[row]).wrapping_mul(right)));
        }
        let add = if saturates { i32::saturating_add } else { i32::wrapping_add };
        *acc = from_fn(|row| add(acc[row] as i32, products[row]) as u32);
    }
}

impl TensorCore {
    /// `accumulator` is `F32` or `F16`. FP4 and FP6 count as FP8.
    pub fn new(card: Card, inputs: [Format; 2], accumulator: Format) -> Self {
        let cores = card.datasheet().tensor_cores;
        let bits = inputs[0].bits().max(8);
        let fraction_bits = if bits == 8 { cores.fp8_fraction_bits } else { cores.fraction_bits };
        Self { inputs, accumulator, block: (cores.block_bits / bits) as usize, fraction_bits }
    }

    /// Prepares the first `k` elements of `a` (`side` 0) or `b` (`side` 1) for any number of MMAs.
    #[inline(always)]
    pub fn prepare<const N: usize>(self, side: usize, codes: &mut OperandTile<N>, k: usize) {
        let format = self.inputs[side];
        let mut specials = [0; N];
        let fraction_bits = [self.fraction_bits - RIGHT_FRACTION_BITS, RIGHT_FRACTION_BITS][side];
        for (split, codes) in codes.splits.iter_mut().zip(&codes.by_k[..k]) {
            split.set(black_box(codes), format, fraction_bits, &mut specials);
        }
        codes.format = format;
        codes.all_finite = specials == [0; N];
        codes.repeats = repeated_lanes(&codes.by_k[..k], u32::MAX >> (32 - format.bits()));
    }

    /// Adds `a[k][row] * b[k][column]` over `k` to `acc[column][row]`, which are `f32` codes.
    ///
    /// A kernel with few heads or queries pads its tiles with equal rows or columns. Each run of those is computed
    /// once, along whichever side leaves less to do.
    #[inline(always)]
    pub fn accumulate(
        self,
        a: &OperandTile<ROWS>,
        b: &OperandTile<COLUMNS>,
        k: usize,
        acc: &mut [[u32; ROWS]; COLUMNS],
    ) {
        let rows = if a.repeats == 0 { 0 } else { a.repeats & repeated_lanes(acc, u32::MAX) };
        let mut columns = b.repeats;
        for column in 1..COLUMNS {
            if columns >> column & 1 == 1 && acc[column] != acc[column - 1] {
                columns &= !(1 << column);
            }
        }
        if rows.count_ones() as usize * COLUMNS > columns.count_ones() as usize * ROWS {
            let mut line = [0; COLUMNS];
            for row in 0..ROWS {
                if rows >> row & 1 == 0 {
                    line.iter_mut().zip(&*acc).for_each(|(sum, column)| *sum = column[row]);
                    self.add_line(b, a, row, k, &mut line);
                }
                line.iter().zip(&mut *acc).for_each(|(&sum, column)| column[row] = sum);
            }
        } else {
            for column in 0..COLUMNS {
                match columns >> column & 1 {
                    0 => self.add_line(a, b, column, k, &mut acc[column]),
                    _ => acc[column] = acc[column - 1],
                }
            }
        }
    }

    /// Adds the products of every line of `all` with the line `line` of `one`.
    #[inline(always)]
    fn add_line<const N: usize, const M: usize>(
        self,
        all: &OperandTile<N>,
        one: &OperandTile<M>,
        line: usize,
        k: usize,
        acc: &mut [u32; N],
    ) {
        let mut start = 0;
        while start < k {
            let block = start..k.min(start + self.block);
            let before = *acc;
            let addends_finite =
                self.add_block(&all.splits[block.clone()], &one.splits[block.clone()], line, acc);
            if !(all.all_finite && one.all_finite && addends_finite) {
                apply_non_finite(all, one, line, block, &before, acc);
            }
            start += self.block;
        }
    }

    /// Says whether `acc` were finite before. The loops over lanes vectorise; wrapping operations keep overflow
    /// checks out of them.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "one index walks several arrays of lanes")]
    fn add_block<const N: usize, const M: usize>(
        self,
        all: &[Split<N>],
        one: &[Split<M>],
        line: usize,
        acc: &mut [u32; N],
    ) -> bool {
        // The low bits of an `f32` for which the adder has no room, going in or coming out.
        let lost_bits = 23u32.saturating_sub(self.fraction_bits);
        // Hiding the pointer stops the compiler from vectorising over `k` instead, with slow gathers.
        let terms = all.iter().map(black_box).zip(one);
        let mut addend = Split::EMPTY;
        let mut specials = [0; N];
        let line = line % M;
        addend.set(acc, Format::F32, self.fraction_bits + lost_bits, &mut specials);
        let mut largest = addend.exponents;
        for (all, one) in terms {
            for lane in 0..N {
                largest[lane] = largest[lane].max(all.exponents[lane].wrapping_add(one.exponents[line]));
            }
        }
        let mut exact = [0.0; N];
        for (all, one) in all.chunks(PRODUCTS_PER_SUM).zip(one.chunks(PRODUCTS_PER_SUM)) {
            let mut products = [0i32; N];
            for (all, one) in all.iter().map(black_box).zip(one) {
                for lane in 0..N {
                    let product = all.significands[lane].wrapping_mul(one.significands[line]);
                    let exponent = all.exponents[lane].wrapping_add(one.exponents[line]);
                    products[lane] =
                        products[lane].wrapping_add(align(product, largest[lane].wrapping_sub(exponent)));
                }
            }
            for lane in 0..N {
                exact[lane] += f64::from(products[lane]);
            }
        }
        for lane in 0..N {
            let distance = largest[lane].wrapping_sub(addend.exponents[lane]).wrapping_add(lost_bits as i32);
            let aligned = align(addend.significands[lane], distance);
            let unit = largest[lane].wrapping_add(1023).wrapping_sub(self.fraction_bits as i32).max(1);
            exact[lane] = (exact[lane] + f64::from(aligned)) * f64::from_bits((unit as u64) << 52);
            acc[lane] = truncate(exact[lane]) & u32::MAX << lost_bits;
        }
        if self.accumulator == Format::F16 {
            let round = |sum: f64| Format::F16.decode(Format::F16.encode(sum.into(), Rounding::NearestEven));
            *acc = from_fn(|lane| (round(exact[lane]) as f32).to_bits());
        }
        specials == [0; N]
    }
}

/// Overwrites those accumulators of a `block` that involve an infinity or a NaN, which follow IEEE 754.
#[cold]
fn apply_non_finite<const N: usize, const M: usize>(
    all: &OperandTile<N>,
    one: &OperandTile<M>,
    line: usize,
    block: Range<usize>,
    addends: &[u32; N],
    acc: &mut [u32; N],
) {
    let mut totals = addends.map(|addend| f64::from(f32::from_bits(addend)));
    for index in block {
        let operand = one.format.decode(one.by_k[index][line].into());
        // Only a total that is not finite is kept, and finite products cannot make or change one.
        for (total, &code) in totals.iter_mut().zip(&all.by_k[index]) {
            if !(total.is_nan() || all.all_finite && operand.is_finite()) {
                *total += all.format.decode(code.into()) * operand;
            }
        }
    }
    for (sum, total) in acc.iter_mut().zip(totals) {
        if !total.is_finite() {
            *sum = Format::F32.encode(total.into(), Rounding::NearestEven) as u32;
        }
    }
}

/// The operands of the current MMA. They are reused, since zeroing new ones would cost as much as the MMA.
#[derive(Default)]
pub(crate) struct MmaOperands {
    pub a_tiles: Vec<OperandTile<ROWS>>,
    pub b_tiles: Vec<OperandTile<COLUMNS>>,
}

impl MmaOperands {
    /// Makes room for the operands of an MMA of this size.
    pub fn fit(&mut self, rows: usize, columns: usize) {
        self.a_tiles.resize_with(self.a_tiles.len().max(rows.div_ceil(ROWS)), OperandTile::default);
        self.b_tiles.resize_with(self.b_tiles.len().max(columns / COLUMNS), OperandTile::default);
    }
}
