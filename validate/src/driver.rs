//! What stays fixed while a model is judged against a trace, and the two kinds of pass over a step.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use dsconform_faults::{Fault, Seen};
use dsconform_golden::TraceFile;
use dsconform_judge::{Chooser, Evidence, Exact, Judge, Precision, REPLICAS, Replica};
use dsconform_reference::blocks::mla::Form;
use dsconform_reference::math::narrow;
use dsconform_reference::stage::Kind;
use dsconform_reference::{Model, ModelSettings, Tensor, Weights};
use dsconform_tensor::Generator;
use rayon::prelude::*;

use crate::forward::Forward;
use crate::lockstep::in_lockstep;
use crate::noisy_weights::{FormatError, NoisyWeights};
use crate::stages::Stages;
use crate::steps::{Activations, Step};
use crate::tokens::Tokens;
use crate::{Engine, LayerRange, plan};

/// From this hidden size on, rows are so wide that half the replicas estimate σ as well.
const WIDE_MODEL: usize = 1024;

/// How many noisy replicas set the budgets, and how they reach the weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Replicas {
    /// Sixteen that each read the weights. A small matrix is read again sooner than threads can meet at it.
    Independent,
    /// Eight that meet at each matrix, so that it is read once. Every model of a published size runs so.
    Lockstep,
}

impl Replicas {
    /// Goldens and faults are of small models, and are judged in both ways.
    pub const BOTH: [Self; 2] = [Self::Lockstep, Self::Independent];

    /// The number of replicas.
    pub fn count(self) -> usize {
        if self == Self::Lockstep { REPLICAS / 2 } else { REPLICAS }
    }
}

/// A trace, and the model that its engine should have computed.
#[derive(Clone)]
pub struct Driver<'a> {
    /// The config's settings under the engine's profile.
    pub settings: ModelSettings,
    /// Where the engine may round.
    pub precision: Precision,
    /// By default, what suits the model's width.
    pub replicas: Replicas,
    /// Seeds the replicas' noise.
    pub seed: u64,
    pub(crate) weights: &'a dyn Weights,
    pub(crate) format_error: &'a (dyn Fn(&str) -> FormatError + Sync),
    pub(crate) stages: Arc<Stages<'a>>,
    pub(crate) layers: Range<usize>,
    pub(crate) steps: Vec<Step>,
    /// The input of the first step.
    pub(crate) start: Activations,
    /// A fault to inject. Its edits of the settings are made already.
    pub(crate) fault: Option<&'static Fault>,
    /// See [`Forward::follows_calls`].
    pub(crate) follows_calls: bool,
}

impl<'a> Driver<'a> {
    /// Plans the steps that reach the stages of `layers` in `file`, for the `model` as its checkpoint stores it.
    pub fn new(
        file: &'a TraceFile,
        engine: &Engine,
        model: &ModelSettings,
        weights: &'a dyn Weights,
        layers: LayerRange,
    ) -> Result<Self> {
        let mut settings = engine.adapt(model);
        let layers = layers.within(&settings)?;
        let stages = Stages::new(file, &settings)?;
        plan::absorb_if_chunked(&mut settings, &stages.tokens);
        let mut steps = plan::steps(&settings, &stages, &layers);
        // Nothing vouches for the steps after the last recorded stage.
        let last = steps.iter().rposition(|step| stages.names().any(|name| step.owns(name)));
        steps.truncate(last.map_or(0, |last| last + 1));
        ensure!(!steps.is_empty(), "there is no stage to judge in layers {layers:?}");
        Ok(Self {
            start: plan::start(Model { settings: &settings, weights }, &stages, &layers)?,
            precision: Precision::of_engine(engine.profile, settings.family, engine.dtype),
            replicas: if settings.hidden < WIDE_MODEL { Replicas::Independent } else { Replicas::Lockstep },
            seed: 0,
            settings,
            weights,
            format_error: &|_| FormatError::default(),
            stages: Arc::new(stages),
            layers,
            steps,
            fault: None,
            follows_calls: false,
        })
    }

    /// The same with `fault` injected into the reference.
    pub fn with_fault(&self, fault: &'static Fault) -> Self {
        let faulty =
            Self { settings: fault.edited_model(&self.settings), fault: Some(fault), ..self.clone() };
        if fault.depends_on_calls { faulty.in_engine_calls() } else { faulty }
    }

