//! Finds the loads that a compiler may have moved out of a condition.
//!
//! nvcc turns `if (warp < count) sum += tile[warp]`, as in CUB's reductions, into a load that always runs and a `selp`.
//! Such a load may read what nothing has written, and is a fault only if its value is then used.

use crate::kernel::{Kernel, Op};
use crate::syntax::Space;

/// How many steps may lie between a load and its `selp`.
const REACH: usize = 64;

pub(super) fn mark_speculative_loads(kernel: &mut Kernel) {
    for pc in 0..kernel.steps.len() {
        let is_shared = matches!(&kernel.steps[pc].op, Op::Load(load) if load.address.space == Space::Shared);
        kernel.operands[pc].is_speculative = is_shared && reaches_selection(kernel, pc);
    }
}

fn reaches_selection(kernel: &Kernel, load: usize) -> bool {
    let mut derived = kernel.operands[load].written.clone();
    for (step, operands) in kernel.steps.iter().zip(&kernel.operands).skip(load + 1).take(REACH) {
        if matches!(step.op, Op::Compute(_)) && operands.read.iter().any(|slot| derived.contains(slot)) {
            if operands.selection.is_some() {
                return true;
            }
            derived.extend(&operands.written);
        }
    }
    false
}
