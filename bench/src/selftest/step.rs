//! One step of a self-test: the work that its process does, and that process as its parent sees it.

use std::fmt;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::process::{Child, Stdio};
use std::time::Instant;

use anyhow::{Context, Result};
use dsconform_kernels::device::GpuDevice;
use dsconform_reports::{
    Distance, KernelCheck, ProbeResult, SelftestReport, TargetedTiming, Untimed, Verdict,
};
use dsconform_tensor::{Cleanup, Scratch};
use serde::{Deserialize, Serialize};

use super::{checks, probes, timings};
use crate::child::{Job, spawn};

/// The findings of a step, one line of JSON each.
const FINDINGS: &str = "findings";
/// Seconds for the kernels of one call. Ours take milliseconds, so a hang need not cost the usual minute.
const KERNEL_TIMEOUT: &str = "10";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Step {
    /// The default tier of each of an operation's kernels.
    Check {
        op: String,
        on_gpu: bool,
        is_hopper: bool,
    },
    /// The full tier of its Hopper kernel, which has the sizes that are timed.
    CheckHopperInFull(String),
    /// The same cases on the GPU and on the emulator.
    Compare {
        op: String,
        is_hopper: bool,
    },
    Probe {
        on_gpu: bool,
    },
    /// The benchmarks of `ops` that have a target, or the others. `passed` has operations and architectures.
    Time {
        ops: Vec<String>,
        has_target: bool,
        passed: Vec<(String, String)>,
    },
}

#[derive(Serialize, Deserialize)]
pub(super) enum Finding {
    Check(KernelCheck),
    Probe(ProbeResult),
    Distance(Distance),
    Timing(Box<TargetedTiming>),
    Untimed(Untimed),
}

/// Takes a finding as soon as it is made.
pub(super) type Tell<'a> = &'a mut dyn FnMut(Finding) -> Result<()>;

impl Finding {
    pub fn verdict(&self) -> Verdict {
        match self {
            Self::Check(check) => check.verdict,
            Self::Untimed(untimed) => untimed.verdict,
            Self::Probe(probe) if probe.contradictions > 0 => Verdict::Fail,
            Self::Probe(_) | Self::Distance(_) | Self::Timing(_) => Verdict::Pass,
        }
    }

    pub fn lacked_memory(&self) -> bool {
        let Self::Check(check) = self else { return false };
        let mut messages = check.skipped.keys().chain(check.failures.iter().flat_map(|case| &case.message));
        messages.any(|message| message.contains(GpuDevice::NO_ROOM))
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Check { op, .. } => write!(f, "check {op}"),
            Self::CheckHopperInFull(op) => write!(f, "check {op} sm90a in the full tier"),
            Self::Compare { op, .. } => write!(f, "compare {op} with the emulator"),
            Self::Probe { .. } => write!(f, "probe the emulator's assumptions"),
            Self::Time { has_target: true, .. } => write!(f, "time the benchmarks that have a target"),
            Self::Time { has_target: false, .. } => write!(f, "time the other benchmarks"),
        }
    }
}

impl Step {
    /// With what it needs of the earlier steps' findings.
    pub(super) fn knowing(mut self, report: &SelftestReport) -> Self {
        if let Self::Time { passed, .. } = &mut self {
            let kernel = |check: &KernelCheck| (check.op.clone(), check.architecture.clone());
            let (good, bad): (Vec<_>, Vec<_>) =
                report.kernels.iter().partition(|check| check.verdict == Verdict::Pass);
            let bad = Vec::from_iter(bad.into_iter().map(kernel));
            *passed = good.into_iter().map(kernel).filter(|own| !bad.contains(own)).collect();
        }
        self
    }

    /// Does the step in this process, and writes its findings into `folder`.
    pub(crate) fn work(&self, folder: &Path) -> Result<()> {
        let mut file = File::create(folder.join(FINDINGS))?;
        let tell = &mut |finding| Ok(file.write_all((serde_json::to_string(&finding)? + "\n").as_bytes())?);
        match *self {
            Self::Check { ref op, on_gpu, is_hopper } => checks::check_kernels(op, on_gpu, is_hopper, tell),
            Self::CheckHopperInFull(ref op) => checks::check_hopper_in_full(op, tell),
            Self::Compare { ref op, is_hopper } => checks::compare(op, is_hopper, tell),
            Self::Probe { on_gpu } => probes::probe(on_gpu, tell),
            Self::Time { ref ops, has_target, ref passed } => timings::time(ops, has_target, passed, tell),
        }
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
