//! Files that hold tensors. Each format's reader finds the tensors' offsets, and [`Location`] reads the values.

mod location;
mod npy;
mod pickle;
mod torch;

use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use dsconform_tensor::{FileError, Header, HeaderEntry};

use crate::cause::Cause;
use location::row_major;
pub use location::{Contents, Location};

/// A file format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// `.safetensors`.
    Safetensors,
    /// `.npy`.
    Npy,
    /// What `torch.save` writes.
    Torch,
}

impl Format {
    /// The format that the file's extension names.
    pub(crate) fn of(path: &Path) -> Option<Self> {
        match path.extension()?.to_str()?.to_ascii_lowercase().as_str() {
            "safetensors" => Some(Self::Safetensors),
            "npy" => Some(Self::Npy),
            "pt" | "pth" => Some(Self::Torch),
            _ => None,
        }
    }

    /// Lists the file's tensors without reading their values. Nothing in the file is executed.
    pub fn index(self, file: &mut (impl Read + Seek)) -> Result<Contents, Cause> {
        let size = file.seek(SeekFrom::End(0))?;
        file.rewind()?;
        match self {
            Self::Safetensors => index_safetensors(file, size),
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

fn index_safetensors(file: &mut dyn Read, size: u64) -> Result<Contents, Cause> {
    let Header { tensors, metadata } = Header::read(file, size)?;
    let mut contents = Contents { metadata, tensors: Vec::new() };
    for (name, HeaderEntry { dtype, shape, bytes }) in tensors {
        let location = Location::new(dtype, shape.clone(), row_major(&shape), bytes);
        let location = location.map_err(|_| format!("`{name}` has the impossible shape {shape:?}"))?;
        contents.tensors.push((name, location));
    }
    Ok(contents)
}
