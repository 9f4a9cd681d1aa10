//! The tensors and settings of a call, as the reference and the judge take them.

use std::ops::Range;

use dsconform_reference::math::widen;
use dsconform_tensor::Call;

use dsconform_judge::Observation;

/// The number of the first page that the KV cache tensor of `call` holds.
pub(crate) fn first_page(call: &Call) -> usize {
    call.settings.count("first_page").unwrap_or(0)
}

/// The input `name` of `call`, in float64.
pub(super) fn exact_input(call: &Call, name: &str) -> anyhow::Result<dsconform_reference::Tensor> {
    Ok(widen(call.inputs.require(name)?)?)
}

/// The input `name` of `call` in float64, if there is one.
pub(super) fn optional_input(call: &Call, name: &str) -> anyhow::Result<Option<dsconform_reference::Tensor>> {
    call.inputs.contains_key(name).then(|| exact_input(call, name)).transpose()
}

/// The input `name` of `call`, whose integers are not negative.
pub(super) fn counts(call: &Call, name: &str) -> anyhow::Result<Vec<usize>> {
    Ok(call.inputs.require(name)?.to_i64().into_iter().map(|count| count as usize).collect())
}

/// The ranges of rows whose prefix sums the input `name` of `call` holds.
pub(super) fn runs(call: &Call, name: &str) -> anyhow::Result<Vec<Range<usize>>> {
    Ok(counts(call, name)?.windows(2).map(|ends| ends[0]..ends[1]).collect())
}

/// Lists the tokens that have a slot, each with that slot's index within the KV cache tensor.
pub(super) fn held_slots(call: &Call, page_size: usize) -> anyhow::Result<Vec<(usize, usize)>> {
    let slots = call.inputs.require("slots")?.to_i64().into_iter().enumerate();
    let place = |slot| usize::try_from(slot).ok()?.checked_sub(first_page(call) * page_size);
    Ok(slots.filter_map(|(token, slot)| Some((token, place(slot)?))).collect())
}

/// The output `name` of `call`, as a stage.
pub(super) fn observed(call: &Call, name: &str) -> anyhow::Result<Observation> {
    Ok(Observation::new(name, call.outputs.require(name)?))
}

/// The text setting `name` of `call`, as one of the reference's enums.
pub(super) fn variant<T: serde::de::DeserializeOwned>(call: &Call, name: &str) -> anyhow::Result<T> {
    Ok(serde_json::from_value(call.settings.text(name)?.into())?)
}
