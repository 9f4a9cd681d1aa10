//! Loops that only multiply-add or move memory, to measure the CPU's roofline peaks.

use std::hint::black_box;

use rayon::prelude::*;

use super::simd::{InstructionSet, Isa, vectorized, with_isa};

/// Independent accumulators: enough to fill two pipelines whose latency is up to six cycles.
const CHAINS: usize = 12;

/// Runs `rounds` of float32 multiply-adds in registers on every thread, and returns the number of operations.
pub fn multiply_add(rounds: usize) -> usize {
    rayon::broadcast(|_| with_isa!(InstructionSet::best(), |isa| multiply_add_on(isa, rounds)))
        .into_iter()
        .sum()
}

/// The triad of the STREAM benchmark, `a = b + 3c`, on every thread. Returns the bytes that STREAM counts.
pub fn triad(a: &mut [f32], b: &[f32], c: &[f32]) -> usize {
    let part = a.len().div_ceil(rayon::current_num_threads()).max(1);
    (a.par_chunks_mut(part), b.par_chunks(part), c.par_chunks(part))
        .into_par_iter()
        .for_each(|(a, b, c)| with_isa!(InstructionSet::best(), |isa| triad_on(isa, a, b, c)));
    3 * size_of_val(a)
}

fn multiply_add_on<S: Isa>(isa: S, rounds: usize) -> usize {
    vectorized!(isa, {
        let factor = isa.splat(black_box(0.5));
        let addend = isa.splat(black_box(1.0));
        let mut sums = [addend; CHAINS];
        for sum in &mut sums {
            *sum = isa.splat(black_box(0.0));
        }
        for _ in 0..rounds {
            for sum in &mut sums {
                *sum = sum.mul_add(factor, addend);
            }
        }
        for sum in sums {
            black_box(sum.sum());
        }
    });
    2 * S::LANES * CHAINS * rounds
}

fn triad_on<S: Isa>(isa: S, a: &mut [f32], b: &[f32], c: &[f32]) {
    vectorized!(isa, {
        for ((a, b), c) in a.iter_mut().zip(b).zip(c) {
            *a = b + 3.0 * c;
        }
    });
}
