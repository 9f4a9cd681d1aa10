//! Timing one kernel under criterion, and keeping what was measured.
//!
//! Figures come from the batches that this process timed. criterion's files are never read back: they may be
//! left from an earlier run, or be a loaded baseline.

use std::cell::LazyCell;
use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;

use criterion::{Bencher, Criterion, SamplingMode};

/// Calls timed together.
#[derive(Clone, Copy)]
struct Batch {
    calls: u64,
    elapsed: Duration,
}

/// The spread of one benchmark's samples.
#[derive(Debug, PartialEq)]
pub(crate) struct Summary {
    pub samples: usize,
    /// Seconds for a call: the first quartile, the median and the third quartile.
    pub quartiles: [f64; 3],
}

/// Runs the benchmark `case/backend`. `prepare` gives a timer, which makes `n` calls and says how long they took.
///
/// A benchmark that criterion filters out or only lists is not prepared, and gives nothing. After an error
/// criterion records nothing either.
pub(crate) fn sample<E: Send + 'static, Timer: FnMut(u64) -> Result<Duration, E>>(
    criterion: &mut Criterion,
    case: &str,
    backend: &str,
    prepare: impl FnOnce() -> Result<Timer, E>,
) -> Result<Option<Summary>, E> {
    let mut timer = LazyCell::new(|| or_unwind(prepare()));
    let mut batches = Vec::new();
    let mut group = criterion.benchmark_group(case);
    group.sampling_mode(SamplingMode::Flat);
    let routine = |bencher: &mut Bencher| {
        // Prepared outside `iter_custom`, whose duration criterion sizes the samples by.
        let timer = &mut *timer;
        bencher.iter_custom(|calls| {
            let elapsed = or_unwind(timer(calls));
            batches.push(Batch { calls, elapsed });
            elapsed
        });
    };
    match panic::catch_unwind(AssertUnwindSafe(|| _ = group.bench_function(backend, routine))) {
        Ok(()) => Ok(summarize(&batches)),
        Err(payload) => Err(*payload.downcast().unwrap_or_else(|panic| panic::resume_unwind(panic))),
    }
}

/// A routine cannot decline to give criterion a time, except by unwinding. This prints no panic message.
fn or_unwind<T, E: Send + 'static>(result: Result<T, E>) -> T {
    result.unwrap_or_else(|error| panic::resume_unwind(Box::new(error)))
}

/// Warm-up batches double in size and flat samples are all alike, so the samples are the last run of one size.
fn summarize(batches: &[Batch]) -> Option<Summary> {
    let samples = batches.chunk_by(|left, right| left.calls == right.calls).next_back()?;
    let mut seconds: Vec<_> =
        samples.iter().map(|batch| batch.elapsed.as_secs_f64() / batch.calls as f64).collect();
    seconds.sort_by(f64::total_cmp);
    let quantile = |share: f64| {
        let rank = share * (seconds.len() - 1) as f64;
        let (below, above) = (seconds[rank.floor() as usize], seconds[rank.ceil() as usize]);
        below + (above - below) * rank.fract()
    };
    Some(Summary { samples: seconds.len(), quartiles: [0.25, 0.5, 0.75].map(quantile) })
}

#[cfg(test)]
pub(crate) mod tests {
    use tempfile::TempDir;

    use super::*;

    /// A criterion whose warm-up ends at once, since these tests' clocks are scripted.
    pub fn criterion(home: &TempDir) -> Criterion {
        let instant = Duration::from_nanos(1);
        let criterion = Criterion::default().warm_up_time(instant).measurement_time(instant);
        criterion.output_directory(home.path()).sample_size(10).nresamples(1001)
    }

    fn batch(calls: u64, seconds: u64) -> Batch {
        Batch { calls, elapsed: Duration::from_secs(seconds) }
    }

    #[test]
    fn warm_up_is_left_out() {
        let batches = [batch(1, 90), batch(2, 90), batch(4, 90), batch(3, 12), batch(3, 3), batch(3, 6)];
        assert_eq!(summarize(&batches), Some(Summary { samples: 3, quartiles: [1.5, 2.0, 3.0] }));
    }

    #[test]
    fn the_summary_is_of_the_times_given() {
        let home = TempDir::new().unwrap();
        let prepare = || Ok::<_, ()>(|calls| Ok(Duration::from_secs(2 * calls)));
        let summary = sample(&mut criterion(&home), "area/op/case", "cpu", prepare).unwrap().unwrap();
        assert_eq!(summary.quartiles, [2.0; 3]);
    }

    #[test]
    fn a_failure_leaves_no_timing_and_no_baseline() {
        let home = TempDir::new().unwrap();
        assert_eq!(sample(&mut criterion(&home), "area/op/case", "cpu", || Ok(|_| Err(7))), Err(7));
        assert_eq!(home.path().read_dir().unwrap().count(), 0);
    }

    #[test]
    fn a_filtered_benchmark_is_never_prepared() {
        let home = TempDir::new().unwrap();
        let mut criterion = criterion(&home).with_filter("other");
        assert_eq!(sample(&mut criterion, "area/op/case", "cpu", || Err::<fn(_) -> _, _>(7)), Ok(None));
    }
}
