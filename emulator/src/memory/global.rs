//! Global memory: labelled buffers that know which of their bytes were written.

use std::ops::Range;

use dsconform_tensor::Tensor;
use memmap2::MmapMut;
use rayon::iter::Either;

/// Each buffer has 2^40 addresses to itself. The first such region holds the generic windows instead.
const REGION_BITS: u32 = 40;
/// A buffer starts mid-region, so that an underrun names it too, and has only the alignment CUDA promises.
const START: u64 = (1 << (REGION_BITS - 1)) + 256;

pub(crate) struct Buffer {
    pub label: String,
    /// On the heap, or else mapped.
    pub bytes: Either<Vec<u8>, MmapMut>,
    /// For each byte; empty in a mapped buffer, all of which counts as initialised.
    initialized: Vec<bool>,
}

impl Buffer {
    /// Whether each byte of `range` is initialised. Empty if that is not tracked.
    #[inline(always)]
    pub fn flags(&self, range: Range<usize>) -> &[bool] {
        self.initialized.get(range).unwrap_or_default()
    }

    pub fn flags_mut(&mut self, range: Range<usize>) -> &mut [bool] {
        self.initialized.get_mut(range).unwrap_or_default()
    }
}

/// Every allocation so far. Addresses are never reused, so a stale pointer always faults.
#[derive(Default)]
pub(crate) struct GlobalMemory {
    buffers: Vec<Buffer>,
}

impl GlobalMemory {
    pub fn allocate(&mut self, label: &str, size: usize) -> u64 {
        self.add(label, Either::Left(vec![Tensor::POISON; size]), vec![false; size])
    }

    pub fn attach(&mut self, label: &str, bytes: MmapMut) -> u64 {
        self.add(label, Either::Right(bytes), Vec::new())
    }

    fn add(&mut self, label: &str, bytes: Either<Vec<u8>, MmapMut>, initialized: Vec<bool>) -> u64 {
        self.buffers.push(Buffer { label: label.to_owned(), bytes, initialized });
        (self.buffers.len() as u64) << REGION_BITS | START
    }

    pub fn free(&mut self, address: u64) -> Result<(), String> {
        let (buffer, _) = self.locate_mut(address, 0)?;
        *buffer = Buffer {
            label: format!("{} (freed)", buffer.label),
            bytes: Either::Left(vec![]),
            initialized: vec![],
        };
        Ok(())
    }

    /// The index of the buffer whose region holds `address`, and the offset from its start.
    #[inline]
    pub fn split(address: u64) -> (usize, i64) {
        let offset = address & ((1 << REGION_BITS) - 1);
        (((address >> REGION_BITS) as usize).wrapping_sub(1), offset as i64 - START as i64)
    }

    pub fn label(&self, buffer: usize) -> Option<&str> {
        Some(&self.buffers.get(buffer)?.label)
    }

    pub fn buffer_count(&self) -> usize {
        self.buffers.len()
    }

    /// The buffer and range of an access.
    #[inline(always)]
    pub fn find(&self, address: u64, size: usize) -> Option<(&Buffer, Range<usize>)> {
        let (index, offset) = Self::split(address);
        let buffer = self.buffers.get(index)?;
        let start = usize::try_from(offset).ok()?;
        let end = start.checked_add(size).filter(|&end| end <= buffer.bytes.len())?;
        Some((buffer, start..end))
    }

    /// The same, or else where the access landed.
    pub fn locate(&self, address: u64, size: usize) -> Result<(&Buffer, Range<usize>), String> {
        self.find(address, size).ok_or_else(|| self.describe(address))
    }

    pub fn locate_mut(&mut self, address: u64, size: usize) -> Result<(&mut Buffer, Range<usize>), String> {
        let (_, range) = self.locate(address, size)?;
        Ok((&mut self.buffers[Self::split(address).0], range))
    }

    #[cold]
    pub fn describe(&self, address: u64) -> String {
        let (index, offset) = Self::split(address);
        match self.buffers.get(index) {
            Some(buffer) => {
                format!("offset {offset} of buffer `{}` ({} bytes)", buffer.label, buffer.bytes.len())
            }
            None => format!("address {address:#x}, which is in no buffer"),
        }
    }
}
