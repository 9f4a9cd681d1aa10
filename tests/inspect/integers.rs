//! Copies from llm-compressor, GPTQModel, AutoAWQ and mlx-lm: see `golden/capture/integer_samples.py`.

use std::fs;

use dsconform_checkpoint::Checkpoint;
use dsconform_reference::Weights;
use dsconform_reference::math::values;
use dsconform_tensor::TensorFile;
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::{Model, Run};

const SAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/inspect/samples/integers");
/// AutoAWQ as it is, which leaves the router out when it moves the norm's scales.
const UNSOUND: &str = "auto_awq-awq";

/// Each sound copy, and the format of its attention's output projection.
const COPIES: [(&str, &str); 15] = [
    ("llm_compressor-w4a16", "INT4 1x32"),
    ("llm_compressor-w4a16_asym", "INT4 1x32"),
    ("llm_compressor-w3a16", "INT3 1x32"),
    ("llm_compressor-w8a8", "INT8 per-channel"),
    ("llm_compressor-gptq", "INT4 1x32"),
    ("llm_compressor-awq", "INT4 1x32"),
    ("gptq_model-gptq", "GPTQ INT4 1x32"),
    ("gptq_model-gptq-reordered", "GPTQ INT4 1x32"),
    ("gptq_model-gptq-v2-3bit", "GPTQ INT3 1x32"),
    ("auto_awq-awq-with-router", "AWQ INT4 1x32"),
    ("mlx_convert-4bit", "MLX INT4 1x32"),
    ("mlx_convert-mixed_3_6", "MLX INT3 1x32"),
    ("mlx_convert-mxfp4", "MXFP4"),
    ("mlx_convert-mxfp8", "FP8 1x32 ue8m0"),
    ("mlx_convert-nvfp4", "NVFP4 weight-only"),
];

pub fn copy_of(name: &str) -> Model {
    let model = Model(tempfile::tempdir().unwrap());
    for file in fs::read_dir(format!("{SAMPLES}/{name}")).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), model.0.path().join(file.file_name())).unwrap();
    }
    model
}

fn recorded_original() -> Model {
    let original = copy_of("original");
    original.record_longer();
    original
}

/// `diff`, and `validate --quantized`.
pub fn judge(original: &Model, copy: &Model) -> [Run; 2] {
    let copy = copy.0.path().to_str().unwrap();
    [
        original.run(&["diff", ".", copy]),
        original.run(&["validate", copy, "--golden", "golden", "--quantized", "--no-diagnosis"]),
    ]
}

#[test]
fn each_decodes_to_the_bits_that_its_writer_gives() {
    const MATRIX: &str = "layers.0.attn.wo";
    for (name, format) in COPIES {
        let checkpoint = Checkpoint::open(&format!("{SAMPLES}/{name}")).unwrap();
        let weights = checkpoint.weights(&checkpoint.config().settings(None).unwrap());
        assert_eq!(weights.format_of(MATRIX).unwrap().to_string(), format);
        let decoded = values(&weights.tensor(MATRIX).unwrap()).unwrap();
        let hash = Sha256::digest(Vec::from_iter(
            decoded.iter().flat_map(|&value| (value as f32 + 0.0).to_le_bytes()),
        ));
        let hash = String::from_iter(hash.iter().map(|byte| format!("{byte:02x}")));
        assert_eq!(hash, copy_of(name).json("decoded.json")["sha256"], "{name}");
    }
}

#[test]
fn sound_copies_pass() {
    let original = recorded_original();
    for (name, _) in COPIES {
        println!("{name}");
        let copy = copy_of(name);
        copy.inspect(&["--scan"]).passes();
        judge(&original, &copy).iter().for_each(Run::passes);
        copy.record().passes();
    }
}

/// Changes the tensors of expert 1's `matrix`, or its slice of MLX's stacks.
fn raise_scales(file: &mut TensorFile, matrix: &str) {
    for (name, tensor) in &mut file.tensors {
        let is_scale = name.contains(matrix)
            && ["scale", "scales", "biases"].iter().any(|ending| name.ends_with(ending));
        let (count, is_float) = (tensor.to_f64().len(), tensor.dtype().is_float());
        let is_own = |index: usize| {
            name.contains("experts.1.") || (name.contains("switch_mlp") && 3 * index / count == 1)
        };
        if is_scale {
            // A byte is an exponent, or an e4m3 code.
            let step = if count > 3 * 64 * 2 { 3.0 } else { 1.0 };
            tensor.rewrite(|index, scale| {
                if !is_own(index) {
                    scale
                } else if is_float {
                    1.25 * scale
                } else {
                    scale + step
                }
            });
        }
    }
}

