//! A trace on disk. It may be far larger than memory, so stages are read when asked for, and only the wanted rows.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use dsconform_tensor::Scratch;
use dsconform_tensor::{DType, FileError, Tensor, TensorFile};

use crate::Trace;
use crate::formats::{Contents, Format, Location};

/// Four times the longest published context.
pub(crate) const MAX_TOKENS: usize = 1 << 22;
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
    /// Holds `path`, if the trace was made of something else.
    _scratch: Option<Scratch>,
}

impl TraceFile {
    /// Reads the header and the tokens.
    pub fn open(path: &Path) -> Result<Self, FileError> {
        let name = path.display().to_string();
        let Contents { tensors, metadata } = Format::Safetensors.index_file(path)?;
        let stored = |Location { dtype, shape, bytes, .. }| Stored { dtype, shape, start: bytes.start };
        let mut stages =
            BTreeMap::from_iter(tensors.into_iter().map(|(name, location)| (name, stored(location))));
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
        Ok(Self { trace, stages, path: path.to_owned(), _scratch: None })
    }

    /// The same under the name of the `source` that it was made of, in `scratch`.
    pub(crate) fn standing_for(self, source: &Path, scratch: Scratch) -> Self {
        Self {
            trace: Trace { name: source.display().to_string(), ..self.trace },
            _scratch: Some(scratch),
            ..self
        }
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
        let Some(held) = self.trace.stages.get(name) else { return read(&self.path, stored, rows) };
        let Some(rows) = rows else { return Ok(held.clone()) };
        let bytes = held.to_bytes();
        let size = bytes.len() / available.max(1);
        let picked = Vec::from_iter(rows.iter().map(|row| &bytes[row * size..][..size])).concat();
        Tensor::from_bytes(held.dtype(), &[&[rows.len()], &held.shape()[1..]].concat(), &picked)
            .map_err(|error| FileError::new(&self.trace.name, error))
    }

    /// The path that it was opened from.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

/// A trace that is in memory already, such as an embedded golden.
impl From<Trace> for TraceFile {
    fn from(trace: Trace) -> Self {
        let stored =
            |stage: &Tensor| Stored { dtype: stage.dtype(), shape: stage.shape().to_vec(), start: 0 };
        let stages = trace.stages.iter().map(|(name, stage)| (name.clone(), stored(stage))).collect();
        Self { trace, stages, path: PathBuf::new(), _scratch: None }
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
        let size = row_shape.iter().product::<usize>() * stored.dtype.size();
        let mut filled = 0;
        for run in rows.chunk_by(|a, b| a + 1 == *b) {
            file.seek(SeekFrom::Start(stored.start + (run[0] * size) as u64))?;
            file.read_exact(&mut tensor.storage_mut()[filled..][..run.len() * size])?;
            filled += run.len() * size;
        }
        Ok(tensor)
    };
    fill().map_err(|error| FileError::new(path.display(), error))
}
