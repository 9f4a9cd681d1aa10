//! The options of `check`.

use std::path::PathBuf;

use dsconform_candidates::Manifest;

use super::{Baseline, CaseList, Shard};
use crate::{Backend, Card, Tier};

/// What to check. The default is everything that can run on this machine.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CheckOptions {
    /// Runs the cases that any of these selects; all if there are none.
    pub filters: Vec<String>,
    /// Runs these backends. With none, and no candidates, it runs all that are available.
    pub backends: Vec<Backend>,
    /// Your own kernels, at most one for each operation. They run as the backend `candidate`.
    pub candidates: Vec<Manifest>,
    /// A model's config or checkpoint. Cases of its sizes and settings run in place of the built-in ones.
    pub config: Option<PathBuf>,
    /// Sizes and features, as in `length=32768,queries=4`. Cases of that shape run in place of the built-in ones.
    pub shape: Option<String>,
    /// Seeds the inputs, the judge's replicas and the emulator's warp order.
    pub seed: u64,
    /// How thoroughly to check.
    pub tier: Tier,
    /// Runs one part of the selection.
    pub shard: Option<Shard>,
    /// The GPU that the emulator imitates; by default the one that the PTX targets.
    pub card: Option<Card>,
    /// Cases that must run.
    pub required: CaseList,
    /// Cases that are known to fail.
    pub expected_failures: CaseList,
    /// An earlier result. A kernel whose error has grown markedly since then fails.
    pub baseline: Option<Baseline>,
    /// Where to save the first failures of each kernel, shrunk.
    pub save_failures: Option<PathBuf>,
    /// Saved cases to run in place of the built-in ones.
    pub replay: Vec<PathBuf>,
    /// Skips the search for a known fault that explains each failure.
    pub skips_diagnosis: bool,
}
