//! What a config says about quantisation. The headers decide each tensor's format; this fills in what they cannot.

use std::collections::BTreeSet;
use std::fmt;

use serde_json::Value;

use crate::config::number;
use crate::error::CheckpointError;
use crate::matrix::WHOLE;

pub(crate) const PER_TENSOR: [usize; 2] = [WHOLE; 2];
pub(crate) const PER_CHANNEL: [usize; 2] = [1, WHOLE];
pub(crate) const USUAL_BLOCK: [usize; 2] = [128, 128];

/// The methods whose weights are all integers.
const INTEGER_METHODS: &[&str] = &["gptq", "awq", "auto-round", "auto_round"];
/// Their layouts, in any of the keys that name one.
const INTEGER_LAYOUTS: &[&str] =
    &["gptq", "gptq_v2", "gemm", "int32", "auto_round:auto_gptq", "auto_round:auto_awq"];
const LAYOUT_KEYS: [&str; 5] = ["format", "checkpoint_format", "version", "pack_dtype", "packing_format"];

/// The other methods whose formats are read.
const KNOWN_METHODS: &[&str] = &[
    "fp8",
    "deepseek_v4_fp8",
    "mxfp4",
    "mxfp8",
    "nvfp4",
    "modelopt",
    "compressed-tensors",
    "compressed_tensors",
    "mlx",
];

/// The keys under which quantisers list the modules that they left alone.
const EXCLUSION_KEYS: [&str; 4] = ["ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers"];

/// A quantised format, without its details.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Scheme {
    Fp8,
    Mxfp4,
    Nvfp4,
    Integer,
}

/// Integer weights, as a config describes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct IntegerScheme {
    pub bits: usize,
    /// The inputs that share a scale.
    pub group: usize,
    pub is_symmetric: bool,
    /// Whether a group's inputs need not be neighbours.
    pub is_reordered: bool,
    /// What the GEMM's inputs are quantised to.
    pub activations: Option<Scheme>,
}

impl IntegerScheme {
    pub fn new(bits: usize, group: usize) -> Self {
        Self { bits, group, is_symmetric: true, is_reordered: false, activations: None }
    }

    /// The scheme in `own`, which takes the keys that it lacks from the whole `section`.
    fn read(own: &Value, section: &Value) -> Option<Self> {
        let get = |keys: &[&str]| {
            let values =
                [own, section].into_iter().flat_map(|object| keys.iter().map(move |&key| &object[key]));
            Vec::from_iter(values).into_iter().find(|value| !value.is_null()).cloned().unwrap_or_default()
        };
        let has_zero_points = get(&["sym", "symmetric"]) == false || get(&["zero_point"]) == true;
        Some(Self {
            bits: side(&get(&["bits", "num_bits", "w_bit"])).filter(|&bits| bits <= 8)?,
            group: side(&get(&["group_size", "q_group_size"])).unwrap_or(WHOLE),
            is_symmetric: !has_zero_points && section["quant_method"] != "mlx",
            is_reordered: get(&["desc_act"]) == true
                || ["group", "dynamic"].iter().any(|order| own["actorder"] == *order),
            activations: None,
        })
    }

    /// The scheme of one of compressed-tensors' groups.
    fn of_group(group: &Value) -> Option<Self> {
        let weights = Some(&group["weights"]).filter(|weights| weights["type"] == "int")?;
        let activations = group["input_activations"]["type"].as_str();
        let activations = activations.map(|kind| if kind == "int" { Scheme::Integer } else { Scheme::Fp8 });
        Some(Self { activations, ..Self::read(weights, &Value::Null)? })
    }
}

impl Scheme {
    /// The scheme that a method or an algorithm names, such as `modelopt_fp4` or `FP8_PB_WO`.
    fn named(name: &str) -> Option<Self> {
        let words = [("mxfp4", Self::Mxfp4), ("fp4", Self::Nvfp4), ("fp8", Self::Fp8)];
        words.into_iter().find(|(word, _)| name.to_lowercase().contains(word)).map(|(_, scheme)| scheme)
    }

