//! Statistics of a tensor, from one memory-bound pass over its bits.

use std::io::Read;
use std::ops::{BitAnd, BitOr, Range};

use dsconform_tensor::DType;
use pulp::{Arch, Simd, WithSimd};

use crate::error::Result;
use crate::store::Located;

/// The size of one read, so that the data is still in L2 when it is summarised.
const BUFFER_BYTES: usize = 256 << 10;

/// Every run of zero bytes that is twice this long, which is a disk sector, holds an aligned one of this length.
pub(super) const ZERO_RUN_BYTES: usize = 256;

/// Without the sign bit, floats sort as unsigned integers do, with infinity and NaN last. Integer comparisons
/// therefore do all the work.
#[derive(Clone, Copy, Debug)]
pub(super) struct Summary {
    dtype: DType,
    least: u64,
    greatest: u64,
    /// The union of all elements' bits.
    bits: u64,
    pub has_zero_run: bool,
}

impl Summary {
    pub fn empty(dtype: DType) -> Self {
        Self { dtype, least: u64::MAX, greatest: 0, bits: 0, has_zero_run: false }
    }

    fn of(dtype: DType, bytes: &[u8]) -> Self {
        Arch::new().dispatch(Pass { dtype, bytes })
    }

    /// Summarises `bytes` of the tensor, or the scales of the blocks in them. Plain reads keep the disk's read-ahead busier than a map does.
    pub fn read(tensor: Located, dtype: DType, bytes: Range<u64>) -> Result<Self> {
        let mut left = (bytes.end - bytes.start) as usize;
        let mut file = tensor.open(bytes.start)?;
        let mut summary = Self::empty(dtype);
        let buffer_bytes = BUFFER_BYTES - BUFFER_BYTES % granule(tensor);
        let mut buffer = vec![0; left.min(buffer_bytes)];
        while left > 0 {
            let chunk = &mut buffer[..left.min(buffer_bytes)];
            file.read_exact(chunk).map_err(|error| tensor.unreadable(error))?;
            summary = summary.merge(match tensor.entry.blocks {
                Some(blocks) => {
                    Self { has_zero_run: has_zero_run(chunk), ..Self::of(dtype, &blocks.scales_of(chunk)) }
                }
                None => Self::of(dtype, chunk),
            });
            left -= chunk.len();
        }
        Ok(summary)
    }

    pub fn merge(self, other: Self) -> Self {
        let least = self.least.min(other.least);
        let greatest = self.greatest.max(other.greatest);
        let has_zero_run = self.has_zero_run || other.has_zero_run;
        Self { least, greatest, bits: self.bits | other.bits, has_zero_run, ..self }
    }

    /// The greatest magnitude of a float tensor; NaN if it holds one.
    pub fn largest(&self) -> f64 {
        self.dtype.decode(&self.greatest.to_le_bytes()[..self.dtype.size()])
    }

    pub fn is_all_zero(&self) -> bool {
        self.greatest == 0
    }

    /// E8M0 has no zero; its least value counts as one.
    pub fn has_zero(&self) -> bool {
        self.least == 0
    }

    pub fn has_negative(&self) -> bool {
        self.bits & !magnitude_mask(self.dtype) != 0
    }

    /// Whether this is float32 with nothing in the bits that bfloat16 lacks.
    pub fn fits_bfloat16(&self) -> bool {
        self.dtype == DType::F32 && self.bits & 0xffff == 0
    }

    /// Whether all magnitudes are the same.
    pub fn is_constant(&self) -> bool {
        self.least >= self.greatest
    }
}

/// A piece of `tensor` must start at a multiple of so many bytes, to hold whole blocks and aligned runs.
pub(super) fn granule(tensor: Located) -> usize {
    ZERO_RUN_BYTES * tensor.entry.blocks.map_or(1, |blocks| blocks.bytes)
}

#[inline(always)]
fn has_zero_run(bytes: &[u8]) -> bool {
    bytes
        .as_chunks::<ZERO_RUN_BYTES>()
        .0
        .iter()
        .any(|run| run.as_chunks().0.iter().all(|word| *word == [0; 8]))
}

fn magnitude_mask(dtype: DType) -> u64 {
    let sign_bits = usize::from(dtype.is_float() && dtype != DType::F8E8M0);
    u64::MAX >> (64 - 8 * dtype.size() + sign_bits)
}

struct Pass<'a> {
    dtype: DType,
    bytes: &'a [u8],
}

impl WithSimd for Pass<'_> {
    type Output = Summary;

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) -> Summary {
        match self.dtype.size() {
            1 => self.over(u8::from_le_bytes),
            2 => self.over(u16::from_le_bytes),
            4 => self.over(u32::from_le_bytes),
            _ => self.over(u64::from_le_bytes),
        }
    }
}

impl Pass<'_> {
    #[inline(always)]
    fn over<const SIZE: usize, T>(self, load: impl Fn([u8; SIZE]) -> T) -> Summary
    where
        T: Copy + Ord + BitAnd<Output = T> + BitOr<Output = T> + Into<u64>,
    {
        let mask = load(magnitude_mask(self.dtype).to_le_bytes().as_chunks().0[0]);
        let zero = load([0; SIZE]);
        let mut least = mask;
        let mut greatest = zero;
        let mut bits = zero;
        for &element in self.bytes.as_chunks().0 {
            let element = load(element);
            least = least.min(element & mask);
            greatest = greatest.max(element & mask);
            bits = bits | element;
        }
        Summary {
            dtype: self.dtype,
            least: least.into(),
            greatest: greatest.into(),
            bits: bits.into(),
            has_zero_run: has_zero_run(self.bytes),
        }
    }
}
