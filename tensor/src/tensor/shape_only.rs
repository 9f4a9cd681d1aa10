//! Shape-only tensors. They have a serving-size shape, but only their last rows hold data; the other rows are
//! untouched zero pages. They let a test reach offsets past 32 bits without the memory.

use std::io;
use std::ops::Range;

use super::Tensor;
use crate::storage::Storage;

impl Tensor {
    /// A shape-only tensor with `count` rows of zeros along `axis`, followed by these rows. It has no guard bands.
    pub fn behind_hollow(&self, axis: usize, count: usize) -> io::Result<Self> {
        let mut shape = self.shape.clone();
        let mut strides = self.strides.clone();
        shape[axis] += count;
        (0..axis).rev().for_each(|outer| strides[outer] = strides[outer + 1] * shape[outer + 1]);
        let step = strides[axis] * self.dtype.size();
        let slabs = shape[..axis].iter().product::<usize>();
        let slab = shape[axis] * step;
        let held = Vec::from_iter((0..slabs).map(|index| index * slab + count * step..(index + 1) * slab));
        let mut storage = Storage::shape_only(slabs * slab, held.clone())?;
        for (index, range) in held.into_iter().enumerate() {
            let source = &self.storage()[self.byte_offset() + index * range.len()..][..range.len()];
            storage.bytes_mut()[range].copy_from_slice(source);
        }
        let tail = Some((axis, self.shape[axis]));
        Ok(Self { dtype: self.dtype, shape, strides, offset: 0, storage, tail })
    }

    /// Whether it is shape-only. Only the ranges in [`Self::held`] may then be read or copied.
    pub fn is_hollow(&self) -> bool {
        self.tail.is_some()
    }

    /// For a shape-only tensor, the extended axis and the number of rows at its end that hold data.
    pub fn tail(&self) -> Option<(usize, usize)> {
        self.tail
    }

    /// The ranges of [`Self::storage`] that hold data: all of it, unless the tensor is shape-only.
    pub fn held(&self) -> Vec<Range<usize>> {
        self.storage.held().map_or_else(|| Vec::from_iter(Some(0..self.storage().len())), <[_]>::to_vec)
    }

    /// The inverse of [`Self::behind_hollow`]: writes the rows that hold data into `part`.
    pub fn copy_tail_to(&self, part: &mut Self) {
        let start = part.byte_offset();
        for (index, range) in self.held().into_iter().enumerate() {
            part.storage_mut()[start + index * range.len()..][..range.len()]
                .copy_from_slice(&self.storage()[range]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;

    #[test]
    fn a_tail_lies_past_32_bits_and_survives_a_copy() {
        let part = Tensor::from_fn(DType::I32, &[2, 3, 4], |index| index as f64 + 1.0).padded(4, 8);
        let far = part.behind_hollow(1, 1 << 30).unwrap();
        let mut copy = far.clone();
        let last = copy.strides()[0] + ((1 << 30) + 2) * copy.strides()[1] + 3;
        assert_eq!((copy.elements::<i32>()[last], copy.elements::<i32>()[5]), (24, 0));
        copy.elements_mut::<i32>()[last] = -7;

        let mut back = Tensor::zeros(DType::I32, part.shape()).padded(4, 8);
        far.copy_tail_to(&mut back);
        assert_eq!(back.storage(), part.storage());
        copy.copy_tail_to(&mut back);
        assert_eq!(back.to_i64()[22..], [23, -7]);
    }
}
