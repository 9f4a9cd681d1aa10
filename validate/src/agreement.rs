//! How far a quantised copy, running on its own, ends from the trace, and whether that is too far.

use std::collections::BTreeMap;

use dsconform_judge::SelectionRow;
use dsconform_reference::math::top_k;
use dsconform_reference::stage::Owner;
use dsconform_reports::{Agreement, LayerCost, Verdict};
use serde::{Deserialize, Serialize};

use crate::lost_columns::LostColumns;
use crate::options::Limits;

/// As in the stages' own tests, a format's error is known to within this factor for any one matrix.
const FORMAT_MARGIN: f64 = 1.5;
/// The confidence that the median token is beyond that margin.
const MEDIAN_SIGMAS: f64 = 3.0;

/// A token's position, and its distance from the trace over that of the replicas.
type Ratio = (usize, f64);

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct AgreementTally {
    rows: usize,
    divergence: f64,
    same_top_1: usize,
    /// The rows whose divergence is not finite.
    lost_rows: usize,
    choices: usize,
    same_choices: usize,
    /// The square of the relative error that each layer adds.
    costs: BTreeMap<usize, f64>,
    /// Each stage's drift, in the model's order.
    drifts: Vec<(String, f64)>,
    /// The tokens' ratios in the stages of the head, which runs in batches.
    head_ratios: BTreeMap<String, Vec<Ratio>>,
    /// The first lost columns that the replicas cannot stand in for, and the number of drifts before them.
    doubt: Option<(usize, LostColumns)>,
}

/// NaN counts as the largest value.
pub(crate) fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values.map(f64::abs));
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(0.0)
}

/// How many times as far as its replicas a copy may drift at `stage`. After layer 0 the margin counts twice, because
/// the later layers amplify the real error and the replicas' model of it by different factors.
fn drift_limit(stage: &str) -> f64 {
    FORMAT_MARGIN.powi(if Owner::layer_of(stage) == Some(0) { 1 } else { 2 })
}

/// A lower confidence bound on the median of `ratios`, by the sign test. It needs 9 tokens.
fn least_median(ratios: &[Ratio]) -> Option<f64> {
    let count = ratios.len() as f64;
    let rank = (count - MEDIAN_SIGMAS * count.sqrt()) / 2.0;
    let mut ratios = Vec::from_iter(ratios.iter().map(|&(_, ratio)| ratio));
    ratios.sort_by(f64::total_cmp);
    ratios.get(rank as usize).copied().filter(|_| rank >= 0.0)
}

/// That bound for all tokens, or for their later half if it is larger: a fault of RoPE spares the first positions.
fn drift(mut ratios: Vec<Ratio>) -> Option<f64> {
    ratios.sort_by_key(|&(position, _)| position);
    [&ratios[..], &ratios[ratios.len() / 2..]].into_iter().filter_map(least_median).reduce(f64::max)
}

fn log_softmax(logits: &[f64]) -> impl Iterator<Item = f64> {
    let largest = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let lse = largest + logits.iter().map(|logit| (logit - largest).exp()).sum::<f64>().ln();
    logits.iter().map(move |logit| logit - lse)
}

impl AgreementTally {
    pub(crate) fn add_routing(&mut self, golden: &[SelectionRow], own: &[Vec<usize>]) {
        for (golden, own) in golden.iter().zip(own) {
            self.choices += golden.followed.len();
            self.same_choices += golden.followed.iter().filter(|expert| own.contains(expert)).count();
        }
    }

    pub(crate) fn add_logits(&mut self, golden: &[f64], own: &[f64], vocabulary: usize) {
        for (golden, own) in golden.chunks(vocabulary).zip(own.chunks(vocabulary)) {
            let divergence: f64 =
                log_softmax(golden).zip(log_softmax(own)).map(|(p, q)| p.exp() * (p - q)).sum();
            if divergence.is_finite() {
                self.rows += 1;
                self.divergence += divergence;
                self.same_top_1 += usize::from(top_k(golden, 1) == top_k(own, 1));
            } else {
                self.lost_rows += 1;
            }
        }
    }

    /// Adds the square of the relative error that a sublayer of `layer` adds, if the trace shows it.
    pub(crate) fn add_cost(&mut self, layer: usize, square: Option<f64>) {
        if let Some(square) = square.filter(|square| square.is_finite()) {
            *self.costs.entry(layer).or_default() += square;
        }
    }

    /// Adds the ratios of some tokens. Those of other tokens may follow, unless the stage `is_complete`.
    pub(crate) fn add_drift(&mut self, stage: &str, ratios: impl Iterator<Item = Ratio>, is_complete: bool) {
        // A value that is not finite fails its stage.
        let ratios = ratios.filter(|(_, ratio)| ratio.is_finite());
        if is_complete {
            self.drifts.extend(drift(ratios.collect()).map(|drift| (stage.to_owned(), drift)));
        } else {
            self.head_ratios.entry(stage.to_owned()).or_default().extend(ratios);
        }
    }

