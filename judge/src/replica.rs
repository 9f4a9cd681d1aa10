//! The result of one noisy pass.

use std::collections::HashMap;

/// How far one replica was from the exact pass.
#[derive(Default)]
pub struct Replica {
    /// The error of each element of each observed stage.
    pub(crate) errors: HashMap<String, Vec<f32>>,
    /// For each row of each top-k selection, the errors of its options' scores and then of its group scores.
    pub(crate) score_errors: HashMap<String, Vec<Vec<f32>>>,
}
