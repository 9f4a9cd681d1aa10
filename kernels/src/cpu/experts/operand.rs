//! The operands of the FP8 GEMM, as both of its inner kernels take them.

use std::ops::Range;

use crate::contract::GROUP;

/// The weight rows of an N block. They lie within one block of scales.
pub(super) const BLOCK_N: usize = GROUP / 2;

/// One row's accumulators for an N block.
pub(super) type Accumulators = [f32; BLOCK_N];

/// Some rows of an e4m3 operand, with their scales.
#[derive(Clone, Copy)]
pub(super) struct Fp8Rows<'a> {
    pub codes: &'a [u8],
    pub stride: usize,
    pub rows: usize,
    pub k: usize,
    /// `[rows, k_blocks]` for activations, and `[k_blocks]` for an N block of weights.
    pub scales: &'a [f32],
}

impl Fp8Rows<'_> {
    /// The index and the channels of each K block.
    pub fn k_blocks(&self) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        let k = self.k;
        (0..k.div_ceil(GROUP)).map(move |k_block| (k_block, k_block * GROUP..k.min((k_block + 1) * GROUP)))
    }
}
