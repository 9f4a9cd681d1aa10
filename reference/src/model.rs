//! Whole models: the embedding, the layers, the head, and multi-token prediction.

use candle_core::{Result, Tensor};

use crate::blocks::hyper::{HyperConnections, HyperWeights};
use crate::blocks::norm::learned_norm;
use crate::blocks::overflow::OverflowScaling;
use crate::blocks::swiglu::swiglu;
use crate::math::{join, matrix};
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
    /// `[T, d]`, or V4's `[T, n, d]`: the residual stream after the last layer.
    pub stream: Tensor,
    /// `[T, d]`: the input of the output matrix.
    pub final_norm: Tensor,
    /// `[T, vocabulary]`.
    pub logits: Tensor,
}

impl Output {
    fn leading(&self, tokens: usize) -> Result<Self> {
        let [stream, final_norm, logits] =
            [&self.stream, &self.final_norm, &self.logits].map(|rows| rows.narrow(0, 0, tokens));
        Ok(Self { stream: stream?, final_norm: final_norm?, logits: logits? })
    }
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
        let at = Scope::new(self.weights, probe);
        self.to_stream(at.given("embed", at.look_up("embed", tokens)?)?)
    }

    /// The stream that embeddings `[T, d]` start: V4 copies them into each of its streams.
    pub fn to_stream(&self, embeddings: Tensor) -> Result<Tensor> {
        match &self.settings.hyper_connections {
            Some(hyper) => Tensor::stack(&vec![embeddings; hyper.streams], 1)?.contiguous(),
            None => Ok(embeddings),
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
        self.attention_of(&at, &self.settings.layers[index], index == 0, stream, chunk, state)
    }

    /// The normalised input that [`Self::attention`] makes of `stream`.
    pub fn attention_input(&self, index: usize, stream: &Tensor, probe: &Probe) -> Result<Tensor> {
        let at = Scope::new(self.weights, probe).enter(format_args!("layers.{index}"));
        let input = match &self.settings.hyper_connections {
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

    /// Runs MTP module `depth`. From the state at each position and the next token, it predicts the token after that.
    ///
    /// `chunk` holds those following tokens at the positions of `previous`, which is the main model's output or
    /// that of the module before.
    pub fn predict(
        &self,
        depth: usize,
        previous: &Output,
        chunk: &Chunk,
        state: &mut State,
        probe: &Probe,
    ) -> Result<Output> {
        let root = Scope::new(self.weights, probe);
        let at = root.enter(format_args!("mtp.{depth}"));
        let epsilon = self.settings.epsilon;
        let is_kept = |token: usize| chunk.positions[token] > 0 || !self.settings.blanks_first_embedding;
        let kept = matrix(chunk.tokens.len(), 1, |token, _| f64::from(is_kept(token)))?;
        let embeddings = root.look_up("embed", &chunk.tokens)?.broadcast_mul(&kept)?;
        let token = learned_norm(&at, "enorm", &embeddings, epsilon)?;
        let stream = if self.settings.hyper_connections.is_some() {
            // X'_i = W_e N(e; w_e) + W_h N(X_i; w_h)
            let token = at.linear("e_proj", &token)?;
            let streams = learned_norm(&at, "hnorm", &previous.stream, epsilon)?;
            let projected = at.linear("h_proj", &streams.flatten_to(1)?)?.reshape(streams.shape())?;
            at.add("in", &projected, &token.unsqueeze(1)?)?
        } else {
            // h' = W_eh [N(e; w_e); N(h; w_h)]
            let hidden = learned_norm(&at, "hnorm", &previous.final_norm, epsilon)?;
            at.given("in", at.linear("eh_proj", &join(&token, &hidden)?)?)?
        };
        let layer = &self.settings.prediction_layers[depth];
        let state = state.layer(self.settings.layers.len() + depth);
        let mid = self.attention_of(&at, layer, false, &stream, &mut chunk.clone(), state)?;
        self.head_of(&root, &at, self.feed_forward_of(&at, layer, &mid, &chunk.tokens)?)
    }

    /// The first `modules` prediction modules in turn, after the main model's `output` at `positions`.
    ///
    /// `following` is the sequence from the chunk's second token on. A module stops where that runs out.
    pub fn predictions(
        &self,
        modules: usize,
        output: &Output,
        positions: &[usize],
        following: &[usize],
        state: &mut State,
        probe: &Probe,
    ) -> Result<Vec<Output>> {
        let mut outputs: Vec<Output> = Vec::new();
        for depth in 0..modules.min(following.len()) {
            let rows = positions.len().min(following.len() - depth);
            let tokens = following[depth..][..rows].to_vec();
            let positions = positions[..rows].to_vec();
            let previous = outputs.last().unwrap_or(output).leading(rows)?;
            outputs.push(self.predict(
                depth,
                &previous,
                &Chunk { tokens, positions, ..Chunk::default() },
                state,
                probe,
            )?);
        }
        Ok(outputs)
    }

    /// The head with the norms of `at` and the output matrix of `root`.
    fn head_of(&self, root: &Scope, at: &Scope, stream: Tensor) -> Result<Output> {
        let hidden = match &self.settings.hyper_connections {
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

    fn attention_of(
        &self,
        at: &Scope,
        layer: &LayerSettings,
        is_first: bool,
        stream: &Tensor,
        chunk: &mut Chunk,
        state: &mut LayerState,
    ) -> Result<Tensor> {
        let mid = self.residual(at, "attn", is_first, stream, |x| {
            let y = match &layer.attention {
                Attention::MultiHead(attention) => attention.forward(at, x, chunk, state)?,
                Attention::Latent(attention) => attention.forward(at, x, chunk, state)?,
                Attention::Compressed(attention) => attention.forward(at, x, chunk, state)?,
            };
            self.settings.overflow_scaling.shrink(at, "attn.scaled", y)
        })?;
        at.given("mid", mid)
    }

    fn feed_forward_of(
        &self,
        at: &Scope,
        layer: &LayerSettings,
        mid: &Tensor,
        tokens: &[usize],
    ) -> Result<Tensor> {
        let scaling = self.settings.overflow_scaling;
        let out = self.residual(at, "ffn", false, mid, |x| match &layer.feed_forward {
            FeedForward::Dense { .. } => scaling.shrink(at, "ffn.scaled", swiglu(&at.enter("ffn"), x, None)?),
            FeedForward::Experts(experts) => experts.forward(at, x, tokens, scaling),
        })?;
        at.given("out", out)
    }

    /// `h + Sublayer(N(h; w))`, or V4's pre and post steps around the same body.
    fn residual(
        &self,
        at: &Scope,
        name: &str,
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
            let at = at.enter(format_args!("{name}_hc"));
            let read = hyper.pre(&at, &HyperWeights::load(&at)?, stream, None)?;
            return HyperConnections::post(&at, stream, &body(&read.mixed)?, &read.post, &read.comb);
        }
        // The embedding is normalised as it is, and only then scaled.
        let stored = scaling.stored(stream)?;
        let y = body(if reads_embedding { stream } else { &stored })?;
        scaling.true_scale(&at.add(&format!("{name}_residual"), &stored, &y)?)
    }
}
