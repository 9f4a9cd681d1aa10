//! What the ranks of a dump had apart, kept in the trace's metadata.

use std::collections::{BTreeMap, BTreeSet};

use dsconform_tensor::{FloatFormat, Tensor};
use serde::{Deserialize, Serialize};

/// For a trace that was put together from several ranks.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RankFacts {
    /// The rank whose replicas the trace holds.
    pub judged: usize,
    /// The stages on which other ranks differ from it.
    pub dissents: BTreeMap<String, Dissent>,
    /// The stages of which each rank had a part of every token.
    pub splits: BTreeMap<String, Split>,
    /// The stages of which each rank had a term.
    pub sums: BTreeSet<String>,
}

/// Replicas that do not agree.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Dissent {
    /// The ranks that differ from the judged one.
    pub ranks: BTreeSet<usize>,
    /// The rows of the trace in which one does.
    pub rows: BTreeSet<usize>,
    /// How they differ in the first such row.
    pub detail: String,
}

/// How a stage is divided.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Split {
    /// Counted from the last, which is 0.
    pub axis_from_end: usize,
    /// The index at which each rank's part ends.
    pub ends: Vec<usize>,
}

impl RankFacts {
    /// In the metadata.
    pub const KEY: &str = "rank_facts";

    /// Holds the replica `other` of `stage` on `rank` against `own`. Both have a row for each of the trace's `rows`.
    pub(super) fn compare(&mut self, stage: &str, rank: usize, [own, other]: [&Tensor; 2], rows: &[usize]) {
        if own.storage() == other.storage() {
            return;
        }
        let width = (own.element_count() / rows.len().max(1)).max(1);
        // Replicas are mostly equal to the bit. Sums in another order round a row otherwise, by a third of an
        // epsilon; those that lead to a float32 value are as narrow as it is, and add their own error.
        let format = own.dtype().float_format().unwrap_or(FloatFormat::F32);
        let limit = f64::max(format.epsilon(), FloatFormat::F32.epsilon() * (width as f64).sqrt());
        let is_choice = !own.dtype().is_float();
        let [own, other] = [own, other].map(Tensor::to_f64);
        for ((own, other), &row) in own.chunks(width).zip(other.chunks(width)).zip(rows) {
            let Some(detail) =
                (if is_choice { other_choice(own, other) } else { other_values(own, other, limit) })
            else {
                continue;
            };
            let dissent = self.dissents.entry(stage.to_owned()).or_default();
            if dissent.rows.first().is_none_or(|&first| row < first) {
                dissent.detail = detail;
            }
            dissent.ranks.insert(rank);
            dissent.rows.insert(row);
        }
    }
}

fn other_choice(own: &[f64], other: &[f64]) -> Option<String> {
    let [own, other] =
        [own, other].map(|ids| BTreeSet::from_iter(ids.iter().map(|&id| id as i64).filter(|&id| id >= 0)));
    own.symmetric_difference(&other).next().map(|id| format!("only one of them chose {id}"))
}

fn other_values(own: &[f64], other: &[f64], limit: f64) -> Option<String> {
    let differing = own.iter().zip(other).filter(|(a, b)| a != b && !(a.is_nan() && b.is_nan()));
    let distance = differing.map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt();
    let norm = own.iter().filter(|value| value.is_finite()).map(|value| value * value).sum::<f64>().sqrt();
    match distance <= limit * norm {
        true => None,
        false if distance.is_finite() => Some(format!(
            "a row differs by {:.1e} of its length, where {limit:.1e} is allowed",
            distance / norm
        )),
        false => Some("a value is finite on only one of them".to_owned()),
    }
}
