//! The scheduler's view of one forward call: its tokens, and where the KV cache keeps them.

use std::ops::Range;

use dsconform_tensor::{DType, Tensor};

use super::views::{integers, lists};

pub(super) const SEQUENCES: usize = 2;
/// How many KV entries a cache has room for in each sequence.
const CAPACITY: usize = 64;

/// The tokens of one forward call.
pub(super) struct Batch {
    /// Each sequence's positions.
    pub runs: [Range<usize>; SEQUENCES],
    pub ids: Vec<usize>,
}

impl Batch {
    /// Takes as many tokens from `ids` as `runs` has positions.
    pub fn new(runs: [Range<usize>; SEQUENCES], ids: impl Iterator<Item = usize>) -> Self {
        Self { ids: ids.take(runs.iter().map(Range::len).sum()).collect(), runs }
    }

    /// Each token's sequence and position.
    pub fn tokens(&self) -> impl Iterator<Item = (usize, usize)> {
        self.runs
            .iter()
            .enumerate()
            .flat_map(|(sequence, run)| run.clone().map(move |position| (sequence, position)))
    }

    pub fn positions(&self) -> Tensor {
        integers(DType::I64, self.tokens().map(|(_, position)| position as i64))
    }
}

/// A paged KV cache with this page size. The sequences take its pages in turn.
#[derive(Clone, Copy)]
pub(super) struct Paging(pub usize);

impl Paging {
    pub fn pages(self) -> usize {
        SEQUENCES * CAPACITY / self.0
    }

    pub fn slot(self, sequence: usize, entry: usize) -> i64 {
        ((entry / self.0 * SEQUENCES + sequence) * self.0 + entry % self.0) as i64
    }

    /// The slot mapping: the slot of each token's own KV entry.
    pub fn own_slots(self, batch: &Batch) -> Vec<i64> {
        batch.tokens().map(|(sequence, position)| self.slot(sequence, position)).collect()
    }

    /// The block table, with one row for each of `sequences`.
    pub fn table(self, sequences: impl Iterator<Item = usize>) -> Tensor {
        lists(
            sequences
                .map(|sequence| Vec::from_iter((sequence as i64..self.pages() as i64).step_by(SEQUENCES))),
        )
    }

    /// Translates the KV entry indices that `ids` lists for each token into slots.
    pub fn listed_slots(self, ids: &Tensor, batch: &Batch) -> Tensor {
        let slots = |(ids, (sequence, _)): (&[i64], _)| {
            Vec::from_iter(
                ids.iter().map(|&id| usize::try_from(id).map_or(-1, |entry| self.slot(sequence, entry))),
            )
        };
        lists(ids.to_i64().chunks(ids.row_len()).zip(batch.tokens()).map(slots))
    }
}