#[test]
fn an_expert_whose_scales_were_raised_is_named() {
    let original = recorded_original();
    for (name, _) in COPIES {
        for matrix in ["gate_proj", "up_proj", "down_proj"] {
            println!("{name} {matrix}");
            let copy = copy_of(name);
            copy.edit_shard("model.safetensors", |file| raise_scales(file, matrix));
            judge(&original, &copy).iter().for_each(|run| run.finds(&["ffn.experts.1.", matrix]));
        }
    }
}

#[test]
fn swapped_experts_are_named() {
    let original = recorded_original();
    for (name, _) in COPIES.iter().filter(|(name, _)| !name.starts_with("mlx")) {
        println!("{name}");
        let copy = copy_of(name);
        let swap = |name: String| {
            if name.contains("experts.0.") {
                name.replace("experts.0.", "experts.2.")
            } else {
                name.replace("experts.2.", "experts.0.")
            }
        };
        copy.edit_shard("model.safetensors", |file| {
            file.tensors = std::mem::take(&mut file.tensors)
                .into_iter()
                .map(|(name, tensor)| (swap(name), tensor))
                .collect()
        });
        let [diff, validate] = judge(&original, &copy);
        diff.finds(&["experts.0.gate_proj", "the values of expert 2"]);
        validate.finds(&["experts.2.gate_proj"]);
    }
}

#[test]
fn a_router_that_lacks_the_moved_scales_is_named() {
    for run in judge(&recorded_original(), &copy_of(UNSOUND)) {
        run.fails(&["mlp.gate.weight", "post_attention_layernorm"]);
    }
}

#[test]
fn scales_count_as_moved_only_if_the_matrices_took_them() {
    let original = recorded_original();
    let copy = copy_of("llm_compressor-w4a16");
    copy.edit_shard("model.safetensors", |file| {
        file.tensors
            .get_mut("model.layers.0.input_layernorm.weight")
            .unwrap()
            .rewrite(|index, value| if index == 9 { 1.05 * value } else { value });
    });
    judge(&original, &copy).iter().for_each(|run| run.fails(&["input_layernorm"]));

    let copy = copy_of("llm_compressor-awq");
    fs::remove_file(copy.path("recipe.yaml")).unwrap();
    let [diff, validate] = judge(&original, &copy);
    diff.passes();
    assert!(validate.code == 1 && validate.json["notes"].to_string().contains("--moved-scales"));
    original
        .run(&[
            "validate",
            copy.0.path().to_str().unwrap(),
            "--golden",
            "golden",
            "--quantized",
            "--moved-scales",
        ])
        .passes();
}

#[test]
fn a_config_that_engines_would_misread_is_named() {
    let original = copy_of("original");
    let declaring = |name: &str, key: &str, value| {
        let copy = copy_of(name);
        copy.edit_json("config.json", |config| *config.pointer_mut(key).unwrap() = value);
        original.run(&["diff", ".", copy.0.path().to_str().unwrap()])
    };
    const WEIGHTS: &str = "/quantization_config/config_groups/config_group_0/weights";
    declaring("llm_compressor-w4a16_asym", &format!("{WEIGHTS}/symmetric"), json!(true))
        .fails(&["`symmetric`"]);
    declaring("llm_compressor-w4a16", &format!("{WEIGHTS}/symmetric"), json!(false))
        .finds(&["`weight_zero_point` is missing"]);
    declaring("llm_compressor-w4a16", &format!("{WEIGHTS}/group_size"), json!(16))
        .finds(&["weight_scale", "INT4 1x16 needs"]);
    declaring("llm_compressor-w4a16", "/quantization_config", json!(null))
        .fails(&["no quantisation is declared"]);
    declaring("gptq_model-gptq-reordered", "/quantization_config/desc_act", json!(false))
        .finds(&["g_idx", "desc_act"]);
    declaring("gptq_model-gptq", "/quantization_config/checkpoint_format", json!("gptq_v2"))
        .finds(&["relative error"]);
    declaring("mlx_convert-4bit", "/quantization/bits", json!(8)).finds(&["MLX INT8 1x32 needs"]);
    declaring("gptq_model-gptq", "/quantization_config/checkpoint_format", json!("marlin"))
        .refuses(&["`marlin`"]);
    declaring(UNSOUND, "/quantization_config/version", json!("GEMV")).refuses(&["`gemv`"]);
}
