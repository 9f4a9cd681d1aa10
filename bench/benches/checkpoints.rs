//! `cargo bench --bench checkpoints`: the speed of reading checkpoints, on generated files. See `docs/checkpoints.md`.

use std::fs::File;
use std::hint::black_box;
use std::io::{Read, Seek};
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use cpu_time::ProcessTime;
use dsconform_checkpoint::presets::published_keys;
use dsconform_checkpoint::writer::{write_synthetic, write_synthetic_gguf};
use dsconform_checkpoint::{Checkpoint, Depth, Inventory, WeightFormat};
use dsconform_reference::math::matrix;
use dsconform_reference::{Role, WeightSpec, Weights, weight_specs};
use rayon::prelude::*;
use serde_json::json;

const ROUNDS: usize = 5;
/// As many of V3's experts as keep one layer under 3 GB of disk.
const STORED_EXPERTS: usize = 56;
const V3_EXPERTS: usize = 256;

const MAX_INSPECT_SECONDS: f64 = 2.0;
const LEAST_SCAN_SHARE: f64 = 0.7;
/// The scales of a GGUF lie within its blocks, and have to be gathered.
const LEAST_GGUF_SCAN_SHARE: f64 = 0.5;
const GGUF_SPLITS: usize = 9;
const MAX_LAYER_SECONDS: f64 = 60.0;

fn main() -> Result<()> {
    // Only `cargo bench` passes this flag; `cargo test --all-targets` starts this program too.
    if !std::env::args_os().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let whole = scratch.path().join("whole");
    let layer = scratch.path().join("layer");
    let mut config = published_keys("v3").context("V3 is a preset")?;
    write_synthetic(&whole, &config.to_string(), 0..0, WeightFormat::FP8)?;
    let whole_gguf =
        write_synthetic_gguf(&scratch.path().join("whole"), &config.to_string(), GGUF_SPLITS, false)?;
    let changes = [
        ("num_hidden_layers", 1),
        ("first_k_dense_replace", 0),
        ("num_nextn_predict_layers", 0),
        ("vocab_size", 1024),
        ("n_routed_experts", STORED_EXPERTS),
    ];
    changes.into_iter().for_each(|(key, value)| config[key] = json!(value));
    write_synthetic(&layer, &config.to_string(), 0..1, WeightFormat::FP8)?;

    config["n_routed_experts"] = json!(2 * STORED_EXPERTS);
    let layer_gguf = write_synthetic_gguf(&scratch.path().join("layer"), &config.to_string(), 1, true)?;

    println!("{} threads; files in the page cache", rayon::current_num_threads());
    println!("Q4_K_M in GGUF");
    let of_gguf = [headers(&whole_gguf)?, scan(&layer_gguf, LEAST_GGUF_SCAN_SHARE)?];
    println!("FP8 in safetensors");
    let of_safetensors =
        [headers(&whole)?, scan(&layer.join("model.safetensors"), LEAST_SCAN_SHARE)?, matmuls(&layer)?];
    ensure!(of_safetensors.iter().chain(&of_gguf).all(|&is_met| is_met), "a target was missed");
    Ok(())
}

fn open(folder: &Path) -> Result<Checkpoint> {
    Ok(Checkpoint::open(folder.to_str().context("the target folder's path is not UTF-8")?)?)
}

fn inspect(folder: &Path, depth: Depth) -> Result<Inventory> {
    let inspection = open(folder)?.inspect(depth, &|_, _| {})?;
    ensure!(inspection.findings.problems.is_empty(), "{:?}", inspection.findings.problems);
    inspection.inventory.context("no weights were read")
}

fn headers(folder: &Path) -> Result<bool> {
    let Inventory { shards, tensors, .. } = inspect(folder, Depth::Headers)?;
    let time = Time::median((0..ROUNDS).map(|_| Time::of(|| inspect(folder, Depth::Headers))))?;
    println!("inspect, {shards} shards and {tensors} tensors: {time}; the target is {MAX_INSPECT_SECONDS} s");
    Ok(time.wall < MAX_INSPECT_SECONDS)
}

