//! The same tests for a reference that runs elsewhere, and supplies its exact pass and its replicas' errors.

use std::collections::HashMap;

use dsconform_reference::math::top_k;

use crate::values::ValueStage;
use crate::{Finding, Observation, ObservedSelection, Precision, Replica, SelectionRow, choices};

/// A real-valued output.
pub struct SuppliedValues {
    /// What the kernel computed.
    pub observation: Observation,
    /// The exact value of each element.
    pub exact: Vec<f64>,
    /// `[replicas, elements]`.
    pub errors: Vec<Vec<f32>>,
    /// The intermediate values that the reference rounds on the way to it.
    pub precision: Precision,
}

impl SuppliedValues {
    /// Applies every test of a stage.
    pub fn finding(&self) -> Finding {
        let expected = Vec::from_iter(self.exact.iter().map(|&exact| self.observation.expected(exact)));
        let errors = self.errors.iter().map(Vec::as_slice).collect();
        ValueStage::new(&self.observation, &expected, errors).finding(&self.precision, &[])
    }
}

/// A top-k selection, or a sort.
pub struct SuppliedSelection {
    /// The indices that the reference continued with.
    pub observed: ObservedSelection,
    /// `[rows, options]`: the exact scores, of which the largest win.
    pub scores: Vec<Vec<f64>>,
    /// `[replicas, rows, options]`.
    pub errors: Vec<Vec<Vec<f32>>>,
    /// Whether the order of the indices matters too.
    pub is_ordered: bool,
}

impl SuppliedSelection {
    /// Tests each row. An order is right if each of its prefixes is a right top-k, so the worst prefix is tested.
    pub fn finding(&self) -> Finding {
        let name = &self.observed.name;
        let replica = |errors: &Vec<Vec<f32>>| Replica {
            score_errors: HashMap::from([(name.clone(), errors.clone())]),
            ..Replica::default()
        };
        let replicas = Vec::from_iter(self.errors.iter().map(replica));
        let mut observed = self.observed.clone();
        let mut rows = Vec::new();
        for (index, (scores, ids)) in self.scores.iter().zip(&mut observed.rows).enumerate() {
            let mut row = ranked(scores, ids.len());
            if let (true, Ok(order)) = (self.is_ordered, row.parse(ids)) {
                ids.truncate(worst_prefix(scores, &row.tolerance(name, index, &replicas), &order));
                row = ranked(scores, ids.len());
            }
            rows.push(row);
        }
        choices::finding(&observed, &rows, &replicas, |_| true)
    }
}

fn ranked(scores: &[f64], count: usize) -> SelectionRow {
    let exact = top_k(scores, count);
    SelectionRow {
        scores: scores.to_vec(),
        options: scores.len(),
        kept_groups: 0,
        followed: exact.clone(),
        exact,
    }
}

/// The length of the prefix of `order` that ends at its most certain inversion, or all of it if there is none.
fn worst_prefix(scores: &[f64], tolerance: &[f64], order: &[usize]) -> usize {
    let mut best_later = f64::NEG_INFINITY;
    let mut widest = 0.0;
    let mut length = order.len();
    for (place, &option) in order.iter().enumerate().rev() {
        let gap = best_later - (scores[option] + tolerance[option]);
        if gap > widest {
            (widest, length) = (gap, place + 1);
        }
        best_later = best_later.max(scores[option] - tolerance[option]);
    }
    length
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(ids: &[i64], is_ordered: bool) -> bool {
        let observed =
            ObservedSelection { name: "ids".into(), rows: vec![ids.to_vec()], masks_afterwards: false };
        let errors = vec![vec![vec![0.01; 4]]; 16];
        let selection =
            SuppliedSelection { observed, scores: vec![vec![3.0, 2.0, 1.99, 1.0]], errors, is_ordered };
        selection.finding().breach.is_none()
    }

    #[test]
    fn only_near_ties_may_change_places_in_a_sort() {
        assert!(passes(&[0, 1, 2, 3], true) && passes(&[0, 2, 1, 3], true));
        assert!(!passes(&[1, 0, 2, 3], true) && !passes(&[0, 1, 3, 2], true) && !passes(&[0, 1, 1, 3], true));
        assert!(passes(&[2, 0], false) && !passes(&[0, 3], false));
    }
}
