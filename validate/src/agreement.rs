//! How far a quantised checkpoint, running on its own, ends from the golden. These figures inform; they judge nothing.

use dsconform_reference::math::top_k;
use dsconform_reports::Agreement;
use serde::{Deserialize, Serialize};

use dsconform_judge::SelectionRow;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct AgreementTally {
    rows: usize,
    divergence: f64,
    same_top_1: usize,
    choices: usize,
    same_choices: usize,
}

fn log_softmax(logits: &[f64]) -> impl Iterator<Item = f64> {
    let largest = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let lse = largest + logits.iter().map(|logit| (logit - largest).exp()).sum::<f64>().ln();
    logits.iter().map(move |logit| logit - lse)
}

impl AgreementTally {
    pub(crate) fn add_routing(&mut self, golden: &[SelectionRow], own: &[SelectionRow]) {
        for (golden, own) in golden.iter().zip(own) {
            self.choices += golden.followed.len();
            self.same_choices +=
                golden.followed.iter().filter(|expert| own.followed.contains(expert)).count();
        }
    }

    pub(crate) fn add_logits(&mut self, golden: &[f64], own: &[Vec<f64>]) {
        for (golden, own) in golden.chunks(own.first().map_or(1, Vec::len)).zip(own) {
            let divergence: f64 =
                log_softmax(golden).zip(log_softmax(own)).map(|(p, q)| p.exp() * (p - q)).sum();
            // A row with a NaN fails as a stage, and has no divergence.
            if divergence.is_finite() {
                self.rows += 1;
                self.divergence += divergence;
                self.same_top_1 += usize::from(top_k(golden, 1) == top_k(own, 1));
            }
        }
    }

    pub(crate) fn figures(&self) -> Agreement {
        let mean = |sum: f64, count: usize| (count > 0).then(|| sum / count as f64);
        Agreement {
            kl_divergence: mean(self.divergence, self.rows),
            top_1: mean(self.same_top_1 as f64, self.rows),
            routing: mean(self.same_choices as f64, self.choices),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn divergence_is_from_the_golden_in_nats() {
        let mut tally = AgreementTally::default();
        tally.add_logits(&[3f64.ln(), 0.0, 5.0, 4.0], &[vec![0.0, 3f64.ln()], vec![1.0, 0.0]]);
        let figures = tally.figures();
        // Only the first row differs: (3/4 − 1/4) · ln 3.
        assert!((figures.kl_divergence.unwrap() - 0.25 * 3f64.ln()).abs() < 1e-12);
        assert_eq!((figures.top_1, figures.routing), (Some(0.5), None));
    }
}
