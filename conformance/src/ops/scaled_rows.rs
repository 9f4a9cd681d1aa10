//! V4.1's quantised rows, and the caches that hold them.

use std::ops::Range;

use dsconform_tensor::{FloatFormat, Generator, Quantizer, ScaleRule};

/// The layout of one of V4.1's caches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ScaledRows {
    /// A KV entry is 512 e4m3 codes, and then a ue8m0 scale for each 32.
    Fp8,
    /// A KV entry is 512 e2m1 codes, and then an e4m3 scale for each 16.
    Fp4,
    /// A page has all its keys, of 128 e2m1 codes each, and then a ue8m0 scale for each 32 codes.
    Indexer,
}

impl ScaledRows {
    pub const ALL: [Self; 3] = [Self::Fp8, Self::Fp4, Self::Indexer];
    pub const NAMES: &[&str] = &["fp8", "fp4", "indexer"];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }

    /// The KV layout whose entries have this many bytes.
    pub fn of_entry(bytes: usize) -> Self {
        if bytes == Self::Fp4.row_bytes() { Self::Fp4 } else { Self::Fp8 }
    }

    pub fn width(self) -> usize {
        if self == Self::Indexer { 128 } else { 512 }
    }

    pub fn quantizer(self) -> Quantizer {
        match self {
            Self::Fp8 => Quantizer::fp8(32, ScaleRule::PowerOfTwo),
            Self::Fp4 => Quantizer::fp4_by_16(),
            Self::Indexer => Quantizer::fp4(),
        }
    }

    fn code_bytes(self) -> usize {
        if self == Self::Fp8 { self.width() } else { self.width() / 2 }
    }

    fn scale_count(self) -> usize {
        self.width() / self.quantizer().group
    }

    pub fn row_bytes(self) -> usize {
        self.code_bytes() + self.scale_count()
    }

    /// The bytes of the codes and of the scales in `slot`.
    pub fn parts(self, page_size: usize, slot: usize) -> [Range<usize>; 2] {
        let (code_bytes, scale_count) = (self.code_bytes(), self.scale_count());
        let offset = slot % page_size;
        let page = (slot - offset) * self.row_bytes();
        let (codes, scales) = match self {
            Self::Indexer => (offset * code_bytes, page_size * code_bytes + offset * scale_count),
            _ => (offset * self.row_bytes(), offset * self.row_bytes() + code_bytes),
        };
        [page + codes..page + codes + code_bytes, page + scales..page + scales + scale_count]
    }

    /// The values of the codes in `bytes`. Of two e2m1 codes, the first is the low half of its byte.
    pub fn codes(self, bytes: &[u8]) -> Vec<f64> {
        let bytes = bytes.iter().map(|&byte| u32::from(byte));
        match self {
            Self::Fp8 => bytes.map(|code| FloatFormat::E4M3.decode(code)).collect(),
            _ => bytes
                .flat_map(|pair| [pair & 15, pair >> 4])
                .map(|code| FloatFormat::E2M1.decode(code))
                .collect(),
        }
    }

    /// The values of the scales in `bytes`.
    pub fn scales(self, bytes: &[u8]) -> Vec<f64> {
        bytes.chunks(1).map(|scale| self.quantizer().scale_dtype().decode(scale)).collect()
    }

    /// The values of any number of rows, from their codes and their scales.
    pub fn dequantize(self, codes: &[u8], scales: &[u8]) -> Vec<f64> {
        let (group, scales) = (self.quantizer().group, self.scales(scales));
        self.codes(codes).into_iter().enumerate().map(|(index, code)| code * scales[index / group]).collect()
    }

    /// The row in `slot`.
    pub fn read(self, cache: &[u8], page_size: usize, slot: usize) -> Vec<f64> {
        let [codes, scales] = self.parts(page_size, slot);
        self.dequantize(&cache[codes], &cache[scales])
    }

    /// Quantises `row` into `slot`.
    pub fn write(self, cache: &mut [u8], page_size: usize, slot: usize, row: &[f64]) {
        let [code_bytes, scale_bytes] = self.parts(page_size, slot);
        let quantizer = self.quantizer();
        let mut codes = Vec::new();
        for (group, byte) in row.chunks(quantizer.group).zip(cache[scale_bytes].chunks_mut(1)) {
            let scale = quantizer.scale(group.iter().copied());
            quantizer.scale_dtype().encode(scale.into(), byte);
            codes.extend(group.iter().map(|&value| quantizer.code(value, scale)));
        }
        if self != Self::Fp8 {
            codes = codes.chunks(2).map(|pair| pair[0] | pair[1] << 4).collect();
        }
        cache[code_bytes].copy_from_slice(&codes);
    }

    /// A row for `slot`. Neighbouring groups, and neighbouring slots, get different scales.
    pub fn draw(self, random: &mut Generator, slot: usize) -> Vec<f64> {
        let size = |channel: usize| [1.3, 0.3, 0.6][(slot + channel / self.quantizer().group) % 3];
        (0..self.width()).map(|channel| size(channel) * random.bell()).collect()
    }
}
