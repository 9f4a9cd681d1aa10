//! The names of a user's own operation, as its calls show them.

use std::collections::BTreeSet;

use dsconform_candidates::{Signature, TensorSignature};
use dsconform_tensor::{Call, DType, Tensor};

/// A signature's names live as long as the program.
fn kept(name: &str) -> &'static str {
    name.to_owned().leak()
}

/// `names` has all that `inputs` yielded.
pub(super) fn of(op: &str, calls: &[&Call], names: &[String]) -> Signature {
    let all = || calls.iter().flat_map(|call| call.inputs.iter().chain(call.outputs.iter()));
    let ranks = BTreeSet::from_iter(all().map(|(name, tensor)| (name, tensor.shape().len())));
    let tensors =
        ranks.iter().map(|&(name, rank)| TensorSignature { name: kept(name), axes: vec![""; rank] });
    let settings = names.iter().filter(|&name| ranks.iter().all(|(tensor, _)| *tensor != name));
    // The activations are the largest tensor of 16 bits, or else of 32.
    let likelihood = |(_, tensor): &(&String, &Tensor)| {
        let is_half = matches!(tensor.dtype(), DType::BF16 | DType::F16);
        (is_half, tensor.dtype() == DType::F32, tensor.element_count())
    };
    let mut signature = Signature {
        op: kept(op),
        tensors: tensors.collect(),
        activation: all().max_by_key(likelihood).map_or("", |(name, _)| kept(name)),
        settings: settings.cloned().collect(),
        choices: Default::default(),
    };
    calls.iter().for_each(|call| signature.add_choices(call));
    signature
}
