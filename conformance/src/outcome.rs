//! What came of one case.

use dsconform_reports::{Breach, Measure};

use dsconform_judge::Finding;

/// What came of one case.
#[derive(Clone, Debug)]
pub enum Outcome {
    /// Every value is within its budget.
    Held(Measure),
    /// An engine's recorded bug still shows, and with that bug planted every value is within its budget.
    KnownDivergence(Measure, String),
    /// A value is not within its budget; this is the first stage with one.
    Breached(Measure, Box<Breach>),
    /// The candidate misbehaved in another way.
    Faulted(String),
    /// The candidate cannot do this case.
    Unsupported(String),
    /// No verdict could be reached.
    Undecided(String),
}

impl Outcome {
    /// The outcome of these stages together. A case that proves nothing is refused.
    pub fn of(findings: &[Finding]) -> Self {
        let measure = findings.iter().map(|finding| finding.measure).fold(Measure::default(), Measure::max);
        if let Some(breach) = findings.iter().find_map(|finding| finding.breach.clone()) {
            return Self::Breached(measure, Box::new(breach));
        }
        match findings.iter().find(|finding| finding.vacuous) {
            Some(finding) => {
                Self::Undecided(format!("the case is refused: all zeros would pass as `{}`", finding.stage))
            }
            None if findings.is_empty() => {
                Self::Undecided("the case is refused: it compares nothing".to_owned())
            }
            None => Self::Held(measure),
        }
    }

    /// Whether the case failed.
    pub fn is_failure(&self) -> bool {
        matches!(self, Self::Breached(..) | Self::Faulted(_))
    }
}

impl From<anyhow::Result<Self>> for Outcome {
    fn from(result: anyhow::Result<Self>) -> Self {
        result.unwrap_or_else(|error| Self::Undecided(format!("{error:#}")))
    }
}
