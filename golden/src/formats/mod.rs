//! Files that hold tensors. Each reader only finds where a file's tensors lie; one function reads any of them.

mod npy;
mod pickle;
mod safetensors;
mod torch;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use dsconform_tensor::{DType, FileError, Tensor};

/// Why a file cannot be read, without its name.
pub(crate) type Cause = Box<dyn std::error::Error>;

/// As many as numpy allows.
const MAX_AXES: usize = 64;
/// A view may repeat its elements, up to this many bytes. Beyond that it must be no larger than its storage.
const MAX_EXPANDED_BYTES: usize = 64 << 20;

/// A kind of file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// `.safetensors`.
    Safetensors,
    /// `.npy`.
    Npy,
    /// What `torch.save` writes.
    Torch,
}

/// What a file holds.
#[derive(Debug, Default)]
pub struct Contents {
    /// By the keys and indices that lead to each, joined with dots. A tensor by itself has the empty name.
    pub tensors: Vec<(String, Location)>,
    /// Texts and integers, named in the same way.
    pub metadata: BTreeMap<String, String>,
}

/// Where one tensor lies in a file. It is known to lie wholly within it.
#[derive(Clone, Debug)]
pub struct Location {
    pub(crate) dtype: DType,
    pub(crate) shape: Vec<usize>,
    /// In elements.
    strides: Vec<usize>,
    /// The bytes from its first element to the end of its last.
    pub(crate) bytes: std::ops::Range<u64>,
}

impl Format {
    /// By the ending of its name.
    pub(crate) fn of(path: &Path) -> Option<Self> {
        match path.extension()?.to_str()?.to_ascii_lowercase().as_str() {
            "safetensors" => Some(Self::Safetensors),
            "npy" => Some(Self::Npy),
            "pt" | "pth" => Some(Self::Torch),
            _ => None,
        }
    }

    /// Reads all but the tensors' values. Nothing in the file is executed.
    pub fn index(self, file: &mut (impl Read + Seek)) -> Result<Contents, Cause> {
        let size = file.seek(SeekFrom::End(0))?;
        file.rewind()?;
        match self {
            Self::Safetensors => safetensors::index(file, size),
            Self::Npy => npy::index(file, size),
            Self::Torch => torch::index(file, size),
        }
    }

    pub(crate) fn index_file(self, path: &Path) -> Result<Contents, FileError> {
        let file = File::open(path).map_err(Cause::from);
        file.and_then(|file| self.index(&mut BufReader::new(file)))
            .map_err(|cause| FileError::new(path.display(), cause))
    }
}

/// The strides of a row-major tensor.
fn row_major(shape: &[usize]) -> Vec<usize> {
    let stride =
        |axis: usize| shape[axis + 1..].iter().fold(1, |stride, &extent| extent.saturating_mul(stride));
    (0..shape.len().min(MAX_AXES)).map(stride).collect()
}

impl Location {
    /// A view that starts at the first of the bytes `storage`.
    fn new(
        dtype: DType,
        shape: Vec<usize>,
        strides: Vec<usize>,
        storage: std::ops::Range<u64>,
    ) -> Result<Self, Cause> {
        if shape.len() > MAX_AXES || strides.len() != shape.len() {
            return Err(format!(
                "a tensor has {} axes and {} strides; the limit is {MAX_AXES}",
                shape.len(),
                strides.len()
            )
            .into());
        }
        let available = storage.end.saturating_sub(storage.start) as usize;
        // An empty axis must not hide how large the others are.
        let bytes = shape.iter().try_fold(dtype.size(), |bytes, &extent| bytes.checked_mul(extent.max(1)));
        let reach = |last: usize, (extent, stride): (&usize, &usize)| {
            last.checked_add((extent - 1).checked_mul(*stride)?)
        };
        let span = match shape.contains(&0) {
            true => Some(0),
            false => shape
                .iter()
                .zip(&strides)
                .try_fold(1, reach)
                .and_then(|elements| elements.checked_mul(dtype.size())),
        };
        match (span, bytes) {
            (Some(span), Some(bytes)) if span <= available && bytes <= available.max(MAX_EXPANDED_BYTES) => {
                Ok(Self { dtype, shape, strides, bytes: storage.start..storage.start + span as u64 })
            }
            _ => Err(format!(
                "it is truncated or damaged: a {dtype} tensor of shape {shape:?} has only {available} bytes"
            )
            .into()),
        }
    }

    /// The tensor, from the file that it was found in.
    pub fn read(&self, file: &mut (impl Read + Seek)) -> std::io::Result<Tensor> {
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
