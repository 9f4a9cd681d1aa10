//! The record of one `ptx mutate`: what the gate made of small changes to the kernels' PTX.

use serde::Serialize;

use crate::Verdict;

/// The share of mutants that must be caught.
const TARGET: f64 = 0.95;

/// What came of a mutant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Fate {
    /// The judge rejected its values, or it wrote where it must not.
    Judged,
    /// A sanitizer found a race or an uninitialised read, which a GPU would let pass.
    Sanitized,
    /// It went out of bounds, trapped or never ended.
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
    pub(crate) fn score(&self) -> (usize, usize) {
        let count =
            |fates: &[Fate]| self.mutants.iter().filter(|mutant| fates.contains(&mutant.fate)).count();
        let caught = count(&[Fate::Judged, Fate::Sanitized, Fate::Crashed]);
        (caught, caught + count(&[Fate::Survived]))
    }
}
