//! Whether two checkpoints hold the same model, up to their formats' quantisation error.

mod difference;
mod gguf_settings;
mod intervals;
mod mixups;
mod moved_scales;
mod pair;
mod searched;
mod settings;

use std::collections::{BTreeMap, BTreeSet, HashSet};

use dsconform_reference::{Role, WeightSpec};
use dsconform_tensor::DType;
use rayon::prelude::*;

use crate::census::{Census, IMAGE_ENCODER};
use crate::error::Result;
use crate::findings::{Collector, Findings};
use crate::inspect::{Depth, QUANTIZED_ROUTERS, element_count, examine};
use crate::layout::Layout;
use crate::module::Extent;
use crate::names::{Part, split_module};
use crate::progress::{MEGA, Meter, Progress};
use crate::stored::Weight;
use crate::{Checkpoint, WeightFormat, tokenizer};
use difference::Difference;
use pair::{Pair, Piece};
pub use settings::ResolvedSettings;

/// The failed weights for which a mix-up is looked for. Each search may read a little of every expert of a layer.
const MOST_EXPLAINED: usize = 16;
/// The largest relative error of a format in which a copy can pass. IQ1_S has 0.49.
const COARSEST_ERROR: f64 = 0.5;

/// What [`Checkpoint::compare`] found.
#[derive(Clone, Debug)]
pub struct Comparison {
    /// The weights that both have, grouped by their two formats.
    pub groups: BTreeMap<[WeightFormat; 2], Agreement>,
    /// The differences that the formats do not explain, and what else there is to know.
    pub findings: Findings,
    /// Whether something differs that could be neither passed nor failed. A warning says what.
    pub is_inconclusive: bool,
}

/// How the weights in one pair of formats agree.
#[derive(Clone, Debug, Default)]
pub struct Agreement {
    /// How many were compared.
    pub weights: usize,
    /// How many have identical values.
    pub equal: usize,
    /// How many differ by more than the formats allow.
    pub failed: usize,
    /// The relative error between correct copies in these formats.
    pub usual_error: f64,
    /// The weight with the largest relative error, and that error.
    pub worst: Option<(String, f64)>,
}

impl Checkpoint {
    /// Compares the settings and every weight. A problem that `inspect --scan` finds in either is one here too.
    /// `progress` counts shards and megabytes of each, and then millions of parameters.
    ///
    /// # Errors
    /// If either has no usable config, or weights that cannot be reached or are in a form that is not supported.
    pub fn compare(&self, other: &Self, progress: Progress) -> Result<Comparison> {
        let mut found = Collector::default();
        let mut layouts = Vec::new();
        let settings = [self.config().settings(None)?, other.config().settings(None)?];
        let resolved = ResolvedSettings::new(self.config())?;
        for line in resolved.differences(&ResolvedSettings::new(other.config())?, 0..usize::MAX) {
            let message = format!("{} and {}: {line}", self.config_file(), other.config_file());
            found.problem("differing settings", message);
        }
        for (checkpoint, settings) in [self, other].into_iter().zip(&settings) {
            checkpoint.config_problems().for_each(|problem| found.problem("faults in the config", problem));
            if let Some(layout) = found.check("damaged files", checkpoint.layout(settings))? {
                let mut own = Collector::default();
                examine(&layout, Depth::Values, Extent::WHOLE, &mut own, progress)?;
                found.adopt_warning(&own, QUANTIZED_ROUTERS);
                own.finish().problems.iter().for_each(|problem| found.problem("defects", problem));
                layouts.push(layout);
            }
        }
        let (groups, differs_in_calibration) = match &layouts[..] {
            [a, b] => {
                compare_token_classes([a, b], &mut found)?;
                (compare_layouts([a, b], &mut found, progress)?, compare_calibration([a, b], &mut found)?)
            }
            _ => Default::default(),
        };
        let is_inconclusive = has_coarse_weights(&groups, &mut found) || differs_in_calibration;
        Ok(Comparison { groups, findings: found.finish(), is_inconclusive })
    }
}

