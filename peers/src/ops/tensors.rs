//! Reads a call's inputs, and writes its outputs.

use anyhow::Result;
use dsconform_tensor::{Call, DType, Tensor};

use crate::array::Array;

pub(super) fn decoded(dtype: DType, bytes: &[u8]) -> impl Iterator<Item = f32> {
    bytes.chunks(dtype.size()).map(move |element| dtype.decode(element) as f32)
}

pub(super) fn floats(tensor: &Tensor) -> Vec<f32> {
    tensor.row_ranges().flat_map(|row| decoded(tensor.dtype(), &tensor.storage()[row])).collect()
}

/// The input `name` in `dtype`.
pub(super) fn input<A: Array>(call: &Call, name: &str, dtype: DType) -> Result<A> {
    let tensor = call.inputs.require(name)?;
    A::new(&floats(tensor), tensor.shape(), dtype)
}

pub(super) fn optional_input<A: Array>(call: &Call, name: &str, dtype: DType) -> Result<Option<A>> {
    call.inputs.contains_key(name).then(|| input(call, name, dtype)).transpose()
}

pub(super) fn counts(call: &Call, name: &str) -> Result<Vec<usize>> {
    Ok(call.inputs.require(name)?.to_i64().into_iter().map(|count| count as usize).collect())
}

/// For each sequence, the slots of its first `lengths` keys among those that the cache tensor holds.
pub(super) fn paged_slots(call: &Call, lengths: &[usize], page_size: usize) -> Result<Vec<Vec<usize>>> {
    let table = counts(call, "page_table")?;
    let first_page = call.settings.count("first_page").unwrap_or(0);
    let slots = |(pages, &length): (&[usize], &usize)| {
        (0..length).map(|key| (pages[key / page_size] - first_page) * page_size + key % page_size).collect()
    };
    Ok(table.chunks(call.inputs.dims::<2>("page_table")?[1].max(1)).zip(lengths).map(slots).collect())
}

/// Rounds consecutive rows of `values` into these `rows` of the output `name`.
pub(super) fn write(
    call: &mut Call,
    name: &str,
    rows: impl IntoIterator<Item = usize>,
    values: &[f32],
) -> Result<()> {
    let [output] = call.outputs.require_mut([name])?;
    let dtype = output.dtype();
    let ranges = Vec::from_iter(output.row_ranges());
    for (values, row) in values.chunks(output.row_len().max(1)).zip(rows) {
        let elements = output.storage_mut()[ranges[row].clone()].chunks_exact_mut(dtype.size());
        elements.zip(values).for_each(|(element, &value)| dtype.encode(value.into(), element));
    }
    Ok(())
}
