//! `record`, `validate` and `diff`, as a user runs them.

mod common;
#[path = "common/model.rs"]
mod model;

use common::{dsconform, dsconform_in};
use dsconform_checkpoint::presets::small_keys;
use dsconform_checkpoint::writer::{WriteOptions, write};
use dsconform_checkpoint::{Recipe, SeededWeights, WeightFormat, parse_config};
use dsconform_reference::Family;
use dsconform_tensor::{Tensor, TensorFile};
use model::{RECORD, write_model};
use serde_json::{Value, json};

#[test]
fn every_family_validates_against_its_own_recording() {
    let small =
        [Family::V1, Family::V2, Family::V3, Family::V32, Family::V4].map(|family| (family, json!({})));
    // From this width on, the replicas share each pass over a matrix.
    for (family, changes) in small.into_iter().chain([(Family::V4, json!({"hidden_size": 1024}))]) {
        let folder = tempfile::tempdir().unwrap();
        write_model(&folder.path().join("model"), family, changes);
        assert_eq!(dsconform_in(folder.path(), RECORD).code, 0);
        let run = dsconform_in(folder.path(), &["validate", "model", "--golden", "golden"]);
        assert_eq!(
            (run.code, &run.json["first_divergence"]),
            (0, &Value::Null),
            "{family:?}: {:#}",
            run.json
        );
        assert!(
            run.json["diagnosis"] == json!([])
                && run.json["skipped"] == json!([])
                && run.stderr.contains("Estimated time")
        );
    }
}

#[test]
fn a_changed_config_is_located_by_validate_and_by_diff() {
    let folder = tempfile::tempdir().unwrap();
    let run = |arguments: &[&str]| dsconform_in(folder.path(), arguments);
    write_model(&folder.path().join("model"), Family::V3, json!({}));
    write_model(&folder.path().join("copy"), Family::V3, json!({"routed_scaling_factor": 2.4}));
    run(RECORD);
    run(&["record", "copy", "--tokens", RECORD[3], "-o", "other"]);
    for arguments in [&["validate", "copy", "--golden", "golden"][..], &["diff", "golden", "other"]] {
        let run = run(arguments);
        assert_eq!(
            (run.code, &run.json["first_divergence"]),
            (1, &"layers.1.ffn_out".into()),
            "{:#}",
            run.json
        );
    }
    assert_eq!(run(&["validate", "copy", "--golden", "golden", "--layers", "0..1"]).code, 0);
    assert_eq!(run(&["diff", "golden", "golden"]).code, 0);
    assert_eq!(run(&["diff", "golden", "model"]).code, 2);
}

#[test]
fn checkpoints_with_other_activation_scales_do_not_pass() {
    let folder = tempfile::tempdir().unwrap();
    let config = small_keys(Family::V3, json!({"hidden_size": 32, "moe_intermediate_size": 16})).to_string();
    let weights = SeededWeights::new(&parse_config(&config).unwrap(), &Recipe::exposing(1)).unwrap();
    for name in ["model", "copy"] {
        let options = WriteOptions { format: WeightFormat::NVFP4, ..Default::default() };
        std::fs::create_dir(folder.path().join(name)).unwrap();
        write(&folder.path().join(name), &config, &weights, &options).unwrap();
    }
    let diff = || dsconform_in(folder.path(), &["diff", "model", "copy"]);
    assert_eq!(diff().code, 0);
    let files = std::fs::read_dir(folder.path().join("copy")).unwrap().map(|entry| entry.unwrap().path());
    for path in files.filter(|path| path.extension().unwrap() == "safetensors") {
        let mut shard = TensorFile::read(&path).unwrap();
        for (_, scale) in shard.tensors.iter_mut().filter(|(name, _)| name.ends_with("input_scale")) {
            *scale = Tensor::from_fn(scale.dtype(), scale.shape(), |_| 100.0);
        }
        shard.write(&path).unwrap();
    }
    let run = diff();
    assert!(run.code == 2 && run.json["warnings"].to_string().contains("input_scale"), "{:#}", run.json);
}

#[test]
fn unusable_input_names_its_file_and_cause() {
    let folder = tempfile::tempdir().unwrap();
    write_model(&folder.path().join("model"), Family::V2, json!({}));
    dsconform_in(folder.path(), RECORD);
    let golden = std::fs::read(folder.path().join("golden")).unwrap();
    for (name, bytes, cause) in [
        ("cut", &golden[..golden.len() - 1], "truncated"),
        ("pointer", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("huge", &[0xff; 16], "header"),
        ("empty", &[], "truncated"),
    ] {
        std::fs::write(folder.path().join(name), bytes).unwrap();
        let run = dsconform_in(folder.path(), &["validate", "model", "--golden", name]);
        assert!(run.code == 2 && run.stderr.contains(name) && run.stderr.contains(cause), "{}", run.stderr);
    }
    for (tokens, cause) in [("1,37", "out of range"), ("1,-2", "`-2`"), ("", "no tokens")] {
        let run = dsconform_in(folder.path(), &["record", "model", "--tokens", tokens, "-o", "unwritten"]);
        assert!(
            run.code == 2 && run.stderr.contains(cause) && !folder.path().join("unwritten").exists(),
            "{}",
            run.stderr
        );
    }
    for limit in ["--max-kl=-1", "--max-kl=nan", "--min-top-1=95"] {
        assert_eq!(dsconform_in(folder.path(), &["validate", "model", "--golden", "golden", limit]).code, 2);
    }
    assert_eq!(dsconform(&["validate", "./missing", "--golden", "golden", "--layers", "3..2"]).code, 2);
}

#[test]
fn an_imported_dump_is_a_trace() {
    let folder = tempfile::tempdir().unwrap();
    let dumps = concat!(env!("CARGO_MANIFEST_DIR"), "/golden/dumps");
    let run = |arguments: &[&str]| dsconform_in(folder.path(), arguments);
    let [sound, faulty, hooks] =
        ["two-ranks", "two-ranks-norm-fault", "sglang-dumpers/hooks"].map(|name| format!("{dumps}/{name}"));
    assert_eq!(run(&["import", &faulty, "-o", "faulty"]).json["tokens"], 32);
    assert_eq!(run(&["diff", &sound, &sound]).code, 0);
    // The trace still knows that its ranks disagreed.
    assert_eq!(run(&["diff", "faulty", "faulty"]).json["first_divergence"], "layers.1.ffn_in");
    for (ranks, cause) in [("2", "lacks rank 1 of 2"), ("0", "only 0 ranks")] {
        let run = run(&["import", &hooks, "--ranks", ranks, "-o", "unwritten"]);
        assert!(
            run.code == 2 && run.stderr.contains(cause) && !folder.path().join("unwritten").exists(),
            "{}",
            run.stderr
        );
    }
}
