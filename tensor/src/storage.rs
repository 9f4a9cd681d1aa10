//! Cache-line aligned bytes, shared until written.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use memmap2::{MmapMut, MmapOptions};

/// Zeros that take no memory until they are written, so they may be more than the machine has.
pub fn untouched_zeros(len: usize) -> io::Result<MmapMut> {
    MmapOptions::new().len(len).no_reserve_swap().map_anon()
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

enum Bytes {
    Whole(Vec<CacheLine>),
    /// Only these ranges hold anything but zeros.
    Hollow(MmapMut, Vec<Range<usize>>),
}

impl Clone for Bytes {
    fn clone(&self) -> Self {
        match self {
            Self::Whole(lines) => Self::Whole(lines.clone()),
            Self::Hollow(bytes, held) => {
                let mut copy = untouched_zeros(bytes.len()).expect("the same size was mapped before");
                held.iter().for_each(|range| copy[range.clone()].copy_from_slice(&bytes[range.clone()]));
                Self::Hollow(copy, held.clone())
            }
        }
    }
}

#[derive(Clone)]
pub(crate) struct Storage {
    bytes: Arc<Bytes>,
    len: usize,
}

impl Storage {
    pub(crate) fn filled(len: usize, byte: u8) -> Self {
        Self { bytes: Arc::new(Bytes::Whole(vec![CacheLine([byte; 64]); len.div_ceil(64)])), len }
    }

    /// Zeros, of which a copy keeps only the ranges `held`.
    pub(crate) fn hollow(len: usize, held: Vec<Range<usize>>) -> io::Result<Self> {
        Ok(Self { bytes: Arc::new(Bytes::Hollow(untouched_zeros(len)?, held)), len })
    }

    /// The ranges of a hollow storage that hold data.
    pub(crate) fn held(&self) -> Option<&[Range<usize>]> {
        if let Bytes::Hollow(_, held) = &*self.bytes { Some(held) } else { None }
    }

    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        match &*self.bytes {
            Bytes::Whole(lines) => &bytemuck::cast_slice(lines)[..self.len],
            Bytes::Hollow(bytes, _) => &bytes[..self.len],
        }
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        match Arc::make_mut(&mut self.bytes) {
            Bytes::Whole(lines) => &mut bytemuck::cast_slice_mut(lines)[..self.len],
            Bytes::Hollow(bytes, _) => &mut bytes[..self.len],
        }
    }
}
