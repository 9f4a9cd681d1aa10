//! The names of a user's own operation, as its calls show them.

use std::collections::{BTreeMap, BTreeSet};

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
    // The activations are the largest of the tensors that most often have 16 bits, or else 32.
    let likelihood = |(name, tensor): &(&String, &Tensor)| {
        let count =
            |dtypes: &[DType]| all().filter(|(own, it)| own == name && dtypes.contains(&it.dtype())).count();
        (count(&[DType::BF16, DType::F16]), count(&[DType::F32]), tensor.element_count())
    };
    let one_of_each = BTreeMap::from_iter(all());
    let mut signature = Signature {
        op: kept(op),
        tensors: tensors.collect(),
        activation: one_of_each.into_iter().max_by_key(likelihood).map_or("", |(name, _)| kept(name)),
        settings: settings.cloned().collect(),
        choices: Default::default(),
    };
    calls.iter().for_each(|call| signature.add_choices(call));
    signature
}
