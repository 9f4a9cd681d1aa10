//! The launchers of the kernels in `cuda/`.
//!
//! Each launcher's `Params` mirrors the structure of that name in its source file, and so do its constants.

mod add_norm;
mod compressor;
mod fp8;
mod hyper;
mod indexer;
mod launch;
mod matmul;
mod memory;
mod moe;
mod prefill;
mod probes;
mod registry;
mod roofs;
mod rope;
mod routing;
mod split_attention;
#[cfg(test)]
mod tests;

use std::time::Duration;

use dsconform_tensor::Call;

use crate::KernelError;
use crate::device::{ChosenBlocks, Clock, Device, Launch};
pub use launch::pool_start;
pub use memory::{Memory, workspace_bytes};
pub use probes::Probe;
pub use registry::{Architecture, CudaKernel, KERNELS, kernels_for};
pub use roofs::Roof;

/// The setting in which a finished call has the size of its grids together.
pub const LAUNCHED_BLOCKS: &str = "launched_blocks";

impl CudaKernel {
    /// Says in `call` how it rounds: Hopper's kernels sum FP8 products on FP8 tensor cores.
    pub fn declare(&self, call: &mut Call) {
        if self.architecture == Architecture::Sm90a {
            call.settings.set("fp8_sums", true);
        }
    }

    /// Computes `call` on `device`. Inputs and padding come back too, so that any stray write shows.
    pub fn run(&self, device: &mut dyn Device, call: &mut Call) -> Result<(), KernelError> {
        self.declare(call);
        let mut prepared = self.prepare(device, call)?;
        prepared.run()?;
        prepared.download(call)
    }

    /// Moves `call` to `device`, to be run any number of times.
    pub fn prepare<'d>(&self, device: &'d mut dyn Device, call: &Call) -> Result<Prepared<'d>, KernelError> {
        if self.architecture == Architecture::Sm90a && !device.properties().is_hopper {
            return Err(KernelError::Unsupported("the card is no Hopper".into()));
        }
        Prepared::new(device, call, |memory| (self.launcher)(call, memory))
    }
}

/// A call whose tensors and workspaces stay on a device until this is dropped. Its launches are fixed, as they are
/// in a CUDA graph.
pub struct Prepared<'d> {
    memory: Memory<'d>,
    launches: Vec<Launch>,
}

impl<'d> Prepared<'d> {
    /// Lets `launcher` move what it needs of `call` to `device`, and plan its launches.
    pub fn new(
        device: &'d mut dyn Device,
        call: &Call,
        launcher: impl FnOnce(&mut Memory<'d>) -> Result<Vec<Launch>, KernelError>,
    ) -> Result<Self, KernelError> {
        let mut memory = Memory::new(device, call);
        let mut launches = launcher(&mut memory)?;
        // A call without tokens is valid, but an empty grid is not.
        launches.retain(|launch| !launch.grid.contains(&0));
        let needed = launches.iter().map(|launch| launch.shared_bytes).max().unwrap_or(0);
        let available = memory.card.shared_bytes_per_block;
        if needed as usize > available {
            let reason = format!("a block needs {needed} bytes of shared memory; the card has {available}");
            return Err(KernelError::Unsupported(reason));
        }
        Ok(Self { memory, launches })
    }

    /// The kernels that it runs, in order.
    pub fn launches(&self) -> &[Launch] {
        &self.launches
    }

    /// Runs all of the operation's launches, and waits for them.
    pub fn run(&mut self) -> Result<(), KernelError> {
        self.memory.device.launch(&self.launches)
    }

    /// The time of all of the launches, `calls` times over, each time from a cold L2 cache. Needs a GPU.
    pub fn time(&mut self, clock: Clock, calls: u64) -> Result<Duration, KernelError> {
        self.memory.device.time(&self.launches, clock, calls)
    }

    /// Overwrites the device's tensors with those of `call`, which must be a valid call of the same shapes and settings.
    pub fn refill(&mut self, call: &Call) -> Result<(), KernelError> {
        self.memory.refill(call)
    }

    /// Zeroes the buffer of [`Memory::zeros`] that is called `label` again.
    pub fn clear(&mut self, label: &str) -> Result<(), KernelError> {
        self.memory.clear(label)
    }

    /// Copies every tensor's whole storage back into the call that was prepared. A call that chose its blocks is also
    /// told how many there were.
    pub fn download(&mut self, call: &mut Call) -> Result<(), KernelError> {
        if ChosenBlocks::of(&call.settings).is_some() {
            call.settings.set(LAUNCHED_BLOCKS, self.launches.iter().map(Launch::blocks).sum::<usize>());
        }
        self.memory.download(call)
    }
}
