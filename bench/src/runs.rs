//! Lists or runs the selected benchmarks.

use std::io::{BufRead, BufReader, IsTerminal, Write, stderr};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use dsconform_conformance::Tier;
use dsconform_reports::{BenchReport, Verdict};
use dsconform_tensor::Scratch;

use crate::job::{Job, spawn};
use crate::{Log, Registers, Selection, counting, plan};

/// What to measure, and how.
#[derive(Clone, Debug, Default)]
pub struct BenchOptions {
    /// The benchmarks.
    pub selection: Selection,
    /// How long each is sampled.
    pub tier: Tier,
    /// Whether registers are counted, and with what.
    pub registers: Registers,
    /// criterion's own flags, without a filter.
    pub criterion_flags: Vec<String>,
    /// Where criterion keeps its samples and baselines.
    pub criterion_home: std::path::PathBuf,
}

/// The names of the selected benchmarks that this machine can run. It is an error if a filter or a backend has none.
pub fn list(selection: &Selection, tier: Tier) -> Result<Vec<String>> {
    let plan = plan::Plan::open(selection, tier)?;
    let timed = plan.benchmarks.iter().map(|own| own.name.clone());
    let names = Vec::from_iter(timed.chain(plan.counted_names()).chain(counting::names(selection, tier)));
    selection.require_all_used(&names)?;
    Ok(names)
}

/// Checks, times and counts the kernels that [`list`] names. criterion runs in a child, which is this program again: its `main`
/// must call [`work_if_asked`](crate::work_if_asked).
pub fn run(options: &BenchOptions, log: Log) -> Result<BenchReport> {
    let mut report = run_suite(options, log)?;
    counting::count(&options.selection, options.tier, &options.registers, &mut report, log)?;
    if !report.has_figures() {
        report.verdict = report.verdict.max(Verdict::Inconclusive);
    }
    Ok(report)
}

fn run_suite(options: &BenchOptions, log: Log) -> Result<BenchReport> {
    let scratch = Scratch::new().context("cannot make a temporary folder")?;
    let result = scratch.path().join("result.json");
    let selection = options.selection.clone();
    let is_full = options.tier == Tier::Full;
    let mut command =
        Job::Suite { selection, is_full, registers: options.registers.clone(), result: result.clone() }
            .command(&std::env::current_exe()?)?;
    command
        .arg("--bench")
        .args(&options.criterion_flags)
        .env("CRITERION_HOME", &options.criterion_home)
        // As a peer, candle gets as many threads as our kernels.
        .env("CANDLE_NUM_THREADS", rayon::current_num_threads().to_string())
        // glibc would otherwise charge the peers a page fault for each page of each temporary.
        .envs([("MALLOC_MMAP_MAX_", "0"), ("MALLOC_TRIM_THRESHOLD_", "4000000000")])
        .stdin(Stdio::null())
        .stdout(stderr())
        .stderr(if stderr().is_terminal() { Stdio::inherit() } else { Stdio::piped() });
    let (mut child, _cleanup) = spawn(&mut command).context("cannot start the benchmarks")?;
    // Outside a terminal, criterion prints four lines of progress for each benchmark.
    for line in child.stderr.take().into_iter().flat_map(|pipe| BufReader::new(pipe).split(b'\n')) {
        match String::from_utf8_lossy(&line?).as_ref() {
            line if line.starts_with("Benchmarking ") => log(line),
            line => _ = writeln!(stderr(), "{line}"),
        }
    }
    let status = child.wait()?;
    ensure!(status.success(), "the benchmarks ended early, with {status}");
    Ok(serde_json::from_slice(&std::fs::read(&result)?)?)
}
