//! A matrix of small integers, packed into 32-bit words.

use memmap2::Mmap;

/// AWQ keeps element `j` of eight in this nibble.
const AWQ_NIBBLES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

/// How the integers of a stored matrix share words. The first takes the lowest bits, and one may straddle two words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Packing {
    /// Neighbours in a row.
    Along,
    /// The same, in AWQ's order.
    Interleaved,
    /// Neighbours in a column.
    Down,
}

impl Packing {
    /// The shape in words of a matrix of `bits`-bit integers.
    pub fn shape(self, [rows, columns]: [usize; 2], bits: usize) -> [usize; 2] {
        match self {
            Self::Along | Self::Interleaved => [rows, (columns * bits).div_ceil(32)],
            Self::Down => [(rows * bits).div_ceil(32), columns],
        }
    }
}

pub(super) struct Packed {
    pub bytes: Mmap,
    pub packing: Packing,
    pub bits: usize,
    /// The words in a stored row.
    pub stride: usize,
}

impl Packed {
    #[inline(always)]
    pub fn at(&self, row: usize, column: usize) -> u32 {
        let (first_word, step, index) = match self.packing {
            Packing::Along => (row * self.stride, 1, column),
            Packing::Interleaved => (row * self.stride, 1, column / 8 * 8 + AWQ_NIBBLES[column % 8]),
            Packing::Down => (column, self.stride, row),
        };
        let word = |number: usize| u32::from_le_bytes(self.bytes.as_chunks().0[first_word + number * step]);
        let (number, shift) = (index * self.bits / 32, index * self.bits % 32);
        let spill = if shift + self.bits > 32 { word(number + 1) << (32 - shift) } else { 0 };
        (word(number) >> shift | spill) & ((1 << self.bits) - 1)
    }
}
