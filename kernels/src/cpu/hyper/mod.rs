//! V4's hyper-connections.

mod few_rows;
mod mixing;
mod projection;
mod read;
mod write;

use crate::contract::STREAMS;
use crate::cpu::simd::MAX_LANES;

/// The most tokens that are projected together. Their coefficients then take a lane each.
const BLOCK: usize = 4 * MAX_LANES;

/// A number for each token of a block.
type PerToken = [f32; BLOCK];

/// One token's streams, from the start of `streams`.
#[inline(always)]
fn split_streams<T>(streams: &[T], hidden: usize) -> [&[T]; STREAMS] {
    let mut rows = [streams; STREAMS];
    for (stream, row) in rows.iter_mut().enumerate() {
        *row = &streams[stream * hidden..][..hidden];
    }
    rows
}
