//! Which steps a validation takes, and where it starts.

use std::ops::Range;

use anyhow::{Result, bail};
use dsconform_reference::blocks::mla::Form;
use dsconform_reference::{FeedForward, Model, ModelSettings, Tensor};

use crate::stages::Stages;
use crate::steps::{MAX_CHUNK, Step};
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

/// Checks that the trace has what the first of `layers` starts from.
pub(crate) fn check_start(settings: &ModelSettings, stages: &Stages, layers: &Range<usize>) -> Result<()> {
    let is_hashed = |&layer: &usize| matches!(&settings.layers[layer].feed_forward, FeedForward::Experts(moe) if moe.hashed);
    if let Some(layer) = layers.clone().find(is_hashed).filter(|_| !stages.tokens.has_ids) {
        bail!("layer {layer} routes by token id, and there are no `input_ids`");
    }
    match recorded_input(layers.start) {
        Some(name) if !stages.has(&name) => {
            bail!("to start at layer {}, the trace needs `{name}`", layers.start)
        }
        _ => Ok(()),
    }
}

/// The stage that holds the stream ahead of `layer`, for all but the first.
pub(crate) fn recorded_input(layer: usize) -> Option<String> {
    layer.checked_sub(1).map(|previous| format!("layers.{previous}.out"))
}

/// The stream of `tokens` ahead of `layer`, unless the embedding step makes it.
pub(crate) fn stream_before(
    model: Model,
    stages: &Stages,
    layer: usize,
    tokens: Range<usize>,
) -> Result<Option<Tensor>> {
    Ok(match recorded_input(layer) {
        Some(name) => Some(stages.read(&name, tokens)?),
        None if stages.tokens.has_ids => None,
        None => Some(model.to_stream(stages.read("embed", tokens)?)?),
    })
}

/// Expanding the whole KV cache again for every chunk would cost far more memory than absorbing.
pub(crate) fn absorb_if_chunked(settings: &mut ModelSettings, tokens: &Tokens) {
    if tokens.longest_sequence() > MAX_CHUNK {
        settings.latent_attention_mut().for_each(|mla| mla.form = Form::Absorbed);
    }
}
