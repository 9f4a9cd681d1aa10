//! Launches a grid of serving size, but runs only some of its blocks.

use dsconform_tensor::Settings;
use serde::{Deserialize, Serialize};

use crate::LaunchError;

/// The fewest warp instructions that a kernel is taken to spend on a row.
const STEPS_PER_ROW: u64 = 500;
/// Blocks beyond the tail's share, for a tile that straddles its start and a grid that is rounded up.
const MARGIN: u64 = 2;

/// Which blocks run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ChosenBlocks {
    /// Those whose results are judged.
    Ends(Ends),
    /// Enough for a [trace](crate::trace) that stands for the grid. The results mean nothing, and after such a launch
    /// all memory counts as initialised.
    Sample {
        /// Whether whoever launches the kernel is to have ptxas count its registers.
        counts_registers: bool,
    },
}

/// Asks for the blocks that probably compute the last `tail` of a call's `rows`. Those lie at one end of the grid's
/// longest axis, or at the other if the kernel counts backwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ends {
    /// The rows of the call, such as its tokens.
    pub rows: u64,
    /// How many of them are judged.
    pub tail: u64,
    /// The most warp instructions that one block may take.
    pub step_limit: u64,
}

const ENDS: [&str; 3] = ["chosen_blocks.rows", "chosen_blocks.tail", "chosen_blocks.step_limit"];
const SAMPLE: &str = "chosen_blocks.sample_counts_registers";

impl ChosenBlocks {
    /// What a call's `settings` ask for.
    pub fn of(settings: &Settings) -> Option<Self> {
        if let Ok(counts_registers) = settings.flag(SAMPLE) {
            return Some(Self::Sample { counts_registers });
        }
        let [rows, tail, step_limit] = ENDS.map(|name| settings.count(name).ok().map(|own| own as u64));
        Some(Self::Ends(Ends { rows: rows?, tail: tail?, step_limit: step_limit? }))
    }

    /// The inverse of [`Self::of`].
    pub fn ask(self, settings: &mut Settings) {
        match self {
            Self::Ends(Ends { rows, tail, step_limit }) => {
                for (name, count) in ENDS.into_iter().zip([rows, tail, step_limit]) {
                    settings.set(name, count as usize);
                }
            }
            Self::Sample { counts_registers } => settings.set(SAMPLE, counts_registers),
        }
    }

    /// Whether `chosen` is a sample whose registers are to be counted.
    pub fn needs_registers(chosen: Option<Self>) -> bool {
        chosen == Some(Self::Sample { counts_registers: true })
    }
}

impl Ends {
    /// The indices of the chosen clusters in a grid of `size` clusters, in order.
    pub(crate) fn clusters(self, size: [u32; 3]) -> Result<Vec<u64>, LaunchError> {
        let size = size.map(u64::from);
        let longest = size.into_iter().max().unwrap_or(1);
        if self.rows / longest * STEPS_PER_ROW > self.step_limit {
            return Err(Self::too_long());
        }
        let axis = size.iter().position(|&extent| extent == longest).unwrap_or(0);
        let at_each_end = (longest * self.tail).div_ceil(self.rows) + MARGIN;
        let ends = (0..at_each_end.min(longest))
            .chain(longest.saturating_sub(at_each_end).max(at_each_end)..longest);
        let [xs, ys, zs] = &[0, 1, 2].map(|own| match own == axis {
            true => Vec::from_iter(ends.clone()),
            false => Vec::from_iter(0..size[own]),
        });
        let rows = zs.iter().flat_map(|z| ys.iter().map(move |y| (z * size[1] + y) * size[0]));
        Ok(rows.flat_map(|row| xs.iter().map(move |x| row + x)).collect())
    }

    pub(crate) fn too_long() -> LaunchError {
        LaunchError::OutOfReach(
            "each of its blocks loops over too many rows for the emulator to run it at this size".into(),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ends_of_the_longest_axis_run_with_all_of_the_others() {
        let chosen = Ends { rows: 4000, tail: 4, step_limit: 100_000 };
        assert_eq!(chosen.clusters([1000, 1, 1]).unwrap(), [0, 1, 2, 997, 998, 999]);
        assert_eq!(chosen.clusters([2, 1000, 1]).unwrap()[4..8], [4, 5, 1994, 1995]);
        assert!(matches!(chosen.clusters([8, 1, 1]), Err(LaunchError::OutOfReach(_))));
    }
}
