//! Times a user's kernel, by the clock of its own process or of its GPU.

use anyhow::Result;
use dsconform_candidates::Site;
use dsconform_conformance::{Backend, Case, Op, UserKernel, check_user_kernel};
use dsconform_kernels::KernelError;
use dsconform_reports::{CheckReport, Peaks, Platform, Timing};
use dsconform_tensor::Call;

use super::{Gpu, cpu, gpu};
use crate::target::{Target, Timer, platform_of};
use crate::{SEED, cpu_peaks};

/// How many of its check's cases are timed, for an operation with no benchmark that suits the device.
const STAND_INS: usize = 3;

impl Target for UserKernel {
    fn backend(&self) -> Backend {
        Backend::Candidate
    }

    fn is_gpu(&self) -> bool {
        self.like() == Backend::Gpu
    }

    fn platform(&self) -> Platform {
        let Site { hardware, software, threads, .. } = self.kernel.site();
        let driver = software.filter(|_| self.is_gpu());
        Platform { driver, threads, ..platform_of(self.backend(), hardware.unwrap_or_else(cpu::processor)) }
    }

    fn own_operation(&self) -> Option<&'static dyn Op> {
        self.kernel.manifest().is_own_operation().then_some(self.op)
    }

    fn benchmarks(&self, op: &dyn Op) -> Vec<Case> {
        if op.name() != self.op.name() {
            return Vec::new();
        }
        let large = if self.is_gpu() { op.gpu_benchmarks() } else { Vec::new() };
        let published = Vec::from_iter(op.benchmarks().into_iter().chain(large));
        if !published.is_empty() {
            return published;
        }
        let taken = op.cases().into_iter().filter(|case| self.kernel.takes(&case.call(SEED)));
        taken.take(STAND_INS).collect()
    }

    fn timer(&mut self, op: &'static dyn Op, call: Call) -> Result<Timer<'_>, KernelError> {
        self.kernel.timer(&call, gpu::clock_for(op, &call))
    }

    fn limits(&mut self) -> Option<Peaks> {
        if self.is_gpu() { Gpu::open(None).ok()?.limits() } else { Some(cpu_peaks::limits()) }
    }

    fn describe(&mut self, _: &dyn Op, timing: &mut Timing) {
        timing.form = Some(self.kernel.name().to_owned());
    }

    fn check(&mut self, _: &dyn Op) -> Result<CheckReport> {
        check_user_kernel(self, SEED)
    }
}
