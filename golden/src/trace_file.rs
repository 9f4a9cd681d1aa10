//! A trace on disk. It may be far larger than memory, so stages are read when asked for, and only the wanted rows.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Cursor;
use std::path::{Path, PathBuf};

use dsconform_tensor::{DType, FileError, Scratch, Tensor, TensorFile};

use crate::Trace;
use crate::formats::{Contents, Format, Location};

/// Four times the longest published context.
pub(crate) const MAX_TOKENS: usize = 1 << 22;
/// Tensors that describe the tokens, and are not stages.
const COLUMNS: [&str; 4] = ["input_ids", "positions", "sequence_ids", "step"];

/// Starts the name of a tensor that is no stage, but the sketch of the weight that the rest names.
pub const SKETCH_PREFIX: &str = "sketch.";

/// An open trace.
#[derive(Debug)]
pub struct TraceFile {
    /// The metadata and the tokens, and the stages too if it is in memory.
    pub trace: Trace,
    /// The stages. A batch axis of 1 is left out of their shapes.
    pub stages: BTreeMap<String, Location>,
    /// The sketches of the weights that it was recorded from, by the names of the weights.
    pub sketches: BTreeMap<String, Location>,
    path: PathBuf,
    /// Holds `path`, if the trace was converted from a dump or from responses.
    _scratch: Option<Scratch>,
}

impl TraceFile {
    /// Reads the header and the tokens.
    pub fn open(path: &Path) -> Result<Self, FileError> {
        let name = path.display().to_string();
        let Contents { tensors, metadata } = Format::Safetensors.index_file(path)?;
        let too_long = |key: &str| {
            FileError::new(&name, format!("`{key}` is longer than the limit of {MAX_TOKENS} tokens"))
        };
        let mut stages = BTreeMap::from_iter(tensors);
        let sketches = stages.extract_if(.., |name, _| name.starts_with(SKETCH_PREFIX));
        let sketches =
            sketches.map(|(name, stored)| (name[SKETCH_PREFIX.len()..].to_owned(), stored)).collect();
        let mut columns = TensorFile { metadata, ..TensorFile::default() };
        for (key, stored) in COLUMNS.iter().filter_map(|&key| stages.remove_entry(key)) {
            if stored.shape.iter().product::<usize>() > MAX_TOKENS {
                return Err(too_long(&key));
            }
            columns.tensors.insert(key, read(path, &stored, None)?);
        }
        let counted = columns.tensors.get("input_ids").map(Tensor::element_count);
        let tokens = counted.or_else(|| stages.get("embed")?.shape.iter().rev().nth(1).copied()).unwrap_or(0);
        if tokens > MAX_TOKENS {
            return Err(too_long("embed"));
        }
        let is_batched = |shape: &[usize]| shape.len() > 2 && shape[..2] == [1, tokens];
        stages.values_mut().filter(|stored| is_batched(&stored.shape)).for_each(Location::squeeze_first);
        // Only its length is needed here.
        columns.tensors.insert("embed".to_owned(), Tensor::zeros(DType::F32, &[tokens, 0]));
        let trace = Trace { stages: BTreeMap::new(), ..Trace::new(&name, columns)? };
        Ok(Self { trace, stages, sketches, path: path.to_owned(), _scratch: None })
    }

    /// Names the trace after the `source` that it was converted from, and keeps `scratch` alive.
    pub(crate) fn converted_from(self, source: &Path, scratch: Scratch) -> Self {
        let trace = Trace { name: source.display().to_string(), ..self.trace };
        Self { trace, _scratch: Some(scratch), ..self }
    }

    /// The stage `name`: whole, or these indices of its first axis in this order.
    pub fn read(&self, name: &str, rows: Option<&[usize]>) -> Result<Tensor, FileError> {
        let error = |cause: String| FileError::new(&self.trace.name, cause);
        let stored = self.stages.get(name).ok_or_else(|| error(format!("there is no `{name}`")))?;
        let available = stored.shape.first().copied().unwrap_or(0);
        if let Some(row) = rows.unwrap_or_default().iter().find(|&&row| row >= available) {
            return Err(error(format!("`{name}` has shape {:?}, and so no row {row}", stored.shape)));
        }
        let Some(held) = self.trace.stages.get(name) else { return read(&self.path, stored, rows) };
        let Some(rows) = rows else { return Ok(held.clone()) };
        stored.read_rows(&mut Cursor::new(held.to_bytes()), rows).map_err(|cause| error(cause.to_string()))
    }

    /// The sketch of `weight`, which is a key of [`Self::sketches`].
    pub fn read_sketch(&self, weight: &str) -> Result<Tensor, FileError> {
        read(&self.path, &self.sketches[weight], None)
    }

    /// The path that it was opened from.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

/// A trace that is in memory already, such as an embedded golden.
impl From<Trace> for TraceFile {
    fn from(trace: Trace) -> Self {
        let stages = trace.stages.iter().map(|(name, stage)| (name.clone(), Location::of(stage))).collect();
        Self { trace, stages, sketches: BTreeMap::new(), path: PathBuf::new(), _scratch: None }
    }
}

fn read(path: &Path, stored: &Location, rows: Option<&[usize]>) -> Result<Tensor, FileError> {
    let tensor = File::open(path).and_then(|mut file| match rows {
        Some(rows) => stored.read_rows(&mut file, rows),
        None => stored.read(&mut file),
    });
    tensor.map_err(|error| FileError::new(path.display(), error))
}
