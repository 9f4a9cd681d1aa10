//! The operands of an MMA, in tiles of 16 rows of A and 8 columns of B.

use super::Format;
use crate::simd::WIDTH;

pub(crate) const ROWS: usize = WIDTH;
pub(crate) const COLUMNS: usize = 8;
pub(super) const MAX_K: usize = 32;

/// The accumulators of a tile by column and then by row, as codes of `f32` or `i32`.
pub(crate) type Accumulators = [[u32; ROWS]; COLUMNS];

/// The exponent of zero, infinity and NaN, which take no part in the alignment.
pub(super) const NO_EXPONENT: i32 = -4000;
const INFINITY: u32 = f32::INFINITY.to_bits();

/// The exponent by which an `f32` is aligned. In its own format, subnormal numbers have the exponent `least`.
#[inline(always)]
pub(super) fn exponent(bits: u32, least: i32) -> i32 {
    let magnitude = bits & u32::MAX >> 1;
    let own = ((magnitude >> 23) as i32).wrapping_sub(127).max(least);
    if magnitude.wrapping_sub(1) < INFINITY - 1 { own } else { NO_EXPONENT }
}

#[inline(always)]
pub(super) fn is_finite(bits: u32) -> bool {
    bits & INFINITY != INFINITY
}

/// An operand tile with `N` lines, which are the rows of A or the columns of B.
#[derive(Clone)]
#[repr(C, align(64))]
pub(crate) struct OperandTile<const N: usize> {
    /// Indexed by K, and then by line. A narrow value may have junk in its upper bits.
    pub by_k: [[u32; N]; MAX_K],
    /// The rest is what [`Self::decode`] makes of them.
    pub(super) values: [[f32; N]; MAX_K],
    pub(super) exponents: [[i32; N]; MAX_K],
    /// For each line, the exponent of its block scale.
    pub(super) shifts: [i32; N],
    pub(super) all_finite: bool,
}

impl<const N: usize> Default for OperandTile<N> {
    fn default() -> Self {
        let zeros = [[0; N]; MAX_K];
        Self {
            by_k: zeros,
            values: [[0.0; N]; MAX_K],
            exponents: [[0; N]; MAX_K],
            shifts: [0; N],
            all_finite: true,
        }
    }
}

impl<const N: usize> OperandTile<N> {
    /// Prepares the first `k` codes of each line for any number of MMAs.
    #[inline(always)]
    pub(super) fn decode(&mut self, format: Format, k: usize) {
        let (exponent_bits, mantissa_bits) = match format {
            Format::E2M1 => (2, 1),
            Format::E2M3 => (2, 3),
            Format::E3M2 => (3, 2),
            Format::E4M3 => (4, 3),
            Format::E5M2 => (5, 2),
            Format::F16 => (5, 10),
            _ => {
                let (unused, shift) = if format == Format::BF16 { (0, 16) } else { (13, 13) };
                return self.widen(
                    k,
                    f32::MIN_EXP - 1,
                    #[inline(always)]
                    |code| code >> unused << shift,
                );
            }
        };
        let top = (1u32 << exponent_bits) - 1;
        let bias = top >> 1;
        // E4M3 has no infinity, and only one NaN of each sign. The narrower formats have neither.
        let (largest, infinity) = match exponent_bits {
            5 => ((top << mantissa_bits) - 1, top << mantissa_bits),
            _ => (0x7e, 0),
        };
        let sign_bit = exponent_bits + mantissa_bits;
        let subnormal_unit = f32::from_bits((128 - bias - mantissa_bits) << 23);
        self.widen(
            k,
            1 - bias as i32,
            #[inline(always)]
            |code| {
                let magnitude = code & ((1 << sign_bit) - 1);
                let normal = (magnitude << (23 - mantissa_bits)).wrapping_add((127 - bias) << 23);
                let subnormal = (magnitude as i32 as f32 * subnormal_unit).to_bits();
                let finite = if magnitude >> mantissa_bits == 0 { subnormal } else { normal };
                let special = if magnitude == infinity { INFINITY } else { u32::MAX >> 1 };
                code >> sign_bit << 31 | if magnitude > largest { special } else { finite }
            },
        );
    }

    /// `as_f32` gives the bits of a code's value.
    #[inline(always)]
    fn widen(&mut self, k: usize, least_exponent: i32, as_f32: impl Fn(u32) -> u32) {
        let mut largest = 0;
        let results = self.values.as_flattened_mut().iter_mut().zip(self.exponents.as_flattened_mut());
        for (&code, (value, own)) in self.by_k[..k].as_flattened().iter().zip(results) {
            let bits = as_f32(code);
            (*value, *own) = (f32::from_bits(bits), exponent(bits, least_exponent));
            largest = (bits & u32::MAX >> 1).max(largest);
        }
        self.all_finite = is_finite(largest);
        self.shifts = [0; N];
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
