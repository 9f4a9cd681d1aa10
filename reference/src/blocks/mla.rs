//! Multi-head latent attention (V2 to V3.2).
//!
//! ```text
//! c^Q = N(W_qa x; w_q),   q = W_qb c^Q                  or q = W_q x with no query rank
//! q_h = [q^N_h; q^R_h],   q^R_h ← R_t q^R_h
//! [c'; k'] = W_kva x,   c_t = N(c'; w_kv),   k^R_t = R_t k'         the cache holds [c_t; k^R_t]
//!
//! expanded:   ℓ = τ (q^N_h · U_h c_j + q^R_h · k^R_j),      o_h = Σ_j p_j V_h c_j
//! absorbed:   ℓ = τ (U_hᵀ q^N_h · c_j + q^R_h · k^R_j),     o_h = V_h Σ_j p_j c_j
//! y = W_o [o_0; …; o_{H−1}]
//! ```
//!
//! Head `h` owns consecutive rows of `W_kvb`: first `U_h`, then `V_h`.

use candle_core::{Result, Tensor, bail};
use dsconform_tensor::Quantizer;
use serde::Serialize;

use super::attention::{Context, attend, attend_in_blocks, chunk_mask, per_head, selection_mask};
use super::indexer::{Indexer, IndexerInputs};
use super::norm::learned_norm;
use super::quantize::quantized;
use super::rope::{Rotary, Rotation};
use crate::math::{join, matrix, split};
use crate::{Chunk, LayerState, Probe, Scope};

/// The two equivalent orders of MLA's matmuls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Form {
    /// Keys and values are expanded from the latent.
    Expanded,
    /// The up-projection is absorbed into the query and the output.
    Absorbed,
}

/// Which earlier tokens a query may see.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Sparsity {
    /// All of them.
    Dense,
    /// Those that this layer's indexer selects.
    Indexed(Indexer),
    /// Those that the last layer with an indexer selected.
    Shared,
}

/// Llama-4 scaling: the whole query grows by `1 + β · ln(1 + floor(t / length))`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct QueryGrowth {
    /// `β`.
    pub beta: f64,
    /// The position of the first step.
    pub length: usize,
}

/// The settings of latent attention.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct LatentAttention {
    /// `H`.
    pub heads: usize,
    /// The width of `c^Q`, the config's `q_lora_rank`.
    pub query_rank: Option<usize>,
    /// `d_c`, the width of `c_t` and the config's `kv_lora_rank`.
    #[serde(rename = "latent_width")]
    pub kv_lora_rank: usize,
    /// `d_n`, the width of `q^N` and the config's `qk_nope_head_dim`.
    #[serde(rename = "plain_width")]
    pub qk_nope_head_dim: usize,
    /// `d_v`, the config's `v_head_dim`.
    #[serde(rename = "value_width")]
    pub v_head_dim: usize,
    /// The RoPE settings, whose width is `d_r`, the config's `qk_rope_head_dim`.
    pub rotary: Rotary,
    /// `ε` of the two norms inside.
    pub epsilon: f64,
    /// Whether `W_qa`, `W_kva` and `W_o` have a bias.
    pub biased: bool,
    /// Llama-4 scaling.
    pub query_growth: Option<QueryGrowth>,
    /// Which keys are visible.
    pub sparsity: Sparsity,
    /// How an FP8 KV cache quantises `c_t`.
    #[serde(skip)]
    pub cache_quantizer: Option<Quantizer>,
    /// The order of the matmuls.
    pub form: Form,
}

impl LatentAttention {
    /// `d_qk = d_n + d_r`. It sets `τ` in both forms.
    pub fn query_width(&self) -> usize {
        self.qk_nope_head_dim + self.rotary.width
    }

    /// The output `[T, d]` for the normalised input `x`.
    pub fn forward(
        &self,
        layer: &Scope,
        x: &Tensor,
        chunk: &mut Chunk,
        state: &mut LayerState,
    ) -> Result<Tensor> {
        let at = layer.enter("attn");
        let tokens = x.dim(0)?;
        let rotation = self.rotary.at(layer, &chunk.positions)?;

        let (q_latent, q) = if self.query_rank.is_some() {
            let compressed = learned_norm(&at, "q_norm", &at.affine("wq_a", x, self.biased)?, self.epsilon)?;
            let q_latent = at.given("q_latent", compressed)?;
            (q_latent.clone(), at.linear("wq_b", &q_latent)?)
        } else {
            (x.clone(), at.linear("wq", x)?)
        };
        let (q_nope, q_rope) = split(&q.reshape((tokens, self.heads, ()))?, self.qk_nope_head_dim)?;
        let q = join(&at.given("q_nope", q_nope)?, &rotation.apply(&at, "q_rope", &q_rope)?)?;
        let q = self.grown(&at, q, &chunk.positions)?;

        let cache = chunk.cached(&mut state.entries, &self.cache_entries(&at, x, &rotation)?)?; // [S, d_c + d_r]
        let keys = cache.dim(0)?;
        if let Sparsity::Indexed(indexer) = &self.sparsity {
            let inputs = IndexerInputs { x, q_latent: &q_latent, rotation: &rotation };
            chunk.selection = Some(indexer.select_tokens(
                &layer.enter("indexer"),
                &inputs,
                chunk,
                &mut state.index_keys,
            )?);
        }
        let mask = match (&self.sparsity, &chunk.selection) {
            (Sparsity::Dense, _) => chunk_mask(chunk, keys)?,
            (_, Some(selection)) => selection_mask(selection, keys)?,
            (_, None) => {
                bail!("`{}` needs the keys that an earlier layer's indexer selected", at.name("mask"))
            }
        };

        let heads = match self.form {
            Form::Expanded => self.expanded(&at, &q, &cache, &mask)?,
            Form::Absorbed => self.absorbed(&at, &q, &cache, &mask)?,
        };
        at.affine("wo", &at.given("heads", heads)?.flatten_from(1)?, self.biased)
    }

