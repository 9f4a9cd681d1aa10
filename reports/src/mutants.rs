//! The record of one `ptx mutate`: what the gate made of small changes to the kernels' PTX.

use std::fmt::{self, Display, Formatter};

use serde::Serialize;

use crate::{Verdict, distinct};

/// The share of mutants that must be caught.
const TARGET: f64 = 0.95;

/// What came of a mutant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Fate {
    /// The judge refused its values, or it wrote where it must not.
    Judged,
    /// A sanitizer found a race or an uninitialised read, which a card would let pass.
    Sanitized,
    /// It left its memory, trapped or never ended.
    Crashed,
    /// Every case passed.
    Survived,
    /// Every case passed, and a written argument shows that nothing could fail.
    Equivalent,
    /// It is not valid PTX.
    Invalid,
}

/// One changed instruction.
#[derive(Clone, Debug, Serialize)]
pub struct MutantResult {
    /// `MODULE:LINE:KIND`.
    pub id: String,
    /// The kernel that holds it.
    pub entry: String,
    /// The source line that the instruction came from.
    pub source: String,
    /// The instruction as it was.
    pub original: String,
    /// What replaced it; empty if it was removed.
    pub mutated: String,
    /// What came of it.
    pub fate: Fate,
    /// The case that caught it.
    pub case: Option<String>,
    /// Whether any output differed from the original kernel's.
    pub changed_output: bool,
}

impl MutantResult {
    fn module(&self) -> &str {
        self.id.split(':').next().unwrap_or_default()
    }
}

/// Everything that one `ptx mutate` found.
#[derive(Clone, Debug, Serialize)]
pub struct MutantsReport {
    /// `dsconform-mutants-1`.
    pub format: String,
    /// It fails if less than 95% were caught.
    pub verdict: Verdict,
    /// The seed of the sample and of the inputs.
    pub seed: u64,
    /// The mutants that were tried.
    pub mutants: Vec<MutantResult>,
}

impl MutantsReport {
    /// A report of these mutants.
    pub fn new(seed: u64, mutants: Vec<MutantResult>) -> Self {
        let mut report =
            Self { format: "dsconform-mutants-1".to_owned(), verdict: Verdict::Pass, seed, mutants };
        report.verdict = match report.score() {
            (_, 0) => Verdict::Inconclusive,
            (caught, counted) if (caught as f64) < TARGET * counted as f64 => Verdict::Fail,
            _ => Verdict::Pass,
        };
        report
    }

    /// How many were caught, and how many count.
    fn score(&self) -> (usize, usize) {
        let count =
            |fates: &[Fate]| self.mutants.iter().filter(|mutant| fates.contains(&mutant.fate)).count();
        let caught = count(&[Fate::Judged, Fate::Sanitized, Fate::Crashed]);
        (caught, caught + count(&[Fate::Survived]))
    }
}

impl Display for MutantsReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for mutant in self.mutants.iter().filter(|mutant| mutant.fate == Fate::Survived) {
            let MutantResult { id, entry, source, original, mutated, .. } = mutant;
            let effect = if mutant.changed_output { "within budget" } else { "same outputs" };
            writeln!(
                f,
                "SURVIVED {id} in {entry}, from {source} ({effect})\n    - {original}\n    + {mutated}"
            )?;
        }
        let fates =
            [Fate::Judged, Fate::Sanitized, Fate::Crashed, Fate::Survived, Fate::Equivalent, Fate::Invalid];
        let header = fates.map(|fate| format!("{:>12}", format!("{fate:?}").to_lowercase()));
        writeln!(f, "{:16}{}", "module", header.concat())?;
        let modules = distinct(self.mutants.iter().map(MutantResult::module));
        for module in modules.into_iter().map(Some).chain([None]) {
            let own =
                || self.mutants.iter().filter(|mutant| module.is_none_or(|name| mutant.module() == name));
            let counts =
                fates.map(|fate| format!("{:12}", own().filter(|mutant| mutant.fate == fate).count()));
            writeln!(f, "{:16}{}", module.unwrap_or("all"), counts.concat())?;
        }
        let (caught, counted) = self.score();
        let percent = 100.0 * caught as f64 / counted.max(1) as f64;
        write!(
            f,
            "{}: {caught} of {counted} mutants caught, {percent:.1}% (seed {})",
            self.verdict, self.seed
        )
    }
}
