//! The header of a safetensors file.

use std::io::Read;

use safetensors::tensor::Metadata;

use super::{Cause, Contents, Location, row_major};

/// Safetensors' own limit. The finest trace of the deepest model has a header below 1 MB.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub(super) fn index(file: &mut impl Read, size: u64) -> Result<Contents, Cause> {
    let mut start = Vec::new();
    file.by_ref().take(8).read_to_end(&mut start)?;
    if start == b"version " {
        return Err("this is a Git LFS pointer, not the data; run `git lfs pull`".into());
    }
    let length =
        u64::from_le_bytes(start.try_into().map_err(|_| "the file is too short for a safetensors header")?);
    if length > MAX_HEADER_BYTES || length + 8 > size {
        let limit = MAX_HEADER_BYTES.min(size);
        return Err(format!(
            "not a whole safetensors file: its header claims {length} bytes, of at most {limit}"
        )
        .into());
    }
    let mut text = vec![0; length as usize];
    file.read_exact(&mut text)?;
    // Parsing checks that the tensors tile the data and that their shapes fit.
    let header: Metadata =
        serde_json::from_slice(&text).map_err(|error| format!("not a safetensors header: {error}"))?;
    let needed = (8 + length).saturating_add(header.data_len() as u64);
    if needed != size {
        let damage = if needed > size { "is truncated" } else { "has stray bytes" };
        return Err(
            format!("the file {damage}: its header describes {needed} bytes, and it has {size}").into()
        );
    }
    let mut contents = Contents {
        metadata: header.metadata().clone().unwrap_or_default().into_iter().collect(),
        tensors: Vec::new(),
    };
    for (name, info) in header.tensors() {
        let dtype = info.dtype.to_string().parse().map_err(|error| format!("`{name}`: {error}"))?;
        let bytes = 8 + length + info.data_offsets.0 as u64..8 + length + info.data_offsets.1 as u64;
        let location = Location::new(dtype, info.shape.clone(), row_major(&info.shape), bytes);
        let location = location.map_err(|_| format!("`{name}` has the impossible shape {:?}", info.shape))?;
        contents.tensors.push((name, location));
    }
    contents.tensors.sort_by(|a, b| a.0.cmp(&b.0));
    Ok(contents)
}
