//! Which steps a validation takes, and where it starts.

use std::ops::Range;

use anyhow::{Result, bail};
use dsconform_reference::blocks::mla::Form;
use dsconform_reference::{Model, ModelSettings, Tensor};

use crate::stages::Stages;
use crate::steps::{MAX_CHUNK, Step};
use crate::tokens::Tokens;

/// The most draft steps that are judged or recorded.
pub(crate) const MAX_DRAFT_STEPS: usize = 64;

/// The steps of `layers`, with the embedding if they include the first and the head if the last.
pub(crate) fn steps(settings: &ModelSettings, stages: &Stages, layers: &Range<usize>) -> Vec<Step> {
    let tokens = &stages.tokens;
    let mut steps = Vec::from_iter((layers.start == 0 && tokens.has_ids).then_some(Step::Embed));
    steps.extend(Step::of_layers(layers.clone()));
    if layers.end == settings.layers.len() {
        let is_recorded = |step: &Step| stages.names().any(|name| step.owns(name));
        steps.extend(stages.head_steps().into_iter().filter(is_recorded));
        if tokens.has_ids && !settings.prediction_layers.is_empty() {
            let depths = 0..tokens.longest_sequence().saturating_sub(1).min(MAX_DRAFT_STEPS);
            steps.extend(depths.map(Step::Predict).filter(is_recorded));
        }
    }
    steps
}

/// Checks that the trace has what the first of `layers` starts from.
pub(crate) fn check_start(settings: &ModelSettings, stages: &Stages, layers: &Range<usize>) -> Result<()> {
    let reader = layers.clone().find_map(|layer| Some((layer, settings.layers[layer].use_of_token_ids()?)));
    if let Some((layer, verb)) = reader.filter(|_| !stages.tokens.has_ids) {
        bail!("layer {layer} {verb} by token id, and there are no `input_ids`");
    }
    let (start, earlier) = (layers.start, settings.independent_layer(layers.start));
    if earlier != start {
        bail!(
            "from layer {start} on, the model shares the KV entries or the top-k of layer {earlier}, so start there"
        );
    }
    match missing_input(settings, stages, start) {
        Some(name) => bail!("to start at layer {start}, the trace needs `{name}`"),
        None => Ok(()),
    }
}

/// The stages that hold the stream ahead of `layer`. The first layer needs none.
fn recorded_input(settings: &ModelSettings, layer: usize) -> Vec<String> {
    settings
        .stream_stages()
        .iter()
        .filter_map(|leaf| Some(format!("layers.{}.{leaf}", layer.checked_sub(1)?)))
        .collect()
}

/// The first of those that the trace lacks.
pub(crate) fn missing_input(settings: &ModelSettings, stages: &Stages, layer: usize) -> Option<String> {
    recorded_input(settings, layer).into_iter().find(|name| !stages.has(name))
}

/// The stream of `tokens` ahead of `layer`, unless the embedding step makes it.
pub(crate) fn stream_before(
    model: Model,
    stages: &Stages,
    layer: usize,
    tokens: Range<usize>,
) -> Result<Option<Tensor>> {
    let read = |name: &str| stages.read(name, tokens.clone());
    let recorded =
        recorded_input(model.settings, layer).iter().map(|name| read(name)).collect::<Result<Vec<_>>>()?;
    Ok(match recorded[..] {
        [] if stages.tokens.has_ids => None,
        [] => Some(model.to_stream(read("embed")?)?),
        _ => Some(model.joined_stream(&recorded)?),
    })
}

/// Expanding the whole KV cache again for every chunk would cost far more memory than absorbing.
pub(crate) fn absorb_if_chunked(settings: &mut ModelSettings, tokens: &Tokens) {
    if tokens.longest_sequence() > MAX_CHUNK {
        settings.latent_attention_mut().for_each(|mla| mla.form = Form::Absorbed);
    }
}