fn scan(file: &Path, least_share: f64) -> Result<bool> {
    let gigabytes = inspect(file, Depth::Values)?.bytes as f64 / 1e9;
    let rounds =
        (0..ROUNDS).map(|_| (Time::of(|| read_all(file)), Time::of(|| inspect(file, Depth::Values))));
    let (reads, scans): (Vec<_>, Vec<_>) = rounds.unzip();
    let read = Time::median(reads)?;
    let scan = Time::median(scans)?;
    let share = read.wall / scan.wall;
    println!("reading {gigabytes:.2} GB: {read}\nscanning them: {scan}");
    println!(
        "the scan has {:.0}% of the speed of reading; the target is {:.0}%",
        100.0 * share,
        100.0 * least_share
    );
    Ok(share >= least_share)
}

/// The baseline has every thread too, and a buffer that stays in cache.
fn read_all(path: &Path) -> Result<()> {
    const PIECE: u64 = 64 << 20;
    (0..path.metadata()?.len().div_ceil(PIECE)).into_par_iter().try_for_each(|piece| {
        let mut file = File::open(path)?;
        let mut buffer = vec![0; 256 << 10];
        file.seek_relative((piece * PIECE) as i64)?;
        let mut piece = file.take(PIECE);
        while piece.read(black_box(&mut buffer))? > 0 {}
        Ok(())
    })
}

/// The matmuls of one MoE layer for 64 tokens: once exactly, and once for 16 noisy replicas.
fn matmuls(folder: &Path) -> Result<bool> {
    let checkpoint = open(folder)?;
    let settings = checkpoint.config().settings(None)?;
    let weights = checkpoint.weights(&settings);
    let specs = weight_specs(&settings);
    let matrices = specs.iter().filter(|spec| spec.role == Role::Matrix && spec.name.starts_with("layers."));
    let (experts, dense): (Vec<_>, Vec<_>) = matrices.partition(|spec| spec.name.contains(".experts."));
    let mut seconds = 0.0;
    for (label, specs, count, rows) in [
        ("experts", &experts, 3 * V3_EXPERTS, 2),
        ("dense matrices", &dense, dense.len(), 64),
        ("experts", &experts, 3 * V3_EXPERTS, 37),
        ("dense matrices", &dense, dense.len(), 1024),
    ] {
        let apply = |spec: &&WeightSpec| {
            let x = matrix(1, spec.shape[1], |_, column| (column % 7) as f64)?
                .broadcast_as((rows, spec.shape[1]))?;
            weights.linear(&spec.name)?.apply(&x).map(|y| drop(black_box(y)))
        };
        let time = Time::of(|| Ok(specs.iter().cycle().take(count).try_for_each(apply)?))?;
        println!("{rows} rows through the {label}: {time}");
        seconds += time.wall;
    }
    println!("the layer's matmuls take {seconds:.1} s; the target is {MAX_LAYER_SECONDS} s");
    Ok(seconds < MAX_LAYER_SECONDS)
}

/// Seconds by the wall clock, and of CPU time, which a busy machine distorts less.
#[derive(Clone, Copy)]
struct Time {
    wall: f64,
    cpu: f64,
}

impl Time {
    fn of<T>(work: impl FnOnce() -> Result<T>) -> Result<Self> {
        let start = Instant::now();
        let cpu_start = ProcessTime::now();
        black_box(work()?);
        Ok(Self { wall: start.elapsed().as_secs_f64(), cpu: cpu_start.elapsed().as_secs_f64() })
    }

    fn median(times: impl IntoIterator<Item = Result<Self>>) -> Result<Self> {
        let mut times = times.into_iter().collect::<Result<Vec<_>>>()?;
        times.sort_by(|a, b| a.wall.total_cmp(&b.wall));
        Ok(times[times.len() / 2])
    }
}

impl std::fmt::Display for Time {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:.2} s ({:.2} s of CPU)", self.wall, self.cpu)
    }
}
