//! A model cut into steps that each fit in memory, and how to run one.

use std::ops::Range;

use dsconform_reference::blocks::softmax::softmax;
use dsconform_reference::{Attention, LayerState, Model, Output, Probe, Result, State, Tensor};
use serde::{Deserialize, Serialize};

use super::stages::TOP_LOG_PROBABILITIES;
use super::tokens::Tokens;

/// The most attention logits that one pass holds at a time, whatever the number of tokens.
const MAX_ATTENTION_LOGITS: usize = 1 << 22;
/// The most for each head. A model with few heads is small, and loses little by reading its weights more often.
const MAX_HEAD_LOGITS: usize = 1 << 17;
/// The most tokens in one call of a block.
const MAX_CHUNK: usize = 256;

/// The keys that an indexer chose for each token.
pub(crate) type Selection = Option<Vec<Vec<usize>>>;

/// A part of the model.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Step {
    Embed,
    Attention(usize),
    FeedForward(usize),
    /// The head, for these tokens: logits are too wide to hold for all.
    Head(Vec<usize>),
    /// The first prediction module.
    Predict,
}

/// What flows from step to step.
#[derive(Clone)]
pub(crate) struct Flow {
    /// One row for each token that the step runs on; after a head, its logits.
    pub(crate) stream: Tensor,
    pub(crate) selection: Selection,
}

impl Step {
    /// Both halves of each of `layers`.
    pub(crate) fn of_layers(layers: Range<usize>) -> impl Iterator<Item = Self> {
        layers.flat_map(|layer| [Self::Attention(layer), Self::FeedForward(layer)])
    }

    pub(crate) fn layer(&self) -> Option<usize> {
        match *self {
            Self::Attention(layer) | Self::FeedForward(layer) => Some(layer),
            _ => None,
        }
    }

    /// Whether a token's result depends on other tokens.
    pub(super) fn mixes_tokens(&self) -> bool {
        matches!(self, Self::Attention(_) | Self::Predict)
    }

    /// Whether the steps after this one go on from its result.
    pub(crate) fn advances(&self) -> bool {
        !matches!(self, Self::Head(_) | Self::Predict)
    }

    /// Whether this step computes the stage `name`.
    pub(super) fn owns(&self, name: &str) -> bool {
        let starts = |name: &str, starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
        let in_layer = |layer: usize| name.strip_prefix(&format!("layers.{layer}."));
        let is_attention = |leaf| starts(leaf, &["attn", "rope.", "indexer.", "mid"]);
        match *self {
            Self::Embed => name == "embed",
            Self::Attention(layer) => in_layer(layer).is_some_and(is_attention),
            Self::FeedForward(layer) => in_layer(layer).is_some_and(|leaf| !is_attention(leaf)),
            Self::Head(_) => {
                ["final_norm", "logits", "log_probabilities", TOP_LOG_PROBABILITIES].contains(&name)
                    || starts(name, &["head_hc."])
            }
            Self::Predict => starts(name, &["mtp.0."]),
        }
    }

    /// The tokens that its stages have rows for.
    pub(crate) fn rows(&self, tokens: &Tokens) -> Vec<usize> {
        match self {
            Self::Head(rows) => rows.clone(),
            Self::Predict => tokens.all_but_last(),
            _ => (0..tokens.len()).collect(),
        }
    }

    /// Runs the step on `rows`, which `flow` has one row each for. A step that mixes tokens needs its own [`Self::rows`].
    pub(crate) fn run(
        &self,
        model: Model,
        tokens: &Tokens,
        rows: &[usize],
        flow: &Flow,
        probe: &Probe,
    ) -> Result<Flow> {
        let ids = Vec::from_iter(rows.iter().map(|&row| tokens.ids[row]));
        let stream = match *self {
            Self::Embed => model.embed(&ids, probe)?,
            Self::Attention(layer) => return attention(model, layer, tokens, flow, probe),
            Self::FeedForward(layer) => {
                let chunk = |(index, ids): (usize, &[usize])| {
                    model.feed_forward(
                        layer,
                        &flow.stream.narrow(0, index * MAX_CHUNK, ids.len())?,
                        ids,
                        probe,
                    )
                };
                Tensor::cat(&ids.chunks(MAX_CHUNK).enumerate().map(chunk).collect::<Result<Vec<_>>>()?, 0)?
            }
            Self::Head(_) => {
                let logits = model.head(flow.stream.clone(), probe)?.logits;
                let lse = softmax(&probe.enter("vocabulary").wide(), &logits, None)?.lse;
                let all = probe.add("log_probabilities", &logits, &lse.neg()?)?;
                let top_ids =
                    rows.iter().filter_map(|row| tokens.top_ids.get(row)).flatten().map(|&id| id as u32);
                if !tokens.top_ids.is_empty() {
                    let top_ids = Tensor::from_iter(top_ids, all.device())?.reshape((rows.len(), ()))?;
                    probe.given(TOP_LOG_PROBABILITIES, all.contiguous()?.gather(&top_ids, 1)?)?;
                }
                logits
            }
            Self::Predict => predict(model, tokens, &flow.stream, probe)?,
        };
        Ok(Flow { stream, selection: flow.selection.clone() })
    }
}

