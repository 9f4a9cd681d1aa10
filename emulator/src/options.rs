//! The settings of an emulated device.

use crate::Card;

/// The emulator's settings.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// The GPU to emulate. `None` follows each module's `.target`.
    pub card: Option<Card>,
    /// Seeds the order in which warps are scheduled.
    pub seed: u64,
    /// Picks another order for the same seed, and changes nothing else.
    pub warp_order: u64,
    /// The most warp instructions that one block, or one cluster, may run.
    pub step_limit: u64,
    /// Makes each approximate instruction err within its documented bound, by an amount that depends only
    /// on its input and the seed. Otherwise it gives the rounded exact value.
    pub perturb_approximations: bool,
    /// Whether the compiler replicates values across threads, as Triton does. Within a block it is then no race if one
    /// instruction stores copies that differ in their rounding to shared memory, or if a load comes before a store in
    /// the code and its thread drops the value.
    pub replicates_values: bool,
    /// Whether launches are cooperative, so that `grid.sync()` works and all blocks must fit on the GPU at once.
    pub is_cooperative: bool,
    /// Whether each launch keeps a [trace](crate::Emulator::take_trace) of some of its blocks.
    pub keeps_trace: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            card: None,
            seed: 0,
            warp_order: 0,
            step_limit: 100_000_000,
            perturb_approximations: false,
            replicates_values: false,
            is_cooperative: false,
            keeps_trace: false,
        }
    }
}
