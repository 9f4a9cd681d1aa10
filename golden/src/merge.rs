//! Joins safetensors files into one trace, a tensor at a time.

use std::collections::BTreeMap;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use dsconform_tensor::{FileError, Header, TensorFile, replace_atomically};

use crate::formats::Format;

/// Writes the tensors of all `parts` to `path` atomically, holding only one part in memory.
pub fn merge_parts(
    parts: &[PathBuf],
    metadata: &BTreeMap<String, String>,
    path: &Path,
) -> Result<(), FileError> {
    let mut entries = Vec::new();
    for part in parts {
        entries.extend(Format::Safetensors.index_file(part)?.tensors);
    }
    let listed = entries.iter().map(|(name, entry)| (name.as_str(), entry.dtype, &entry.shape[..]));
    let header = Header::encode(metadata, listed);
    let written = replace_atomically(path, |file| {
        let mut file = BufWriter::new(file);
        file.write_all(&header)?;
        for part in parts {
            let tensors = TensorFile::read(part).map_err(std::io::Error::other)?.tensors;
            tensors.values().try_for_each(|tensor| file.write_all(&tensor.to_bytes()))?;
        }
        file.flush()
    });
    written.map_err(|error| FileError::new(path.display(), error))
}
