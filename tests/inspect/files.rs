//! What the config, index and headers show.

use std::fs;

use dsconform_checkpoint::WeightFormat;
use dsconform_checkpoint::writer::{Naming, WriteOptions};
use dsconform_reference::Family;
use dsconform_tensor::{DType, Tensor, TensorFile};
use serde_json::json;

use crate::{INDEX, Model, inspect};

const EXPERT: &str = "model.layers.1.mlp.experts.3.up_proj.weight";

fn v3(format: WeightFormat) -> Model {
    Model::new(Family::V3, format)
}

#[test]
fn a_damaged_shard_is_named_once_with_its_cause() {
    let model = v3(WeightFormat::BF16);
    let shard = model.shard_of(EXPERT);
    let whole = fs::read(model.path(&shard)).unwrap();
    let with_header = |json: &str| [&(json.len() as u64).to_le_bytes(), json.as_bytes(), &[0; 2]].concat();
    let entry = |offsets: &str| format!(r#"{{"dtype": "U8", "shape": [2], "data_offsets": {offsets}}}"#);
    for (bytes, cause) in [
        (whole[..whole.len() - 1].to_vec(), "truncated"),
        (whole[..100].to_vec(), "truncated"),
        (Vec::new(), "truncated"),
        ([&whole[..], &[0; 3]].concat(), "3 stray bytes"),
        (vec![0; whole.len()], "never finished"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n".to_vec(), "Git LFS pointer"),
        (b"<!DOCTYPE html><html>".to_vec(), "web page"),
        ([&[0xff; 8], &whole[8..]].concat(), "header is too large"),
        (with_header("[1, 2]"), "header is not valid"),
        (with_header(&format!(r#"{{"a": {}}}"#, entry("[2, 0]"))), "do not fit"),
        (with_header(&format!(r#"{{"a": {0}, "b": {0}}}"#, entry("[0, 2]"))), "overlaps"),
        (with_header(&format!(r#"{{"a": {0}, "a": {0}}}"#, entry("[0, 2]"))), "twice"),
    ] {
        fs::write(model.path(&shard), bytes).unwrap();
        model.inspect(&["--scan"]).fails(&[&shard, cause]);
    }
    fs::remove_file(model.path(&shard)).unwrap();
    model.inspect(&[]).fails(&[&shard, "missing"]);
    fs::remove_file(model.path(INDEX)).unwrap();
    model.inspect(&[]).fails(&[&shard, "missing"]);
}

#[test]
fn the_index_and_the_shards_must_agree() {
    let model = v3(WeightFormat::BF16);
    let shard = model.shard_of(EXPERT);
    for path in ["../elsewhere.safetensors", model.path(&shard).to_str().unwrap()] {
        model.edit_json(INDEX, |index| index["weight_map"][EXPERT] = json!(path));
        model.inspect(&[]).fails(&[INDEX, path, "leaves"]);
    }
    model.edit_json(INDEX, |index| index["weight_map"][EXPERT] = json!(shard));
    model.edit_shard(&shard, |file| {
        drop(file.tensors.insert("left.over".to_owned(), Tensor::zeros(DType::F32, &[1])))
    });
    model.inspect(&[]).fails(&[&shard, "`left.over` is not in the index"]);
    model.edit_shard(&shard, |file| file.tensors.retain(|name, _| name != EXPERT && name != "left.over"));
    model.inspect(&[]).fails(&[&shard, EXPERT, "missing"]);
}

#[test]
fn a_stale_shard_is_a_defect_and_a_trace_is_not() {
    let model = v3(WeightFormat::BF16);
    let mut trace = TensorFile::default();
    trace.tensors.extend(
        ["embed", "layers.0.attn_out"].map(|name| (name.to_owned(), Tensor::zeros(DType::F32, &[2, 64]))),
    );
    trace.write(&model.path("golden.safetensors")).unwrap();
    model.inspect(&[]).passes_cleanly();
    fs::copy(model.path(&model.shard_of(EXPERT)), model.path("model-00001-of-00099.safetensors")).unwrap();
    model.inspect(&[]).fails(&["model-00001-of-00099.safetensors", "stray shard"]);
}

#[test]
fn tensors_are_reconciled_with_the_config_in_both_directions() {
    let scale = format!("{EXPERT}_scale_inv");
    let check = |damage: &dyn Fn(&Model), words: &[&str]| {
        let model = v3(WeightFormat::FP8);
        damage(&model);
        model.inspect(&[]).fails(words);
    };
    check(&|model| model.remove(EXPERT), &[EXPERT, "missing"]);
    check(&|model| model.remove(&scale), &[EXPERT, "scale tensor is missing"]);
    check(
        &|model| model.edit(EXPERT, |old| *old = Tensor::zeros(DType::F8E4M3, &[64, 7])),
        &[EXPERT, "[64, 7]", "[7, 64]"],
    );
    check(&|model| model.edit(&scale, |old| *old = Tensor::zeros(DType::F32, &[7, 1])), &[&scale, "128x128"]);
    check(
        &|model| model.edit(EXPERT, |old| *old = Tensor::zeros(DType::BF16, &[7, 64])),
        &["still has the scale"],
    );
    check(&|model| model.add("norm.weight", Tensor::zeros(DType::BF16, &[64])), &["stored twice"]);
    let stray = "model.layers.1.mlp.experts.12.up_proj.weight";
    check(&|model| model.add(stray, Tensor::zeros(DType::BF16, &[7, 64])), &[stray, "unexpected"]);
}

#[test]
fn every_nvfp4_expert_needs_its_scales() {
    for (part, cause) in [("weight_scale_2", "global scale"), ("input_scale", "`input_scale`")] {
        let model = v3(WeightFormat::NVFP4);
        model.remove(&EXPERT.replace("weight", part));
        model.inspect(&[]).fails(&[EXPERT, cause, "missing"]);
    }
}

#[test]
fn a_prediction_module_may_be_absent_or_undeclared_but_a_real_layer_is_not_one() {
    let dropped = Model::with(Family::V3, &WriteOptions { prediction_modules: false, ..Default::default() });
    dropped.inspect(&[]).warns(&["MTP", "absent"]);
    for declared in [0, 1] {
        dropped.edit_json("config.json", |config| {
            (config["num_hidden_layers"], config["num_nextn_predict_layers"]) = (json!(2), json!(declared))
        });
        assert_eq!(dropped.inspect(&[]).code, 1);
    }
    let model = v3(WeightFormat::BF16);
    model.add("model.layers.3.shared_head.head.weight", Tensor::zeros(DType::BF16, &[37, 64]));
    model.add("model.layers.0.self_attn.k_proj.k_scale", Tensor::zeros(DType::F32, &[]));
    model.inspect(&[]).passes_cleanly();
    model.edit_json("config.json", |config| config["num_nextn_predict_layers"] = json!(0));
    model.inspect(&[]).passes_cleanly();
}

#[test]
fn a_cache_scale_must_keep_the_latent_within_fp8() {
    for (scale, code) in [(1.0, 0), (0.01, 0), (1e-4, 1), (1e4, 1)] {
        let model = v3(WeightFormat::BF16);
        model.add("model.layers.1.self_attn.k_proj.k_scale", Tensor::from_fn(DType::F32, &[], |_| scale));
        assert_eq!(model.inspect(&["--scan"]).code, code, "{scale}");
    }
}

#[test]
fn other_quantisations_and_files_are_refused_by_name() {
    let model = v3(WeightFormat::BF16);
    model.add(&EXPERT.replace("weight", "trellis"), Tensor::zeros(DType::I16, &[8, 7]));
    model.inspect(&[]).refuses(&["EXL3"]);
    model.edit_json("config.json", |config| config["quantization_config"] = json!({"quant_method": "hqq"}));
    model.inspect(&[]).refuses(&["config.json", "`hqq`"]);
    inspect(model.0.path(), &["config.json"], &[]).warns(&["`hqq`"]);

    let model = Model::with(Family::V2, &WriteOptions { naming: Naming::Native, ..Default::default() });
    let mut name = "model.safetensors";
    for (new, cause) in [("model0-mp8.safetensors", "tensor-parallel"), ("pytorch_model.bin", "pickles")] {
        fs::rename(model.path(name), model.path(new)).unwrap();
        model.inspect(&[]).refuses(&[new, cause]);
        name = new;
    }
    fs::remove_file(model.path("config.json")).unwrap();
    model.inspect(&[]).refuses(&["no config.json"]);
}
