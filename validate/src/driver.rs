//! What stays fixed while a model is judged against a trace, and the exact pass over a step.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use dsconform_faults::{Fault, Nudge, Seen};
use dsconform_golden::TraceFile;
use dsconform_judge::{Chooser, Evidence, Exact, Judge, Precision, REPLICAS};
use dsconform_reference::blocks::mla::Form;
use dsconform_reference::stage::Kind;
use dsconform_reference::{Model, ModelSettings, Weights};

use crate::context::{Context, KeptCaches};
use crate::forward::{Forward, Surroundings};
use crate::noisy_weights::FormatError;
use crate::stages::Stages;
use crate::steps::{Activations, Step};
use crate::tokens::Tokens;
use crate::{Engine, LayerRange, plan};

/// From this hidden size on, rows are so wide that half the replicas estimate σ as well.
const WIDE_MODEL: usize = 1024;
/// The tokens of a long trace that have replicas at a time.
const SAMPLE: usize = 64;
const SMALL_SAMPLE: usize = 8;

/// How many noisy replicas set the budgets, and how they reach the weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Replicas {
    /// Sixteen that each read the weights. A small matrix is read again sooner than threads can meet at it.
    Independent,
    /// Eight that meet at each matrix, so that it is read once. Every model of a published size runs so.
    Lockstep,
    /// One, which screens the tokens of a long trace and decides no verdict.
    Single,
}

impl Replicas {
    /// Goldens and faults are of small models, and are judged in both ways.
    pub const BOTH: [Self; 2] = [Self::Lockstep, Self::Independent];

    /// The number of replicas.
    pub fn count(self) -> usize {
        match self {
            Self::Independent => REPLICAS,
            Self::Lockstep => REPLICAS / 2,
            Self::Single => 1,
        }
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
    pub(crate) replicas: Replicas,
    /// In a trace of over four times this many tokens, only this many have replicas at a time. See `sampling.rs`.
    pub(crate) sample: usize,
    /// Seeds the replicas' noise.
    pub seed: u64,
    pub(crate) weights: &'a dyn Weights,
    pub(crate) format_error: Arc<dyn Fn(&str) -> FormatError + Send + Sync + 'a>,
    pub(crate) stages: Arc<Stages<'a>>,
    pub(crate) layers: Range<usize>,
    pub(crate) steps: Vec<Step>,
    /// The rest of the trace, if `stages` has only some of its tokens.
    pub(crate) context: Option<Arc<Context<'a>>>,
    /// Whether those tokens were picked for their large errors, and so are not typical of the trace.
    pub(crate) is_picked: bool,
    /// A fault to inject. Its edits of the settings are made already.
    pub(crate) fault: Option<&'static Fault>,
    /// A change of a setting, for diagnosis.
    pub(crate) nudge: Option<Nudge>,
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
        plan::check_start(&settings, &stages, &layers)?;
        Ok(Self {
            precision: engine.precision(settings.family),
            sample: SAMPLE,
            context: None,
            is_picked: false,
            nudge: None,
            replicas: if settings.hidden < WIDE_MODEL { Replicas::Independent } else { Replicas::Lockstep },
            seed: 0,
            settings,
            weights,
            format_error: Arc::new(|_| FormatError::default()),
            stages: Arc::new(stages),
            layers,
            steps,
            fault: None,
            follows_calls: false,
        })
    }

    /// The same in one of the two ways in which goldens and faults are judged. Their traces are short, so for
    /// [`Replicas::Lockstep`] the sample shrinks until they are judged as long ones are.
    pub fn judged_with(self, replicas: Replicas) -> Self {
        let sample = if replicas == Replicas::Lockstep { SMALL_SAMPLE } else { self.sample };
        Self { replicas, sample, ..self }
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

    /// The input of the first step.
    pub(crate) fn start(&self) -> Result<Activations> {
        let model = Model { settings: &self.settings, weights: self.weights };
        Ok(match plan::stream_before(model, &self.stages, self.layers.start, 0..self.tokens().len())? {
            Some(stream) => Activations::of(stream),
            None => Activations::empty(self.tokens().len())?,
        })
    }

    /// The same for `steps` alone. The trace must hold their input.
    pub(crate) fn of_steps(&self, steps: &[Step]) -> Self {
        let first = steps.first().and_then(Step::layer);
        let start = first.unwrap_or(if steps.contains(&Step::Embed) { 0 } else { self.layers.end });
        Self { steps: steps.to_vec(), layers: start..self.layers.end, ..self.clone() }
    }

    /// The same for these `tokens` alone, which are in order. The trace must hold the input of each layer.
    pub(crate) fn of_tokens(&self, tokens: &[usize], kept: Option<Arc<KeptCaches>>) -> Self {
        let stages = self.stages.subset(tokens);
        let mut steps = Vec::from_iter(self.steps.iter().filter(|step| step.advances()).cloned());
        if self.steps.iter().any(|step| matches!(step, Step::Head(_))) {
            steps.extend(stages.head_steps());
        }
        let context = Context { whole: self.stages.clone(), tokens: tokens.to_vec(), kept };
        let mut part = Self { stages: stages.into(), steps, context: Some(context.into()), ..self.clone() };
        part.settings.latent_attention_mut().for_each(|mla| mla.form = Form::Absorbed);
        Self { replicas: Replicas::Lockstep, ..part }
    }

    pub(crate) fn tokens(&self) -> &Tokens {
        &self.stages.tokens
    }

    pub(crate) fn judge<'e>(&'e self, evidence: &'e Evidence) -> Judge<'e> {
        Judge { evidence, precision: &self.precision }
    }

    /// A pass through `weights`. A replica gives the seed of its `noise`.
    pub(crate) fn forward<'f>(&'f self, weights: &'f dyn Weights, noise: Option<u64>) -> Forward<'f> {
        let around = |context| Surroundings { context, precision: &self.precision, noise };
        Forward {
            nudges: self.nudge.as_slice(),
            surroundings: self.context.as_deref().map(around),
            fault: self.fault.map(|fault| (fault, self.precision.dtype)),
            follows_calls: self.follows_calls,
            ..Forward::new(Model { settings: &self.settings, weights }, self.tokens())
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
            self.forward(self.weights, None).run(step, rows, flow, probe).map(|result| out = Some(result))
        })?;
        let (out, seen) = out.context("the step gave no result")?;
        Ok((exact, out, seen))
    }
}
