//! Chooses the arithmetic of an MMA, and applies it to tiles.

use std::array::from_fn;

use super::operand_tile::MAX_K;
use super::scales::{Scales, accumulate_fp4};
use super::tensor_core::{NAN, TensorCore, accumulate_integers};
use super::{Accumulators, COLUMNS, Format, OperandTile, ROWS, Rounding};
use crate::Card;
use crate::simd::{self, Simd};

#[derive(Clone, Copy)]
pub(crate) enum Multiplier {
    Floats(TensorCore),
    /// FP8 `mma.sync` without FP8 units: two MMAs of f16 from zero, and then an addition of C.
    WidenedFp8 {
        core: TensorCore,
        inputs: [Format; 2],
        accumulator: Format,
    },
    /// Two codes to a byte, with block scales.
    Fp4,
    /// Single bits, 32 to a code.
    Bits,
    Integers {
        signed: [bool; 2],
        saturates: bool,
    },
}

impl Multiplier {
    /// For `wgmma` and `tcgen05.mma`. `accumulator` is `F32` or `F16`.
    pub fn native(card: Card, inputs: [Format; 2], accumulator: Format) -> Self {
        Self::Floats(TensorCore::new(card, inputs, accumulator))
    }

    /// For `mma.sync`.
    pub fn synchronous(card: Card, inputs: [Format; 2], accumulator: Format) -> Self {
        if inputs[0].bits() == 8 && card.datasheet().tensor_cores.widens_fp8_mma {
            Self::WidenedFp8 {
                core: TensorCore::new(card, [Format::F16; 2], accumulator),
                inputs,
                accumulator,
            }
        } else {
            Self::native(card, inputs, accumulator)
        }
    }

    /// Prepares the first `k` elements of a tile of A (`side` 0) or of B (`side` 1), for any number of MMAs.
    #[inline(always)]
    pub fn prepare<const N: usize>(
        self,
        side: usize,
        tile: &mut OperandTile<N>,
        k: usize,
        scales: Option<&Scales<N>>,
    ) {
        let core = match self {
            Self::Floats(core) => core,
            Self::WidenedFp8 { core, inputs, .. } => {
                widen(tile, inputs[side], k);
                core
            }
            Self::Fp4 | Self::Bits | Self::Integers { .. } => return,
        };
        tile.decode(core.inputs[side], k);
        if let Some(scales) = scales {
            tile.shifts = from_fn(|line| scales.format.exponent(scales.code(line, 0)));
        }
    }

    /// Adds the products of two prepared tiles to `acc`.
    #[inline(always)]
    pub fn accumulate(
        self,
        simd: Simd,
        a: &OperandTile<ROWS>,
        b: &OperandTile<COLUMNS>,
        k: usize,
        scales: Option<(&Scales<ROWS>, &Scales<COLUMNS>)>,
        acc: &mut Accumulators,
    ) {
        match (self, scales) {
            (Self::Floats(core) | Self::WidenedFp8 { core, .. }, _) => {
                let addends = matches!(self, Self::WidenedFp8 { .. }).then(|| std::mem::take(acc));
                core.accumulate(simd, a, b, k, acc);
                if let (Self::WidenedFp8 { accumulator, .. }, Some(addends)) = (self, addends) {
                    add_to_nearest(&addends, accumulator, acc);
                }
                scales.inspect(|&(of_rows, of_columns)| spread_nan(of_rows, of_columns, acc));
            }
            (Self::Fp4, Some((of_rows, of_columns))) => accumulate_fp4((a, of_rows), (b, of_columns), acc),
            (Self::Bits, _) => count_common_bits(&a.by_k[..k / 32], &b.by_k, acc),
            (Self::Fp4, None) => unreachable!("dense FP4 is decoded only with scales"),
            (Self::Integers { signed, saturates }, _) => {
                accumulate_integers(signed, saturates, &a.by_k[..k], &b.by_k[..k], acc)
            }
        }
    }

    /// The same for a sparse A. Each row makes a dense MMA with the `positions` of B that it selects, which count through
    /// both `halves` of K. The rest of B takes no part, even if it is not finite.
    #[inline(never)]
    pub fn accumulate_sparse(
        self,
        (a, positions): (&OperandTile<ROWS>, &[[u8; MAX_K]; ROWS]),
        halves: [&OperandTile<COLUMNS>; 2],
        k: usize,
        scales: Option<(&Scales<ROWS>, &Scales<COLUMNS>)>,
        acc: &mut Accumulators,
    ) {
        let mut selected = OperandTile::default();
        for (row, positions) in positions.iter().enumerate() {
            for (codes, &position) in selected.by_k[..k].iter_mut().zip(positions) {
                *codes = halves[usize::from(position) / k].by_k[usize::from(position) % k];
            }
            let mut sums = *acc;
            simd::widest!(simd => {
                self.prepare(1, &mut selected, k, scales.map(|(_, of_columns)| of_columns));
                self.accumulate(simd, a, &selected, k, scales, &mut sums)
            });
            acc.iter_mut().zip(sums).for_each(|(own, sums)| own[row] = sums[row]);
        }
    }
}

fn count_common_bits(a: &[[u32; ROWS]], b: &[[u32; COLUMNS]], acc: &mut Accumulators) {
    for (left, right) in a.iter().zip(b) {
        for (sums, right) in acc.iter_mut().zip(right) {
            *sums = from_fn(|row| sums[row].wrapping_add((left[row] & right).count_ones()));
        }
    }
}

/// Converts FP8 to f16. The low two bytes of each register come first, since they make up the first MMA.
fn widen<const N: usize>(tile: &mut OperandTile<N>, format: Format, k: usize) {
    let bytes = tile.by_k;
    let convert = |code: u32| match format {
        Format::E5M2 => code << 8 & 0xff00,
        _ => Format::F16.encode(format.decode(code.into()).into(), Rounding::NearestEven) as u32,
    };
    for (index, codes) in bytes[..k].iter().enumerate() {
        tile.by_k[index / 2 % 2 * (k / 2) + index / 4 * 2 + index % 2] = codes.map(convert);
    }
}

fn add_to_nearest(addends: &Accumulators, format: Format, acc: &mut Accumulators) {
    for (sum, &addend) in acc.as_flattened_mut().iter_mut().zip(addends.as_flattened()) {
        let [a, b] = [*sum, addend].map(f32::from_bits);
        let total = match format {
            Format::F32 => a + b,
            _ => format.decode(format.encode((f64::from(a) + f64::from(b)).into(), Rounding::NearestEven))
                as f32,
        };
        *sum = if total.is_nan() { NAN } else { total.to_bits() };
    }
}

/// A scale that is NaN makes its whole row or column NaN.
fn spread_nan(of_rows: &Scales<ROWS>, of_columns: &Scales<COLUMNS>, acc: &mut Accumulators) {
    for (column, sums) in acc.iter_mut().enumerate() {
        for (row, sum) in sums.iter_mut().enumerate() {
            if of_rows.code(row, 0) == u8::MAX || of_columns.code(column, 0) == u8::MAX {
                *sum = NAN;
            }
        }
    }
}
