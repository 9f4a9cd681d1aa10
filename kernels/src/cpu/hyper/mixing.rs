//! Turns projected streams into mixing coefficients. Each lane is a token, so no step crosses lanes.

use super::PerToken;
use crate::contract::STREAMS;
use crate::cpu::simd::{Isa, Vector, vectorized};

/// `product ← alpha · (factor · product) + base`, row by row.
pub(super) fn to_logits(products: &mut [PerToken], factors: &PerToken, alpha: f32, base: &[f32]) {
    for (products, base) in products.iter_mut().zip(base) {
        for (product, factor) in products.iter_mut().zip(factors) {
            *product =
                (f64::from(alpha) * f64::from(*factor) * f64::from(*product) + f64::from(*base)) as f32;
        }
    }
}

/// `logit ← scale · σ(logit) + offset`.
pub(super) fn gate<S: Isa>(isa: S, logits: &mut [PerToken], scale: f32, offset: f32) {
    vectorized!(isa, {
        for logits in logits.as_flattened_mut().chunks_exact_mut(S::LANES) {
            (isa.load(logits).sigmoid() * scale + offset).store(logits);
        }
    });
}

/// Turns logits `[i, j]` into comb: a softmax along rows, and then alternating normalisations of columns and rows,
/// which end on columns.
pub(super) fn sinkhorn<S: Isa>(
    isa: S,
    logits: &mut [PerToken],
    tokens: usize,
    iterations: usize,
    epsilon: f32,
) {
    vectorized!(isa, {
        for at in isa.steps(tokens) {
            let mut comb = [[isa.splat(0.0); STREAMS]; STREAMS];
            for (entry, logits) in comb.as_flattened_mut().iter_mut().zip(&*logits) {
                *entry = isa.load(&logits[at..]);
            }
            for row in &mut comb {
                let peak = row[0].max(row[1]).max(row[2].max(row[3]));
                for entry in &mut *row {
                    *entry = (*entry - peak).exp();
                }
                normalize(row, 0.0);
                for entry in row {
                    *entry = *entry + epsilon;
                }
            }
            // Each step normalises what were the columns, and leaves the matrix transposed.
            for _ in 1..iterations.saturating_mul(2) {
                comb = transposed(comb);
                for line in &mut comb {
                    normalize(line, epsilon);
                }
            }
            for (entry, logits) in transposed(comb).as_flattened().iter().zip(&mut *logits) {
                entry.store(&mut logits[at..]);
            }
        }
    });
}

#[inline(always)]
fn normalize<S: Isa>(line: &mut [Vector<S>; STREAMS], epsilon: f32) {
    let total = (line[0] + line[1]) + (line[2] + line[3]) + epsilon;
    for entry in line {
        *entry = *entry / total;
    }
}

#[inline(always)]
fn transposed<T: Copy>(matrix: [[T; STREAMS]; STREAMS]) -> [[T; STREAMS]; STREAMS] {
    std::array::from_fn(|row| std::array::from_fn(|column| matrix[column][row]))
}
