//! Runs one step of a model. Every pass over a whole model goes through here: exact, noisy, recorded or faulty.

use std::ops::Range;

use dsconform_faults::{Fault, Scene, Seen};
use dsconform_reference::blocks::softmax::softmax;
use dsconform_reference::stage::{LOG_PROBABILITIES, TOP_LOG_PROBABILITIES};
use dsconform_reference::{Attention, LayerState, Model, Probe, Result, State, Tensor};
use dsconform_tensor::DType;

use crate::steps::{Activations, Selection, Step};
use crate::tokens::Tokens;

/// The most attention logits that one pass holds at a time, whatever the number of tokens.
const MAX_ATTENTION_LOGITS: usize = 1 << 22;
/// The most for each head. A model with few heads is small, and loses little by reading its weights more often.
const MAX_HEAD_LOGITS: usize = 1 << 17;
/// The most tokens in one call of a block.
const MAX_CHUNK: usize = 256;

/// A model and the tokens that it runs on.
#[derive(Clone, Copy)]
pub(crate) struct Forward<'a> {
    pub(crate) model: Model<'a>,
    pub(crate) tokens: &'a Tokens,
    /// A fault to inject, and the activation type that it sees. The model's settings are edited already.
    pub(crate) fault: Option<(&'static Fault, DType)>,
    /// Whether attention is cut into the engine's own forward calls. Correct code gives the same values either way,
    /// and long chunks read the weights less often.
    pub(crate) follows_calls: bool,
}

impl Forward<'_> {
    /// Runs `step` on `rows`, which `flow` has one row each for, and says what the fault saw. A step that mixes tokens
    /// needs all of its [`Step::rows`].
    pub(crate) fn run(
        &self,
        step: &Step,
        rows: &[usize],
        flow: &Activations,
        probe: &Probe,
    ) -> Result<(Activations, Seen)> {
        let run = |probe: &Probe| self.step(step, rows, flow, probe);
        match self.fault {
            Some((fault, dtype)) => fault.injected(&Scene::of_model(self.model.settings, dtype), probe, run),
            None => Ok((run(probe)?, Seen::default())),
        }
    }

    fn step(&self, step: &Step, rows: &[usize], flow: &Activations, probe: &Probe) -> Result<Activations> {
        let ids = Vec::from_iter(rows.iter().map(|&row| self.tokens.ids[row]));
        let stream = match *step {
            Step::Embed => self.model.embed(&ids, probe)?,
            Step::Attention(layer) => return self.attention(layer, flow, probe),
            Step::FeedForward(layer) => {
                let chunk = |(index, ids): (usize, &[usize])| {
                    let mid = flow.stream.narrow(0, index * MAX_CHUNK, ids.len())?;
                    self.model.feed_forward(layer, &mid, ids, probe)
                };
                Tensor::cat(&ids.chunks(MAX_CHUNK).enumerate().map(chunk).collect::<Result<Vec<_>>>()?, 0)?
            }
            Step::Head(_) => self.head(rows, &flow.stream, probe)?,
            Step::Predict => self.predict(&flow.stream, probe)?,
        };
        Ok(Activations { stream, selection: flow.selection.clone() })
    }

    /// Cuts a sequence into chunks that shorten as the KV cache grows.
    fn chunks(&self, attention: &Attention, sequence: Range<usize>) -> Vec<Range<usize>> {
        let mut chunks = Vec::new();
        let mut start = sequence.start;
        while start < sequence.end {
            let longest = start + queries_in_chunk(attention, sequence.clone(), start);
            let next_call =
                (start + 1..longest).find(|&token| self.follows_calls && self.tokens.starts_call(token));
            let end = next_call.unwrap_or(longest);
            chunks.push(start..end);
            start = end;
        }
        chunks
    }

    fn attention(&self, layer: usize, flow: &Activations, probe: &Probe) -> Result<Activations> {
        let fault = self.fault.map_or(&Fault::NONE, |(fault, _)| fault);
        let mut streams = Vec::new();
        let mut selection = Selection::None;
        let mut caches = LayerState::default();
        for sequence in &self.tokens.sequences {
            for range in self.chunks(&self.model.settings.layers[layer].attention, sequence.clone()) {
                if self.tokens.starts_call(range.start) {
                    caches = fault.caches_after(&caches, range.start == sequence.start)?;
                }
                let mut chunk = self.tokens.chunk(range.clone());
                chunk.selection = flow.selection.as_ref().map(|all| all[range.clone()].to_vec());
                let input = flow.stream.narrow(0, range.start, range.len())?;
                streams.push(self.model.attention(layer, &input, &mut chunk, &mut caches, probe)?);
                chunk
                    .selection
                    .into_iter()
                    .for_each(|chosen| selection.get_or_insert_default().extend(chosen));
            }
        }
        Ok(Activations { stream: Tensor::cat(&streams, 0)?, selection })
    }

    /// Returns the logits, and shows the probe the log-probabilities too.
    fn head(&self, rows: &[usize], stream: &Tensor, probe: &Probe) -> Result<Tensor> {
        let logits = self.model.head(stream.clone(), probe)?.logits;
        let lse = softmax(&probe.enter("vocabulary").wide(), &logits, None)?.lse;
        let all = probe.add(LOG_PROBABILITIES, &logits, &lse.neg()?)?;
        if !self.tokens.top_ids.is_empty() {
            let top_ids =
                rows.iter().filter_map(|row| self.tokens.top_ids.get(row)).flatten().map(|&id| id as u32);
            let top_ids = Tensor::from_iter(top_ids, all.device())?.reshape((rows.len(), ()))?;
            probe.given(TOP_LOG_PROBABILITIES, all.contiguous()?.gather(&top_ids, 1)?)?;
        }
        Ok(logits)
    }

    /// Returns the prediction module's stream. `stream` is the main model's, for every token that has a next one.
    fn predict(&self, stream: &Tensor, probe: &Probe) -> Result<Tensor> {
        let attention = &self.model.settings.prediction_layers[0].attention;
        let mut streams = Vec::new();
        let mut done = 0;
        for sequence in &self.tokens.sequences {
            let mut state = State::default();
            for range in self.chunks(attention, sequence.start..sequence.end - 1) {
                let previous = self.model.head(stream.narrow(0, done, range.len())?, probe)?;
                let mut chunk = self.tokens.chunk(range.clone());
                chunk.tokens = self.tokens.ids[range.start + 1..range.end + 1].to_vec();
                streams.push(self.model.predict(0, &previous, &chunk, &mut state, probe)?.stream);
                done += range.len();
            }
        }
        Tensor::cat(&streams, 0)
    }
}

/// The most queries of `sequence` from `start` on whose attention logits fit in memory together.
pub(crate) fn queries_in_chunk(attention: &Attention, sequence: Range<usize>, start: usize) -> usize {
    let keys = (start + MAX_CHUNK).min(sequence.end) - sequence.start;
    let queries = MAX_HEAD_LOGITS.min(MAX_ATTENTION_LOGITS / attention.heads()) / keys;
    queries.clamp(1, MAX_CHUNK).min(sequence.end - start)
}
