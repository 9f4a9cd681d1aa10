//! Times one kernel under criterion, and keeps the samples.
//!
//! Figures come from the batches that this process timed. criterion's files are never read back: they may be
//! left from an earlier run, or be a loaded baseline.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;

use criterion::{Bencher, Criterion, SamplingMode};
use dsconform_kernels::KernelError;

use crate::refusal::Refusal;
use crate::target::Timer;

/// Calls timed together.
#[derive(Clone, Copy)]
struct Batch {
    calls: u64,
    elapsed: Duration,
}

/// Runs the benchmark `case/backend`, and gives the seconds for a call in each sample. After an error criterion
/// records nothing.
pub(crate) fn sample(
    criterion: &mut Criterion,
    case: &str,
    backend: &str,
    timer: &mut Timer,
) -> Result<Vec<f64>, Refusal> {
    let mut batches = Vec::new();
    let mut group = criterion.benchmark_group(case);
    group.sampling_mode(SamplingMode::Flat);
    let routine = |bencher: &mut Bencher| {
        bencher.iter_custom(|calls| {
            // A routine cannot decline to give criterion a time, except by unwinding. This prints no panic message.
            let elapsed = timer.time(calls).unwrap_or_else(|error| panic::resume_unwind(Box::new(error)));
            batches.push(Batch { calls, elapsed });
            elapsed
        });
    };
    panic::catch_unwind(AssertUnwindSafe(|| _ = group.bench_function(backend, routine))).map_err(refusal)?;
    Ok(without_warm_up(&batches))
}

/// criterion panics too, as when a baseline is missing.
fn refusal(payload: Box<dyn Any + Send>) -> Refusal {
    match payload.downcast::<KernelError>() {
        Ok(error) => (*error).into(),
        Err(panic) => {
            let message =
                panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
            Refusal::undecided(message.unwrap_or("it panicked"))
        }
    }
}

/// Warm-up batches double in size and flat samples are all alike, so the samples are the last run of one size.
fn without_warm_up(batches: &[Batch]) -> Vec<f64> {
    let samples = batches.chunk_by(|left, right| left.calls == right.calls).next_back().unwrap_or_default();
    samples.iter().map(|batch| batch.elapsed.as_secs_f64() / batch.calls as f64).collect()
}

#[cfg(test)]
mod tests {
    use dsconform_reports::Verdict;
    use dsconform_tensor::Call;
    use tempfile::TempDir;

    use super::*;
    use crate::target::Timed;
    use crate::tests::criterion;

    fn batch(calls: u64, seconds: u64) -> Batch {
        Batch { calls, elapsed: Duration::from_secs(seconds) }
    }

    #[test]
    fn warm_up_is_left_out() {
        let batches = [batch(1, 90), batch(2, 90), batch(4, 90), batch(3, 12), batch(3, 3), batch(3, 6)];
        assert_eq!(without_warm_up(&batches), [4.0, 1.0, 2.0]);
    }

    #[test]
    fn a_failure_leaves_no_timing_and_no_baseline() {
        struct Races;
        impl Timed for Races {
            fn time(&mut self, _: u64) -> Result<Duration, KernelError> {
                Err(KernelError::Fault("race".into()))
            }

            fn finish(&mut self, _: &mut Call) -> Result<(), KernelError> {
                unreachable!("only its time is asked for")
            }
        }
        let home = TempDir::new().unwrap();
        let mut timer: Timer = Box::new(Races);
        let refusal = sample(&mut criterion(&home), "area/op/case", "cpu", &mut timer).unwrap_err();
        assert_eq!((refusal.verdict, home.path().read_dir().unwrap().count()), (Verdict::Fail, 0));
    }
}
