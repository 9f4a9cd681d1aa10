//! `index_select`, `cat` and `sum` for contiguous tensors of any dtype.

use dsconform_tensor::{DType, Tensor};

use crate::cause::{Cause, ensure};

/// The bytes of one index of `axis`, for fixed indices of the axes before it.
fn slab(tensor: &Tensor, axis: usize) -> usize {
    tensor.shape()[axis + 1..].iter().product::<usize>() * tensor.dtype().size()
}

pub(super) fn reshaped(tensor: &Tensor, shape: &[usize]) -> Result<Tensor, Cause> {
    Ok(Tensor::from_bytes(tensor.dtype(), shape, tensor.storage())?)
}

/// Selects these `indices` of `axis`. They must be in range.
pub(super) fn index_select(tensor: &Tensor, axis: usize, indices: &[usize]) -> Result<Tensor, Cause> {
    let slab = slab(tensor, axis);
    let mut shape = tensor.shape().to_vec();
    let blocks = tensor.storage().chunks((slab * shape[axis]).max(1));
    let pieces = blocks.flat_map(|block| indices.iter().map(move |index| &block[index * slab..][..slab]));
    shape[axis] = indices.len();
    Ok(Tensor::from_bytes(tensor.dtype(), &shape, &Vec::from_iter(pieces).concat())?)
}

/// Concatenates one or more `parts` along `axis`.
pub(super) fn concatenate(parts: &[Tensor], axis: usize) -> Result<Tensor, Cause> {
    let across = |part: &Tensor| {
        Vec::from_iter(part.shape().iter().enumerate().map(|(own, &extent)| (own != axis).then_some(extent)))
    };
    let first = &parts[0];
    for other in parts {
        let fits = across(other) == across(first) && other.dtype() == first.dtype();
        ensure!(fits, "{first:?} and {other:?} cannot be joined along axis {axis}");
    }
    let mut shape = first.shape().to_vec();
    shape[axis] = parts.iter().map(|part| part.shape()[axis]).sum();
    let pieces = (0..shape[..axis].iter().product()).flat_map(|block: usize| {
        parts.iter().map(move |part| {
            let size = part.shape()[axis] * slab(part, axis);
            &part.storage()[block * size..][..size]
        })
    });
    Ok(Tensor::from_bytes(first.dtype(), &shape, &Vec::from_iter(pieces).concat())?)
}

/// `scale` times the sum of `terms`, of which there is at least one, in float32.
pub(super) fn summed(terms: &[Tensor], scale: f64) -> Result<Tensor, Cause> {
    let mut sums = vec![0.0; terms[0].element_count()];
    for term in terms {
        let fits = term.shape() == terms[0].shape() && term.dtype().is_float();
        ensure!(fits, "{:?} and {term:?} cannot be added", terms[0]);
        sums.iter_mut().zip(term.to_f64()).for_each(|(sum, value)| *sum += value);
    }
    Ok(Tensor::from_fn(DType::F32, terms[0].shape(), |index| scale * sums[index]))
}
