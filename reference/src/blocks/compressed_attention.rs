//! V4's attention: a sliding window plus compressed KV entries, with one KV head whose keys are also its values.
//!
//! ```text
//! c^Q = N(W_qa x; w_q),   q_h = T_t N((W_qb c^Q)_h),   v_t = T_t N(W_kv x; w_kv)        T: RoPE on the last d_r
//! M   = the last W of the v_j, and the entries g_j complete at token t (at m = 4, the indexer's top-k of them)
//! o_h = T_t⁻¹ Σ_{v ∈ M} E_v · v / (exp(sink_h) + Σ_{v ∈ M} E_v),   E_v = exp(q_h · v / sqrt(D))
//! y   = W_ob [A_0 ō_0; …; A_{G−1} ō_{G−1}]          ō_g: a run of heads; A_g: its rows of W_oa
//! ```
//!
//! V4.1 has no `N` in `q_h`, and takes [another layer's](super::shared_entries) `g_j`. Its layers without an indexer
//! use the latest top-k.

use candle_core::{Error, Result, Tensor};
use dsconform_tensor::Quantizer;
use serde::Serialize;

use super::attention::{Context, attend_in_blocks, mask, selection_mask};
use super::candidates::Candidates;
use super::compressor::Compressor;
use super::indexer::{Indexer, IndexerInputs};
use super::norm::{learned_norm, rms_norm};
use super::quantize::{quantized, rounded};
use super::rope::{Rotary, Rotation};
use super::shared_entries::SharedEntries;
use crate::math::{join, split};
use crate::{Chosen, Chunk, LayerState, Probe, Scope};

/// The settings of V4's or V4.1's attention in one layer.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct CompressedAttention {
    /// `H`.
    pub heads: usize,
    /// `D`, the config's `head_dim`.
    pub head_width: usize,
    /// The width of `c^Q`, the config's `q_lora_rank`.
    pub query_rank: usize,
    /// `W`, the config's `sliding_window`.
    pub window: usize,
    /// `m`, the compression ratio: the tokens in a compressed KV entry, or 0 for the sliding window alone.
    pub ratio: usize,
    /// The RoPE settings of everything in this layer, including the sliding window.
    pub rotary: Rotary,
    /// `G`, the config's `o_groups`.
    pub output_groups: usize,
    /// The rows of each `A_g`, the config's `o_lora_rank`.
    pub output_rank: usize,
    /// `ε` of the norms inside.
    pub epsilon: f64,
    /// Whether each query head is normalised.
    pub normalizes_heads: bool,
    /// The indexer. In V4, a query without one sees every complete compressed KV entry.
    pub indexer: Option<Indexer>,
    /// V4.1's source of `g_j`, in place of V4's compressor.
    pub sharing: Option<SharedEntries>,
    /// How the KV cache quantises `v_t`, and V4's `g_j`.
    #[serde(skip)]
    pub cache_quantizer: Option<Quantizer>,
    /// Whether that covers the RoPE channels too.
    #[serde(skip)]
    pub quantizes_rotated: bool,
}

impl CompressedAttention {
    /// This layer's compressor for entries of `width`, if it compresses.
    pub fn compressor(&self, width: usize) -> Option<Compressor<'_>> {
        (self.ratio > 0).then_some(Compressor {
            ratio: self.ratio,
            width,
            rotary: &self.rotary,
            epsilon: self.epsilon,
        })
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

        let q_latent = self.query_latent(&at, x)?;
        let mut q = at.linear("wq_b", &q_latent)?.reshape((tokens, self.heads, ()))?;
        if self.normalizes_heads {
            q = rms_norm(&at.enter("head_norm"), &q, None, self.epsilon)?;
        }
        let q = rotation.apply_to_last(&at, "q_rope", &q)?;

