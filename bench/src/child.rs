//! This program as its own child. criterion reads the process's arguments and prints to its standard output, so it
//! needs a process of its own. An environment variable says what the child is for.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use dsconform_conformance::{CpuKernels, Tier};
use dsconform_reports::BenchReport;
use serde::{Deserialize, Serialize};

use crate::{BenchOptions, Selection, suite};

const VARIABLE: &str = "DSCONFORM_BENCH_JOB";

/// `Serve` is asked of other releases too, so its spelling must stay.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Job {
    Suite { selection: Selection, is_full: bool, result: PathBuf },
    Serve,
}

impl Job {
    pub fn command(&self, program: &Path) -> Result<Command> {
        let mut command = Command::new(program);
        command.env(VARIABLE, serde_json::to_string(self)?);
        Ok(command)
    }

    fn work(self) -> Result<()> {
        match self {
            Self::Serve => crate::serve(CpuKernels),
            Self::Suite { selection, is_full, result } => {
                // A panic in a benchmark becomes its reason for having no timing.
                std::panic::set_hook(Box::new(|panic| {
                    eprintln!("error: {}", panic.payload_as_str().unwrap_or("a benchmark panicked"));
                }));
                let report = suite::run(&selection, if is_full { Tier::Full } else { Tier::Quick })?;
                std::fs::write(&result, serde_json::to_vec(&report)?)
                    .with_context(|| result.display().to_string())
            }
        }
    }
}

/// Does the job that this process was started for, if `bench` started it.
pub fn work_if_asked() -> Option<Result<()>> {
    let job = serde_json::from_str::<Job>(&std::env::var(VARIABLE).ok()?);
    Some(job.context(VARIABLE).and_then(Job::work))
}

pub(crate) fn run_suite(options: &BenchOptions) -> Result<BenchReport> {
    let result = tempfile::NamedTempFile::new().context("cannot make a temporary file")?.into_temp_path();
    let (selection, is_full) = (options.selection.clone(), options.tier == Tier::Full);
    let status = Job::Suite { selection, is_full, result: result.to_path_buf() }
        .command(&std::env::current_exe()?)?
        .arg("--bench")
        .args(&options.criterion_flags)
        .env("CRITERION_HOME", &options.criterion_home)
        // As a peer, candle gets as many threads as our kernels.
        .env("CANDLE_NUM_THREADS", rayon::current_num_threads().to_string())
        // glibc would otherwise charge the peers a page fault for each page of each temporary.
        .envs([("MALLOC_MMAP_MAX_", "0"), ("MALLOC_TRIM_THRESHOLD_", "4000000000")])
        .stdin(Stdio::null())
        .stdout(std::io::stderr())
        .status()
        .context("cannot start the benchmarks")?;
    ensure!(status.success(), "the benchmarks ended early, with {status}");
    Ok(serde_json::from_slice(&std::fs::read(&result)?)?)
}
