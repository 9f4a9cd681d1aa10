//! What a sequence carries from one forward call to the next.

use std::collections::BTreeMap;

use candle_core::{Error, Result, Tensor};

/// The tokens of one sequence in one forward call: a whole prompt, a piece of one, or a decode step.
#[derive(Clone, Debug, Default)]
pub struct Chunk {
    /// Token ids.
    pub tokens: Vec<usize>,
    /// Each token's RoPE position. The causal mask follows the tokens' order, not these positions.
    pub positions: Vec<usize>,
    /// The keys that the last layer with an indexer selected for each token; later layers may share them.
    pub selection: Option<Vec<Vec<usize>>>,
    /// `[T, d]`, by layer: the normalised input of attention in the V4.1 layers whose results later ones share.
    pub inputs: BTreeMap<usize, Tensor>,
    /// For tokens that are in the KV cache already, and so need not be consecutive: how many cached tokens follow each.
    pub followers: Option<Vec<usize>>,
}

impl Chunk {
    /// Tokens at consecutive positions from `start`.
    pub fn at(start: usize, tokens: &[usize]) -> Self {
        Self {
            tokens: tokens.to_vec(),
            positions: (start..start + tokens.len()).collect(),
            ..Self::default()
        }
    }

    /// The index of its token number `token` in a KV cache of `length` tokens, which includes this chunk.
    pub fn index(&self, token: usize, length: usize) -> usize {
        length - 1 - self.followers.as_ref().map_or(self.positions.len() - 1 - token, |counts| counts[token])
    }

    /// The entry of `layer` in [`Self::inputs`].
    pub fn input_of(&self, layer: usize) -> Result<&Tensor> {
        self.inputs
            .get(&layer)
            .ok_or_else(|| Error::Msg(format!("layer {layer} is a source, but has not run")))
    }

    /// Every row of `cache`, after this chunk's `entries` are added unless it has them already.
    pub fn cached(&self, cache: &mut Rows, entries: &Tensor) -> Result<Tensor> {
        match (&self.followers, cache.all()) {
            (Some(_), Some(all)) => Ok(all.clone()),
            _ => cache.append(entries),
        }
    }
}

/// A cache that grows along its first axis.
#[derive(Clone, Debug, Default)]
pub struct Rows(Option<Tensor>);

impl Rows {
    /// Adds `new` and returns every row so far.
    pub fn append(&mut self, new: &Tensor) -> Result<Tensor> {
        let all = match &self.0 {
            Some(old) => Tensor::cat(&[old, new], 0)?,
            None => new.clone(),
        };
        Ok(self.0.insert(all.contiguous()?).clone())
    }

    /// Every row so far, if there is one.
    pub fn all(&self) -> Option<&Tensor> {
        self.0.as_ref()
    }

    /// The number of rows.
    pub fn count(&self) -> Result<usize> {
        self.all().map_or(Ok(0), |rows| rows.dim(0))
    }

    /// Forgets all but the last `count` rows.
    pub fn keep_last(&mut self, count: usize) -> Result<()> {
        if let Some(rows) = self.0.take().filter(|_| count > 0) {
            let kept = count.min(rows.dim(0)?);
            self.0 = Some(rows.narrow(0, rows.dim(0)? - kept, kept)?);
        }
        Ok(())
    }
}

/// What a compressor carries between calls.
#[derive(Clone, Debug, Default)]
pub struct CompressorState {
    /// The complete compressed KV entries, as the KV cache stores them.
    pub entries: Rows,
    /// V4.1: the same before their rounding.
    pub computed: Rows,
    /// `[tokens, 2, width]`: `u` and `z` of the incomplete block, which is never attended to.
    pub open: Rows,
    /// The positions of those tokens.
    pub open_positions: Vec<usize>,
    /// `[m, 2, e]`: the first halves of the last complete block.
    pub overlap: Option<Tensor>,
}

impl CompressorState {
    /// Adds the tokens' `values` and `logits` to the incomplete block. Returns the blocks of `m` that they complete, as
    /// `[blocks, m, 2, width]`, and the position at which each starts.
    pub fn complete_blocks(
        &mut self,
        m: usize,
        values: &Tensor,
        logits: &Tensor,
        positions: &[usize],
    ) -> Result<Option<(Tensor, Vec<usize>)>> {
        let pending = self.open.append(&Tensor::stack(&[values, logits], 1)?)?;
        self.open_positions.extend(positions);
        let blocks = self.open_positions.len() / m;
        if blocks == 0 {
            return Ok(None);
        }
        let starts = self.open_positions.drain(..blocks * m).step_by(m).collect();
        self.open.keep_last(self.open_positions.len())?;
        Ok(Some((pending.narrow(0, 0, blocks * m)?.reshape((blocks, m, 2, ()))?, starts)))
    }
}

/// One layer's caches. Each kind of attention uses only its own.
#[derive(Clone, Debug, Default)]
pub struct LayerState {
    /// The KV cache: V1's keys and values, MLA's latents, or V4's sliding window.
    pub entries: Rows,
    /// V3.2's indexer keys.
    pub index_keys: Rows,
    /// V4's compressed KV entries and incomplete block.
    pub compressor: CompressorState,
    /// The same for V4's indexer.
    pub index_compressor: CompressorState,
    /// The ids of the sequence's tokens, in a model with Engram.
    pub tokens: Vec<usize>,
}

/// Every layer's caches. The default is a new sequence.
#[derive(Clone, Debug, Default)]
pub struct State(Vec<LayerState>);

impl State {
    /// The caches of layer `index`; prediction modules follow the main layers.
    pub fn layer(&mut self, index: usize) -> &mut LayerState {
        self.0.resize_with(self.0.len().max(index + 1), LayerState::default);
        &mut self.0[index]
    }
}
