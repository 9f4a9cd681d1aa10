//! How thoroughly `check` tests.

use std::str::FromStr;

/// How thoroughly `check` tests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tier {
    /// Runs each operation's fixed cases and those generated from its domain, once each.
    #[default]
    Quick,
    /// Also covers the built-in kernels' domains as thoroughly as a candidate's, draws more shapes at random, and runs
    /// the benchmark sizes on a GPU or a CPU. Each CUDA call runs three times and must give the same bits; the emulator
    /// schedules its warps in another order each time.
    Full,
}

impl Tier {
    /// How many times each CUDA call runs.
    pub(crate) fn runs(self) -> u64 {
        if self == Self::Full { 3 } else { 1 }
    }
}

impl FromStr for Tier {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "quick" => Ok(Self::Quick),
            "full" => Ok(Self::Full),
            _ => Err(format!("there is no tier `{text}`; the tiers are quick and full")),
        }
    }
}
