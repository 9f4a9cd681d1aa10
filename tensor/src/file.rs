//! Safetensors files that are small enough to hold in memory.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::Path;

use safetensors::{Dtype, SafeTensors, tensor::TensorView};

use crate::{DType, Tensor, write_atomically};

/// Why a tensor file cannot be read or written.
#[derive(Debug, thiserror::Error)]
#[error("{file}: {cause}")]
pub struct FileError {
    /// The path, or the name of an embedded file.
    pub file: String,
    /// What is wrong with it.
    pub cause: String,
}

impl FileError {
    /// An error about `file`.
    pub fn new(file: impl ToString, cause: impl ToString) -> Self {
        Self { file: file.to_string(), cause: cause.to_string() }
    }
}

/// Named tensors and text metadata.
#[derive(Clone, Debug, Default)]
pub struct TensorFile {
    /// The tensors.
    pub tensors: BTreeMap<String, Tensor>,
    /// The header's `__metadata__`.
    pub metadata: BTreeMap<String, String>,
}

impl TensorFile {
    /// Reads the file at `path`.
    pub fn read(path: &Path) -> Result<Self, FileError> {
        let bytes = std::fs::read(path).map_err(|error| FileError::new(path.display(), error))?;
        Self::parse(&path.display().to_string(), &bytes)
    }

    /// Parses the content of a file; errors call it `name`.
    pub fn parse(name: &str, bytes: &[u8]) -> Result<Self, FileError> {
        if bytes.starts_with(b"version https://git-lfs") {
            return Err(FileError::new(name, "this is a Git LFS pointer, not the data; run `git lfs pull`"));
        }
        let malformed = |error| FileError::new(name, format!("not a whole safetensors file: {error}"));
        let (_, header) = SafeTensors::read_metadata(bytes).map_err(malformed)?;
        let mut file = Self::default();
        file.metadata.extend(header.metadata().clone().unwrap_or_default());
        for (key, view) in SafeTensors::deserialize(bytes).map_err(malformed)?.iter() {
            let tensor = (view.dtype().to_string().parse())
                .and_then(|dtype| Tensor::from_bytes(dtype, view.shape(), view.data()))
                .map_err(|error| FileError::new(name, format!("tensor `{key}`: {error}")))?;
            file.tensors.insert(key.to_owned(), tensor);
        }
        Ok(file)
    }

    /// Writes the file atomically. Strided tensors are stored contiguously.
    pub fn write(&self, path: &Path) -> Result<(), FileError> {
        self.serialize()
            .map_err(io::Error::other)
            .and_then(|bytes| write_atomically(path, &bytes))
            .map_err(|error| FileError::new(path.display(), error))
    }

    fn serialize(&self) -> Result<Vec<u8>, safetensors::SafeTensorError> {
        let data: Vec<_> = self.tensors.values().map(Tensor::to_bytes).collect();
        let mut views = Vec::new();
        for ((key, tensor), bytes) in self.tensors.iter().zip(&data) {
            views.push((key, TensorView::new(stored_type(tensor.dtype()), tensor.shape().to_vec(), bytes)?));
        }
        let metadata: HashMap<_, _> = self.metadata.clone().into_iter().collect();
        safetensors::serialize(views, (!metadata.is_empty()).then_some(metadata))
    }
}

fn stored_type(dtype: DType) -> Dtype {
    match dtype {
        DType::F64 => Dtype::F64,
        DType::F32 => Dtype::F32,
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
        DType::F8E4M3 => Dtype::F8_E4M3,
        DType::F8E5M2 => Dtype::F8_E5M2,
        DType::F8E8M0 => Dtype::F8_E8M0,
        DType::I64 => Dtype::I64,
        DType::I32 => Dtype::I32,
        DType::I16 => Dtype::I16,
        DType::I8 => Dtype::I8,
        DType::U64 => Dtype::U64,
        DType::U32 => Dtype::U32,
        DType::U16 => Dtype::U16,
        DType::U8 => Dtype::U8,
        DType::Bool => Dtype::BOOL,
    }
}
