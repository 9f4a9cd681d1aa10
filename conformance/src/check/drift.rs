//! Finds errors that have grown markedly since an earlier run, even though they are still within budget.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use dsconform_reports::{CaseResult, CheckReport, Verdict};
use dsconform_tensor::read_text;

/// This limit is far above the size of a report with every case on every backend.
const MAX_BYTES: u64 = 64 << 20;
/// A typical error may grow to this many times its old size, plus `SLACK`.
const GROWTH: f64 = 1.5;
/// In units of the expected rounding error. It keeps a very accurate kernel from failing when a sum is reordered.
const SLACK: f64 = 0.4;

/// The typical error of each kernel case that passed in an earlier run.
#[derive(Clone, Debug)]
pub struct Baseline {
    file: String,
    seed: u64,
    /// Keyed by case name and backend.
    errors: HashMap<(String, String), f64>,
}

impl Baseline {
    /// Reads what `check --json` printed.
    pub fn read(path: &Path) -> Result<Self> {
        let text = read_text(path, MAX_BYTES)?;
        let file = path.display().to_string();
        let report: CheckReport = serde_json::from_str(&text)
            .with_context(|| format!("{file}: this is not the output of `check --json`"))?;
        let format = report.format.escape_debug();
        ensure!(
            report.format == CheckReport::FORMAT,
            "{file}: the format is `{format}`, not `{}`",
            CheckReport::FORMAT
        );
        let error =
            |case: &CaseResult| Some(((case.name.clone(), case.backend.clone()), typical_error(case)?));
        Ok(Self { errors: report.cases.iter().filter_map(error).collect(), file, seed: report.seed })
    }

    /// Refuses another seed: different inputs give different errors, which would look like drift.
    pub(super) fn require_seed(&self, seed: u64) -> Result<()> {
        ensure!(
            self.seed == seed,
            "{}: the baseline has other inputs; run with --seed {}",
            self.file,
            self.seed
        );
        Ok(())
    }

    /// Fails the cases that have drifted. Returns a problem if none could be compared.
    pub(super) fn fail_drifted(&self, cases: &mut [CaseResult]) -> Option<String> {
        let mut compared = false;
        for case in cases {
            let old = self.errors.get(&(case.name.clone(), case.backend.clone()));
            let Some((&old, new)) = old.zip(typical_error(case)) else { continue };
            compared = true;
            if new > GROWTH * old + SLACK {
                let growth = format!("from {old:.2} to {new:.2} times what rounding should cost");
                case.verdict = Verdict::Fail;
                case.message = Some(format!("drift: its typical error grew {growth}, against {}", self.file));
            }
        }
        (!compared).then(|| {
            format!("{} has none of the kernel cases that passed here, so drift is not checked", self.file)
        })
    }
}

fn typical_error(case: &CaseResult) -> Option<f64> {
    let is_kernel = !["golden", "reference"].contains(&case.backend.as_str());
    case.measure
        .filter(|_| is_kernel && case.verdict == Verdict::Pass && !case.expected_failure)
        .map(|measure| measure.typical_error)
}
