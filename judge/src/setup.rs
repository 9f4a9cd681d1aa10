//! What every pass over a computation shares.

use dsconform_reference::Probe;
use dsconform_reference::stage::has_ending;

use crate::{Evidence, Precision, Storage};

/// The reference computation of one case, which passes its values to the probe.
pub type Computation<'a> = Box<dyn Fn(&Probe) -> dsconform_reference::Result<()> + 'a>;

/// The steps of [`crate::judge`], for callers that run them in their own way.
#[derive(Clone, Copy)]
pub struct Judge<'a> {
    /// The observed stages.
    pub evidence: &'a Evidence,
    /// The precision that they were computed in.
    pub precision: &'a Precision,
}

impl Judge<'_> {
    /// An engine that records its RoPE frequencies computes `t · ω` in float32, which the reference can match exactly.
    pub(crate) fn rounds_angles(&self, name: &str) -> bool {
        matches!(self.precision.storage, Storage::Eager { .. })
            && has_ending(name, "rope.angles")
            && self.evidence.value(&name.replace("angles", "frequencies")).is_some()
    }
}
