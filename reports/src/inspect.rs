//! The record of one `inspect`, and its text.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use serde::{Deserialize, Serialize};

use crate::Verdict;

/// The text lists this many problems; the record has them all.
const PROBLEMS_SHOWN: usize = 30;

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
        Self {
            format,
            version,
            verdict: remarks.verdict(),
            source: source.to_owned(),
            model,
            weights,
            remarks,
        }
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
    /// The same with only as many routed experts as a token uses.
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
    /// What deserves a look, but occurs in sound checkpoints too.
    pub warnings: Vec<Remark>,
    /// What was assumed or left aside.
    pub notes: Vec<Remark>,
}

/// One message.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Remark {
    /// The file and the cause.
    pub message: String,
}

impl Remarks {
    pub(crate) fn verdict(&self) -> Verdict {
        if self.problems.is_empty() { Verdict::Pass } else { Verdict::Fail }
    }

    /// Writes the messages, the gravest last, and then the verdict. `pass` says what a pass has shown.
    pub(crate) fn conclude(&self, f: &mut Formatter<'_>, pass: &str) -> fmt::Result {
        let shown = &self.problems[..self.problems.len().min(PROBLEMS_SHOWN)];
        for (label, remarks) in [("note", &self.notes[..]), ("warning", &self.warnings), ("problem", shown)] {
            for remark in remarks {
                // Tensor names come from the files, and must not steer the terminal.
                write!(f, "\n{label}: {}", remark.message.replace(char::is_control, "\u{fffd}"))?;
            }
            write!(f, "{}", if remarks.is_empty() { "" } else { "\n" })?;
        }
        write!(f, "\n{}: ", self.verdict())?;
        match self.problems.len() {
            0 => write!(f, "{pass}"),
            1 => write!(f, "1 problem"),
            count @ ..=PROBLEMS_SHOWN => write!(f, "{count} problems"),
            count => write!(f, "{count} problems; --json lists those after the first {PROBLEMS_SHOWN}"),
        }
    }
}

impl Display for InspectReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let ModelSummary { family, layers, hidden_size, vocab_size, streams, .. } = &self.model;
        let mut row = |label: &str, text: String| writeln!(f, "{label:14}{text}");
        let streams = if *streams > 1 { format!(" in {streams} streams") } else { String::new() };
        row(
            "model",
            format!("{family}, {layers} layers, hidden size {hidden_size}{streams}, vocabulary {vocab_size}"),
        )?;
        let [total, active, prediction] =
            [self.model.parameters, self.model.active_parameters, self.model.prediction_parameters];
        let prediction = if prediction > 0 {
            format!(", and {} for multi-token prediction", count(prediction))
        } else {
            String::new()
        };
        row("parameters", format!("{}, {} active{prediction}", count(total), count(active)))?;
        let mut previous = "";
        for LayerKind { part, description, layers: own } in &self.model.layer_kinds {
            let which = if own.len() == *layers { String::new() } else { format!("{}: ", layer_list(own)) };
            row(if part == previous { "" } else { part }, format!("{which}{description}"))?;
            previous = part;
        }
        row(
            "quantisation",
            self.model.quantization.as_deref().unwrap_or("none declared").escape_debug().to_string(),
        )?;
        if let Some(WeightSummary { shards, tensors, bytes, formats, .. }) = &self.weights {
            row(
                "files",
                format!(
                    "{tensors} tensors in {shards} shard{}, {}B",
                    if *shards == 1 { "" } else { "s" },
                    scaled(*bytes, "GT")
                ),
            )?;
            let formats: Vec<_> =
                formats.iter().map(|(format, own)| format!("{} in {format}", count(*own))).collect();
            row("formats", if formats.is_empty() { "none readable".to_owned() } else { formats.join(", ") })?;
        }
        let pass = match &self.weights {
            None => "the config resolves; no weights were read",
            Some(WeightSummary { scanned: false, .. }) => {
                "the config, index and headers agree; --scan reads the values too"
            }
            Some(_) => "the config, index and headers agree, and the values are sound",
        };
        self.remarks.conclude(f, pass)
    }
}

/// `671.0 B`.
fn count(number: u64) -> String {
    scaled(number, "BT").trim_end().to_owned()
}

/// A number with a unit of its size. `large` are the units of 10^9 and 10^12.
fn scaled(number: u64, large: &str) -> String {
    let units = "kM".chars().chain(large.chars()).zip([1e3, 1e6, 1e9, 1e12]);
    let unit = units.filter(|&(_, size)| number as f64 >= size).last();
    unit.map_or(format!("{number} "), |(unit, size)| format!("{:.1} {unit}", number as f64 / size))
}

/// `layer 0`, `layers 3-60` or `layers 0-1, 2, 4, ..., 42`.
fn layer_list(layers: &[usize]) -> String {
    let run = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let mut runs: Vec<String> = layers.chunk_by(|a, b| a + 1 == *b).map(run).collect();
    if runs.len() > 4 {
        runs.splice(2..runs.len() - 1, ["...".to_owned()]);
    }
    format!("layer{} {}", if layers.len() == 1 { "" } else { "s" }, runs.join(", "))
}
