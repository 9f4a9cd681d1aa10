//! Laws of whole models, compared on their logits.

use anyhow::Result;
use dsconform_checkpoint::{Recipe, SeededWeights};
use dsconform_reference::blocks::mla::Form;
use dsconform_reference::blocks::norm::learned_norm;
use dsconform_reference::blocks::overflow::OverflowScaling;
use dsconform_reference::{Attention, Chunk, Hook, Model, ModelSettings, Point, Probe, Scope, State, Tensor};
use dsconform_tensor::Generator;

use super::agree;
use crate::Outcome;

/// Seeded weights and tokens for a model.
struct Sample {
    weights: SeededWeights,
    tokens: Vec<usize>,
}

impl Sample {
    fn new(settings: &ModelSettings, tokens: usize, seed: u64) -> Result<Self> {
        let mut generator = Generator::new(seed, "tokens");
        let tokens = (0..tokens).map(|_| generator.below(settings.vocabulary)).collect();
        Ok(Self { weights: SeededWeights::new(settings, &Recipe::exposing(seed))?, tokens })
    }

    /// The logits of all tokens, fed in chunks of these lengths.
    fn logits(&self, settings: &ModelSettings, lengths: &[usize], probe: &Probe) -> Result<Tensor> {
        let (model, mut state) = (Model { settings, weights: &self.weights }, State::default());
        let (mut start, mut logits) = (0, Vec::new());
        for length in lengths {
            logits.push(
                model
                    .forward(&Chunk::at(start, &self.tokens[start..start + length]), &mut state, probe)?
                    .logits,
            );
            start += length;
        }
        Ok(Tensor::cat(&logits, 0)?)
    }

    fn prefill(&self, settings: &ModelSettings) -> Result<Tensor> {
        self.logits(settings, &[self.tokens.len()], &Probe::default())
    }
}

/// Absorbed MLA equals expanded MLA.
pub fn absorbed_equals_expanded(settings: &ModelSettings, tokens: usize, seed: u64) -> Result<Outcome> {
    let sample = Sample::new(settings, tokens, seed)?;
    let in_form = |form| {
        let mut settings = settings.clone();
        for layer in settings.all_layers_mut() {
            if let Attention::Latent(mla) = &mut layer.attention {
                mla.form = form;
            }
        }
        sample.prefill(&settings)
    };
    agree("logits", &in_form(Form::Expanded)?, &in_form(Form::Absorbed)?)
}

/// Feeding a sequence in chunks of any lengths, through the caches, equals one prefill.
pub fn chunks_equal_prefill(settings: &ModelSettings, lengths: &[usize], seed: u64) -> Result<Outcome> {
    let sample = Sample::new(settings, lengths.iter().sum(), seed)?;
    agree("logits", &sample.prefill(settings)?, &sample.logits(settings, lengths, &Probe::default())?)
}

/// Storing the stream divided by `factor` equals the plain model with `factor² · ε` in each norm but the first.
pub fn scaling_changes_epsilon(
    settings: &ModelSettings,
    factor: f64,
    tokens: usize,
    seed: u64,
) -> Result<Outcome> {
    struct FirstNorm(Tensor);

    impl Hook for FirstNorm {
        fn value(&self, point: Point<'_>, value: Tensor) -> dsconform_reference::Result<Tensor> {
            Ok(if point.name == "layers.0.attn_in" { self.0.clone() } else { value })
        }
    }

    let sample = Sample::new(settings, tokens, seed)?;
    let at = Scope::new(&sample.weights, &Probe::default());
    let first =
        learned_norm(&at, "layers.0.attn_norm", &at.look_up("embed", &sample.tokens)?, settings.epsilon)?;
    let plain = ModelSettings { epsilon: factor * factor * settings.epsilon, ..settings.clone() };
    let scaled = ModelSettings { overflow_scaling: OverflowScaling(factor), ..settings.clone() };
    agree(
        "logits",
        &sample.logits(&plain, &[tokens], &Probe::new(&FirstNorm(first)))?,
        &sample.prefill(&scaled)?,
    )
}
