//! V4's compressor, which pools each block of `m` tokens into one compressed KV entry of width `e`.
//!
//! ```text
//! u_t = W_kv x_t,   z_t = W_gate x_t + ape[t mod m]
//! p_j = Σ_members softmax(z) ⊙ u                  one softmax for each channel
//! g_j = T_{jm} N(p_j; w)                          T applies RoPE to the last d_r channels
//! ```
//!
//! The members of entry `j` are the tokens of block `j`. At `m = 4` the projections are twice as wide: a block
//! gives its second halves to its own entry and its first halves to the next.

use candle_core::{Result, Tensor};

use super::norm::learned_norm;
use super::rope::Rotary;
use super::softmax::softmax;
use crate::math::split;
use crate::{CompressorState, Scope};

/// The ratio at which blocks overlap.
const OVERLAPPING_RATIO: usize = 4;

/// The settings of a compressor.
#[derive(Clone, Debug)]
pub struct Compressor<'a> {
    /// `m`.
    pub ratio: usize,
    /// `e`.
    pub width: usize,
    /// The layer's RoPE settings.
    pub rotary: &'a Rotary,
    /// `ε` of the norm.
    pub epsilon: f64,
}

impl Compressor<'_> {
    /// The width of `u` and `z`.
    pub fn projected_width(&self) -> usize {
        if self.ratio == OVERLAPPING_RATIO { 2 * self.width } else { self.width }
    }

    /// Returns `g_j` as `[blocks, e]` for the blocks that the tokens `x` complete, if there are any.
    pub fn forward(
        &self,
        at: &Scope,
        x: &Tensor,
        positions: &[usize],
        state: &mut CompressorState,
    ) -> Result<Option<Tensor>> {
        let gates = at.wide().linear("wgate", x)?;
        self.pool(at, at.wide().linear("wkv", x)?, &gates, positions, state)
    }

    /// The same from the tokens' projections, `W_kv x` and `W_gate x`.
    pub fn pool(
        &self,
        at: &Scope,
        values: Tensor,
        gates: &Tensor,
        positions: &[usize],
        state: &mut CompressorState,
    ) -> Result<Option<Tensor>> {
        let wide = at.wide();
        let m = self.ratio;
        let slots: Vec<usize> =
            (0..positions.len()).map(|token| (state.open_positions.len() + token) % m).collect();
        let logits = wide.add("logits", gates, &at.look_up("ape", &slots)?)?;
        let Some((blocks, starts)) = state.complete_blocks(m, &values, &logits, positions)? else {
            return Ok(None);
        };

        let mut pooled = Vec::new();
        for block in 0..starts.len() {
            let members = self.members(blocks.get(block)?, &mut state.overlap)?;
            let [values, logits] = [0, 1].map(|part| members.get_on_dim(1, part)?.t()); // [e, members]
            let weights = softmax(&wide.enter("softmax"), &logits?, None)?.probabilities;
            pooled.push(wide.total("pooled", &wide.value("weighted", (weights * values?)?)?)?.t()?);
        }
        let entries = learned_norm(at, "norm", &Tensor::cat(&pooled, 0)?, self.epsilon)?.unsqueeze(1)?;
        let rotated = self.rotary.at(at, &starts)?.apply_to_last(at, "rotated", &entries)?;
        Ok(Some(at.given("entries", rotated.squeeze(1)?)?))
    }

    /// Returns `[members, 2, e]` for one complete block. A sequence's first block has no earlier block to overlap with.
    fn members(&self, block: Tensor, overlap: &mut Option<Tensor>) -> Result<Tensor> {
        if self.ratio != OVERLAPPING_RATIO {
            return Ok(block);
        }
        let (first_halves, second_halves) = split(&block, self.width)?;
        match overlap.replace(first_halves) {
            Some(previous) => Tensor::cat(&[previous, second_halves], 0),
            None => Ok(second_halves),
        }
    }
}
