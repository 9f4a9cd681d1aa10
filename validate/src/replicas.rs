//! The passes that are measured against the exact one: noisy replicas, and one for each setting's derivative.

use std::collections::BTreeMap;

use anyhow::Result;
use dsconform_faults::{Nudge, Reach, Setting};
use dsconform_judge::{Evidence, Exact, REPLICAS, Replica, Sensitivity};
use dsconform_reference::{FeedForward, Tensor, Weights};
use dsconform_reports::Phase;
use dsconform_tensor::Generator;
use rayon::prelude::*;

use crate::driver::{Driver, Replicas};
use crate::forward::Forward;
use crate::lockstep::in_lockstep;
use crate::noisy_weights::NoisyWeights;
use crate::steps::{Activations, MAX_CHUNK, Step};

/// The settings whose derivatives the errors are regressed on. Shifting all positions changes no attention logit.
const TESTED: [(Setting, Reach); 5] = [
    (Setting::SoftmaxScale, Reach::Everywhere),
    (Setting::Epsilon, Reach::Everywhere),
    (Setting::RotaryBase, Reach::Everywhere),
    (Setting::Position, Reach::Decode),
    (Setting::RoutedScale, Reach::Everywhere),
];
/// The most query heads, over all its tokens, that each of a dozen passes holds at a time in a long trace.
const MOST_QUERY_HEADS: usize = 1 << 11;

/// How far each pass's stream is from the exact one, unless it is the same. Replicas count from 0, and the passes of
/// [`TESTED`] from [`REPLICAS`].
pub(crate) type Deviations = BTreeMap<usize, Tensor>;

impl Driver<'_> {
    /// The replicas of `exact`, to which this adds its sensitivities, and the deviations after the step.
    ///
    /// `deviations` are those of the step's input; there are none where the trace's own stream is followed.
    pub(crate) fn run_replicas(
        &self,
        step: &Step,
        (flow, deviations): (&Activations, &Deviations),
        evidence: &Evidence,
        (exact, exact_out): &mut (Exact, Activations),
    ) -> Result<(Vec<Replica>, Deviations)> {
        let rows = step.rows(self.tokens());
        let size = self.precision.setting_error();
        let tested = |pass: usize| TESTED.get(pass.checked_sub(REPLICAS)?);
        let matters = |pass: &usize| {
            deviations.contains_key(pass)
                || tested(*pass).is_some_and(|&(setting, _)| self.uses(step, setting))
        };
        let passes = Vec::from_iter(
            (0..self.replicas.count()).chain((REPLICAS..REPLICAS + TESTED.len()).filter(matters)),
        );
        let run = |index: usize, weights: &dyn Weights| {
            let pass = passes[index];
            let nudge = tested(pass).map(|&(setting, reach)| Nudge { setting, reach, size });
            let nudges = Vec::from_iter(self.nudge.into_iter().chain(nudge));
            let seed = self.seed.wrapping_mul(REPLICAS as u64).wrapping_add(pass as u64);
            let noisy = NoisyWeights { weights, format_error: &*self.format_error, seed };
            let noise = nudge.is_none().then_some(seed);
            let mut forward = Forward {
                nudges: &nudges,
                noisy: noise.and(Some(&noisy)),
                ..self.forward(noise.map_or(weights, |_| &noisy), noise)
            };
            if passes.len() > 1 && (self.context.is_some() || self.tokens().longest_sequence() > MAX_CHUNK) {
                let heads = self.settings.layers[0].attention.heads();
                forward.most_queries = forward.most_queries.min((MOST_QUERY_HEADS / heads).max(1));
            }
            let start = match deviations.get(&pass) {
                Some(deviation) => flow.deviated(deviation)?.gather(&rows)?,
                None => flow.gather(&rows)?,
            };
            let mut deviation = None;
            let generator = noise.map(|seed| Generator::new(seed, &format!("{step:?}")));
            let replica = self.judge(evidence).replica(exact, generator, |probe| {
                let (out, _) = forward.run(step, &rows, &start, probe)?;
                drop(start);
                if step.advances() {
                    deviation = out.deviation_from(exact_out)?;
                }
                Ok(())
            })?;
            Ok((replica, deviation))
        };
        let results: Vec<_> = match self.replicas {
            Replicas::Independent | Replicas::Single => (0..passes.len())
                .into_par_iter()
                .map(|index| run(index, self.weights))
                .collect::<Result<_>>()?,
            Replicas::Lockstep => in_lockstep(self.weights, passes.len(), run)?,
        };
        let mut replicas = Vec::new();
        let mut deviations = Deviations::new();
        for (pass, (replica, deviation)) in passes.into_iter().zip(results) {
            deviations.extend(deviation.map(|deviation| (pass, deviation)));
            match tested(pass) {
                Some((setting, _)) => {
                    exact.sensitivities.push(Sensitivity { label: setting.label(), size, change: replica })
                }
                None => replicas.push(replica),
            }
        }
        Ok((replicas, deviations))
    }

    /// Whether `setting` is to be tested in `step`.
    fn uses(&self, step: &Step, setting: Setting) -> bool {
        match (setting, step) {
            // A wrong setting shows in the sample.
            _ if self.is_picked => false,
            (_, Step::Embed) => false,
            (Setting::Epsilon, _) => true,
            (Setting::RoutedScale, &Step::FeedForward(layer)) => {
                matches!(self.settings.layers[layer].feed_forward, FeedForward::Experts(_))
            }
            (Setting::RoutedScale, _) => matches!(step, Step::Predict(_)),
            (Setting::Position, Step::Attention(_)) => self.tokens().phases.contains(&Phase::Decode),
            (Setting::Position, _) => false,
            _ => step.mixes_tokens(),
        }
    }
}
