//! V1's multi-head attention.
//!
//! ```text
//! q = R_t W_q x,   k = R_t W_k x,   v = W_v x          split into heads; RoPE covers every channel
//! y = W_o Attend(q, k, v)
//! ```

use candle_core::{Result, Tensor};
use serde::Serialize;

use super::attention::{Context, attend, causal_mask};
use super::rope::Rotary;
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
        let tokens = x.dim(0)?;
        let rotation = self.rotary.at(layer, &chunk.positions)?;
        let heads_of = |leaf| at.affine(leaf, x, self.biased)?.reshape((tokens, (), self.head_width));

        let q = rotation.apply(&at, "q_rope", &heads_of("wq")?)?;
        let k = rotation.apply(&at, "k_rope", &heads_of("wk")?)?;
        let v = at.given("values", heads_of("wv")?)?;
        let (keys, values) = split(&state.entries.append(&join(&k, &v)?)?, self.head_width)?;

        let mask = causal_mask(tokens, keys.dim(0)?)?;
        let context = Context { keys: &keys, values: &values, mask: &mask, sinks: None };
        let (heads, _) = attend(&at, &q, &context, self.rotary.softmax_scale(self.head_width))?;
        at.affine("wo", &at.given("heads", heads)?.flatten_from(1)?, self.biased)
    }
}
