//! Page tables (block tables), and the batches of sequences that they describe.

use std::collections::HashMap;
use std::ops::Range;

use dsconform_tensor::DType;

use super::builder::CallBuilder;
use crate::domain::{Feature, Point};

/// The features of every operation with a page table.
pub(super) const FEATURES: [Feature; 4] = [
    Feature::flag("empty_sequences"),
    Feature::flag("shared_prefix"),
    Feature::flag("far_pages"),
    Feature::one_of("spare_columns", &["1", "0", "34"]),
];

/// Pages are repeated in a batch with more keys than this.
const MOST_DISTINCT_KEYS: usize = 2048;
/// When pages are repeated, each segment of this many keys has its own pages.
pub(super) const SEGMENT: usize = 512;
/// How many distinct keys the pages of one segment hold.
const KEYS_PER_SEGMENT: usize = 64;
/// Where pages are repeated, sequences this many apart may end in the same page.
const DISTINCT_SEQUENCES: usize = 5;

/// Which entries of a page table name the same page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sharing {
    None,
    /// All sequences share their full pages, as with prefix caching.
    Prefix,
    /// Each [`SEGMENT`] repeats a few pages, so that a long context is cheap to draw and to compute exactly.
    Repeats,
}

/// The properties of a page table that do not depend on the sequence lengths.
#[derive(Clone, Copy, Debug)]
pub(super) struct Table {
    pub sharing: Sharing,
    /// Its columns past the last page of the longest sequence.
    spare_columns: usize,
}

impl Default for Table {
    fn default() -> Self {
        Self { sharing: Sharing::None, spare_columns: 1 }
    }
}

/// The sequence lengths at `point`. The last is the longest, and each is either 0 or at least `least`.
pub(super) fn lengths_at(point: &Point, least: usize) -> Option<(Vec<usize>, Table)> {
    let batch = point.size("batch");
    let longest = point.size("length");
    let has_empty = point.has("empty_sequences");
    let length = |sequence: usize| match sequence {
        _ if sequence + 1 == batch => longest,
        _ if has_empty && sequence.is_multiple_of(3) => 0,
        _ => (longest * [2, 6, 1, 4, 7, 3, 5][sequence % 7] / 7).max(least),
    };
    let lengths = Vec::from_iter((0..batch).map(length));
    let sharing = match point.has("shared_prefix") {
        _ if lengths.iter().sum::<usize>() > MOST_DISTINCT_KEYS => Sharing::Repeats,
        true => Sharing::Prefix,
        false => Sharing::None,
    };
    let needs_neighbours = has_empty || point.has("shared_prefix");
    let table = Table { sharing, spare_columns: point.number("spare_columns") as usize };
    (longest >= least && (batch > 1 || !needs_neighbours)).then_some((lengths, table))
}

impl CallBuilder {
    /// Adds a `page_table` for sequences of these `lengths`. Its pages are shuffled, and two belong to no sequence.
    /// Returns the key positions that each page holds; for a repeated page, those of its first use.
    pub(super) fn page_table(
        &mut self,
        lengths: &[usize],
        Table { sharing, spare_columns }: Table,
        page_size: usize,
        first_page: usize,
    ) -> Vec<Range<usize>> {
        let width = lengths.iter().max().unwrap_or(&0).div_ceil(page_size) + spare_columns;
        let mut numbers = HashMap::new();
        let mut held = Vec::new();
        let mut table = vec![None; lengths.len() * width];
        for (sequence, &length) in lengths.iter().enumerate() {
            for (index, start) in (0..length).step_by(page_size).enumerate() {
                let keys = start..length.min(start + page_size);
                let (identity, keys) = match sharing {
                    Sharing::Prefix if keys.len() == page_size => ([0, index, 0], keys),
                    Sharing::Repeats if keys.end < length => {
                        let choice = self.random.below(KEYS_PER_SEGMENT.div_ceil(page_size));
                        ([0, start / SEGMENT, choice], keys)
                    }
                    Sharing::Repeats => ([1 + sequence % DISTINCT_SEQUENCES, index, length], keys),
                    _ => ([1 + sequence, index, 0], keys),
                };
                table[sequence * width + index] = Some(*numbers.entry(identity).or_insert_with(|| {
                    held.push(keys);
                    held.len() - 1
                }));
            }
        }
        let places = self.random.permutation(held.len() + 2);
        let table = Vec::from_iter(
            table.into_iter().map(|page| page.map_or(-1, |page| (first_page + places[page]) as i64)),
        );
        self.integers("page_table", DType::I32, &[lengths.len(), width], &table);
        self.set("first_page", first_page);
        let mut keys_of = vec![0..0; places.len()];
        places.into_iter().zip(held).for_each(|(place, keys)| keys_of[place] = keys);
        keys_of
    }
}
