//! What a config says about quantisation. The headers decide each tensor's format; this fills in what they cannot.

use serde_json::Value;

use crate::CheckpointError;
use crate::config::number;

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

/// A config's quantisation section.
#[derive(Clone, Debug, Default)]
pub(crate) struct Declared {
    /// The rows and columns of an FP8 block.
    pub block: Option<[usize; 2]>,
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
}

impl Declared {
    pub fn new(section: Option<&Value>) -> Self {
        let Some(section) = section else { return Self::default() };
        let text = |key: &str| section[key].as_str().map(str::to_lowercase);
        let groups = section["config_groups"].as_object().into_iter().flat_map(|groups| groups.values());
        let schemes: Vec<&Value> = groups.map(|group| &group["weights"]).collect();
        let block =
            schemes.iter().map(|scheme| &scheme["block_structure"]).chain([&section["weight_block_size"]]);

        let method = text("quant_method");
        let algorithm = text("quant_algo");
        let foreign_method =
            method.clone().filter(|method| !KNOWN_METHODS.iter().any(|known| method.starts_with(known)));
        let foreign_algorithm = algorithm.clone().filter(|name| name.contains("int") || name.contains("awq"));
        let integers = schemes.iter().find(|scheme| scheme["type"] == "int");
        let integers = integers.map(|scheme| format!("compressed-tensors INT{}", scheme["num_bits"]));
        Self {
            block: block.filter_map(block_size).next(),
            power_of_two: text("scale_fmt").is_some_and(|format| format == "ue8m0"),
            refused: foreign_method.or(foreign_algorithm).map(|name| format!("`{name}`")).or(integers),
            method: method.or(algorithm.clone()),
            expert_dtype: text("expert_dtype"),
            algorithm: text("moe_quant_algo").or(algorithm),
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
            self.block.map(|[rows, columns]| format!("blocks of {rows}x{columns}")),
            self.power_of_two.then(|| "ue8m0 scales".to_owned()),
            self.expert_dtype.as_ref().map(|dtype| format!("{dtype} experts")),
        ];
        words.into_iter().flatten().reduce(|text, word| format!("{text}, {word}"))
    }
}

fn block_size(value: &Value) -> Option<[usize; 2]> {
    let [rows, columns] = value.as_array()?.as_slice() else { return None };
    let side = |side| number(side).filter(|side| (1.0..1e9).contains(side)).map(|side| side as usize);
    Some([side(rows)?, side(columns)?])
}

/// Why a checkpoint that is quantised with `name` cannot be read.
pub(crate) fn refusal(name: &str) -> String {
    format!(
        "{name} quantisation is not supported; weights must be F32, BF16, F16, FP8 blocks, MXFP4 or NVFP4"
    )
}
