//! The launchers of the kernels in `cuda/`.
//!
//! Each launcher's `Params` mirrors the structure of that name in its source file, and so do its constants.

mod add_norm;
mod hyper;
mod memory;
mod mla;
mod rope;
mod routing;
#[cfg(test)]
mod tests;

use std::time::Duration;

use bytemuck::NoUninit;
use dsconform_tensor::{Call, DType};

use crate::KernelError;
use crate::device::{Address, Device, Launch};
use memory::Memory;

/// Checks a call, moves its tensors to the device, and gives the launches that compute it.
type Launcher = fn(&Call, &mut Memory) -> Result<Vec<Launch>, KernelError>;

/// A CUDA implementation of one operation.
#[derive(Clone, Copy, Debug)]
pub struct CudaKernel {
    /// The operation's name in `docs/ops.md`.
    pub op: &'static str,
    launcher: Launcher,
}

/// Every CUDA kernel.
pub const KERNELS: &[CudaKernel] = &[
    CudaKernel { op: "mla/decode", launcher: mla::decode },
    CudaKernel { op: "rope/append", launcher: rope::append },
    CudaKernel { op: "fp16/add_norm", launcher: add_norm::add_norm },
    CudaKernel { op: "routing/topk", launcher: routing::topk },
    CudaKernel { op: "hc/pre", launcher: hyper::pre },
    CudaKernel { op: "hc/post", launcher: hyper::post },
    CudaKernel { op: "hc/head", launcher: hyper::head },
];

impl CudaKernel {
    /// Computes `call` on `device`. Inputs and padding come back too, so that any stray write shows.
    pub fn run(&self, device: &mut dyn Device, call: &mut Call) -> Result<(), KernelError> {
        let mut prepared = self.prepare(device, call)?;
        prepared.run()?;
        prepared.download(call)
    }

    /// Moves `call` to `device`, to be run any number of times.
    pub fn prepare<'d>(&self, device: &'d mut dyn Device, call: &Call) -> Result<Prepared<'d>, KernelError> {
        let mut memory = Memory::new(device);
        let mut launches = (self.launcher)(call, &mut memory)?;
        // A call without tokens is valid, but an empty grid is not.
        launches.retain(|launch| !launch.grid.contains(&0));
        Ok(Prepared { memory, launches })
    }
}

/// A call whose tensors and workspaces stay on a device until this is dropped.
pub struct Prepared<'d> {
    memory: Memory<'d>,
    launches: Vec<Launch>,
}

impl Prepared<'_> {
    /// Runs all of the operation's launches, and waits for them.
    pub fn run(&mut self) -> Result<(), KernelError> {
        self.memory.device.launch(&self.launches)
    }

    /// Flushes the L2 cache, runs all of the launches, and gives their time by device events. Needs a GPU.
    pub fn time(&mut self) -> Result<Duration, KernelError> {
        self.memory.device.time(&self.launches)
    }

    /// Copies every tensor's whole storage back into the call that was prepared.
    pub fn download(&mut self, call: &mut Call) -> Result<(), KernelError> {
        self.memory.download(call)
    }
}

const WARP: usize = 32;

/// A count as a kernel takes it. Kernels may treat it as signed.
fn count(what: &str, value: usize) -> Result<u32, KernelError> {
    at_most(what, value, i32::MAX as usize)
}

fn at_most(what: &str, value: usize, limit: usize) -> Result<u32, KernelError> {
    if value > limit {
        return Err(KernelError::Unsupported(format!("{value} {what}; the kernel takes up to {limit}")));
    }
    Ok(value as u32)
}

/// Where slot 0 of a cache would lie, if `first_slot` is at `held`. Nothing is allocated there, so a kernel reaches
/// its entries only if its offsets do not wrap.
fn pool_start(held: Address, first_slot: usize, entry_width: usize, dtype: DType) -> Address {
    held.wrapping_sub((first_slot as u64).wrapping_mul((entry_width * dtype.size()) as u64))
}

/// Threads, in whole warps, for `items` pieces of work in equal passes of at most `most` threads.
fn threads_for(items: usize, most: usize) -> usize {
    items.div_ceil(items.div_ceil(most)).next_multiple_of(WARP)
}

impl Launch {
    /// A row of blocks without dynamic shared memory, of the entry that is named after its module and type.
    fn simple(
        module: &'static str,
        dtype: DType,
        blocks: usize,
        threads: usize,
        params: &impl NoUninit,
    ) -> Result<Self, KernelError> {
        Ok(Self {
            module,
            entry: format!("{module}_{}", dtype.short_name()),
            grid: [count("blocks", blocks)?, 1, 1],
            threads: threads as u32,
            shared_bytes: 0,
            params: bytemuck::bytes_of(params).to_vec(),
        })
    }
}
