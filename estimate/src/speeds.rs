//! The model's constants, and what they make of a card's datasheet. Times are in cycles of the boost clock.

use dsconform_emulator::{Card, Rates};

/// From one node of a CUDA graph to the first block of the next.
pub(crate) const LAUNCH_SECONDS: f64 = 1.0e-6;
/// From a block's end until the next one's warps run in its place.
pub(crate) const BLOCK_START: f64 = 300.0;
/// From a branch's predicate to the next instruction.
pub(crate) const BRANCH: f64 = 10.0;
/// From a barrier's last arrival to the next instruction of those that wait.
pub(crate) const BARRIER: f64 = 25.0;
/// What TMA adds to the latency of a load.
pub(crate) const TMA: f64 = 170.0;
/// From the end of an asynchronous product to the use of its sums.
pub(crate) const TENSOR_DRAIN: f64 = 60.0;
/// The share of the memory's peak that refreshes and turnarounds leave.
const MEMORY_EFFICIENCY: f64 = 0.9;
/// The share of the tensor cores' peak that the power limit leaves, since the clock falls while they are busy.
const TENSOR_EFFICIENCY: f64 = 0.8;
/// What one SM can take from L2 in a cycle while others are idle.
const PORT_BYTES: f64 = 64.0;
pub(crate) const SCHEDULERS: usize = 4;
pub(crate) const SECTOR_BYTES: f64 = 32.0;
/// One pass over the banks of shared memory.
pub(crate) const WAVEFRONT_BYTES: f64 = 128.0;

/// What one SM sees of its card during a launch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Speeds {
    pub rates: Rates,
    /// The cycles for which a sector occupies this SM's share of L2.
    pub l2_sector: f64,
    /// The same of memory, for a sector that the block reads or writes for the first time. That is less than a whole
    /// sector's if other blocks use it too.
    pub memory_sector: [f64; 2],
    /// The latency of such a read.
    pub first_read: f64,
}

pub(crate) fn hertz(card: Card) -> f64 {
    f64::from(card.datasheet().clock_khz) * 1e3
}

pub(crate) fn peak_bytes_per_second(card: Card) -> f64 {
    let sheet = card.datasheet();
    2.0 * f64::from(sheet.memory_clock_khz) * 1e3 * f64::from(sheet.memory_bus_bits / 8)
}

impl Speeds {
    /// For an SM that does `share` of the launch's work. `unshared` is the part of a block's new sectors, read and
    /// written, that no other block has brought in. Blocks of one wave wait for those together.
    pub fn new(card: Card, share: f64, unshared: [f64; 2], waves: f64) -> Self {
        let rates = card.datasheet().rates;
        let l2_bytes = f64::from(rates.l2_bytes * card.multiprocessors()) * share;
        let memory_bytes = MEMORY_EFFICIENCY * peak_bytes_per_second(card) / hertz(card) * share;
        let [_, l2, memory] = rates.load_cycles.map(f64::from);
        Self {
            rates,
            l2_sector: SECTOR_BYTES / l2_bytes.min(PORT_BYTES),
            memory_sector: unshared.map(|part| part * SECTOR_BYTES / memory_bytes),
            first_read: l2 + (memory - l2) * unshared[0].max(1.0 / waves).min(1.0),
        }
    }

    /// The cycles for which so many FLOPs on 16-bit operands occupy one scheduler's tensor core.
    pub fn tensor_cycles(&self, flops: f64, is_asynchronous: bool) -> f64 {
        let sustained = TENSOR_EFFICIENCY * f64::from(self.rates.tensor_flops);
        let rate =
            if is_asynchronous { sustained } else { sustained.min(self.rates.warp_tensor_flops.into()) };
        flops * SCHEDULERS as f64 / rate
    }
}
