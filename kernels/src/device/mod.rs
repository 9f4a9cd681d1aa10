//! Where CUDA kernels run. Launchers are written once against [`Device`], so the emulator tests a GPU's host code.

mod emulated;
mod gpu;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use dsconform_emulator::Module;
pub use dsconform_emulator::{Card, ChosenBlocks, Counters, Ends, Hazards, TensorMap, Waiver};
pub use dsconform_estimate::Estimate;
pub use emulated::{Emulated, EmulatedDevice, PtxOverride, show_printed};
pub use gpu::{GpuDevice, Monitor, Reading, serve_gpu_if_asked};
use serde::{Deserialize, Serialize};

use crate::KernelError;

/// An address in a device's global memory. 0 is null.
pub type Address = u64;

/// The compute capability that runs `sm_90a`.
const HOPPER: u32 = 90;

/// What launchers need to know of a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Properties {
    /// The number of SMs.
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
            is_hopper: card.architecture() == HOPPER,
        }
    }
}

/// PTX that is not this project's.
#[derive(Debug)]
pub struct ForeignPtx {
    /// For messages.
    name: String,
    text: String,
    module: Module,
}

impl ForeignPtx {
    /// Parses `text`, which messages call `name`.
    pub fn parse(name: &str, text: String) -> Result<Self, KernelError> {
        let module =
            Module::parse(&text).map_err(|error| KernelError::Unavailable(format!("{name}: {error}")))?;
        Ok(Self { name: name.to_owned(), text, module })
    }

    /// Its kernels and their parameters.
    pub fn module(&self) -> &Module {
        &self.module
    }
}

/// The PTX that holds a kernel.
#[derive(Clone, Debug)]
pub enum Code {
    /// One of this project's modules, named after its source file without `.cu`.
    Own(&'static str),
    /// A user's PTX.
    Foreign(Arc<ForeignPtx>),
}

impl Code {
    /// The module's name, if it is ours.
    pub fn own(&self) -> Option<&'static str> {
        if let Self::Own(name) = self { Some(name) } else { None }
    }
}

impl fmt::Display for Code {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Own(name) => write!(formatter, "kernels/ptx/{name}.ptx"),
            Self::Foreign(ptx) => formatter.write_str(&ptx.name),
        }
    }
}

/// One run of a kernel.
#[derive(Clone, Debug)]
pub struct Launch {
    /// Where the kernel is.
    pub code: Code,
    /// The kernel's name.
    pub entry: String,
    /// Blocks along x, y and z.
    pub grid: [u32; 3],
    /// Threads of a block along x, y and z.
    pub block: [u32; 3],
    /// Blocks of a cluster along x, y and z, unless the kernel has none or fixes them itself.
    pub cluster: Option<[u32; 3]>,
    /// Dynamic shared memory.
    pub shared_bytes: u32,
    /// All parameters, each at its alignment. Our own kernels have one, a structure.
    pub params: Vec<u8>,
}

impl Launch {
    /// The blocks of its grid.
    pub fn blocks(&self) -> usize {
        self.grid.iter().map(|&side| side as usize).product()
    }
}

/// A GPU or the emulator. Every method is synchronous.
pub trait Device {
    /// The GPU's name, for reports.
    fn name(&self) -> String;

    /// The GPU's SM count and limits.
    fn properties(&self) -> Properties;

    /// A buffer whose every byte is poison, and counts as uninitialised. Faults may call it `label`.
    fn allocate(&mut self, label: &str, bytes: usize) -> Result<Address, KernelError>;

    /// A buffer of zeros, which may take tens of gigabytes. It is *unsupported* if the device has no room.
    fn allocate_zeroed(&mut self, label: &str, bytes: usize) -> Result<Address, KernelError>;

    /// Lets later launches run only these of their blocks. A GPU runs all of them.
    fn choose_blocks(&mut self, _chosen: Option<ChosenBlocks>) {}

    /// Releases a buffer of [`Self::allocate`].
    fn free(&mut self, buffer: Address) -> Result<(), KernelError>;

    /// Copies to the device.
    fn upload(&mut self, target: Address, bytes: &[u8]) -> Result<(), KernelError>;

    /// Copies to the device, but the emulator still treats the bytes as uninitialised.
    fn upload_uninitialized(&mut self, target: Address, bytes: &[u8]) -> Result<(), KernelError> {
        self.upload(target, bytes)
    }

    /// Copies from the device.
    fn download(&mut self, source: Address, bytes: &mut [u8]) -> Result<(), KernelError>;

    /// The device's own encoding of `map`. One that a driver would refuse is *unsupported*.
    fn tensor_map(&mut self, map: &TensorMap) -> Result<[u8; 128], KernelError>;

    /// Runs kernels in order.
    fn launch(&mut self, launches: &[Launch]) -> Result<(), KernelError>;

    /// Runs kernels in order `calls` times, each time from a cold L2 cache, and returns their time on the device.
    fn time(&mut self, launches: &[Launch], clock: Clock, calls: u64) -> Result<Duration, KernelError>;
}

/// How kernels are timed on a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Clock {
    /// By CUDA events around each call.
    Events,
    /// By CUDA events around a CUDA graph of many calls, for kernels of a few microseconds.
    Graph,
}
