//! The test for a systematic difference: whether one trace's values spread further than the other's.
//!
//! A wrong scale, such as that of a softmax, stretches or shrinks what tells tokens apart. Rounding is as likely to do
//! either. But tokens share errors, as of a key that they all attend to, and those lie in the few directions that
//! they also share values in. So each token's difference is regressed only on the part of its value that the other
//! tokens do not predict. With the tokens' values `S` and differences `D` as rows,
//!
//! ```text
//! K = (S Sᵀ + λ I)⁻¹,   c_t = (K D Sᵀ)_tt,   w_t = (K S Sᵀ)_tt,   gain = Σ c_t / Σ w_t
//! ```
//!
//! That is the mean relative change along the principal directions of `S`, of which `Σ w_t` is the number.

use std::collections::HashSet;

use anyhow::Result;
use dsconform_judge::student;
use dsconform_reference::math::{tensor, values};

use super::distance::{Distance, median};
use super::pair::{Pair, Row};

/// As in the judge's test of a bias.
const SIGMAS: f64 = 5.0;
/// `λ`, for rows of unit length. A direction with less of a token's energy than this is mostly left out.
const RIDGE: f64 = 0.1;
/// A token counts for less once its difference is this many times the median's, as after a flipped near-tie.
const OUTLYING: f64 = 2.0;
/// The most tokens that are set against each other, and the most elements that they may have together.
const BLOCK_TOKENS: usize = 128;
const BLOCK_ELEMENTS: usize = 1 << 23;
/// With this many tokens, the margin is below the rounding of a constant to bf16.
const MOST_TOKENS: usize = 512;
/// Fewer directions give no estimate of the gain's scatter.
const LEAST_DIRECTIONS: f64 = 3.0;

/// How much further the second trace's values spread, relative to the first's.
pub(super) struct Gain {
    pub value: f64,
    /// The most that independent errors of the size seen can cause.
    pub margin: f64,
}

/// One token's terms.
struct Share {
    /// `c_t`.
    change: f64,
    /// `w_t`.
    weight: f64,
    /// Noise spreads values too. This is what it adds to `c_t` if one trace has all of it.
    noise: f64,
}

impl Gain {
    /// Of `rows` of the tensor `name`, less those of `base` if that is given. `None` if too few of them differ.
    pub fn of(pair: &Pair, name: &str, base: Option<&str>, rows: &[Row]) -> Result<Option<Self>> {
        let rows = Vec::from_iter(rows.iter().copied().step_by(rows.len().div_ceil(MOST_TOKENS).max(1)));
        let width: usize = pair.sides[0].file.stages[name].shape.iter().skip(1).product();
        let blocks = rows.len().div_ceil((BLOCK_ELEMENTS / width).clamp(1, BLOCK_TOKENS));
        let mut shares = Vec::new();
        for rows in rows.chunks(rows.len().div_ceil(blocks.max(1)).max(1)) {
            let read = |name| pair.map_rows(name, rows, |both| both.map(|row| row.to_vec()));
            let mut block = read(name)?;
            let bases = base.map(read).transpose()?.unwrap_or_default();
            for (own, base) in block.iter_mut().flatten().zip(bases.iter().flatten()) {
                own.iter_mut().zip(base).for_each(|(own, base)| *own -= base);
            }
            shares.extend(shares_of(block, width)?);
        }
        let directions: f64 = shares.iter().map(|own| own.weight).sum();
        let mean = |term: fn(&Share) -> f64| shares.iter().map(term).sum::<f64>() / directions;
        let value = mean(|own| own.change);
        let squares: f64 = shares.iter().map(|own| (own.change - value * own.weight).powi(2)).sum();
        let margin = student(SIGMAS, directions - 1.0) * squares.sqrt() / directions + mean(|own| own.noise);
        Ok((directions > LEAST_DIRECTIONS).then_some(Self { value, margin }))
    }
}

/// `block` has each token's row in both traces.
fn shares_of(mut block: Vec<[Vec<f64>; 2]>, width: usize) -> Result<Vec<Share>> {
    // Masked logits.
    block.iter_mut().flatten().flatten().filter(|own| !own.is_finite()).for_each(|own| *own = 0.0);
    // Equal tokens repeat their errors, and count once.
    let mut seen = HashSet::new();
    let distance = |[a, b]: &[Vec<f64>; 2]| Distance::between([a, b], false);
    block.retain(|both| {
        let own = distance(both);
        own.absolute > 0.0 && seen.insert([own.absolute, own.norm()].map(f64::to_bits))
    });
    let count = block.len();
    if count == 0 {
        return Ok(Vec::new());
    }
    let distances = Vec::from_iter(block.iter().map(distance));
    let outlying = OUTLYING * median(distances.iter().map(Distance::relative));
    let scaled = |element: fn(f64, f64) -> f64| {
        let rows = block.iter().zip(&distances).flat_map(|([a, b], own)| {
            let unit = own.norm().max(own.absolute / outlying);
            a.iter().zip(b).map(move |(&a, &b)| element(a, b) / unit)
        });
        tensor(rows.collect(), (count, width))
    };
    let signal = scaled(f64::midpoint)?;
    let difference = scaled(|a, b| b - a)?;
    let overlaps = values(&signal.matmul(&signal.t()?)?)?;
    let changes = values(&difference.matmul(&signal.t()?)?)?;
    let noises = values(&difference.matmul(&difference.t()?)?)?;
    let inverse = ridge_inverse(overlaps.clone(), count);
    let term = |token: usize, products: &[f64]| {
        (token * count..(token + 1) * count).map(|at| inverse[at] * products[at]).sum::<f64>()
    };
    let share = |token| Share {
        change: term(token, &changes),
        weight: term(token, &overlaps),
        noise: term(token, &noises) / 2.0,
    };
    Ok((0..count).map(share).collect())
}

/// `(G + λ I)⁻¹` for a Gram matrix `G` of `side` rows, by Gauss-Jordan elimination. It needs no pivoting.
fn ridge_inverse(mut matrix: Vec<f64>, side: usize) -> Vec<f64> {
    matrix.iter_mut().step_by(side + 1).for_each(|diagonal| *diagonal += RIDGE);
    for pivot in 0..side {
        let mut own = matrix[pivot * side..][..side].to_vec();
        let divisor = std::mem::replace(&mut own[pivot], 1.0);
        own.iter_mut().for_each(|element| *element /= divisor);
        for row in matrix.chunks_mut(side) {
            let factor = std::mem::take(&mut row[pivot]);
            row.iter_mut().zip(&own).for_each(|(element, own)| *element -= factor * own);
        }
        matrix[pivot * side..][..side].copy_from_slice(&own);
    }
    matrix
}
