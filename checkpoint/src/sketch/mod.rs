//! A few numbers that stand for a weight, so that a copy can be held to an original that is no longer at hand.
//!
//! A sketch has two parts. The sum of the magnitudes in each band of 128 rows, and of 128 columns, shows a wrong
//! scale on the matrix or on one block. Seeded projections show values that have moved, changed sign or been replaced.
//! A V3 expert's matrix takes 107 numbers.
//!
//! An Engram table has a sketch for each slab of its rows: `NAME`, `NAME#1` and so on. A matrix that can take up another weight's
//! scales has a second one, of its [`folded`] form.

mod departure;
mod folded;
mod sums;

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use dsconform_reference::{Role, WeightSpec};
use rayon::prelude::*;

use crate::arrangement::Arrangement;
use crate::error::Result;
use crate::findings::Collector;
use crate::layout::{Layout, rows_and_columns};
use crate::matrix::Matrix;
use crate::names::split_module;
use crate::stored::Weight;
use crate::{CheckpointWeights, Module, WeightFormat};
use sums::{BAND, PROJECTIONS, Rounding, Sums};

/// The rows in a slab of an Engram table, which are 256 MiB of V4.1's.
const SLAB_ROWS: usize = 1 << 20;

/// How a checkpoint was made of the one that a golden was recorded from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Derivation {
    /// Only a change between plain types may have rounded it.
    Converted,
    /// It was quantised.
    Quantized,
    /// Its quantiser also moved scales between neighbouring weights.
    MovedScales,
}

/// The sketch of one weight. Goldens store its numbers, so their meaning must never change.
#[derive(Clone, Debug)]
pub struct Sketch {
    /// The distance from 1 to the next code of the original's format; 0 for integers, ggml's types and float64.
    epsilon: f32,
    /// Rows and columns.
    shape: [usize; 2],
    projections: Vec<f32>,
    /// The sums of magnitudes of the bands of rows, and then those of the bands of columns.
    bands: Vec<f32>,
}

impl Sketch {
    fn new(matrix: &Matrix, format: WeightFormat) -> Self {
        let sums = Sums::of(matrix, Rounding::None);
        Self {
            epsilon: epsilon(format),
            shape: [matrix.rows, matrix.columns],
            projections: sums.projections.iter().map(|projection| projection.value as f32).collect(),
            bands: sums.bands().map(|band| band.magnitude as f32).collect(),
        }
    }

    /// Whether the sketch with this label is a weight's second one.
    pub fn is_folded(label: &str) -> bool {
        label.ends_with(folded::SUFFIX)
    }

    /// The form in which it is stored.
    pub fn to_numbers(&self) -> Vec<f32> {
        let [rows, columns] = self.shape.map(|extent| extent as f32);
        [&[self.epsilon, rows, columns], &self.projections[..], &self.bands].concat()
    }

    /// Reads what [`Self::to_numbers`] gave. `None` if these are other numbers.
    pub fn from_numbers(numbers: &[f32]) -> Option<Self> {
        let (&[epsilon, rows, columns], rest) = numbers.split_first_chunk()?;
        let (projections, bands) = rest.split_at_checked(PROJECTIONS)?;
        let shape = [rows, columns].map(|extent| extent as usize);
        let is_sound = bands.len() == shape[0].div_ceil(BAND) + shape[1].div_ceil(BAND)
            && numbers.iter().all(|number| number.is_finite());
        is_sound.then(|| Self { epsilon, shape, projections: projections.to_vec(), bands: bands.to_vec() })
    }

    /// How a sound `copy` was rounded from this original.
    fn rounding(&self, copy: &Weight, matrix: &Matrix, is_quantized: bool) -> Rounding {
        let own = epsilon(copy.format());
        match copy.format() {
            _ if matches!(copy.spec.role, Role::ExpertIds(_)) => Rounding::None,
            WeightFormat::Plain(_) if own == 0.0 || own == self.epsilon => Rounding::None,
            // A norm's values can all be alike.
            WeightFormat::Plain(_) if matrix.nearest.is_some() => Rounding::Coherent,
            format if format.is_quantized() && !is_quantized => Rounding::None,
            _ if matrix.nearest.is_none() => Rounding::Searched,
            _ if own <= self.epsilon => Rounding::Coherent,
            _ => Rounding::Scattered,
        }
    }

    /// Why `matrix` is no such `rounding` of the original, if it is not.
    fn objection(&self, matrix: &Matrix, rounding: Rounding) -> Option<String> {
        let shape = [matrix.rows, matrix.columns];
        if shape != self.shape {
            return Some(format!("its shape is {shape:?} against {:?}", self.shape));
        }
        let sums = Sums::of(matrix, rounding);
        let original = departure::Original {
            epsilon: self.epsilon.into(),
            projections: &self.projections,
            bands: &self.bands,
        };
        original.departure(&sums)
    }
}

fn epsilon(format: WeightFormat) -> f32 {
    format.kind().codes().map_or(0.0, |codes| codes.epsilon() as f32)
}

/// The rows of each sketch of a weight.
fn slabs(spec: &WeightSpec) -> impl Iterator<Item = Range<usize>> + use<> {
    let rows = rows_and_columns(&spec.shape).0;
    let height = if spec.role == Role::Table { SLAB_ROWS } else { rows };
    (0..rows).step_by(height).map(move |start| start..rows.min(start + height))
}

