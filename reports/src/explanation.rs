//! Why a case or a stage failed.

use std::fmt::{self, Display, Formatter};

use serde::{Deserialize, Serialize};

/// A known fault.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Diagnosis {
    /// The fault's id.
    pub fault: String,
    /// One sentence.
    pub summary: String,
    /// What to change.
    pub fix: String,
    /// Where it was reported or seen. A synthetic fault has no source.
    pub sources: Vec<String>,
}

impl Diagnosis {
    /// The fault called `fault`.
    pub fn new(fault: &str, summary: &str, fix: &str, sources: Vec<String>) -> Self {
        Self { fault: fault.to_owned(), summary: summary.to_owned(), fix: fix.to_owned(), sources }
    }
}

/// The value of one setting with which a failure is within budget.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FittedSetting {
    /// Which, such as `softmax_scale`.
    pub setting: String,
    /// Where it has that value, if not everywhere.
    pub place: Option<String>,
    /// Its ratio to the correct value. For `position`, its difference from it.
    pub value: f64,
}

/// The known faults that explain a failure, or else a description of it. It is empty if nothing was tried.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Explanation {
    /// The faults that bring the error back within budget, best first.
    #[serde(default)]
    pub diagnosis: Vec<Diagnosis>,
    /// If there is none, where the error lies and of what kind it is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    /// The setting that the description names, if one explains the failure.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fitted: Option<FittedSetting>,
}

impl Explanation {
    /// An explanation of these parts.
    pub fn new(diagnosis: Vec<Diagnosis>, description: Option<String>) -> Self {
        Self { diagnosis, description, fitted: None }
    }

    /// An explanation by one setting, which `sentence` states.
    pub fn of_setting(fitted: FittedSetting, sentence: String) -> Self {
        Self { diagnosis: Vec::new(), description: Some(sentence), fitted: Some(fitted) }
    }

    /// Whether it names a fault or a setting.
    pub fn names_a_cause(&self) -> bool {
        !self.diagnosis.is_empty() || self.fitted.is_some()
    }
}

/// Whole lines, or nothing.
impl Display for Explanation {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if let [best, others @ ..] = &self.diagnosis[..] {
            writeln!(f, "diagnosis: {}. {}\nfix: {}", best.fault, best.summary, best.fix)?;
            best.sources.iter().take(1).try_for_each(|source| writeln!(f, "seen in: {source}"))?;
            others
                .iter()
                .try_for_each(|other| writeln!(f, "also fits: {}. {}", other.fault, other.summary))?;
        }
        let lead = if self.fitted.is_some() { "cause:" } else { "No known fault explains it." };
        self.description.iter().try_for_each(|text| writeln!(f, "{lead} {text}"))
    }
}
