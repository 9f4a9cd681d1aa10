//! What this processor can do at best, on the threads that the kernels have.

use std::time::Instant;

use dsconform_kernels::cpu::roofs;
use dsconform_reports::Roofs;

const TRIALS: usize = 10;
/// In each of the triad's three arrays: 128 MiB, so that no cache holds them.
const TRIAD_ELEMENTS: usize = 1 << 25;
/// About 20 ms of multiply-adds.
const ROUNDS: usize = 1 << 23;

/// No lower than those measured `earlier`.
pub(crate) fn of_cpu(earlier: Option<Roofs>) -> Roofs {
    let [mut a, b, c] = [1.0, 2.0, 3.0].map(|value| vec![value; TRIAD_ELEMENTS]);
    let earlier = earlier.unwrap_or(Roofs { bytes_per_second: 0.0, flops_per_second: 0.0 });
    Roofs {
        bytes_per_second: best_rate(|| roofs::triad(&mut a, &b, &c)).max(earlier.bytes_per_second),
        flops_per_second: best_rate(|| roofs::multiply_add(ROUNDS)).max(earlier.flops_per_second),
    }
}

/// `work` says how much it did.
fn best_rate(mut work: impl FnMut() -> usize) -> f64 {
    let rate = |_| {
        let start = Instant::now();
        work() as f64 / start.elapsed().as_secs_f64()
    };
    (0..TRIALS).map(rate).fold(0.0, f64::max)
}
