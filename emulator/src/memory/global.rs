//! Global memory: labelled buffers that know which of their bytes were written.

use std::ops::{Deref, DerefMut, Range};

use dsconform_tensor::Tensor;
use memmap2::MmapMut;

use super::page::{PAGE, byte_mask};

/// Each of the emulator's own buffers has 2^40 addresses to itself.
const REGION_BITS: u32 = 40;
/// Lower addresses are the generic windows, and the host's.
const FIRST_REGION: usize = 1 << 8;
/// A buffer starts mid-region, so that an underrun names it too, and has only the alignment CUDA promises.
const START: u64 = (1 << (REGION_BITS - 1)) + 256;
/// What a multimem address adds to the address that it stands for. No buffer lies there, so other instructions fault on it.
pub(crate) const MULTIMEM: u64 = 1 << 62;
/// A stray access this close to a buffer of the host's is described by its offset from it.
const NEARBY_BYTES: u64 = 16 << 20;

pub(crate) enum Bytes {
    Heap(Vec<u8>),
    Mapped(MmapMut),
    /// The host's own memory, which kernels reach at the host's address.
    Host(&'static mut [u8]),
}

impl Deref for Bytes {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Heap(bytes) => bytes,
            Self::Mapped(bytes) => bytes,
            Self::Host(bytes) => bytes,
        }
    }
}

impl DerefMut for Bytes {
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Heap(bytes) => bytes,
            Self::Mapped(bytes) => bytes,
            Self::Host(bytes) => bytes,
        }
    }
}

pub(crate) struct Buffer {
    pub label: String,
    pub bytes: Bytes,
    pub address: u64,
    /// A bit for each byte, page by page. Only a buffer on the heap has them, and only while it needs them.
    initialized: Vec<u128>,
}

/// Each page of `range`, with a bit for each of its bytes there.
#[inline(always)]
fn masks(range: Range<usize>) -> impl Iterator<Item = (usize, u128)> {
    let pages = if range.is_empty() { 0..0 } else { range.start / PAGE..range.end.div_ceil(PAGE) };
    pages.map(move |page| {
        let start = range.start.max(page * PAGE);
        (page, byte_mask(start % PAGE, range.end.min((page + 1) * PAGE) - start))
    })
}

impl Buffer {
    #[inline(always)]
    pub fn is_initialized(&self, range: Range<usize>) -> bool {
        self.initialized.is_empty() || masks(range).all(|(page, mask)| mask & !self.initialized[page] == 0)
    }

    /// A bit for each initialised byte of the page at the address `page`.
    pub fn initialized_in_page(&self, page: u64) -> u128 {
        self.initialized.get(page.wrapping_sub(self.address) as usize / PAGE).copied().unwrap_or(u128::MAX)
    }

    pub fn initialize_in_page(&mut self, page: u64, bytes: u128) {
        if let Some(own) = self.initialized.get_mut(page.wrapping_sub(self.address) as usize / PAGE) {
            *own |= bytes;
        }
    }

    pub fn initialize(&mut self, range: Range<usize>) {
        if range.len() == self.bytes.len() {
            self.initialized = Vec::new();
        } else if !self.initialized.is_empty() {
            masks(range).for_each(|(page, mask)| self.initialized[page] |= mask);
        }
    }

    pub fn mark_uninitialized(&mut self, range: Range<usize>) {
        if matches!(self.bytes, Bytes::Heap(_)) {
            self.initialized.resize(self.bytes.len().div_ceil(PAGE), u128::MAX);
            masks(range).for_each(|(page, mask)| self.initialized[page] &= !mask);
        }
    }

    fn end(&self) -> u64 {
        self.address + self.bytes.len() as u64
    }

    /// What the buffer has of the page at `page`: its range in the buffer, and its offset in the page.
    pub fn part_of_page(&self, page: u64) -> (Range<usize>, usize) {
        let start = page.max(self.address);
        let end = self.end().min(page + PAGE as u64);
        ((start - self.address) as usize..(end - self.address) as usize, (start - page) as usize)
    }
}

/// Every allocation so far. The emulator's own addresses are never reused, so a stale pointer always faults.
#[derive(Default)]
pub(crate) struct GlobalMemory {
    buffers: Vec<Buffer>,
    /// The first page and the index of each buffer of the host's, by address. No two share a page.
    hosted: Vec<(u64, usize)>,
    /// The indices that such buffers have given up.
    vacant: Vec<usize>,
}

impl GlobalMemory {
    pub fn allocate(&mut self, label: &str, size: usize) -> u64 {
        self.add(label, Bytes::Heap(vec![Tensor::POISON; size]), vec![0; size.div_ceil(PAGE)])
    }

    pub fn attach(&mut self, label: &str, bytes: MmapMut) -> u64 {
        self.add(label, Bytes::Mapped(bytes), Vec::new())
    }

    fn add(&mut self, label: &str, bytes: Bytes, initialized: Vec<u128>) -> u64 {
        let address = ((FIRST_REGION + self.buffers.len()) as u64) << REGION_BITS | START;
        self.buffers.push(Buffer { label: label.to_owned(), bytes, address, initialized });
        address
    }

