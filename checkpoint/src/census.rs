//! Accounts for every stored tensor: a weight of the model, a known extra, or a stray.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use dsconform_reference::WeightSpec;

use crate::layout::Layout;
use crate::module::Extent;
use crate::names::{Part, split_module};

/// The first segments of names in the image part of a multimodal model.
const VISION: &[&str] = &[
    "vision",
    "visual",
    "mm_projector",
    "multi_modal_projector",
    "patch_merger",
    "pre_mm_projector",
    "aligner",
    "image_",
];

/// The one kind of extra that a copy cannot do without.
pub(crate) const IMAGE_ENCODER: &str = "the image encoder";

/// Tensors are given by their keys in [`Layout::groups`].
pub(crate) struct Census<'a> {
    /// The weights that must be there.
    pub expected: Vec<&'a WeightSpec>,
    /// The prediction modules that the config declares and the checkpoint leaves out whole.
    pub absent_modules: Vec<usize>,
    /// What sound checkpoints hold beside the model, by description.
    pub extras: BTreeMap<&'static str, BTreeSet<&'a str>>,
    pub strays: BTreeSet<&'a str>,
}

impl<'a> Census<'a> {
    pub fn new(layout: &'a Layout, extent: Extent) -> Self {
        let stored = &layout.modules;
        let holds = |depth: usize, leaf: &str| layout.groups.contains_key(&format!("mtp.{depth}.{leaf}"));
        let is_module =
            |depth: usize| ["enorm", "hnorm", "eh_proj", "e_proj"].iter().any(|leaf| holds(depth, leaf));
        // V4-Flash-0731 keeps another drafter under the same prefix.
        let is_drafter = layout.settings.family.has_native_names
            && !stored.iter().any(|&depth| is_module(depth))
            && layout.store.tensors.iter().any(|(name, _)| name.starts_with("mtp."));

        let is_expected = |spec: &&WeightSpec| {
            split_module(&spec.name).is_none_or(|(depth, _)| stored.contains(&depth) && !is_drafter)
        };
        let expected: Vec<_> =
            layout.specs.iter().filter(|spec| extent.has(&spec.name)).filter(is_expected).collect();
        let used: HashSet<&str> = expected
            .iter()
            .flat_map(|spec| layout.pieces(spec).1)
            .filter_map(|piece| Some(layout.place(piece)?.group))
            .collect();
        let declared = layout.settings.prediction_layers.len();
        let absent_modules =
            (0..declared).filter(|depth| extent.has_remainder() && !stored.contains(depth)).collect();

        let mut census = Self { expected, absent_modules, extras: BTreeMap::new(), strays: BTreeSet::new() };
        for (name, parts) in layout.groups_in(extent).filter(|(name, _)| !used.contains(name.as_str())) {
            let description = match split_module(name) {
                _ if parts.iter().all(|(part, _)| *part == Part::CacheScale) => "scales of a quantised cache",
                _ if name.ends_with("inv_freq") => "rotary frequencies, which engines compute afresh",
                _ if VISION.iter().any(|start| name.starts_with(start)) => IMAGE_ENCODER,
                None if name.ends_with("router.bias_vl") => "the routing bias of image tokens",
                Some(_) if is_drafter => "a drafter that is not the usual prediction module",
                Some((_, "embed" | "head")) => "a prediction module's copies of the embedding and the head",
                Some((depth, _)) if depth >= declared && is_module(depth) => {
                    "a prediction module that the config does not declare"
                }
                None if name == "head" => "a copy of the tied embedding",
                _ => {
                    census.strays.insert(name);
                    continue;
                }
            };
            census.extras.entry(description).or_default().insert(name);
        }
        census
    }
}
