//! `cargo bench --bench v41`: the memory of each command on V4.1-Flash's layout, in sparse files. See `docs/v41.md`.

mod child;

use std::ops::ControlFlow;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use dsconform_checkpoint::presets::published_keys;
use dsconform_checkpoint::writer::write_synthetic;
use dsconform_checkpoint::{Checkpoint, Depth, WeightFormat};
use dsconform_reports::Verdict;
use dsconform_validate::{Job, Prompt, ValidateOptions, record, validate};
use serde_json::json;

const MAX_PRIVATE_GB: f64 = 4.0;
const PUBLISHED: WeightFormat = WeightFormat::fp8([32, 32], true);
/// A plain layer, one with Engram, and one with a compressor and an indexer.
const LAYERS: usize = 3;
const TOKENS: usize = 16;

fn main() -> Result<()> {
    if let Some((folder, command)) = child::task() {
        return run(&folder, &command);
    }
    // Only `cargo bench` passes this flag; `cargo test --all-targets` starts this program too.
    if !std::env::args_os().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let (whole, first) = (scratch.path().join("whole"), scratch.path().join("first"));
    let mut config = published_keys("v4.1-flash").context("V4.1 is a preset")?;
    config["num_nextn_predict_layers"] = json!(0);
    let of_v3 = ["first_k_dense_replace", "kv_lora_rank", "v_head_dim", "qk_nope_head_dim"];
    config.as_object_mut().context("a config is an object")?.retain(|key, _| !of_v3.contains(&key.as_str()));
    write_synthetic(&whole, &config.to_string(), 0..0, PUBLISHED)?;
    // The other commands refuse weights that are holes, and all the layers would take 300 GB of disk.
    let changes = [
        ("num_hidden_layers", json!(LAYERS)),
        ("compress_ratios", json!([0, 0, 2])),
        ("kv_source_layer_ids", json!([2])),
        ("index_source_layer_ids", json!([2])),
        ("candidate_source_layer_id", json!(-1)),
        ("engram_layer_ids", json!([1])),
        ("engram_num_embeddings", json!([config["engram_num_embeddings"][0]])),
    ];
    changes.into_iter().for_each(|(key, value)| config[key] = value);
    write_synthetic(&first, &config.to_string(), 0..LAYERS, PUBLISHED)?;

    for command in ["inspect", "scan", "record", "validate", "diff"] {
        let (seconds, memory) = child::measure(if command == "inspect" { &whole } else { &first }, command)?;
        println!("{command}: {seconds:.1} s, {memory:.2} GB");
        ensure!(memory < MAX_PRIVATE_GB, "the memory target was missed");
    }
    Ok(())
}

fn run(folder: &Path, command: &str) -> Result<()> {
    let (model, golden) = (folder.to_string_lossy(), folder.with_file_name("golden"));
    let observer = |_| ControlFlow::Continue(());
    let job = Job { state_folder: folder.with_file_name("state"), ..Job::new(&observer) };
    let problems = match command {
        "inspect" | "scan" => {
            let depth = if command == "scan" { Depth::Values } else { Depth::Headers };
            let inspection = Checkpoint::open(&model)?.inspect(depth, &|_, _| {})?;
            let inventory = inspection.inventory.context("no weights were read")?;
            print!("{} tensors, {:.0} GB; ", inventory.tensors, inventory.bytes as f64 / 1e9);
            inspection.findings.problems
        }
        "diff" => {
            Checkpoint::open(&model)?.compare(&Checkpoint::open(&model)?, &|_, _| {})?.findings.problems
        }
        "record" => {
            let tokens = Prompt::Ids(Vec::from_iter((1..=TOKENS).map(|index| 7919 * index)));
            return Ok(record(&model, &tokens, 0, &golden, &job).map(drop)?);
        }
        "validate" => {
            let report = validate(&model, &golden, &ValidateOptions::default(), &job)?;
            ensure!(report.verdict == Verdict::Pass, "{report}");
            return Ok(());
        }
        _ => bail!("there is no command `{command}`"),
    };
    ensure!(problems.is_empty(), "{problems:?}");
    Ok(())
}
