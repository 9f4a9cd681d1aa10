//! Judges a whole trace: step by step if it is short, and a sample at a time if it is long.

use std::time::Duration;

use anyhow::Result;
use dsconform_reference::stage::Owner;
use dsconform_reports::{SkippedStage, StageResult};

use crate::cost;
use crate::driver::{Driver, Replicas};
use crate::ranks::fail_disagreeing_ranks;
use crate::sampling::judge_in_batches;
use crate::steps::{Activations, MAX_CHUNK, Step};
use crate::walk::{Progress, Walk};

/// Attention takes four passes for the derivatives of its settings, and a feed-forward block two.
const TYPICAL_DERIVATIVES: usize = 3;

impl Driver<'_> {
    /// Judges every stage, each from the trace's own earlier values, and lists the tensors that were not judged.
    pub fn run(&self) -> Result<(Vec<StageResult>, Vec<SkippedStage>)> {
        let progress = self.walk_to_end(self.new_walk(false)?, |_, _| Ok(()))?;
        Ok(self.conclude(progress.stages))
    }

    /// Roughly how long `steps` take, beside `free` passes that take nothing from the trace.
    pub(crate) fn estimate(&self, steps: &[Step], free: usize) -> Duration {
        let of =
            |tokens, steps: &[Step], runs, reads| cost::estimate(&self.settings, tokens, steps, runs, reads);
        let passes = |replicas: Replicas| 1 + replicas.count() + TYPICAL_DERIVATIVES;
        if !self.is_sampled(free > 0) {
            return of(self.tokens(), steps, passes(self.replicas) + free, 2 + free);
        }
        let count = self.tokens().len();
        let exact = of(self.tokens(), steps, 1, count.div_ceil(MAX_CHUNK) + 2);
        let in_full = of(self.tokens(), steps, passes(Replicas::Lockstep), 0);
        let of_length = cost::of_long_trace(&self.settings, self.tokens(), steps, passes(Replicas::Lockstep));
        exact.saturating_add(of_length).saturating_add(in_full.mul_f64(self.sample as f64 / count as f64))
    }

    /// A walk from the first step. See [`Walk::new`].
    pub(crate) fn new_walk(&self, measures_agreement: bool) -> Result<Walk> {
        // A sampled trace is read a few rows at a time.
        let flow = if self.is_sampled(measures_agreement) { Activations::empty(0)? } else { self.start()? };
        Ok(Walk::new(flow, measures_agreement))
    }

    /// Takes the steps that `walk` has not, and shows it to `after_step` after each, and now and then within a long one.
    pub(crate) fn walk_to_end(
        &self,
        mut walk: Walk,
        mut after_step: impl FnMut(&Walk, &Step) -> Result<()>,
    ) -> Result<Progress> {
        let is_sampled = self.is_sampled(walk.free.is_some());
        while let Some(step) = self.steps.get(walk.progress.steps_done) {
            if is_sampled {
                let steps = self.segment(walk.progress.steps_done);
                let found = judge_in_batches(&self.of_steps(steps), &mut || after_step(&walk, step))?;
                found.stages.into_iter().for_each(|stage| walk.progress.record(stage));
                walk.progress.reached_experts.extend(found.reached_experts);
                walk.progress.steps_done += steps.len();
            } else {
                walk.take(self, step)?;
            }
            after_step(&walk, &self.steps[walk.progress.steps_done - 1])?;
        }
        Ok(walk.progress)
    }

    /// Fails the `stages` on which ranks disagree, and lists the tensors that were not judged.
    pub(crate) fn conclude(&self, mut stages: Vec<StageResult>) -> (Vec<StageResult>, Vec<SkippedStage>) {
        // A tensor of no layer goes with the job that has the last one.
        let has_last_layer = self.layers.end == self.settings.layers.len();
        let is_ours = |name: &str| {
            Owner::layer_of(name)
                .map_or(has_last_layer && name != "embed", |layer| self.layers.contains(&layer))
        };
        fail_disagreeing_ranks(&self.stages.ranks, self.tokens(), &mut stages, is_ours);
        let mut skipped = self.stages.skipped(&stages);
        skipped.retain(|stage| is_ours(&stage.name));
        (stages, skipped)
    }
}
