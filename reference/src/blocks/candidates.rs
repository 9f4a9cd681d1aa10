//! V4.1's two-level selection. One layer's indexer picks blocks of `B` compressed KV entries, and the indexers after
//! it choose only within those. `I` is an indexer's score, as in [`super::indexer`].
//!
//! ```text
//! J_{t,b} = max of I^source_{t,j} over the visible j of block b,   or +∞ for the block of the newest one
//! S_t = top_K of I_{t,·} within the blocks top_{K_B}(J_{t,·})
//! ```

use candle_core::{D, Result, Tensor};
use serde::Serialize;

use crate::math::{join, matrix, top_k_rows};
use crate::{Chosen, GroupSelection, Probe};

/// The first level of the selection.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Candidates {
    /// The layer whose indexer picks the blocks, the config's `candidate_source_layer_id`.
    pub source: usize,
    /// `B`, the config's `candidate_block_size`.
    pub block: usize,
    /// `K_B`, the config's `candidate_topk_blocks`.
    pub kept: usize,
}

impl Candidates {
    /// Whether any block is dropped among this many `entries`.
    pub fn drops_any(&self, entries: usize) -> bool {
        entries.div_ceil(self.block) > self.kept
    }

    /// `S_t`, from this layer's scores and the source's. Both are `[T, S]`, with `-∞` where an entry is not visible.
    pub fn select(&self, at: &Probe, own: &Tensor, of_source: &Tensor, top_k: usize) -> Result<Chosen> {
        let scores = self.block_scores(at, of_source)?;
        let own = self.padded(own)?;
        let within = self.within(&own, &top_k_rows(&scores, self.kept)?)?;
        let groups = GroupSelection { group_scores: &scores, kept: self.kept };
        at.choose("ids", &own, Some(groups), top_k_rows(&within, top_k)?)
    }

    /// `J`, as `[T, blocks]`.
    pub fn block_scores(&self, at: &Probe, of_source: &Tensor) -> Result<Tensor> {
        let maxima = self.padded(of_source)?.reshape((of_source.dim(0)?, (), self.block))?.max(D::Minus1)?;
        let (tokens, blocks) = maxima.dims2()?;
        let maxima = at.given("block_maxima", maxima)?.to_vec2::<f64>()?;
        let is_visible =
            |t: usize, b: usize| maxima[t].get(b).is_some_and(|&score| score > f64::NEG_INFINITY);
        let is_newest = |t, b| is_visible(t, b) && !is_visible(t, b + 1);
        let scores =
            matrix(tokens, blocks, |t, b| if is_newest(t, b) { f64::INFINITY } else { maxima[t][b] })?;
        at.given("block_scores", scores)
    }

    /// `scores`, with `-∞` outside each row's `kept` blocks.
    pub fn within(&self, scores: &Tensor, kept: &Chosen) -> Result<Tensor> {
        let (tokens, entries) = scores.dims2()?;
        let blocks = entries.div_ceil(self.block);
        let mut eligible = vec![f64::NEG_INFINITY; tokens * blocks];
        for (t, kept) in kept.iter().enumerate() {
            kept.iter().for_each(|b| eligible[t * blocks + b] = 0.0);
        }
        scores + matrix(tokens, entries, |t, j| eligible[t * blocks + j / self.block])?
    }

    /// `scores`, with `-∞` up to a whole number of blocks.
    fn padded(&self, scores: &Tensor) -> Result<Tensor> {
        let (tokens, entries) = scores.dims2()?;
        join(
            scores,
            &matrix(tokens, entries.next_multiple_of(self.block) - entries, |_, _| f64::NEG_INFINITY)?,
        )
    }
}
