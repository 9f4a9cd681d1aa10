//! Columns of attention's down-projections that rounding has wiped out.
//!
//! A column that is far smaller than its neighbours rounds to zero. Its error is then the column itself, whose size the
//! replicas know and whose direction they do not. The up-projection was trained to read that direction, and can amplify
//! it far more than a random one. So the two matrices can only be judged apart, with the latent between them recorded.

use std::cell::RefCell;

use anyhow::Result;
use dsconform_reference::math::values;
use dsconform_reference::stage::{Block, Kind, Part, Stage, has_ending};
use dsconform_reference::{Hook, Model, Point, Probe, Tensor};
use serde::{Deserialize, Serialize};

use crate::driver::Driver;
use crate::forward::Forward;
use crate::steps::{Activations, Step};

/// Each down-projection, and the latent that its first rows make.
const PROJECTIONS: [(&str, &str); 3] = [("wkv_a", "latent"), ("wkv", "latent"), ("wq_a", "q_latent")];

/// The latent that the weight `name` makes, if it is a down-projection.
pub(crate) fn latent_of(name: &str) -> Option<String> {
    let (at, matrix) = name.rsplit_once('.').filter(|(at, _)| has_ending(at, "attn"))?;
    PROJECTIONS.iter().find(|(own, _)| *own == matrix).map(|(_, latent)| format!("{at}.{latent}"))
}

/// Says that the trace lacks a latent to which lost columns matter. An error beyond the replicas' then proves no fault.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct LostColumns {
    pub(crate) message: String,
}

impl LostColumns {
    /// Those of `step`, whose input is `flow`.
    pub(crate) fn of(driver: &Driver, step: &Step, flow: &Activations) -> Result<Option<Self>> {
        let Step::Attention(layer) = step else { return Ok(None) };
        let at = format!("layers.{layer}.attn");
        for (matrix, latent) in PROJECTIONS {
            let (matrix, latent) = (format!("{at}.{matrix}"), format!("{at}.{latent}"));
            let error = (driver.format_error)(&matrix);
            let columns = error.bands.as_ref().map_or(&[][..], |bands| &bands[0].columns);
            let lost = Vec::from_iter((0..columns.len()).filter(|&column| columns[column].carrier != column));
            if lost.is_empty() || driver.stages.has(&latent) {
                continue;
            }
            // They matter if, at a typical column's size, they would add more than the format's whole error.
            let energies = input_energies(driver, step, flow)?;
            let of_lost: f64 = lost.iter().map(|&column| energies[column]).sum();
            if of_lost > error.weight.powi(2) * energies.iter().sum::<f64>() {
                let message = format!(
                    "rounding has wiped out {} columns of `{matrix}`, which could explain this as well as a fault; \
                     record `{latent}`, as `dsconform record` does",
                    lost.len()
                );
                return Ok(Some(Self { message }));
            }
        }
        Ok(None)
    }

    /// Whether `stage`, which is of the same sublayer or a later one, may depend on the latent.
    pub(crate) fn reach(stage: &Stage) -> bool {
        stage.part != Part::Attention
            || matches!(stage.block, Block::Attention | Block::Indexer | Block::Residual)
    }

    /// Whether the stages after `stage` go on from the trace's own values, and so no longer depend on the latent.
    pub(crate) fn end_at(stage: &Stage) -> bool {
        match stage.kind {
            Kind::Heads | Kind::SublayerOutput => stage.part == Part::Attention,
            kind => kind == Kind::Stream && stage.block != Block::Engram,
        }
    }
}

/// The sum of squares of each channel of attention's input.
fn input_energies(driver: &Driver, step: &Step, flow: &Activations) -> Result<Vec<f64>> {
    struct Inputs<'a>(&'a Step, RefCell<Vec<Tensor>>);

    impl Hook for Inputs<'_> {
        fn value(&self, point: Point<'_>, value: Tensor) -> dsconform_reference::Result<Tensor> {
            if Kind::of(point.name) == Kind::SublayerInput && self.0.owns(point.name) {
                self.1.borrow_mut().push(value.clone());
            }
            Ok(value)
        }
    }

    let inputs = Inputs(step, RefCell::default());
    let model = Model { settings: &driver.settings, weights: driver.weights };
    let rows = step.rows(driver.tokens());
    Forward::new(model, driver.tokens()).run(step, &rows, flow, &Probe::new(&inputs))?;
    Ok(values(&Tensor::cat(&inputs.1.into_inner(), 0)?.sqr()?.sum(0)?)?)
}
