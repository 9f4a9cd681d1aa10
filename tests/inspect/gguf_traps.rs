//! The mistakes of a conversion to GGUF, each planted in a sound file.

use dsconform_checkpoint::writer::GgufFile;
use dsconform_checkpoint::{BlockType, WeightFormat};
use dsconform_tensor::DType;
use serde_json::{Value, json};

use crate::gguf::{parsed, sample, tensor};
use crate::{Model, Run};

fn planted(name: &str, mistake: impl FnOnce(&mut GgufFile)) -> Run {
    let mut file = parsed(name);
    mistake(&mut file);
    Model::original_of(name).diff_with(&file)
}

/// Sets keys of V3's architecture. Null removes one.
fn with_keys(keys: Value) -> Run {
    planted("v3", |file| {
        for (key, value) in keys.as_object().unwrap() {
            file.metadata.insert(format!("deepseek2.{key}"), value.clone());
        }
        file.metadata.retain(|_, value| !value.is_null());
    })
}

/// Moves runs of `size` bytes, so that run `index` comes from `source(index)`.
fn permute(bytes: &mut [u8], size: usize, source: impl Fn(usize) -> usize) {
    let old = bytes.to_vec();
    for (index, run) in bytes.chunks_mut(size).enumerate() {
        run.copy_from_slice(&old[source(index) * size..][..size]);
    }
}

#[test]
fn keys_that_were_not_transposed() {
    const KEYS: &str = "blk.1.attn_k_b.weight";
    let untranspose = |file: &mut GgufFile| {
        let keys = tensor(file, KEYS);
        let [_, rank, nope] = keys.shape[..] else { panic!() };
        let head = rank * nope;
        permute(&mut keys.bytes, 2, |index| index / head * head + index % rank * nope + index % head / rank);
    };
    planted("v3", untranspose).fails(&[KEYS, "transposed wrongly"]);
    planted("v3", |file| {
        untranspose(file);
        tensor(file, KEYS).shape.swap(1, 2);
    })
    .fails(&[KEYS, "has shape", "transposed wrongly"]);
}

#[test]
fn head_sizes_of_the_other_layout() {
    with_keys(json!({"attention.key_length_mla": null})).finds(&[
        "key_length_mla",
        "is split",
        "cannot load",
    ]);
    with_keys(json!({"attention.key_length": 28})).fails(&["`key_length`", "48, 32 and 1"]);
    with_keys(json!({"attention.head_count_kv": 4})).fails(&["head_count_kv"]);
    let keys = [("key", 28), ("value", 8)]
        .map(|(part, width)| (format!("deepseek2.attention.{part}_length_mla"), json!(width)));
    planted("v2-old", |file| file.metadata.extend(keys)).fails(&["is not split"]);
}

#[test]
fn yarn_multipliers() {
    const KEY: &str = "rope.scaling.yarn_log_multiplier";
    with_keys(json!({KEY: 0.6})).finds(&["mscale_all_dim", "0.6 against 6.0", "a tenth of"]);
    with_keys(json!({KEY: null})).finds(&["mscale_all_dim", "0.6 against 1.0", "yarn_log_multiplier"]);
    with_keys(json!({"rope.scaling.type": "none"})).finds(&["yarn"]);
    with_keys(json!({"rope.scaling.attn_factor": 1.2})).fails(&["attn_factor", "not applied"]);
    with_keys(json!({"rope.scaling.type": null})).refuses(&["`linear`"]);
}

#[test]
fn settings_that_a_gguf_cannot_hold() {
    let original_with = |key: &str, value: Value| {
        let original = Model::original_of("v3");
        original.edit_json("config.json", |config| *config.pointer_mut(key).unwrap() = value);
        original.run(&["diff", ".", &sample("v3.gguf")])
    };
    original_with("/rope_scaling/mscale", json!(1.3)).fails(&["1.3 against 0.6", "does not store `mscale`"]);
    original_with("/rope_scaling/beta_fast", json!(1)).fails(&["beta_fast", "does not read"]);
    original_with("/topk_method", json!("group_limited_greedy")).finds(&["router.method", "best two"]);
}

