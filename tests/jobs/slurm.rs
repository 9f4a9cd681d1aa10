//! `examples/validate.sbatch`, with the variables that Slurm gives each task. `.ci/slurm` runs it under Slurm itself.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::common::dsconform_in;
use crate::recorded;

/// Runs task `id` of the array from `lowest` to `highest`, and gives its exit code.
fn task(folder: &Path, id: usize, [lowest, highest]: [usize; 2]) -> i32 {
    let config: Value = serde_json::from_slice(&fs::read(folder.join("model/config.json")).unwrap()).unwrap();
    let programs = Path::new(env!("CARGO_BIN_EXE_dsconform")).with_file_name("");
    let array = [("ID", id), ("MIN", lowest), ("MAX", highest), ("COUNT", highest + 1 - lowest)];
    let status = Command::new("bash")
        .args([concat!(env!("CARGO_MANIFEST_DIR"), "/examples/validate.sbatch"), "model", "golden"])
        .arg(config["num_hidden_layers"].to_string())
        .envs(array.map(|(name, value)| (format!("SLURM_ARRAY_TASK_{name}"), value.to_string())))
        .env("PATH", format!("{}:{}", programs.display(), std::env::var("PATH").unwrap()))
        .env("XDG_CACHE_HOME", folder)
        .current_dir(folder)
        .status();
    status.unwrap().code().unwrap()
}

#[test]
fn a_resubmitted_task_runs_its_own_layers_and_old_parts_complete_nothing() {
    let folder = recorded();
    let folder = folder.path();
    let part = |id: usize| fs::read(folder.join(format!("parts/{id}.json"))).ok();
    let merged = || dsconform_in(folder, &["report", "parts/1.json", "parts/2.json"]).code;
    assert_eq!(task(folder, 2, [2, 2]), 2);
    assert_eq!([task(folder, 1, [1, 2]), merged()], [0, 2]);
    let first = part(1);
    assert_eq!([task(folder, 2, [2, 2]), merged()], [0, 0]);
    assert_eq!(part(1), first);
    let layers = |id| serde_json::from_slice::<Value>(&part(id).unwrap()).unwrap()["layers"].clone();
    assert_eq!([&layers(1)["start"], &layers(1)["end"]], [&json!(0), &layers(2)["start"]]);

    // Part 2 is of a trace that has been replaced since.
    assert_eq!(dsconform_in(folder, crate::model::RECORD).code, 0);
    assert_eq!([task(folder, 1, [1, 2]), merged()], [0, 2]);
}
