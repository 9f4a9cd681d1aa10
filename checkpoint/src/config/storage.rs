//! What a config says about how its weights are stored.

use dsconform_reference::Family;
use dsconform_tensor::DType;
use serde_json::{Value, json};

use super::Object;
use super::dialect::{Normalized, same};
use super::remarks::Remarks;
use super::values::excerpt;

/// Where NVIDIA's ModelOpt keeps its settings.
pub(crate) const SIDECAR: &str = "hf_quant_config.json";

/// Keys at the top of a config that belong with its quantisation.
const LOOSE_KEYS: [&str; 3] = ["scale_fmt", "scale_dtype", "expert_dtype"];

fn is_native_fp8(keys: &Object) -> bool {
    keys.get("dtype").is_some_and(|dtype| dtype == "fp8")
}

/// Whether a `quantization_config` knows nothing of ModelOpt's `algorithm`, as one that is left from the original.
fn is_stale(section: &Value, algorithm: &str) -> bool {
    let text = section.to_string().to_lowercase();
    let algorithm = algorithm.to_lowercase();
    let format = ["nvfp4", "mxfp4", "fp8"].into_iter().find(|format| algorithm.contains(format));
    section["quant_algo"].is_null()
        && !text.contains("modelopt")
        && !text.contains(format.unwrap_or(&algorithm))
}

/// One block with everything that the config and its sidecar say about quantisation.
pub(super) fn quantization(model: &Normalized, sidecar: Option<Object>, remarks: &Remarks) -> Option<Value> {
    let keys = &model.keys;
    // mlx-lm names no method, and goes by its own key even where the original's `quantization_config` is left over.
    if let Some(Value::Object(mlx)) = keys.get("quantization") {
        return Some(Value::Object(
            mlx.clone().into_iter().chain([("quant_method".to_owned(), "mlx".into())]).collect(),
        ));
    }
    let mut block = match keys.get("quantization_config") {
        Some(Value::Object(block)) => block.clone(),
        None | Some(Value::Null) => Object::new(),
        Some(other) => {
            remarks.problem(format!("`quantization_config` is {}, but must be an object", excerpt(other)));
            Object::new()
        }
    };
    let stated = Some(Value::Object(block.clone())).filter(|_| !block.is_empty());
    if block.is_empty() && is_native_fp8(keys) {
        let side = if model.family == Family::V41 { 32 } else { 128 };
        let fp8 = json!({
            "quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [side, side],
        });
        block.extend(fp8.as_object().cloned().unwrap_or_default());
    }
    let mut merge = |place: &str, key: String, value: Value| {
        if !same(block.entry(&key).or_insert(value.clone()), &value) {
            let key = excerpt(&key);
            remarks.problem(format!("`{key}` in {place} differs from `quantization_config`, which is used"));
        }
    };
    for key in LOOSE_KEYS {
        if let Some(value) = keys.get(key).filter(|value| !value.is_null()) {
            merge("the config", key.to_owned(), value.clone());
        }
    }
    if let Some(mut sidecar) = sidecar {
        remarks.note(format!("quantisation settings are read from {SIDECAR}"));
        if let Some(Value::Object(settings)) = sidecar.remove("quantization") {
            sidecar.extend(settings);
        }
        let algorithm = sidecar.get("quant_algo").and_then(Value::as_str);
        if let Some((_, algorithm)) =
            stated.zip(algorithm).filter(|(stated, algorithm)| is_stale(stated, algorithm))
        {
            remarks.problem(format!(
                "{SIDECAR} declares {}, but `quantization_config`, which engines read first, does not",
                excerpt(&algorithm)
            ));
        }
        sidecar.into_iter().for_each(|(key, value)| merge(SIDECAR, key, value));
        block.entry("quant_method").or_insert("modelopt".into());
    }
    (!block.is_empty()).then_some(Value::Object(block))
}

/// `dtype`, or transformers 4's `torch_dtype`. Beside FP8 matrices, DeepSeek's code keeps the rest in bfloat16.
pub(super) fn dtype(keys: &Object, remarks: &Remarks) -> Option<DType> {
    if is_native_fp8(keys) {
        return Some(DType::BF16);
    }
    let read = |key: &str| {
        let value = keys.get(key).filter(|value| !value.is_null() && *value != "auto")?;
        let dtype = value.as_str().and_then(|name| name.parse::<DType>().ok());
        if dtype.is_none() {
            remarks.problem(format!("`{key}` is {}, which is not a number format", excerpt(value)));
        }
        dtype
    };
    let new = read("dtype");
    let old = read("torch_dtype");
    if new.zip(old).is_some_and(|(new, old)| new != old) {
        remarks.problem("`torch_dtype` differs from `dtype`, which is used");
    }
    new.or(old)
}
