//! The GPUs that the emulator models. Each is described here, and nowhere else.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A GPU model. It sets the instructions, the launch limits and the tensor cores' arithmetic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Card {
    /// Ampere, `sm_80`.
    A100,
    /// Hopper, `sm_90`.
    H100,
    /// Blackwell for data centres, `sm_100`.
    B200,
    /// Ada, `sm_89`.
    Rtx4090,
    /// Blackwell for desktops, `sm_120`.
    Rtx5090,
}

/// What a GPU is. The figures of the data-centre models are those of their SXM modules.
#[derive(Debug)]
pub struct Datasheet {
    /// As flags and manifests spell it.
    pub key: &'static str,
    /// As the driver reports it. Libraries choose their tuning files by it.
    pub name: &'static str,
    /// The 90 of `sm_90`.
    pub architecture: u32,
    /// The number of SMs.
    pub multiprocessors: u32,
    /// The most threads that an SM holds.
    pub threads_per_multiprocessor: u32,
    /// The most blocks that an SM holds.
    pub blocks_per_multiprocessor: u32,
    /// The most shared memory, static and dynamic, that one block may opt in to.
    pub shared_bytes_per_block: u32,
    /// The size of its memory.
    pub memory_bytes: u64,
    /// The size of the L2 cache.
    pub l2_bytes: u32,
    /// The SMs' boost clock.
    pub clock_khz: u32,
    /// The memory's clock. Each pin moves two bits in a cycle.
    pub memory_clock_khz: u32,
    /// The width of the memory bus.
    pub memory_bus_bits: u32,
    /// How fast its units are.
    pub rates: Rates,
    pub(crate) tensor_cores: TensorCores,
}

/// What one SM does in a cycle, and the cycles of a load. `docs/estimates.md` has the sources.
#[derive(Clone, Copy, Debug)]
pub struct Rates {
    /// Dense, on 16-bit operands with float32 sums. Operands of half the width double it.
    pub tensor_flops: u32,
    /// The same by `mma.sync`, which does not reach the peak of a GPU that has an asynchronous instruction.
    pub warp_tensor_flops: u32,
    /// Float32 multiply-adds.
    pub fp32_lanes: u32,
    /// Float64 multiply-adds.
    pub fp64_lanes: u32,
    /// The bytes from L2, while all SMs read.
    pub l2_bytes: u32,
    /// Of a load from L1, from L2 and from memory.
    pub load_cycles: [u32; 3],
}

/// How tensor cores add: `docs/emulator.md` has the evidence.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TensorCores {
    /// The bits of one operand whose products are added in one block.
    pub block_bits: u32,
    /// The fractional bits that survive the alignment of a block, for operands of 16 or 32 bits.
    pub fraction_bits: u32,
    /// The same for operands of 8 bits or fewer.
    pub fp8_fraction_bits: u32,
    /// Whether ptxas turns an FP8 `mma.sync` into two of f16 and an addition.
    pub widens_fp8_mma: bool,
}

const A100: Datasheet = Datasheet {
    key: "a100",
    name: "NVIDIA A100-SXM4-80GB",
    architecture: 80,
    multiprocessors: 108,
    threads_per_multiprocessor: 2048,
    blocks_per_multiprocessor: 32,
    shared_bytes_per_block: 163 << 10,
    memory_bytes: 80 << 30,
    l2_bytes: 40 << 20,
    clock_khz: 1_410_000,
    memory_clock_khz: 1_593_000,
    memory_bus_bits: 5120,
    rates: Rates {
        tensor_flops: 2048,
        warp_tensor_flops: 2048,
        fp32_lanes: 64,
        fp64_lanes: 32,
        l2_bytes: 35,
        load_cycles: [33, 206, 552],
    },
    tensor_cores: TensorCores {
        block_bits: 128,
        fraction_bits: 24,
        fp8_fraction_bits: 13,
        widens_fp8_mma: false,
    },
};

const RTX_4090: Datasheet = Datasheet {
    key: "rtx4090",
    name: "NVIDIA GeForce RTX 4090",
    architecture: 89,
    multiprocessors: 128,
    threads_per_multiprocessor: 1536,
    blocks_per_multiprocessor: 24,
    shared_bytes_per_block: 99 << 10,
    memory_bytes: 24 << 30,
    l2_bytes: 72 << 20,
    clock_khz: 2_520_000,
    memory_clock_khz: 10_501_000,
    memory_bus_bits: 384,
    rates: Rates {
        tensor_flops: 512,
        warp_tensor_flops: 512,
        fp32_lanes: 128,
        fp64_lanes: 2,
        l2_bytes: 15,
        load_cycles: [34, 274, 625],
    },
    tensor_cores: A100.tensor_cores,
};

