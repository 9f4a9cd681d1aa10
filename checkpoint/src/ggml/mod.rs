//! ggml's quantised types, in which a row is a run of blocks that each hold their own scales.
//!
//! The decoders compute in float32 and in ggml's order, so that they give its bits.

mod bits;
mod codebooks;
mod i_quants;
mod k_quants;
mod simple;

use std::ops::Deref;

use dsconform_tensor::DType;

use Scales::{Bytes, Halves, Nibbles};

/// The most values in a block.
pub(crate) const LARGEST_BLOCK: usize = 256;

/// One of ggml's quantised types, such as Q4_K.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BlockType(usize);

/// What a [`BlockType`] is.
pub struct BlockLayout {
    pub(crate) name: &'static str,
    /// Its number in a GGUF file.
    pub(crate) id: u32,
    pub(crate) values: usize,
    pub(crate) bytes: usize,
    scales: Scales,
    /// The largest magnitude in a block whose floating-point scale is 1.
    pub(crate) reach: f64,
    /// The relative error of ggml's quantiser on normal weights, whose columns are equally important.
    pub(crate) error: f64,
    pub(crate) decode: fn(&[u8], &mut [f32]),
}

/// Where a block keeps its floating-point numbers.
enum Scales {
    /// Float16 values at these offsets.
    Halves(&'static [usize]),
    /// So many leading bytes.
    Bytes(DType, usize),
    /// IQ1_M's float16, which is in four pieces.
    Nibbles,
}

const fn row(
    name: &'static str,
    id: u32,
    [values, bytes]: [usize; 2],
    scales: Scales,
    reach: f64,
    error: f64,
    decode: fn(&[u8], &mut [f32]),
) -> BlockLayout {
    BlockLayout { name, id, values, bytes, scales, reach, error, decode }
}

const TYPES: &[BlockLayout] = &[
    row("Q4_0", 2, [32, 18], Halves(&[0]), 8.0, 0.086, simple::q4_0),
    row("Q4_1", 3, [32, 20], Halves(&[0, 2]), 15.0, 0.078, simple::q4_1),
    row("Q5_0", 6, [32, 22], Halves(&[0]), 16.0, 0.043, simple::q5_0),
    row("Q5_1", 7, [32, 24], Halves(&[0, 2]), 31.0, 0.038, simple::q5_1),
    row("Q8_0", 8, [32, 34], Halves(&[0]), 128.0, 0.0054, simple::q8_0),
    row("Q2_K", 10, [256, 84], Halves(&[80, 82]), 45.0, 0.3, k_quants::q2_k),
    row("Q3_K", 11, [256, 110], Halves(&[108]), 128.0, 0.15, k_quants::q3_k),
    row("Q4_K", 12, [256, 144], Halves(&[0, 2]), 945.0, 0.072, k_quants::q4_k),
    row("Q5_K", 13, [256, 176], Halves(&[0, 2]), 1953.0, 0.036, k_quants::q5_k),
    row("Q6_K", 14, [256, 210], Halves(&[208]), 4096.0, 0.018, k_quants::q6_k),
    row("IQ2_XXS", 16, [256, 66], Halves(&[0]), 167.0, 0.34, i_quants::iq2_xxs),
    row("IQ2_XS", 17, [256, 74], Halves(&[0]), 167.0, 0.3, i_quants::iq2_xs),
    row("IQ3_XXS", 18, [256, 98], Halves(&[0]), 481.0, 0.21, i_quants::iq3_xxs),
    row("IQ1_S", 19, [256, 50], Halves(&[0]), 17.0, 0.49, i_quants::iq1_s),
    row("IQ4_NL", 20, [32, 18], Halves(&[0]), 127.0, 0.076, i_quants::iq4_nl),
    row("IQ3_S", 21, [256, 110], Halves(&[0]), 465.0, 0.17, i_quants::iq3_s),
    row("IQ2_S", 22, [256, 82], Halves(&[0]), 167.0, 0.26, i_quants::iq2_s),
    row("IQ4_XS", 23, [256, 136], Halves(&[0]), 4064.0, 0.077, i_quants::iq4_xs),
    row("IQ1_M", 29, [256, 56], Nibbles, 17.0, 0.45, i_quants::iq1_m),
    row("TQ1_0", 34, [256, 54], Halves(&[52]), 1.0, 0.81, simple::tq1_0),
    row("TQ2_0", 35, [256, 66], Halves(&[64]), 2.0, 0.81, simple::tq2_0),
    row("MXFP4", 39, [32, 17], Bytes(DType::F8E8M0, 1), 6.0, 0.118, simple::mxfp4),
    row("NVFP4", 40, [64, 36], Bytes(DType::F8E4M3, 4), 6.0, 0.095, simple::nvfp4),
    row("Q1_0", 41, [128, 18], Halves(&[0]), 1.0, 0.6, simple::q1_0),
    row("Q2_0", 42, [64, 18], Halves(&[0]), 2.0, 0.72, simple::q2_0),
    row("F8_E4M3", 43, [1, 1], Bytes(DType::F8E4M3, 1), 1.0, 0.027, simple::f8_e4m3),
];

impl BlockType {
    /// Every type.
    pub fn all() -> impl Iterator<Item = Self> {
        (0..TYPES.len()).map(Self)
    }

    /// The type that ggml calls `name`.
    pub fn named(name: &str) -> Option<Self> {
        Self::all().find(|own| own.name == name)
    }

    /// The size of a block.
    pub fn bytes(self) -> usize {
        TYPES[self.0].bytes
    }

    /// The values of whole `blocks`.
    pub fn decoded(self, blocks: &[u8]) -> Vec<f32> {
        let mut values = vec![0.0; blocks.len() / self.bytes * self.values];
        blocks
            .chunks(self.bytes)
            .zip(values.chunks_mut(self.values))
            .for_each(|(block, out)| (self.decode)(block, out));
        values
    }
}

impl Deref for BlockType {
    type Target = BlockLayout;

    fn deref(&self) -> &BlockLayout {
        &TYPES[self.0]
    }
}

impl BlockLayout {
    pub(crate) fn scale_type(&self) -> DType {
        if let Bytes(dtype, _) = self.scales { dtype } else { DType::F16 }
    }

    /// The floating-point numbers of whole `blocks`, side by side. Any other bits of a block are valid.
    pub(crate) fn scales_of(&self, blocks: &[u8]) -> Vec<u8> {
        let blocks = blocks.chunks_exact(self.bytes);
        let half = |block: &[u8], offset: usize| [block[offset], block[offset + 1]];
        match self.scales {
            Halves(&[d, m]) => Vec::from_iter(blocks.map(|block| [half(block, d), half(block, m)]))
                .into_flattened()
                .into_flattened(),
            Halves(offsets) => Vec::from_iter(blocks.map(|block| half(block, offsets[0]))).into_flattened(),
            Bytes(_, 1) => blocks.map(|block| block[0]).collect(),
            Bytes(_, count) => blocks.flat_map(|block| &block[..count]).copied().collect(),
            Nibbles => Vec::from_iter(blocks.map(|block| i_quants::iq1_m_scale(block).to_le_bytes()))
                .into_flattened(),
        }
    }
}
