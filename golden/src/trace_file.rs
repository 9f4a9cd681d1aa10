//! A trace on disk. It may be far larger than memory, so stages are read when asked for, and only the wanted rows.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use dsconform_tensor::{DType, FileError, Tensor, TensorFile};
use safetensors::tensor::Metadata;

use crate::Trace;

/// Safetensors' own limit. The finest trace of the deepest model has a header below 1 MB.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// Four times the longest published context.
const MAX_TOKENS: usize = 1 << 22;
/// Tensors that describe the tokens, and are no stage.
const COLUMNS: [&str; 4] = ["input_ids", "positions", "sequence_ids", "step"];

/// Where one stage is stored.
#[derive(Clone, Debug)]
pub struct Stored {
    /// Its type.
    pub dtype: DType,
    /// Its shape, without a batch axis of 1.
    pub shape: Vec<usize>,
    start: u64,
}

/// An open trace.
#[derive(Debug)]
pub struct TraceFile {
    /// The metadata and the tokens, with no stages.
    pub trace: Trace,
    /// The stages.
    pub stages: BTreeMap<String, Stored>,
    path: PathBuf,
}

impl TraceFile {
    /// Reads the header and the tokens.
    pub fn open(path: &Path) -> Result<Self, FileError> {
        let name = path.display().to_string();
        let (mut stages, metadata) = read_header(path).map_err(|cause| FileError::new(&name, cause))?;
        let mut columns = TensorFile { metadata, ..TensorFile::default() };
        for (key, stored) in COLUMNS.iter().filter_map(|&key| stages.remove_entry(key)) {
            if stored.shape.iter().product::<usize>() > MAX_TOKENS {
                return Err(FileError::new(
                    &name,
                    format!("`{key}` is longer than the limit of {MAX_TOKENS} tokens"),
                ));
            }
            columns.tensors.insert(key, read(path, &stored, None)?);
        }
        let counted = columns.tensors.get("input_ids").map(Tensor::element_count);
        let tokens = counted.or_else(|| stages.get("embed")?.shape.iter().rev().nth(1).copied()).unwrap_or(0);
        if tokens > MAX_TOKENS {
            return Err(FileError::new(
                &name,
                format!("`embed` is longer than the limit of {MAX_TOKENS} tokens"),
            ));
        }
        for stored in
            stages.values_mut().filter(|stored| stored.shape.len() > 2 && stored.shape[..2] == [1, tokens])
        {
            stored.shape.remove(0);
        }
        // Only its length is needed here.
        columns.tensors.insert("embed".to_owned(), Tensor::zeros(DType::F32, &[tokens, 0]));
        let trace = Trace { stages: BTreeMap::new(), ..Trace::new(&name, columns)? };
        Ok(Self { trace, stages, path: path.to_owned() })
    }

    /// The stage `name`: whole, or these indices of its first axis in this order.
    pub fn read(&self, name: &str, rows: Option<&[usize]>) -> Result<Tensor, FileError> {
        let stored = self
            .stages
            .get(name)
            .ok_or_else(|| FileError::new(&self.trace.name, format!("there is no `{name}`")))?;
        let available = stored.shape.first().copied().unwrap_or(0);
        if let Some(row) = rows.unwrap_or_default().iter().find(|&&row| row >= available) {
            return Err(FileError::new(
                &self.trace.name,
                format!("`{name}` has shape {:?}, and so no row {row}", stored.shape),
            ));
        }
        read(&self.path, stored, rows)
    }

    /// The path that it was opened from.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

fn read(path: &Path, stored: &Stored, rows: Option<&[usize]>) -> Result<Tensor, FileError> {
    let fill = || {
        let mut file = File::open(path)?;
        let Some(rows) = rows else {
            let mut tensor = Tensor::zeros(stored.dtype, &stored.shape);
            file.seek(SeekFrom::Start(stored.start))?;
            return file.read_exact(tensor.storage_mut()).map(|()| tensor);
        };
        let row_shape = stored.shape.get(1..).unwrap_or_default();
        let mut tensor = Tensor::zeros(stored.dtype, &[&[rows.len()], row_shape].concat());
        let (size, mut filled) = (row_shape.iter().product::<usize>() * stored.dtype.size(), 0);
        for run in rows.chunk_by(|a, b| a + 1 == *b) {
            file.seek(SeekFrom::Start(stored.start + (run[0] * size) as u64))?;
            file.read_exact(&mut tensor.storage_mut()[filled..][..run.len() * size])?;
            filled += run.len() * size;
        }
        Ok(tensor)
    };
    fill().map_err(|error| FileError::new(path.display(), error))
}

type Header = (BTreeMap<String, Stored>, BTreeMap<String, String>);

fn read_header(path: &Path) -> Result<Header, Box<dyn std::error::Error>> {
    let mut file = File::open(path)?;
    let (size, mut start) = (file.metadata()?.len(), Vec::new());
    (&mut file).take(8).read_to_end(&mut start)?;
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
    let mut stages = BTreeMap::new();
    for (name, info) in header.tensors() {
        let dtype = info.dtype.to_string().parse().map_err(|error| format!("`{name}`: {error}"))?;
        if info.shape.iter().any(|&extent| extent as u64 > size) {
            return Err(format!("`{name}` has the impossible shape {:?}", info.shape).into());
        }
        stages.insert(
            name,
            Stored { dtype, shape: info.shape.clone(), start: 8 + length + info.data_offsets.0 as u64 },
        );
    }
    Ok((stages, header.metadata().clone().unwrap_or_default().into_iter().collect()))
}
