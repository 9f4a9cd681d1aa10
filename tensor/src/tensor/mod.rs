//! A typed, strided view of bytes.

mod shape_only;

use std::fmt;

use bytemuck::Pod;

use crate::DType;
use crate::storage::Storage;

/// `from_fn` computes this many elements before it encodes them.
const BATCH: usize = 256;

/// The data for a tensor does not fill its shape exactly.
#[derive(Debug, thiserror::Error)]
#[error("{bytes} bytes do not make a {dtype} tensor of shape {shape:?}")]
pub struct TensorError {
    dtype: DType,
    shape: Vec<usize>,
    bytes: usize,
}

/// A view of a storage that may be larger: the rest is padding and guard bands.
///
/// Clones share their storage until one of them writes.
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    strides: Vec<usize>,
    offset: usize,
    storage: Storage,
    /// See [`Self::tail`].
    tail: Option<(usize, usize)>,
}

impl Tensor {
    /// A byte that reads as NaN in every float type that has one, and as -1 in every signed integer.
    pub const POISON: u8 = 0xff;

    /// A contiguous tensor of zeros.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Self {
        Self::laid_out(dtype, shape, 0, 0, 0)
    }

    /// A contiguous tensor whose every byte is [`Self::POISON`].
    pub fn poisoned(dtype: DType, shape: &[usize]) -> Self {
        Self::laid_out(dtype, shape, 0, 0, Self::POISON)
    }

    fn laid_out(dtype: DType, shape: &[usize], row_gap: usize, guard: usize, fill: u8) -> Self {
        let mut strides = vec![1; shape.len()];
        let mut extent = 1usize;
        for axis in (0..shape.len()).rev() {
            strides[axis] = extent;
            let gap = if axis > 0 && axis + 1 == shape.len() { row_gap } else { 0 };
            extent = extent.saturating_mul(shape[axis] + gap);
        }
        let storage = Storage::filled((extent + 2 * guard) * dtype.size(), fill);
        Self { dtype, shape: shape.to_vec(), strides, offset: guard, storage, tail: None }
    }

    /// The bytes that a contiguous tensor takes, or `None` if that overflows.
    pub fn byte_size(dtype: DType, shape: &[usize]) -> Option<usize> {
        shape.iter().try_fold(dtype.size(), |bytes, &extent| bytes.checked_mul(extent))
    }

    /// A contiguous tensor holding a copy of `bytes`.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self, TensorError> {
        if Self::byte_size(dtype, shape) != Some(bytes.len()) {
            return Err(TensorError { dtype, shape: shape.to_vec(), bytes: bytes.len() });
        }
        let mut tensor = Self::zeros(dtype, shape);
        tensor.storage_mut().copy_from_slice(bytes);
        Ok(tensor)
    }

    /// A contiguous tensor whose element `i`, in row-major order, is `value(i)` rounded to `dtype`.
    pub fn from_fn(dtype: DType, shape: &[usize], mut value: impl FnMut(usize) -> f64) -> Self {
        let mut tensor = Self::zeros(dtype, shape);
        let mut values = [0.0; BATCH];
        for (batch, bytes) in tensor.storage_mut().chunks_mut(BATCH * dtype.size()).enumerate() {
            let values = &mut values[..bytes.len() / dtype.size()];
            for (own, index) in values.iter_mut().zip(batch * BATCH..) {
                *own = value(index);
            }
            dtype.encode_all(values, bytes);
        }
        tensor
    }

    /// A copy with `row_gap` poisoned elements after each row (the last axis), and `guard` at each end.
    pub fn padded(&self, row_gap: usize, guard: usize) -> Self {
        let mut padded = Self::laid_out(self.dtype, &self.shape, row_gap, guard, Self::POISON);
        let targets: Vec<_> = padded.row_ranges().collect();
        let storage = padded.storage_mut();
        for (source, target) in self.row_ranges().zip(targets) {
            storage[target].copy_from_slice(&self.storage()[source]);
        }
        padded
    }

    /// A copy with these `strides`, poison between its elements, and `guard` poisoned elements at each end.
    ///
    /// `None` if there is not one stride for each axis, or if the storage would have more than `most_bytes`.
    pub fn with_strides(&self, strides: &[usize], guard: usize, most_bytes: usize) -> Option<Self> {
        let add_axis = |reach: usize, (&extent, &stride): (&usize, &usize)| {
            reach.checked_add(extent.saturating_sub(1).checked_mul(stride)?)
        };
        let elements = self.shape.iter().zip(strides).try_fold(1 + 2 * guard, add_axis)?;
        let bytes = elements.checked_mul(self.dtype.size())?;
        (strides.len() == self.shape.len() && bytes <= most_bytes).then(|| {
            let storage = Storage::filled(bytes, Self::POISON);
            let mut copy = Self { strides: strides.to_vec(), offset: guard, storage, ..self.clone() };
            copy.set_bytes(&self.to_bytes());
            copy
        })
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The stride of each axis, in elements. The last is 1, except [in a user's layout](Self::with_strides).
    pub fn strides(&self) -> &[usize] {
        &self.strides
    }

    /// Where the first element sits in [`Self::storage`], in bytes.
    pub fn byte_offset(&self) -> usize {
        self.offset * self.dtype.size()
    }

    /// The number of elements in the view.
    pub fn element_count(&self) -> usize {
        if self.shape.contains(&0) { 0 } else { self.shape.iter().product() }
    }

    /// Whether the elements follow each other with no gaps.
    pub fn is_contiguous(&self) -> bool {
        let has_no_gap =
            matches!(self.shape.len(), 0 | 1) || self.strides[self.shape.len() - 2] == self.row_len();
        has_no_gap && self.has_even_rows()
    }

    /// Whether each row is contiguous, and all rows are one stride apart.
    pub fn has_even_rows(&self) -> bool {
        let is_nested =
            |axis: usize| self.strides[axis - 1] == self.strides[axis].saturating_mul(self.shape[axis]);
        self.strides.last().is_none_or(|&last| last == 1)
            && (1..self.shape.len().saturating_sub(1)).all(is_nested)
    }

    /// The elements in each of [`Self::row_ranges`]: a row, or 1 if the last axis is strided.
    pub fn run_len(&self) -> usize {
        if self.strides.last() == Some(&1) { self.row_len() } else { 1 }
    }

    /// The whole storage, with padding and guard bands. It starts on a 64-byte boundary.
    pub fn storage(&self) -> &[u8] {
        self.storage.bytes()
    }

    /// The whole storage, copied first if a clone shares it.
    pub fn storage_mut(&mut self) -> &mut [u8] {
        self.storage.bytes_mut()
    }

    /// The storage from the first element on, to be indexed through [`Self::strides`].
    ///
    /// # Panics
    /// If `T` is not as wide as the element type.
    pub fn elements<T: Pod>(&self) -> &[T] {
        assert_eq!(size_of::<T>(), self.dtype.size());
        &bytemuck::cast_slice(self.storage())[self.offset..]
    }

    /// [`Self::elements`], for writing.
    pub fn elements_mut<T: Pod>(&mut self) -> &mut [T] {
        assert_eq!(size_of::<T>(), self.dtype.size());
        &mut bytemuck::cast_slice_mut(self.storage.bytes_mut())[self.offset..]
    }

    /// The extent of the last axis.
    pub fn row_len(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    /// The elements between the end of a row and the start of the next.
    pub fn row_gap(&self) -> usize {
        self.shape.len().checked_sub(2).map_or(0, |axis| self.strides[axis].saturating_sub(self.row_len()))
    }

    /// The bytes of [`Self::storage`] that each row takes, in row-major order. See [`Self::run_len`].
    pub fn row_ranges(&self) -> impl Iterator<Item = std::ops::Range<usize>> + '_ {
        let size = self.dtype.size();
        let run_len = self.run_len();
        let row_stride = self.shape.len().checked_sub(2).map_or(0, |axis| self.strides[axis]);
        let is_even = self.has_even_rows();
        (0..self.element_count().checked_div(run_len).unwrap_or(0)).map(move |row| {
            let place = if is_even { row * row_stride } else { self.place_of(row * run_len) };
            let start = (self.offset + place) * size;
            start..start + run_len * size
        })
    }

    /// How many elements after the first one the element with this row-major `index` is stored.
    fn place_of(&self, mut index: usize) -> usize {
        let mut place = 0;
        for (extent, stride) in self.shape.iter().zip(&self.strides).rev() {
            place += index % extent * stride;
            index /= extent;
        }
        place
    }

    /// The elements in row-major order, as bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.row_ranges().map(|row| &self.storage()[row]).collect::<Vec<_>>().concat()
    }

    /// The inverse of [`Self::to_bytes`]. The padding stays as it is.
    pub fn set_bytes(&mut self, mut bytes: &[u8]) {
        for row in Vec::from_iter(self.row_ranges()) {
            let own;
            (own, bytes) = bytes.split_at(row.len());
            self.storage_mut()[row].copy_from_slice(own);
        }
    }

    /// Replaces each element by `value(its row-major index, its value)`. The padding stays as it is.
    pub fn rewrite(&mut self, mut value: impl FnMut(usize, f64) -> f64) {
        let mut bytes = self.to_bytes();
        let dtype = self.dtype;
        for (index, element) in bytes.chunks_mut(dtype.size()).enumerate() {
            let old = dtype.decode(element);
            let new = value(index, old);
            // Encoding a NaN again could change its bits.
            if !(old.is_nan() && new.is_nan()) {
                dtype.encode(new, element);
            }
        }
        self.set_bytes(&bytes);
    }

    /// The elements in row-major order. Integers are exact up to 2^53.
    pub fn to_f64(&self) -> Vec<f64> {
        let mut values = Vec::with_capacity(self.element_count());
        self.row_ranges().for_each(|row| self.dtype.decode_all(&self.storage()[row], &mut values));
        values
    }

    /// The elements of an integer tensor in row-major order.
    pub fn to_i64(&self) -> Vec<i64> {
        self.to_f64().into_iter().map(|value| value as i64).collect()
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}{:?}", self.dtype, self.shape)
    }
}
