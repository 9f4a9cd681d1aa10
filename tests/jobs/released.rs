//! The files in `0.1.0/` were written by that release, for the model of its `config.json` with the weights of seed 0.

use std::path::{Path, PathBuf};

use dsconform_checkpoint::writer::{WriteOptions, write};
use dsconform_checkpoint::{Recipe, SeededWeights, parse_config};
use serde_json::Value;

use crate::common::dsconform_in;

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/jobs/0.1.0")
}

fn text(file: &str) -> String {
    std::fs::read_to_string(folder().join(file)).unwrap()
}

/// Whether `read` has every value of `stored`. It may have more keys.
fn keeps(read: &Value, stored: &Value) -> bool {
    match (read, stored) {
        (_, Value::Object(stored)) => stored.iter().all(|(key, own)| keeps(&read[key], own)),
        (Value::Array(read), Value::Array(stored)) => {
            read.len() == stored.len() && read.iter().zip(stored).all(|(read, own)| keeps(read, own))
        }
        _ => read == stored,
    }
}

#[test]
fn a_released_golden_validates_its_model() {
    let model = tempfile::tempdir().unwrap();
    let config = text("config.json");
    let weights = SeededWeights::new(&parse_config(&config).unwrap(), &Recipe::exposing(0)).unwrap();
    write(model.path(), &config, &weights, &WriteOptions::default()).unwrap();
    let run = dsconform_in(
        &folder(),
        &["validate", model.path().to_str().unwrap(), "--golden", "golden.safetensors"],
    );
    assert_eq!((run.code, run.json["stages"].as_array().map(Vec::len)), (0, Some(20)), "{:#}", run.json);
}

#[test]
fn released_results_open_whole_and_their_parts_merge() {
    for (file, code) in [("check.json", 0), ("failed.json", 1)] {
        let run = dsconform_in(&folder(), &["report", file]);
        let stored = serde_json::from_str(&text(file)).unwrap();
        assert!(run.code == code && keeps(&run.json["results"][0], &stored), "{file}: {:#}", run.json);
    }
    let merged = dsconform_in(&folder(), &["report", "part-0.json", "part-1.json"]);
    assert_eq!((merged.code, merged.json["results"][0]["stages"].as_array().map(Vec::len)), (0, Some(20)));
}
