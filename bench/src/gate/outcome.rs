//! The outcome of one comparison, for times and counters alike.

use dsconform_reports::ChangeOutcome;

/// The reasons why a figure cannot be compared.
pub(super) const MISSING: &str = "the new run lacks it";
pub(crate) const OTHER_WORK: &str = "the case itself has changed";

/// Decides from the confidence interval of the ratio of new to old.
pub(crate) fn outcome([low, high]: [f64; 2], threshold: f64) -> ChangeOutcome {
    match 1.0 + threshold {
        limit if low > limit => ChangeOutcome::Regressed,
        limit if high < 1.0 / limit => ChangeOutcome::Improved,
        limit if high <= limit => ChangeOutcome::Held,
        _ => ChangeOutcome::Undecided,
    }
}
