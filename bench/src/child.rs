//! The entry point of a child process that `bench` or `selftest` has started.

use anyhow::{Context, Result};
use dsconform_conformance::{CpuKernels, Tier};

use crate::job::{Job, VARIABLE};
use crate::{paired, selftest, suite};

/// Does the job that this process was started for, if `bench` or `selftest` started it.
pub fn work_if_asked() -> Option<Result<()>> {
    let job = serde_json::from_str(&std::env::var(VARIABLE).ok()?);
    Some(job.context(VARIABLE).and_then(work))
}

fn work(job: Job) -> Result<()> {
    match job {
        Job::Serve => paired::serve(CpuKernels),
        Job::ServeCandidate(file) => paired::serve_with(CpuKernels, &[file]),
        Job::SelftestStep { step, folder } => selftest::work(&step, &folder),
        Job::Suite { selection, is_full, registers, result } => {
            // A panic in a benchmark becomes its reason for having no timing.
            std::panic::set_hook(Box::new(|panic| {
                eprintln!("error: {}", panic.payload_as_str().unwrap_or("a benchmark panicked"));
            }));
            let report = suite::run(&selection, if is_full { Tier::Full } else { Tier::Quick }, &registers)?;
            std::fs::write(&result, serde_json::to_vec(&report)?)
                .with_context(|| result.display().to_string())
        }
    }
}
