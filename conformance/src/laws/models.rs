//! Laws of whole models, which compare their logits and those of their MTP modules.

use anyhow::Result;
use dsconform_reference::blocks::mla::Form;
use dsconform_reference::blocks::overflow::OverflowScaling;
use dsconform_reference::{State, Tensor};

use super::{Subject, agree};
use crate::Outcome;

/// Absorbed MLA equals expanded MLA.
pub fn absorbed_equals_expanded(subject: &Subject) -> Result<Outcome> {
    let mut absorbed = subject.clone();
    absorbed.settings.latent_attention_mut().for_each(|mla| mla.form = Form::Absorbed);
    agree("logits", &subject.prefill()?, &absorbed.prefill()?)
}

/// Chunked prefill and decode through the KV caches, with chunks of any `lengths`, equal one prefill.
pub fn chunks_equal_prefill(subject: &Subject, lengths: &[usize]) -> Result<Outcome> {
    let mut state = State::default();
    let recorder = subject.recorder();
    let steps = subject
        .chunks(lengths)
        .into_iter()
        .map(|(start, length)| subject.step(start, length, &mut state, &recorder));
    agree("logits", &subject.prefill()?, &Tensor::cat(&steps.collect::<Result<Vec<_>>>()?, 0)?)
}

/// Replacing the tokens after the first `kept` does not change the logits of those first tokens.
pub fn later_tokens_change_nothing(subject: &Subject, kept: usize) -> Result<Outcome> {
    let leading = |subject: &Subject| anyhow::Ok(subject.prefill()?.narrow(0, 0, kept)?);
    agree("logits", &leading(subject)?, &leading(&subject.diverging_at(kept))?)
}

/// A sequence is unaffected by one that ran before it, and by one that shares its first `shared` tokens as a prefix.
pub fn sequences_are_independent(subject: &Subject, shared: usize) -> Result<Outcome> {
    let alone = subject.prefill()?;
    let recorder = subject.recorder();
    let rest = subject.tokens.len() - shared;
    subject.diverging_at(0).prefill()?;
    let mut state = State::default();
    let prefix = subject.step(0, shared, &mut state, &recorder)?;
    subject.diverging_at(shared).step(shared, rest, &mut state.clone(), &recorder)?;
    agree("logits", &alone, &Tensor::cat(&[prefix, subject.step(shared, rest, &mut state, &recorder)?], 0)?)
}

/// Starting a sequence `shift` positions later changes no logit, unless the model has llama-4 scaling.
pub fn positions_are_relative(subject: &Subject, shift: usize) -> Result<Outcome> {
    // MTP modules treat position 0 specially.
    let starting_at = |first_position| subject.starting_at(first_position).prefill();
    agree("logits", &starting_at(1)?, &starting_at(1 + shift)?)
}

/// Storing the stream divided by `factor` equals the plain model with `factor² · ε` in each norm but the first.
pub fn scaling_changes_epsilon(subject: &Subject, factor: f64) -> Result<Outcome> {
    const FIRST_NORM: &str = "layers.0.attn_in";
    let mut plain = subject.clone();
    plain.settings.prediction_layers.clear();
    let mut scaled = plain.clone();
    scaled.settings.overflow_scaling = OverflowScaling(factor);

    let mut recorder = subject.recorder();
    plain.prefill_through(&recorder)?;
    recorder.imposed.extend(recorder.values.get_mut().remove_entry(FIRST_NORM));
    plain.settings.epsilon *= factor * factor;
    agree("logits", &plain.prefill_through(&recorder)?, &scaled.prefill()?)
}
