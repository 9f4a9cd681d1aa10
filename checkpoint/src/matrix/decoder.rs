//! What a weight format, or a rearrangement of stored matrices, gives to a [`super::Matrix`].

use dsconform_tensor::FloatFormat;

/// The side of a block that spans any matrix.
pub(crate) const WHOLE: usize = 1 << 30;

/// What can be read of each element of a matrix.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Plane {
    Values,
    /// The factors of the values, in a matrix that has a [`Nearest`].
    Codes,
    Scales,
    /// How far a sound quantiser typically moves the element.
    Errors,
}

pub(crate) trait Decoder: Send + Sync {
    /// Fills `out` with consecutive values of one row. `first_column` is a multiple of 256.
    fn decode(&self, row: usize, first_column: usize, out: &mut [f64]);

    /// Fills `out` with a whole row.
    fn read(&self, plane: Plane, row: usize, out: &mut [f64]);

    /// The stored bytes that decide the values, and the row at which the matrix starts within them. A view has none.
    fn stored(&self) -> Option<(Vec<&[u8]>, usize)> {
        None
    }

    /// The first element that a scale of zero erases.
    fn erased(&self) -> Option<[usize; 2]> {
        None
    }
}

/// How a quantiser rounds that takes each value to the nearest floating-point code. Each code then stands for an interval.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Nearest {
    pub codes: FloatFormat,
    /// The columns that share a scale, if there are scales.
    pub group: Option<usize>,
    /// The least that a sound quantiser makes of the largest code of a group, if it is known.
    pub least_top_code: f64,
    /// Whether the scale is rounded down, so that the top code stands for values of up to 8.
    pub clips: bool,
}

/// What a format's quantiser usually does to a matrix.
#[derive(Clone, Copy)]
pub(crate) struct Usual {
    /// The root-mean-square error on normal weights, over their root mean square.
    pub error: f64,
    /// The neighbours in a row whose largest value sets an element's step.
    pub group: usize,
}

impl Usual {
    /// Replaces a row's values by their typical errors. An outlier coarsens its group as a wider normal distribution would.
    pub fn estimate_errors(self, row: &mut [f64]) {
        let size = self.group.min(row.len()).max(1);
        // The mean square of the largest of so many normal values, to within a tenth.
        let usual_peak = (2.0 * (size as f64).ln() - 1.2).max(1.0);
        for group in row.chunks_mut(size) {
            let (sum, peak) =
                group.iter().fold((0.0, 0.0), |(sum, peak), x| (sum + x * x, f64::max(peak, x * x)));
            group.fill(self.error * (sum / group.len() as f64).max(peak / usual_peak).sqrt());
        }
    }
}
