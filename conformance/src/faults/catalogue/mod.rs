//! The faults, by block. Where two fit a failure equally well, the earlier is named first.

mod attention;
mod compression;
mod experts;
mod formats;
mod hyper;
mod indexer;
mod norms;
mod rotation;
mod routing;
mod splits;

use anyhow::Result;
use dsconform_reference::Tensor;
use dsconform_reference::math::{map, tensor, values};
use dsconform_tensor::{Call, DType, FloatFormat};

use super::planting::{Site, here, only_if};
use super::{Edit, Fault};

pub(super) const GROUPS: &[&[Fault]] = &[
    rotation::FAULTS,
    attention::FAULTS,
    splits::FAULTS,
    experts::FAULTS,
    routing::FAULTS,
    norms::FAULTS,
    formats::FAULTS,
    indexer::FAULTS,
    hyper::FAULTS,
    compression::FAULTS,
];

const MODEL: &str = "model/forward";

pub(super) const fn fault(
    id: &'static str,
    op: &'static str,
    summary: &'static str,
    fix: &'static str,
) -> Fault {
    Fault { id, op, summary, fix, sources: &[], only_in: None, edits: &[] }
}

impl Fault {
    const fn from(self, sources: &'static [&'static str]) -> Self {
        Self { sources, ..self }
    }

    const fn by(self, edits: &'static [Edit]) -> Self {
        Self { edits, ..self }
    }

    const fn only_in(self, dtype: DType, reason: &'static str) -> Self {
        Self { only_in: Some((dtype, reason)), ..self }
    }
}

fn each(x: &Tensor, function: impl FnMut(f64) -> f64) -> Result<Tensor> {
    Ok(map(x, function)?)
}

/// `function` of each element of `x` and its counterpart in `other`, which has as many.
fn each_with(x: &Tensor, other: &Tensor, function: impl Fn(f64, f64) -> f64) -> Result<Tensor> {
    let pairs = values(x)?.into_iter().zip(values(other)?);
    Ok(tensor(pairs.map(|(own, other)| function(own, other)).collect(), x.shape())?)
}

/// Lets `edit` change each row of `x`, given its number.
fn each_row(x: &Tensor, mut edit: impl FnMut(usize, &mut [f64])) -> Result<Tensor> {
    let mut elements = values(x)?;
    let width = x.dims().last().map_or(1, |&width| width.max(1));
    elements.chunks_mut(width).enumerate().for_each(|(index, row)| edit(index, row));
    Ok(tensor(elements, x.shape())?)
}

fn in_bf16(_: &Site, x: Tensor) -> Result<Tensor> {
    each(&x, |value| FloatFormat::BF16.round(value))
}

fn zeros(_: &Site, x: Tensor) -> Result<Tensor> {
    Ok(x.zeros_like()?)
}

fn in_f32(value: f64) -> f64 {
    f64::from(value as f32)
}

/// A total in which each of a warp's 32 lanes keeps its sum in bfloat16, as does the sum of the lanes.
fn summed_in_bf16(site: &Site, total: Tensor) -> Result<Tensor> {
    let add = |sum: f64, term: f64| FloatFormat::BF16.round(sum + term);
    let terms = values(site.summands()?)?;
    let width = terms.len() / total.elem_count().max(1);
    each_row(&total, |row, total| {
        let lane = |lane| terms[row * width..][..width].iter().skip(lane).step_by(32).copied().fold(0.0, add);
        total[0] = (0..32).map(lane).fold(0.0, add);
    })
}

/// Takes the rows of the input `name` to follow one another with no gap. What lay in the gaps reads as zero.
fn ignore_stride(call: &mut Call, name: &str) -> Result<()> {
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
fn set(call: &mut Call, name: &str, value: impl Into<dsconform_tensor::Setting>) -> Result<()> {
    call.settings.set(name, value);
    Ok(())
}
