//! What stays fixed during one validation, and the two kinds of pass over a step.

use anyhow::{Context, Result};
use dsconform_reference::math::narrow;
use dsconform_reference::{Model, ModelSettings, Probe, Tensor, Weights};
use dsconform_tensor::Generator;
use rayon::prelude::*;

use super::lockstep::in_lockstep;
use super::rough_weights::{RoughWeights, Roughness};
use super::stages::Stages;
use super::steps::{Flow, Step};
use super::tokens::Tokens;
use crate::faults::{Fault, Scene, Seen};
use crate::judge::{Chooser, Evidence, Exact, Judge, Precision, REPLICAS, Replica};

/// From this hidden size on rows are so wide that half the replicas tell σ as well.
const WIDE_MODEL: usize = 1024;

#[derive(Clone)]
pub(super) struct Session<'a> {
    pub(super) settings: &'a ModelSettings,
    pub(super) weights: &'a dyn Weights,
    pub(super) roughness: &'a (dyn Fn(&str) -> Roughness + Sync),
    pub(super) precision: Precision,
    pub(super) tokens: &'a Tokens,
    pub(super) stages: &'a Stages<'a>,
    /// A fault to plant. Its edits of the settings are made already.
    pub(super) fault: Option<&'static Fault>,
}

pub(super) fn replica_count(settings: &ModelSettings) -> usize {
    if settings.hidden < WIDE_MODEL { REPLICAS } else { REPLICAS / 2 }
}

impl Session<'_> {
    pub(super) fn judge<'e>(&'e self, evidence: &'e Evidence) -> Judge<'e> {
        Judge { evidence, precision: &self.precision }
    }

    /// The exact pass over `rows`, which `flow` and `evidence` have one row each for.
    pub(super) fn exact(
        &self,
        step: &Step,
        rows: &[usize],
        flow: &Flow,
        evidence: &Evidence,
        chooser: Chooser,
    ) -> Result<(Exact, Flow)> {
        self.watched_exact(step, rows, flow, evidence, chooser).map(|(exact, out, _)| (exact, out))
    }

    /// The same, with what a planted fault saw.
    pub(super) fn watched_exact(
        &self,
        step: &Step,
        rows: &[usize],
        flow: &Flow,
        evidence: &Evidence,
        chooser: Chooser,
    ) -> Result<(Exact, Flow, Seen)> {
        let model = Model { settings: self.settings, weights: self.weights };
        let mut out = None;
        let expert_scale = matches!(step, Step::FeedForward(_)).then_some(self.settings.overflow_scaling.0);
        let exact = self.judge(evidence).exact(chooser, expert_scale, |probe| {
            self.run(step, model, rows, flow, probe).map(|result| out = Some(result))
        })?;
        let (out, seen) = out.context("the step gave no result")?;
        Ok((exact, out, seen))
    }

    fn run(
        &self,
        step: &Step,
        model: Model,
        rows: &[usize],
        flow: &Flow,
        probe: &Probe,
    ) -> dsconform_reference::Result<(Flow, Seen)> {
        let run = |probe: &Probe| step.run(model, self.tokens, rows, flow, probe);
        match self.fault {
            Some(fault) => fault.planted(&Scene::of_model(self.settings, self.precision.dtype), probe, run),
            None => Ok((run(probe)?, Seen::default())),
        }
    }

    /// The replicas of `exact`, and how far each one's stream ends from `exact_out`.
    ///
    /// `deviations` are the same for the step's input; there are none where the trace's own stream is followed.
    pub(super) fn replicas(
        &self,
        step: &Step,
        (flow, deviations): (&Flow, &[Tensor]),
        evidence: &Evidence,
        (exact, exact_out): &(Exact, Flow),
    ) -> Result<(Vec<Replica>, Vec<Tensor>)> {
        let rows = step.rows(self.tokens);
        let run = |index: usize, weights: &dyn Weights| {
            let weights = RoughWeights { weights, roughness: self.roughness, seed: index as u64 };
            let model = Model { settings: self.settings, weights: &weights };
            let mut start = flow.clone();
            if let Some(deviation) = deviations.get(index) {
                start.stream = (&flow.stream + deviation.to_dtype(flow.stream.dtype())?)?;
            }
            let start = start.gather(&rows)?;
            let mut deviation = None;
            let generator = Generator::new(index as u64, &format!("{step:?}"));
            let replica = self.judge(evidence).replica(exact, generator, |probe| {
                let (out, _) = self.run(step, model, &rows, &start, probe)?;
                drop(start);
                if step.advances() {
                    deviation = Some(narrow(&(out.stream - &exact_out.stream)?)?);
                }
                Ok(())
            })?;
            Ok((replica, deviation))
        };
        // A small matrix is read again sooner than threads can meet at it.
        let results: Vec<_> = match self.settings.hidden < WIDE_MODEL {
            true => {
                (0..REPLICAS).into_par_iter().map(|index| run(index, self.weights)).collect::<Result<_>>()?
            }
            false => in_lockstep(self.weights, replica_count(self.settings), run)?,
        };
        let (replicas, deviations): (Vec<_>, Vec<_>) = results.into_iter().unzip();
        let mut deviations = Vec::from_iter(deviations.into_iter().flatten());
        if deviations.first().map(|first| first.abs()?.max_all()?.to_scalar::<f32>()).transpose()?
            == Some(0.0)
        {
            deviations.clear();
        }
        Ok((replicas, deviations))
    }
}
