//! Runs a step in a process of its own: the child's side, and then the parent's.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::process::{Child, Stdio};
use std::time::Instant;

use anyhow::{Context, Result};
use dsconform_kernels::device::GpuDevice;
use dsconform_tensor::{Cleanup, Scratch};

use super::finding::Finding;
use super::{Step, checks, probes, timings};
use crate::job::{Job, spawn};

/// The findings of a step, one line of JSON each.
const FINDINGS: &str = "findings";
/// Seconds for the kernels of one call. Ours take milliseconds, so a hang need not cost the usual minute.
const KERNEL_TIMEOUT: &str = "10";

/// Does `step` in this process, and writes its findings into `folder`.
pub(crate) fn work(step: &Step, folder: &Path) -> Result<()> {
    let mut file = File::create(folder.join(FINDINGS))?;
    let sink = &mut |finding| Ok(file.write_all((serde_json::to_string(&finding)? + "\n").as_bytes())?);
    match *step {
        Step::Check { ref op, on_gpu, is_hopper } => checks::check_kernels(op, on_gpu, is_hopper, sink),
        Step::CheckHopperInFull(ref op) => checks::check_hopper_in_full(op, sink),
        Step::Compare { ref op, is_hopper } => checks::compare(op, is_hopper, sink),
        Step::Probe { on_gpu } => probes::probe(on_gpu, sink),
        Step::Time { ref ops, has_target, ref passed } => timings::time(ops, has_target, passed, sink),
    }
}

/// A step's process.
pub(super) struct Running {
    pub step: Step,
    pub start: Instant,
    process: Child,
    scratch: Scratch,
    _cleanup: Cleanup,
}

impl Running {
    const ERRORS: &str = "errors";

    pub fn start(step: Step) -> Result<Self> {
        let scratch = Scratch::new().context("cannot make a temporary folder")?;
        let job = Job::SelftestStep { step: step.clone(), folder: scratch.path().to_owned() };
        let mut command = job.command(&std::env::current_exe()?)?;
        if std::env::var_os(GpuDevice::TIMEOUT_VARIABLE).is_none() {
            command.env(GpuDevice::TIMEOUT_VARIABLE, KERNEL_TIMEOUT);
        }
        command
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(File::create(scratch.path().join(Self::ERRORS))?);
        let (process, _cleanup) = spawn(&mut command).with_context(|| format!("cannot start to {step}"))?;
        Ok(Self { step, start: Instant::now(), process, scratch, _cleanup })
    }

    pub fn has_ended(&mut self) -> bool {
        !matches!(self.process.try_wait(), Ok(None))
    }

    /// Ends the process if need be. Gives its findings, and why there may be more to find.
    pub fn finish(mut self) -> Result<(Vec<Finding>, Option<String>)> {
        let ending = self.process.try_wait()?;
        self.end();
        let read = |name| std::fs::read_to_string(self.scratch.path().join(name)).unwrap_or_default();
        let unfinished = match ending {
            Some(status) if status.success() => None,
            Some(status) => Some(format!("its process ended with {status}: {}", read(Self::ERRORS).trim())),
            None => Some("its time ran out".to_owned()),
        };
        // A line without its end was cut short.
        let lines = read(FINDINGS);
        let findings =
            lines.split_inclusive('\n').filter(|line| line.ends_with('\n')).map(serde_json::from_str);
        Ok((findings.collect::<Result<_, _>>()?, unfinished))
    }

    /// Its GPU worker ends by itself once it is gone.
    fn end(&mut self) {
        // These fail only if it has ended already.
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.end();
    }
}
