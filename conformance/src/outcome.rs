//! The outcome of one case.

use dsconform_reports::{Breach, Measure};

use dsconform_judge::Finding;

/// The outcome of one case.
#[derive(Clone, Debug)]
pub enum Outcome {
    /// Every value is within its budget.
    WithinBudget(Measure),
    /// A golden still shows its engine's known bug, and with that bug injected every value is within budget.
    KnownDivergence(Measure, String),
    /// A value is over budget. The violation is in the first stage that has one.
    OverBudget(Measure, Box<Breach>),
    /// The candidate misbehaved in another way.
    Faulted(String),
    /// The candidate does not support this case.
    Unsupported(String),
    /// No verdict could be reached.
    Undecided(String),
}

impl Outcome {
    /// Combines the findings of all stages. A case that any output would pass is undecided.
    pub fn of(findings: &[Finding]) -> Self {
        let measure = findings.iter().map(|finding| finding.measure).fold(Measure::default(), Measure::max);
        if let Some(breach) = findings.iter().find_map(|finding| finding.breach.clone()) {
            return Self::OverBudget(measure, Box::new(breach));
        }
        match findings.iter().find(|finding| finding.vacuous) {
            Some(finding) => {
                Self::Undecided(format!("the case is refused: all zeros would pass as `{}`", finding.stage))
            }
            None if findings.is_empty() => {
                Self::Undecided("the case is refused: it compares nothing".to_owned())
            }
            None => Self::WithinBudget(measure),
        }
    }

    /// The failure of a case with these `hazards`, whose values had this outcome.
    pub(crate) fn after_hazards(self, hazards: &str) -> Self {
        Self::Faulted(match self {
            Self::WithinBudget(measure) | Self::KnownDivergence(measure, _) => {
                format!(
                    "{hazards}\nIts values are right, and use {:.2} of their budget.",
                    measure.budget_used
                )
            }
            Self::OverBudget(_, breach) => format!("{hazards}\nIts values are wrong too: {breach}"),
            Self::Faulted(fault) => format!("{hazards}\nIn addition, {fault}"),
            Self::Unsupported(reason) | Self::Undecided(reason) => {
                format!("{hazards}\nIts values were not judged: {reason}")
            }
        })
    }

    /// Whether the case failed.
    pub fn is_failure(&self) -> bool {
        matches!(self, Self::OverBudget(..) | Self::Faulted(_))
    }
}

impl From<anyhow::Result<Self>> for Outcome {
    fn from(result: anyhow::Result<Self>) -> Self {
        result.unwrap_or_else(|error| Self::Undecided(format!("{error:#}")))
    }
}
