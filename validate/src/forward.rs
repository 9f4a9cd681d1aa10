//! Runs one step of a model. Every pass over a whole model goes through here: exact, noisy, recorded or faulty.

use std::collections::BTreeMap;
use std::ops::Range;

use dsconform_faults::{Fault, Nudge, Scene, Seen};
use dsconform_judge::{Judge, Precision};
use dsconform_reference::blocks::softmax::softmax;
use dsconform_reference::stage::{LOG_PROBABILITIES, TOP_LOG_PROBABILITIES};
use dsconform_reference::{Error, LayerState, Model, Probe, Result, State, Tensor};
use dsconform_tensor::{DType, Generator};

use crate::context::{Context, Filled};
use crate::noisy_weights::NoisyWeights;
use crate::operands::RoundedOperands;
use crate::steps::{Activations, MAX_CHUNK, Selection, Step};
use crate::tokens::Tokens;

/// A model and the tokens that it runs on.
#[derive(Clone, Copy)]
pub(crate) struct Forward<'a> {
    pub(crate) model: Model<'a>,
    pub(crate) tokens: &'a Tokens,
    /// A fault to inject, and the activation type that it sees. The model's settings are edited already.
    pub(crate) fault: Option<(&'static Fault, DType)>,
    pub(crate) nudges: &'a [Nudge],
    /// The model's weights, in a replica.
    pub(crate) noisy: Option<&'a NoisyWeights<'a>>,
    /// Whether attention is cut into the engine's own forward calls. Correct code gives the same values either way,
    /// and long chunks read the weights less often.
    pub(crate) follows_calls: bool,
    /// The most queries in one call of attention.
    pub(crate) most_queries: usize,
    pub(crate) surroundings: Option<Surroundings<'a>>,
}

/// The tokens around [`Forward::tokens`], and how this pass computes their KV entries.
#[derive(Clone, Copy)]
pub(crate) struct Surroundings<'a> {
    pub(crate) context: &'a Context<'a>,
    pub(crate) precision: &'a Precision,
    /// A replica's seed.
    pub(crate) noise: Option<u64>,
}

impl<'a> Forward<'a> {
    /// The correct model, on all of a trace's `tokens`.
    pub(crate) fn new(model: Model<'a>, tokens: &'a Tokens) -> Self {
        Self {
            model,
            tokens,
            fault: None,
            nudges: &[],
            noisy: None,
            follows_calls: false,
            most_queries: MAX_CHUNK,
            surroundings: None,
        }
    }

    /// Runs `step` on `rows`, which `flow` has one row each for, and says what the fault saw. A step that mixes tokens
    /// needs all of its [`Step::rows`].
    pub(crate) fn run(
        &self,
        step: &Step,
        rows: &[usize],
        flow: &Activations,
        probe: &Probe,
    ) -> Result<(Activations, Seen)> {
        self.injected(probe, |probe| match *step {
            Step::Attention(layer) => self.attention(layer, flow, probe),
            _ => Nudge::applied(self.nudges, "", &[], probe, |probe| self.step(step, rows, flow, probe)),
        })
    }

    fn injected<T>(&self, probe: &Probe, run: impl FnOnce(&Probe) -> Result<T>) -> Result<(T, Seen)> {
        let modules = self.model.settings.prediction_layers.len();
        let operands = self.noisy.map(|weights| RoundedOperands { weights, modules, probe });
        let probe = &operands.as_ref().map_or(probe.clone(), |operands| Probe::new(operands));
        match self.fault {
            Some((fault, dtype)) => fault.injected(&Scene::of_model(self.model.settings, dtype), probe, run),
            None => Ok((run(probe)?, Seen::default())),
        }
    }

    fn step(&self, step: &Step, rows: &[usize], flow: &Activations, probe: &Probe) -> Result<Activations> {
        let ids = Vec::from_iter(rows.iter().map(|&row| self.tokens.ids[row]));
        let stream = match *step {
            Step::Embed => self.model.embed_with_images(
                &ids,
                |index| self.tokens.images.get(&rows[index]).cloned(),
                probe,
            )?,
            Step::Attention(layer) => return self.attention(layer, flow, probe),
            Step::FeedForward(layer) => {
                let chunk = |(index, ids): (usize, &[usize])| {
                    let mid = flow.stream.narrow(0, index * MAX_CHUNK, ids.len())?;
                    self.model.feed_forward(layer, &mid, ids, probe)
                };
                Tensor::cat(&ids.chunks(MAX_CHUNK).enumerate().map(chunk).collect::<Result<Vec<_>>>()?, 0)?
            }
            Step::Head(_) => self.head(rows, &flow.stream, probe)?,
            Step::Predict(depth) => self.predict(depth, &flow.stream, probe)?,
        };
        Ok(Activations { stream, ..flow.clone() })
    }

    /// Cuts `range` of `tokens` into chunks of at most `length`.
    fn chunks(&self, tokens: &Tokens, range: Range<usize>, length: usize) -> Vec<Range<usize>> {
        let mut chunks = Vec::new();
        let mut start = range.start;
        while start < range.end {
            let longest = range.end.min(start + length);
            let next_call =
                (start + 1..longest).find(|&token| self.follows_calls && tokens.starts_call(token));
            let end = next_call.unwrap_or(longest);
            chunks.push(start..end);
            start = end;
        }
        chunks
    }

    /// All of the trace's tokens, of which [`Self::tokens`] may be only some.
    fn all_tokens(&self) -> &Tokens {
        self.surroundings.map_or(self.tokens, |around| &around.context.whole.tokens)
    }

