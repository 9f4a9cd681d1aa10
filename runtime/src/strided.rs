//! The bytes of a tensor that one of torch's operators has used on the CPU.

use std::ops::Range;

use serde::Deserialize;

/// A tensor in more pieces than this counts as some part of its span.
const MAX_PIECES: u64 = 1 << 16;

#[derive(Deserialize)]
pub struct Strided {
    address: u64,
    element_bytes: u64,
    shape: Vec<u64>,
    /// In elements.
    strides: Vec<u64>,
}

impl Strided {
    /// Adds its bytes to `ranges`, and says whether that is exact.
    pub fn add_to(&self, ranges: &mut Vec<Range<u64>>) -> bool {
        if self.shape.contains(&0) {
            return true;
        }
        let axes =
            self.strides.iter().map(|stride| stride * self.element_bytes).zip(self.shape.iter().copied());
        let mut axes = Vec::from_iter(axes.filter(|&(stride, size)| stride > 0 && size > 1));
        axes.sort_unstable();
        // The inner axes that leave no gaps make one piece.
        let mut piece = self.element_bytes;
        axes.retain(|&(stride, size)| {
            let has_gaps = stride > piece;
            piece += if has_gaps { 0 } else { stride * (size - 1) };
            has_gaps
        });
        if axes.iter().map(|axis| axis.1).product::<u64>() > MAX_PIECES {
            let reach: u64 = axes.iter().map(|(stride, size)| stride * (size - 1)).sum();
            ranges.push(self.address..self.address + reach + piece);
            return false;
        }
        let starts = axes.iter().fold(vec![self.address], |starts, &(stride, size)| {
            (0..size).flat_map(|index| starts.iter().map(move |start| start + index * stride)).collect()
        });
        ranges.extend(starts.into_iter().map(|start| start..start + piece));
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gaps_are_left_out() {
        let ranges = |shape: &[u64], strides: &[u64]| {
            let mut ranges = Vec::new();
            let tensor =
                Strided { address: 100, element_bytes: 2, shape: shape.into(), strides: strides.into() };
            let is_exact = tensor.add_to(&mut ranges);
            (Vec::from_iter(ranges.iter().map(|own| (own.start, own.end))), is_exact)
        };
        assert_eq!(ranges(&[3, 5, 4], &[1, 0, 3]), (vec![(100, 124)], true));
        assert_eq!(ranges(&[2, 3], &[10, 1]), (vec![(100, 106), (120, 126)], true));
        assert_eq!(ranges(&[2, 0], &[10, 1]), (vec![], true));
        assert_eq!(ranges(&[1 << 20], &[2]), (vec![(100, 98 + (4 << 20))], false));
    }
}