    /// Adds the tokens `x` to the caches, without attending.
    pub fn fill_cache(&self, layer: &Scope, x: &Tensor, chunk: &Chunk, state: &mut LayerState) -> Result<()> {
        let rotation = self.rotary.at(layer, &chunk.positions)?;
        state.entries.append(&self.cache_entries(&layer.enter("attn"), x, &rotation)?)?;
        if let Sparsity::Indexed(indexer) = &self.sparsity {
            state.index_keys.append(&indexer.token_keys(&layer.enter("indexer"), x, &rotation)?)?;
        }
        Ok(())
    }

    /// `[c_t; k^R_t]` for each token.
    fn cache_entries(&self, at: &Scope, x: &Tensor, rotation: &Rotation) -> Result<Tensor> {
        let (latent, key) = split(&at.affine("wkv_a", x, self.biased)?, self.kv_lora_rank)?;
        let latent = at.given("latent", learned_norm(at, "kv_norm", &latent, self.epsilon)?)?;
        let key = rotation.apply(at, "k_rope", &key.unsqueeze(1)?)?.squeeze(1)?;
        at.given("cache_entries", join(&quantized(at, "cached_latent", latent, self.cache_quantizer)?, &key)?)
    }

    fn grown(&self, at: &Probe, q: Tensor, positions: &[usize]) -> Result<Tensor> {
        let Some(QueryGrowth { beta, length }) = self.query_growth else { return Ok(q) };
        let growth =
            matrix(positions.len(), 1, |token, _| 1.0 + beta * ((positions[token] / length) as f64).ln_1p())?;
        at.value("q_grown", q.broadcast_mul(&at.value("growth", growth)?.unsqueeze(2)?)?)
    }

    fn expanded(&self, at: &Scope, q: &Tensor, cache: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let (latent, k_rope) = split(cache, self.kv_lora_rank)?;
        let expansion = at.linear("wkv_b", &latent)?.reshape((cache.dim(0)?, self.heads, ()))?;
        let (k_nope, values) = split(&expansion, self.qk_nope_head_dim)?;
        let k_nope = at.given("k_nope", k_nope)?;
        let values = at.given("values", values)?;
        let keys = join(&k_nope, &k_rope.unsqueeze(1)?.repeat((1, self.heads, 1))?)?;
        let context = Context { keys: &keys, values: &values, mask, sinks: None };
        attend_in_blocks(
            at,
            &at.given("queries", q.clone())?,
            &context,
            self.rotary.softmax_scale(self.query_width()),
        )
    }

    fn absorbed(&self, at: &Scope, q: &Tensor, cache: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let rows = self.qk_nope_head_dim + self.v_head_dim;
        let expansion = at.matrix("wkv_b")?.rows(0..self.heads * rows)?.reshape((self.heads, rows, ()))?;
        let (key_rows, value_rows) = split(&expansion.t()?, self.qk_nope_head_dim)?; // U_hᵀ, V_hᵀ
        let (q_nope, q_rope) = split(q, self.qk_nope_head_dim)?;
        let q = at.given("queries", join(&per_head(at, "q_absorbed", &key_rows, &q_nope)?, &q_rope)?)?;
        let keys = cache.unsqueeze(1)?;
        let context = Context { keys: &keys, values: &split(&keys, self.kv_lora_rank)?.0, mask, sinks: None };
        let latents = attend_in_blocks(at, &q, &context, self.rotary.softmax_scale(self.query_width()))?;
        per_head(at, "values_absorbed", &value_rows.t()?, &latents)
    }
}

/// What a decode kernel computes: absorbed queries `[T, H, d_c + d_r]` over the KV cache `[S, d_c + d_r]`.
///
/// Returns the weighted latents `[T, H, d_c]` and the log-sum-exps `[T, H]`.
pub fn attend_to_cache(
    at: &Probe,
    q: &Tensor,
    cache: &Tensor,
    kv_lora_rank: usize,
    mask: &Tensor,
    scale: f64,
) -> Result<(Tensor, Tensor)> {
    let keys = cache.unsqueeze(1)?;
    attend(at, q, &Context { keys: &keys, values: &split(&keys, kv_lora_rank)?.0, mask, sinks: None }, scale)
}
