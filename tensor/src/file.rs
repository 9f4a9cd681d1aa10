//! Safetensors files that are small enough to hold in memory.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::Path;

use safetensors::tensor::TensorView;

use crate::{Header, Tensor, write_atomically};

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
        let header = Header::read(&mut &bytes[..], bytes.len() as u64);
        let Header { tensors, metadata } = header.map_err(|error| FileError::new(name, error))?;
        let mut file = Self { metadata, ..Self::default() };
        for (key, entry) in tensors {
            let data = &bytes[entry.bytes.start as usize..entry.bytes.end as usize];
            let tensor = Tensor::from_bytes(entry.dtype, &entry.shape, data)
                .map_err(|error| FileError::new(name, format!("tensor `{key}`: {error}")))?;
            file.tensors.insert(key, tensor);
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
            let dtype = serde_json::from_value(tensor.dtype().to_string().into())?;
            views.push((key, TensorView::new(dtype, tensor.shape().to_vec(), bytes)?));
        }
        let metadata: HashMap<_, _> = self.metadata.clone().into_iter().collect();
        safetensors::serialize(views, (!metadata.is_empty()).then_some(metadata))
    }
}
