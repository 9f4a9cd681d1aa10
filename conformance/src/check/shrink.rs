//! Cuts a failing call down to a small one that still fails.

use dsconform_tensor::Call;

use crate::Op;
use crate::ops::slices::{take, tensor_named};
use crate::same_bytes::have_same_bytes;

/// Shrinking stops after this many calls, however far it has come.
const MAX_TRIES: usize = 200;

/// Returns the smallest call found for which `fails` is true. A cut that breaks the contract does not count as failing.
pub(super) fn shrink(op: &dyn Op, mut call: Call, mut fails: impl FnMut(&Call) -> bool) -> Call {
    let mut tries = 0;
    let mut is_kept = |smaller: &Call| {
        tries += 1;
        tries <= MAX_TRIES && fails(smaller)
    };
    let domain = op.domain();
    let groups = domain.independent.iter().map(std::slice::from_ref).chain(domain.reducible.iter().copied());
    let axes =
        Vec::from_iter(groups.map(|group| Vec::from_iter(group.iter().flat_map(|own| domain.along(own)))));
    loop {
        let halved = axes.iter().flat_map(|axis| halves(&call, axis));
        let simpler =
            op.simpler(&call).unwrap_or_default().into_iter().filter(|other| !have_same_bytes(other, &call));
        match halved.chain(simpler).find(&mut is_kept) {
            Some(smaller) => call = smaller,
            None => return call,
        }
    }
}

/// The call with only the first half of `axis`, and with only the second.
fn halves(call: &Call, axis: &[(&str, usize)]) -> Vec<Call> {
    let Some(first) = tensor_named(call, axis[0].0) else { return Vec::new() };
    let extent = first.shape()[axis[0].1];
    // Kernels load rows in vectors of 8 elements.
    let step = if axis[0].1 + 1 == first.shape().len() { 8 } else { 1 };
    let middle = (extent / 2).next_multiple_of(step);
    let half = |kept: std::ops::Range<usize>| {
        let mut half = call.clone();
        for &(name, own) in axis {
            for tensor in [half.inputs.get_mut(name), half.outputs.get_mut(name)].into_iter().flatten() {
                // An axis may be a multiple of the dimension, as a projection has the hidden size once for each stream.
                let indices = (0..tensor.shape()[own]).filter(|index| kept.contains(&(index % extent)));
                *tensor = take(tensor, own, &Vec::from_iter(indices));
            }
        }
        half
    };
    if (1..extent).contains(&middle) { vec![half(0..middle), half(middle..extent)] } else { Vec::new() }
}

#[cfg(test)]
mod tests {
    use super::super::saved;
    use super::*;
    use crate::{CpuKernels, Outcome, SimulatedKernel, op_named, try_call};
    use dsconform_faults::Fault;

    /// The shape of `input` in the shrunk case, which must load again, still fail, and pass on a correct kernel.
    fn shrunk(case: &str, fault: &str, input: &str) -> Vec<usize> {
        let op = op_named(case.rsplit_once('/').unwrap().0).unwrap();
        let fault = Fault::named(fault).unwrap();
        let fails = |call: &Call| try_call(op, call, &mut SimulatedKernel(fault), 0).is_failure();
        let small = shrink(op, op.cases().into_iter().find(|one| one.name == case).unwrap().call(0), fails);
        let file = tempfile::NamedTempFile::new().unwrap();
        crate::case_file::write(file.path(), case, &small).unwrap();
        let loaded = saved::load(file.path(), &[]).unwrap().1.call(7);
        assert!(have_same_bytes(&loaded, &small) && loaded.settings.iter().eq(small.settings.iter()));
        assert!(fails(&loaded));
        let correct = try_call(op, &loaded, &mut CpuKernels, 0);
        assert!(matches!(correct, Outcome::WithinBudget(_)), "{correct:?}");
        loaded.inputs[input].shape().to_vec()
    }

    #[test]
    fn a_case_shrinks_to_what_its_fault_needs() {
        assert_eq!(shrunk("mla/decode/strided-20-heads.bf16", "queries-see-later-keys", "q"), [1, 2, 1, 576]);
        assert_eq!(shrunk("mla/decode/far-pages.bf16", "page-offset-wraps", "cache")[0], 1);
        assert_eq!(shrunk("rope/append/v3.bf16", "rotation-reversed", "q"), [1, 1, 64]);
        assert_eq!(shrunk("fp16/add_norm/strided-odd-width.fp16", "norm-weight-plus-one", "x"), [1, 8]);
        assert_eq!(shrunk("routing/topk/v3.bf16", "bias-in-weights", "logits"), [1, 256]);
        assert_eq!(shrunk("hc/pre/v4-flash.bf16", "post-without-factor-2", "projection"), [24, 32]);
        assert_eq!(shrunk("hc/post/v4-flash.bf16", "comb-transposed", "streams"), [1, 4, 8]);
    }
}