    /// The scheme of the `weights` of one of compressed-tensors' groups.
    fn of_group(weights: &Value, has_w4a8_nvfp4: bool) -> Option<Self> {
        match (number(&weights["num_bits"])?, number(&weights["group_size"])) {
            _ if weights["type"] == "int" => Some(Self::Integer),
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
    /// Whether GPTQ's zero points are stored as they are, and not less 1.
    pub has_exact_zero_points: bool,
    /// Whether the quantiser may have taken a value to another code than the nearest, or clipped it.
    pub moves_weights: bool,
    /// Whether it may have moved scales between neighbouring weights, as AWQ and SmoothQuant do.
    pub moves_scales: bool,
    integers: Vec<IntegerScheme>,
    /// MLX's whole section, which can have settings for each module.
    mlx: Option<Value>,
}

impl Declared {
    pub fn new(section: Option<&Value>) -> Self {
        let Some(section) = section else { return Self::default() };
        let text = |key: &str| section[key].as_str().map(str::to_lowercase);
        let groups = section["config_groups"].as_object().into_iter().flat_map(|groups| groups.values());
        let schemes: Vec<&Value> = groups.map(|group| &group["weights"]).collect();

        let method = text("quant_method");
        let algorithm = text("quant_algo");
        let is_among = |names: &[&str]| {
            method.as_ref().is_some_and(|own| names.iter().any(|name| own.starts_with(name)))
        };
        let (is_integer, is_mlx) = (is_among(INTEGER_METHODS), is_among(&["mlx"]));
        let layouts = Vec::from_iter(LAYOUT_KEYS.into_iter().filter_map(text).filter(|_| is_integer));
        let foreign_layout =
            layouts.iter().find(|layout| !INTEGER_LAYOUTS.contains(&layout.as_str())).cloned();
        let foreign_method =
            method.clone().filter(|_| !is_integer && !is_among(KNOWN_METHODS)).or(foreign_layout);
        let foreign_algorithm =
            algorithm.clone().filter(|name| ["int", "awq", "fp6"].iter().any(|word| name.contains(word)));
        let foreign_group = schemes.iter().find_map(|weights| match number(&weights["num_bits"]) {
            _ if weights["type"] == "int" => match weights["strategy"].as_str() {
                Some("group" | "channel") | None => None,
                Some(strategy) => Some(format!("compressed-tensors' integer `{strategy}`")),
            },
            Some(4.0 | 8.0) | None => None,
            Some(bits) => Some(format!("compressed-tensors FP{bits}")),
        });
        let is_set = |key: &&str| section[key].as_object().is_some_and(|settings| !settings.is_empty());
        let foreign_group = foreign_group
            .or(["transform_config", "rotation"].into_iter().find(is_set).map(|key| format!("`{key}`")));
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
        let exceptions = ["dynamic", "extra_config"].into_iter().filter_map(|key| section[key].as_object());
        let of_modules = [section]
            .into_iter()
            .chain(exceptions.flat_map(|modules| modules.values()))
            .filter(|_| is_integer);
        let integers = of_modules.filter_map(|own| IntegerScheme::read(own, section));
        let integers = Vec::from_iter(integers.chain(groups.clone().filter_map(IntegerScheme::of_group)));
        let picks = ["quantized_layers", "dynamic", "extra_config", "modules_in_block_to_quantize"];
        let has_own_targets = is_mlx
            || picks.iter().any(|key| !section[key].is_null())
            || (!schemes.is_empty() && !groups.into_iter().any(is_linear));
        Self {
            schemes: named
                .chain(schemes.iter().filter_map(|weights| Scheme::of_group(weights, has_w4a8_nvfp4)))
                .chain(is_integer.then_some(Scheme::Integer))
                .collect(),
            has_exact_zero_points: layouts.iter().any(|layout| layout == "gptq_v2"),
            // MLX rounds a power-of-two scale to the nearest, and so clips more than the standard does.
            moves_weights: is_mlx || schemes.iter().any(|weights| !weights["actorder"].is_null()),
            moves_scales: is_among(&["awq"]),
            integers,
            mlx: is_mlx.then(|| section.clone()),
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

    /// Adds what llm-compressor's `recipe.yaml` says, since the config does not name the algorithms.
    pub fn with_recipe(mut self, recipe: &str) -> Self {
        let uses =
            |algorithms: [&str; 2]| algorithms.iter().any(|name| recipe.contains(&format!("{name}Modifier")));
        self.moves_weights |= uses(["GPTQ", "AutoRound"]);
        self.moves_scales |= uses(["AWQ", "SmoothQuant"]);
        self
    }

    /// The integer schemes that the stored `tensor` may have.
    pub fn integer_schemes(&self, tensor: &str) -> Vec<IntegerScheme> {
        let Some(section) = &self.mlx else { return self.integers.clone() };
        Vec::from_iter(IntegerScheme::read(&section[tensor.trim_end_matches(".weight")], section))
    }

    pub fn is_mlx(&self) -> bool {
        self.mlx.is_some()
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
            self.integer_schemes("").first().map(|scheme| format!("{} bits", scheme.bits)),
            self.power_of_two.then(|| "ue8m0 scales".to_owned()),
            self.expert_dtype.as_ref().map(|dtype| format!("{dtype} experts")),
        ];
        words.into_iter().flatten().reduce(|text, word| format!("{text}, {word}"))
    }
}

/// What shares a scale in the `weights` of one of compressed-tensors' groups, if they are FP8.
fn block_of_group(weights: &Value) -> Option<[usize; 2]> {
    match (number(&weights["num_bits"]), weights["strategy"].as_str()) {
        _ if weights["type"] == "int" => None,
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
    format!("{name} quantisation is not supported; docs/checkpoints.md lists the formats that are")
}

/// What shares a scale, in a word.
pub(crate) fn describe_block(block: [usize; 2]) -> String {
    match block {
        PER_TENSOR => "per-tensor".to_owned(),
        PER_CHANNEL => "per-channel".to_owned(),
        [rows, columns] => format!("{rows}x{columns}"),
    }
}
