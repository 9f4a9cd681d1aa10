//! `mla/decode`. Neighbouring sequences of one length form a batch, whose KV entries are gathered beforehand.

use anyhow::Result;
use dsconform_tensor::Call;

use crate::ops::tensors::{counts, floats, paged_slots, write};

pub(crate) struct Attention {
    /// A sequence's queries times its heads. All of them read the same KV entries.
    pub rows: usize,
    pub width: usize,
    pub kv_lora_rank: usize,
    pub scale: f64,
    queries: usize,
    heads: usize,
    lengths: Vec<usize>,
}

pub(crate) struct Batch {
    pub sequences: usize,
    pub keys: usize,
    /// `[sequences, rows, width]`.
    pub q: Vec<f32>,
    /// `[sequences, keys, width]`.
    pub entries: Vec<f32>,
    /// `[rows, keys]`, if some row does not see every key.
    pub mask: Option<Vec<f32>>,
}

impl Attention {
    pub fn of(call: &Call) -> Result<Self> {
        let [_, queries, heads, width] = call.inputs.dims("q")?;
        let kv_lora_rank = call.outputs.require("out")?.row_len();
        let scale = call.settings.number("softmax_scale")?;
        Ok(Self {
            rows: queries * heads,
            width,
            kv_lora_rank,
            scale,
            queries,
            heads,
            lengths: counts(call, "lengths")?,
        })
    }

    /// Sequences without keys are in none of them.
    pub fn batches(&self, call: &Call) -> Result<Vec<Batch>> {
        let Self { rows, width, .. } = *self;
        let [_, page_size, _] = call.inputs.dims("cache")?;
        let q = floats(call.inputs.require("q")?);
        let cache = call.inputs.require("cache")?;
        let cache_scale =
            call.settings.number("k_scale").ok().filter(|_| cache.dtype().size() == 1).unwrap_or(1.0) as f32;
        let cache = floats(cache);

        let mut batches = Vec::new();
        let mut first = 0;
        for run in paged_slots(call, &self.lengths, page_size)?.chunk_by(|a, b| a.len() == b.len()) {
            let sequences = run.len();
            let keys = run[0].len();
            let own = &q[first * rows * width..];
            first += sequences;
            if keys == 0 {
                continue;
            }
            let stored = run.iter().flatten().flat_map(|slot| &cache[slot * width..][..width]);
            let bias =
                |at: usize| if at % keys < self.seen(keys, at / keys) { 0.0 } else { f32::NEG_INFINITY };
            batches.push(Batch {
                sequences,
                keys,
                q: own[..sequences * rows * width].to_vec(),
                entries: stored.map(|value| value * cache_scale).collect(),
                mask: (self.queries > 1).then(|| (0..rows * keys).map(bias).collect()),
            });
        }
        Ok(batches)
    }

    /// Writes each batch's `[sequences, rows, kv_lora_rank]`.
    pub fn store_out<'a>(&self, batches: impl Iterator<Item = &'a Vec<f32>>, call: &mut Call) -> Result<()> {
        write(call, "out", 0.., &self.padded(batches, self.kv_lora_rank, 0.0))
    }

    /// Writes each batch's `[sequences, rows]`.
    pub fn store_lse<'a>(&self, batches: impl Iterator<Item = &'a Vec<f32>>, call: &mut Call) -> Result<()> {
        write(call, "lse", 0.., &self.padded(batches, 1, f32::NEG_INFINITY))
    }

    /// How many of a sequence's `length` keys its `row` sees.
    fn seen(&self, length: usize, row: usize) -> usize {
        (length + row / self.heads + 1).saturating_sub(self.queries)
    }

    /// A row that sees no key is padding, of which the libraries know nothing.
    fn padded<'a>(
        &self,
        batches: impl Iterator<Item = &'a Vec<f32>>,
        width: usize,
        padding: f32,
    ) -> Vec<f32> {
        let mut computed = batches.flat_map(|values| values.chunks(width));
        let all_rows = self.lengths.iter().flat_map(|&length| (0..self.rows).map(move |row| (length, row)));
        let values = all_rows.flat_map(|(length, row)| {
            let own = if length > 0 { computed.next() } else { None };
            own.filter(|_| self.seen(length, row) > 0).map_or(vec![padding; width], <[f32]>::to_vec)
        });
        values.collect()
    }
}
