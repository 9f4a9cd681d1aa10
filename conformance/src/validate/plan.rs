//! Which steps a validation takes, and where it starts.

use std::ops::Range;
use std::str::FromStr;

use anyhow::{Result, bail, ensure};
use dsconform_reference::blocks::mla::Form;
use dsconform_reference::{Attention, FeedForward, Model, ModelSettings};

use super::stages::Stages;
use super::steps::{Flow, Step, attention_chunks};
use super::tokens::Tokens;

/// Layers `A..B`, without `B`. Either end may be left out; `A..=B` and `A` work too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct LayerRange {
    start: usize,
    end: Option<usize>,
}

impl FromStr for LayerRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = |text: &str| text.parse::<u32>().ok().map(|number| number as usize);
        let range = || match text.split_once("..") {
            None => Some(Self { start: number(text)?, end: Some(number(text)? + 1) }),
            Some((start, end)) => Some(Self {
                start: if start.is_empty() { 0 } else { number(start)? },
                end: match end.strip_prefix('=') {
                    Some(last) => Some(number(last)? + 1),
                    None if end.is_empty() => None,
                    None => Some(number(end)?),
                },
            }),
        };
        range().filter(|range| range.end.is_none_or(|end| end > range.start)).ok_or_else(|| {
            format!("`{text}` is not a range of layers: write A..B for the layers from A up to but not including B")
        })
    }
}

impl From<LayerRange> for Range<usize> {
    fn from(LayerRange { start, end }: LayerRange) -> Self {
        start..end.unwrap_or(usize::MAX)
    }
}

impl LayerRange {
    /// An end past the last layer is cut, so that the jobs of an array can all be as wide.
    pub(super) fn within(self, settings: &ModelSettings) -> Result<Range<usize>> {
        let count = settings.layers.len();
        ensure!(self.start < count, "there is no layer {}: the checkpoint has {count} layers", self.start);
        Ok(self.start..self.end.unwrap_or(count).min(count))
    }
}

/// The steps of `layers`, with the embedding if they include the first and the head if the last.
pub(super) fn steps(
    settings: &ModelSettings,
    stages: &Stages,
    tokens: &Tokens,
    layers: &Range<usize>,
    has_ids: bool,
) -> Vec<Step> {
    let mut steps = Vec::from_iter((layers.start == 0 && has_ids).then_some(Step::Embed));
    steps.extend(Step::of_layers(layers.clone()));
    if layers.end == settings.layers.len() {
        let is_recorded = |step: &Step| stages.names().any(|name| step.owns(name));
        steps.extend(stages.head_steps().into_iter().filter(is_recorded));
        let can_predict = has_ids && !settings.prediction_layers.is_empty() && tokens.longest_sequence() > 1;
        steps.extend(Some(Step::Predict).filter(|step| can_predict && is_recorded(step)));
    }
    steps
}

/// The input of the first layer of `layers`, unless the embedding step makes it.
pub(super) fn start(
    model: Model,
    stages: &Stages,
    tokens: &Tokens,
    layers: &Range<usize>,
    has_ids: bool,
) -> Result<Flow> {
    let is_hashed = |&layer: &usize| matches!(&model.settings.layers[layer].feed_forward, FeedForward::Experts(moe) if moe.hashed);
    if let Some(layer) = layers.clone().find(is_hashed).filter(|_| !has_ids) {
        bail!("layer {layer} routes by token id, and there are no `input_ids`");
    }
    match layers.start.checked_sub(1).map(|previous| format!("layers.{previous}.out")) {
        Some(name) if stages.has(&name) => stages.flow(&name),
        Some(name) => bail!("to start at layer {}, the trace needs `{name}`", layers.start),
        None if has_ids => Ok(Flow::empty(tokens.len())?),
        None => Ok(Flow { stream: model.to_stream(stages.flow("embed")?.stream)?, selection: None }),
    }
}

/// Expanding the whole cache again for every chunk would cost far more memory than absorbing.
pub(crate) fn absorb_if_chunked(settings: &mut ModelSettings, tokens: &Tokens) {
    for layer in settings.all_layers_mut() {
        let is_chunked = attention_chunks(&layer.attention, 0..tokens.longest_sequence()).len() > 1;
        if let (Attention::Latent(mla), true) = (&mut layer.attention, is_chunked) {
            mla.form = Form::Absorbed;
        }
    }
}
