//! What a program puts in a stream.

use std::ffi::c_void;
use std::ops::Range;

use dsconform_emulator::Argument;

use crate::kernels::Item;

#[derive(Clone, Copy, Default)]
pub struct Geometry {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub cluster: Option<[u32; 3]>,
    pub shared_bytes: usize,
    pub is_cooperative: bool,
}

pub struct KernelCall {
    pub kernel: Item,
    pub geometry: Geometry,
    /// The bytes of each parameter.
    pub args: Vec<Argument>,
}

/// Rows of memory, each `pitch` bytes after the one before.
#[derive(Clone, Copy)]
pub struct Rows {
    pub address: u64,
    pub pitch: usize,
}

impl Rows {
    pub fn ranges(self, width: usize, height: usize) -> impl Iterator<Item = Range<u64>> {
        (0..height)
            .map(move |row| self.address + (row * self.pitch) as u64)
            .map(move |start| start..start + width as u64)
    }
}

pub enum Work {
    Kernel(KernelCall),
    Copy { to: Rows, from: Rows, width: usize, height: usize },
    Fill { address: u64, element: Vec<u8>, count: usize },
    Host { function: extern "C" fn(*mut c_void), data: usize },
}
