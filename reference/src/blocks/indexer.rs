//! The indexer of V3.2, V4 and V4.1, which picks the `K` keys that a query attends to.
//!
//! ```text
//! q^I_h = Q(Had · Rot (W_Iq c^Q)_h),   γ = W_Iw x / sqrt(H_I · d_I)
//! I_{t,j} = Σ_h γ_h · max(0, q^I_h · k^I_j),   S_t = top_K of I_{t,·} over the visible j
//!
//! V3.2:   k^I_t = Q(Had · Rot LN(W_Ik x; w, b))        Rot: RoPE on the first d_r channels
//! V4:     k^I_j = Q(Had · g_j)                         Rot: RoPE on the last; g_j is from its own compressor
//! V4.1:   k^I_j is a shared one, and there is no Had
//! ```

use candle_core::{Result, Tensor};
use dsconform_tensor::Quantizer;
use serde::Serialize;

use super::attention::chunk_mask;
use super::norm::layer_norm;
use super::quantize::{hadamard, quantized};
use super::rope::{Layout, Rotation};
use crate::math::top_k_rows;
use crate::{Chunk, Probe, Rows, Scope};

/// `ε` of the V3.2 key's LayerNorm, which no config states.
const KEY_NORM_EPSILON: f64 = 1e-6;
/// The most dot products of a head and a key that are held at a time, unless one query has more.
const BLOCK_DOTS: usize = 1 << 20;

/// The settings of an indexer.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Indexer {
    /// `H_I`, the config's `index_n_heads`.
    pub heads: usize,
    /// `d_I`, the config's `index_head_dim`.
    pub width: usize,
    /// `K`: tokens in V3.2, compressed entries in V4.
    pub top_k: usize,
    /// The RoPE layout: half-split in V3.2, unlike its attention, and interleaved in GLM-5 and V4.
    pub layout: Layout,
    /// Whether `Had` is applied.
    pub hadamard: bool,
    /// `Q`.
    #[serde(skip)]
    pub quantizer: Option<Quantizer>,
}

/// What the indexer takes from its attention block.
pub struct IndexerInputs<'a> {
    /// `[T, d]`: the layer's normalised input.
    pub x: &'a Tensor,
    /// `c^Q`.
    pub q_latent: &'a Tensor,
    /// The RoPE angles of the attention block.
    pub rotation: &'a Rotation,
}

impl Indexer {
    /// V3.2: selects `S_t` among the tokens up to `t`. Token `t` itself need not be selected.
    pub fn select_tokens(
        &self,
        at: &Scope,
        inputs: &IndexerInputs,
        chunk: &Chunk,
        cache: &mut Rows,
    ) -> Result<Vec<Vec<usize>>> {
        let rotation = inputs.rotation.with_layout(self.layout);
        let q = rotation.apply_to_first(at, "q_rope", &self.queries(at, inputs)?)?;
        let keys = chunk.cached(cache, &self.token_keys(at, inputs.x, &rotation)?)?;
        self.select(
            at,
            &self.rank(at, inputs.x, self.encode(at, "q", q)?, &keys, &chunk_mask(chunk, keys.dim(0)?)?)?,
        )
    }

    /// V3.2: `k^I_t` for each token of `x`.
    pub fn token_keys(&self, at: &Scope, x: &Tensor, rotation: &Rotation) -> Result<Tensor> {
        let k = layer_norm(at, "k_norm", &at.linear("wk", x)?, KEY_NORM_EPSILON)?;
        let k = rotation.with_layout(self.layout).apply_to_first(at, "k_rope", &k.unsqueeze(1)?)?;
        self.encode(at, "k", k.squeeze(1)?)
    }

    /// V4 and V4.1: `q^I` before `Had` and `Q`.
    pub fn entry_queries(&self, at: &Scope, inputs: &IndexerInputs) -> Result<Tensor> {
        let rotation = inputs.rotation.with_layout(self.layout);
        rotation.apply_to_last(at, "q_rope", &self.queries(at, inputs)?)
    }

    /// `S_t`, from the masked scores `[T, S]`.
    pub fn select(&self, at: &Probe, ranking: &Tensor) -> Result<Vec<Vec<usize>>> {
        at.choose("ids", ranking, None, top_k_rows(ranking, self.top_k)?)
    }

    /// `Q(Had · x)`.
    pub fn encode(&self, at: &Probe, leaf: &str, x: Tensor) -> Result<Tensor> {
        let x = if self.hadamard { hadamard(at, &format!("{leaf}_hadamard"), &x)? } else { x };
        at.given(leaf, quantized(at, &format!("{leaf}_quantized"), x, self.quantizer)?)
    }

    fn queries(&self, at: &Scope, inputs: &IndexerInputs) -> Result<Tensor> {
        at.linear("wq_b", inputs.q_latent)?.reshape(((), self.heads, self.width))
    }

    /// `I` for `q^I` and `k^I`, with `-∞` where `mask` has it.
    pub fn rank(&self, at: &Scope, x: &Tensor, q: Tensor, keys: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let gamma = (at.linear("weights_proj", x)? / ((self.heads * self.width) as f64).sqrt())?;
        let blocks = (x.dim(0)? * self.heads * keys.dim(0)?).div_ceil(BLOCK_DOTS);
        let block = |(q, gamma): (Tensor, Tensor)| index_scores(at, &q, gamma, keys);
        let scores = q.chunk(blocks, 0)?.into_iter().zip(gamma.chunk(blocks, 0)?).map(block);
        Tensor::cat(&scores.collect::<Result<Vec<_>>>()?, 0)? + at.given("mask", mask.clone())?
    }
}

/// `I` as `[T, S]`, from queries `[T, H_I, d_I]`, `γ` of `[T, H_I]` and keys `[S, d_I]`.
pub fn index_scores(at: &Probe, q: &Tensor, gamma: Tensor, keys: &Tensor) -> Result<Tensor> {
    let (tokens, heads, _) = q.dims3()?;
    let dots = at.product("dots", &q.flatten_to(1)?, &keys.t()?)?.reshape((tokens, heads, ()))?;
    let rectified = at.given("rectified", dots.relu()?)?;
    at.product("scores", &at.value("gamma", gamma)?.unsqueeze(1)?, &rectified)?.squeeze(1)
}
