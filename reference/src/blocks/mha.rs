//! V1's multi-head attention.
//!
//! ```text
//! q = R_t W_q x,   k = R_t W_k x,   v = W_v x          split into heads; RoPE covers every channel
//! y = W_o Attend(q, k, v)
//! ```

use candle_core::{Result, Tensor};
use serde::Serialize;

use super::attention::{Context, attend_in_blocks, chunk_mask};
use super::rope::{Rotary, Rotation};
use crate::math::{join, split};
use crate::{Chunk, LayerState, Scope};

/// The settings of multi-head attention.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct MultiHeadAttention {
    /// `H`.
    pub heads: usize,
    /// `H_kv`, which divides `H`.
    pub key_heads: usize,
    /// `d_h`, which is also the number of RoPE channels.
    pub head_width: usize,
    /// The RoPE settings.
    pub rotary: Rotary,
    /// Whether all four matrices have a bias.
    pub biased: bool,
}

impl MultiHeadAttention {
    /// The output `[T, d]` for the normalised input `x`.
    pub fn forward(
        &self,
        layer: &Scope,
        x: &Tensor,
        chunk: &Chunk,
        state: &mut LayerState,
    ) -> Result<Tensor> {
        let at = layer.enter("attn");
        let rotation = self.rotary.at(layer, &chunk.positions)?;
        let q = at.given("queries", rotation.apply(&at, "q_rope", &self.heads_of(&at, "wq", x)?)?)?;
        let cache = chunk.cached(&mut state.entries, &self.cache_entries(&at, x, &rotation)?)?;
        let (keys, values) = split(&cache, self.head_width)?;

        let mask = chunk_mask(chunk, keys.dim(0)?)?;
        let context = Context { keys: &keys, values: &values, mask: &mask, sinks: None };
        let heads = attend_in_blocks(&at, &q, &context, self.rotary.softmax_scale(self.head_width))?;
        at.affine("wo", &at.given("heads", heads)?.flatten_from(1)?, self.biased)
    }

    /// Adds the tokens `x` to the KV cache, without attending.
    pub fn fill_cache(&self, layer: &Scope, x: &Tensor, chunk: &Chunk, state: &mut LayerState) -> Result<()> {
        let rotation = self.rotary.at(layer, &chunk.positions)?;
        state.entries.append(&self.cache_entries(&layer.enter("attn"), x, &rotation)?).map(drop)
    }

    /// `[k; v]` for each token and key head.
    fn cache_entries(&self, at: &Scope, x: &Tensor, rotation: &Rotation) -> Result<Tensor> {
        let k = rotation.apply(at, "k_rope", &self.heads_of(at, "wk", x)?)?;
        let v = at.given("values", self.heads_of(at, "wv", x)?)?;
        at.given("cache_entries", join(&k, &v)?)
    }

    fn heads_of(&self, at: &Scope, matrix: &str, x: &Tensor) -> Result<Tensor> {
        at.affine(matrix, x, self.biased)?.reshape((x.dim(0)?, (), self.head_width))
    }
}
