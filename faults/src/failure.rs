//! What diagnosis needs of a failed kernel call or trace.

use anyhow::Result;
use dsconform_judge::Exact;

use crate::{FailedStage, Fault, Nudge, Seen};

/// What an implementation may have got wrong.
#[derive(Clone, Copy, Debug)]
pub enum Cause {
    /// A fault of the catalogue.
    Fault(&'static Fault),
    /// One setting.
    Setting(Nudge),
}

impl Cause {
    /// Whether it edits something that a computation has probed.
    pub fn edits_any_of(&self, seen: &Seen) -> bool {
        match self {
            Self::Fault(fault) => fault.edits_any_of(seen),
            Self::Setting(nudge) => nudge.edits_any_of(seen),
        }
    }
}

/// A kernel call or a trace that is over budget, and that can be computed again with a suspected cause.
pub trait Failure {
    /// The first stage that is over budget.
    fn stage(&self) -> FailedStage<'_>;

    /// The operation that failed. In a tie, the faults of this operation are named first.
    fn op(&self) -> &str;

    /// The exact pass with `cause` injected, or `None` if that changes nothing up to the stage.
    fn exact_with(&self, cause: Cause) -> Result<Option<Exact>>;

    /// Whether the observed values are within budget of the reference with `cause`.
    fn passes_with(&self, cause: Cause) -> Result<bool>;
}
