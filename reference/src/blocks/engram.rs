//! V4.1's Engram, which adds a value that the last few tokens look up to each stream `X_i` ahead of a layer.
//!
//! ```text
//! e = the table's rows that the n-gram hash names, joined
//! [k_0; …; k_{n−1}; v] = W_kv e
//! δ_i  = Σ N(X_i) ⊙ N(k_i) ⊙ w^q_i ⊙ w^k_i / sqrt(d)
//! X'_i = X_i + σ(sign(δ_i) · sqrt(max(|δ_i|, 10⁻⁶))) · v          an image token gets nothing
//! ```

use candle_core::{Result, Tensor};
use serde::Serialize;

use super::ngram_hash::NgramHash;
use super::norm::rms_norm;
use crate::math::{matrix, sigmoid, split};
use crate::{Chunk, Scope};

/// The least `|δ|`, which no config states.
const LEAST_DOT: f64 = 1e-6;

/// The settings of one layer's Engram.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Engram {
    /// From tokens to rows.
    pub hash: NgramHash,
    /// The rows of the table, the config's `engram_num_embeddings`.
    pub rows: usize,
    /// The width of a row, the config's `engram_head_dim`.
    pub row_width: usize,
    /// `ε` of the two norms.
    pub epsilon: f64,
}

impl Engram {
    /// `X'` for the streams `[T, n, d]` of `chunk`. `cached` holds the ids of the tokens in the KV cache.
    pub fn forward(
        &self,
        layer: &Scope,
        streams: &Tensor,
        chunk: &Chunk,
        cached: &[usize],
    ) -> Result<Tensor> {
        let at = layer.enter("engram");
        let tokens = streams.dim(0)?;
        let e = at.given(
            "rows",
            at.look_up("embed", &self.hash.rows(&at, chunk, cached)?)?.reshape((tokens, ()))?,
        )?;
        let is_text = matrix(tokens, 1, |t, _| f64::from(Some(chunk.tokens[t]) != self.hash.image_token))?;
        at.given("streams", add_gated(&at, streams, &at.linear("wkv", &e)?, is_text, self.epsilon)?)
    }
}

/// `X'`, from `kv`, which is `W_kv e`. `is_text` is `[T, 1]`, with 0 for an image token and 1 for others.
pub fn add_gated(at: &Scope, streams: &Tensor, kv: &Tensor, is_text: Tensor, epsilon: f64) -> Result<Tensor> {
    let wide = at.wide();
    let (tokens, n, d) = streams.dims3()?;
    let (keys, value) = split(kv, n * d)?;

    let unit = |leaf, x: &Tensor| rms_norm(&wide.enter(leaf), x, None, epsilon);
    let terms = (unit("stream_norm", streams)? * unit("key_norm", &keys.reshape((tokens, n, d))?)?)?;
    let terms = wide.value("terms", terms.broadcast_mul(&(at.weight("q")? * at.weight("k")?)?)?)?;
    let dots = wide.value("dots", (wide.total("total", &terms)? / (d as f64).sqrt())?)?;
    let opening =
        wide.function("opening", &dots, |dot| sigmoid(dot.abs().max(LEAST_DOT).sqrt().copysign(dot)))?;

    let value = value.broadcast_mul(&at.given("is_text", is_text)?)?;
    at.add("sum", streams, &wide.value("added", opening.broadcast_mul(&value.unsqueeze(1)?)?)?)
}
