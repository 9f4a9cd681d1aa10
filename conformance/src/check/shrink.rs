//! Cuts a failing call down to a small one that still fails.

use dsconform_tensor::Call;

use crate::ops::slices::take;
use crate::{Axis, Op};

/// Shrinking stops after this many calls, however far it has come.
const MAX_TRIES: usize = 200;

/// The smallest call found on which `fails` holds. A cut that breaks the contract does not fail, and so is undone.
pub(super) fn shrink(op: &dyn Op, mut call: Call, mut fails: impl FnMut(&Call) -> bool) -> Call {
    let mut tries = 0;
    let mut is_kept = |smaller: &Call| {
        tries += 1;
        tries <= MAX_TRIES && fails(smaller)
    };
    loop {
        let halved = op.axes().iter().flat_map(|axis| halves(&call, axis));
        let simpler = op.simpler(&call).unwrap_or_default().into_iter().filter(|other| differs(other, &call));
        match halved.chain(simpler).find(&mut is_kept) {
            Some(smaller) => call = smaller,
            None => return call,
        }
    }
}

fn differs(a: &Call, b: &Call) -> bool {
    !crate::trial::have_same_bytes(a, b)
}

/// The call with only the first half of `axis`, and with only the second.
fn halves(call: &Call, axis: Axis) -> Vec<Call> {
    let extent = call.inputs.get(axis[0].0).map_or(0, |tensor| tensor.shape()[axis[0].1]);
    // Kernels take rows in vectors of 8.
    let step = if axis[0].1 + 1 == call.inputs[axis[0].0].shape().len() { 8 } else { 1 };
    let middle = (extent / 2).next_multiple_of(step);
    let half = |kept: std::ops::Range<usize>| {
        let mut half = call.clone();
        for &(name, own) in axis {
            for tensor in [half.inputs.get_mut(name), half.outputs.get_mut(name)].into_iter().flatten() {
                // An axis may hold the dimension several times over, as a projection does for each stream.
                let indices = (0..tensor.shape()[own]).filter(|index| kept.contains(&(index % extent)));
                *tensor = take(tensor, own, &Vec::from_iter(indices));
            }
        }
        half
    };
    if (1..extent).contains(&middle) { vec![half(0..middle), half(middle..extent)] } else { Vec::new() }
}
