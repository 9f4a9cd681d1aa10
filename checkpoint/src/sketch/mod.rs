//! A few numbers that stand for a weight, so that a copy can be held to an original that is no longer at hand.
//!
//! A sketch has two parts. The sum of the magnitudes in each band of 128 rows, and of 128 columns, shows a wrong
//! scale on the matrix or on one block. Seeded projections show values that have moved, changed sign or been replaced.
//! A V3 expert's matrix takes 107 numbers.
//!
//! An Engram table has a sketch for each slab of its rows: `NAME`, `NAME#1` and so on.

mod departure;
mod sums;

use std::collections::BTreeMap;
use std::ops::Range;

use dsconform_reference::{Role, WeightSpec};
use rayon::prelude::*;

use crate::error::Result;
use crate::findings::Collector;
use crate::layout::{Layout, rows_and_columns};
use crate::names::split_module;
use crate::stored::StoredWeight;
use crate::{CheckpointWeights, Module, WeightFormat};
use sums::{BAND, PROJECTIONS, Rounding, Sums};

/// The rows in a slab of an Engram table, which are 256 MiB of V4.1's.
const SLAB_ROWS: usize = 1 << 20;

/// The sketch of one weight. Goldens store its numbers, so their meaning must never change.
#[derive(Clone, Debug)]
pub struct Sketch {
    /// The distance from 1 to the next code of the original's format; 0 for integers and float64.
    epsilon: f32,
    /// Rows and columns.
    shape: [usize; 2],
    projections: Vec<f32>,
    /// The sums of magnitudes of the bands of rows, and then those of the bands of columns.
    bands: Vec<f32>,
}

impl Sketch {
    fn new(weight: &StoredWeight, rows: Range<usize>) -> Result<Self> {
        let matrix = weight.slab(rows)?;
        let sums = Sums::of(&matrix, Rounding::None);
        Ok(Self {
            epsilon: epsilon(weight.format),
            shape: [matrix.rows, matrix.columns],
            projections: sums.projections.iter().map(|projection| projection.value as f32).collect(),
            bands: sums.bands().map(|band| band.magnitude as f32).collect(),
        })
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
    fn rounding(&self, copy: &StoredWeight, is_quantized: bool) -> Rounding {
        let own = epsilon(copy.format);
        match copy.format {
            _ if own == 0.0 || matches!(copy.spec.role, Role::ExpertIds(_)) => Rounding::None,
            WeightFormat::Plain(_) if own == self.epsilon => Rounding::None,
            // A norm's values can all be alike.
            WeightFormat::Plain(_) => Rounding::Coherent,
            _ if !is_quantized => Rounding::None,
            _ if own <= self.epsilon => Rounding::Coherent,
            _ => Rounding::Scattered,
        }
    }

    /// Why `copy` is no rounding of the original, if it is not.
    fn objection(&self, copy: &StoredWeight, slab: usize, is_quantized: bool) -> Result<Option<String>> {
        let Some(rows) = slabs(copy.spec).nth(slab) else { return Ok(Some("it has fewer rows".to_owned())) };
        let matrix = copy.slab(rows)?;
        let shape = [matrix.rows, matrix.columns];
        if shape != self.shape {
            return Ok(Some(format!("its shape is {shape:?} against {:?}", self.shape)));
        }
        let sums = Sums::of(&matrix, self.rounding(copy, is_quantized));
        let original = departure::Original {
            epsilon: self.epsilon.into(),
            projections: &self.projections,
            bands: &self.bands,
        };
        Ok(original.departure(&sums))
    }
}

fn epsilon(format: WeightFormat) -> f32 {
    format.code_format().map_or(0.0, |codes| codes.epsilon() as f32)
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
        let stored = layout.specs.iter().filter(|spec| layout.place(spec).is_some());
        let tied_head = layout.settings.tied_embeddings.then_some("head");
        let names = stored.map(|spec| spec.name.as_str()).chain(tied_head);
        let names = Vec::from_iter(names.filter(|name| Module::of(name) == module));
        let sketch = |&name: &&str| {
            let weight = layout.named(untied(layout, name))?;
            let label = |slab| if slab == 0 { name.to_owned() } else { format!("{name}#{slab}") };
            let of_slab = |(slab, rows)| Ok((label(slab), Sketch::new(&weight, rows)?));
            slabs(weight.spec).enumerate().map(of_slab).collect::<Result<Vec<_>>>()
        };
        Ok(names.par_iter().map(sketch).collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    }

    /// Names each weight that departs from the sketch of its original. Unless this `is_quantized` copy, only a change
    /// between plain types may round it. A weight that the config does not call for is left to the settings.
    pub fn departures(&self, sketches: &BTreeMap<String, Sketch>, is_quantized: bool) -> Result<Vec<String>> {
        let layout = self.layout()?;
        let mut found = Collector::default();
        let mut pairs = Vec::new();
        for (label, sketch) in sketches {
            let numbered = label.split_once('#').and_then(|(name, slab)| Some((name, slab.parse().ok()?)));
            let (name, slab) = numbered.unwrap_or((label, 0));
            let Some(spec) = layout.spec(untied(layout, name)) else { continue };
            match split_module(name).filter(|(depth, _)| !layout.modules.contains(depth)) {
                Some((depth, _)) => found.problem("lost modules", layout.lost_module(depth)),
                None => pairs.extend(
                    found
                        .check("missing or malformed tensors", layout.weight(spec))?
                        .map(|own| (own, slab, sketch)),
                ),
            }
        }
        let objections =
            pairs.par_iter().map(|(weight, slab, sketch)| sketch.objection(weight, *slab, is_quantized));
        for ((weight, slab, _), objection) in pairs.iter().zip(objections.collect::<Result<Vec<_>>>()?) {
            if let Some(objection) = objection {
                let name = &weight.spec.name;
                let place = if *slab > 0 {
                    format!(", counting from row {}", slab * SLAB_ROWS)
                } else {
                    String::new()
                };
                let cause =
                    format!("(`{name}`, {}) is not the golden's weight: {objection}{place}", weight.format);
                found.problem("differing tensors", weight.values.defect(cause));
            }
        }
        Ok(found.finish().problems)
    }
}
