//! Joins safetensors files into one trace, a tensor at a time.

use std::collections::BTreeMap;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use dsconform_tensor::{FileError, TensorFile, replace_atomically};
use serde_json::json;

/// Writes the tensors of all `parts` to `path` atomically, holding only one part in memory.
pub fn merge_parts(
    parts: &[PathBuf],
    metadata: &BTreeMap<String, String>,
    path: &Path,
) -> Result<(), FileError> {
    let mut header = json!({"__metadata__": metadata});
    let mut end = 0;
    for part in parts {
        for (name, tensor) in TensorFile::read(part)?.tensors {
            let start = end;
            end += tensor.element_count() * tensor.dtype().size();
            header[name] = json!({"dtype": tensor.dtype().to_string(), "shape": tensor.shape(), "data_offsets": [start, end]});
        }
    }
    // Spaces pad the header, so that the data is aligned.
    let mut header = header.to_string();
    header.extend(std::iter::repeat_n(' ', header.len().next_multiple_of(8) - header.len()));
    let written = replace_atomically(path, |file| {
        let mut file = BufWriter::new(file);
        file.write_all(&(header.len() as u64).to_le_bytes())?;
        file.write_all(header.as_bytes())?;
        for part in parts {
            let tensors = TensorFile::read(part).map_err(std::io::Error::other)?.tensors;
            tensors.values().try_for_each(|tensor| file.write_all(&tensor.to_bytes()))?;
        }
        file.flush()
    });
    written.map_err(|error| FileError::new(path.display(), error))
}
