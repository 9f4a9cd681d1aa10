//! This program as its own child. criterion reads the process's arguments and prints to its standard output, so it
//! needs a process of its own. An environment variable says what the child is for.

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use dsconform_conformance::{CpuKernels, Tier};
use dsconform_reports::BenchReport;
use dsconform_tensor::{Cleanup, Scratch};
use serde::{Deserialize, Serialize};

use crate::{BenchOptions, Selection, suite};

const VARIABLE: &str = "DSCONFORM_BENCH_JOB";

/// `Serve` is asked of other releases too, so its spelling must stay.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Job {
    Suite { selection: Selection, is_full: bool, result: PathBuf },
    Serve,
    ServeCandidate(PathBuf),
    SelftestStep { step: crate::selftest::Step, folder: PathBuf },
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
            Self::ServeCandidate(file) => crate::paired::serve_with(CpuKernels, &[file]),
            Self::SelftestStep { step, folder } => step.work(&folder),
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

/// Does the job that this process was started for, if `bench` or `selftest` started it.
pub fn work_if_asked() -> Option<Result<()>> {
    let job = serde_json::from_str::<Job>(&std::env::var(VARIABLE).ok()?);
    Some(job.context(VARIABLE).and_then(Job::work))
}

/// Unlike a kill, this lets the child clean up after itself.
pub(crate) fn ask_to_end(id: u32) {
    #[cfg(unix)]
    if let Some(child) = rustix::process::Pid::from_raw(id as i32) {
        // It may be gone already.
        _ = rustix::process::kill_process(child, rustix::process::Signal::TERM);
    }
    #[cfg(not(unix))]
    let _ = id;
}

/// A child that an interruption of this process ends too.
pub(crate) fn spawn(command: &mut Command) -> std::io::Result<(Child, Cleanup)> {
    Cleanup::after(
        || command.spawn(),
        |child| {
            let id = child.id();
            move || ask_to_end(id)
        },
    )
}

pub(crate) fn run_suite(options: &BenchOptions) -> Result<BenchReport> {
    let scratch = Scratch::new().context("cannot make a temporary folder")?;
    let result = scratch.path().join("result.json");
    let selection = options.selection.clone();
    let is_full = options.tier == Tier::Full;
    let mut command =
        Job::Suite { selection, is_full, result: result.clone() }.command(&std::env::current_exe()?)?;
    command
        .arg("--bench")
        .args(&options.criterion_flags)
        .env("CRITERION_HOME", &options.criterion_home)
        // As a peer, candle gets as many threads as our kernels.
        .env("CANDLE_NUM_THREADS", rayon::current_num_threads().to_string())
        // glibc would otherwise charge the peers a page fault for each page of each temporary.
        .envs([("MALLOC_MMAP_MAX_", "0"), ("MALLOC_TRIM_THRESHOLD_", "4000000000")])
        .stdin(Stdio::null())
        .stdout(std::io::stderr());
    let (mut child, _cleanup) = spawn(&mut command).context("cannot start the benchmarks")?;
    let status = child.wait()?;
    ensure!(status.success(), "the benchmarks ended early, with {status}");
    Ok(serde_json::from_slice(&std::fs::read(&result)?)?)
}
