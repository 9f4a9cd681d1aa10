//! Which files are read, and under which names.

use dsconform_checkpoint::writer::WriteOptions;
use dsconform_checkpoint::{Checkpoint, published_name};
use dsconform_reference::{Family, Weights, weight_specs};
use dsconform_tensor::TensorFile;
use serde_json::{Value, json};

use crate::{Written, read};

#[test]
fn a_layer_needs_only_its_own_shards() {
    let written =
        Written::new(Family::V3, json!({}), &WriteOptions { shard_bytes: 4000, ..Default::default() });
    let folder = written.folder.path();
    let index: Value =
        serde_json::from_slice(&std::fs::read(folder.join("model.safetensors.index.json")).unwrap()).unwrap();
    let shard = index["weight_map"][published_name(&written.settings, "head")].as_str().unwrap();
    std::fs::remove_file(folder.join(shard)).unwrap();
    let weights = written.weights();
    weights.fingerprint("layers.1.").unwrap();
    let error = weights.tensor("head").unwrap_err().to_string();
    assert!(error.contains(shard) && error.contains("missing"), "{error}");
}

#[test]
fn a_named_file_is_read_and_not_its_neighbour() {
    let written = Written::new(Family::V3, json!({}), &WriteOptions::default());
    let mut file = TensorFile::read(&written.folder.path().join("model.safetensors")).unwrap();
    file.tensors.get_mut("model.norm.weight").unwrap().storage_mut().fill(0);
    let other = written.folder.path().join("tuned.safetensors");
    file.write(&other).unwrap();
    let named = Checkpoint::open(other.to_str().unwrap()).unwrap().weights(&written.settings);
    assert_eq!(read(&named, "norm"), [0.0; 24]);
    assert_eq!(read(&written.weights(), "norm"), read(&written.exact, "norm"));
    assert_ne!(named.fingerprint("norm").unwrap(), written.weights().fingerprint("norm").unwrap());
}

/// Rewrites the published names by each replacement in turn, and expects the same weights.
fn check_renamed(family: Family, replacements: &[(&str, &str)]) {
    let written = Written::new(family, json!({}), &WriteOptions::default());
    let path = written.folder.path().join("model.safetensors");
    let mut file = TensorFile::read(&path).unwrap();
    let rename = |name| replacements.iter().fold(name, |name: String, (old, new)| name.replace(old, new));
    file.tensors = file.tensors.into_iter().map(|(name, tensor)| (rename(name), tensor)).collect();
    file.write(&path).unwrap();
    let weights = written.weights();
    for spec in weight_specs(&written.settings) {
        assert_eq!(read(&weights, &spec.name), read(&written.exact, &spec.name), "{}", spec.name);
    }
}

#[test]
fn a_language_model_inside_a_larger_one_is_found() {
    check_renamed(Family::V3, &[("model.", "language_model.model."), ("lm_head", "language_model.lm_head")]);
}

#[test]
fn mistrals_names_are_read() {
    #[rustfmt::skip]
    check_renamed(Family::V2, &[
        ("model.embed_tokens", "tok_embeddings"), ("lm_head", "output"), ("model.", ""),
        ("input_layernorm", "attention_norm"), ("post_attention_layernorm", "ffn_norm"), ("self_attn", "attention"),
        ("q_a_proj", "wq_a"), ("q_b_proj", "wq_b"), ("kv_a_proj_with_mqa", "wkv_a_with_mqa"), ("kv_b_proj", "wkv_b"),
        ("o_proj", "wo"), ("_a_layernorm", "_a_norm"), ("gate_proj", "w1"), ("down_proj", "w2"), ("up_proj", "w3"),
        ("mlp.w", "feed_forward.w"), ("mlp.", ""),
    ]);
}

#[test]
fn transformers_names_for_v4_are_read() {
    #[rustfmt::skip]
    check_renamed(Family::V4, &[
        (".attn.", ".self_attn."), (".ffn.", ".mlp."), ("indexer.compressor", "compressor.indexer"),
        ("indexer.weights_proj", "compressor.indexer.scorer.weights_proj"), ("indexer.wq_b", "compressor.indexer.wq_b"),
        ("embed.", "model.embed_tokens."), ("head.", "lm_head."), ("hc_head_", "hc_head.hc_"), ("layers.", "model.layers."),
        ("attn_norm", "input_layernorm"), ("ffn_norm", "post_attention_layernorm"), ("hc_attn_", "attn_hc."),
        ("hc_ffn_", "ffn_hc."), ("attn_sink", "sinks"), ("r.norm", "r.kv_norm"), (".ape", ".position_bias"),
        ("wq_a", "q_a_proj"), ("wq_b", "q_b_proj"), ("wkv", "kv_proj"), ("wgate", "gate_proj"), ("wo_a", "o_a_proj"),
        ("wo_b", "o_b_proj"), ("q_norm", "q_a_norm"), ("gate.bias", "gate.e_score_correction_bias"),
        ("w1", "gate_proj"), ("w2", "down_proj"), ("w3", "up_proj"),
    ]);
}

#[test]
fn text_gets_its_start_token_and_ids_are_in_range() {
    let written = Written::new(Family::V3, json!({}), &WriteOptions::default());
    let save =
        |file, value: Value| std::fs::write(written.folder.path().join(file), value.to_string()).unwrap();
    assert!(
        written.open().tokenize("a").unwrap_err().to_string().contains("tokenizer.json: the file is missing")
    );
    let model = json!({"type": "WordLevel", "unk_token": "?", "vocab": {"<s>": 0, "?": 1, "deep": 2, "seek": 3, "far": 37}});
    save(
        "tokenizer.json",
        json!({"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model}),
    );
    assert_eq!(written.open().tokenize("seek deep").unwrap(), [3, 2]);
    save("tokenizer_config.json", json!({"add_bos_token": true, "bos_token": {"content": "<s>"}}));
    assert_eq!(written.open().tokenize("seek deep").unwrap(), [0, 3, 2]);
    assert!(written.open().tokenize("far").unwrap_err().to_string().contains("token id 37 is out of range"));
}
