//! One call as a file: a saved failure, or a case of a user's own operation. `docs/check.md` has the format.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use dsconform_candidates::is_in_place;
use dsconform_tensor::{Call, Setting, Tensor, TensorFile};
use serde_json::{Value, json};

use crate::ops::GUARD;

const FORMAT: &str = "dsconform-case-1";
/// The limit on a file's size, and on the padding that its strides add. A built-in case has a few megabytes.
const MAX_BYTES: usize = 1 << 30;

/// Writes `call` as the case `name`.
pub(crate) fn write(path: &Path, name: &str, call: &Call) -> Result<()> {
    let mut file = TensorFile::default();
    let mut gaps = BTreeMap::new();
    let mut strides = BTreeMap::new();
    for (role, tensors) in [("inputs", &call.inputs), ("outputs", &call.outputs)] {
        for (name, tensor) in tensors.iter() {
            let key = format!("{role}.{name}");
            gaps.insert(key.clone(), tensor.row_gap());
            if !tensor.is_contiguous() && (!tensor.has_even_rows() || tensor.row_gap() == 0) {
                strides.insert(key.clone(), tensor.strides());
            }
            file.tensors.insert(key, tensor.clone());
        }
    }
    let settings = json!(BTreeMap::from_iter(call.settings.iter()));
    let metadata = [
        ("format", FORMAT),
        ("case", name),
        ("settings", &settings.to_string()),
        ("row_gaps", &json!(gaps).to_string()),
        ("strides", &json!(strides).to_string()),
    ];
    file.metadata.extend(metadata.map(|(key, value)| (key.to_owned(), value.to_owned())));
    Ok(file.write(path)?)
}

/// Reads the name of the case in the file at `path`, and its call, with guard bands and poisoned outputs.
pub(crate) fn read(path: &Path) -> Result<(String, Call)> {
    let size = path.metadata().map_or(0, |metadata| metadata.len());
    ensure!(size <= MAX_BYTES as u64, "{}: the file is larger than the limit of 1 GiB", path.display());
    parse(TensorFile::read(path)?).with_context(|| path.display().to_string())
}

fn setting(value: Value) -> Option<Setting> {
    Some(match value {
        Value::Bool(flag) => Setting::Flag(flag),
        Value::String(text) if ["inf", "-inf", "nan"].contains(&text.as_str()) => {
            Setting::Number(text.parse().ok()?)
        }
        Value::String(text) => Setting::Text(text),
        Value::Number(number) if number.is_u64() => Setting::Count(number.as_u64()?.try_into().ok()?),
        Value::Number(number) if number.is_f64() => Setting::Number(number.as_f64()?),
        Value::Number(_) | Value::Array(_) => Setting::Other(value),
        Value::Null | Value::Object(_) => return None,
    })
}

fn parse(file: TensorFile) -> Result<(String, Call)> {
    let text = |key: &str| {
        file.metadata.get(key).with_context(|| format!("this is not a saved case: it has no `{key}`"))
    };
    let format = text("format")?;
    ensure!(format == FORMAT, "the format is `{}`, but a saved case has `{FORMAT}`", format.escape_debug());
    let name = text("case")?;

    let mut call = Call::default();
    let settings: BTreeMap<String, Value> = serde_json::from_str(text("settings")?).context("`settings`")?;
    for (name, value) in settings {
        let unfit = || format!("the setting `{}` is not a number, a flag or a text", name.escape_debug());
        call.settings.set(&name, setting(value).with_context(unfit)?);
    }
    let gaps: BTreeMap<String, usize> = serde_json::from_str(text("row_gaps")?).context("`row_gaps`")?;
    let strides: BTreeMap<String, Vec<usize>> =
        serde_json::from_str(text("strides").map_or("{}", String::as_str)).context("`strides`")?;
    let mut bytes_left = MAX_BYTES;
    for (key, tensor) in &file.tensors {
        let mut laid_out = |tensor: &Tensor| match strides.get(key) {
            Some(strides) => {
                let bytes = tensor.storage().len();
                let strided = tensor.with_strides(strides, GUARD, bytes + bytes_left).with_context(|| {
                    format!(
                        "the strides of `{}` do not fit it, or add more than the limit of 1 GiB",
                        key.escape_debug()
                    )
                })?;
                bytes_left -= strided.storage().len().saturating_sub(bytes);
                Ok(strided)
            }
            None => {
                let gap = gaps.get(key).copied().filter(|_| tensor.element_count() > 0).unwrap_or(0);
                let rows = tensor.element_count() / tensor.row_len().max(1);
                let left = bytes_left.checked_sub(gap.saturating_mul(rows * tensor.dtype().size()));
                bytes_left = left.context("`row_gaps` add more than the limit of 1 GiB")?;
                anyhow::Ok(tensor.padded(gap, GUARD))
            }
        };
        match key.split_once('.') {
            Some(("inputs", name)) => call.inputs.set(name, laid_out(tensor)?),
            Some(("outputs", name)) if is_in_place(&call, name) => call.outputs.set(name, laid_out(tensor)?),
            // Other outputs are poisoned again, or stored values could be mistaken for the kernel's.
            Some(("outputs", name)) => {
                call.outputs.set(name, laid_out(&Tensor::poisoned(tensor.dtype(), tensor.shape()))?)
            }
            _ => bail!("`{}` is neither among `inputs.` nor among `outputs.`", key.escape_debug()),
        }
    }
    Ok((name.clone(), call))
}
