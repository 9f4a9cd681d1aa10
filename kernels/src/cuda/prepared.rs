//! A call that is resident on a device, with its launches planned.

use std::time::Duration;

use dsconform_tensor::Call;

use super::Memory;
use super::launch::Launches;
use crate::KernelError;
use crate::device::{ChosenBlocks, Clock, Device, Launch};

/// The setting in which a finished call reports how many blocks its grids had in all.
pub const LAUNCHED_BLOCKS: &str = "launched_blocks";

/// A call whose tensors and workspaces stay on a device until this is dropped. Its launches are fixed, as they are
/// in a CUDA graph.
pub struct Prepared<'d> {
    pub(super) memory: Memory<'d>,
    pub(super) launches: Vec<Launch>,
}

impl<'d> Prepared<'d> {
    /// Lets `launcher` upload what it needs of `call` to `device`, and plan its launches.
    pub fn new(
        device: &'d mut dyn Device,
        call: &Call,
        launcher: impl FnOnce(&mut Memory<'d>) -> Launches,
    ) -> Result<Self, KernelError> {
        let mut memory = Memory::new(device, call);
        let mut launches = launcher(&mut memory)?;
        // A call without tokens is valid, but an empty grid is not.
        launches.retain(|launch| !launch.grid.contains(&0));
        let needed = launches.iter().map(|launch| launch.shared_bytes).max().unwrap_or(0);
        let available = memory.card.shared_bytes_per_block;
        if needed as usize > available {
            let reason = format!("a block needs {needed} bytes of shared memory; the GPU has {available}");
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

    /// Times `calls` runs of all of the launches, each from a cold L2 cache. Needs a GPU.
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

    /// Copies every tensor's whole storage back into the call that was prepared. A call that ran only chosen blocks
    /// also gets [`LAUNCHED_BLOCKS`].
    pub fn download(&mut self, call: &mut Call) -> Result<(), KernelError> {
        if ChosenBlocks::of(&call.settings).is_some() {
            call.settings.set(LAUNCHED_BLOCKS, self.launches.iter().map(Launch::blocks).sum::<usize>());
        }
        self.memory.download(call)
    }
}