/// Says whether weights differ in a format whose own error would hide a scale that is 25% off.
fn has_coarse_weights(groups: &BTreeMap<[WeightFormat; 2], Agreement>, found: &mut Collector) -> bool {
    let inexact =
        groups.iter().filter(|(_, group)| group.equal < group.weights).flat_map(|(formats, _)| formats);
    let coarse = BTreeSet::from_iter(inexact.filter(|format| format.relative_error() > COARSEST_ERROR));
    for format in &coarse {
        found.warn("coarse formats", format!("{format} keeps too little of a weight to show a wrong scale"));
    }
    !coarse.is_empty()
}

/// Engram hashes the classes, so another tokenizer makes another model.
fn compare_token_classes([a, b]: [&Layout; 2], found: &mut Collector) -> Result<()> {
    let [first, second] = [a, b].map(|layout| found.check("defects", layout.token_classes()));
    let Some((first, second)) = first?.flatten().zip(second?.flatten()) else { return Ok(()) };
    if let Some(id) = first.iter().zip(second).position(|(first, second)| first != second) {
        let [own, other] =
            [a, b].map(|layout| match layout.store.container.conventions().is_self_contained {
                true => layout.config_file.clone(),
                false => layout.store.folder.describe(tokenizer::FILE),
            });
        let message = format!(
            "{own} and {other}: Engram's class of token {id} is {} against {}",
            first[id], second[id]
        );
        found.problem("differing settings", message);
    }
    Ok(())
}

fn compare_layouts(
    layouts: [&Layout; 2],
    found: &mut Collector,
    progress: Progress,
) -> Result<BTreeMap<[WeightFormat; 2], Agreement>> {
    let mut weights = Vec::new();
    let mut pairs = Vec::new();
    let keeps_images = !layouts.iter().any(|layout| layout.is_main_model_only);
    layouts.into_iter().for_each(|layout| list_weights(layout, keeps_images, &mut weights));
    // A name that one side expects and the other holds as an extra is judged as expected.
    weights.sort_by_key(|expected| expected.is_optional);
    let mut seen = HashSet::new();
    for expected in weights.iter().filter(|expected| seen.insert(&expected.spec.name)) {
        let Some(weights) = both_sides(layouts, expected, found)? else { continue };
        for piece in Piece::all_of(&weights) {
            pairs.push(Pair { layouts, weights: weights.clone(), piece });
        }
    }

    let size = |pair: &Pair| element_count(pair.stored(1).spec);
    let meter = Meter::new(progress, pairs.iter().map(size).sum(), MEGA);
    let mut differences: Vec<Difference> = pairs
        .par_iter()
        .map(|pair| meter.count(size(pair), pair.measure(None, None)))
        .collect::<Result<_>>()?;
    if pairs.iter().flat_map(Pair::formats).any(WeightFormat::is_quantized)
        && let count @ 1.. = moved_scales::allow_for(&pairs, &mut differences)?
    {
        let note = format!(
            "{count} weights have passed channel scales on to the matrices that follow them, as AWQ and SmoothQuant do"
        );
        found.findings.notes.push(note);
    }
    let mut groups: BTreeMap<_, Agreement> = BTreeMap::new();
    let mut failed = 0;
    for (pair, difference) in pairs.iter().zip(differences) {
        let formats = pair.formats();
        let error = difference.squares.relative_error();
        let group = groups.entry(formats).or_insert_with(|| Agreement {
            usual_error: intervals::usual_error(formats),
            ..Agreement::default()
        });
        group.weights += 1;
        group.equal += usize::from(error == 0.0);
        if error > group.worst.as_ref().map_or(0.0, |(_, worst)| *worst) && error.is_finite() {
            group.worst = Some((pair.name().to_owned(), error));
        }
        if let Some(violation) = difference.violation {
            (group.failed, failed) = (group.failed + 1, failed + 1);
            let mixup = if failed <= MOST_EXPLAINED { mixups::explain(pair)? } else { None };
            found.problem(
                "differing tensors",
                pair.describe(&mixup.into_iter().fold(violation, |text, end| format!("{text}; {end}"))),
            );
        }
    }
    Ok(groups)
}

/// A weight to compare.
struct Expected {
    spec: WeightSpec,
    /// Whether a copy may leave it out.
    is_optional: bool,
}

