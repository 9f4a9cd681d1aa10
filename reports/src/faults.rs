//! The record of one `faults`: which injected faults the gate caught, beside what the usual tolerances would have.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{Diagnosis, Verdict};

/// Everything that one `faults` found.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FaultsReport {
    /// [`Self::FORMAT`].
    pub format: String,
    /// It fails if a fault survived.
    pub verdict: Verdict,
    /// The seed of the inputs.
    pub seed: u64,
    /// The faults that were injected.
    pub faults: Vec<FaultResult>,
    /// How long each one's trials took, by its id.
    #[serde(default)]
    pub seconds: BTreeMap<String, f64>,
}

impl FaultsReport {
    /// The name and version of this format.
    pub const FORMAT: &str = "dsconform-faults-1";

    /// A report of these faults.
    pub fn new(seed: u64, faults: Vec<FaultResult>) -> Self {
        let verdict = faults.iter().map(FaultResult::verdict).max().unwrap_or(Verdict::Inconclusive);
        Self { format: Self::FORMAT.to_owned(), verdict, seed, faults, seconds: BTreeMap::new() }
    }

    fn trials(&self) -> impl Iterator<Item = &FaultTrial> {
        self.faults.iter().flat_map(|fault| &fault.trials)
    }

    pub(crate) fn dtypes(&self) -> Vec<&str> {
        self.trials().map(|trial| trial.dtype.as_str()).unique().collect_vec()
    }

    /// How many faults our gate and each of the usual rules catch, in each of [`Self::dtypes`].
    pub(crate) fn scores(&self) -> Vec<(&'static str, Vec<usize>)> {
        let catches = |rule: usize, trial: &FaultTrial| match rule {
            0 => trial.catch.is_some(),
            _ => trial.usual_rules.all()[rule - 1] == RuleOutcome::Caught,
        };
        let count =
            |rule, dtype| self.trials().filter(|trial| trial.dtype == dtype && catches(rule, trial)).count();
        let rules =
            ["dsconform", "assert_close", "atol = rtol = 1e-2", "cosine similarity"].into_iter().enumerate();
        rules
            .map(|(rule, name)| (name, self.dtypes().into_iter().map(|dtype| count(rule, dtype)).collect()))
            .collect()
    }

    pub(crate) fn tally(&self) -> String {
        let count = |test: fn(&FaultResult) -> bool| self.faults.iter().filter(|fault| test(fault)).count();
        let caught = count(|fault| fault.caught);
        let named = count(FaultResult::is_named_first);
        format!("{caught} of {} faults caught, {named} named first (seed {})", self.faults.len(), self.seed)
    }
}

/// One fault.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FaultResult {
    /// Its id.
    pub id: String,
    /// Whether it was caught in `dtype`.
    pub caught: bool,
    /// One sentence.
    pub summary: String,
    /// What to change.
    pub fix: String,
    /// Where it was reported or seen. A synthetic fault has no source.
    pub sources: Vec<String>,
    /// The operation that it was injected in.
    pub op: String,
    /// The type in which it must be caught.
    pub dtype: String,
    /// Why that is not bfloat16.
    pub reason: Option<String>,
    /// What the diagnosis of that catch named, best first.
    pub diagnosed_as: Vec<String>,
    /// One for each type.
    pub trials: Vec<FaultTrial>,
}

impl FaultResult {
    /// A fault that has not been tried yet.
    pub fn new(fault: Diagnosis, op: &str, dtype: &str) -> Self {
        let Diagnosis { fault: id, summary, fix, sources } = fault;
        let op = op.to_owned();
        let dtype = dtype.to_owned();
        Self {
            id,
            caught: false,
            summary,
            fix,
            sources,
            op,
            dtype,
            reason: None,
            diagnosed_as: Vec::new(),
            trials: Vec::new(),
        }
    }

    pub(crate) fn verdict(&self) -> Verdict {
        if self.caught { Verdict::Pass } else { Verdict::Fail }
    }

    /// That in the type in which it must be caught.
    pub(crate) fn required_trial(&self) -> Option<&FaultTrial> {
        self.trials.iter().find(|trial| trial.dtype == self.dtype)
    }

    pub(crate) fn is_named_first(&self) -> bool {
        self.diagnosed_as.first() == Some(&self.id)
    }
}

/// One fault in one type.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FaultTrial {
    /// The activation type.
    pub dtype: String,
    /// A case that caught it.
    pub catch: Option<Catch>,
    /// What plain inputs and fixed tolerances made of it.
    pub usual_rules: UsualRules,
}

/// A case that a fault fails.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Catch {
    /// The case.
    pub case: String,
    /// The error as a multiple of its budget. A NaN, a malformed choice and a stray write have none.
    pub margin: Option<f64>,
    /// The rule that it broke.
    pub test: String,
}

/// What one of the usual rules does, from worst to best.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RuleOutcome {
    /// It fails sound code on every output, so it could not be used.
    #[default]
    Unusable,
    /// The fault passes.
    Missed,
    /// The fault fails on an output where sound code passes.
    Caught,
}

impl RuleOutcome {
    pub(crate) fn name(self) -> &'static str {
        ["unusable", "missed", "caught"][self as usize]
    }

    /// The outcome on one output.
    pub fn of(passes_sound: bool, passes_faulty: bool) -> Self {
        match (passes_sound, passes_faulty) {
            (false, _) => Self::Unusable,
            (true, true) => Self::Missed,
            (true, false) => Self::Caught,
        }
    }
}

/// The three usual rules.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct UsualRules {
    /// The defaults of `torch.testing.assert_close`.
    pub assert_close: RuleOutcome,
    /// `atol = rtol = 1e-2`.
    pub one_percent: RuleOutcome,
    /// Cosine similarity.
    pub cosine: RuleOutcome,
}

impl UsualRules {
    /// The better of two, rule by rule.
    pub fn best(self, other: Self) -> Self {
        Self {
            assert_close: self.assert_close.max(other.assert_close),
            one_percent: self.one_percent.max(other.one_percent),
            cosine: self.cosine.max(other.cosine),
        }
    }

    pub(crate) fn all(self) -> [RuleOutcome; 3] {
        [self.assert_close, self.one_percent, self.cosine]
    }
}
