//! Where in a tensor its errors lie.

use serde::{Deserialize, Serialize};

/// A tensor's errors on a coarse grid. Columns are its last axis, and rows all the others.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HeatMap {
    /// The tensor's shape.
    pub shape: Vec<usize>,
    /// A string for each band of rows, with a character for each band of columns. The base-36 digit `d`, up to `w`,
    /// says that the worst element there is off by at least `2^d` times what rounding should cost; `0` holds all
    /// below 2. `x` is a value that is finite on one side only.
    pub cells: Vec<String>,
}

impl HeatMap {
    /// The most bands of rows and of columns.
    pub(crate) const GRID: [usize; 2] = [32, 64];

    /// `error` gives that of the element at a row-major offset, as a multiple of what rounding should cost.
    pub fn new(shape: &[usize], error: impl Fn(usize) -> f64) -> Self {
        let [rows, columns] = Self::extent(shape);
        let bands = |length: usize, most: usize| {
            let count = length.min(most);
            (0..count).map(move |band| band * length / count..(band + 1) * length / count)
        };
        let level = |offset| match error(offset) {
            error if error.is_nan() => 'x',
            error => char::from_digit(error.log2().clamp(0.0, 32.0) as u32, 36).unwrap_or('w'),
        };
        let cells = bands(rows, Self::GRID[0]).map(|own_rows| {
            let worst = bands(columns, Self::GRID[1]).filter_map(|own| {
                own_rows
                    .clone()
                    .flat_map(|row| own.clone().map(move |at| row * columns + at))
                    .map(level)
                    .max()
            });
            worst.collect()
        });
        Self { shape: shape.to_vec(), cells: cells.collect() }
    }

    /// The rows and the columns of a tensor.
    pub(crate) fn extent(shape: &[usize]) -> [usize; 2] {
        let (columns, others) = shape.split_last().unwrap_or((&1, &[]));
        [others.iter().fold(1, |rows, &length| length.saturating_mul(rows)), *columns]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_shows_its_worst_element() {
        let errors = [0.0, 1.9, 2.0, 40.0, f64::INFINITY, f64::NAN];
        assert_eq!(HeatMap::new(&[2, 3], |at| errors[at]).cells, ["001", "5wx"]);
        let wide = HeatMap::new(&[5, 20, 1000], |at| if at == 99_999 { 9.0 } else { 1.0 });
        assert_eq!(wide.cells.concat(), format!("{}3", "0".repeat(32 * 64 - 1)));
    }
}
