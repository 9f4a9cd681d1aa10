//! A small checkpoint, and the command that records its trace.

use std::path::Path;

use dsconform_checkpoint::presets::small_keys;
use dsconform_checkpoint::writer::{WriteOptions, write};
use dsconform_checkpoint::{Recipe, SeededWeights, parse_config};
use dsconform_reference::Family;
use serde_json::Value;

pub const RECORD: &[&str] =
    &["record", "model", "--tokens", "[3, 1, 4, 15, 9, 26, 5, 35, 8, 9, 7, 2, 11]", "-o", "golden"];

pub fn write_model(folder: &Path, family: Family, changes: Value) {
    let config = small_keys(family, changes).to_string();
    let weights = SeededWeights::new(&parse_config(&config).unwrap(), &Recipe::exposing(1)).unwrap();
    std::fs::create_dir(folder).unwrap();
    write(folder, &config, &weights, &WriteOptions::default()).unwrap();
}
