//! Writes stages into a call's outputs, which lets the reference act as a candidate.

use anyhow::{Context, Result};
use dsconform_tensor::{Call, Tensor};

use dsconform_judge::Evidence;

/// Writes each output from the stage or top-k selection of the same name.
pub(super) fn by_name(call: &mut Call, stages: &Evidence) -> Result<()> {
    for (name, output) in call.outputs.iter_mut() {
        let values = match stages.choice(name) {
            Some(choice) => choice.rows.iter().flatten().map(|&id| id as f64).collect(),
            None => stages.value(name).with_context(|| format!("there is no stage `{name}`"))?.values.clone(),
        };
        write_rows(output, 0.., &values);
    }
    Ok(())
}

/// Rounds consecutive rows of `values` into these `rows` of `tensor`.
pub(crate) fn write_rows(tensor: &mut Tensor, rows: impl IntoIterator<Item = usize>, values: &[f64]) {
    let dtype = tensor.dtype();
    let ranges = Vec::from_iter(tensor.row_ranges());
    for (values, row) in values.chunks(tensor.row_len().max(1)).zip(rows) {
        let elements = tensor.storage_mut()[ranges[row].clone()].chunks_exact_mut(dtype.size());
        elements.zip(values).for_each(|(element, &value)| dtype.encode(value, element));
    }
}