/// The model's weights, and the known extras in the shapes that they are stored in.
fn list_weights(layout: &Layout, keeps_images: bool, weights: &mut Vec<Expected>) {
    let census = Census::new(layout, Extent::WHOLE);
    weights.extend(census.expected.iter().map(|&spec| Expected { spec: spec.clone(), is_optional: false }));
    let extras = census.extras.iter().flat_map(|(&kind, names)| names.iter().map(move |&name| (name, kind)));
    for (name, kind) in extras {
        let is_optional = kind != IMAGE_ENCODER || !keeps_images;
        let Ok(Some(values)) = layout.part(name, Part::Values) else { continue };
        let dtype = values.entry.dtype;
        let mut shape = values.entry.shape.clone();
        let has_scales = matches!(layout.part(name, Part::Scales), Ok(Some(_)));
        match (shape.last_mut(), dtype, has_scales) {
            (Some(columns), DType::I8 | DType::U8, true) => *columns *= 2,
            // Packed words do not show their matrix's shape. The other side may know it.
            (_, DType::I32 | DType::U32, true) => continue,
            _ => {}
        }
        let role = if dtype.is_float() || has_scales || values.entry.blocks.is_some() {
            Role::Matrix
        } else {
            Role::ExpertIds(usize::MAX)
        };
        weights.push(Expected { spec: WeightSpec { name: name.to_owned(), shape, role }, is_optional });
    }
}

/// A weight as each checkpoint stores it. If the two cannot be compared, this records why.
fn both_sides<'a>(
    layouts: [&'a Layout; 2],
    expected: &'a Expected,
    found: &mut Collector,
) -> Result<Option<[Weight<'a>; 2]>> {
    let mut sides = Vec::new();
    for layout in layouts {
        let is_tied = layout.settings.tied_embeddings && !layout.groups.contains_key("head");
        let name = if expected.spec.name == "head" && is_tied { "embed" } else { &expected.spec.name };
        let spec = layout.spec(name).unwrap_or(&expected.spec);
        let lacked_module =
            split_module(name).map(|(depth, _)| depth).filter(|depth| !layout.modules.contains(depth));
        if let Some(depth) = lacked_module.filter(|&depth| layout.needs_module(depth)) {
            found.problem("lost modules", layout.lost_module(depth));
            continue;
        }
        let may_lack = expected.is_optional
            || lacked_module.is_some()
            || (layout.is_main_model_only && name.ends_with("bias_vl"));
        if may_lack && !layout.has(spec) {
            let folder = layout.store.folder.describe("");
            let message = format!("{folder}: `{name}` is absent; the main model does not need it");
            found.warn("tensors that one side lacks", message);
            continue;
        }
        sides.extend(found.check(
            "missing or malformed tensors",
            layout.weight(spec).and_then(|own| own.matrix().and(Ok(own))),
        )?);
    }
    match <[Weight; 2]>::try_from(sides) {
        Ok([a, b]) if a.spec.shape != b.spec.shape => {
            let other = a.coarsest().values.shard.describe();
            let cause = format!("has shape {:?}, against {:?} in {other}", b.spec.shape, a.spec.shape);
            found.problem("missing or malformed tensors", b.coarsest().values.defect(cause));
            Ok(None)
        }
        sides => Ok(sides.ok()),
    }
}

/// Input scales and KV cache scales come from calibration data, so two correct copies can differ in them. Says
/// whether these do.
fn compare_calibration([a, b]: [&Layout; 2], found: &mut Collector) -> Result<bool> {
    let mut differs = false;
    let mut shared: Vec<&String> = a.groups.keys().filter(|&name| b.groups.contains_key(name)).collect();
    shared.sort();
    let scales = shared.into_iter().flat_map(|name| [(name, Part::InputScale), (name, Part::CacheScale)]);
    for (name, part) in scales {
        if let (Ok(Some(first)), Ok(Some(second))) = (a.part(name, part), b.part(name, part))
            && first.map_all()?[..] != second.map_all()?[..]
        {
            let cause = format!("differs from that in {}", first.shard.describe());
            found.warn("calibrated scales", second.defect(cause));
            differs = true;
        }
    }
    Ok(differs)
}
