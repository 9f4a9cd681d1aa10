//! One step of a self-test.

use std::fmt;

use dsconform_reports::{KernelCheck, SelftestReport, Verdict};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Step {
    /// The default tier of each of an operation's kernels.
    Check {
        op: String,
        on_gpu: bool,
        is_hopper: bool,
    },
    /// The full tier of its Hopper kernel, which has the sizes that are timed.
    CheckHopperInFull(String),
    /// Runs the same cases on the GPU and on the emulator.
    Compare {
        op: String,
        is_hopper: bool,
    },
    Probe {
        on_gpu: bool,
    },
    /// The benchmarks of `ops` that have a target, or the others. `passed` has operations and architectures.
    Time {
        ops: Vec<String>,
        has_target: bool,
        passed: Vec<(String, String)>,
    },
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Check { op, .. } => write!(f, "check {op}"),
            Self::CheckHopperInFull(op) => write!(f, "check {op} sm90a in the full tier"),
            Self::Compare { op, .. } => write!(f, "compare {op} with the emulator"),
            Self::Probe { .. } => write!(f, "probe the emulator's assumptions"),
            Self::Time { has_target: true, .. } => write!(f, "time the benchmarks that have a target"),
            Self::Time { has_target: false, .. } => write!(f, "time the other benchmarks"),
        }
    }
}

impl Step {
    /// Tells a timing step which kernels have passed their checks so far.
    pub(super) fn knowing(mut self, report: &SelftestReport) -> Self {
        if let Self::Time { passed, .. } = &mut self {
            let kernel = |check: &KernelCheck| (check.op.clone(), check.architecture.clone());
            let (good, bad): (Vec<_>, Vec<_>) =
                report.kernels.iter().partition(|check| check.verdict == Verdict::Pass);
            let bad = Vec::from_iter(bad.into_iter().map(kernel));
            *passed = good.into_iter().map(kernel).filter(|own| !bad.contains(own)).collect();
        }
        self
    }
}
