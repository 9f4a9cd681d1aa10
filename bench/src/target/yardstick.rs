//! What this processor can do, on the threads that the kernels have.

use std::time::Instant;

use dsconform_kernels::cpu::roofs;
use dsconform_reports::Roofs;

use crate::statistics::median;

const TRIALS: usize = 3;
/// In each of the triad's three arrays: 128 MiB, so that no cache holds them.
const TRIAD_ELEMENTS: usize = 1 << 25;
/// About 20 ms of multiply-adds.
const MULTIPLY_ADD_ROUNDS: usize = 1 << 23;

pub(crate) struct Yardstick {
    arrays: [Vec<f32>; 3],
    /// Bytes and operations in a second, in each trial.
    rates: [Vec<f64>; 2],
}

/// `work` says how much it did.
fn rate(work: impl FnOnce() -> usize) -> f64 {
    let start = Instant::now();
    work() as f64 / start.elapsed().as_secs_f64()
}

impl Yardstick {
    pub fn new() -> Self {
        Self { arrays: [1.0, 2.0, 3.0].map(|value| vec![value; TRIAD_ELEMENTS]), rates: Default::default() }
    }

    pub fn measure(&mut self) {
        let ([a, b, c], [bytes, flops]) = (&mut self.arrays, &mut self.rates);
        bytes.extend((0..TRIALS).map(|_| rate(|| roofs::triad(a, b, c))));
        flops.extend((0..TRIALS).map(|_| rate(|| roofs::multiply_add(MULTIPLY_ADD_ROUNDS))));
    }

    /// The best of all trials, since a shared machine's speed drifts.
    pub fn roofs(&self) -> Roofs {
        let [bytes_per_second, flops_per_second] =
            self.rates.each_ref().map(|own| own.iter().copied().fold(0.0, f64::max));
        Roofs { bytes_per_second, flops_per_second }
    }

    /// The typical rates.
    pub fn pace(&self) -> Vec<f64> {
        self.rates.iter().map(|own| median(own)).collect()
    }
}
