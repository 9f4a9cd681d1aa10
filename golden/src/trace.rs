//! A trace: the values that an engine computed for some tokens, stage by stage.

use std::collections::BTreeMap;

use dsconform_tensor::{DType, FileError, Tensor, TensorFile};

/// The `format` of the traces that this release writes.
pub const TRACE_FORMAT: &str = "dsconform-trace-1";

/// A trace whose token bookkeeping is known to be consistent.
#[derive(Clone, Debug)]
pub struct Trace {
    /// The path or embedded name, for messages.
    pub name: String,
    /// The metadata, as stored.
    pub metadata: BTreeMap<String, String>,
    /// Token ids, unless the `embed` stage replaces them.
    pub input_ids: Option<Vec<usize>>,
    /// The position of each token.
    pub positions: Vec<usize>,
    /// The forward passes, sequence by sequence.
    pub passes: Vec<Pass>,
    /// Every other tensor.
    pub stages: BTreeMap<String, Tensor>,
}

/// The tokens of one sequence in one forward pass.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pass {
    /// The sequence.
    pub sequence: usize,
    /// The index of the forward pass.
    pub step: usize,
    /// Their rows in the trace, in order.
    pub rows: Vec<usize>,
}

impl Trace {
    /// Interprets a safetensors file.
    pub fn new(name: &str, file: TensorFile) -> Result<Self, FileError> {
        let TensorFile { tensors: mut stages, metadata } = file;
        let error = |cause: String| FileError::new(name, cause);
        if let Some(format) = metadata.get("format").filter(|format| format.starts_with("dsconform"))
            && format != TRACE_FORMAT
        {
            return Err(error(format!("the format is `{format}`, but this release reads `{TRACE_FORMAT}`")));
        }
        let tokens = (stages.get("input_ids").map(Tensor::element_count))
            .or_else(|| stages.get("embed")?.shape().first().copied())
            .filter(|&tokens| tokens > 0)
            .ok_or_else(|| error("a trace needs tokens, in `input_ids` or `embed`".to_owned()))?;
        let mut column =
            |key| stages.remove(key).map(|tensor| per_token(key, &tensor, tokens).map_err(error)).transpose();
        let input_ids = column("input_ids")?;
        let sequences = column("sequence_ids")?.unwrap_or_else(|| vec![0; tokens]);
        let passes = passes(&sequences, &column("step")?.unwrap_or_else(|| vec![0; tokens]));
        let positions = column("positions")?.unwrap_or_else(|| consecutive_positions(&passes, tokens));
        Ok(Self { name: name.to_owned(), metadata, input_ids, positions, passes, stages })
    }

    /// The metadata value `key`.
    pub fn text(&self, key: &str) -> Result<&str, FileError> {
        let missing = || FileError::new(&self.name, format!("the metadata has no `{key}`"));
        self.metadata.get(key).map(String::as_str).ok_or_else(missing)
    }

    /// The metadata value `key`, read as JSON.
    pub fn json<T: serde::de::DeserializeOwned>(&self, key: &str) -> Result<T, FileError> {
        serde_json::from_str(self.text(key)?)
            .map_err(|error| FileError::new(&self.name, format!("`{key}`: {error}")))
    }

    /// What the import found or assumed, as sentences.
    pub fn notes(&self) -> Vec<String> {
        self.json("notes").unwrap_or_default()
    }

    /// The dtype that the engine computed in.
    pub fn dtype(&self) -> Result<DType, FileError> {
        self.text("dtype")?.parse().map_err(|error| FileError::new(&self.name, error))
    }
}

fn per_token(key: &str, tensor: &Tensor, tokens: usize) -> Result<Vec<usize>, String> {
    if tensor.dtype().is_float() || tensor.element_count() != tokens {
        return Err(format!("`{key}` is {tensor:?}, but needs one integer for each of the {tokens} tokens"));
    }
    let natural = |value: i64| value.try_into().map_err(|_| format!("`{key}` holds {value}"));
    tensor.to_i64().into_iter().map(natural).collect()
}

fn passes(sequences: &[usize], steps: &[usize]) -> Vec<Pass> {
    let mut rows_of: BTreeMap<_, Vec<usize>> = BTreeMap::new();
    for (row, key) in sequences.iter().zip(steps).enumerate() {
        rows_of.entry(key).or_default().push(row);
    }
    rows_of.into_iter().map(|((&sequence, &step), rows)| Pass { sequence, step, rows }).collect()
}

/// Each sequence counts from 0.
fn consecutive_positions(passes: &[Pass], tokens: usize) -> Vec<usize> {
    let mut positions = vec![0; tokens];
    for sequence in passes.chunk_by(|a, b| a.sequence == b.sequence) {
        for (position, &row) in sequence.iter().flat_map(|pass| &pass.rows).enumerate() {
            positions[row] = position;
        }
    }
    positions
}