    /// Says that `lost` columns may cause the drift of every later stage.
    pub(crate) fn doubt_from_here(&mut self, lost: &LostColumns) {
        self.doubt.get_or_insert_with(|| (self.drifts.len(), lost.clone()));
    }

    fn drifts(&self) -> impl Iterator<Item = (&String, f64)> {
        let of_head =
            self.head_ratios.iter().filter_map(|(stage, ratios)| Some((stage, drift(ratios.clone())?)));
        self.drifts.iter().map(|(stage, drift)| (stage, *drift)).chain(of_head)
    }

    pub(crate) fn figures(&self) -> Agreement {
        let mean = |sum: f64, count: usize| (count > 0).then(|| sum / count as f64);
        let rows = if self.lost_rows == 0 { self.rows } else { 0 };
        Agreement {
            kl_divergence: mean(self.divergence, rows),
            top_1: mean(self.same_top_1 as f64, rows),
            routing: mean(self.same_choices as f64, self.choices),
            drift: self.drifts().map(|(_, drift)| drift).reduce(f64::max),
        }
    }

    /// The costliest first.
    pub(crate) fn layer_costs(&self) -> Vec<LayerCost> {
        LayerCost::ranked(self.costs.iter().map(|(&layer, square)| LayerCost { layer, error: square.sqrt() }))
    }

    /// The verdict on the first stage where the copy is further from the trace than its formats explain, and its reason.
    pub(crate) fn unexplained_drift(&self) -> Option<(Verdict, String)> {
        let (place, (stage, drift)) =
            self.drifts().enumerate().find(|&(_, (stage, drift))| drift > drift_limit(stage))?;
        let limit = drift_limit(stage);
        let found = format!(
            "Running on its own, the copy is at least {drift:.1} times as far from the trace at `{stage}` as its \
             formats explain, and the limit is {limit}"
        );
        Some(match &self.doubt {
            Some((start, lost)) if *start <= place => {
                (Verdict::Inconclusive, format!("{found}. But {}.", lost.message))
            }
            _ => (Verdict::Fail, format!("{found}. Compare its config and weights with the original's.")),
        })
    }
}

impl Limits {
    /// A sentence for each limit that `figures` break. A figure that could not be measured breaks its limit.
    pub(crate) fn broken_by(&self, figures: &Agreement) -> Vec<String> {
        let broken = |flag: &str,
                      name: &str,
                      limit: Option<f64>,
                      figure: Option<f64>,
                      holds: fn(&f64, &f64) -> bool| {
            let limit = limit.filter(|limit| !figure.is_some_and(|figure| holds(&figure, limit)))?;
            let figure = figure.map_or("not finite".to_owned(), |figure| format!("{figure:.4e}"));
            Some(format!("The {name} is {figure}, which breaks {flag} {limit}"))
        };
        let kl = broken("--max-kl", "mean KL divergence", self.max_kl, figures.kl_divergence, f64::le);
        kl.into_iter()
            .chain(broken("--min-top-1", "top-1 agreement", self.min_top_1, figures.top_1, f64::ge))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn divergence_is_from_the_golden_in_nats() {
        let mut tally = AgreementTally::default();
        tally.add_logits(&[3f64.ln(), 0.0, 5.0, 4.0], &[0.0, 3f64.ln(), 1.0, 0.0], 2);
        let figures = tally.figures();
        // Only the first row differs: (3/4 − 1/4) · ln 3.
        assert!((figures.kl_divergence.unwrap() - 0.25 * 3f64.ln()).abs() < 1e-12);
        assert_eq!((figures.top_1, figures.routing), (Some(0.5), None));

        tally.add_logits(&[0.0, 1.0], &[f64::NAN, 0.0], 2);
        assert_eq!(Limits { max_kl: Some(9.0), min_top_1: Some(0.0) }.broken_by(&tally.figures()).len(), 2);
    }

    #[test]
    fn drift_needs_most_tokens_or_most_of_the_later_ones() {
        let with_far = |is_far: fn(usize) -> bool, count| {
            drift(
                (0..count)
                    .rev()
                    .map(|position| (position, if is_far(position) { 50.0 } else { 1.0 }))
                    .collect(),
            )
        };
        assert_eq!([with_far(|_| true, 8), with_far(|_| true, 9)], [None, Some(50.0)]);
        assert_eq!(with_far(|position| position % 3 != 0, 40), Some(1.0));
        assert_eq!(with_far(|position| position >= 22, 40), Some(50.0));
    }
}
