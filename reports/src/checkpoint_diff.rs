//! The record of one `diff` of two checkpoints.

use serde::{Deserialize, Serialize};

use crate::{Remarks, Verdict};

/// Everything that a comparison of two checkpoints found.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CheckpointDiffReport {
    /// [`Self::FORMAT`].
    pub format: String,
    /// The release that made the record.
    pub version: String,
    /// Fails if there is any problem, and is inconclusive if calibrated scales differ.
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
    /// The relative error between correct copies of normal weights in these formats.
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
        let sources = sources.map(str::to_owned);
        Self { format, version, verdict: remarks.verdict(), sources, groups, remarks }
    }
}
