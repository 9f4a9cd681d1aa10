//! Measures the noise between runs, by timing each benchmark again at intervals.
//!
//! criterion's samples follow each other on the same memory, so they agree far better than two runs do. A round
//! times a call briefly, on memory of its own, and the rounds of a benchmark are spread over the run.

use std::time::Duration;

use dsconform_kernels::KernelError;
use dsconform_tensor::Call;

use crate::statistics::median;
use crate::target::Timer;

/// Long against the clock, and short against another tenant's bursts of load.
const BATCH: Duration = Duration::from_millis(2);
const BATCHES: usize = 5;

/// A copy that shares no memory with `call`. Where pages lie in the caches can change a time by several percent.
pub(crate) fn relocated(call: &Call) -> Call {
    let mut copy = call.clone();
    copy.inputs.values_mut().chain(copy.outputs.values_mut()).for_each(|tensor| _ = tensor.storage_mut());
    copy
}

/// The calls in a batch, if one takes `seconds`.
pub(crate) fn calls_in_batch(seconds: f64) -> u64 {
    ((BATCH.as_secs_f64() / seconds).ceil() as u64).clamp(1, 100_000)
}

/// The mean seconds of `calls` calls, after some that warm the caches and wake the threads.
pub(crate) fn batch(timer: &mut Timer, calls: u64) -> Result<f64, KernelError> {
    timer.time(calls.div_ceil(4))?;
    Ok(timer.time(calls)?.as_secs_f64() / calls as f64)
}

/// The seconds for a call that is expected to take `seconds`.
pub(crate) fn round(timer: &mut Timer, seconds: f64) -> Result<f64, KernelError> {
    let calls = calls_in_batch(seconds);
    timer.time(calls)?;
    let times = (0..BATCHES).map(|_| Ok(timer.time(calls)?.as_secs_f64() / calls as f64));
    Ok(median(&times.collect::<Result<Vec<_>, KernelError>>()?))
}