    /// False if `bytes` share a page with another buffer.
    pub fn borrow(&mut self, label: &str, bytes: &'static mut [u8]) -> bool {
        let address = bytes.as_ptr() as u64;
        let page = address - address % PAGE as u64;
        let buffer =
            Buffer { label: label.to_owned(), bytes: Bytes::Host(bytes), address, initialized: Vec::new() };
        let place = self.hosted.partition_point(|&(other, _)| other <= page);
        let meets_previous = self.hosted[..place]
            .last()
            .is_some_and(|&(other, index)| other == page || self.buffers[index].end() > page);
        if meets_previous || self.hosted.get(place).is_some_and(|&(next, _)| next < buffer.end()) {
            return false;
        }
        let index = self.vacant.pop().unwrap_or(self.buffers.len());
        match self.buffers.get_mut(index) {
            Some(vacant) => *vacant = buffer,
            None => self.buffers.push(buffer),
        }
        self.hosted.insert(place, (page, index));
        true
    }

    pub fn free(&mut self, address: u64) -> Result<(), String> {
        self.locate(address, 0)?;
        let index = self.index_of(address);
        let buffer = &mut self.buffers[index];
        if matches!(buffer.bytes, Bytes::Host(_)) {
            self.hosted.retain(|&(_, other)| other != index);
            self.vacant.push(index);
        }
        buffer.label += " (freed)";
        buffer.bytes = Bytes::Heap(Vec::new());
        buffer.initialized = Vec::new();
        Ok(())
    }

    pub fn is_hosts(address: u64) -> bool {
        address >> REGION_BITS < FIRST_REGION as u64
    }

    /// The index of the only buffer that can hold `address`. It is out of range if there is none.
    #[inline(always)]
    pub fn index_of(&self, address: u64) -> usize {
        ((address >> REGION_BITS) as usize).checked_sub(FIRST_REGION).unwrap_or_else(|| {
            let place = self.hosted.partition_point(|&(page, _)| page <= address);
            self.hosted[..place].last().map_or(usize::MAX, |&(_, index)| index)
        })
    }

    pub fn buffer(&self, index: usize) -> Option<&Buffer> {
        self.buffers.get(index)
    }

    pub fn buffer_mut(&mut self, index: usize) -> &mut Buffer {
        &mut self.buffers[index]
    }

    pub fn label(&self, buffer: usize) -> Option<&str> {
        Some(&self.buffers.get(buffer)?.label)
    }

    pub fn initialize_all(&mut self) {
        self.buffers.iter_mut().for_each(|buffer| buffer.initialized = Vec::new());
    }

    pub fn buffer_count(&self) -> usize {
        self.buffers.len()
    }

    /// The index, the buffer and the range of an access.
    #[inline(always)]
    pub fn find(&self, address: u64, size: usize) -> Option<(usize, &Buffer, Range<usize>)> {
        let index = self.index_of(address);
        let buffer = self.buffers.get(index)?;
        let start = address.checked_sub(buffer.address)? as usize;
        let end = start.checked_add(size).filter(|&end| end <= buffer.bytes.len())?;
        Some((index, buffer, start..end))
    }

    /// How many bytes the buffer that holds `address` has from there on.
    pub fn bytes_from(&self, address: u64) -> Option<usize> {
        self.find(address, 1).map(|(_, buffer, range)| buffer.bytes.len() - range.start)
    }

    /// The buffer and the range of an access, or else where it landed.
    pub fn locate(&self, address: u64, size: usize) -> Result<(&Buffer, Range<usize>), String> {
        let (_, buffer, range) = self.find(address, size).ok_or_else(|| self.describe(address))?;
        Ok((buffer, range))
    }

    pub fn locate_mut(&mut self, address: u64, size: usize) -> Result<(&mut Buffer, Range<usize>), String> {
        let (index, _, range) = self.find(address, size).ok_or_else(|| self.describe(address))?;
        Ok((&mut self.buffers[index], range))
    }

    #[cold]
    pub fn describe(&self, address: u64) -> String {
        let in_buffer = |address: u64| self.find(address, 0).map(|_| self.describe(address));
        if let Some(place) = in_buffer(address.wrapping_sub(MULTIMEM)) {
            return format!("the multimem address of {place}, which only `multimem` instructions may use");
        }
        if let Some(place) = in_buffer(address.wrapping_add(MULTIMEM)) {
            return format!("{place}, by an address that is no multimem address");
        }
        let distance = |buffer: &&Buffer| {
            buffer.address.saturating_sub(address).max(address.saturating_sub(buffer.end()))
        };
        let in_region = self.buffer(self.index_of(address));
        let hosted = self.hosted.iter().map(|&(_, index)| &self.buffers[index]);
        let buffer = (in_region.filter(|buffer| !Self::is_hosts(address) && !Self::is_hosts(buffer.address)))
            .or_else(|| hosted.min_by_key(distance).filter(|buffer| distance(buffer) < NEARBY_BYTES));
        match buffer {
            Some(buffer) => {
                let offset = address.wrapping_sub(buffer.address) as i64;
                format!("offset {offset} of buffer `{}` ({} bytes)", buffer.label, buffer.bytes.len())
            }
            None => format!("address {address:#x}, which is in no buffer"),
        }
    }
}
