//! What a step of a self-test reports to its parent.

use anyhow::Result;
use dsconform_kernels::device::GpuDevice;
use dsconform_reports::{Distance, KernelCheck, ProbeResult, TargetedTiming, Untimed, Verdict};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub(super) enum Finding {
    Check(KernelCheck),
    Probe(ProbeResult),
    Distance(Distance),
    Timing(Box<TargetedTiming>),
    Untimed(Untimed),
}

/// Takes a finding as soon as it is made.
pub(super) type Sink<'a> = &'a mut dyn FnMut(Finding) -> Result<()>;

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
