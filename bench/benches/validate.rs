//! `cargo bench --bench validate`: the time and memory of `validate`, on generated files. See `docs/validate.md`.

mod child;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use dsconform_checkpoint::presets::published_keys;
use dsconform_checkpoint::writer::write_synthetic;
use dsconform_checkpoint::{Checkpoint, WeightFormat};
use dsconform_reference::blocks::mla::Form;
use dsconform_reference::math::{map, narrow, values, widen};
use dsconform_reference::{Chosen, Chunk, Hook, LayerState, Model, Point, Probe, Tensor, TopK};
use dsconform_reports::Verdict;
use dsconform_tensor::{DType, FloatFormat, Generator, TensorFile};
use dsconform_validate::{Job, ValidateOptions, validate};
use serde_json::{Value, json};

const MAX_LAYER_SECONDS: f64 = 90.0;
const MAX_PRIVATE_GB: f64 = 4.0;
const SPEED_TOKENS: usize = 640;
const MAX_TIMES_FORWARD: f64 = 25.0;
/// Tokens in one call while a trace is made.
const CHUNK: usize = 128;

fn main() -> Result<()> {
    if let Some((folder, layers)) = child::task() {
        return validate_layers(&folder, &layers);
    }
    let arguments = Vec::from_iter(std::env::args().skip(1));
    // Only `cargo bench` passes this flag; `cargo test --all-targets` starts this program too.
    if !arguments.iter().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let v3 = published_keys("v3").context("V3 is a preset")?;
    let changes = json!({
        "hidden_size": 1024, "num_attention_heads": 8, "q_lora_rank": 256, "kv_lora_rank": 64, "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 16, "v_head_dim": 32, "n_routed_experts": 32, "moe_intermediate_size": 128,
    });
    let small = changed(&v3, changes);

    let is_wanted =
        |name: &str| arguments.iter().all(|filter| filter.starts_with("--") || name.contains(filter));
    if is_wanted("full-size") {
        let (seconds, memory) = measure("full-size V3 MoE layer", &v3, 3..4, 64)?;
        ensure!(seconds < MAX_LAYER_SECONDS && memory < MAX_PRIVATE_GB, "a target was missed");
    }
    if is_wanted("depth") {
        let memories = [measure("depth", &small, 3..5, 256)?.1, measure("depth", &small, 3..19, 256)?.1];
        ensure!(memories[1] < 1.5 * memories[0], "memory grows with the number of layers");
    }
    // V3's layer with narrow experts, which are read a tile at a time and take no memory.
    let narrow_experts = changed(&v3, json!({"n_routed_experts": 32, "moe_intermediate_size": 128}));
    if is_wanted("length") {
        let memory = measure("length", &narrow_experts, 3..4, 8192)?.1;
        ensure!(memory < MAX_PRIVATE_GB, "the memory target was missed");
    }
    // The shapes that `golden/capture/trained` gives SmolLM2-135M. A narrow model's GEMMs hide the least overhead.
    let narrow = json!({
        "hidden_size": 576, "intermediate_size": 1536, "first_k_dense_replace": 61, "num_attention_heads": 9,
        "num_key_value_heads": 9, "q_lora_rank": null, "kv_lora_rank": 576, "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 192, "v_head_dim": 64,
    });
    let v2_lite = published_keys("v2-lite").context("V2-Lite is a preset")?;
    for (name, config, layers) in
        [("speed-narrow", changed(&v3, narrow), 3..9), ("speed-v2-lite", v2_lite, 3..4)]
    {
        if is_wanted(name) {
            let seconds = measure(name, &config, layers.clone(), SPEED_TOKENS)?.0 / layers.len() as f64;
            let Some(forward) = forward_seconds(&config)? else {
                println!("the comparison is skipped: DSCONFORM_PYTHON must name a Python with transformers");
                continue;
            };
            println!(
                "a layer takes {seconds:.2} s, or {:.1} times transformers' {forward:.3} s",
                seconds / forward
            );
            ensure!(seconds < MAX_TIMES_FORWARD * forward, "the speed target was missed");
        }
    }
    Ok(())
}

fn changed(config: &Value, changes: Value) -> Value {
    let mut config = config.clone();
    changes.as_object().into_iter().flatten().for_each(|(key, value)| config[key] = value.clone());
    config
}

/// The time of transformers' float32 forward pass through one layer, on as many threads as `validate` has.
fn forward_seconds(config: &Value) -> Result<Option<f64>> {
    let Some(python) = std::env::var_os("DSCONFORM_PYTHON") else { return Ok(None) };
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../golden/capture/time_layer.py");
    let arguments =
        [config.to_string(), SPEED_TOKENS.to_string(), std::thread::available_parallelism()?.to_string()];
    let output = Command::new(python).arg(script).args(arguments).output().context("DSCONFORM_PYTHON")?;
    ensure!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(Some(String::from_utf8(output.stdout)?.trim().parse()?))
}

