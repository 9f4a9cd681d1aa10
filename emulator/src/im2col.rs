//! The pixels that a copy in an `im2col` mode takes, one after another, from a batch of images.

use std::ops::Range;

/// `.im2col::w::128` takes this many pixels, whatever its map says.
const FIXED_PIXELS: usize = 128;
const MAX_HALO: i64 = 511;
const MAX_WIDE_OFFSET: i64 = 31;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    /// `.im2col` and `.im2col_no_offs`
    Spatial,
    /// `.im2col::w`, which keeps to one row of each image.
    Wide,
    /// `.im2col::w::128`
    Wide128,
}

/// An axis that the walk moves along.
pub(crate) struct Span {
    /// Its index among a copy's coordinates.
    pub axis: usize,
    /// Where the corner of the filter may be.
    pub range: Range<i64>,
    pub step: i64,
}

/// What a tensor map for `im2col` has in place of a box.
pub(crate) struct Window {
    pub mode: Mode,
    pub pixels: usize,
    /// W, H and D, as far as the mode and the rank have them.
    pub spans: Vec<Span>,
}

/// The bits that a corner or an offset has along each of so many spatial axes. All of them share 16.
pub(crate) fn bits_per_axis(axes: usize) -> usize {
    16 / axes.max(1)
}

impl Window {
    /// The coordinates of each pixel of a copy from `start`. `operands` are the offsets within the filter, of which a
    /// store has none, or in the wide modes `wHalo` and `wOffset`. An error says what the copy needs.
    pub fn pixels(&self, start: &[i64], operands: &[i64]) -> Result<Vec<Vec<i64>>, &'static str> {
        let (count, offsets) = match (self.mode, operands) {
            (Mode::Spatial, _)
                if operands.iter().any(|offset| offset >> bits_per_axis(self.spans.len()) != 0) =>
            {
                return Err("offsets below 2^16, 2^8 or 2^5 for 3, 4 or 5 dimensions");
            }
            (Mode::Spatial, _) => (self.pixels, operands),
            (mode, [halo @ 0..=MAX_HALO, 0..=MAX_WIDE_OFFSET]) => (
                if mode == Mode::Wide128 { FIXED_PIXELS } else { self.pixels } + *halo as usize,
                &operands[1..],
            ),
            _ => return Err("a `wHalo` below 512 and a `wOffset` below 32"),
        };
        // A wide copy may start to the left of its bounding box.
        let is_inside = |Span { axis, range, .. }: &Span| {
            start[*axis] < range.end && (self.mode != Mode::Spatial || start[*axis] >= range.start)
        };
        if !self.spans.iter().all(is_inside) {
            return Err("a copy to start within its bounding box");
        }
        let mut corner = start.to_vec();
        let pixel = |_| {
            let mut pixel = corner.clone();
            self.spans.iter().zip(offsets).for_each(|(span, offset)| pixel[span.axis] += offset);
            self.advance(&mut corner);
            pixel
        };
        Ok((0..count).map(pixel).collect())
    }

    fn advance(&self, corner: &mut [i64]) {
        for Span { axis, range, step } in &self.spans {
            corner[*axis] += step;
            if corner[*axis] < range.end {
                return;
            }
            corner[*axis] = range.start;
        }
        corner[corner.len() - 1] += 1;
    }
}
