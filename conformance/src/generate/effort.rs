//! How much a backend can afford, and what a case costs.

use dsconform_tensor::{Call, Tensor};

use crate::{Backend, Op, Tier};

/// How far the generated cases go on one backend.
#[derive(Clone, Copy, Debug)]
pub struct Effort {
    /// The kind of device: [`Backend::Gpu`], [`Backend::Emulator`] or [`Backend::Cpu`].
    pub(crate) device: Backend,
    /// Whether every published width is tried, each large size with several sets of features, and many sizes between.
    /// The built-in kernels meet most of those in their chosen cases.
    pub(crate) is_thorough: bool,
}

impl Effort {
    /// For a kernel on `device`. One run judges few of users' kernels, and dozens of ours.
    pub fn new(device: Backend, is_candidate: bool, tier: Tier) -> Self {
        let device = if matches!(device, Backend::Gpu | Backend::Emulator) { device } else { Backend::Cpu };
        Self { device, is_thorough: is_candidate || tier == Tier::Full }
    }

    /// The elements of a large call that the reference computes.
    pub(crate) fn judged_elements(self) -> usize {
        if self.is_thorough { 80_000 } else { 15_000 }
    }

    /// The warp instructions that a chosen block may take.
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

    /// The cost of a case that is about features or runs of calls, and no size.
    pub(super) fn for_small(self) -> f64 {
        if self.is_thorough { 0.04 } else { 0.008 }
    }

    /// The cost of any other case.
    pub(super) fn for_variant(self) -> f64 {
        if self.is_thorough { 0.3 } else { 0.1 }
    }

    /// Roughly the seconds that one core takes to draw a call like `sketch` and to compute it. It only decides which
    /// cases run, so it must not depend on the machine.
    pub(super) fn cost(self, op: &dyn Op, sketch: &Call) -> f64 {
        let work = op.work(sketch).unwrap_or_default();
        let elements: usize =
            sketch.inputs.values().chain(sketch.outputs.values()).map(Tensor::element_count).sum();
        let (per_byte, per_flop, per_token) = match self.device {
            Backend::Emulator => (10.0, 1.25, 40_000.0),
            Backend::Cpu => (1.0, 0.1, 1000.0),
            _ => (0.0, 0.001, 0.0),
        };
        // Each split of the keys writes float32 partial outputs, which a second launch reads.
        let outputs: usize = sketch.outputs.values().map(Tensor::element_count).sum();
        let partial_bytes = 8 * outputs * sketch.settings.count("splits").unwrap_or(0);
        let computing = per_byte * (work.bytes as f64 + partial_bytes as f64)
            + per_flop * work.flops as f64
            + per_token * work.tokens as f64;
        // However short a paged sequence is, it takes a whole tile of heads and keys.
        let sequences = sketch.inputs.get("page_table").map_or(0, |table| table.shape()[0]);
        1e-9 * (20.0 * elements as f64 + computing + 12.0 * per_token * sequences as f64)
    }
}
