//! What the scorecard asks of a case, whether it is a kernel's or a whole model's.

use std::sync::OnceLock;

use anyhow::{Result, anyhow};
use dsconform_faults::Fault;
use dsconform_reports::{Breach, Catch, Explanation, UsualRules};
use dsconform_tensor::DType;

pub(super) const DTYPES: [DType; 3] = [DType::BF16, DType::F16, DType::F32];

pub(super) trait FaultCase: Sync {
    fn dtype(&self) -> DType;

    /// Whether it has a published model's shape, so that an ordinary test would have it too.
    fn is_published(&self) -> bool;

    /// How it catches `fault`, if it does. It is an error if correct code fails it too.
    fn catch(&self, fault: &'static Fault) -> Result<Option<Caught<'_>>>;

    /// What the usual tolerances make of `fault`, once the case's inputs are redrawn as plain noise.
    fn usual_rules(&self, fault: &'static Fault) -> Result<UsualRules>;
}

pub(super) struct Caught<'a> {
    pub(super) catch: Catch,
    /// Diagnosis takes longer than the catch, so it is run only where it is scored.
    pub(super) diagnose: Box<dyn FnOnce() -> Result<Explanation> + 'a>,
}

/// The catch that the case `name` made by `breach`.
pub(super) fn catch_by(name: &str, breach: &Breach) -> Catch {
    let margin = Some(breach.error / breach.budget).filter(|margin| margin.is_finite());
    Catch { case: name.to_owned(), margin, test: format!("`{}`: {}", breach.stage, breach.test) }
}

/// What all faults share of a case is made when it is first needed.
pub(super) fn shared<T>(cell: &OnceLock<Result<T>>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    cell.get_or_init(make).as_ref().map_err(|error| anyhow!("{error:#}"))
}