/// Rounds like a bf16 engine with a bf16 router, so that near-ties flip, and keeps the common stages.
#[derive(Default)]
struct Bf16Engine(RefCell<BTreeMap<String, Vec<Tensor>>>, RefCell<BTreeMap<String, Chosen>>);

impl Hook for Bf16Engine {
    fn value(&self, point: Point<'_>, mut value: Tensor) -> dsconform_reference::Result<Tensor> {
        if !point.wide || point.name.ends_with("router.logits") {
            value = map(&value, |exact| FloatFormat::BF16.round(exact))?;
        }
        if ["_in", "_out", ".out"].iter().any(|ending| point.name.ends_with(ending)) {
            self.0.borrow_mut().entry(point.name.to_owned()).or_default().push(narrow(&value)?);
        }
        Ok(value)
    }

    fn choice(&self, top_k: TopK<'_>, chosen: Chosen) -> dsconform_reference::Result<Chosen> {
        self.1.borrow_mut().entry(top_k.name.to_owned()).or_default().extend(chosen.clone());
        Ok(chosen)
    }
}

/// A trace of `layers` from random input.
fn write_trace(folder: &Path, layers: Range<usize>, tokens: usize) -> Result<()> {
    let checkpoint = Checkpoint::open(&folder.to_string_lossy())?;
    let mut settings = checkpoint.config().settings(None)?;
    settings.latent_attention_mut().for_each(|mla| mla.form = Form::Absorbed);
    let weights = checkpoint.weights(&settings);
    let engine = Bf16Engine::default();
    let input = Generator::new(0, "stream").tensor(DType::BF16, &[tokens, settings.hidden], 0.0, 1.0);
    let model = Model { settings: &settings, weights: &weights };
    let all = widen(&input)?;
    let mut states = vec![LayerState::default(); layers.len()];
    for start in (0..tokens).step_by(CHUNK) {
        let mut chunk = Chunk::at(start, &vec![0; CHUNK.min(tokens - start)]);
        let mut stream = all.narrow(0, start, chunk.tokens.len())?;
        for (layer, state) in layers.clone().zip(&mut states) {
            stream = model.layer(layer, &stream, &mut chunk, state, &Probe::new(&engine))?;
        }
    }
    let mut file = TensorFile::default();
    file.metadata.extend(
        [("engine", "generic"), ("dtype", "bfloat16")].map(|(key, value)| (key.to_owned(), value.to_owned())),
    );
    file.tensors.insert("input_ids".to_owned(), dsconform_tensor::Tensor::zeros(DType::I64, &[tokens]));
    file.tensors.insert(format!("layers.{}.out", layers.start - 1), input);
    for (name, chunks) in engine.0.into_inner() {
        let stage = values(&Tensor::cat(&chunks, 0)?)?;
        file.tensors.insert(
            name,
            dsconform_tensor::Tensor::from_fn(DType::BF16, &[tokens, settings.hidden], |at| stage[at]),
        );
    }
    for (name, rows) in engine.1.into_inner() {
        let ids = rows.concat();
        let ids =
            dsconform_tensor::Tensor::from_fn(DType::I32, &[tokens, rows[0].len()], |at| ids[at] as f64);
        file.tensors.insert(name, ids);
    }
    Ok(file.write(&folder.join("trace"))?)
}

fn validate_layers(folder: &Path, layers: &str) -> Result<()> {
    let options =
        ValidateOptions { layers: layers.parse().map_err(anyhow::Error::msg)?, ..Default::default() };
    let observer = |event| {
        if let dsconform_validate::Event::Estimate(time) = event {
            print!("estimated {:.0} s; ", time.as_secs_f64());
        }
        ControlFlow::Continue(())
    };
    let job = Job { state_folder: folder.join("state"), ..Job::new(&observer) };
    let report = validate(&folder.to_string_lossy(), &folder.join("trace"), &options, &job)?;
    ensure!(report.verdict == Verdict::Pass, "{report}");
    Ok(())
}

/// Seconds, and private memory in GB.
fn measure(name: &str, config: &Value, layers: Range<usize>, tokens: usize) -> Result<(f64, f64)> {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    write_synthetic(folder.path(), &config.to_string(), layers.clone(), WeightFormat::FP8)?;
    write_trace(folder.path(), layers.clone(), tokens)?;

    let (seconds, memory) = child::measure(folder.path(), &format!("{layers:?}")).context(name.to_owned())?;
    println!("{name}, {} layers, {tokens} tokens: {seconds:.1} s, {memory:.2} GB", layers.len());
    Ok((seconds, memory))
}