const H100: Datasheet = Datasheet {
    key: "h100",
    name: "NVIDIA H100 80GB HBM3",
    architecture: 90,
    multiprocessors: 132,
    threads_per_multiprocessor: 2048,
    blocks_per_multiprocessor: 32,
    shared_bytes_per_block: 227 << 10,
    memory_bytes: 80 << 30,
    l2_bytes: 50 << 20,
    clock_khz: 1_980_000,
    memory_clock_khz: 2_619_000,
    memory_bus_bits: 5120,
    rates: Rates {
        tensor_flops: 4096,
        warp_tensor_flops: 2560,
        fp32_lanes: 128,
        fp64_lanes: 64,
        l2_bytes: 38,
        load_cycles: [32, 280, 686],
    },
    tensor_cores: TensorCores {
        block_bits: 256,
        fraction_bits: 25,
        fp8_fraction_bits: 13,
        widens_fp8_mma: true,
    },
};

const B200: Datasheet = Datasheet {
    key: "b200",
    name: "NVIDIA B200",
    architecture: 100,
    multiprocessors: 148,
    threads_per_multiprocessor: 2048,
    blocks_per_multiprocessor: 32,
    shared_bytes_per_block: 227 << 10,
    memory_bytes: 179 << 30,
    l2_bytes: 126 << 20,
    clock_khz: 1_965_000,
    memory_clock_khz: 3_996_000,
    memory_bus_bits: 7680,
    rates: Rates { tensor_flops: 8192, warp_tensor_flops: 2048, ..H100.rates },
    tensor_cores: TensorCores { fp8_fraction_bits: 25, ..H100.tensor_cores },
};

const RTX_5090: Datasheet = Datasheet {
    key: "rtx5090",
    name: "NVIDIA GeForce RTX 5090",
    architecture: 120,
    multiprocessors: 170,
    threads_per_multiprocessor: 1536,
    blocks_per_multiprocessor: 24,
    shared_bytes_per_block: 99 << 10,
    memory_bytes: 32 << 30,
    l2_bytes: 96 << 20,
    clock_khz: 2_407_000,
    memory_clock_khz: 14_001_000,
    memory_bus_bits: 512,
    rates: RTX_4090.rates,
    tensor_cores: TensorCores { widens_fp8_mma: false, ..B200.tensor_cores },
};

impl Card {
    /// Every model. PTX that names no card runs on the first that can run it.
    pub const ALL: [Self; 5] = [Self::A100, Self::H100, Self::B200, Self::Rtx4090, Self::Rtx5090];
    /// The registers of an SM of every model. A quarter of them serves each fourth warp.
    pub const REGISTERS_PER_MULTIPROCESSOR: u32 = 64 << 10;

    /// Its description.
    pub fn datasheet(self) -> &'static Datasheet {
        match self {
            Self::A100 => &A100,
            Self::H100 => &H100,
            Self::B200 => &B200,
            Self::Rtx4090 => &RTX_4090,
            Self::Rtx5090 => &RTX_5090,
        }
    }

    /// The 90 of `sm_90`.
    pub fn architecture(self) -> u32 {
        self.datasheet().architecture
    }

    /// The most shared memory, static and dynamic, that one block may opt in to.
    pub fn shared_bytes_per_block(self) -> u32 {
        self.datasheet().shared_bytes_per_block
    }

    /// The number of SMs.
    pub fn multiprocessors(self) -> u32 {
        self.datasheet().multiprocessors
    }

    /// Whether it has thread block clusters and TMA.
    pub fn has_clusters(self) -> bool {
        self.architecture() >= 90
    }

    /// How many blocks an SM holds at once, and at least one. Unknown `registers` set no limit.
    pub fn resident_blocks(self, warps: u32, shared_bytes: u32, registers: Option<u32>) -> u32 {
        /// What the system keeps of an SM's shared memory for each block.
        const RESERVED_BYTES: u32 = 1 << 10;
        let sheet = self.datasheet();
        let threads = sheet.threads_per_multiprocessor.min(registers.map_or(u32::MAX, Self::threads_with));
        let by_shared = (sheet.shared_bytes_per_block + RESERVED_BYTES) / (shared_bytes + RESERVED_BYTES);
        (threads / (32 * warps)).min(by_shared).clamp(1, sheet.blocks_per_multiprocessor)
    }

    /// How many threads with so many `registers` each fit on an SM. A thread's registers come in eights.
    pub fn threads_with(registers: u32) -> u32 {
        const QUARTERS: u32 = 4;
        const LANES: u32 = 32;
        let per_warp = registers.clamp(1, Self::REGISTERS_PER_MULTIPROCESSOR).next_multiple_of(8) * LANES;
        Self::REGISTERS_PER_MULTIPROCESSOR / QUARTERS / per_warp * QUARTERS * LANES
    }
}

impl fmt::Display for Card {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.datasheet().key)
    }
}

impl FromStr for Card {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|card| card.datasheet().key.eq_ignore_ascii_case(text.trim()));
        let keys = Self::ALL.map(|card| card.datasheet().key);
        found.ok_or_else(|| format!("unknown card `{text}`; the cards are {}", keys.join(", ")))
    }
}
