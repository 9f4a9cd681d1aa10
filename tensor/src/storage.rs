//! Cache-line aligned bytes, shared until written.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

#[derive(Clone)]
pub(crate) struct Storage {
    lines: Arc<Vec<CacheLine>>,
    len: usize,
}

impl Storage {
    pub(crate) fn filled(len: usize, byte: u8) -> Self {
        Self { lines: Arc::new(vec![CacheLine([byte; 64]); len.div_ceil(64)]), len }
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.lines)[..self.len]
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(Arc::make_mut(&mut self.lines).as_mut_slice())[..self.len]
    }
}
