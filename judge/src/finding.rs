//! The result of judging one stage.

use dsconform_reports::{Breach, Measure};

/// The judgement of one stage.
#[derive(Clone, Debug)]
pub struct Finding {
    /// The stage.
    pub stage: String,
    /// The size of its error.
    pub measure: Measure,
    /// The test that it failed by the widest margin, if it failed any.
    pub breach: Option<Breach>,
    /// Whether all zeros would have passed too, so that passing says nothing.
    pub vacuous: bool,
    /// The error of each index of the stage's first axis. Empty for a top-k selection.
    pub tokens: Vec<TokenError>,
}

/// One token's part of a stage.
#[derive(Clone, Copy, Debug, Default)]
pub struct TokenError {
    /// The L2 distance from exact.
    pub distance: f64,
    /// The replicas' typical distance.
    pub sigma: f64,
    /// The L2 norm of the exact values.
    pub norm: f64,
    /// σ relative to the norm in its median row, so that a few ill-conditioned heads do not speak for the rest.
    pub relative_noise: f64,
    /// The largest fraction of a row's or an element's budget that it used.
    pub budget_used: f64,
}
