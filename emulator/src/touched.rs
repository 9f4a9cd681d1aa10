//! The global memory that a launch touched, for a caller that orders launches among themselves.

use std::ops::Range;

/// Ranges of addresses, in no order.
#[derive(Debug, Default)]
pub struct Touched {
    /// What it read, in any way.
    pub read: Vec<Range<u64>>,
    /// What it wrote with ordinary stores.
    pub written: Vec<Range<u64>>,
    /// What it wrote with atomic or volatile accesses.
    pub strong: Vec<Range<u64>>,
}

/// Adds `range` to `ranges`, as a part of the last one if it continues that.
pub(crate) fn extend(ranges: &mut Vec<Range<u64>>, range: Range<u64>) {
    match ranges.last_mut() {
        Some(last) if (last.start..=last.end).contains(&range.start) => last.end = last.end.max(range.end),
        _ => ranges.push(range),
    }
}

/// Adds the bytes from `address` on that `mask` has a bit for.
pub(crate) fn extend_by_mask(ranges: &mut Vec<Range<u64>>, mut address: u64, mut mask: u128) {
    while mask != 0 {
        let skipped = mask.trailing_zeros();
        let count = (mask >> skipped).trailing_ones();
        address += u64::from(skipped + count);
        extend(ranges, address - u64::from(count)..address);
        mask = (mask >> skipped).unbounded_shr(count);
    }
}
