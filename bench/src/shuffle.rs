//! Changes the inputs between timed calls, so that a result that was kept from an earlier one is wrong.

use dsconform_tensor::{Call, Tensor};

/// The finite values at each end of a tensor that are moved. The judge always checks the ends of a large tensor.
const MOVED: usize = 1024;
/// The elements at each end among which they are sought.
const SEARCHED: usize = 1 << 16;

/// The first bytes of the elements that move. Padding is NaN, so it stays as it is, as does a masked score.
fn offsets(tensor: &Tensor) -> Vec<usize> {
    let dtype = tensor.dtype();
    let size = tensor.dtype().size();
    let is_finite = |&start: &usize| dtype.decode(&tensor.storage()[start..start + size]).is_finite();
    let starts = (0..tensor.storage().len() / size).map(|index| index * size);
    let first = starts.clone().take(SEARCHED).filter(is_finite).take(MOVED);
    let mut offsets = Vec::from_iter(first.chain(starts.rev().take(SEARCHED).filter(is_finite).take(MOVED)));
    offsets.sort_unstable();
    offsets.dedup();
    offsets
}

/// Moves the values at the ends of each floating-point input on by one position. The work of the call stays the same.
pub(crate) fn shuffle_inputs(call: &mut Call) {
    for tensor in call.inputs.values_mut().filter(|tensor| tensor.dtype().is_float()) {
        let offsets = offsets(tensor);
        let size = tensor.dtype().size();
        let storage = tensor.storage_mut();
        for pair in offsets.windows(2) {
            (0..size).for_each(|byte| storage.swap(pair[0] + byte, pair[1] + byte));
        }
    }
}

#[cfg(test)]
mod tests {
    use dsconform_tensor::DType;

    use super::*;

    #[test]
    fn finite_values_move_and_all_else_stays() {
        let mut call = Call::default();
        let values = [1.0, f64::NEG_INFINITY, 2.0, 3.0];
        call.inputs.set("scores", Tensor::from_fn(DType::F16, &[2, 2], |at| values[at]).padded(1, 2));
        call.inputs.set("lengths", Tensor::from_fn(DType::I32, &[2], |at| at as f64));
        shuffle_inputs(&mut call);
        assert_eq!(call.inputs["scores"].to_f64(), [2.0, f64::NEG_INFINITY, 3.0, 1.0]);
        assert_eq!(call.inputs["lengths"].to_i64(), [0, 1]);
    }
}
