//! Reads any bytes as a launch file, and runs those that are small. The kernel takes a tensor map, in a cluster.

#![no_main]

use std::path::PathBuf;
use std::sync::LazyLock;

use dsconform_emulator::{LaunchFile, Options};
use dsconform_tensor::TensorFile;
use serde_json::Value;

static INPUTS: LazyLock<TensorFile> = LazyLock::new(|| {
    let bytes = include_bytes!("../../tests/corpus/cu90_tile_sums/inputs.safetensors");
    TensorFile::parse("inputs", bytes).unwrap()
});

static LAUNCH_PATH: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap().keep();
    let kernel = include_str!("../../tests/corpus/cu90_tile_sums/kernel.ptx");
    std::fs::write(folder.join("kernel.ptx"), kernel).unwrap();
    folder.join("launch.json")
});

/// A large grid or buffer is valid, and would pass for a hang.
fn is_small(value: &Value) -> bool {
    let product = |sizes: &Value| match sizes {
        Value::Array(sizes) => sizes.iter().filter_map(Value::as_f64).product(),
        size => size.as_f64().unwrap_or(0.0),
    };
    match value {
        Value::Array(items) => items.iter().all(is_small),
        Value::Object(fields) => fields.iter().all(|(key, field)| match key.as_str() {
            "grid" => product(field) <= 16.0,
            "shape" | "scratch" => product(field) <= 1e6,
            _ => is_small(field),
        }),
        _ => true,
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let json: Value = serde_json::from_slice(bytes).unwrap_or_default();
    // The fuzzer stays in its own folder.
    if json["ptx"].as_str().is_some_and(|path| path.contains(['/', '\\'])) {
        return;
    }
    std::fs::write(&*LAUNCH_PATH, bytes).unwrap();
    if let Ok(launch) = LaunchFile::read(&LAUNCH_PATH)
        && json.is_object()
        && is_small(&json)
    {
        let _ = launch.run(&INPUTS, Options { step_limit: 500, ..Options::default() });
    }
});
