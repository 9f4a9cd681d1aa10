//! Which steps a validation takes, and where it starts.

use std::ops::Range;

use anyhow::{Result, bail};
use dsconform_reference::blocks::mla::Form;
use dsconform_reference::{Attention, FeedForward, Model, ModelSettings};

use crate::forward::queries_in_chunk;
use crate::stages::Stages;
use crate::steps::{Activations, Step};
use crate::tokens::Tokens;

/// The steps of `layers`, with the embedding if they include the first and the head if the last.
pub(crate) fn steps(settings: &ModelSettings, stages: &Stages, layers: &Range<usize>) -> Vec<Step> {
    let tokens = &stages.tokens;
    let mut steps = Vec::from_iter((layers.start == 0 && tokens.has_ids).then_some(Step::Embed));
    steps.extend(Step::of_layers(layers.clone()));
    if layers.end == settings.layers.len() {
        let is_recorded = |step: &Step| stages.names().any(|name| step.owns(name));
        steps.extend(stages.head_steps().into_iter().filter(is_recorded));
        let can_predict =
            tokens.has_ids && !settings.prediction_layers.is_empty() && tokens.longest_sequence() > 1;
        steps.extend(Some(Step::Predict).filter(|step| can_predict && is_recorded(step)));
    }
    steps
}

/// The input of the first layer of `layers`, unless the embedding step makes it.
pub(crate) fn start(model: Model, stages: &Stages, layers: &Range<usize>) -> Result<Activations> {
    let tokens = &stages.tokens;
    let is_hashed = |&layer: &usize| matches!(&model.settings.layers[layer].feed_forward, FeedForward::Experts(moe) if moe.hashed);
    if let Some(layer) = layers.clone().find(is_hashed).filter(|_| !tokens.has_ids) {
        bail!("layer {layer} routes by token id, and there are no `input_ids`");
    }
    match layers.start.checked_sub(1).map(|previous| format!("layers.{previous}.out")) {
        Some(name) if stages.has(&name) => stages.flow(&name),
        Some(name) => bail!("to start at layer {}, the trace needs `{name}`", layers.start),
        None if tokens.has_ids => Ok(Activations::empty(tokens.len())?),
        None => Ok(Activations { stream: model.to_stream(stages.flow("embed")?.stream)?, selection: None }),
    }
}

/// Expanding the whole KV cache again for every chunk would cost far more memory than absorbing.
pub(crate) fn absorb_if_chunked(settings: &mut ModelSettings, tokens: &Tokens) {
    let longest = tokens.longest_sequence();
    for layer in settings.all_layers_mut() {
        let is_chunked = queries_in_chunk(&layer.attention, 0..longest, 0) < longest;
        if let (Attention::Latent(mla), true) = (&mut layer.attention, is_chunked) {
            mla.form = Form::Absorbed;
        }
    }
}
