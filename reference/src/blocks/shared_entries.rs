//! V4.1's compressed KV entries and indexer keys. Only a *source* layer has their weights, and the layers after it
//! attend to its entries. Below, `x` is the normalised input of the source.
//!
//! ```text
//! m = 1:   c_j = N(W_kv x_j; w)
//! m > 1:   c_j = N(Σ_{t in block j} softmax(W_gate x_t) ⊙ W_kv x_t; w)        one softmax for each channel
//! g_j = Q(T_{jm} c_j),   k^I_j = Q^I(T_{jm} N(W_Ik c_j; w_k))                 T: RoPE on the last d_r
//! ```
//!
//! Engines store the entries once. Here each layer computes them again, so that its caches depend on no other's.
//!
//! FP4 is so coarse that it would hide most faults in what follows, unless a trace holds the rounded values. They are
//! therefore probed with one row for each token, as a trace has them: the entry that the token completes, or zeros.

use candle_core::{Result, Tensor};
use dsconform_tensor::Quantizer;
use serde::Serialize;

use super::candidates::Candidates;
use super::compressor::Compressor;
use super::indexer::Indexer;
use super::norm::learned_norm;
use super::quantize::rounded;
use super::softmax::softmax;
use crate::math::matrix;
use crate::{Chunk, CompressorState, LayerState, Probe, Rows, Scope};

/// Where a V4.1 layer's compressed KV entries come from.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct SharedEntries {
    /// The latest of the config's `kv_source_layer_ids`, which may be this layer.
    pub source: usize,
    /// The blocks to which this layer's indexer is confined.
    pub candidates: Option<Candidates>,
    /// `Q`.
    #[serde(skip)]
    pub quantizer: Option<Quantizer>,
}

impl SharedEntries {
    /// Caches the `g_j` that `chunk` completes, and their keys if this layer has an `indexer`.
    pub fn compress(
        &self,
        layer: &Scope,
        compressor: &Compressor,
        indexer: Option<&Indexer>,
        chunk: &Chunk,
        state: &mut LayerState,
    ) -> Result<()> {
        let source = layer.of_layer(self.source);
        if chunk.followers.is_none() {
            self.compute(&source, compressor, indexer.is_some(), chunk, state)?;
        }
        let m = compressor.ratio;
        let length = m * state.compressor.computed.count()? + state.compressor.open_positions.len();
        let ends = (0..chunk.positions.len()).map(|t| chunk.index(t, length) + 1);
        let completed = Vec::from_iter(ends.map(|end| end.is_multiple_of(m).then(|| end / m - 1)));
        let mut caches =
            vec![("attn.shared_entries", compressor.width, self.quantizer, &mut state.compressor)];
        caches.extend(
            indexer.map(|own| ("indexer.shared_keys", own.width, own.quantizer, &mut state.index_compressor)),
        );
        for (leaf, width, quantizer, cache) in caches {
            let rows = rounded(&source, leaf, by_token(&cache.computed, width, &completed)?, quantizer)?;
            let tokens =
                Vec::from_iter((0..completed.len() as u32).filter(|&t| completed[t as usize].is_some()));
            if chunk.followers.is_none() && !tokens.is_empty() {
                cache
                    .entries
                    .append(&rows.contiguous()?.index_select(&Tensor::new(tokens, rows.device())?, 0)?)?;
            }
        }
        Ok(())
    }

    /// Adds `g_j` and `k^I_j`, not yet rounded, to [`CompressorState::computed`].
    fn compute(
        &self,
        source: &Scope,
        compressor: &Compressor,
        needs_keys: bool,
        chunk: &Chunk,
        state: &mut LayerState,
    ) -> Result<()> {
        let at = source.enter("attn.compressor");
        let x = chunk.input_of(self.source)?;
        let Some((pooled, starts)) = pool(&at, compressor.ratio, x, &chunk.positions, &mut state.compressor)?
        else {
            return Ok(());
        };
        let latents = at.given("latents", learned_norm(&at, "norm", &pooled, compressor.epsilon)?)?;
        let rotation = compressor.rotary.at(&at, &starts)?;
        let rotated =
            |at: &Scope, leaf, x: &Tensor| rotation.apply_to_last(at, leaf, &x.unsqueeze(1)?)?.squeeze(1);

        let entries = at.given("entries", rotated(&at, "rotated", &latents)?)?;
        state.compressor.computed.append(&at.given("cache_entries", entries)?)?;
        if needs_keys {
            let at = source.enter("indexer");
            let keys = learned_norm(&at, "k_norm", &at.linear("wk", &latents)?, compressor.epsilon)?;
            state.index_compressor.computed.append(&rotated(&at, "k_rope", &keys)?)?;
        }
        Ok(())
    }
}

/// For each token, the row of `entries` that it has `completed`, or zeros.
fn by_token(entries: &Rows, width: usize, completed: &[Option<usize>]) -> Result<Tensor> {
    let zeros = matrix(1, width, |_, _| 0.0)?;
    let row = |&entry| entries.all().zip(entry).map_or(Ok(zeros.clone()), |(all, j)| all.narrow(0, j, 1));
    Tensor::cat(&completed.iter().map(row).collect::<Result<Vec<_>>>()?, 0)
}

/// The argument of `N` in `c_j`, and the position `jm`, for the blocks that the tokens `x` complete.
fn pool(
    at: &Scope,
    m: usize,
    x: &Tensor,
    positions: &[usize],
    state: &mut CompressorState,
) -> Result<Option<(Tensor, Vec<usize>)>> {
    if m == 1 {
        return Ok(Some((at.linear("wkv", x)?, positions.to_vec())));
    }
    let wide = at.wide();
    pool_blocks(at, m, &wide.linear("wkv", x)?, &wide.linear("wgate", x)?, positions, state)
}

/// The same for `m > 1`, from each token's two projections.
pub fn pool_blocks(
    at: &Probe,
    m: usize,
    values: &Tensor,
    logits: &Tensor,
    positions: &[usize],
    state: &mut CompressorState,
) -> Result<Option<(Tensor, Vec<usize>)>> {
    let wide = at.wide();
    let Some((blocks, starts)) = state.complete_blocks(m, values, logits, positions)? else {
        return Ok(None);
    };
    let [values, logits] = [0, 1].map(|part| blocks.get_on_dim(2, part)?.t()?.contiguous()); // [blocks, e, m]
    let weights = softmax(&wide.enter("softmax"), &logits?, None)?.probabilities;
    let pooled = wide.total("pooled", &wide.value("weighted", (weights * values?)?)?)?;
    Ok(Some((at.value("narrowed", pooled.squeeze(2)?)?, starts)))
}
