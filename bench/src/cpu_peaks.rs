//! Measures this CPU's roofline peaks, on as many threads as the kernels have.

use std::time::Instant;

use dsconform_kernels::cpu::roofline;
use dsconform_reports::Peaks;

use crate::statistics::median;

const TRIALS: usize = 3;
/// In each of the triad's three arrays: 128 MiB, so that no cache holds them.
const TRIAD_ELEMENTS: usize = 1 << 25;
/// About 20 ms of multiply-adds.
const MULTIPLY_ADD_ROUNDS: usize = 1 << 23;

/// A core loads two vectors and stores one in the cycle of two multiply-adds, which is 3 bytes for each operation.
const CACHE_BYTES_PER_OPERATION: f64 = 3.0;
/// How much faster AMX is in 8 bits than AVX-512 in float32.
const MATRIX_UNIT_SPEEDUP: f64 = 32.0;

pub(crate) struct CpuPeaks {
    arrays: [Vec<f32>; 3],
    /// Bytes and operations in a second, in each trial.
    rates: [Vec<f64>; 2],
}

/// `work` returns how many bytes or FLOPs it did.
fn rate(work: impl FnOnce() -> usize) -> f64 {
    let start = Instant::now();
    work() as f64 / start.elapsed().as_secs_f64()
}

/// The most that all cores can do from their first-level caches, however many of them the kernels use.
pub(crate) fn limits() -> Peaks {
    let best = (0..TRIALS).map(|_| rate(|| roofline::multiply_add(MULTIPLY_ADD_ROUNDS))).fold(0.0, f64::max);
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let flops = best * (cores as f64 / rayon::current_num_threads() as f64).max(1.0);
    Peaks {
        bytes_per_second: CACHE_BYTES_PER_OPERATION * flops,
        flops_per_second: MATRIX_UNIT_SPEEDUP * flops,
    }
}

impl CpuPeaks {
    pub fn new() -> Self {
        Self { arrays: [1.0, 2.0, 3.0].map(|value| vec![value; TRIAD_ELEMENTS]), rates: Default::default() }
    }

    pub fn measure(&mut self) {
        let [a, b, c] = &mut self.arrays;
        let [bytes, flops] = &mut self.rates;
        bytes.extend((0..TRIALS).map(|_| rate(|| roofline::triad(a, b, c))));
        flops.extend((0..TRIALS).map(|_| rate(|| roofline::multiply_add(MULTIPLY_ADD_ROUNDS))));
    }

    /// The best of all trials, since a shared machine's speed drifts.
    pub fn best(&self) -> Peaks {
        let [bytes_per_second, flops_per_second] =
            self.rates.each_ref().map(|own| own.iter().copied().fold(0.0, f64::max));
        Peaks { bytes_per_second, flops_per_second }
    }

    /// The typical rates.
    pub fn pace(&self) -> Vec<f64> {
        self.rates.iter().map(|own| median(own)).collect()
    }
}
