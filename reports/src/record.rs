//! Any result that a report can be made of.

use serde::Serialize;
use serde_json::Value;

use crate::{BenchReport, CheckReport, Comparison, FaultsReport, ValidateReport, Verdict};

/// The name and version of the JSON of a whole report.
pub(crate) const REPORT_FORMAT: &str = "dsconform-report-1";

/// What one command printed with `--json`.
#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
#[allow(clippy::large_enum_variant, reason = "a report has a handful of them")]
pub enum Record {
    /// The result of `check`.
    Check(CheckReport),
    /// The result of `faults`.
    Faults(FaultsReport),
    /// The result of `validate`.
    Validate(ValidateReport),
    /// The result of `bench`.
    Bench(BenchReport),
    /// The result of `bench compare`.
    Comparison(Comparison),
}

/// Why a text holds no record.
#[derive(Debug, thiserror::Error)]
pub enum RecordError {
    /// There is nothing in it.
    #[error("it is empty: its job may have died")]
    Empty,
    /// It is not JSON, or lacks a key.
    #[error("it is not what `--json` prints")]
    Json(#[from] serde_json::Error),
    /// It is the answer of a command that could not run.
    #[error("its job reached no verdict: {0}")]
    Unfinished(String),
    /// It has no `format`.
    #[error("it has no `format`, so it is not a result of check, faults, validate or bench")]
    NoFormat,
    /// Its `format` is another one.
    #[error(
        "its format is `{0}`; this release reads version 1 of the results of check, faults, validate and bench"
    )]
    OtherFormat(String),
}

impl Record {
    /// The records in `text`: one, or those of a whole report, whose problems come second.
    pub fn parse(text: &str) -> Result<(Vec<Self>, Vec<String>), RecordError> {
        if text.trim().is_empty() {
            return Err(RecordError::Empty);
        }
        let mut object: Value = serde_json::from_str(text)?;
        if object["format"] == REPORT_FORMAT {
            let results: Vec<Value> = serde_json::from_value(object["results"].take())?;
            let records = results.into_iter().map(Self::of).collect::<Result<_, _>>()?;
            return Ok((records, serde_json::from_value(object["problems"].take())?));
        }
        // `bench --against` prints its comparison inside its result.
        let comparison = object.as_object_mut().and_then(|object| object.remove("comparison"));
        if comparison.is_some() {
            // The printed verdict is that of both. The run's own follows from its parts.
            object["verdict"] = "pass".into();
        }
        Ok(([object].into_iter().chain(comparison).map(Self::of).collect::<Result<_, _>>()?, Vec::new()))
    }

    fn of(object: Value) -> Result<Self, RecordError> {
        use serde_json::from_value;
        Ok(match (object["format"].as_str(), object["error"].as_str()) {
            (Some(CheckReport::FORMAT), _) => Self::Check(from_value(object)?),
            (Some(FaultsReport::FORMAT), _) => Self::Faults(from_value(object)?),
            (Some(ValidateReport::FORMAT), _) => Self::Validate(from_value(object)?),
            (Some(BenchReport::FORMAT), _) => Self::Bench(from_value(object)?),
            (Some(Comparison::FORMAT), _) => Self::Comparison(from_value(object)?),
            (Some(format), _) => return Err(RecordError::OtherFormat(format.escape_debug().to_string())),
            (None, Some(error)) => return Err(RecordError::Unfinished(crate::text::one_line(error))),
            (None, None) => return Err(RecordError::NoFormat),
        })
    }

    /// Its own verdict, or that of its parts if that is worse.
    pub(crate) fn verdict(&self) -> Verdict {
        let worst = |verdicts: &mut dyn Iterator<Item = Verdict>| verdicts.max().unwrap_or_default();
        match self {
            Self::Check(check) => check.verdict.max(worst(&mut check.cases.iter().map(|case| case.verdict))),
            Self::Faults(faults) => {
                faults.verdict.max(worst(&mut faults.faults.iter().map(|fault| fault.verdict())))
            }
            Self::Validate(run) => run.verdict.max(worst(&mut run.stages.iter().map(|stage| stage.verdict))),
            Self::Bench(run) => {
                let measured = run.has_figures().then_some(Verdict::Pass);
                let refused = run.untimed.iter().map(|own| own.verdict).filter(|&own| own != Verdict::Pass);
                run.verdict.max(worst(&mut refused.chain(measured)))
            }
            Self::Comparison(comparison) => {
                comparison.verdict.max(crate::comparison::verdict(&comparison.changes))
            }
        }
    }
}
