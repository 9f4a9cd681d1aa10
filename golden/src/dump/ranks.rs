//! How a dump was sharded and where its ranks disagree. The trace's metadata keeps this.

use std::collections::{BTreeMap, BTreeSet};

use dsconform_tensor::{FloatFormat, Tensor};
use serde::{Deserialize, Serialize};

/// The record for a trace that was merged from several ranks.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RankFacts {
    /// The rank whose copy of each replicated tensor the trace holds.
    pub judged: usize,
    /// The stages on which other ranks differ from it.
    pub dissents: BTreeMap<String, Dissent>,
    /// The stages that were sharded along an axis other than the tokens.
    pub splits: BTreeMap<String, Split>,
    /// The stages that were partial sums.
    pub sums: BTreeSet<String>,
}

/// Copies of a replicated tensor that do not agree.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Dissent {
    /// The ranks that differ from the judged one.
    pub ranks: BTreeSet<usize>,
    /// The rows of the trace in which any of them differs.
    pub rows: BTreeSet<usize>,
    /// How they differ in the first such row.
    pub detail: String,
}

/// How a stage is sharded.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Split {
    /// The sharded axis, counted from the last, which is 0.
    pub axis_from_end: usize,
    /// The index at which each rank's shard ends.
    pub ends: Vec<usize>,
}

impl RankFacts {
    /// Its key in the metadata.
    pub const KEY: &str = "rank_facts";

    /// Compares `other`, the copy of `stage` on `rank`, with `own`. Both have a row for each of the trace's `rows`.
    pub(super) fn compare(&mut self, stage: &str, rank: usize, [own, other]: [&Tensor; 2], rows: &[usize]) {
        if own.storage() == other.storage() {
            return;
        }
        let width = (own.element_count() / rows.len().max(1)).max(1);
        // Copies are usually bitwise equal. A different reduction order changes a row by about a third of an
        // epsilon. A float32 result has an accumulator no wider than itself, which adds its own error.
        let format = own.dtype().float_format().unwrap_or(FloatFormat::F32);
        let limit = f64::max(format.epsilon(), FloatFormat::F32.epsilon() * (width as f64).sqrt());
        let is_selection = !own.dtype().is_float();
        let [own, other] = [own, other].map(Tensor::to_f64);
        for ((own, other), &row) in own.chunks(width).zip(other.chunks(width)).zip(rows) {
            let mismatch =
                if is_selection { selection_mismatch(own, other) } else { value_mismatch(own, other, limit) };
            let Some(detail) = mismatch else { continue };
            let dissent = self.dissents.entry(stage.to_owned()).or_default();
            if dissent.rows.first().is_none_or(|&first| row < first) {
                dissent.detail = detail;
            }
            dissent.ranks.insert(rank);
            dissent.rows.insert(row);
        }
    }
}

fn selection_mismatch(own: &[f64], other: &[f64]) -> Option<String> {
    let [own, other] =
        [own, other].map(|ids| BTreeSet::from_iter(ids.iter().map(|&id| id as i64).filter(|&id| id >= 0)));
    own.symmetric_difference(&other).next().map(|id| format!("only one of them chose {id}"))
}

fn value_mismatch(own: &[f64], other: &[f64], limit: f64) -> Option<String> {
    let differing = own.iter().zip(other).filter(|(a, b)| a != b && !(a.is_nan() && b.is_nan()));
    let distance = differing.map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt();
    let norm = own.iter().filter(|value| value.is_finite()).map(|value| value * value).sum::<f64>().sqrt();
    match distance <= limit * norm {
        true => None,
        false if distance.is_finite() => Some(format!(
            "a row differs by {:.1e} of its norm, where {limit:.1e} is allowed",
            distance / norm
        )),
        false => Some("a value is finite on only one of them".to_owned()),
    }
}

/// Such as `rank 1` or `ranks 1, 3`.
pub fn ranks_in_words(ranks: impl IntoIterator<Item = usize>) -> String {
    let ranks = Vec::from_iter(BTreeSet::from_iter(ranks).iter().map(usize::to_string));
    format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, ranks.join(", "))
}
