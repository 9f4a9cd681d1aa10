//! Whether the weights are stored as the config declares. Engines go by the config, so they would load them wrongly.

use dsconform_reference::stage::{Owner, has_ending, has_part};
use dsconform_reference::{PublishedWeights, Role};

use crate::declared::{Coverage, Scheme};
use crate::exclusions::Exclusions;
use crate::findings::Collector;
use crate::layout::Layout;
use crate::module::Extent;
use crate::names::{Part, split_expert};
use crate::published_name;
use crate::stored::StoredWeight;

/// The attention matrices that every engine expects to be quantised under the method `fp8`.
const ATTENTION: &[&str] = &["attn.wq", "attn.wq_a", "attn.wq_b", "attn.wkv_a", "attn.wo", "attn.wo_b"];

/// Reports the first of `weights` that contradicts the config. The others have the same cause as a rule.
pub(super) fn check(layout: &Layout, weights: &[StoredWeight], extent: Extent, found: &mut Collector) {
    let has_scales = layout.groups.values().flatten().any(|(part, _)| *part == Part::Scales);
    let cause = match &layout.declared.method {
        Some(method) if !has_scales && (extent.0.is_some() || !weights.is_empty()) => {
            Some(format!("`{method}` quantisation is declared, but no weight is quantised"))
        }
        _ => {
            let exclusions = Exclusions::new(&layout.declared.excluded);
            weights.iter().find_map(|weight| {
                let claim = contradicted_claim(layout, &exclusions, weight)?;
                Some(format!("{claim}, but `{}` is {}", weight.values.name, weight.format))
            })
        }
    };
    if let Some(cause) = cause {
        let file = &layout.config_file;
        found.problem("contradictions", format_args!("{file}: {cause}, so engines would load it wrongly"));
    }
}

/// What the config says that is not true of `weight`.
fn contradicted_claim(layout: &Layout, exclusions: &Exclusions, weight: &StoredWeight) -> Option<String> {
    let declared = &layout.declared;
    let name = &weight.spec.name;
    let is_expert = split_expert(name).is_some();
    let Some(scheme) = weight.format.kind().scheme() else {
        let is_covered = match declared.coverage {
            Coverage::Linear => has_part(name, "ffn") || ATTENTION.iter().any(|own| has_ending(name, own)),
            Coverage::Experts => is_expert,
            Coverage::Unknown => false,
        };
        let is_claimed = is_covered
            && weight.spec.role == Role::Matrix
            && Owner::layer_of(name).is_some()
            && ![weight.values.name, &published_name(&layout.settings, name)]
                .iter()
                .any(|tensor| exclusions.may_have(tensor));
        let method = declared.method.as_ref().filter(|_| is_claimed)?;
        return Some(format!("`{method}` quantisation is declared with no exception for it"));
    };
    if declared.method.is_none() {
        return Some("no quantisation is declared".to_owned());
    }
    let has_expert_dtype =
        declared.expert_dtype.is_some() || layout.settings.family.weights == PublishedWeights::Fp4Experts;
    // Quantisers leave the MTP module as V4 publishes it.
    if is_expert && has_expert_dtype && scheme == Scheme::Mxfp4 && Owner::layer_of(name).is_none() {
        return None;
    }
    if is_expert && declared.is_fp8() && has_expert_dtype {
        let expected = declared.expert_scheme();
        return (scheme != expected)
            .then(|| format!("by `expert_dtype` and `moe_quant_algo`, the experts are {expected}"));
    }
    if !declared.schemes.is_empty() && !declared.schemes.contains(&scheme) {
        return Some(format!("the declared quantisation is `{}`", declared.describe()?));
    }
    // Where formats are mixed, the list speaks of only one of them.
    let is_listed = declared.schemes.len() == 1 && exclusions.has(weight.values.name);
    weight.format.kind().contradicts(weight).or(is_listed.then(|| "it is listed as unquantised".to_owned()))
}