/// The weight that serves as `name`.
fn untied<'a>(layout: &Layout, name: &'a str) -> &'a str {
    if name == "head" && layout.settings.tied_embeddings { "embed" } else { name }
}

impl CheckpointWeights {
    /// A sketch of every weight of `module`, by the reference's names.
    pub fn sketches(&self, module: Module) -> Result<BTreeMap<String, Sketch>> {
        let layout = self.layout()?;
        let stored = layout.specs.iter().filter(|spec| layout.has(spec));
        let tied_head = layout.settings.tied_embeddings.then_some("head");
        let names = stored.map(|spec| spec.name.as_str()).chain(tied_head);
        let names = Vec::from_iter(names.filter(|name| Module::of(name) == module));
        let sketch = |&name: &&str| {
            let weight = layout.named(untied(layout, name))?;
            let label = |slab| if slab == 0 { name.to_owned() } else { format!("{name}#{slab}") };
            let of_slab = |(slab, rows)| Ok((label(slab), Sketch::new(&weight.slab(rows)?, weight.format())));
            let is_stored = !matches!(weight.arrangement, Arrangement::GateProduct { .. });
            let plain = slabs(weight.spec).filter(|_| is_stored).enumerate().map(of_slab);
            let of_folded = |_| {
                Ok((
                    format!("{name}{}", folded::SUFFIX),
                    Sketch::new(&folded::matrix(layout, name)?, weight.format()),
                ))
            };
            plain.chain(folded::partner(layout, name).map(of_folded)).collect::<Result<Vec<_>>>()
        };
        Ok(names.par_iter().map(sketch).collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    }

    /// Names each weight that departs from the sketch of its original. A weight that the config does not call for is left to
    /// the settings.
    pub fn departures(&self, sketches: &BTreeMap<String, Sketch>, copy: Derivation) -> Result<Vec<String>> {
        let layout = self.layout()?;
        // The weights for which only their folded forms are compared.
        let mut folded_away = HashSet::new();
        for name in sketches.keys().filter_map(|label| label.strip_suffix(folded::SUFFIX)) {
            let is_product = |spec| matches!(layout.pieces(spec).0, Arrangement::GateProduct { .. });
            if copy == Derivation::MovedScales
                || !sketches.contains_key(name)
                || layout.spec(name).is_some_and(is_product)
            {
                folded_away.extend(
                    [name].into_iter().chain(folded::partner(layout, name).map(|spec| spec.name.as_str())),
                );
            }
        }
        let mut found = Collector::default();
        let mut pairs = Vec::new();
        for (label, sketch) in sketches {
            let unfolded = label.trim_end_matches(folded::SUFFIX);
            let numbered = label.split_once('#').and_then(|(name, slab)| Some((name, slab.parse().ok()?)));
            let (name, slab) = numbered.unwrap_or((unfolded, 0));
            let is_folded = Sketch::is_folded(label);
            let Some(spec) =
                layout.spec(untied(layout, name)).filter(|_| is_folded == folded_away.contains(name))
            else {
                continue;
            };
            match split_module(name).filter(|(depth, _)| !layout.modules.contains(depth)) {
                Some((depth, _)) if layout.needs_module(depth) => {
                    found.problem("lost modules", layout.lost_module(depth))
                }
                Some(_) => {}
                None => {
                    let weight = found.check("missing or malformed tensors", layout.weight(spec))?;
                    pairs.extend(weight.map(|own| (own, (!is_folded).then_some(slab), sketch)));
                }
            }
        }
        let objections = pairs.par_iter().map(|(weight, slab, sketch)| match *slab {
            Some(slab) => objection_to_slab(sketch, weight, slab, copy != Derivation::Converted),
            None => {
                let name = &weight.spec.name;
                let objection = sketch.objection(&folded::matrix(layout, name)?, Rounding::Searched);
                let partner = folded::partner(layout, name).map(|spec| layout.weight(spec)).transpose()?;
                let folded_in = partner.map_or(String::new(), |own| {
                    format!(", with the scales of `{}` folded in", own.coarsest().values.name)
                });
                Ok(objection.map(|objection| objection + &folded_in))
            }
        });
        for ((weight, ..), objection) in pairs.iter().zip(objections.collect::<Result<Vec<_>>>()?) {
            if let Some(objection) = objection {
                let cause = format!(
                    "(`{}`, {}) is not the golden's weight: {objection}",
                    weight.spec.name,
                    weight.format()
                );
                found.problem("differing tensors", weight.coarsest().values.defect(cause));
            }
        }
        Ok(found.finish().problems)
    }
}

fn objection_to_slab(
    sketch: &Sketch,
    weight: &Weight,
    slab: usize,
    is_quantized: bool,
) -> Result<Option<String>> {
    let Some(rows) = slabs(weight.spec).nth(slab) else { return Ok(Some("it has fewer rows".to_owned())) };
    let matrix = weight.slab(rows)?;
    let place = if slab > 0 { format!(", counting from row {}", slab * SLAB_ROWS) } else { String::new() };
    Ok(sketch
        .objection(&matrix, sketch.rounding(weight, &matrix, is_quantized))
        .map(|objection| objection + &place))
}
