//! Saves and loads one call as a file, for `check --replay`. `docs/check.md` has the format.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use dsconform_tensor::{Call, Setting, Tensor, TensorFile};
use serde_json::{Value, json};

use crate::ops::GUARD;
use crate::{Case, OPS, Op};

const FORMAT: &str = "dsconform-case-1";
/// The limit on a file's size, and on the padding that its row gaps add. A built-in case has a few megabytes.
const MAX_BYTES: usize = 1 << 30;

/// Writes `call`, whose outputs are still untouched, as the case `name`.
pub(super) fn save(path: &Path, name: &str, call: &Call) -> Result<()> {
    let mut file = TensorFile::default();
    let mut gaps = BTreeMap::new();
    for (role, tensors) in [("inputs", &call.inputs), ("outputs", &call.outputs)] {
        for (name, tensor) in tensors.iter() {
            gaps.insert(format!("{role}.{name}"), tensor.row_gap());
            file.tensors.insert(format!("{role}.{name}"), tensor.clone());
        }
    }
    let settings = json!(BTreeMap::from_iter(call.settings.iter()));
    let metadata = [
        ("format", FORMAT),
        ("case", name),
        ("settings", &settings.to_string()),
        ("row_gaps", &json!(gaps).to_string()),
    ];
    file.metadata.extend(metadata.map(|(key, value)| (key.to_owned(), value.to_owned())));
    Ok(file.write(path)?)
}

/// Reads the case in the file at `path`, and returns it with its operation.
pub(super) fn load(path: &Path) -> Result<(&'static dyn Op, Case)> {
    let size = path.metadata().map_or(0, |metadata| metadata.len());
    ensure!(size <= MAX_BYTES as u64, "{}: the file is larger than the limit of 1 GiB", path.display());
    parse(TensorFile::read(path)?).with_context(|| path.display().to_string())
}

fn parse(file: TensorFile) -> Result<(&'static dyn Op, Case)> {
    let text = |key: &str| {
        file.metadata.get(key).with_context(|| format!("this is not a saved case: it has no `{key}`"))
    };
    let format = text("format")?;
    ensure!(format == FORMAT, "the format is `{}`, but a saved case has `{FORMAT}`", format.escape_debug());
    let name = text("case")?;
    let is_its_op = |op: &&&dyn Op| name.strip_prefix(op.name()).is_some_and(|rest| rest.starts_with('/'));
    let op = *OPS
        .iter()
        .find(is_its_op)
        .with_context(|| format!("`{}` is no case of a known operation", name.escape_debug()))?;

    let mut call = Call::default();
    let settings: BTreeMap<String, Value> = serde_json::from_str(text("settings")?).context("`settings`")?;
    for (name, value) in settings {
        let setting = match value {
            Value::Bool(flag) => Setting::Flag(flag),
            Value::String(text) if text == "inf" => Setting::Number(f64::INFINITY),
            Value::String(text) => Setting::Text(text),
            Value::Number(number) => match number.as_u64() {
                Some(count) => Setting::Count(count.try_into()?),
                None => Setting::Number(number.as_f64().context("a setting is out of range")?),
            },
            _ => bail!("the setting `{}` is not a number, a flag or a text", name.escape_debug()),
        };
        call.settings.set(&name, setting);
    }
    let gaps: BTreeMap<String, usize> = serde_json::from_str(text("row_gaps")?).context("`row_gaps`")?;
    let mut gap_bytes = 0usize;
    for (name, tensor) in &file.tensors {
        let gap = gaps.get(name).copied().unwrap_or(0);
        let rows = tensor.element_count() / tensor.row_len().max(1);
        ensure!(
            tensor.element_count() > 0 && !tensor.shape().is_empty(),
            "`{}` is empty",
            name.escape_debug()
        );
        gap_bytes = gap_bytes.saturating_add(gap.saturating_mul(rows * tensor.dtype().size()));
        ensure!(gap_bytes <= MAX_BYTES, "`row_gaps` add more than the limit of 1 GiB");
        match name.split_once('.') {
            Some(("inputs", name)) => call.inputs.set(name, tensor.padded(gap, GUARD)),
            // Outputs are poisoned again, or stored values could be mistaken for the kernel's.
            Some(("outputs", name)) => {
                call.outputs.set(name, Tensor::poisoned(tensor.dtype(), tensor.shape()).padded(gap, GUARD))
            }
            _ => bail!("`{}` is neither among `inputs.` nor among `outputs.`", name.escape_debug()),
        }
    }
    Ok((op, Case::fixed(name, op.precision(&call)?.dtype, call)))
}
