//! The record of one `bench compare`.

use serde::{Deserialize, Serialize};

use crate::Verdict;

/// A comparison of the times and counters of a new build with those of an old one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Comparison {
    /// [`Self::FORMAT`].
    pub format: String,
    /// The worst verdict of the changes. With none it is inconclusive.
    pub verdict: Verdict,
    /// What the old figures are of.
    pub old: String,
    /// What the new ones are of.
    pub new: String,
    /// Whether the two builds were interleaved on one machine.
    pub paired: bool,
    /// The share by which a figure may grow.
    pub threshold: f64,
    /// How long `bench compare` took. Results of earlier releases lack it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seconds: Option<f64>,
    /// One for each figure.
    pub changes: Vec<Change>,
    /// What was not compared, and hints.
    pub notes: Vec<String>,
}

impl Comparison {
    /// The name and version of this format.
    pub const FORMAT: &str = "dsconform-comparison-1";

    /// A comparison of runs that were made separately.
    pub fn new([old, new]: [String; 2], threshold: f64, changes: Vec<Change>) -> Self {
        let format = Self::FORMAT.to_owned();
        let verdict = verdict(&changes);
        Self {
            format,
            verdict,
            old,
            new,
            paired: false,
            threshold,
            seconds: None,
            changes,
            notes: Vec::new(),
        }
    }
}

/// A figure that only one side has is no evidence, so it does not count.
pub(crate) fn verdict(changes: &[Change]) -> Verdict {
    changes.iter().filter_map(|change| change.outcome.verdict()).max().unwrap_or_default()
}

/// One figure of one benchmark. Smaller is better.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Change {
    /// The case, or for `ptxas` the kernel and its architecture.
    pub name: String,
    /// `cpu`, `gpu`, `emulator` or `ptxas`.
    pub backend: String,
    /// [`Self::SECONDS`], [`Self::ESTIMATE`] or the name of a count.
    pub figure: String,
    /// The result of the comparison.
    pub outcome: ChangeOutcome,
    /// The old value.
    pub old: Option<f64>,
    /// The new value.
    pub new: Option<f64>,
    /// For a time, the bounds on the ratio of new to old.
    pub interval: Option<[f64; 2]>,
    /// Why there is no decision, or no new value.
    pub reason: Option<String>,
}

impl Change {
    /// The figure of a timing.
    pub const SECONDS: &str = "seconds";
    /// The figure of an estimate.
    pub const ESTIMATE: &str = "estimated_seconds";

    /// Whether its figure is a time, measured or estimated.
    pub(crate) fn is_time(&self) -> bool {
        [Self::SECONDS, Self::ESTIMATE].contains(&self.figure.as_str())
    }

    /// A change without values.
    pub fn new(name: &str, backend: &str, figure: &str, outcome: ChangeOutcome) -> Self {
        let name = name.to_owned();
        let backend = backend.to_owned();
        let figure = figure.to_owned();
        Self { name, backend, figure, outcome, old: None, new: None, interval: None, reason: None }
    }

    /// This change with a reason.
    pub fn because(self, reason: impl Into<String>) -> Self {
        Self { reason: Some(reason.into()), ..self }
    }
}

/// From worst to least notable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ChangeOutcome {
    /// The new kernel fails its check, or faults.
    Broken,
    /// The figure grew by more than the threshold.
    Regressed,
    /// Noise leaves it open, the figures cannot be compared, or the new one is missing.
    Undecided,
    /// A time, measured or estimated, shrank by more than the threshold.
    Improved,
    /// A count did, which need not make a kernel faster.
    Reduced,
    /// There is no old figure.
    Added,
    /// Neither build supports the case.
    Skipped,
    /// It grew by no more than the threshold.
    Held,
}

impl ChangeOutcome {
    pub(crate) fn verdict(self) -> Option<Verdict> {
        match self {
            Self::Broken | Self::Regressed => Some(Verdict::Fail),
            Self::Undecided => Some(Verdict::Inconclusive),
            Self::Improved | Self::Reduced | Self::Held => Some(Verdict::Pass),
            Self::Added | Self::Skipped => None,
        }
    }

    pub(crate) fn name(self) -> &'static str {
        ["broken", "regressed", "undecided", "improved", "reduced", "added", "skipped", "held"][self as usize]
    }
}
