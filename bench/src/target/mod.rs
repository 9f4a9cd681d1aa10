//! What kernels are timed on. The emulator is not among these: its speed says nothing of a card's.

mod candidate;
mod cpu;
mod gpu;
mod peer;
mod yardstick;

use anyhow::Result;
use dsconform_conformance::{Architecture, Backend, Case, Op, check_op};
use dsconform_kernels::KernelError;
use dsconform_reports::{CheckReport, Platform, Roofs, Timing};
use dsconform_tensor::Call;

pub(crate) use cpu::Cpu;
pub(crate) use dsconform_candidates::{Timed, Timer};
pub(crate) use gpu::Gpu;
pub(crate) use peer::Peer;
pub(crate) use yardstick::Yardstick;

use crate::SEED;

/// Kernels, and a clock for them.
pub(crate) trait Target {
    fn backend(&self) -> Backend;

    fn is_card(&self) -> bool {
        self.backend() == Backend::Gpu
    }

    fn hardware(&self) -> String;

    fn driver(&self) -> Option<String> {
        None
    }

    fn threads(&self) -> Option<usize> {
        None
    }

    /// That of its CUDA kernels, if they are not the default ones.
    fn architecture(&self) -> Option<Architecture> {
        None
    }

    /// The cases of `op` that it times.
    fn benchmarks(&self, op: &dyn Op) -> Vec<Case>;

    /// Makes `op`'s kernel ready to compute `call` again and again.
    fn timer(&mut self, op: &'static dyn Op, call: Call) -> Result<Timer<'_>, KernelError>;

    /// The rates that no kernel exceeds here, from any cache and with any instruction, if they can be measured.
    fn limits(&mut self) -> Option<Roofs> {
        Some(yardstick::limits())
    }

    /// Adds what only it knows of its latest timer.
    fn describe(&mut self, _op: &dyn Op, _timing: &mut Timing) {}

    /// Runs `op`'s conformance cases on these kernels.
    fn check(&mut self, op: &dyn Op) -> Result<CheckReport> {
        check_op(op, self.backend(), self.architecture(), SEED)
    }

    fn platform(&self) -> Platform {
        Platform {
            backend: self.backend().to_string(),
            hardware: self.hardware(),
            driver: self.driver(),
            threads: self.threads(),
            debug_build: cfg!(debug_assertions),
        }
    }
}
