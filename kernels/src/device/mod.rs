//! Where CUDA kernels run. Launchers are written once against [`Device`], so the emulator tests a GPU's host code.

mod emulated;
mod gpu;

use std::time::Duration;

pub use dsconform_emulator::{Card, Counters, TensorMap};
pub use emulated::{EmulatedDevice, StandIn};
pub use gpu::{GpuDevice, Monitor, Reading};

use crate::KernelError;

/// A place in a device's global memory. 0 is null.
pub type Address = u64;

/// What launchers need to know of a card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Properties {
    /// Streaming multiprocessors.
    pub multiprocessors: usize,
    /// The most shared memory, static and dynamic, that one block may opt in to.
    pub shared_bytes_per_block: usize,
    /// Whether it has compute capability 9.0, the only one that runs `sm_90a`.
    pub is_hopper: bool,
}

impl From<Card> for Properties {
    fn from(card: Card) -> Self {
        Self {
            multiprocessors: card.multiprocessors() as usize,
            shared_bytes_per_block: card.shared_bytes_per_block() as usize,
            is_hopper: card == Card::H100,
        }
    }
}

/// One run of a kernel whose only parameter is a structure.
#[derive(Clone, Debug)]
pub struct Launch {
    /// The name of the source file, without `.cu`.
    pub module: &'static str,
    /// The kernel's name.
    pub entry: String,
    pub(crate) grid: [u32; 3],
    /// Of a block.
    pub threads: u32,
    /// Dynamic shared memory.
    pub shared_bytes: u32,
    pub(crate) params: Vec<u8>,
}

/// A GPU, or a stand-in for one. Every method returns once its work is done.
pub trait Device {
    /// The card, in words.
    fn name(&self) -> String;

    /// The card's size.
    fn properties(&self) -> Properties;

    /// A buffer whose every byte is poison, and counts as uninitialised. Faults may call it `label`.
    fn allocate(&mut self, label: &str, bytes: usize) -> Result<Address, KernelError>;

    /// Releases a buffer of [`Self::allocate`].
    fn free(&mut self, buffer: Address) -> Result<(), KernelError>;

    /// Copies to the device.
    fn upload(&mut self, target: Address, bytes: &[u8]) -> Result<(), KernelError>;

    /// Copies to the device, where the bytes still count as uninitialised.
    fn soil(&mut self, target: Address, bytes: &[u8]) -> Result<(), KernelError> {
        self.upload(target, bytes)
    }

    /// Copies from the device.
    fn download(&mut self, source: Address, bytes: &mut [u8]) -> Result<(), KernelError>;

    /// The device's own encoding of `map`, whose boxes have rows of 128 bytes, swizzled.
    fn tensor_map(&mut self, map: &TensorMap) -> Result<[u8; 128], KernelError>;

    /// Runs kernels in order.
    fn launch(&mut self, launches: &[Launch]) -> Result<(), KernelError>;

    /// Runs kernels in order `calls` times, each time from a cold L2 cache, and gives their time on the device.
    fn time(&mut self, launches: &[Launch], clock: Clock, calls: u64) -> Result<Duration, KernelError>;
}

/// How a card's time is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Clock {
    /// By device events around each call.
    Events,
    /// By device events around a graph of many calls, for kernels of a few microseconds.
    Graph,
}
