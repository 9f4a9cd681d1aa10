//! Why a benchmark was not measured.

use dsconform_kernels::KernelError;
use dsconform_reports::{CheckReport, Untimed, Verdict};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Refusal {
    /// Its effect on the verdict of the run. A shape that a kernel does not support leaves it a pass.
    pub verdict: Verdict,
    pub reason: String,
}

impl Refusal {
    pub fn undecided(reason: impl Into<String>) -> Self {
        Self { verdict: Verdict::Inconclusive, reason: reason.into() }
    }

    /// Only a kernel that passes its check is measured.
    pub fn unless_passed(report: &CheckReport) -> Result<(), Self> {
        if report.verdict == Verdict::Pass {
            return Ok(());
        }
        let cause = report.cases.iter().find(|case| case.verdict == report.verdict).map(ToString::to_string);
        let outcome = if report.verdict == Verdict::Fail { "failed" } else { "reached no verdict" };
        let reason = format!("its check {outcome}\n{}", cause.unwrap_or_else(|| report.problems.join("\n")));
        Err(Self { verdict: report.verdict, reason })
    }

    pub fn of(self, case: &str, backend: &str) -> Untimed {
        let Self { verdict, reason } = self;
        Untimed { name: case.to_owned(), backend: backend.to_owned(), verdict, reason }
    }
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
        Self::undecided(format!("{error:#}"))
    }
}
