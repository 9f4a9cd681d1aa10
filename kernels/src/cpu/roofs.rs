//! Loops that do nothing but multiply-add or move memory, to measure what the processor can do at best.

use std::hint::black_box;

use rayon::prelude::*;

use super::simd::{Isa, Level, WithIsa, vectorized};

/// Independent sums: enough to fill two pipelines whose latency is up to six cycles.
const CHAINS: usize = 12;

/// Runs `rounds` of float32 multiply-adds in registers on every thread, and gives the number of operations.
pub fn multiply_add(rounds: usize) -> usize {
    rayon::broadcast(|_| Level::best().dispatch(MultiplyAdd(rounds))).into_iter().sum()
}

/// The triad of the STREAM benchmark, `a = b + 3c`, on every thread. Gives the bytes that it names.
pub fn triad(a: &mut [f32], b: &[f32], c: &[f32]) -> usize {
    let part = a.len().div_ceil(rayon::current_num_threads()).max(1);
    (a.par_chunks_mut(part), b.par_chunks(part), c.par_chunks(part))
        .into_par_iter()
        .for_each(|(a, b, c)| Level::best().dispatch(Triad { a, b, c }));
    3 * size_of_val(a)
}

struct MultiplyAdd(usize);

impl WithIsa for MultiplyAdd {
    type Output = usize;

    fn with<S: Isa>(self, isa: S) -> usize {
        vectorized!(isa, {
            let factor = isa.splat(black_box(0.5));
            let addend = isa.splat(black_box(1.0));
            let mut sums = [addend; CHAINS];
            for sum in &mut sums {
                *sum = isa.splat(black_box(0.0));
            }
            for _ in 0..self.0 {
                for sum in &mut sums {
                    *sum = sum.mul_add(factor, addend);
                }
            }
            for sum in sums {
                black_box(sum.sum());
            }
        });
        2 * S::LANES * CHAINS * self.0
    }
}

struct Triad<'a> {
    a: &'a mut [f32],
    b: &'a [f32],
    c: &'a [f32],
}

impl WithIsa for Triad<'_> {
    type Output = ();

    fn with<S: Isa>(self, isa: S) {
        vectorized!(isa, {
            for ((a, b), c) in self.a.iter_mut().zip(self.b).zip(self.c) {
                *a = b + 3.0 * c;
            }
        });
    }
}
