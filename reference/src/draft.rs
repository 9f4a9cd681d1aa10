//! Multi-token prediction (MTP), and the draft steps that an engine chains from it.

use std::sync::Arc;

use candle_core::{Result, Tensor};

use crate::blocks::norm::learned_norm;
use crate::math::{join, matrix};
use crate::{Chunk, Linear, Model, Output, Probe, Scope, State, Weights};

impl Model<'_> {
    /// Runs draft step `depth`. From the state at each position and the next token, it predicts the token after that.
    /// The steps take the MTP modules in turn, and each has a KV cache of its own.
    ///
    /// `chunk` holds those following tokens at the positions of `previous`, which is the main model's output or
    /// that of the step before.
    pub fn predict(
        &self,
        depth: usize,
        previous: &Output,
        chunk: &Chunk,
        state: &mut State,
        probe: &Probe,
    ) -> Result<Output> {
        let module = depth % self.settings.prediction_layers.len();
        let weights = Aliased {
            weights: self.weights,
            alias: format!("mtp.{depth}."),
            prefix: format!("mtp.{module}."),
        };
        let root = Scope::new(&weights, probe);
        let at = root.enter(format_args!("mtp.{depth}"));
        let epsilon = self.settings.epsilon;
        let is_kept = |token: usize| chunk.positions[token] > 0 || !self.settings.blanks_first_embedding;
        let kept = matrix(chunk.tokens.len(), 1, |token, _| f64::from(is_kept(token)))?;
        let embeddings = root.look_up("embed", &chunk.tokens)?.broadcast_mul(&kept)?;
        let token = learned_norm(&at, "enorm", &embeddings, epsilon)?;
        let stream = if self.settings.hyper_connections.is_some() {
            // X'_i = W_e N(e; w_e) + W_h N(X_i; w_h)
            let token = at.linear("e_proj", &token)?;
            let streams =
                learned_norm(&at, "hnorm", &at.given("previous", previous.stream.clone())?, epsilon)?;
            let projected = at.linear("h_proj", &streams.flatten_to(1)?)?.reshape(streams.shape())?;
            at.add("in", &projected, &token.unsqueeze(1)?)?
        } else {
            // h' = W_eh [N(e; w_e); N(h; w_h)]
            let hidden =
                learned_norm(&at, "hnorm", &at.given("previous", previous.final_norm.clone())?, epsilon)?;
            at.given("in", at.linear("eh_proj", &join(&token, &hidden)?)?)?
        };
        let layer = &self.settings.prediction_layers[module];
        let state = state.layer(self.settings.layers.len() + depth);
        let mid = self.attention_of(&at, layer, None, &stream, &mut chunk.clone(), state)?;
        self.head_of(&root, &at, self.feed_forward_of(&at, layer, &mid, &chunk.tokens)?)
    }

    /// The first `steps` draft steps in turn, after the main model's `output` at `positions`.
    ///
    /// `following` is the sequence from the chunk's second token on. A step stops where that runs out.
    pub fn predictions(
        &self,
        steps: usize,
        output: &Output,
        positions: &[usize],
        following: &[usize],
        state: &mut State,
        probe: &Probe,
    ) -> Result<Vec<Output>> {
        let mut outputs: Vec<Output> = Vec::new();
        for depth in 0..steps.min(following.len()) {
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
}

impl Output {
    fn leading(&self, tokens: usize) -> Result<Self> {
        let [stream, final_norm, logits] =
            [&self.stream, &self.final_norm, &self.logits].map(|rows| rows.narrow(0, 0, tokens));
        Ok(Self { stream: stream?, final_norm: final_norm?, logits: logits? })
    }
}

/// The `weights`, in which the names that start with `alias` stand for those that start with `prefix`.
struct Aliased<'a> {
    weights: &'a dyn Weights,
    alias: String,
    prefix: String,
}

impl Aliased<'_> {
    fn resolve(&self, name: &str) -> String {
        name.strip_prefix(&self.alias)
            .map_or_else(|| name.to_owned(), |rest| format!("{}{rest}", self.prefix))
    }
}

impl Weights for Aliased<'_> {
    fn tensor(&self, name: &str) -> Result<Tensor> {
        self.weights.tensor(&self.resolve(name))
    }

    fn linear(&self, name: &str) -> Result<Arc<dyn Linear + '_>> {
        self.weights.linear(&self.resolve(name))
    }
}
