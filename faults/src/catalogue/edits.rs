//! The helpers and names that the catalogue's faults are written with.

pub(super) use anyhow::Result;
pub(super) use dsconform_reference::Tensor;
pub(super) use dsconform_reference::math::{map, tensor, values};
pub(super) use dsconform_tensor::{Call, DType, FloatFormat};

pub(super) use crate::fault::{Edit, Fault, MODEL, fault};
pub(super) use crate::site::{Site, here, only_if};

pub(super) fn each(x: &Tensor, function: impl FnMut(f64) -> f64) -> Result<Tensor> {
    Ok(map(x, function)?)
}

/// Applies `function` to each element of `x` and the corresponding element of `other`.
pub(super) fn each_with(x: &Tensor, other: &Tensor, function: impl Fn(f64, f64) -> f64) -> Result<Tensor> {
    let pairs = values(x)?.into_iter().zip(values(other)?);
    Ok(tensor(pairs.map(|(own, other)| function(own, other)).collect(), x.shape())?)
}

/// Lets `edit` change each row of `x`, given its number.
pub(super) fn each_row(x: &Tensor, mut edit: impl FnMut(usize, &mut [f64])) -> Result<Tensor> {
    let mut elements = values(x)?;
    let width = x.dims().last().map_or(1, |&width| width.max(1));
    elements.chunks_mut(width).enumerate().for_each(|(index, row)| edit(index, row));
    Ok(tensor(elements, x.shape())?)
}

pub(super) fn in_bf16(_: &Site, x: Tensor) -> Result<Tensor> {
    each(&x, |value| FloatFormat::BF16.round(value))
}

pub(super) fn zeros(_: &Site, x: Tensor) -> Result<Tensor> {
    Ok(x.zeros_like()?)
}

pub(super) fn in_f32(value: f64) -> f64 {
    f64::from(value as f32)
}

/// Sums as a warp would if each of its 32 lanes, and the final reduction, accumulated in bfloat16.
pub(super) fn summed_in_bf16(site: &Site, total: Tensor) -> Result<Tensor> {
    let add = |sum: f64, term: f64| FloatFormat::BF16.round(sum + term);
    let terms = values(site.summands()?)?;
    let width = terms.len() / total.elem_count().max(1);
    each_row(&total, |row, total| {
        let lane = |lane| terms[row * width..][..width].iter().skip(lane).step_by(32).copied().fold(0.0, add);
        total[0] = (0..32).map(lane).fold(0.0, add);
    })
}

/// Reads the input `name` as if its rows were contiguous. The padding between rows reads as zero.
pub(super) fn ignore_stride(call: &mut Call, name: &str) -> Result<()> {
    let [input] = call.inputs.require_mut([name])?;
    let dtype = input.dtype();
    let start = input.byte_offset();
    let elements =
        Vec::from_iter(input.storage()[start..].chunks(dtype.size()).map(|bytes| dtype.decode(bytes)));
    let is_gap = |index: usize| index % (input.row_len() + input.row_gap()) >= input.row_len();
    *input = dsconform_tensor::Tensor::from_fn(dtype, input.shape(), |index| {
        if is_gap(index) { 0.0 } else { elements[index] }
    });
    Ok(())
}

/// Sets the setting `name` of `call`.
pub(super) fn set(call: &mut Call, name: &str, value: impl Into<dsconform_tensor::Setting>) -> Result<()> {
    call.settings.set(name, value);
    Ok(())
}
