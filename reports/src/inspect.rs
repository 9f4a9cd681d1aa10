//! The record of one `inspect`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Verdict;

/// Everything that one `inspect` found.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InspectReport {
    /// [`Self::FORMAT`].
    pub format: String,
    /// The release that made the record.
    pub version: String,
    /// Fails if there is any problem.
    pub verdict: Verdict,
    /// The checkpoint or config, as it was named.
    pub source: String,
    /// What the config resolves to.
    pub model: ModelSummary,
    /// What the files hold. Null for a config alone, and if no weights could be listed.
    pub weights: Option<WeightSummary>,
    /// What was found.
    #[serde(flatten)]
    pub remarks: Remarks,
}

impl InspectReport {
    /// The name and version of this format.
    pub const FORMAT: &str = "dsconform-inspect-1";

    /// A report with the verdict that `remarks` call for.
    pub fn new(source: &str, model: ModelSummary, weights: Option<WeightSummary>, remarks: Remarks) -> Self {
        let format = Self::FORMAT.to_owned();
        let version = env!("CARGO_PKG_VERSION").to_owned();
        let source = source.to_owned();
        Self { format, version, verdict: remarks.verdict(), source, model, weights, remarks }
    }
}

/// A model's settings.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModelSummary {
    /// `V1`, `V2`, `V3`, `V3.2` or `V4`.
    pub family: String,
    /// The number of main layers.
    pub layers: usize,
    /// The width of the residual stream.
    pub hidden_size: usize,
    /// The number of token ids.
    pub vocab_size: usize,
    /// The factor of the first layer's attention logits.
    pub softmax_scale: f64,
    /// The number of residual streams.
    pub streams: usize,
    /// The parameters of the main model.
    pub parameters: u64,
    /// The parameters that one token activates.
    pub active_parameters: u64,
    /// The parameters of the prediction modules that the config declares.
    pub prediction_parameters: u64,
    /// The quantisation that the config declares.
    pub quantization: Option<String>,
    /// The layers, part by part.
    pub layer_kinds: Vec<LayerKind>,
}

/// One way in which some layers are set up.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LayerKind {
    /// `attention`, `rotation`, `feed-forward` or `routing`.
    pub part: String,
    /// Its settings.
    pub description: String,
    /// The layers that have them.
    pub layers: Vec<usize>,
}

/// The readable part of a checkpoint's files.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WeightSummary {
    /// The number of files.
    pub shards: usize,
    /// The number of tensors, scales included.
    pub tensors: usize,
    /// The size of their data.
    pub bytes: u64,
    /// The number of parameters in each format.
    pub formats: BTreeMap<String, u64>,
    /// Whether the values were read too.
    pub scanned: bool,
}

/// Messages about one checkpoint or two.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Remarks {
    /// Defects.
    pub problems: Vec<Remark>,
    /// What deserves a look, but occurs in correct checkpoints too.
    pub warnings: Vec<Remark>,
    /// What was assumed or ignored.
    pub notes: Vec<Remark>,
}

/// One message.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Remark {
    /// The file and the cause.
    pub message: String,
}

impl Remarks {
    pub(crate) fn verdict(&self) -> Verdict {
        if self.problems.is_empty() { Verdict::Pass } else { Verdict::Fail }
    }
}