        let mut keys = chunk.cached(&mut state.entries, &self.window_entries(&at, x, &rotation)?)?;
        if chunk.followers.is_none() {
            state.entries.keep_last(self.window - 1)?;
        }
        self.compress(layer, x, chunk, state)?;
        let length = keys.dim(0)?;
        let mut visible =
            mask(tokens, length, |t, j| (j..j + self.window).contains(&chunk.index(t, length)))?;
        let inputs = IndexerInputs { x, q_latent: &q_latent, rotation: &rotation };
        if let Some((entries, mask)) = self.compressed(layer, &inputs, chunk, state)? {
            (keys, visible) = (Tensor::cat(&[keys, entries], 0)?, join(&visible, &mask)?);
        }

        let keys = keys.unsqueeze(1)?;
        let sinks = at.weight("attn_sink")?;
        let context = Context { keys: &keys, values: &keys, mask: &visible, sinks: Some(&sinks) };
        let heads = attend_in_blocks(
            &at,
            &at.given("queries", q)?,
            &context,
            self.rotary.softmax_scale(self.head_width),
        )?;
        let heads =
            rotation.inverse()?.apply_to_last(&at, "unrotated", &at.given("rotated_heads", heads)?)?;
        self.output(&at, &at.given("heads", heads)?)
    }

    /// Adds the tokens `x` to the caches, without attending. The sliding window forgets nothing.
    pub fn fill_cache(&self, layer: &Scope, x: &Tensor, chunk: &Chunk, state: &mut LayerState) -> Result<()> {
        let rotation = self.rotary.at(layer, &chunk.positions)?;
        state.entries.append(&self.window_entries(&layer.enter("attn"), x, &rotation)?)?;
        self.compress(layer, x, chunk, state)
    }

    /// `c^Q`.
    fn query_latent(&self, at: &Scope, x: &Tensor) -> Result<Tensor> {
        at.given("q_latent", learned_norm(at, "q_norm", &at.linear("wq_a", x)?, self.epsilon)?)
    }

    /// `v_t` for each token.
    fn window_entries(&self, at: &Scope, x: &Tensor, rotation: &Rotation) -> Result<Tensor> {
        let v = at.given("latent", learned_norm(at, "kv_norm", &at.linear("wkv", x)?, self.epsilon)?)?;
        self.cached(at, "cached_window", &rotation.apply_to_last(at, "k_rope", &v.unsqueeze(1)?)?.squeeze(1)?)
    }

    /// Caches the `g_j` that the tokens `x` complete, and the indexer's keys for them.
    fn compress(&self, layer: &Scope, x: &Tensor, chunk: &Chunk, state: &mut LayerState) -> Result<()> {
        let Some(compressor) = self.compressor(self.head_width) else { return Ok(()) };
        if let Some(sharing) = &self.sharing {
            return sharing.compress(layer, &compressor, self.indexer.as_ref(), chunk, state);
        }
        if chunk.followers.is_some() {
            return Ok(());
        }
        let positions = &chunk.positions;
        let at = layer.enter("attn.compressor");
        if let Some(new) = compressor.forward(&at, x, positions, &mut state.compressor)? {
            state.compressor.entries.append(&self.cached(&at, "cached", &new)?)?;
        }
        let Some(indexer) = &self.indexer else { return Ok(()) };
        let at = layer.enter("indexer");
        let compressor = Compressor { width: indexer.width, ..compressor };
        if let Some(new) =
            compressor.forward(&at.enter("compressor"), x, positions, &mut state.index_compressor)?
        {
            state.index_compressor.entries.append(&indexer.encode(&at, "k", new)?)?;
        }
        Ok(())
    }

    /// Returns all compressed KV entries so far and their mask `[T, entries]`, if there are any.
    fn compressed(
        &self,
        layer: &Scope,
        inputs: &IndexerInputs,
        chunk: &mut Chunk,
        state: &LayerState,
    ) -> Result<Option<(Tensor, Tensor)>> {
        if self.ratio == 0 {
            return Ok(None);
        }
        let own = &state.compressor;
        let count = own.entries.count()?;
        let length = count * self.ratio + own.open_positions.len();
        let closed =
            mask(chunk.positions.len(), count, |t, j| j < (chunk.index(t, length) + 1) / self.ratio)?;
        let mut visible = layer.enter("attn.compressor").given("visible", closed)?;
        if let Some(indexer) = &self.indexer {
            let chosen =
                self.select(layer, indexer, inputs, chunk, state.index_compressor.entries.all(), &visible)?;
            visible = selection_mask(&chosen, count)?;
            chunk.selection = self.sharing.is_some().then_some(chosen);
        } else if self.sharing.is_some() {
            let chosen =
                chunk.selection.as_ref().ok_or_else(|| Error::Msg("no earlier indexer has run".into()))?;
            visible = layer.enter("attn").given("shared_selection", selection_mask(chosen, count)?)?;
        }
        Ok(own.entries.all().map(|entries| (entries.clone(), visible)))
    }

    /// The indexer's top-k among the `visible` of its `keys`.
    fn select(
        &self,
        layer: &Scope,
        indexer: &Indexer,
        inputs: &IndexerInputs,
        chunk: &Chunk,
        keys: Option<&Tensor>,
        visible: &Tensor,
    ) -> Result<Chosen> {
        let at = layer.enter("indexer");
        let nothing = || at.choose("ids", visible, None, vec![Vec::new(); inputs.x.dim(0)?]);
        // V4.1's queries are a stage, so they are computed even while there are no keys.
        if keys.is_none() && self.sharing.is_none() {
            return nothing();
        }
        let queries = |at: &Scope, inputs: &IndexerInputs| match indexer.entry_queries(at, inputs)? {
            q if self.sharing.is_some() => rounded(at, "queries", q, indexer.quantizer),
            q => indexer.encode(at, "q", q),
        };
        let q = queries(&at, inputs)?;
        let first_level = |candidates: &Candidates| {
            let (source, x) = (layer.of_layer(candidates.source), chunk.input_of(candidates.source)?);
            let inputs =
                IndexerInputs { x, q_latent: &self.query_latent(&source.enter("attn"), x)?, ..*inputs };
            let at = source.enter("indexer");
            Result::Ok((queries(&at, &inputs)?, at, x))
        };
        let candidates = self.sharing.as_ref().and_then(|sharing| sharing.candidates.as_ref());
        let of_source = candidates.map(first_level).transpose()?;

        let Some(keys) = keys else { return nothing() };
        let own = indexer.rank(&at, inputs.x, q, keys, visible)?;
        match candidates.zip(of_source) {
            Some((candidates, (q, source, x))) if candidates.drops_any(keys.dim(0)?) => {
                candidates.select(&at, &own, &indexer.rank(&source, x, q, keys, visible)?, indexer.top_k)
            }
            _ => indexer.select(&at, &own),
        }
    }

    fn cached(&self, at: &Probe, leaf: &str, entries: &Tensor) -> Result<Tensor> {
        if self.quantizes_rotated {
            return rounded(
                at,
                "window_entries",
                at.given("cache_entries", entries.clone())?,
                self.cache_quantizer,
            );
        }
        let (plain, rotated) = split(entries, self.head_width - self.rotary.width)?;
        at.given("cache_entries", join(&quantized(at, leaf, plain, self.cache_quantizer)?, &rotated)?)
    }

    /// `y` from the heads `[T, H, D]`.
    pub fn output(&self, at: &Scope, heads: &Tensor) -> Result<Tensor> {
        let runs = heads.reshape((heads.dim(0)?, self.output_groups, ()))?;
        let down = at.matrix("wo_a")?;
        let low_rank = (0..self.output_groups).map(|group| {
            let rows = down.rows(group * self.output_rank..(group + 1) * self.output_rank)?;
            at.project(&format!("wo_a.{group}"), &rows, &runs.get_on_dim(1, group)?)
        });
        at.linear("wo_b", &Tensor::cat(&low_rank.collect::<Result<Vec<_>>>()?, 1)?)
    }
}
