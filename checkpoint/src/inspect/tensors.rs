//! Reconciles the stored tensors with those that the config calls for, in both directions.

use std::collections::HashSet;

use dsconform_reference::Role;
use dsconform_reference::stage::has_ending;
use dsconform_tensor::DType;

use crate::census::Census;
use crate::declared::Scheme;
use crate::error::Result;
use crate::findings::Collector;
use crate::layout::Layout;
use crate::module::Extent;
use crate::names::split_expert;
use crate::stored::StoredWeight;

/// The kind of warning that `diff` passes on.
pub(crate) const QUANTIZED_ROUTERS: &str = "quantised routers";

/// Returns the weights that are in order.
pub(super) fn reconcile<'a>(
    layout: &'a Layout,
    extent: Extent,
    found: &mut Collector,
) -> Result<Vec<StoredWeight<'a>>> {
    let census = Census::new(layout, extent);
    let mut weights = Vec::new();
    let mut pieces = Vec::from_iter(census.expected.iter().flat_map(|spec| layout.pieces(spec).1));
    pieces.dedup();
    for piece in pieces {
        weights.extend(found.check("missing or malformed tensors", layout.stored(piece))?);
    }
    for &(_, id) in census.strays.iter().flat_map(|&group| &layout.groups[group]) {
        if let Ok(tensor) = layout.store.locate(id) {
            let cause = "is unexpected: the config's model has no use for it";
            found.problem("stray tensors", tensor.defect(cause));
        }
    }
    for (description, groups) in &census.extras {
        let count: usize = groups.iter().map(|&group| layout.groups[group].len()).sum();
        let note = format!("{count} tensors have shapes that the config does not fix: {description}");
        found.findings.notes.push(note);
    }
    for depth in census.absent_modules {
        let cause =
            format!("multi-token prediction (MTP) module {depth} is declared, but its weights are absent");
        found.warn("absent modules", format_args!("{}: {cause}", layout.config_file));
    }
    weights.iter().for_each(|weight| check_type(weight, found));
    check_input_scales(&weights, found);
    Ok(weights)
}

fn check_type(weight: &StoredWeight, found: &mut Collector) {
    let tensor = weight.values;
    let dtype = weight.values.entry.dtype;
    match (weight.spec.role, dtype.float_format()) {
        (Role::Wide | Role::Norm | Role::ExpertIds(_), _) if weight.format.is_quantized() => {
            let cause =
                format!("is {}, but is too sensitive to quantise; keep it unquantised", weight.format);
            found.problem("sensitive tensors", tensor.defect(cause));
        }
        _ if weight.format.is_quantized() && has_ending(&weight.spec.name, "router.gate") => {
            let cause = format!(
                "is {}, though a small error in a router changes which experts a token gets",
                weight.format
            );
            found.warn(QUANTIZED_ROUTERS, tensor.defect(cause));
        }
        (Role::Wide, _) if dtype.size() < DType::F32.size() => {
            let cause = format!("is {dtype}, where published checkpoints have float32");
            found.warn("narrowed tensors", tensor.defect(cause));
        }
        // A format of precision p holds every integer up to 2^p.
        (Role::ExpertIds(experts), Some(format)) if (experts - 1) as f64 > 2.0 / format.epsilon() => {
            let cause = format!("is {dtype}, which cannot hold every id of {experts} experts");
            found.problem("missing or malformed tensors", tensor.defect(cause));
        }
        _ => {}
    }
}

/// Calibration leaves out the experts that it never reached, and engines then give NaN on the prompts that do.
fn check_input_scales(weights: &[StoredWeight], found: &mut Collector) {
    let experts_in = |activations| {
        let in_format = weights.iter().filter(move |weight| {
            weight.format.kind().scheme() == Some(Scheme::Nvfp4)
                && weight.input_scale.is_some() == activations
        });
        in_format.filter_map(|weight| Some((split_expert(&weight.spec.name)?.0, weight)))
    };
    let calibrated: HashSet<&str> = experts_in(true).map(|(layer, _)| layer).collect();
    for (_, weight) in experts_in(false).filter(|(layer, _)| calibrated.contains(layer)) {
        let cause =
            "is missing its `input_scale` (or `input_global_scale`), which the layer's other experts have";
        found.problem("missing input scales", weight.values.defect(cause));
    }
}