/// Cuts a sequence into chunks that shorten as the keys grow.
pub(super) fn attention_chunks(attention: &Attention, sequence: Range<usize>) -> Vec<Range<usize>> {
    let heads = attention.heads();
    let mut chunks = Vec::new();
    let mut start = sequence.start;
    while start < sequence.end {
        let keys = (start + MAX_CHUNK).min(sequence.end) - sequence.start;
        let queries = MAX_HEAD_LOGITS.min(MAX_ATTENTION_LOGITS / heads) / keys;
        let end = (start + queries.clamp(1, MAX_CHUNK)).min(sequence.end);
        chunks.push(std::mem::replace(&mut start, end)..end);
    }
    chunks
}

fn attention(model: Model, layer: usize, tokens: &Tokens, flow: &Flow, probe: &Probe) -> Result<Flow> {
    let mut streams = Vec::new();
    let mut selection = Selection::None;
    for sequence in &tokens.sequences {
        let mut state = LayerState::default();
        for range in attention_chunks(&model.settings.layers[layer].attention, sequence.clone()) {
            let mut chunk = tokens.chunk(range.clone());
            chunk.selection = flow.selection.as_ref().map(|all| all[range.clone()].to_vec());
            streams.push(model.attention(
                layer,
                &flow.stream.narrow(0, range.start, range.len())?,
                &mut chunk,
                &mut state,
                probe,
            )?);
            chunk.selection.into_iter().for_each(|chosen| selection.get_or_insert_default().extend(chosen));
        }
    }
    Ok(Flow { stream: Tensor::cat(&streams, 0)?, selection })
}

/// Returns the module's stream. `stream` is the main model's, for every token that has a next one.
fn predict(model: Model, tokens: &Tokens, stream: &Tensor, probe: &Probe) -> Result<Tensor> {
    let mut streams = Vec::new();
    let mut done = 0;
    for sequence in &tokens.sequences {
        let mut state = State::default();
        for range in
            attention_chunks(&model.settings.prediction_layers[0].attention, sequence.start..sequence.end - 1)
        {
            let previous: Output = model.head(stream.narrow(0, done, range.len())?, probe)?;
            let mut chunk = tokens.chunk(range.clone());
            chunk.tokens = tokens.ids[range.start + 1..range.end + 1].to_vec();
            streams.push(model.predict(0, &previous, &chunk, &mut state, probe)?.stream);
            done += range.len();
        }
    }
    Tensor::cat(&streams, 0)
}

impl Flow {
    /// The flow ahead of the embedding, which reads none.
    pub(crate) fn empty(tokens: usize) -> Result<Self> {
        Ok(Self { stream: dsconform_reference::math::tensor(vec![0.0; tokens], tokens)?, selection: None })
    }

    /// This flow with `rows` taken from `other`, which has one for each of them.
    pub(super) fn with_rows(&self, rows: &[usize], other: &Self) -> Result<Self> {
        let count = self.stream.dim(0)?;
        let mut sources = Vec::from_iter(0..count);
        rows.iter().enumerate().for_each(|(place, &row)| sources[row] = count + place);
        let both = Self { stream: Tensor::cat(&[&self.stream, &other.stream], 0)?, selection: None };
        Ok(Self { selection: self.selection.clone(), ..both.gather(&sources)? })
    }

    /// The rows of these tokens, from a flow of all tokens.
    pub(crate) fn gather(&self, rows: &[usize]) -> Result<Self> {
        if rows.iter().copied().eq(0..self.stream.dim(0)?) {
            return Ok(self.clone());
        }
        let indices = Tensor::from_iter(rows.iter().map(|&row| row as u32), self.stream.device())?;
        Ok(Self { stream: self.stream.contiguous()?.index_select(&indices, 0)?, selection: None })
    }
}
