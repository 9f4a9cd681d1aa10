//! What a launch did, in numbers that do not depend on the host.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

/// Totals over a launch. The same kernel, inputs and seed always give the same totals.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    /// PTX instructions issued, counted once for a warp.
    pub warp_instructions: u64,
    /// The same by kind, such as `fma`, `mma` or `ld.global`.
    pub instructions: BTreeMap<String, u64>,
    /// Bytes that threads asked to read from global memory.
    pub global_bytes_read: u64,
    /// Bytes that threads wrote to global memory.
    pub global_bytes_written: u64,
    /// The 32-byte sectors that each warp's read touched, summed.
    pub global_sectors_read: u64,
    /// The 32-byte sectors that each warp's write touched, summed.
    pub global_sectors_written: u64,
    /// Different bytes that the launch read: the least that has to come from memory.
    pub distinct_bytes_read: u64,
    /// Different bytes that the launch wrote.
    pub distinct_bytes_written: u64,
    /// Different 32-byte sectors that the launch read.
    pub distinct_sectors_read: u64,
    /// Different 32-byte sectors that the launch wrote.
    pub distinct_sectors_written: u64,
    /// Extra passes through shared memory because lanes wanted different words of one bank.
    pub shared_bank_conflicts: u64,
    /// Floating-point operations on tensor cores: two for each multiply-add.
    pub tensor_core_flops: u64,
}

impl AddAssign<&Self> for Counters {
    fn add_assign(&mut self, other: &Self) {
        self.warp_instructions += other.warp_instructions;
        for (kind, count) in &other.instructions {
            *self.instructions.entry(kind.clone()).or_default() += count;
        }
        self.global_bytes_read += other.global_bytes_read;
        self.global_bytes_written += other.global_bytes_written;
        self.global_sectors_read += other.global_sectors_read;
        self.global_sectors_written += other.global_sectors_written;
        self.distinct_bytes_read += other.distinct_bytes_read;
        self.distinct_bytes_written += other.distinct_bytes_written;
        self.distinct_sectors_read += other.distinct_sectors_read;
        self.distinct_sectors_written += other.distinct_sectors_written;
        self.shared_bank_conflicts += other.shared_bank_conflicts;
        self.tensor_core_flops += other.tensor_core_flops;
    }
}
