//! `indexer/scores`. Keys are gathered and dequantised beforehand, and the weights take every scale.

use anyhow::Result;
use dsconform_tensor::{Call, DType};

use crate::ops::tensors::{counts, decoded, floats, paged_slots, write};

const PAGE_KEYS: usize = 64;

pub(crate) struct Indexer {
    pub queries: usize,
    pub heads: usize,
    pub width: usize,
    /// How many keys each query sees.
    lengths: Vec<usize>,
    /// The largest of those in each sequence.
    longest: Vec<usize>,
}

pub(crate) struct Sequence {
    pub length: usize,
    /// `[length, width]`.
    pub keys: Vec<f32>,
    /// `[queries, heads, width]`.
    pub q: Vec<f32>,
    /// `[queries, heads]`.
    pub weights: Vec<f32>,
}

impl Indexer {
    pub fn of(call: &Call) -> Result<Self> {
        let [_, queries, heads, width] = call.inputs.dims("q")?;
        let lengths = counts(call, "lengths")?;
        let longest = lengths.chunks(queries).map(|own| own.iter().copied().max().unwrap_or(0)).collect();
        Ok(Self { queries, heads, width, lengths, longest })
    }

    /// Those that have keys.
    pub fn sequences(&self, call: &Call) -> Result<Vec<Sequence>> {
        let (rows, width) = (self.queries * self.heads, self.width);
        let cache = call.inputs.require("cache")?;
        let bytes = cache.to_bytes();
        let q = floats(call.inputs.require("q")?);
        let mut weights = floats(call.inputs.require("weights")?);
        let scale = call.settings.number("scale").unwrap_or(1.0) as f32;
        let q_scales = call.inputs.get("q_scales").map_or(vec![1.0; weights.len()], floats);
        weights.iter_mut().zip(q_scales).for_each(|(weight, own)| *weight *= own * scale);
        let key = |&slot: &usize| {
            let page = &bytes[slot / PAGE_KEYS * cache.row_len()..];
            let offset = slot % PAGE_KEYS;
            let scale = DType::F32.decode(&page[PAGE_KEYS * width + 4 * offset..][..4]) as f32;
            decoded(DType::F8E4M3, &page[offset * width..][..width]).map(move |code| code * scale)
        };
        let sequence = |(index, slots): (usize, &Vec<usize>)| Sequence {
            length: slots.len(),
            keys: slots.iter().flat_map(key).collect(),
            q: q[index * rows * width..][..rows * width].to_vec(),
            weights: weights[index * rows..][..rows].to_vec(),
        };
        let slots = paged_slots(call, &self.longest, PAGE_KEYS)?;
        Ok(slots.iter().enumerate().filter(|(_, slots)| !slots.is_empty()).map(sequence).collect())
    }

    /// Writes each sequence's `[queries, length]`, with `-∞` past each query's own length.
    pub fn store(&self, scores: Vec<Vec<f32>>, call: &mut Call) -> Result<()> {
        let mut computed = scores.into_iter().flatten();
        let width = call.outputs.require("scores")?.row_len();
        self.lengths.iter().enumerate().try_for_each(|(query, &length)| {
            let mut row = Vec::from_iter(computed.by_ref().take(self.longest[query / self.queries]));
            row.truncate(length);
            row.resize(width, f32::NEG_INFINITY);
            write(call, "scores", [query], &row)
        })
    }
}
