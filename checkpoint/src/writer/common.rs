//! What the writers of small and of full-size checkpoints share.

use std::fmt::Display;
use std::path::Path;

use dsconform_reference::{ModelSettings, PublishedWeights};
use dsconform_tensor::write_atomically;
use serde_json::{Value, json};

use super::encoding::is_fp4;
use crate::error::{CheckpointError, Result};
use crate::formats::{Fp8, Nvfp4};
use crate::{WeightFormat, parse_config};

/// NVFP4's input scale for activations of up to 16: their bound over the largest code and the largest block scale.
pub(super) const UNCALIBRATED_INPUT_SCALE: f64 = 16.0 / (6.0 * 448.0);

pub(super) fn write_config(
    folder: &Path,
    text: &str,
    [format, experts]: [WeightFormat; 2],
) -> Result<ModelSettings> {
    let settings = parse_config(text).map_err(|error| unwritable(folder, error))?;
    let mut config: serde_json::Map<String, Value> =
        serde_json::from_str(text).map_err(|error| unwritable(folder, error))?;
    config.remove("quantization_config");
    config.remove("expert_dtype");
    if settings.family.weights == PublishedWeights::Fp4Experts && matches!(format, WeightFormat::Fp8(_)) {
        config.insert("expert_dtype".to_owned(), if is_fp4(experts) { "fp4" } else { "fp8" }.into());
    }
    let section = match format {
        WeightFormat::Plain(_) => None,
        WeightFormat::Fp8(Fp8 { block, power_of_two }) => Some(json!({
            "quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block,
            "scale_fmt": power_of_two.then_some("ue8m0"),
        })),
        WeightFormat::Mxfp4 => Some(json!({"quant_method": "mxfp4"})),
        WeightFormat::Nvfp4(Nvfp4 { group, .. }) => {
            let algorithm = if group == 32 { "W4A8_NVFP4_FP8" } else { "NVFP4" };
            Some(json!({"quant_method": "modelopt", "quant_algo": algorithm, "group_size": group}))
        }
        _ => return Err(unwritable(folder, format_args!("{format} is read, but not written"))),
    };
    config.extend(section.map(|section| ("quantization_config".to_owned(), section)));
    let text = format!("{:#}\n", Value::Object(config));
    std::fs::create_dir_all(folder)
        .and_then(|()| write_atomically(&folder.join("config.json"), text.as_bytes()))
        .map_err(|error| unwritable(folder, error))?;
    if let Some(engram) = settings.layers.iter().find_map(|layer| layer.engram.as_ref()) {
        let tokenizer = tokenizer(settings.vocabulary, engram.hash.classes).to_string();
        write_atomically(&folder.join("tokenizer.json"), tokenizer.as_bytes())
            .map_err(|error| unwritable(folder, error))?;
    }
    Ok(settings)
}

/// A tokenizer in which token `id` has the class `id % classes`, as in seeded weights.
fn tokenizer(vocabulary: usize, classes: usize) -> Value {
    let word = |id: usize| (format!("t{}{}", id % classes, " ".repeat(id / classes)), json!(id));
    let words = serde_json::Map::from_iter((0..vocabulary).map(word));
    json!({"version": "1.0", "added_tokens": [], "model": {"type": "WordLevel", "vocab": words, "unk_token": "t0"}})
}

pub(super) fn unwritable(folder: &Path, cause: impl Display) -> CheckpointError {
    CheckpointError::unusable(folder.display(), format_args!("cannot write the checkpoint: {cause}"))
}
