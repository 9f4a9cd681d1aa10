//! A user's kernel, by the clock of its own process or of its card.

use anyhow::Result;
use dsconform_conformance::{Backend, Case, Entrant, Op, check_entrant};
use dsconform_kernels::KernelError;
use dsconform_reports::{CheckReport, Roofs, Timing};
use dsconform_tensor::Call;

use super::{Gpu, Target, Timer, cpu, gpu, yardstick};
use crate::SEED;

/// How many of its check's cases are timed, for an operation with no benchmark that suits the device.
const STAND_INS: usize = 3;

impl Target for Entrant {
    fn backend(&self) -> Backend {
        Backend::Candidate
    }

    fn is_card(&self) -> bool {
        self.like() == Backend::Gpu
    }

    fn hardware(&self) -> String {
        self.kernel.site().hardware.unwrap_or_else(cpu::processor)
    }

    fn driver(&self) -> Option<String> {
        self.kernel.site().software.filter(|_| self.is_card())
    }

    fn threads(&self) -> Option<usize> {
        self.kernel.site().threads
    }

    fn benchmarks(&self, op: &dyn Op) -> Vec<Case> {
        if op.name() != self.op.name() {
            return Vec::new();
        }
        let large = if self.is_card() { op.card_benchmarks() } else { Vec::new() };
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

    fn limits(&mut self) -> Option<Roofs> {
        if self.is_card() { Gpu::open(None).ok()?.limits() } else { Some(yardstick::limits()) }
    }

    fn describe(&mut self, _: &dyn Op, timing: &mut Timing) {
        timing.form = Some(self.kernel.name().to_owned());
    }

    fn check(&mut self, _: &dyn Op) -> Result<CheckReport> {
        check_entrant(self, SEED)
    }
}
