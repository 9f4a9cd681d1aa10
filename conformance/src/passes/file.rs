//! Reads the file of passes that the Python package writes.
//!
//! Its metadata `contents` is [`Contents`] as JSON, and its tensors are `PART.NAME`:
//!
//! | Of | Part | Shape | Content |
//! | --- | --- | --- | --- |
//! | An output | `got` | The output's | What the kernel computed |
//! | | `rule` | The same | A [`Rule`] for each element |
//! | | `stored` | The same | The exact result in the output's type |
//! | | `exact`, `errors` | The same, and with the replicas first | Only if some element has a budget |
//! | A selection | `ids` | `[rows, k]` | The indices that the passes continued with |
//! | | `scores`, `score_errors` | `[rows, options]`, and with the replicas first | The largest scores win. |

use std::path::Path;

use anyhow::{Context, Result, ensure};
use dsconform_tensor::{DType, Tensor, TensorFile};
use serde::Deserialize;

const FORMAT: &str = "dsconform-passes-1";
const MAX_BYTES: u64 = 8 << 30;
/// With fewer, the margin for an estimated σ has no meaning.
const LEAST_REPLICAS: usize = 4;

#[derive(Deserialize)]
pub(super) struct Contents {
    pub outputs: Vec<OutputRecord>,
    pub selections: Vec<SelectionRecord>,
    /// Why no pass is possible, although the other elements may fail.
    pub undetermined: Option<String>,
    /// Why a right kernel could fail.
    pub doubt: Option<String>,
}

#[derive(Deserialize)]
pub(super) struct OutputRecord {
    pub name: String,
    /// The 16-bit types of the intermediate values on the way to it.
    pub roundings: Vec<String>,
    /// Whether most of what the reference wrote must be exact, so that a wide budget for the rest is a few ties'.
    pub is_mostly_exact: bool,
}

#[derive(Deserialize)]
pub(super) struct SelectionRecord {
    pub name: String,
    pub is_ordered: bool,
}

/// How an element is judged. Any other value leaves it out, as where the reference never wrote.
#[derive(Clone, Copy)]
pub(super) enum Rule {
    Budget = 0,
    /// It must equal `stored`: an integer, a quantised value, a copy or a NaN.
    Equal = 1,
}

pub(super) struct PassesFile(TensorFile);

impl PassesFile {
    pub fn read(path: &Path) -> Result<Self> {
        let size = path.metadata().map_or(0, |metadata| metadata.len());
        ensure!(size <= MAX_BYTES, "{}: the file is larger than the limit of 8 GiB", path.display());
        Ok(Self(TensorFile::read(path)?))
    }

    pub fn contents(&self) -> Result<Contents> {
        let is_ours = self.0.metadata.get("format").is_some_and(|format| format == FORMAT);
        ensure!(
            is_ours,
            "its format is not `{FORMAT}`; the program and the Python package must be of one release"
        );
        serde_json::from_str(self.0.metadata.get("contents").map_or("", String::as_str)).context("`contents`")
    }

    pub fn part(&self, part: &str, name: &str) -> Result<&Tensor> {
        self.0.tensors.get(&format!("{part}.{name}")).with_context(|| format!("`{part}.{name}` is missing"))
    }

    /// A part that must have this type and shape.
    pub fn part_like(&self, part: &str, name: &str, dtype: DType, shape: &[usize]) -> Result<&Tensor> {
        let tensor = self.part(part, name)?;
        ensure!(
            tensor.dtype() == dtype && tensor.shape() == shape,
            "`{part}.{name}` is not {dtype}{shape:?}"
        );
        Ok(tensor)
    }

    /// Each replica's errors for the tensor `exact`, which is not empty.
    pub fn errors(&self, part: &str, name: &str, exact: &Tensor) -> Result<impl Iterator<Item = &[f32]>> {
        let replicas = self.part(part, name)?.shape().first().copied().unwrap_or(0);
        ensure!(replicas >= LEAST_REPLICAS, "`{part}.{name}` has fewer than {LEAST_REPLICAS} replicas");
        let errors = self.part_like(part, name, DType::F32, &[&[replicas], exact.shape()].concat())?;
        Ok(errors.elements::<f32>()[..errors.element_count()].chunks(exact.element_count()))
    }
}
