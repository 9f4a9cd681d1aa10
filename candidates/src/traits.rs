//! Describes a call in the terms of `supports`, so that a report can say what its failures have in common.

use dsconform_tensor::{Call, Setting};

use crate::Signature;
use crate::formula::min_and_max;

/// Conditions that hold for `call`, as formulas.
pub(crate) fn of(signature: &Signature, call: &Call) -> Vec<String> {
    let mut traits = vec![format!("dtype == '{}'", signature.dtype(call).short_name())];
    for (name, setting) in call.settings.iter() {
        traits.extend(match setting {
            Setting::Text(text) => Some(format!("{name} == '{text}'")),
            Setting::Flag(flag) => Some(format!("{}{name}", if *flag { "" } else { "not " })),
            Setting::Count(1..) if name == "first_page" => Some("first_page > 0".to_owned()),
            _ => None,
        });
    }
    for name in signature.tensors.iter().map(|tensor| tensor.name) {
        let Some(tensor) = call.inputs.get(name).or(call.outputs.get(name)) else {
            traits.push(format!("{name} is none"));
            continue;
        };
        traits.push(format!("{name} is not none"));
        traits.extend((!tensor.is_contiguous()).then(|| "strided".to_owned()));
        let is_count = name.ends_with("lengths") || name == "slots";
        let least = min_and_max(tensor).map(|(least, _)| least).filter(|_| is_count);
        let none = if name == "slots" { -1 } else { 0 };
        traits.extend((least == Some(none)).then(|| format!("{name}.min == {none}")));
        let is_quantized = tensor.dtype().size() == 1;
        traits.extend(is_quantized.then(|| format!("{name}.dtype == '{}'", tensor.dtype().short_name())));
    }
    traits
}
