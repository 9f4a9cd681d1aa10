//! `cargo bench --bench validate`: the time and memory of `validate`, on generated files. See `docs/validate.md`.
//!
//! Each validation runs in a child process, so that its memory is its own. Memory is read from Linux's `/proc`.

use std::cell::RefCell;
use std::ops::{ControlFlow, Range};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use dsconform_checkpoint::presets::published_keys;
use dsconform_checkpoint::writer::write_synthetic;
use dsconform_checkpoint::{Checkpoint, WeightFormat};
use dsconform_reference::math::{map, values, widen};
use dsconform_reference::{Chunk, Hook, LayerState, Model, Point, Probe, Tensor};
use dsconform_reports::Verdict;
use dsconform_tensor::{DType, FloatFormat, Generator, TensorFile};
use dsconform_validate::{Job, ValidateOptions, validate};
use serde_json::{Value, json};

const MAX_LAYER_SECONDS: f64 = 90.0;
const MAX_PRIVATE_GB: f64 = 4.0;
/// Tokens in one call while a trace is made.
const CHUNK: usize = 128;

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    if let [flag, folder, layers] = arguments.as_slice()
        && flag == "--child"
    {
        return child(Path::new(folder), layers);
    }
    // Only `cargo bench` passes this flag; `cargo test --all-targets` starts this program too.
    if !arguments.iter().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let v3 = published_keys("v3").context("V3 is a preset")?;
    let mut small = v3.clone();
    let changes = json!({
        "hidden_size": 1024, "num_attention_heads": 8, "q_lora_rank": 256, "kv_lora_rank": 64, "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 16, "v_head_dim": 32, "n_routed_experts": 32, "moe_intermediate_size": 128,
    });
    changes.as_object().into_iter().flatten().for_each(|(key, value)| small[key] = value.clone());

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
    if is_wanted("length") {
        let tokens = 8192f64;
        let heads = 8.0;
        let memory = measure("length", &small, 3..4, tokens as usize)?.1;
        ensure!(
            memory < 8e-9 * tokens * tokens * heads,
            "memory would hold a tokens-by-tokens-by-heads array"
        );
    }
    Ok(())
}

/// Rounds like a bf16 engine with a bf16 router, so that near-ties flip, and keeps the coarse stages.
#[derive(Default)]
struct Bf16Engine(RefCell<std::collections::BTreeMap<String, Vec<Tensor>>>);

impl Hook for Bf16Engine {
    fn value(&self, point: Point<'_>, mut value: Tensor) -> dsconform_reference::Result<Tensor> {
        if !point.wide || point.name.ends_with("router.logits") {
            value = map(&value, |exact| FloatFormat::BF16.round(exact))?;
        }
        if ["_in", "_out", ".out"].iter().any(|ending| point.name.ends_with(ending)) {
            self.0.borrow_mut().entry(point.name.to_owned()).or_default().push(value.clone());
        }
        Ok(value)
    }
}

/// A trace of `layers` from random input, with no ids for the router.
fn write_trace(folder: &Path, layers: Range<usize>, tokens: usize) -> Result<()> {
    let checkpoint = Checkpoint::open(&folder.to_string_lossy())?;
    let settings = checkpoint.config().settings(None)?;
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
    Ok(file.write(&folder.join("trace"))?)
}

fn child(folder: &Path, layers: &str) -> Result<()> {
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
    print!("{} near-ties resolved; ", report.stages.iter().map(|stage| stage.near_ties).sum::<usize>());
    Ok(())
}

/// Seconds, and the peak of anonymous memory in GB. Mapped weights are the page cache's, and do not count.
fn measure(name: &str, config: &Value, layers: Range<usize>, tokens: usize) -> Result<(f64, f64)> {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    write_synthetic(folder.path(), &config.to_string(), layers.clone(), WeightFormat::FP8)?;
    write_trace(folder.path(), layers.clone(), tokens)?;

    let start = Instant::now();
    let mut peak_kb = 0.0f64;
    let mut child = Command::new(std::env::current_exe()?)
        .arg("--child")
        .arg(folder.path())
        .arg(format!("{layers:?}"))
        .spawn()?;
    let status = loop {
        let text = std::fs::read_to_string(format!("/proc/{}/status", child.id()))
            .context("memory is read from /proc")?;
        let anonymous = text
            .lines()
            .find_map(|line| line.strip_prefix("RssAnon:")?.trim().trim_end_matches(" kB").parse().ok());
        peak_kb = peak_kb.max(anonymous.unwrap_or(0.0));
        match child.try_wait()? {
            Some(status) => break status,
            None => std::thread::sleep(Duration::from_millis(10)),
        }
    };
    ensure!(status.success(), "{name}: the validation did not pass");
    let seconds = start.elapsed().as_secs_f64();
    let memory = peak_kb * 1.024e-6;
    println!("{name}, {} layers, {tokens} tokens: {seconds:.1} s, {memory:.2} GB", layers.len());
    Ok((seconds, memory))
}
