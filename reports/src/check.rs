//! The record of one `check`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Coverage, Explanation, HeatMap, Verdict};

/// Everything that one `check` found.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CheckReport {
    /// [`Self::FORMAT`].
    pub format: String,
    /// The release that ran the check.
    pub version: String,
    /// The worst verdict of the cases and of `problems`.
    pub verdict: Verdict,
    /// The seed of the inputs.
    pub seed: u64,
    /// A hash of the cases of all shards, and of how they are run. Shards of one job have the same.
    #[serde(default)]
    pub selection: String,
    /// The shards of that selection that this holds.
    #[serde(default)]
    pub shards: Shards,
    /// The cases that ran.
    pub cases: Vec<CaseResult>,
    /// The cases that a backend does not support.
    pub skipped: Vec<Skipped>,
    /// What is wrong with the run as a whole, such as a required case that did not run.
    pub problems: Vec<String>,
    /// How far the GPU and the emulator are apart, for each operation that ran on both.
    #[serde(default)]
    pub distances: Vec<Distance>,
    /// Where each candidate ran and what it declared, and what its failures have in common.
    #[serde(default)]
    pub notes: Vec<String>,
    /// For each kernel, the domain that it passed on and what was not judged.
    #[serde(default)]
    pub coverage: Vec<Coverage>,
    /// How long each case took to run and to judge, by backend and name. It is apart from `cases`, which a seed decides.
    #[serde(default)]
    pub seconds: BTreeMap<String, BTreeMap<String, f64>>,
}

impl CheckReport {
    /// The name and version of this format.
    pub const FORMAT: &str = "dsconform-check-1";

    /// A report of these cases.
    pub fn new(seed: u64, cases: Vec<CaseResult>, skipped: Vec<Skipped>) -> Self {
        Self {
            format: Self::FORMAT.to_owned(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            verdict: cases.iter().map(|case| case.verdict).max().unwrap_or_default(),
            seed,
            cases,
            skipped,
            ..Self::default()
        }
    }

    /// Adds a problem, after which the verdict is at best `verdict`.
    pub fn add_problem(&mut self, verdict: Verdict, message: String) {
        self.verdict = self.verdict.max(verdict);
        self.problems.push(message);
    }
}

/// Some of the parts that a selection is split into.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shards {
    /// Their numbers, from 1.
    pub numbers: Vec<usize>,
    /// How many parts there are.
    pub count: usize,
}

impl Default for Shards {
    fn default() -> Self {
        Self { numbers: vec![1], count: 1 }
    }
}

/// One case on one backend.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CaseResult {
    /// The case, starting with its area.
    pub name: String,
    /// What was judged: `golden`, `reference`, `emulator`, `gpu`, `cpu`, `torch`, `candle`, `ggml` or `candidate`.
    pub backend: String,
    /// The verdict.
    pub verdict: Verdict,
    /// The sizes and features of a generated case, as `--shape` takes them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shape: Option<String>,
    /// How close the values were, if it came to comparing them.
    #[serde(flatten)]
    pub measure: Option<Measure>,
    /// Why the case did not pass, or why its failure was expected.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// The worst element of the first stage that failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub breach: Option<Breach>,
    /// Why it failed, for the first few failures of each kernel.
    #[serde(flatten)]
    pub explanation: Explanation,
    /// The file that holds a small case with the same failure.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub saved: Option<String>,
    /// A command that runs this case alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replay: Option<String>,
    /// Whether the case passes because it failed as it was known to.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub expected_failure: bool,
}

impl CaseResult {
    /// A result with nothing but its verdict.
    pub fn new(name: &str, backend: &str, verdict: Verdict) -> Self {
        Self { name: name.to_owned(), backend: backend.to_owned(), verdict, ..Self::default() }
    }
}

/// The size of a case's error, over its finite values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Measure {
    /// The largest share of any budget that was used. Above 1 fails.
    pub budget_used: f64,
    /// The largest L2 error of a row, relative to the row.
    pub relative_error: f64,
    /// The root mean square of a stage's errors, in units of what rounding should cost. It tracks drift.
    #[serde(default)]
    pub typical_error: f64,
}

impl Measure {
    /// The worse of two, figure by figure.
    pub fn max(self, other: Self) -> Self {
        Self {
            budget_used: self.budget_used.max(other.budget_used),
            relative_error: self.relative_error.max(other.relative_error),
            typical_error: self.typical_error.max(other.typical_error),
        }
    }
}

/// Where and how a value exceeded its budget. In JSON, NaN and infinities are the strings `NaN`, `inf` and `-inf`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Breach {
    /// The output or stage.
    pub stage: String,
    /// The index of the element.
    pub element: Vec<usize>,
    /// The reference's value.
    #[serde(with = "any_number")]
    pub expected: f64,
    /// The candidate's value.
    #[serde(with = "any_number")]
    pub got: f64,
    /// The rule that it violated.
    pub test: String,
    /// What that rule measured.
    #[serde(with = "any_number")]
    pub error: f64,
    /// The most that the rule allows.
    #[serde(with = "any_number")]
    pub budget: f64,
    /// The errors of the whole stage, unless it is a top-k selection.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub heat_map: Option<HeatMap>,
    /// A sentence that names the autotuner's configuration. It becomes the case's message.
    #[serde(skip)]
    pub tuning: Option<String>,
}

/// A case that did not run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Skipped {
    /// The case.
    pub name: String,
    /// The backend that does not support it.
    pub backend: String,
    /// Why.
    pub reason: String,
}

/// How far apart the outputs of two backends are, over the cases of one operation.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Distance {
    /// The operation.
    pub op: String,
    /// The two backends.
    pub backends: [String; 2],
    /// The cases that both finished.
    pub cases: usize,
    /// The output elements of those cases.
    pub elements: usize,
    /// How many of them have the same bits.
    pub equal_elements: usize,
    /// The largest L2 difference of a row, relative to the row.
    #[serde(with = "any_number")]
    pub relative_difference: f64,
    /// The case with that row, unless nothing differs.
    pub worst_case: Option<String>,
}

impl Distance {
    /// The distance over no cases.
    pub fn new(op: &str, backends: [&str; 2]) -> Self {
        Self { op: op.to_owned(), backends: backends.map(str::to_owned), ..Self::default() }
    }
}

/// Numbers that JSON lacks, as strings.
mod any_number {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    pub fn serialize<S: Serializer>(value: &f64, serializer: S) -> Result<S::Ok, S::Error> {
        if value.is_finite() { serializer.serialize_f64(*value) } else { serializer.collect_str(value) }
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
        let value = serde_json::Value::deserialize(deserializer)?;
        let number = value.as_f64().or_else(|| value.as_str()?.parse().ok());
        number.ok_or_else(|| D::Error::custom(format!("{value} is not a number")))
    }
}
