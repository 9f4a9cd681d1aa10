//! Compares two calls bit for bit.

use dsconform_tensor::{Call, Tensor};

/// Whether two calls of one operation hold the same bytes, in their padding too.
pub(crate) fn have_same_bytes(a: &Call, b: &Call) -> bool {
    let pairs = a.inputs.values().zip(b.inputs.values()).chain(a.outputs.values().zip(b.outputs.values()));
    let are_same = |(a, b): (&Tensor, &Tensor)| {
        a.held() == b.held()
            && a.held().into_iter().all(|range| a.storage()[range.clone()] == b.storage()[range])
    };
    pairs.into_iter().all(are_same)
}
