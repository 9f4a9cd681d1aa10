//! Helpers for shape-only tensors, which have a serving size but hold data only in their last rows.

use dsconform_kernels::KernelError;
use dsconform_tensor::Tensor;

/// Copies the rows that hold data into an ordinary tensor.
pub(crate) fn tail_of(tensor: &Tensor) -> Tensor {
    let mut shape = tensor.shape().to_vec();
    tensor.tail().into_iter().for_each(|(axis, count)| shape[axis] = count);
    let mut tail = Tensor::zeros(tensor.dtype(), &shape).padded(tensor.row_gap(), 0);
    tensor.copy_tail_to(&mut tail);
    tail
}

/// Makes `tail` the last rows of a shape-only tensor whose `axis` has this `extent`.
pub(crate) fn lengthened(tail: &Tensor, axis: usize, extent: usize) -> Result<Tensor, KernelError> {
    tail.behind_hollow(axis, extent - tail.shape()[axis]).map_err(|error| {
        KernelError::Unsupported(format!("a tensor of serving size cannot be mapped: {error}"))
    })
}

/// Applies `value` to each element of `tensor` that holds data.
pub(crate) fn rewrite_held(tensor: &mut Tensor, value: impl Fn(f64) -> f64) {
    if !tensor.is_hollow() {
        return tensor.rewrite(|_, old| value(old));
    }
    let dtype = tensor.dtype();
    for range in tensor.held() {
        let elements = tensor.storage_mut()[range].chunks_exact_mut(dtype.size());
        elements.for_each(|element| dtype.encode(value(dtype.decode(element)), element));
    }
}
