//! Writes checkpoints for tests and benchmarks, in the layouts and formats that are read.

mod plan;
mod quantize;
mod shards;
mod synthetic;

use std::fmt::Display;
use std::io::Write;
use std::path::Path;

use dsconform_reference::math::values;
use dsconform_reference::{ModelSettings, Weights, weight_specs};
use dsconform_tensor::write_atomically;
use serde_json::{Value, json};

use crate::error::{CheckpointError, Result};
use crate::layout::rows_and_columns;
use crate::names::Part;
use crate::{WeightFormat, parse_config};
use plan::{Unit, plan};
pub(crate) use quantize::round_trip;
use quantize::{Quantized, encode};
pub use synthetic::write_synthetic;

/// NVFP4's input scale for activations of up to 16: their bound over the largest code and the largest block scale.
const UNCALIBRATED_INPUT_SCALE: f64 = 16.0 / (6.0 * 448.0);

/// How tensors are named and grouped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Naming {
    /// As on the model hub.
    Published,
    /// As in DeepSeek's own inference code.
    Native,
    /// With each layer's experts in two tensors, as transformers holds them.
    Stacked,
    /// With stacked experts and every fused matrix of vLLM.
    Fused,
}

/// The form of a checkpoint.
#[derive(Clone, Debug)]
pub struct WriteOptions {
    /// The names.
    pub naming: Naming,
    /// FP8 applies to the matrices that published checkpoints quantise, and FP4 to the feed-forward ones. The rest
    /// is then bfloat16. Float32 tensors stay so.
    pub format: WeightFormat,
    /// The most data in a shard. A checkpoint that fits in one has no index.
    pub shard_bytes: usize,
    /// Whether the prediction modules are stored.
    pub prediction_modules: bool,
}

impl Default for WriteOptions {
    fn default() -> Self {
        Self {
            naming: Naming::Published,
            format: WeightFormat::BF16,
            shard_bytes: usize::MAX,
            prediction_modules: true,
        }
    }
}

/// Writes a small model, which must fit in memory. The config gains the section that declares the format.
pub fn write(folder: &Path, config_text: &str, weights: &dyn Weights, options: &WriteOptions) -> Result<()> {
    let settings = write_config(folder, config_text, options.format)?;
    let mut specs = weight_specs(&settings);
    specs.retain(|spec| options.prediction_modules || !spec.name.starts_with("mtp."));
    let units = plan(&settings, &specs, options.naming, options.format);
    let mut data = Vec::new();
    for unit in &units {
        data.extend(contents(unit, weights).map_err(|error| unwritable(folder, error))?);
    }
    let tensors: Vec<_> = units.iter().flat_map(|unit| &unit.tensors).collect();
    shards::write_shards(folder, &tensors, options.shard_bytes, |number, file| file.write_all(&data[number]))
        .map_err(|error| unwritable(folder, error))
}

/// The bytes of each of the unit's tensors.
fn contents(unit: &Unit, weights: &dyn Weights) -> dsconform_reference::Result<Vec<Vec<u8>>> {
    let mut contents = vec![Vec::new(); unit.tensors.len()];
    for members in &unit.slices {
        let mut exact = Vec::new();
        let columns = rows_and_columns(&members[0].shape).1;
        for member in members {
            exact.extend(values(&weights.tensor(&member.name)?.reshape(member.shape.as_slice())?)?);
        }
        let quantized = unit.format.block().map(|block| Quantized::new(&exact, columns, unit.format, block));
        for (tensor, bytes) in unit.tensors.iter().zip(&mut contents) {
            bytes.extend(match (&quantized, tensor.part) {
                (None, _) => encode(tensor.dtype, &exact),
                (Some(quantized), Part::Values) => quantized.bytes(columns, unit.format),
                (Some(quantized), Part::Scales) => encode(tensor.dtype, &quantized.scales),
                (Some(quantized), Part::GlobalFactor) => encode(tensor.dtype, &[quantized.global]),
                (Some(_), _) => encode(tensor.dtype, &[UNCALIBRATED_INPUT_SCALE]),
            });
        }
    }
    Ok(contents)
}

fn write_config(folder: &Path, text: &str, format: WeightFormat) -> Result<ModelSettings> {
    let settings = parse_config(text).map_err(|error| unwritable(folder, error))?;
    let mut config: serde_json::Map<String, Value> =
        serde_json::from_str(text).map_err(|error| unwritable(folder, error))?;
    config.remove("quantization_config");
    let section = match format {
        WeightFormat::Plain(_) => None,
        WeightFormat::Fp8 { block, power_of_two } => Some(json!({
            "quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block,
            "scale_fmt": power_of_two.then_some("ue8m0"),
        })),
        WeightFormat::Mxfp4 => Some(json!({"quant_method": "mxfp4"})),
        WeightFormat::Nvfp4 { .. } => {
            Some(json!({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}))
        }
    };
    config.extend(section.map(|section| ("quantization_config".to_owned(), section)));
    let text = format!("{:#}\n", Value::Object(config));
    std::fs::create_dir_all(folder)
        .and_then(|()| write_atomically(&folder.join("config.json"), text.as_bytes()))
        .map_err(|error| unwritable(folder, error))?;
    Ok(settings)
}

fn unwritable(folder: &Path, cause: impl Display) -> CheckpointError {
    CheckpointError::unusable(folder.display(), format_args!("cannot write the checkpoint: {cause}"))
}
