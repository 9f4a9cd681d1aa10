//! Finds the tokens of a long trace that need replicas, from the exact pass alone.
//!
//! A sample of the tokens shows whether the typical error is within budget. Screening finds those that are not typical.

use std::collections::BTreeSet;

use crate::values::{RowSums, ValueStage};
use crate::{Exact, Judge};

/// A correct token's error is at most about σ, and its budget is 6σ. So an error of less than this many times the
/// median is within the median token's budget.
const UNTYPICAL: f32 = 6.0;
/// The few largest errors are judged from this many times the median on.
const NOTABLE: f32 = 2.0;
const NOTABLE_TOKENS: usize = 8;

/// The errors of one stage, gathered a few tokens at a time.
#[derive(Default)]
pub struct Screening {
    tokens: Vec<usize>,
    /// For each measure, each token's error. A row's L2 error and its worst element are measures, in each head.
    measures: Vec<Vec<f32>>,
    is_selection: bool,
    /// The tokens of the experts whose part of the output may have the wrong size.
    biased: BTreeSet<usize>,
}

impl Screening {
    /// Adds the stage `name` of `exact`, a pass over `tokens`.
    pub fn add(&mut self, judge: Judge, name: &str, exact: &Exact, tokens: &[usize]) {
        if let Some(observed) = judge.evidence.choice(name) {
            let rows = exact.choices[name].iter().enumerate();
            let gaps = rows.map(|(token, row)| row.ignored_gap(&observed.ids(token, &row.scores)));
            self.is_selection = true;
            return self.extend(tokens, gaps.collect());
        }
        // A constant is the same for every token.
        let stage = judge.value_stage(name, exact, &[]).filter(|stage| stage.observation.shape.len() > 1);
        let Some(mut stage) = stage else { return };
        let rows = stage.row_sums();
        let errors =
            Vec::from_iter(rows.iter().enumerate().map(|(index, row)| stage.relative_errors(index, row)));
        let parts = exact.contributions_to(name);
        if !parts.is_empty() {
            let typical = f64::from(median(errors.iter().map(|&[of_row, _]| of_row as f32)));
            stage.variances = stage.exact.iter().map(|value| (typical * value).powi(2)).collect();
            let trials = stage.share_trials(&stage.row_sums(), parts, judge.precision);
            let failed = trials.into_iter().filter(|(trial, _)| trial.budget_used() > 1.0);
            self.biased.extend(failed.flat_map(|(_, rows)| rows).map(|row| tokens[row]));
        }
        self.extend(tokens, errors.concat());
    }

    /// `errors` is `[tokens, measures]`.
    fn extend(&mut self, tokens: &[usize], errors: Vec<f64>) {
        let count = errors.len() / tokens.len();
        self.measures.resize(count, Vec::new());
        self.tokens.extend(tokens);
        for (index, error) in errors.into_iter().enumerate() {
            self.measures[index % count].push(error as f32);
        }
    }

    /// The tokens that need replicas, worst first.
    pub fn suspects(&self) -> Vec<usize> {
        let mut ratios = vec![0.0f32; self.tokens.len()];
        for errors in &self.measures {
            // Most selections equal the exact one, and say nothing of the scores' error.
            let typical = median(errors.iter().copied().filter(|&error| !self.is_selection || error > 0.0));
            let typical = typical.max(f32::MIN_POSITIVE.sqrt());
            ratios.iter_mut().zip(errors).for_each(|(ratio, error)| *ratio = ratio.max(error / typical));
        }
        let mut ranked = Vec::from_iter(ratios.into_iter().zip(self.tokens.iter().copied()));
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
        // The sample may hold no selection that differs, so the worst of those are judged whatever their size.
        let notable = if self.is_selection { 0.0 } else { NOTABLE };
        let is_suspect = |&(rank, &(ratio, _)): &(usize, &(f32, usize))| {
            ratio > if rank < NOTABLE_TOKENS { notable } else { UNTYPICAL }
        };
        let untypical = ranked.iter().enumerate().take_while(is_suspect).map(|(_, &(_, token))| token);
        untypical.chain(self.biased.iter().copied()).collect()
    }
}

/// Of the finite ones; 0 if there are none.
fn median(errors: impl Iterator<Item = f32>) -> f32 {
    let mut errors = Vec::from_iter(errors.filter(|error| error.is_finite()));
    errors.sort_by(f32::total_cmp);
    errors.get(errors.len().saturating_sub(1) / 2).copied().unwrap_or(0.0)
}

impl ValueStage<'_> {
    /// The L2 error of row `index` relative to its norm, and the largest of an element relative to its own size or to
    /// the row's mean. Both are infinite if a value is not finite.
    fn relative_errors(&self, index: usize, row: &RowSums) -> [f64; 2] {
        let mean_square = (row.energy / self.observation.row_len as f64).max(f64::MIN_POSITIVE);
        let mut worst = 0.0f64;
        for offset in self.offsets(index) {
            let exact = self.exact[offset];
            let square = (self.observation.values[offset] - exact).powi(2) / mean_square.max(exact * exact);
            if !square.is_finite() {
                return [f64::INFINITY; 2];
            }
            worst = worst.max(square);
        }
        [(row.error / row.energy.max(f64::MIN_POSITIVE)).sqrt(), worst.sqrt()]
    }
}
