//! What `bench` needs of a backend. The emulator is not one of these, since its speed says nothing about a GPU's.

use anyhow::Result;
use dsconform_conformance::{Architecture, Backend, Case, Op, check_op};
use dsconform_kernels::KernelError;
use dsconform_reports::{CheckReport, Peaks, Platform, Timing};
use dsconform_tensor::Call;

pub(crate) use dsconform_candidates::{Timed, Timer};

use crate::{SEED, cpu_peaks};

/// The platform of `backend` on `hardware`, with no driver and no thread count yet.
pub(crate) fn platform_of(backend: Backend, hardware: String) -> Platform {
    Platform {
        backend: backend.to_string(),
        hardware,
        debug_build: cfg!(debug_assertions),
        ..Platform::default()
    }
}

/// A backend's kernels, and a clock for them.
pub(crate) trait Target {
    fn backend(&self) -> Backend;

    fn platform(&self) -> Platform;

    fn is_gpu(&self) -> bool {
        self.backend() == Backend::Gpu
    }

    /// The architecture of its CUDA kernels, if they are not the default ones.
    fn architecture(&self) -> Option<Architecture> {
        None
    }

    /// The operation that it computes, if that is not a built-in one.
    fn own_operation(&self) -> Option<&'static dyn Op> {
        None
    }

    /// The cases of `op` that it times.
    fn benchmarks(&self, op: &dyn Op) -> Vec<Case>;

    /// Makes `call` resident, so that `op`'s kernel can be timed on it repeatedly.
    fn timer(&mut self, op: &'static dyn Op, call: Call) -> Result<Timer<'_>, KernelError>;

    /// The rates that no kernel exceeds here, from any cache and with any instruction, if they can be measured.
    fn limits(&mut self) -> Option<Peaks> {
        Some(cpu_peaks::limits())
    }

    /// Adds to `timing` what only the target knows about its latest timer.
    fn describe(&mut self, _op: &dyn Op, _timing: &mut Timing) {}

    /// Runs `op`'s conformance cases on these kernels.
    fn check(&mut self, op: &dyn Op) -> Result<CheckReport> {
        check_op(op, self.backend(), self.architecture(), SEED)
    }
}
