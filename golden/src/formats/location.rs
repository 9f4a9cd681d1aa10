//! Where a file's tensors are, and reading their values from there.

use std::collections::BTreeMap;
use std::io::{self, Read, Seek, SeekFrom};

use dsconform_tensor::{DType, Tensor};

use crate::cause::{Cause, bail};

/// numpy's limit on dimensions.
pub(super) const MAX_AXES: usize = 64;
/// A view may repeat its elements, up to this many bytes. Beyond that it must be no larger than its storage.
const MAX_EXPANDED_BYTES: usize = 64 << 20;

/// What a file holds.
#[derive(Debug, Default)]
pub struct Contents {
    /// Each is named by the keys and indices that lead to it, joined with dots. A bare tensor has an empty name.
    pub tensors: Vec<(String, Location)>,
    /// Strings and integers, named in the same way.
    pub metadata: BTreeMap<String, String>,
}

/// A strided tensor that is known to lie within its file.
#[derive(Clone, Debug)]
pub struct Location {
    /// Its dtype.
    pub dtype: DType,
    /// Its shape.
    pub shape: Vec<usize>,
    /// In elements.
    strides: Vec<usize>,
    /// The bytes from its first element to the end of its last.
    bytes: std::ops::Range<u64>,
}

/// The strides of a row-major tensor.
pub(super) fn row_major(shape: &[usize]) -> Vec<usize> {
    let stride =
        |axis: usize| shape[axis + 1..].iter().fold(1, |stride, &extent| extent.saturating_mul(stride));
    (0..shape.len().min(MAX_AXES)).map(stride).collect()
}

impl Location {
    /// A view that starts at the first of the bytes `storage`.
    pub(super) fn new(
        dtype: DType,
        shape: Vec<usize>,
        strides: Vec<usize>,
        storage: std::ops::Range<u64>,
    ) -> Result<Self, Cause> {
        let axes = shape.len();
        if axes > MAX_AXES || strides.len() != axes {
            bail!("a tensor has {axes} axes and {} strides; the limit is {MAX_AXES}", strides.len());
        }
        let available = storage.end.saturating_sub(storage.start) as usize;
        // An empty axis must not hide how large the others are.
        let bytes = shape.iter().try_fold(dtype.size(), |bytes, &extent| bytes.checked_mul(extent.max(1)));
        let extend = |last: usize, (extent, stride): (&usize, &usize)| {
            last.checked_add((extent - 1).checked_mul(*stride)?)
        };
        let elements =
            if shape.contains(&0) { Some(0) } else { shape.iter().zip(&strides).try_fold(1, extend) };
        let span = elements.and_then(|elements| elements.checked_mul(dtype.size()));
        match (span, bytes) {
            (Some(span), Some(bytes)) if span <= available && bytes <= available.max(MAX_EXPANDED_BYTES) => {
                Ok(Self { dtype, shape, strides, bytes: storage.start..storage.start + span as u64 })
            }
            _ => bail!(
                "it is truncated or damaged: a {dtype} tensor of shape {shape:?} has only {available} bytes"
            ),
        }
    }

    /// Where `tensor` lies in its own row-major bytes.
    pub(crate) fn of(tensor: &Tensor) -> Self {
        let bytes = 0..(tensor.element_count() * tensor.dtype().size()) as u64;
        let shape = tensor.shape().to_vec();
        Self { dtype: tensor.dtype(), strides: row_major(&shape), shape, bytes }
    }

    /// Drops the first axis, whose extent is 1.
    pub(crate) fn squeeze_first(&mut self) {
        self.shape.remove(0);
        self.strides.remove(0);
    }

    /// Reads these indices of the first axis, in this order. The tensor must be contiguous and have those rows.
    pub(crate) fn read_rows(&self, file: &mut (impl Read + Seek), rows: &[usize]) -> io::Result<Tensor> {
        let row_shape = self.shape.get(1..).unwrap_or_default();
        let mut tensor = Tensor::zeros(self.dtype, &[&[rows.len()], row_shape].concat());
        let size = row_shape.iter().product::<usize>() * self.dtype.size();
        let mut filled = 0;
        for run in rows.chunk_by(|a, b| a + 1 == *b) {
            file.seek(SeekFrom::Start(self.bytes.start + (run[0] * size) as u64))?;
            file.read_exact(&mut tensor.storage_mut()[filled..][..run.len() * size])?;
            filled += run.len() * size;
        }
        Ok(tensor)
    }

    /// Reads the whole tensor into contiguous memory.
    pub fn read(&self, file: &mut (impl Read + Seek)) -> io::Result<Tensor> {
        let mut tensor = Tensor::zeros(self.dtype, &self.shape);
        file.seek(SeekFrom::Start(self.bytes.start))?;
        if self.strides == row_major(&self.shape) {
            return file.read_exact(tensor.storage_mut()).map(|()| tensor);
        }
        let size = self.dtype.size();
        let mut span = vec![0; (self.bytes.end - self.bytes.start) as usize];
        file.read_exact(&mut span)?;
        for (index, element) in tensor.storage_mut().chunks_exact_mut(size).enumerate() {
            let axes = self.shape.iter().zip(&self.strides).rev();
            let (_, offset) = axes.fold((index, 0), |(rest, offset), (extent, stride)| {
                (rest / extent, offset + rest % extent * stride)
            });
            element.copy_from_slice(&span[offset * size..][..size]);
        }
        Ok(tensor)
    }
}
