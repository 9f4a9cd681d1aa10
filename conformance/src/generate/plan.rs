//! The cases that were generated for one kernel.

use super::effort::Effort;
use crate::Case;
use crate::domain::Point;
use crate::zero_prefix::ZeroPrefix;

/// How a generated case is run.
#[derive(Clone, Debug)]
pub(crate) enum Kind {
    /// As one call.
    Single,
    /// After one call of each of these cases, which have other input values.
    After(Vec<Case>),
    /// By replaying a CUDA graph that was captured on shorter sequence lengths, or on longer ones.
    Replayed { grows: bool },
    /// On this many CPU threads.
    OnThreads(usize),
    /// After prepended rows of zeros, which bring the listed tensors to the listed element counts.
    Far(ZeroPrefix, Vec<(&'static str, usize)>),
}

/// A case, and where in the domain it lies.
#[derive(Clone, Debug)]
pub struct Generated {
    /// The case.
    pub case: Case,
    pub(crate) point: Point,
    pub(crate) kind: Kind,
    pub(crate) effort: Effort,
}

/// The cases for one kernel, and what they leave out.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// Empty if the kernel supports no point of the domain.
    pub cases: Vec<Generated>,
    /// The feature values and axis limits that the kernel refuses, as `name=value`, each with its reason.
    pub(crate) refused: Vec<(String, String)>,
    /// The tensors that pass 2 GiB in serving.
    pub(crate) far_tensors: Vec<&'static str>,
}
