//! Loads a saved case, for `check --replay`.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use dsconform_tensor::Call;

use crate::{Case, OPS, Op, UserKernel, case_file};

/// Reads the case in the file at `path`, and returns it with its operation, which may be that of one of `candidates`.
pub(super) fn load(path: &Path, candidates: &[UserKernel]) -> Result<(&'static dyn Op, Case)> {
    let (name, call) = case_file::read(path)?;
    case_of(&name, call, candidates).with_context(|| path.display().to_string())
}

fn case_of(name: &str, call: Call, candidates: &[UserKernel]) -> Result<(&'static dyn Op, Case)> {
    let is_its_op = |op: &dyn Op| name.strip_prefix(op.name()).is_some_and(|rest| rest.starts_with('/'));
    let candidate = candidates.iter().find(|candidate| is_its_op(candidate.op));
    if let Some((op, own)) = candidate.and_then(|candidate| Some((candidate.op, candidate.own.as_ref()?))) {
        return Ok((op, Case::fixed(name, own.signature.dtype(&call), call)));
    }
    let op = OPS.iter().copied().find(|&op| is_its_op(op)).with_context(|| {
        let hint = if name.starts_with("own/") { "; name its manifest with `--candidate`" } else { "" };
        format!("`{}` is no case of a known operation{hint}", name.escape_debug())
    })?;
    for (role, tensors) in [("inputs", &call.inputs), ("outputs", &call.outputs)] {
        for (name, tensor) in tensors.iter() {
            let name = name.escape_debug();
            ensure!(tensor.element_count() > 0 && !tensor.shape().is_empty(), "`{role}.{name}` is empty");
            let has_rows = tensor.is_contiguous() || (tensor.has_even_rows() && tensor.row_gap() > 0);
            ensure!(has_rows, "`{role}.{name}` has strides that no built-in operation takes");
        }
    }
    Ok((op, Case::fixed(name, op.precision(&call)?.dtype, call)))
}
