//! Checks each kernel, and times those that pass.

use std::time::Duration;

use anyhow::Result;
use criterion::Criterion;
use dsconform_conformance::{Backend, Tier};
use dsconform_reports::{BenchReport, Timing};
use dsconform_tensor::Call;

use crate::cpu_peaks::CpuPeaks;
use crate::plan::{Benchmark, Plan};
use crate::refusal::Refusal;
use crate::rounds::{relocated, round};
use crate::sampling::sample;
use crate::statistics::quantile;
use crate::target::Timer;
use crate::{Registers, Selection, revision};

/// A run in progress.
struct Suite {
    criterion: Criterion,
    plan: Plan,
    /// The calls of the CPU kernels are kept for their rounds.
    timed: Vec<(Benchmark, Timing, Option<Call>)>,
    report: BenchReport,
}

/// Runs the selected benchmarks under the flags of this process, as criterion reads them.
pub(crate) fn run(selection: &Selection, tier: Tier, registers: &Registers) -> Result<BenchReport> {
    let (warm_up, sampling, samples, rounds) =
        if tier == Tier::Quick { (50, 250, 10, 12) } else { (500, 2000, 20, 40) };
    let [warm_up, sampling] = [warm_up, sampling].map(Duration::from_millis);
    let criterion =
        Criterion::default().warm_up_time(warm_up).measurement_time(sampling).sample_size(samples);
    let plan = Plan::open(selection, tier)?;
    let mut report = BenchReport::new(revision::of(selection));
    plan.count_candidates(registers, &mut report);
    Ok(measure(criterion.nresamples(10_000).configure_from_args(), plan, rounds, report))
}

fn measure(criterion: Criterion, plan: Plan, rounds: usize, report: BenchReport) -> BenchReport {
    let mut suite = Suite { criterion, plan, timed: Vec::new(), report };
    for benchmark in std::mem::take(&mut suite.plan.benchmarks) {
        if let Err(refusal) = suite.sample(&benchmark) {
            suite.refuse(&benchmark, refusal);
        }
    }
    suite.criterion.final_summary();
    suite.take_rounds(rounds);
    let Suite { plan, timed, mut report, .. } = suite;
    report.timings = timed.into_iter().map(|(_, timing, _)| timing).collect();
    report.notes.extend(plan.notes);
    report.derive_figures();
    report
}

impl Suite {
    fn refuse(&mut self, benchmark: &Benchmark, refusal: Refusal) {
        let backend = self.plan.targets[benchmark.target].backend().name();
        self.report.add_untimed(refusal.of(&benchmark.label, backend));
    }

    fn sample(&mut self, benchmark: &Benchmark) -> Result<(), Refusal> {
        self.plan.admit(benchmark)?;
        let call = self.plan.call(benchmark);
        let platform = self.plan.targets[benchmark.target].platform();
        let work = benchmark.op.work(&call)?;
        let samples = (self.plan).vetted(benchmark, |timer| {
            sample(&mut self.criterion, &benchmark.label, &platform.backend, timer)
        })?;
        let target = &mut self.plan.targets[benchmark.target];
        if samples.is_empty() {
            return Ok(());
        }
        let quartiles = [0.25, 0.5, 0.75].map(|share| quantile(&samples, share));
        let mut timing =
            Timing { name: benchmark.label.clone(), platform, work, quartiles, ..Timing::default() };
        timing.samples = samples.len();
        // A GPU is not shared, and its inputs are too large to keep. Its samples serve as its rounds.
        if target.is_gpu() {
            timing.rounds = samples;
        }
        target.describe(benchmark.op, &mut timing);
        let has_rounds = !target.is_gpu() && !target.backend().is_peer();
        self.timed.push((benchmark.clone(), timing, Some(call).filter(|_| has_rounds)));
        Ok(())
    }

    /// Comes back to each CPU kernel `rounds` times, and measures the CPU in between.
    fn take_rounds(&mut self, rounds: usize) {
        if self.timed.iter().all(|(.., call)| call.is_none()) {
            return;
        }
        eprintln!("Timing the CPU kernels again, in {rounds} rounds");
        let mut cpu_peaks = CpuPeaks::new();
        let mut refused = Vec::new();
        for turn in 1..=rounds {
            cpu_peaks.measure();
            self.timed.retain_mut(|(benchmark, timing, call)| {
                let Some(call) = call else { return true };
                // The next call reuses the memory that this frees, so no round has the previous round's layout.
                *call = relocated(call);
                let take = |timer: &mut Timer| Ok(vec![round(timer, timing.quartiles[1])?]);
                let target = &mut self.plan.targets[benchmark.target];
                // A candidate may keep state, so its last round is vetted as its samples were.
                let seconds = match turn == rounds && target.backend() == Backend::Candidate {
                    true => self.plan.vetted(benchmark, take),
                    false => (target.timer(benchmark.op, call.clone()).map_err(Refusal::from))
                        .and_then(|mut timer| take(&mut timer)),
                };
                let kept = seconds.map(|seconds| timing.rounds.extend(seconds));
                kept.map_err(|refusal| refused.push((benchmark.clone(), refusal))).is_ok()
            });
        }
        refused.into_iter().for_each(|(benchmark, refusal)| self.refuse(&benchmark, refusal));
        for (_, timing, _) in self.timed.iter_mut().filter(|(.., call)| call.is_some()) {
            timing.peaks = Some(cpu_peaks.best());
            timing.pace = cpu_peaks.pace();
        }
    }
}

