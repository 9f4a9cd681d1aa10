//! What a config says about quantisation. The headers decide each tensor's format; this fills in what they cannot.

use std::collections::BTreeSet;
use std::fmt;

use serde_json::Value;

use crate::config::number;
use crate::format::{PER_CHANNEL, PER_TENSOR, USUAL_BLOCK, describe_block};
use crate::{CheckpointError, WeightFormat};

/// The methods under which FP8 blocks, MXFP4 and NVFP4 are published.
const KNOWN_METHODS: &[&str] = &[
    "fp8",
    "deepseek_v4_fp8",
    "mxfp4",
    "mxfp8",
    "nvfp4",
    "modelopt",
    "compressed-tensors",
    "compressed_tensors",
];

/// The keys under which quantisers list the modules that they left alone.
const EXCLUSION_KEYS: [&str; 4] = ["ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers"];

/// A quantised format, without its details.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Scheme {
    Fp8,
    Mxfp4,
    Nvfp4,
}

impl Scheme {
    pub fn of(format: WeightFormat) -> Option<Self> {
        match format {
            WeightFormat::Plain(_) => None,
            WeightFormat::Fp8 { .. } => Some(Self::Fp8),
            WeightFormat::Mxfp4 => Some(Self::Mxfp4),
            WeightFormat::Nvfp4 { .. } => Some(Self::Nvfp4),
        }
    }

    /// The scheme that a method or an algorithm names, such as `modelopt_fp4` or `FP8_PB_WO`.
    fn named(name: &str) -> Option<Self> {
        let words = [("mxfp4", Self::Mxfp4), ("fp4", Self::Nvfp4), ("fp8", Self::Fp8)];
        words.into_iter().find(|(word, _)| name.to_lowercase().contains(word)).map(|(_, scheme)| scheme)
    }

    /// The scheme of the `weights` of one of compressed-tensors' groups.
    fn of_group(weights: &Value, has_w4a8_nvfp4: bool) -> Option<Self> {
        match (number(&weights["num_bits"])?, number(&weights["group_size"])) {
            (8.0, _) => Some(Self::Fp8),
            // ModelOpt's W4A8 NVFP4 has groups of 32 too, so its algorithm's name decides.
            (4.0, Some(32.0)) => (!has_w4a8_nvfp4).then_some(Self::Mxfp4),
            _ => Some(Self::Nvfp4),
        }
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&format!("{self:?}").to_uppercase())
    }
}

/// The matrices that a section declares to be quantised, unless it lists them as exceptions.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum Coverage {
    /// The projections of attention and of every MLP.
    Linear,
    /// At least the routed experts.
    Experts,
    /// It picks its own targets.
    #[default]
    Unknown,
}

/// A config's quantisation section.
#[derive(Clone, Debug, Default)]
pub(crate) struct Declared {
    /// The rows and columns of each kind of FP8 block that it names.
    pub blocks: Vec<[usize; 2]>,
    /// Whether it names ModelOpt's NVFP4 with FP8 activations.
    pub has_w4a8_nvfp4: bool,
    /// Whether float32 scales hold powers of two.
    pub power_of_two: bool,
    /// The method's name, if there is a section.
    pub method: Option<String>,
    /// The name of a quantisation that is not supported.
    refused: Option<String>,
    /// What V4 calls the format of its routed experts.
    pub expert_dtype: Option<String>,
    /// ModelOpt's name for the format.
    algorithm: Option<String>,
    /// The formats that it names. It may name none.
    pub schemes: BTreeSet<Scheme>,
    /// The inputs that share one of NVFP4's scales.
    pub group: Option<usize>,
    pub coverage: Coverage,
    /// The modules that are not quantised, as names or patterns.
    pub excluded: Vec<String>,
}

