//! The emulated device.

use crate::memory::GlobalMemory;
use crate::{AddressError, Card, Counters, Launch, LaunchError, Module};

/// How to emulate.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// The card to stand in for. `None` follows each module's `.target`.
    pub card: Option<Card>,
    /// Picks the order in which warps take turns.
    pub seed: u64,
    /// The most warp instructions that one block may run.
    pub step_limit: u64,
}

impl Default for Options {
    fn default() -> Self {
        Self { card: None, seed: 0, step_limit: 100_000_000 }
    }
}

/// A device: global memory, and launches on it.
#[derive(Default)]
pub struct Emulator {
    options: Options,
    memory: GlobalMemory,
}

fn outside(size: usize) -> impl Fn(String) -> AddressError {
    move |place| AddressError(format!("a host access of {size} bytes is out of bounds at {place}"))
}

impl Emulator {
    /// A device with nothing allocated.
    pub fn new(options: Options) -> Self {
        Self { options, ..Self::default() }
    }

    /// The address of `bytes` uninitialised, poisoned bytes, 256-byte aligned. Faults call them `label`.
    pub fn allocate(&mut self, label: &str, bytes: usize) -> u64 {
        self.memory.allocate(label, bytes)
    }

    /// Releases the buffer that holds `address`.
    pub fn free(&mut self, address: u64) -> Result<(), AddressError> {
        self.memory.free(address).map_err(outside(0))
    }

    /// Copies `bytes` to the device, where they count as initialised.
    pub fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), AddressError> {
        let (buffer, range) = self.memory.locate_mut(address, bytes.len()).map_err(outside(bytes.len()))?;
        buffer.bytes[range.clone()].copy_from_slice(bytes);
        buffer.initialized[range].fill(true);
        Ok(())
    }

    /// Copies from the device, whether or not the bytes are initialised.
    pub fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), AddressError> {
        let (buffer, range) = self.memory.locate(address, bytes.len()).map_err(outside(bytes.len()))?;
        bytes.copy_from_slice(&buffer.bytes[range]);
        Ok(())
    }

    /// Keeps the content of a range, but makes it a fault for a kernel to read it before writing it.
    pub fn mark_uninitialized(&mut self, address: u64, bytes: usize) -> Result<(), AddressError> {
        let (buffer, range) = self.memory.locate_mut(address, bytes).map_err(outside(bytes))?;
        buffer.initialized[range].fill(false);
        Ok(())
    }

    /// Runs a kernel to its end, or to its first fault.
    pub fn launch(&mut self, _module: &Module, launch: &Launch) -> Result<Counters, LaunchError> {
        Err(LaunchError::Invalid(format!("cannot run `{}` with {:?} yet", launch.entry, self.options)))
    }
}
