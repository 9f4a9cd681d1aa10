//! Check each kernel, and time those that pass.

use criterion::Criterion;
use dsconform_conformance::{Case, Op, with_architecture};
use dsconform_kernels::KernelError;
use dsconform_reports::{ThroughputReport, Timing, Verdict};

use crate::SEED;
use crate::sampling::sample;
use crate::target::Target;

/// Why a benchmark has no timing.
#[derive(Clone)]
struct Refusal {
    /// What it makes of the run. A shape that a kernel does not support leaves it a pass.
    verdict: Verdict,
    reason: String,
}

impl From<KernelError> for Refusal {
    fn from(error: KernelError) -> Self {
        let verdict = match error {
            KernelError::Unsupported(_) => Verdict::Pass,
            KernelError::Fault(_) => Verdict::Fail,
            KernelError::Unavailable(_) | KernelError::Call(_) => Verdict::Inconclusive,
        };
        Self { verdict, reason: error.to_string() }
    }
}

impl From<anyhow::Error> for Refusal {
    fn from(error: anyhow::Error) -> Self {
        Self { verdict: Verdict::Inconclusive, reason: format!("{error:#}") }
    }
}

/// A run in progress.
pub(crate) struct Suite {
    pub criterion: Criterion,
    pub report: ThroughputReport,
    pub verdict: Verdict,
}

impl Suite {
    pub fn new(criterion: Criterion) -> Self {
        Self { criterion, report: ThroughputReport::default(), verdict: Verdict::Pass }
    }

    /// Times the benchmarks of `op` that criterion selects. The first of them sets off the check.
    pub fn run(&mut self, op: &dyn Op, target: &mut dyn Target) {
        let mut admission = None;
        for mut case in target.benchmarks(op) {
            case.name = with_architecture(&case.name, target.architecture());
            if let Err(Refusal { verdict, reason }) = self.measure(op, &case, target, &mut admission) {
                self.verdict = self.verdict.max(verdict);
                self.report.omissions.push(format!(
                    "{} was not timed on {}: {reason}",
                    case.name,
                    target.backend()
                ));
            }
        }
    }

    fn measure(
        &mut self,
        op: &dyn Op,
        case: &Case,
        target: &mut dyn Target,
        admission: &mut Option<Result<(), Refusal>>,
    ) -> Result<(), Refusal> {
        let (platform, mut work) = (target.platform(), None);
        let lent = &mut *target;
        let prepare = || -> Result<_, Refusal> {
            let target = lent;
            admission.get_or_insert_with(|| admit(op, target)).clone()?;
            let call = case.call(SEED);
            work = Some(op.work(&call)?);
            let mut timer = target.timer(op.name(), call)?;
            // The first call pays for loading code and touching memory.
            timer(1)?;
            Ok(move |calls| Ok(timer(calls)?))
        };
        let summary = sample(&mut self.criterion, &case.name, &platform.backend, prepare)?;
        if let Some((summary, work)) = summary.zip(work) {
            self.report.timings.push(Timing {
                case: case.name.clone(),
                platform,
                form: target.form(),
                samples: summary.samples,
                quartiles: summary.quartiles,
                tokens: work.tokens as f64,
                bytes: work.bytes as f64,
                flops: work.flops as f64,
            });
        }
        Ok(())
    }
}

/// Only a kernel that passes its check may be timed.
fn admit(op: &dyn Op, target: &mut dyn Target) -> Result<(), Refusal> {
    let report = target.check(op)?;
    if report.verdict == Verdict::Pass {
        return Ok(());
    }
    eprintln!("\n{report}");
    let outcome = if report.verdict == Verdict::Fail { "failed" } else { "reached no verdict" };
    Err(Refusal { verdict: report.verdict, reason: format!("its check {outcome}") })
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use dsconform_conformance::{Backend, OPS};
    use dsconform_reports::{CaseResult, CheckReport};
    use dsconform_tensor::Call;
    use tempfile::TempDir;

    use super::*;
    use crate::target::Timer;

    type ScriptedError = Option<fn(String) -> KernelError>;

    /// A kernel with a given verdict, whose clock says that a call takes a second.
    struct Scripted {
        verdict: Verdict,
        error: ScriptedError,
        checks: usize,
    }

    impl Target for Scripted {
        fn backend(&self) -> Backend {
            Backend::Cpu
        }

        fn hardware(&self) -> String {
            "scripted".to_owned()
        }

        fn timer(&mut self, _: &'static str, _: Call) -> Result<Timer<'_>, KernelError> {
            assert_eq!((self.verdict, self.checks), (Verdict::Pass, 1), "timed without one passing check");
            Ok(Box::new(|calls| {
                self.error.map_or(Ok(Duration::from_secs(calls)), |error| Err(error("scripted".to_owned())))
            }))
        }

        fn check(&mut self, op: &dyn Op) -> anyhow::Result<CheckReport> {
            self.checks += 1;
            Ok(CheckReport::new(SEED, vec![CaseResult::new(op.name(), "cpu", self.verdict)], Vec::new()))
        }
    }

    /// Runs the first routing benchmark.
    fn run(verdict: Verdict, error: ScriptedError) -> (Verdict, ThroughputReport) {
        let op = *OPS.iter().find(|op| op.name() == "routing/topk").unwrap();
        let home = TempDir::new().unwrap();
        let criterion = crate::sampling::tests::criterion(&home).with_filter(&op.benchmarks()[0].name);
        let mut suite = Suite::new(criterion);
        suite.run(op, &mut Scripted { verdict, error, checks: 0 });
        (suite.verdict, suite.report)
    }

    #[test]
    fn a_kernel_that_passes_is_timed() {
        let (verdict, report) = run(Verdict::Pass, None);
        assert_eq!((verdict, report.timings.len(), report.omissions.len()), (Verdict::Pass, 1, 0));
        assert_eq!(report.timings[0].quartiles, [1.0; 3]);
    }

    #[test]
    fn any_other_kernel_gets_no_timing_and_decides_the_run() {
        let table: [(_, ScriptedError, _); 5] = [
            (Verdict::Fail, None, Verdict::Fail),
            (Verdict::Inconclusive, None, Verdict::Inconclusive),
            (Verdict::Pass, Some(KernelError::Fault), Verdict::Fail),
            (Verdict::Pass, Some(KernelError::Unavailable), Verdict::Inconclusive),
            (Verdict::Pass, Some(KernelError::Unsupported), Verdict::Pass),
        ];
        for (check, error, expected) in table {
            let (verdict, report) = run(check, error);
            assert_eq!((verdict, report.timings.len(), report.omissions.len()), (expected, 0, 1));
        }
    }
}
