//! The record of one `diff` of two checkpoints, and its text.

use std::fmt::{self, Display, Formatter};

use serde::{Deserialize, Serialize};

use crate::{Remarks, Verdict};

/// Everything that a comparison of two checkpoints found.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CheckpointDiffReport {
    /// [`Self::FORMAT`].
    pub format: String,
    /// The release that made the record.
    pub version: String,
    /// Fails if there is any problem.
    pub verdict: Verdict,
    /// The two checkpoints, as they were named.
    pub sources: [String; 2],
    /// The weights that both have.
    pub groups: Vec<FormatPair>,
    /// What was found.
    #[serde(flatten)]
    pub remarks: Remarks,
}

/// How the weights in one pair of formats agree.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FormatPair {
    /// Their format in each checkpoint.
    pub formats: [String; 2],
    /// How many were compared.
    pub weights: usize,
    /// How many have the very same values.
    pub equal: usize,
    /// How many differ by more than the formats allow.
    pub failed: usize,
    /// The relative error between honest copies of normal weights in these formats.
    pub usual_error: f64,
    /// The largest finite relative error of a weight.
    pub worst_error: f64,
    /// The weight that has it.
    pub worst_weight: Option<String>,
}

impl CheckpointDiffReport {
    /// The name and version of this format.
    pub const FORMAT: &str = "dsconform-checkpoint-diff-1";

    /// A report with the verdict that `remarks` call for.
    pub fn new(sources: [&str; 2], groups: Vec<FormatPair>, remarks: Remarks) -> Self {
        let format = Self::FORMAT.to_owned();
        let version = env!("CARGO_PKG_VERSION").to_owned();
        Self {
            format,
            version,
            verdict: remarks.verdict(),
            sources: sources.map(str::to_owned),
            groups,
            remarks,
        }
    }
}

impl Display for CheckpointDiffReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:19}{:19}weights   equal  failed  usual error  worst error", "first", "second")?;
        for FormatPair { formats: [a, b], weights, equal, failed, usual_error, worst_error, worst_weight } in
            &self.groups
        {
            let worst = worst_weight
                .as_ref()
                .map_or("0".to_owned(), |name| format!("{worst_error:.2e} in {}", name.escape_debug()));
            let usual = if *usual_error > 0.0 { format!("{usual_error:.2e}") } else { "0".to_owned() };
            writeln!(f, "{a:19}{b:19}{weights:7}{equal:8}{failed:8}  {usual:13}{worst}")?;
        }
        let are_equal = self.groups.iter().all(|group| group.equal == group.weights);
        self.remarks.conclude(
            f,
            if are_equal {
                "the settings and weights are equal"
            } else {
                "the settings are equal, and rounding explains every difference of the weights"
            },
        )
    }
}
