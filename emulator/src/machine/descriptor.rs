//! The descriptors by which `wgmma` and `tcgen05` find a matrix in shared memory.

use crate::tensor_map::{CHUNK, Swizzle};

const BYTES: u64 = CHUNK as u64;
/// The rows of 16 bytes in a core matrix.
const CORE_ROWS: u64 = 8;

#[derive(Clone, Copy)]
pub(super) struct Descriptor {
    start: u64,
    leading: u64,
    stride: u64,
    pub swizzle: Swizzle,
    base_offset: u64,
}

impl Descriptor {
    pub fn of_wgmma(bits: u64) -> Self {
        let [start, leading, stride] = [0, 16, 32].map(|shift| (bits >> shift & 0x3fff) << 4);
        let swizzle = Swizzle { width: [0, 128, 64, 32][(bits >> 62) as usize], atom: BYTES };
        Self { start, leading, stride, swizzle, base_offset: bits >> 49 & 7 }
    }

    /// Blackwell's has a version, and one more swizzle. An error says what it needs.
    pub fn of_tcgen05(bits: u64) -> Result<Self, &'static str> {
        let plain = Self::of_wgmma(bits);
        match (bits >> 46 & 7, bits >> 52 & 1, bits >> 61) {
            (1, 0, 0 | 2 | 4 | 6) => Ok(plain),
            (1, 0, 1) => Ok(Self { swizzle: Swizzle { width: 128, atom: 2 * BYTES }, ..plain }),
            (1, 0, _) => Err("a known swizzle"),
            (1, ..) => Err("a relative leading offset"),
            _ => Err("the value 1 in bits 46 to 48"),
        }
    }

    /// The address of 16 bytes. In a K-major matrix they are the chunk `along` of the row or column `across`. In a
    /// `transposed` one they are the chunk `across`, along M or N, of the elements whose index along K is `along`.
    #[inline(always)]
    pub fn chunk(self, transposed: bool, across: u64, along: u64) -> u64 {
        let Self { start, leading, stride, swizzle, base_offset } = self;
        let width = swizzle.width;
        let offset = match (width / BYTES, transposed) {
            (0, false) => across / CORE_ROWS * stride + across % CORE_ROWS * BYTES + along * leading,
            (0, true) => across * stride + along / CORE_ROWS * leading + along % CORE_ROWS * BYTES,
            (_, false) => across / CORE_ROWS * stride + across % CORE_ROWS * width + along * BYTES,
            (chunks, true) => {
                // The pattern of wider atoms repeats after fewer rows.
                let row_bits = (CORE_ROWS * BYTES).ilog2() - swizzle.atom.ilog2();
                let rows = (along >> row_bits) * stride + (along & ((1 << row_bits) - 1)) * width;
                (across >> chunks.ilog2()) * leading + (across & (chunks - 1)) * BYTES + rows
            }
        };
        swizzle.apply(start + offset, base_offset)
    }
}
