//! The cases that were generated for one kernel.

use super::effort::Effort;
use crate::Case;
use crate::domain::Point;
use crate::hollow::Lengthening;

/// How a generated case is put to a kernel.
#[derive(Clone, Debug)]
pub(crate) enum Kind {
    /// As one call.
    Single,
    /// After a call of each of these cases, with other values.
    After(Vec<Case>),
    /// By launches that a CUDA graph captured on shorter lengths, or on longer ones.
    Replayed { grows: bool },
    /// On this many of a CPU's threads.
    OnThreads(usize),
    /// Behind hollow rows, which give these tensors that many elements.
    Far(Lengthening, Vec<(&'static str, usize)>),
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
    /// Empty if the kernel takes no point of the domain.
    pub cases: Vec<Generated>,
    /// Values of features and limits of axes, as `name=value`, each with why the kernel refuses it.
    pub(crate) refused: Vec<(String, String)>,
    /// The tensors that pass 2 GiB in service.
    pub(crate) far_tensors: Vec<&'static str>,
}