impl Declared {
    pub fn new(section: Option<&Value>) -> Self {
        let Some(section) = section else { return Self::default() };
        let text = |key: &str| section[key].as_str().map(str::to_lowercase);
        let groups = section["config_groups"].as_object().into_iter().flat_map(|groups| groups.values());
        let schemes: Vec<&Value> = groups.map(|group| &group["weights"]).collect();

        let method = text("quant_method");
        let algorithm = text("quant_algo");
        let foreign_method =
            method.clone().filter(|method| !KNOWN_METHODS.iter().any(|known| method.starts_with(known)));
        let foreign_algorithm =
            algorithm.clone().filter(|name| ["int", "awq", "fp6"].iter().any(|word| name.contains(word)));
        let foreign_group = schemes.iter().find_map(|weights| match number(&weights["num_bits"]) {
            _ if weights["type"] == "int" => Some(format!("compressed-tensors INT{}", weights["num_bits"])),
            Some(4.0 | 8.0) | None => None,
            Some(bits) => Some(format!("compressed-tensors FP{bits}")),
        });
        let layers = section["quantized_layers"].as_object().into_iter().flat_map(|layers| layers.values());
        let algorithms = [section].into_iter().chain(layers).map(|section| &section["quant_algo"]);
        let names = algorithms.chain([&section["quant_method"], &section["moe_quant_algo"]]);
        let names = Vec::from_iter(names.filter_map(|name| Some(name.as_str()?.to_lowercase())));
        let named = names.iter().filter_map(|name| Scheme::named(name));
        let has_w4a8_nvfp4 = names.iter().any(|name| name.starts_with("w4a8_nvfp4"));
        let blocks = (schemes.iter().filter_map(|weights| block_of_group(weights)))
            .chain(block_size(&section["weight_block_size"]))
            .chain(names.iter().filter_map(|name| block_named(name)));
        let excluded = EXCLUSION_KEYS.iter().filter_map(|key| section[key].as_array()).flatten();
        let groups = section["config_groups"].as_object().into_iter().flat_map(|groups| groups.values());
        let is_linear =
            |group: &Value| group["targets"].as_array().is_some_and(|all| all.contains(&"Linear".into()));
        let has_own_targets = !section["quantized_layers"].is_null()
            || (!schemes.is_empty() && !groups.into_iter().any(is_linear));
        Self {
            schemes: named
                .chain(schemes.iter().filter_map(|weights| Scheme::of_group(weights, has_w4a8_nvfp4)))
                .collect(),
            group: number(&section["group_size"]).map(|size| size as usize),
            coverage: match method.as_deref() {
                _ if has_own_targets => Coverage::Unknown,
                Some("fp8") => Coverage::Linear,
                _ => Coverage::Experts,
            },
            excluded: excluded.filter_map(|name| Some(name.as_str()?.to_owned())).collect(),
            blocks: blocks.collect(),
            has_w4a8_nvfp4,
            power_of_two: text("scale_fmt").is_some_and(|format| format == "ue8m0"),
            refused: foreign_method.or(foreign_algorithm).map(|name| format!("`{name}`")).or(foreign_group),
            method: method.or(algorithm.clone()),
            expert_dtype: text("expert_dtype"),
            algorithm: text("moe_quant_algo").or(algorithm),
        }
    }

    /// Whether the method is DeepSeek's own.
    pub fn is_fp8(&self) -> bool {
        matches!(self.method.as_deref(), Some("fp8" | "deepseek_v4_fp8"))
    }

    /// The format that vLLM expects of V4's routed experts under DeepSeek's own method.
    pub fn expert_scheme(&self) -> Scheme {
        match (self.expert_dtype.as_deref(), self.algorithm.as_deref()) {
            (Some("fp8"), _) => Scheme::Fp8,
            (_, Some("nvfp4")) => Scheme::Nvfp4,
            _ => Scheme::Mxfp4,
        }
    }

    /// The error for weights under this config, if its quantisation is not supported.
    pub fn refusal(&self, config_file: &str) -> Option<CheckpointError> {
        Some(CheckpointError::unusable(config_file, refusal(self.refused.as_ref()?)))
    }

    /// The section in a few words.
    pub fn describe(&self) -> Option<String> {
        let words = [
            self.method.clone(),
            self.algorithm.clone().filter(|_| self.algorithm != self.method),
            self.blocks.first().map(|&block| match block {
                PER_TENSOR | PER_CHANNEL => describe_block(block),
                _ => format!("blocks of {}", describe_block(block)),
            }),
            self.power_of_two.then(|| "ue8m0 scales".to_owned()),
            self.expert_dtype.as_ref().map(|dtype| format!("{dtype} experts")),
        ];
        words.into_iter().flatten().reduce(|text, word| format!("{text}, {word}"))
    }
}

/// What shares a scale in the `weights` of one of compressed-tensors' groups, if they are FP8.
fn block_of_group(weights: &Value) -> Option<[usize; 2]> {
    match (number(&weights["num_bits"]), weights["strategy"].as_str()) {
        (Some(8.0), Some("tensor")) => Some(PER_TENSOR),
        (Some(8.0), Some("channel")) => Some(PER_CHANNEL),
        (Some(8.0), Some("group")) => Some([1, side(&weights["group_size"])?]),
        _ => block_size(&weights["block_structure"]),
    }
}

/// The same for a method or an algorithm, in lower case.
fn block_named(name: &str) -> Option<[usize; 2]> {
    let words = [("mxfp8", [1, 32]), ("fp8_pb", USUAL_BLOCK), ("fp8_per_channel", PER_CHANNEL)];
    words.into_iter().find(|(word, _)| name.starts_with(word)).map(|(_, block)| block)
}

fn side(value: &Value) -> Option<usize> {
    number(value).filter(|side| (1.0..1e9).contains(side)).map(|side| side as usize)
}

fn block_size(value: &Value) -> Option<[usize; 2]> {
    let [rows, columns] = value.as_array()?.as_slice() else { return None };
    Some([side(rows)?, side(columns)?])
}

/// Why a checkpoint that is quantised with `name` cannot be read.
pub(crate) fn refusal(name: &str) -> String {
    format!("{name} quantisation is not supported; weights must be F32, BF16, F16, FP8, MXFP4 or NVFP4")
}
