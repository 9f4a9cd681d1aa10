//! What kernels are timed on. The emulator is not among these: its speed says nothing of a card's.

mod cpu;
mod gpu;
mod peer;

use std::time::Duration;

use anyhow::Result;
use dsconform_conformance::{Architecture, Backend, Case, Op, check_op};
use dsconform_kernels::KernelError;
use dsconform_reports::{CheckReport, Platform};
use dsconform_tensor::Call;

pub(crate) use cpu::Cpu;
pub(crate) use gpu::Gpu;
pub(crate) use peer::Peer;

use crate::SEED;

/// Makes a number of calls, and says how long they took.
pub(crate) type Timer<'a> = Box<dyn FnMut(u64) -> Result<Duration, KernelError> + 'a>;

/// Kernels, and a clock for them.
pub(crate) trait Target {
    fn backend(&self) -> Backend;

    fn hardware(&self) -> String;

    fn threads(&self) -> Option<usize> {
        None
    }

    /// That of its CUDA kernels, if they are not the default ones.
    fn architecture(&self) -> Option<Architecture> {
        None
    }

    /// The cases of `op` that it times.
    fn benchmarks(&self, op: &dyn Op) -> Vec<Case> {
        op.benchmarks()
    }

    /// How the last timer computed its call, if there was a choice.
    fn form(&self) -> Option<String> {
        None
    }

    /// Makes `op`'s kernel ready to compute `call` again and again.
    fn timer(&mut self, op: &'static str, call: Call) -> Result<Timer<'_>, KernelError>;

    /// Runs `op`'s conformance cases on these kernels.
    fn check(&mut self, op: &dyn Op) -> Result<CheckReport> {
        check_op(op, self.backend(), self.architecture(), SEED)
    }

    fn platform(&self) -> Platform {
        Platform {
            backend: self.backend().to_string(),
            hardware: self.hardware(),
            threads: self.threads(),
            debug_build: cfg!(debug_assertions),
        }
    }
}
