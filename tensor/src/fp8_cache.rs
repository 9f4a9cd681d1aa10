//! FlashMLA's FP8 cache pages. An entry's 64 rotated channels stay in bfloat16; the others are e4m3.
//!
//! ```text
//! V3.2, 656 bytes a token:   512 codes | 4 float32 scales | 64 bfloat16
//! V4,   584 bytes a token:   448 codes | 64 bfloat16, for each token of the page;
//!                            then 7 ue8m0 scales and an unused byte, for each token
//! ```

use crate::{DType, Quantizer, ScaleRule};

const ROTATED: usize = 64;
/// The bytes of a V4 entry without its scales. A V4 page is padded to a multiple of this.
const V4_DATA: usize = 576;
const V4_SCALES: usize = 8;
const V32_ENTRY: usize = 656;

/// The layout of a cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fp8Cache {
    /// V3.2's. DeepSeek's code rounds its scales to powers of two, and vLLM does not.
    V32(ScaleRule),
    /// V4's.
    V4,
}

/// Where the three parts of one entry start in the cache.
#[allow(missing_docs, reason = "the fields are the parts' names")]
pub struct EntryOffsets {
    pub codes: usize,
    pub scales: usize,
    pub rotated: usize,
}

impl Fp8Cache {
    /// The channels of an entry: the quantised ones, then the rotated ones.
    pub fn widths(self) -> (usize, usize) {
        (if self == Self::V4 { 448 } else { 512 }, ROTATED)
    }

    /// The rounding of the quantised channels.
    pub fn quantizer(self) -> Quantizer {
        match self {
            Self::V32(rule) => Quantizer::fp8(128, rule),
            Self::V4 => Quantizer::fp8(64, ScaleRule::PowerOfTwo),
        }
    }

    /// The distance between pages of `page_size` tokens.
    pub fn page_bytes(self, page_size: usize) -> usize {
        match self {
            Self::V32(_) => V32_ENTRY * page_size,
            Self::V4 => ((V4_DATA + V4_SCALES) * page_size).next_multiple_of(V4_DATA),
        }
    }

    /// Stores `entry` at `index`, which is `page · page_size + offset`.
    pub fn write(self, cache: &mut [u8], page_size: usize, index: usize, entry: &[f64]) {
        let at = self.offsets(page_size, index);
        let quantizer = self.quantizer();
        let scale_type = self.scale_type();
        let (plain, rotated) = entry.split_at(self.widths().0);
        for (number, group) in plain.chunks(quantizer.group).enumerate() {
            let scale = quantizer.scale(group.iter().copied());
            scale_type.encode(
                scale.into(),
                &mut cache[at.scales + number * scale_type.size()..][..scale_type.size()],
            );
            let codes = &mut cache[at.codes + number * quantizer.group..];
            codes.iter_mut().zip(group).for_each(|(code, &value)| *code = quantizer.code(value, scale));
        }
        for (element, &value) in cache[at.rotated..].chunks_mut(2).zip(rotated) {
            DType::BF16.encode(value, element);
        }
    }

    /// The entry at `index`.
    pub fn read(self, cache: &[u8], page_size: usize, index: usize) -> Vec<f64> {
        let at = self.offsets(page_size, index);
        let group = self.quantizer().group;
        let element = |dtype: DType, start: usize, index: usize| {
            dtype.decode(&cache[start + index * dtype.size()..][..dtype.size()])
        };
        let plain = (0..self.widths().0).map(|channel| {
            element(DType::F8E4M3, at.codes, channel) * element(self.scale_type(), at.scales, channel / group)
        });
        plain.chain((0..ROTATED).map(|channel| element(DType::BF16, at.rotated, channel))).collect()
    }

    /// The type of the scales.
    pub fn scale_type(self) -> DType {
        if self == Self::V4 { DType::F8E8M0 } else { DType::F32 }
    }

    /// Where the entry at `index` lies.
    pub fn offsets(self, page_size: usize, index: usize) -> EntryOffsets {
        let page = index / page_size * self.page_bytes(page_size);
        let token = index % page_size;
        let plain = self.widths().0;
        match self {
            Self::V32(_) => {
                let codes = page + V32_ENTRY * token;
                EntryOffsets { codes, scales: codes + plain, rotated: codes + V32_ENTRY - 2 * ROTATED }
            }
            Self::V4 => {
                let codes = page + V4_DATA * token;
                EntryOffsets {
                    codes,
                    scales: page + V4_DATA * page_size + V4_SCALES * token,
                    rotated: codes + plain,
                }
            }
        }
    }
}