    fn attention(&self, layer: usize, flow: &Activations, probe: &Probe) -> Result<Activations> {
        let context = self.surroundings.map(|around| around.context);
        let mut streams = Vec::new();
        let mut selection = Selection::None;
        let mut inputs = BTreeMap::<usize, Vec<Tensor>>::new();
        let mut filled = context.and_then(|context| context.take_caches(layer)).unwrap_or_default();
        for sequence in &self.tokens.sequences {
            for rows in self.chunks(self.tokens, sequence.clone(), self.most_queries) {
                let mut chunk = self.tokens.chunk(rows.clone());
                chunk.selection = flow.selection.as_ref().map(|all| all[rows.clone()].to_vec());
                for (&source, input) in &flow.inputs {
                    chunk.inputs.insert(source, input.narrow(0, rows.start, rows.len())?);
                }
                let own = Vec::from_iter(
                    rows.clone().map(|row| context.map_or(row, |context| context.tokens[row])),
                );
                let span = own[0]..own[own.len() - 1] + 1;
                if span.len() == own.len() {
                    self.fill(layer, &mut filled, span.start, span.start)?;
                    self.enter_call(span.start, &mut filled.caches)?;
                } else {
                    self.fill(layer, &mut filled, span.start, span.end)?;
                    chunk.followers = Some(own.iter().map(|token| span.end - 1 - token).collect());
                }
                filled.end = span.end;
                let input = flow.stream.narrow(0, rows.start, rows.len())?;
                streams.push(Nudge::applied(self.nudges, "", &self.tokens.decodes(rows), probe, |probe| {
                    self.model.attention(layer, &input, &mut chunk, &mut filled.caches, probe)
                })?);
                chunk
                    .selection
                    .into_iter()
                    .for_each(|chosen| selection.get_or_insert_default().extend(chosen));
                chunk
                    .inputs
                    .into_iter()
                    .for_each(|(source, input)| inputs.entry(source).or_default().push(input));
            }
        }
        context.into_iter().zip([filled]).for_each(|(context, filled)| context.keep_caches(layer, filled));
        let inputs = inputs.into_iter().map(|(source, chunks)| Ok((source, Tensor::cat(&chunks, 0)?)));
        Ok(Activations {
            stream: Tensor::cat(&streams, 0)?,
            selection,
            inputs: inputs.collect::<Result<_>>()?,
        })
    }

    /// If one of the engine's forward calls starts at `token`, makes `caches` what that call finds.
    fn enter_call(&self, token: usize, caches: &mut LayerState) -> Result<()> {
        if self.all_tokens().starts_call(token) {
            let fault = self.fault.map_or(&Fault::NONE, |(fault, _)| fault);
            *caches = fault.caches_after(caches, token == self.all_tokens().sequence_start(token))?;
        }
        Ok(())
    }

    /// Caches the tokens before `end` that the sequence of `token` still lacks.
    fn fill(&self, layer: usize, filled: &mut Filled, token: usize, end: usize) -> Result<()> {
        let Some(Surroundings { context, precision, noise }) = self.surroundings else { return Ok(()) };
        let all = self.all_tokens();
        for tokens in self.chunks(all, filled.end.max(all.sequence_start(token))..end, MAX_CHUNK) {
            self.enter_call(tokens.start, &mut filled.caches)?;
            let filler_of = |layer| {
                context
                    .filler(self.model, layer, tokens.clone())
                    .map_err(|error| Error::Msg(format!("{error:#}")))
            };
            let filler = filler_of(layer)?;
            let source = self.model.settings.layers[layer].attention.cache_source();
            let of_source = source.filter(|&source| source != layer).map(filler_of).transpose()?;
            let noise =
                noise.map(|seed| Generator::new(seed, &format!("cache of layer {layer} for {tokens:?}")));
            let fill = |probe: &Probe| {
                let mut chunk = all.chunk(tokens.clone());
                if let Some((source, filler)) = source.zip(of_source) {
                    chunk.inputs.insert(source, filler.input(self.model, &chunk, &filled.caches, probe)?);
                }
                let x = filler.input(self.model, &chunk, &filled.caches, probe)?;
                self.model.fill_cache(layer, x, &chunk, &mut filled.caches, probe)
            };
            Judge { evidence: &filler.evidence, precision }.follow(noise, |probe| {
                self.injected(probe, |probe| {
                    Nudge::applied(self.nudges, "", &all.decodes(tokens.clone()), probe, fill)
                })
            })?;
        }
        Ok(())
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

    /// Returns the stream of draft step `depth`. `stream` is the main model's, for the tokens of that step.
    fn predict(&self, depth: usize, stream: &Tensor, probe: &Probe) -> Result<Tensor> {
        let mut streams = Vec::new();
        let mut done = 0;
        for sequence in self.tokens.shortened(depth + 1) {
            let mut state = State::default();
            for range in self.chunks(self.tokens, sequence, self.most_queries) {
                let main = self.model.head(stream.narrow(0, done, range.len())?, probe)?;
                let positions = &self.tokens.positions[range.clone()];
                let following = &self.tokens.ids[range.start + 1..range.end + 1 + depth];
                let steps =
                    self.model.predictions(depth + 1, &main, positions, following, &mut state, probe)?;
                streams.push(steps[depth].stream.clone());
                done += range.len();
            }
        }
        Tensor::cat(&streams, 0)
    }
}
