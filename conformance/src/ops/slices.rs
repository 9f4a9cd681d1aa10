//! Slices calls apart, and puts their outputs together again.

use std::ops::Range;

use dsconform_tensor::{Call, Tensor};

use super::GUARD;
use crate::domain::Domain;

/// The runs of a contiguous tensor's bytes that have `index` along `axis`.
fn runs(tensor: &Tensor, axis: usize, index: usize) -> impl Iterator<Item = Range<usize>> + use<> {
    let (outer, rest) = tensor.shape().split_at(axis);
    let extent = rest[0];
    let run = rest[1..].iter().product::<usize>() * tensor.dtype().size();
    (0..outer.iter().product())
        .map(move |outer: usize| (outer * extent + index) * run)
        .map(move |start| start..start + run)
}

/// The parts of `tensor` at `indices` along `axis`, with the same gap after each row, and guard bands.
pub(crate) fn take(tensor: &Tensor, axis: usize, indices: &[usize]) -> Tensor {
    let bytes = tensor.to_bytes();
    let mut shape = tensor.shape().to_vec();
    shape[axis] = indices.len();
    let mut part = Tensor::zeros(tensor.dtype(), &shape).padded(tensor.row_gap(), GUARD);
    let mut taken = part.to_bytes();
    for (place, &index) in indices.iter().enumerate() {
        for (target, source) in runs(&part, axis, place).zip(runs(tensor, axis, index)) {
            taken[target].copy_from_slice(&bytes[source]);
        }
    }
    part.set_bytes(&taken);
    part
}

/// The input or the output called `name`.
pub(crate) fn tensor_named<'c>(call: &'c Call, name: &str) -> Option<&'c Tensor> {
    call.inputs.get(name).or(call.outputs.get(name))
}

/// The size of `call` along `dimension`.
pub(crate) fn extent(domain: &Domain, call: &Call, dimension: &str) -> usize {
    let mut tensors = domain.along(dimension).into_iter();
    tensors.find_map(|(name, axis)| tensor_named(call, name)?.shape().get(axis).copied()).unwrap_or(0)
}

/// Keeps only `indices` of one dimension of `call`. `axis` lists the tensors that have it, and as which axis.
pub(crate) fn take_along(call: &Call, axis: &[(&str, usize)], indices: &[usize]) -> Call {
    let mut part = call.clone();
    for &(name, axis) in axis {
        for tensor in part.inputs.get_mut(name).into_iter().chain(part.outputs.get_mut(name)) {
            *tensor = take(tensor, axis, indices);
        }
    }
    part
}

/// Writes `part` into `tensor` at `index` along `axis`.
pub(crate) fn place(tensor: &mut Tensor, axis: usize, index: usize, part: &Tensor) {
    let mut bytes = tensor.to_bytes();
    runs(tensor, axis, index).flatten().zip(part.to_bytes()).for_each(|(at, byte)| bytes[at] = byte);
    tensor.set_bytes(&bytes);
}

/// The elements of one row of the last axis.
pub(crate) fn row_values(tensor: &Tensor, row: usize) -> impl Iterator<Item = f64> {
    let dtype = tensor.dtype();
    let width = tensor.row_len();
    let start = tensor.byte_offset() + row * (width + tensor.row_gap()) * dtype.size();
    tensor.storage()[start..][..width * dtype.size()]
        .chunks(dtype.size())
        .map(move |element| dtype.decode(element))
}
