//! Whole models: the embedding, the layers and the head.

use candle_core::{Result, Tensor};

use crate::blocks::hyper::{HyperConnections, HyperWeights};
use crate::blocks::late_hyper::LateStreams;
use crate::blocks::norm::learned_norm;
use crate::blocks::overflow::OverflowScaling;
use crate::blocks::swiglu::swiglu;
use crate::{
    Attention, Chunk, FeedForward, LayerSettings, LayerState, ModelSettings, Probe, Scope, State, Weights,
};

/// Settings and weights.
#[derive(Clone, Copy)]
pub struct Model<'a> {
    /// The settings.
    pub settings: &'a ModelSettings,
    /// The weights.
    pub weights: &'a dyn Weights,
}

/// The outputs of a forward call.
pub struct Output {
    /// `[T, d]`, V4's `[T, n, d]` or V4.1's `[T, n, d + 1]`: the residual stream after the last layer.
    pub stream: Tensor,
    /// `[T, d]`: the input of the output matrix.
    pub final_norm: Tensor,
    /// `[T, vocabulary]`.
    pub logits: Tensor,
}

impl Model<'_> {
    /// Runs one chunk of a sequence through the whole model.
    pub fn forward(&self, chunk: &Chunk, state: &mut State, probe: &Probe) -> Result<Output> {
        let mut chunk = chunk.clone();
        let mut stream = self.embed(&chunk.tokens, probe)?;
        for index in 0..self.settings.layers.len() {
            stream = self.layer(index, &stream, &mut chunk, state.layer(index), probe)?;
        }
        self.head(stream, probe)
    }

    /// The residual stream ahead of the first layer.
    pub fn embed(&self, tokens: &[usize], probe: &Probe) -> Result<Tensor> {
        self.embed_with_images(tokens, |_| None, probe)
    }

    /// The same, if `image` gives the embedding `[1, d]` of some of the tokens, by their indices.
    pub fn embed_with_images(
        &self,
        tokens: &[usize],
        image: impl Fn(usize) -> Option<Tensor>,
        probe: &Probe,
    ) -> Result<Tensor> {
        let at = Scope::new(self.weights, probe);
        let table = at.matrix("embed")?;
        let row = |(index, &id): (usize, &usize)| image(index).map_or_else(|| table.rows(id..id + 1), Ok);
        let rows = tokens.iter().enumerate().map(row).collect::<Result<Vec<_>>>()?;
        self.to_stream(at.given("embed", Tensor::cat(&rows, 0)?)?)
    }

    /// The stream that embeddings `[T, d]` start: V4 copies them into each of its streams.
    pub fn to_stream(&self, embeddings: Tensor) -> Result<Tensor> {
        let Some(hyper) = &self.settings.hyper_connections else { return Ok(embeddings) };
        let streams = Tensor::stack(&vec![embeddings; hyper.streams], 1)?.contiguous()?;
        if hyper.is_late { LateStreams::first(streams)?.pack() } else { Ok(streams) }
    }

    /// The stream that the values of [`ModelSettings::stream_stages`] make up.
    pub fn joined_stream(&self, stages: &[Tensor]) -> Result<Tensor> {
        match stages {
            [streams, pre] => LateStreams { streams: streams.clone(), pre: pre.clone() }.pack(),
            _ => Ok(stages[0].clone()),
        }
    }

    /// One main layer. The stream goes in and comes out in the model's true scale.
    pub fn layer(
        &self,
        index: usize,
        stream: &Tensor,
        chunk: &mut Chunk,
        state: &mut LayerState,
        probe: &Probe,
    ) -> Result<Tensor> {
        let mid = self.attention(index, stream, chunk, state, probe)?;
        self.feed_forward(index, &mid, &chunk.tokens, probe)
    }

    /// The first half of [`Self::layer`].
    pub fn attention(
        &self,
        index: usize,
        stream: &Tensor,
        chunk: &mut Chunk,
        state: &mut LayerState,
        probe: &Probe,
    ) -> Result<Tensor> {
        let at = Scope::new(self.weights, probe).enter(format_args!("layers.{index}"));
        let stream = self.after_engram(&at, index, stream, chunk, state)?;
        self.cache_tokens(chunk, state);
        let mid = self.attention_of(&at, &self.settings.layers[index], Some(index), &stream, chunk, state)?;
        chunk.inputs.retain(|&layer, _| self.settings.sources_from(index + 1).any(|source| source == layer));
        Ok(mid)
    }

    /// The normalised input that [`Self::attention`] makes of `stream`.
    pub fn attention_input(
        &self,
        index: usize,
        stream: &Tensor,
        chunk: &Chunk,
        state: &LayerState,
        probe: &Probe,
    ) -> Result<Tensor> {
        let at = Scope::new(self.weights, probe).enter(format_args!("layers.{index}"));
        let stream = &self.after_engram(&at, index, stream, chunk, state)?;
        let input = match &self.settings.hyper_connections {
            Some(hyper) if hyper.is_late => LateStreams::unpack(stream)?.collapse(&at.enter("attn_hc"))?,
            Some(hyper) => {
                let at = at.enter("attn_hc");
                hyper.pre(&at, &HyperWeights::load(&at)?, stream, None)?.mixed
            }
            None if index == 0 => stream.clone(),
            None => self.settings.overflow_scaling.stored(stream)?,
        };
        learned_norm(&at, "attn_norm", &input, self.settings.epsilon)
    }

    /// Leaves the caches as [`Self::attention`] does, given its normalised input `x`, and computes nothing else.
    pub fn fill_cache(
        &self,
        index: usize,
        x: Tensor,
        chunk: &Chunk,
        state: &mut LayerState,
        probe: &Probe,
    ) -> Result<()> {
        let at = Scope::new(self.weights, probe).enter(format_args!("layers.{index}"));
        let x = at.given("attn_in", x)?;
        let chunk = &mut chunk.clone();
        chunk.inputs.insert(index, x.clone());
        self.cache_tokens(chunk, state);
        match &self.settings.layers[index].attention {
            Attention::MultiHead(attention) => attention.fill_cache(&at, &x, chunk, state),
            Attention::Latent(attention) => attention.fill_cache(&at, &x, chunk, state),
            Attention::Compressed(attention) => attention.fill_cache(&at, &x, chunk, state),
        }
    }

    /// The second half of [`Self::layer`], which computes each token independently.
    pub fn feed_forward(
        &self,
        index: usize,
        mid: &Tensor,
        tokens: &[usize],
        probe: &Probe,
    ) -> Result<Tensor> {
        let at = Scope::new(self.weights, probe).enter(format_args!("layers.{index}"));
        self.feed_forward_of(&at, &self.settings.layers[index], mid, tokens)
    }

    /// `logits = W_head N(h; w)`, after V4's streams are collapsed.
    pub fn head(&self, stream: Tensor, probe: &Probe) -> Result<Output> {
        let at = Scope::new(self.weights, probe);
        self.head_of(&at, &at, stream)
    }

    /// The head with the norms of `at` and the output matrix of `root`.
    pub(crate) fn head_of(&self, root: &Scope, at: &Scope, stream: Tensor) -> Result<Output> {
        let hidden = match &self.settings.hyper_connections {
            Some(hyper) if hyper.is_late => LateStreams::unpack(&stream)?.collapse(&at.enter("head_hc"))?,
            Some(hyper) => {
                let at = at.enter("head_hc");
                hyper.head(&at, &HyperWeights::load(&at)?, &stream)?
            }
            None => self.settings.overflow_scaling.stored(&stream)?,
        };
        let final_norm = at.given("final_norm", learned_norm(at, "norm", &hidden, self.settings.epsilon)?)?;
        let matrix = root.matrix(if self.settings.tied_embeddings { "embed" } else { "head" })?;
        Ok(Output { logits: at.project("logits", &*matrix, &final_norm)?, final_norm, stream })
    }

    /// `stream` with what the Engram of layer `index` adds, if it has one.
    fn after_engram(
        &self,
        at: &Scope,
        index: usize,
        stream: &Tensor,
        chunk: &Chunk,
        state: &LayerState,
    ) -> Result<Tensor> {
        let Some(engram) = &self.settings.layers[index].engram else { return Ok(stream.clone()) };
        let before = LateStreams::unpack(stream)?;
        LateStreams { streams: engram.forward(at, &before.streams, chunk, &state.tokens)?, ..before }.pack()
    }

    fn cache_tokens(&self, chunk: &Chunk, state: &mut LayerState) {
        if chunk.followers.is_none() && self.settings.layers.iter().any(|layer| layer.engram.is_some()) {
            state.tokens.extend(&chunk.tokens);
        }
    }

    /// `index` is that of a main layer.
    pub(crate) fn attention_of(
        &self,
        at: &Scope,
        layer: &LayerSettings,
        index: Option<usize>,
        stream: &Tensor,
        chunk: &mut Chunk,
        state: &mut LayerState,
    ) -> Result<Tensor> {
        self.residual(at, ["attn", "mid"], index == Some(0), stream, |x| {
            chunk.inputs.extend(index.map(|index| (index, x.clone())));
            let y = match &layer.attention {
                Attention::MultiHead(attention) => attention.forward(at, x, chunk, state)?,
                Attention::Latent(attention) => attention.forward(at, x, chunk, state)?,
                Attention::Compressed(attention) => attention.forward(at, x, chunk, state)?,
            };
            self.settings.overflow_scaling.shrink(at, "attn.scaled", y)
        })
    }

    pub(crate) fn feed_forward_of(
        &self,
        at: &Scope,
        layer: &LayerSettings,
        mid: &Tensor,
        tokens: &[usize],
    ) -> Result<Tensor> {
        let scaling = self.settings.overflow_scaling;
        self.residual(at, ["ffn", "out"], false, mid, |x| match &layer.feed_forward {
            FeedForward::Dense { .. } => scaling.shrink(at, "ffn.scaled", swiglu(&at.enter("ffn"), x, None)?),
            FeedForward::Experts(experts) => experts.forward(at, x, tokens, scaling),
        })
    }

    /// `h + Sublayer(N(h; w))`, or hyper-connections around the same body. The sublayer is called `name`, and the
    /// stream after it `result`.
    fn residual(
        &self,
        at: &Scope,
        [name, result]: [&str; 2],
        reads_embedding: bool,
        stream: &Tensor,
        sublayer: impl FnOnce(&Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let scaling: OverflowScaling = self.settings.overflow_scaling;
        let body = |input: &Tensor| {
            let x = learned_norm(at, &format!("{name}_norm"), input, self.settings.epsilon)?;
            let y = sublayer(&at.given(&format!("{name}_in"), x)?)?;
            scaling.stored(&at.given(&format!("{name}_out"), scaling.true_scale(&y)?)?)
        };
        if let Some(hyper) = &self.settings.hyper_connections {
            let own = at.enter(format_args!("{name}_hc"));
            if hyper.is_late {
                let next = LateStreams::unpack(stream)?.step(&own, hyper, body)?;
                let pre = at.wide().given(&format!("{result}_pre"), next.pre)?;
                return LateStreams { pre, streams: at.given(result, next.streams)? }.pack();
            }
            let read = hyper.pre(&own, &HyperWeights::load(&own)?, stream, None)?;
            let y = body(&read.mixed)?;
            return at.given(result, HyperConnections::post(&own, stream, &y, &read.post, &read.comb)?);
        }
        // The embedding is normalised as it is, and only then scaled.
        let stored = scaling.stored(stream)?;
        let y = body(if reads_embedding { stream } else { &stored })?;
        at.given(result, scaling.true_scale(&at.add(&format!("{name}_residual"), &stored, &y)?)?)
    }
}
