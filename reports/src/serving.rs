//! Where in a served batch a stage failed: in which phase, sequence and step.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use serde::{Deserialize, Serialize};

use crate::Verdict;

/// Prefill or decode, for which engines run different kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// A sequence's first step, and any with several of its tokens.
    Prefill,
    /// A later step with one of its tokens.
    Decode,
}

/// One token of a trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Place {
    /// The forward call that computed it.
    pub step: usize,
    /// Its sequence.
    pub sequence: usize,
    /// Its position.
    pub position: usize,
}

/// The tokens of one phase, in one stage or in all.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PhaseResult {
    /// The verdict.
    pub verdict: Verdict,
    /// Over all stages: the first that fails for these tokens.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_divergence: Option<String>,
    /// The earliest token that is over budget there; for a bias, the one that is furthest off.
    #[serde(flatten)]
    pub place: Option<Place>,
}

/// For the phases that there are tokens of.
pub type Phases = BTreeMap<Phase, PhaseResult>;

impl PhaseResult {
    /// The result of one stage.
    pub fn new(verdict: Verdict, place: Option<Place>) -> Self {
        Self { verdict, first_divergence: None, place }
    }

    /// Keeps the first of the worst results of `phase`. Within one stage, the first is the one at the earliest token.
    pub fn add_to(self, phases: &mut Phases, phase: Phase) {
        let replaces = |earlier: &Self| {
            let is_sooner = self.place.zip(earlier.place).is_some_and(|(own, other)| own < other);
            let is_same_stage =
                (earlier.verdict, &earlier.first_divergence) == (self.verdict, &self.first_divergence);
            earlier.verdict < self.verdict || (is_same_stage && is_sooner)
        };
        if phases.get(&phase).is_none_or(replaces) {
            phases.insert(phase, self);
        }
    }
}

impl Display for Phase {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.pad(["Prefill", "Decode"][*self as usize])
    }
}

impl Display for PhaseResult {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.verdict)?;
        self.first_divergence.iter().try_for_each(|stage| write!(f, " at {stage}"))?;
        self.place.iter().try_for_each(|Place { step, sequence, position }| {
            write!(f, ", in sequence {sequence}, step {step} (position {position})")
        })
    }
}
