//! The steps that time the kernels, by the clocks of `bench`, with a fixed number of samples.

use anyhow::Result;
use dsconform_conformance::{Architecture, Backend, Op, op_named, with_architecture};
use dsconform_reports::{Figures, TargetedTiming, Timing, Verdict};
use dsconform_tensor::Call;

use super::finding::{Finding, Sink};
use super::target_times;
use crate::SEED;
use crate::refusal::Refusal;
use crate::statistics::quantile;
use crate::target::Target;
use crate::targets::Gpu;

const SAMPLES: usize = 9;
/// A sample has enough calls to take this many seconds, within these bounds. Each call also pays for a flush.
const SAMPLE_SECONDS: f64 = 5e-3;
const CALLS: (u64, u64) = (2, 128);

fn measure(gpu: &mut Gpu, op: &'static dyn Op, name: &str, call: &Call) -> Result<Timing, Refusal> {
    let platform = gpu.platform();
    let work = op.work(call)?;
    let mut timer = gpu.timer(op, call.clone())?;
    // The first call pays for loading code.
    timer.time(1)?;
    let calls = ((SAMPLE_SECONDS / timer.time(1)?.as_secs_f64()) as u64).clamp(CALLS.0, CALLS.1);
    // The clock of an idle GPU is low, so as many samples again come first and are dropped.
    let batches = (0..2 * SAMPLES).map(|_| Ok(timer.time(calls)?.as_secs_f64() / calls as f64));
    let rounds = batches.collect::<Result<Vec<_>, Refusal>>()?.split_off(SAMPLES);
    drop(timer);
    let quartiles = [0.25, 0.5, 0.75].map(|share| quantile(&rounds, share));
    let name = name.to_owned();
    let mut timing =
        Timing { name, platform, work, samples: SAMPLES, quartiles, rounds, ..Timing::default() };
    gpu.describe(op, &mut timing);
    Ok(Timing { figures: Figures::of(&timing, &[]), ..timing })
}

/// Times those benchmarks of `ops` that have a target, or the others. Only the kernels that `passed` get a time.
pub(super) fn time(ops: &[String], has_target: bool, passed: &[(String, String)], sink: Sink) -> Result<()> {
    let mut gpus = Gpu::open_all()?;
    for op in ops.iter().filter_map(|op| op_named(op)) {
        for case in
            gpus[0].benchmarks(op).iter().filter(|case| target_times::has_target(&case.name) == has_target)
        {
            // Its inputs take seconds to generate, so the kernels share them.
            let mut call = None;
            for gpu in gpus.iter_mut().filter(|gpu| !gpu.benchmarks(op).is_empty()) {
                let name = with_architecture(&case.name, gpu.architecture());
                let architecture = gpu.architecture().unwrap_or(Architecture::Sm80).name();
                let timing = match passed.contains(&(op.name().to_owned(), architecture.to_owned())) {
                    true => measure(gpu, op, &name, call.get_or_insert_with(|| case.call(SEED))),
                    // Its check has given the verdict.
                    false => {
                        Err(Refusal { verdict: Verdict::Pass, reason: "it has not passed its check".into() })
                    }
                };
                let target_seconds = target_times::target_seconds(&case.name, &gpu.platform().hardware);
                sink(match timing {
                    Ok(timing) => Finding::Timing(Box::new(TargetedTiming { timing, target_seconds })),
                    Err(refusal) => Finding::Untimed(refusal.of(&name, Backend::Gpu.name())),
                })?;
            }
        }
    }
    Ok(())
}
