//! A config that contradicts itself, its sidecar or the weights.

use dsconform_checkpoint::WeightFormat;
use dsconform_checkpoint::writer::WriteOptions;
use dsconform_reference::Family;
use dsconform_tensor::{DType, Tensor, TensorFile};
use serde_json::{Value, json};

use crate::Model;

const SIDECAR: &str = "hf_quant_config.json";

fn fp8() -> Value {
    json!({"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]})
}

fn declaring(family: Family, format: WeightFormat, section: Value) -> Model {
    let model = Model::new(family, format);
    model.edit_json("config.json", |config| config["quantization_config"] = section);
    model
}

#[test]
fn weights_must_be_stored_as_the_config_declares() {
    let groups = |bits, size| {
        let group = json!({"targets": ["Linear"], "weights": {"num_bits": bits, "group_size": size, "type": "float"}});
        json!({"quant_method": "compressed-tensors", "config_groups": {"group_0": group}})
    };
    let nvfp4 = |key: &str, value| json!({"quant_method": "modelopt", "quant_algo": "NVFP4", key: value});
    for (format, section, cause) in [
        (WeightFormat::FP8, Value::Null, "no quantisation is declared"),
        (WeightFormat::BF16, fp8(), "no weight is quantised"),
        (WeightFormat::FP8, json!({"quant_method": "fp8"}), "`weight_block_size`"),
        (WeightFormat::FP8, nvfp4("group_size", json!(16)), "declared quantisation is `modelopt, nvfp4`"),
        (WeightFormat::NVFP4, fp8(), "`fp8` quantisation is declared"),
        (WeightFormat::NVFP4, nvfp4("group_size", json!(32)), "`group_size` is 32"),
        (WeightFormat::NVFP4, nvfp4("ignore", json!(["*.2.mlp.shared*"])), "listed as unquantised"),
        (WeightFormat::NVFP4, nvfp4("ignore", json!(["re:.*up_proj$"])), "listed as unquantised"),
        (WeightFormat::Mxfp4, groups(4, 16), "is MXFP4"),
    ] {
        declaring(Family::V3, format, section).inspect(&[]).fails(&["config.json", cause]);
    }
    declaring(Family::V3, WeightFormat::Mxfp4, groups(4, 32)).inspect(&[]).passes_cleanly();

    let v4 = Model::new(Family::V4, WeightFormat::FP8);
    assert_eq!(v4.inspect(&[]).code, 0);
    v4.edit_json("config.json", |config| config["expert_dtype"] = Value::Null);
    v4.inspect(&[]).fails(&["`expert_dtype`", "MXFP4"]);
}

#[test]
fn v4_passes_with_the_mixed_formats_that_are_published() {
    const FILE: &str = "model.safetensors";
    let in_one_file = |format| Model::with(Family::V4, &WriteOptions { format, ..Default::default() });
    let model = in_one_file(WeightFormat::FP8);
    let replace_experts = |format, prefix: &str| {
        let is_expert = |name: &str| name.starts_with(prefix) && name.contains(".experts.");
        let donor = TensorFile::read(&in_one_file(format).path(FILE)).unwrap();
        model.edit_shard(FILE, |file| {
            file.tensors.retain(|name, _| !is_expert(name));
            file.tensors.extend(donor.tensors.into_iter().filter(|(name, _)| is_expert(name)));
        });
    };
    replace_experts(WeightFormat::Mxfp4, "");
    model.edit_json("config.json", |config| config["expert_dtype"] = json!("fp4"));
    model.inspect(&[]).passes_cleanly();

    replace_experts(WeightFormat::NVFP4, "layers.");
    model.inspect(&[]).fails(&["the experts are MXFP4", "is NVFP4"]);
    let mut nvidia = fp8();
    nvidia["quant_algo"] = json!("MIXED_PRECISION");
    nvidia["moe_quant_algo"] = json!("NVFP4");
    nvidia["ignore"] = json!(["*.attn.*", "*.ffn.shared_experts.*", "head", "mtp.*"]);
    let red_hat = json!({"quant_method": "compressed-tensors", "config_groups": {
        "group_0": {"targets": ["re:.*attn.*"], "weights": {"num_bits": 8, "block_structure": [128, 128]}},
        "group_1": {"targets": ["re:.*ffn.*"], "weights": {"num_bits": 4, "group_size": 16}},
    }});
    for section in [nvidia, red_hat] {
        model.edit_json("config.json", |config| config["quantization_config"] = section);
        model.inspect(&[]).passes_cleanly();
    }
}

#[test]
fn a_plain_matrix_among_quantised_ones_must_be_listed() {
    const NAME: &str = "model.layers.1.self_attn.o_proj";
    let model = Model::new(Family::V3, WeightFormat::FP8);
    model.remove(&format!("{NAME}.weight_scale_inv"));
    model.edit(&format!("{NAME}.weight"), |old| *old = Tensor::zeros(DType::BF16, old.shape()));
    model.inspect(&[]).fails(&[NAME, "no exception"]);
    for entry in [NAME, "*.1.self_attn.o*", "1.self_attn.o_proj"] {
        model.edit_json("config.json", |config| {
            config["quantization_config"]["modules_to_not_convert"] = json!([entry])
        });
        model.inspect(&[]).passes_cleanly();
    }
}

#[test]
fn a_sidecar_must_agree_with_the_config() {
    let with_sidecar = |section| {
        let model = declaring(Family::V3, WeightFormat::NVFP4, section);
        let sidecar =
            json!({"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["lm_head", "*self_attn*"]}});
        std::fs::write(model.path(SIDECAR), sidecar.to_string()).unwrap();
        model.inspect(&[])
    };
    with_sidecar(Value::Null).passes_cleanly();
    with_sidecar(json!({"quant_method": "modelopt_fp4"})).passes_cleanly();
    with_sidecar(fp8()).fails(&[SIDECAR, "engines read first"]);
}

#[test]
fn a_tied_head_must_equal_the_embedding() {
    let model = Model::new(Family::V2, WeightFormat::BF16);
    model.edit_json("config.json", |config| config["tie_word_embeddings"] = json!(true));
    model.inspect(&["--scan"]).fails(&["lm_head.weight", "`tie_word_embeddings`"]);
    model.edit("model.embed_tokens.weight", |embedding| {
        model.edit("lm_head.weight", |head| *embedding = head.clone());
    });
    assert_eq!(model.inspect(&["--scan"]).code, 0);
}

#[test]
fn what_inspect_finds_in_the_config_or_the_headers_passes_no_command() {
    let broken = |format, key: &str, value: Value| {
        let model = Model::new(Family::V3, format);
        model.record();
        model.edit_json("config.json", |config| config[key] = value);
        model
    };
    broken(WeightFormat::BF16, "final_logit_softcapping", json!(30))
        .fails_everywhere(&["`final_logit_softcapping`"]);
    broken(WeightFormat::FP8, "quantization_config", Value::Null).fails_everywhere(&["no quantisation"]);

    let model = broken(WeightFormat::BF16, "use_cache", json!(true));
    model.add("model.layers.1.self_attn.o_proj.bias", Tensor::zeros(DType::BF16, &[64]));
    model.fails_everywhere(&["o_proj.bias", "unexpected"]);
}
