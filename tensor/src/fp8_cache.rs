//! FlashMLA's paged FP8 KV cache. A KV entry's 64 RoPE channels stay in bfloat16, and its NoPE channels are e4m3.
//!
//! ```text
//! V3.2, 656 bytes a token:   512 codes | 4 float32 scales | 64 bfloat16
//! V4,   584 bytes a token:   448 codes | 64 bfloat16, for each token of the page;
//!                            then 7 ue8m0 scales and an unused byte, for each token
//! ```

use crate::{DType, Quantizer, ScaleRule};

const ROPE_DIM: usize = 64;
/// The bytes of a V4 entry without its scales. A V4 page is padded to a multiple of this.
const V4_DATA: usize = 576;
const V4_SCALES: usize = 8;
const V32_ENTRY: usize = 656;

/// The layout of a KV cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fp8Cache {
    /// V3.2's. DeepSeek's code rounds its scales to powers of two, and vLLM does not.
    V32(ScaleRule),
    /// V4's.
    V4,
}

/// The byte offsets of a KV entry's NoPE codes, their scales, and its RoPE channels.
#[allow(missing_docs, reason = "the fields are the parts' names")]
pub struct EntryOffsets {
    pub codes: usize,
    pub scales: usize,
    pub rotated: usize,
}

impl Fp8Cache {
    /// The numbers of NoPE channels, which are quantised, and of RoPE channels in a KV entry.
    pub fn widths(self) -> (usize, usize) {
        (if self == Self::V4 { 448 } else { 512 }, ROPE_DIM)
    }

    /// The quantiser of the NoPE channels.
    pub fn quantizer(self) -> Quantizer {
        match self {
            Self::V32(rule) => Quantizer::fp8(128, rule),
            Self::V4 => Quantizer::fp8(64, ScaleRule::PowerOfTwo),
        }
    }

    /// The stride in bytes between pages of `page_size` tokens.
    pub fn page_bytes(self, page_size: usize) -> usize {
        match self {
            Self::V32(_) => V32_ENTRY * page_size,
            Self::V4 => ((V4_DATA + V4_SCALES) * page_size).next_multiple_of(V4_DATA),
        }
    }

    /// Stores a KV entry in slot `index`, which is `page · page_size + offset`.
    pub fn write(self, cache: &mut [u8], page_size: usize, index: usize, entry: &[f64]) {
        let at = self.offsets(page_size, index);
        let quantizer = self.quantizer();
        let scale_type = self.scale_type();
        let (nope, rope) = entry.split_at(self.widths().0);
        for (number, group) in nope.chunks(quantizer.group).enumerate() {
            let scale = quantizer.scale(group.iter().copied());
            let start = at.scales + number * scale_type.size();
            scale_type.encode(scale.into(), &mut cache[start..][..scale_type.size()]);
            let codes = &mut cache[at.codes + number * quantizer.group..];
            codes.iter_mut().zip(group).for_each(|(code, &value)| *code = quantizer.code(value, scale));
        }
        for (element, &value) in cache[at.rotated..].chunks_mut(2).zip(rope) {
            DType::BF16.encode(value, element);
        }
    }

    /// The dequantised KV entry in slot `index`.
    pub fn read(self, cache: &[u8], page_size: usize, index: usize) -> Vec<f64> {
        let at = self.offsets(page_size, index);
        let group = self.quantizer().group;
        let element = |dtype: DType, start: usize, index: usize| {
            dtype.decode(&cache[start + index * dtype.size()..][..dtype.size()])
        };
        let nope = (0..self.widths().0).map(|channel| {
            element(DType::F8E4M3, at.codes, channel) * element(self.scale_type(), at.scales, channel / group)
        });
        nope.chain((0..ROPE_DIM).map(|channel| element(DType::BF16, at.rotated, channel))).collect()
    }

    /// The type of the scales.
    pub fn scale_type(self) -> DType {
        if self == Self::V4 { DType::F8E8M0 } else { DType::F32 }
    }

    /// The offsets of the KV entry in slot `index`.
    pub fn offsets(self, page_size: usize, index: usize) -> EntryOffsets {
        let page = index / page_size * self.page_bytes(page_size);
        let token = index % page_size;
        let nope = self.widths().0;
        match self {
            Self::V32(_) => {
                let codes = page + V32_ENTRY * token;
                EntryOffsets { codes, scales: codes + nope, rotated: codes + V32_ENTRY - 2 * ROPE_DIM }
            }
            Self::V4 => {
                let codes = page + V4_DATA * token;
                let scales = page + V4_DATA * page_size + V4_SCALES * token;
                EntryOffsets { codes, scales, rotated: codes + nope }
            }
        }
    }
}
