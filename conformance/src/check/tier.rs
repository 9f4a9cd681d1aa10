//! How much `check` does.

use std::str::FromStr;

use dsconform_tensor::Generator;

use crate::{Backend, Case, Draw, Op, sample};

/// The shapes that the full tier draws for each operation.
const SAMPLES: usize = 24;

/// How much `check` does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tier {
    /// Each operation's chosen cases, and those generated from its domain, once.
    #[default]
    Quick,
    /// Those, the built-in kernels' domains as thoroughly as a candidate's, more shapes drawn at random, and on a GPU or a CPU the sizes that are benchmarked. Each CUDA call runs
    /// three times and must give the same bits; the emulator takes its warps in another order each time.
    Full,
}

impl Tier {
    pub(super) fn runs(self) -> u64 {
        if self == Self::Full { 3 } else { 1 }
    }

    /// Their shapes do not depend on the seed, so a name always means the same one.
    pub(super) fn sampled_cases(self, op: &dyn Op) -> impl Iterator<Item = Case> {
        (0..if self == Self::Full { SAMPLES } else { 0 }).map(|index| {
            let mut random = Generator::new(index as u64, op.name());
            let draws = Vec::from_iter((0..32).map(|_| random.word() as u16));
            sample(op, &mut Draw(&draws)).named(op.name(), &format!("sampled-{index}"))
        })
    }

    pub(super) fn large_cases(self, op: &dyn Op, backend: Backend) -> Vec<Case> {
        match (self, backend) {
            (Self::Quick, _) | (_, Backend::Emulator) => Vec::new(),
            (_, Backend::Gpu) => [op.benchmarks(), op.card_benchmarks()].concat(),
            _ => op.benchmarks(),
        }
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