#[test]
fn routing_keys_that_are_missing() {
    let without = |key: &str| with_keys(json!({key: null}));
    without("expert_gating_func").finds(&[
        "router.scoring",
        "\"sigmoid\" against \"softmax\"",
        "expert_gating_func",
    ]);
    without("expert_gating_func").finds(&["copy.gguf", "correction bias"]);
    without("expert_group_count").finds(&["router.groups", "4 against 1", "expert_group_count"]);
    without("expert_group_used_count").finds(&["expert_group_used_count", "cannot load"]);
    without("expert_weights_norm").fails(&["router.normalize", "expert_weights_norm"]);
    without("expert_weights_scale").fails(&["router.scale", "2.5 against 1"]);
    planted("v3", |file| file.tensors.retain(|own| !own.name.contains("exp_probs_b"))).finds(&["biased"]);
}

#[test]
fn query_compression_is_guessed_from_the_layers() {
    with_keys(json!({"block_count": 27})).finds(&["q_lora_rank", "27 layers", "cannot load"]);
    planted("v2-lite", |file| drop(file.metadata.remove("deepseek2.attention.q_lora_rank")))
        .fails(&["q_lora_rank", "must be 0"]);
}

#[test]
fn a_prediction_module_may_be_left_out() {
    planted("v32", |file| {
        file.tensors.retain(|own| !own.name.starts_with("blk.2."));
        file.metadata.remove("deepseek32.nextn_predict_layers");
        file.metadata["deepseek32.block_count"] = json!(2);
    })
    .warns(&["mtp.0.", "absent"]);
}

#[test]
fn mxfp4_that_was_not_repacked() {
    const STACK: &str = "blk.1.ffn_down_exps.weight";
    planted("v4", |file| {
        for block in tensor(file, STACK).bytes.chunks_mut(17) {
            let codes = Vec::from_iter(
                [0, 4].into_iter().flat_map(|shift| block[1..].iter().map(move |byte| byte >> shift & 15)),
            );
            block[1..]
                .iter_mut()
                .zip(codes.chunks(2))
                .for_each(|(byte, pair)| *byte = pair[0] | pair[1] << 4);
        }
    })
    .finds(&[STACK, "j and j + 16"]);
}

#[test]
fn queries_whose_rows_were_not_paired() {
    const QUERIES: &str = "blk.0.attn_q.weight";
    planted("v1", |file| {
        let queries = tensor(file, QUERIES);
        permute(&mut queries.bytes, 2 * queries.shape[1], |row| row / 8 * 8 + row % 4 * 2 + row % 8 / 4);
    })
    .fails(&[QUERIES, "wrong order for RoPE"]);
}

/// Makes a float32 tensor Q8_0.
fn quantize(file: &mut GgufFile, name: &str) {
    let own = tensor(file, name);
    let values = Vec::from_iter(own.bytes.chunks(4).map(|bytes| DType::F32.decode(bytes)));
    let block = |values: &[f64]| {
        let mut bytes = vec![0; 2];
        DType::F16.encode(values.iter().fold(0.0, |top, value| value.abs().max(top)) / 127.0, &mut bytes);
        let scale = DType::F16.decode(&bytes);
        bytes
            .into_iter()
            .chain(values.iter().map(|value| (value / scale).round() as i8 as u8))
            .collect::<Vec<_>>()
    };
    own.bytes = values.chunks(32).flat_map(block).collect();
    own.format = WeightFormat::Blocks(BlockType::named("Q8_0").unwrap());
}

#[test]
fn sensitive_tensors_that_were_quantised() {
    for name in ["blk.2.hc_attn_fn.weight", "blk.1.engram_gate.weight"] {
        planted("v41", |file| quantize(file, name)).fails(&[name, "Q8_0", "too sensitive"]);
    }
    planted("v3", |file| quantize(file, "blk.1.ffn_gate_inp.weight")).warns(&["ffn_gate_inp", "router"]);
}

#[test]
fn engram_that_reads_other_rows() {
    let changed = |key: &str, value: u64| {
        planted("v41", |file| file.metadata[&format!("deepseek41.{key}")][5] = json!(value))
    };
    changed("ple.layer_multipliers", 3).fails(&["ple.layer_multipliers"]);
    changed("engram.token_map", 0).fails(&["copy.gguf", "class of token 5"]);
    planted("v41", |file| tensor(file, "blk.4.engram_gate.weight").bytes[..8].rotate_left(4))
        .fails(&["engram_gate"]);
    planted("v41", |file| tensor(file, "per_layer_token_embd.weight").bytes.rotate_left(64))
        .finds(&["layers.4.engram.embed"]);
}
