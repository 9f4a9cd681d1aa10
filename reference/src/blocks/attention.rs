//! The core of every attention block. Query head `h` uses key head `κ = floor(h · H_kv / H)`.
//!
//! ```text
//! p_{h,·} = softmax over the visible j of (τ · q_h · k_{j,κ}),   o_h = Σ_j p_{h,j} v_{j,κ}
//! ```

use candle_core::{Result, Tensor};

use super::softmax::softmax;
use crate::math::{matrix, tensor, with_values};
use crate::{Chunk, Probe};

/// The most logits that [`attend_in_blocks`] holds at a time, unless one query has more.
const BLOCK_LOGITS: usize = 1 << 17;

/// A mask `[T, S]`: 0 where `sees(query, key)`, otherwise `-∞`.
pub fn mask(queries: usize, keys: usize, sees: impl Fn(usize, usize) -> bool) -> Result<Tensor> {
    matrix(queries, keys, |query, key| if sees(query, key) { 0.0 } else { f64::NEG_INFINITY })
}

/// The causal mask of a chunk that ends the sequence: the last query sees every key, and each earlier one a key fewer.
pub fn causal_mask(queries: usize, keys: usize) -> Result<Tensor> {
    mask(queries, keys, |query, key| key + queries <= keys + query)
}

/// The causal mask of `chunk` over a KV cache of `keys` tokens.
pub fn chunk_mask(chunk: &Chunk, keys: usize) -> Result<Tensor> {
    mask(chunk.positions.len(), keys, |query, key| key <= chunk.index(query, keys))
}

/// The mask under which each query sees only its selected keys.
pub fn selection_mask(selection: &[Vec<usize>], keys: usize) -> Result<Tensor> {
    let mut mask = vec![f64::NEG_INFINITY; selection.len() * keys];
    for (query, selected) in selection.iter().enumerate() {
        selected.iter().for_each(|key| mask[query * keys + key] = 0.0);
    }
    tensor(mask, (selection.len(), keys))
}

/// What the queries attend to.
pub struct Context<'a> {
    /// `[S, H_kv, d_k]`.
    pub keys: &'a Tensor,
    /// `[S, H_kv, d_v]`.
    pub values: &'a Tensor,
    /// `[T, S]`.
    pub mask: &'a Tensor,
    /// `[H]`: a logit for each head, not scaled by `τ`.
    pub sinks: Option<&'a Tensor>,
}

/// The outputs `[T, H, d_v]` and log-sum-exps `[T, H]` of queries `[T, H, d_k]`.
pub fn attend(at: &Probe, q: &Tensor, context: &Context, scale: f64) -> Result<(Tensor, Tensor)> {
    let scale = at.wide().given("softmax_scale", tensor(vec![scale], 1)?)?;
    let mask = at.given("mask", context.mask.clone())?;
    weigh(at, q, &Context { mask: &mask, ..*context }, &scale)
}

/// The outputs of [`attend`], computed for a few queries at a time over the range of keys that those can see.
pub fn attend_in_blocks(at: &Probe, q: &Tensor, context: &Context, scale: f64) -> Result<Tensor> {
    let (tokens, heads, _) = q.dims3()?;
    let keys = context.keys.dim(0)?;
    let scale = at.wide().given("softmax_scale", tensor(vec![scale], 1)?)?;
    let mask = at.given("mask", context.mask.clone())?;
    let height = (BLOCK_LOGITS / (heads * keys)).max(1);
    let block = |first: usize| {
        let queries = height.min(tokens - first);
        let mask = mask.narrow(0, first, queries)?;
        let seen = with_values(&mask.max(0)?, |column| {
            let start = column.iter().position(|entry| entry.is_finite())?;
            Some(start..column.iter().rposition(|entry| entry.is_finite())? + 1)
        })?;
        let seen = seen.unwrap_or(0..keys);
        let context = Context {
            keys: &context.keys.narrow(0, seen.start, seen.len())?,
            values: &context.values.narrow(0, seen.start, seen.len())?,
            mask: &mask.narrow(1, seen.start, seen.len())?.contiguous()?,
            ..*context
        };
        Ok(weigh(at, &q.narrow(0, first, queries)?, &context, &scale)?.0)
    };
    Tensor::cat(&(0..tokens).step_by(height).map(block).collect::<Result<Vec<_>>>()?, 0)
}

fn weigh(at: &Probe, q: &Tensor, context: &Context, scale: &Tensor) -> Result<(Tensor, Tensor)> {
    let (tokens, heads, _) = q.dims3()?;
    let (keys, key_heads, _) = context.keys.dims3()?;
    let group = heads / key_heads;
    // The matmuls are batched over key heads: [T, H, n] ↔ [H_kv, T · group, n].
    let by_key_head = |x: &Tensor| x.reshape((tokens, key_heads, group, ()))?.transpose(0, 1)?.flatten(1, 2);
    let by_token = |x: Tensor| x.reshape((key_heads, tokens, group, ()))?.transpose(0, 1)?.flatten(1, 2);

    let dots = by_token(at.product("dots", &by_key_head(q)?, &context.keys.permute((1, 2, 0))?)?)?;
    // [T, H, S]
    let logits = at
        .value("logits", dots.broadcast_mul(scale)?)?
        .broadcast_add(&context.mask.reshape((tokens, 1, keys))?)?;
    let sinks =
        context.sinks.map(|sinks| at.given("sinks", sinks.clone())?.reshape((1, heads, 1))).transpose()?;
    let softmax = softmax(&at.enter("softmax"), &logits, sinks.as_ref())?;
    let values = context.values.transpose(0, 1)?;
    let out = by_token(at.product("mix", &by_key_head(&softmax.probabilities)?, &values)?)?;
    Ok((out, softmax.lse.squeeze(2)?))
}

/// `W_h x_h` for each head: `x` is `[T, H, in]` and `weights` is `[H, out, in]`.
pub fn per_head(at: &Probe, leaf: &str, weights: &Tensor, x: &Tensor) -> Result<Tensor> {
    at.product(leaf, &x.transpose(0, 1)?, &weights.t()?)?.transpose(0, 1)
}