    /// The same, with attention cut into the engine's own forward calls.
    pub(crate) fn in_engine_calls(mut self) -> Self {
        let calls = (0..self.tokens().len()).filter(|&token| self.tokens().starts_call(token)).count();
        // Each call would expand the earlier tokens' keys and values again, and the trace holds them once.
        if calls > self.tokens().sequences.len()
            && self.stages.names().any(|name| Kind::of(name) == Kind::ExpandedKv)
        {
            self.settings.latent_attention_mut().for_each(|mla| mla.form = Form::Absorbed);
        }
        Self { follows_calls: true, ..self }
    }

    pub(crate) fn tokens(&self) -> &Tokens {
        &self.stages.tokens
    }

    pub(crate) fn judge<'e>(&'e self, evidence: &'e Evidence) -> Judge<'e> {
        Judge { evidence, precision: &self.precision }
    }

    fn forward<'f>(&'f self, weights: &'f dyn Weights) -> Forward<'f> {
        Forward {
            model: Model { settings: &self.settings, weights },
            tokens: self.tokens(),
            fault: self.fault.map(|fault| (fault, self.precision.dtype)),
            follows_calls: self.follows_calls,
        }
    }

    /// The exact pass over `rows`, which `flow` and `evidence` have one row each for.
    pub(crate) fn exact(
        &self,
        step: &Step,
        rows: &[usize],
        flow: &Activations,
        evidence: &Evidence,
        chooser: Chooser,
    ) -> Result<(Exact, Activations)> {
        self.watched_exact(step, rows, flow, evidence, chooser).map(|(exact, out, _)| (exact, out))
    }

    /// The same, with what an injected fault saw.
    pub(crate) fn watched_exact(
        &self,
        step: &Step,
        rows: &[usize],
        flow: &Activations,
        evidence: &Evidence,
        chooser: Chooser,
    ) -> Result<(Exact, Activations, Seen)> {
        let mut out = None;
        let expert_scale = matches!(step, Step::FeedForward(_)).then_some(self.settings.overflow_scaling.0);
        let exact = self.judge(evidence).exact(chooser, expert_scale, |probe| {
            self.forward(self.weights).run(step, rows, flow, probe).map(|result| out = Some(result))
        })?;
        let (out, seen) = out.context("the step gave no result")?;
        Ok((exact, out, seen))
    }

    /// The replicas of `exact`, and how far each one's stream ends from `exact_out`.
    ///
    /// `deviations` are the same for the step's input; there are none where the trace's own stream is followed.
    pub(crate) fn run_replicas(
        &self,
        step: &Step,
        (flow, deviations): (&Activations, &[Tensor]),
        evidence: &Evidence,
        (exact, exact_out): &(Exact, Activations),
    ) -> Result<(Vec<Replica>, Vec<Tensor>)> {
        let rows = step.rows(self.tokens());
        let run = |index: usize, weights: &dyn Weights| {
            let seed = self.seed.wrapping_mul(REPLICAS as u64).wrapping_add(index as u64);
            let weights = NoisyWeights { weights, format_error: self.format_error, seed };
            let mut start = flow.clone();
            if let Some(deviation) = deviations.get(index) {
                start.stream = (&flow.stream + deviation.to_dtype(flow.stream.dtype())?)?;
            }
            let start = start.gather(&rows)?;
            let mut deviation = None;
            let generator = Generator::new(seed, &format!("{step:?}"));
            let replica = self.judge(evidence).replica(exact, generator, |probe| {
                let (out, _) = self.forward(&weights).run(step, &rows, &start, probe)?;
                drop(start);
                if step.advances() {
                    deviation = Some(narrow(&(out.stream - &exact_out.stream)?)?);
                }
                Ok(())
            })?;
            Ok((replica, deviation))
        };
        let count = self.replicas.count();
        let results: Vec<_> = match self.replicas {
            Replicas::Independent => {
                (0..count).into_par_iter().map(|index| run(index, self.weights)).collect::<Result<_>>()?
            }
            Replicas::Lockstep => in_lockstep(self.weights, count, run)?,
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
