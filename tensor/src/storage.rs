//! Cache-line aligned, copy-on-write bytes.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use memmap2::{MmapMut, MmapOptions};

/// An anonymous mapping that takes no memory until it is written, so it may be larger than RAM.
pub fn untouched_zeros(len: usize) -> io::Result<MmapMut> {
    MmapOptions::new().len(len).no_reserve_swap().map_anon()
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

enum Bytes {
    Dense(Vec<CacheLine>),
    /// Only these ranges hold anything but zeros.
    ShapeOnly(MmapMut, Vec<Range<usize>>),
}

impl Clone for Bytes {
    fn clone(&self) -> Self {
        match self {
            Self::Dense(lines) => Self::Dense(lines.clone()),
            Self::ShapeOnly(bytes, held) => {
                let mut copy = untouched_zeros(bytes.len()).expect("the same size was mapped before");
                held.iter().for_each(|range| copy[range.clone()].copy_from_slice(&bytes[range.clone()]));
                Self::ShapeOnly(copy, held.clone())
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
        Self { bytes: Arc::new(Bytes::Dense(vec![CacheLine([byte; 64]); len.div_ceil(64)])), len }
    }

    /// Untouched zeros. A clone copies only the ranges `held`.
    pub(crate) fn shape_only(len: usize, held: Vec<Range<usize>>) -> io::Result<Self> {
        Ok(Self { bytes: Arc::new(Bytes::ShapeOnly(untouched_zeros(len)?, held)), len })
    }

    /// The ranges of a shape-only storage that hold data.
    pub(crate) fn held(&self) -> Option<&[Range<usize>]> {
        if let Bytes::ShapeOnly(_, held) = &*self.bytes { Some(held) } else { None }
    }

    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        match &*self.bytes {
            Bytes::Dense(lines) => &bytemuck::cast_slice(lines)[..self.len],
            Bytes::ShapeOnly(bytes, _) => &bytes[..self.len],
        }
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        match Arc::make_mut(&mut self.bytes) {
            Bytes::Dense(lines) => &mut bytemuck::cast_slice_mut(lines)[..self.len],
            Bytes::ShapeOnly(bytes, _) => &mut bytes[..self.len],
        }
    }
}