#[cfg(test)]
mod tests {
    use dsconform_conformance::{Candidate, CpuKernels, Op};
    use dsconform_kernels::KernelError;
    use dsconform_reports::{CaseResult, CheckReport, Peaks, Platform, Verdict};
    use tempfile::TempDir;

    use super::*;
    use crate::target::{Target, Timed, platform_of};

    #[derive(Clone, Copy)]
    enum Conduct {
        Honest,
        Errs(fn(String) -> KernelError),
        /// It gives the result for the values that it was timed on.
        Caches,
        /// It computes nothing at this size.
        Idles,
        TakesANanosecond,
    }

    /// A kernel with a given verdict, whose clock says that a call takes a second.
    struct Scripted {
        verdict: Verdict,
        conduct: Conduct,
        checks: usize,
    }

    struct ScriptedTimer(Conduct, &'static dyn Op, Call);

    impl Timed for ScriptedTimer {
        fn time(&mut self, calls: u64) -> Result<Duration, KernelError> {
            match self.0 {
                Conduct::Errs(error) => Err(error("scripted".to_owned())),
                Conduct::TakesANanosecond => Ok(Duration::from_nanos(calls)),
                _ => Ok(Duration::from_secs(calls)),
            }
        }

        fn finish(&mut self, call: &mut Call) -> Result<(), KernelError> {
            match self.0 {
                Conduct::Idles => {}
                Conduct::Caches => {
                    CpuKernels.run(self.1.name(), &mut self.2)?;
                    call.outputs = self.2.outputs.clone();
                }
                _ => CpuKernels.run(self.1.name(), call)?,
            }
            Ok(())
        }
    }

    impl Target for Scripted {
        fn backend(&self) -> Backend {
            Backend::Cpu
        }

        fn platform(&self) -> Platform {
            platform_of(Backend::Cpu, "scripted".to_owned())
        }

        fn benchmarks(&self, op: &dyn Op) -> Vec<dsconform_conformance::Case> {
            op.benchmarks()
        }

        fn timer(&mut self, op: &'static dyn Op, call: Call) -> Result<Timer<'_>, KernelError> {
            assert_eq!((self.verdict, self.checks), (Verdict::Pass, 1), "timed without one passing check");
            Ok(Box::new(ScriptedTimer(self.conduct, op, call)))
        }

        fn limits(&mut self) -> Option<Peaks> {
            Some(Peaks { bytes_per_second: 1e12, flops_per_second: 1e13 })
        }

        fn check(&mut self, op: &dyn Op) -> Result<CheckReport> {
            self.checks += 1;
            Ok(CheckReport::new(0, vec![CaseResult::new(op.name(), "cpu", self.verdict)], Vec::new()))
        }
    }

    /// Runs two benchmarks of one operation.
    fn run(verdict: Verdict, conduct: Conduct) -> BenchReport {
        let home = TempDir::new().unwrap();
        let mut plan = Plan::default();
        plan.targets.push(Box::new(Scripted { verdict, conduct, checks: 0 }));
        plan.select(&Selection::new(&["routing/topk/v[34].*decode".to_owned()], false, &[]).unwrap());
        measure(crate::tests::criterion(&home), plan, 2, BenchReport::new(Default::default()))
    }

    #[test]
    fn a_kernel_that_passes_is_timed() {
        let report = run(Verdict::Pass, Conduct::Honest);
        assert_eq!((report.verdict, report.timings.len(), report.untimed.len()), (Verdict::Pass, 2, 0));
        let timing = &report.timings[0];
        assert_eq!(
            (timing.quartiles, &timing.rounds[..], timing.figures.tokens_per_s),
            ([1.0; 3], &[1.0; 2][..], 32.0)
        );
    }

    #[test]
    fn any_other_kernel_gets_no_timing_and_decides_the_run() {
        let table = [
            (Verdict::Fail, Conduct::Honest, Verdict::Fail, "its check failed"),
            (Verdict::Inconclusive, Conduct::Honest, Verdict::Inconclusive, "no verdict"),
            (Verdict::Pass, Conduct::Errs(KernelError::Fault), Verdict::Fail, "scripted"),
            (Verdict::Pass, Conduct::Errs(KernelError::Unavailable), Verdict::Inconclusive, "scripted"),
            (Verdict::Pass, Conduct::Errs(KernelError::Unsupported), Verdict::Pass, "scripted"),
            (Verdict::Pass, Conduct::Caches, Verdict::Fail, "a timed call gave a wrong output"),
            (Verdict::Pass, Conduct::Idles, Verdict::Fail, "a timed call gave a wrong output"),
            (Verdict::Pass, Conduct::TakesANanosecond, Verdict::Inconclusive, "cannot exceed 1000"),
        ];
        for (check, conduct, expected, words) in table {
            let report = run(check, conduct);
            assert_eq!(
                (report.verdict, report.timings.len(), report.untimed.len()),
                (expected, 0, 2),
                "{words}"
            );
            assert!(report.untimed[0].reason.contains(words), "{}", report.untimed[0].reason);
        }
    }
}
