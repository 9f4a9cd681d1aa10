//! How much work a backend can afford, and what a case costs.

use dsconform_tensor::{Call, Tensor};

use crate::{Backend, Op, Tier};

/// How far the generated cases go on one backend.
#[derive(Clone, Copy, Debug)]
pub struct Effort {
    /// The kind of device: [`Backend::Gpu`], [`Backend::Emulator`] or [`Backend::Cpu`].
    pub(crate) device: Backend,
    /// Whether to try every published width, each large size with several sets of features, and many sizes in between.
    /// The built-in kernels' fixed cases already cover most of those.
    pub(crate) is_thorough: bool,
}

impl Effort {
    /// The effort for a kernel on `device`. Candidates get more than built-in kernels, of which a run has dozens.
    pub fn new(device: Backend, is_candidate: bool, tier: Tier) -> Self {
        let device = if matches!(device, Backend::Gpu | Backend::Emulator) { device } else { Backend::Cpu };
        Self { device, is_thorough: is_candidate || tier == Tier::Full }
    }

    /// How many elements of a large call the reference computes.
    pub(crate) fn judged_elements(self) -> usize {
        if self.is_thorough { 80_000 } else { 15_000 }
    }

    /// How many warp instructions a block may run when the emulator runs only some blocks of a grid.
    pub(super) fn step_limit(self) -> u64 {
        if self.is_thorough { 60_000_000 } else { 1_000_000 }
    }

    /// The cost, in the units of [`Self::cost`], of the one case that takes an axis to its limit.
    pub(super) fn for_limit(self) -> f64 {
        if self.is_thorough {
            5.0
        } else if self.device == Backend::Emulator {
            0.5
        } else {
            1.0
        }
    }

    /// The cost limit of a case that tests features or a sequence of calls rather than a size.
    pub(super) fn for_small(self) -> f64 {
        if self.is_thorough { 0.04 } else { 0.008 }
    }

    /// The cost limit of any other case.
    pub(super) fn for_variant(self) -> f64 {
        if self.is_thorough { 0.3 } else { 0.1 }
    }

    /// Estimates the seconds that one core takes to draw and compute such a call. The estimate decides which cases run,
    /// so it must not depend on the machine.
    pub(super) fn cost(self, op: &dyn Op, shape_only: &Call) -> f64 {
        let work = op.work(shape_only).unwrap_or_default();
        let elements: usize =
            shape_only.inputs.values().chain(shape_only.outputs.values()).map(Tensor::element_count).sum();
        let (per_byte, per_flop, per_token) = match self.device {
            Backend::Emulator => (10.0, 1.25, 40_000.0),
            Backend::Cpu => (1.0, 0.1, 1000.0),
            _ => (0.0, 0.001, 0.0),
        };
        // Each split of the keys writes float32 partial outputs, which a second launch reads.
        let outputs: usize = shape_only.outputs.values().map(Tensor::element_count).sum();
        let partial_bytes = 8 * outputs * shape_only.settings.count("splits").unwrap_or(0);
        let computing = per_byte * (work.bytes as f64 + partial_bytes as f64)
            + per_flop * work.flops as f64
            + per_token * work.tokens as f64;
        // However short a paged sequence is, it takes a whole tile of heads and keys.
        let sequences = shape_only.inputs.get("page_table").map_or(0, |table| table.shape()[0]);
        1e-9 * (20.0 * elements as f64 + computing + 12.0 * per_token * sequences as f64)
    }
}
