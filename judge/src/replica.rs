//! The results of the passes that are measured against the exact one.

use std::collections::HashMap;

/// How far one replica was from the exact pass.
#[derive(Default)]
pub struct Replica {
    /// The error of each element of each observed stage.
    pub(crate) errors: HashMap<String, Vec<f32>>,
    /// For each row of each top-k selection, the errors of its options' scores and then of its group scores.
    pub(crate) score_errors: HashMap<String, Vec<Vec<f32>>>,
}

/// The change that a slightly different value of one setting makes.
pub struct Sensitivity {
    /// The setting's name in messages.
    pub label: &'static str,
    /// How much it was changed. A correct implementation may be off by this much.
    pub size: f64,
    /// A pass without noise, with the changed setting.
    pub change: Replica,
}
