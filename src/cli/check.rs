//! `dsconform check`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use dsconform::{Backend, Baseline, Candidate, Card, CaseList, CheckOptions, Shard, Tier};
use dsconform_reports::Record;

use super::candidates::CandidateFlags;
use super::inputs::Inputs;
use super::output::{Answer, show_progress};
use super::results::ReportFlag;

/// Check the kernels against the float64 reference, and the reference against traces of upstream engines
#[derive(clap::Args)]
#[command(after_help = "Examples:
  dsconform check
  dsconform check mla/decode routing --backend emulator --seed 7
  dsconform check --candidate router.toml --config config.json
  dsconform check --candidate decode.toml --shape length=32768,queries=4
  dsconform check sm90a --backend gpu --tier full
  dsconform check --shard 1/4 --require gate.txt --json")]
pub struct Check {
    /// An area (`mla`), an op (`hc/pre`), a case, or any part of a name (`.bf16`)
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,
    /// Run only these: golden, reference, gpu, emulator, cpu, torch, candle, ggml [default: the first five, if this machine has them]
    #[arg(long = "backend", value_name = "BACKEND", value_delimiter = ',')]
    backends: Vec<Backend>,
    #[command(flatten)]
    candidates: CandidateFlags,
    /// Run cases of this model's sizes and settings in place of the built-in ones
    #[arg(long, value_name = "CONFIG", conflicts_with = "replay")]
    config: Option<PathBuf>,
    /// Run this shape in place of the built-in cases; `dsconform list OP` has the names
    #[arg(long, value_name = "NAME=VALUE,...", conflicts_with_all = ["replay", "config"])]
    shape: Option<String>,
    /// Seed of the inputs and of the emulator's warp order
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// quick, or full: more shapes, three warp orders, and published sizes on a GPU or CPU
    #[arg(long, default_value = "quick")]
    tier: Tier,
    /// Run the K-th of N shards of the selected cases
    #[arg(long, value_name = "K/N")]
    shard: Option<Shard>,
    /// Fail unless the cases listed in FILE run
    #[arg(long, value_name = "FILE")]
    require: Option<PathBuf>,
    /// Expect the cases listed in FILE to fail, and fail if one of them passes
    #[arg(long, value_name = "FILE")]
    expect_fail: Option<PathBuf>,
    /// The GPU that the emulator imitates: a100, h100, b200, rtx4090 or rtx5090 [default: the PTX's target; h100 for Triton]
    #[arg(long)]
    card: Option<Card>,
    /// Fail if a kernel's error has grown markedly since this output of `check --json`
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// Shrink failing cases, and save each in DIR as one file
    #[arg(long, value_name = "DIR")]
    save_failures: Option<PathBuf>,
    /// Run these saved cases in place of the built-in ones
    #[arg(long, value_name = "FILE", num_args = 1..)]
    replay: Vec<PathBuf>,
    /// Do not match a failure against the known faults
    #[arg(long)]
    no_diagnosis: bool,
    #[command(flatten)]
    report: ReportFlag,
}

impl Check {
    pub fn run(self) -> Result<Answer> {
        let named = [&self.config, &self.require, &self.expect_fail, &self.baseline].into_iter().flatten();
        let pending = self.report.open(Inputs::of(named).and(&self.candidates.files).and(&self.replay))?;
        // A case is saved under its own name, so a replayed one would replace its file.
        if let Some(folder) = &self.save_failures {
            let mut saved = self
                .replay
                .iter()
                .filter_map(|file| Some(folder.join(file.canonicalize().ok()?.file_name()?)));
            saved
                .try_for_each(|file| Inputs::of(&self.replay).spare_file(&file))
                .context("--save-failures")?;
        }
        let mut options = CheckOptions::default();
        options.filters = self.filters;
        options.backends = self.backends;
        options.seed = self.seed;
        options.shard = self.shard;
        options.card = self.card;
        options.save_failures = self.save_failures;
        options.replay = self.replay;
        options.tier = self.tier;
        options.skips_diagnosis = self.no_diagnosis;
        options.config = self.config;
        options.shape = self.shape;
        let read = |file| Ok(self.candidates.device.into_iter().fold(Candidate::read(file)?, Candidate::on));
        options.candidates = self.candidates.files.iter().map(read).collect::<Result<_>>()?;
        options.baseline = self.baseline.as_deref().map(Baseline::read).transpose()?;
        if let Some(path) = &self.require {
            options.required = CaseList::required(path)?;
        }
        if let Some(path) = &self.expect_fail {
            options.expected_failures = CaseList::expected_failures(path)?;
        }
        let mut report = dsconform_conformance::check(&options, &show_progress)?;
        for replay in report.cases.iter_mut().filter_map(|case| case.replay.as_mut()) {
            *replay = replay.replacen("dsconform", &program(), 1);
        }
        pending.write(Record::Check(report.clone()))?;
        Answer::of(report.verdict, &report)
    }
}

/// This program as it was called, so that a replay command works where `dsconform` is not on the path.
fn program() -> String {
    let is_plain = |path: &String| {
        path.chars().all(|character| character.is_alphanumeric() || "/._-".contains(character))
    };
    let path = std::env::args_os().next().and_then(|path| path.into_string().ok());
    path.filter(is_plain).unwrap_or("dsconform".to_owned())
}
