//! The top-k selections of two traces: where they differ, and whether near-ties explain that.

use std::collections::{BTreeSet, HashSet};

use anyhow::Result;

use super::limits::{is_attention, is_beyond_chance};
use super::pair::{Pair, Row};
use crate::tokens::Tokens;

/// Among `E` normal scores, the `k`-th and the next are about `1 / (k √(2 ln(E / k)))` standard deviations apart. This
/// is the inverse for the most crowded published router, which takes 8 of 384.
const ROUTER_CROWDING: f64 = 22.0;

/// The ids of a sublayer's selection.
pub(super) fn selection_name(sublayer: usize) -> String {
    format!("layers.{}.{}.ids", sublayer / 2, if is_attention(sublayer) { "indexer" } else { "router" })
}

/// Bounds the chance that a near-tie flips a token's selection in `sublayer`, if its scores differ by `difference`.
pub(super) fn flip_chance(pair: &Pair, sublayer: usize, position: usize, difference: f64) -> f64 {
    match position {
        _ if !is_attention(sublayer) => (ROUTER_CROWDING * difference).min(1.0),
        // Every indexer keeps two keys.
        ..2 => 0.0,
        // Traces that record other selections would hardly leave an indexer's out.
        _ if pair.records_selections => (position as f64 * difference).min(1.0),
        // There may be an indexer. Its scores tie exactly after the ReLU, and only some engines quantise its keys.
        _ => 1.0,
    }
}

/// Whether near-ties cannot have `hit` as many of these `(token, chance)` as they did.
pub(super) fn defies_near_ties(
    tokens: &Tokens,
    chances: &[(usize, f64)],
    hit: impl Fn(usize) -> bool,
) -> bool {
    if chances.iter().any(|&(token, chance)| chance == 0.0 && hit(token)) {
        return true;
    }
    // Equal tokens have similar scores and flip together, so each id counts once.
    let mut seen = HashSet::new();
    let mut is_new = |token: usize| !tokens.has_ids || seen.insert(tokens.ids[token]);
    let (independent, chances): (Vec<_>, Vec<_>) =
        chances.iter().copied().filter(|&(token, chance)| chance < 1.0 && is_new(token)).unzip();
    is_beyond_chance(independent.into_iter().filter(|&token| hit(token)).count(), &chances)
}

/// Each token's selection in both traces.
pub(super) struct Selections(Vec<[BTreeSet<usize>; 2]>);

impl Selections {
    /// `rows` has one row for each token.
    pub fn read(pair: &Pair, name: &str, rows: &[Row]) -> Result<Self> {
        let set = |row: &mut [f64]| row.iter().filter(|&&id| id >= 0.0).map(|&id| id as usize).collect();
        pair.map_rows(name, rows, |rows| rows.map(set)).map(Self)
    }

    pub fn differ(&self, token: usize) -> bool {
        self.0[token][0] != self.0[token][1]
    }

    /// A router whose scores are all equal gives every token the same experts, which each engine picks in its own way.
    pub fn may_all_tie(&self) -> bool {
        self.0.len() > 1 && self.0.iter().all(|own| *own == self.0[0])
    }

    /// Whether each trace selects the largest of its own recorded logits, for every token. If those logits agree to
    /// within rounding, every difference is then a near-tie. With a bias or groups they do not decide, and show nothing.
    pub fn follow_logits(&self, pair: &Pair, name: &str) -> Result<bool> {
        let Some(logits) = name.strip_suffix("router.ids").map(|layer| format!("{layer}router.logits"))
        else {
            return Ok(false);
        };
        let rows = if pair.both_have(&logits) { pair.rows(&logits)? } else { Vec::new() };
        if rows.iter().filter(|row| row.token.is_some()).count() != self.0.len() {
            return Ok(false);
        }
        let is_top = |logits: &[f64], chosen: &BTreeSet<usize>| {
            let least =
                chosen.iter().map(|&id| logits.get(id).copied().unwrap_or(f64::MIN)).fold(f64::MAX, f64::min);
            (0..logits.len()).all(|id| chosen.contains(&id) || logits[id] <= least)
        };
        let mut selections = self.0.iter();
        let follows = pair.map_rows(&logits, &rows, |[a, b]| {
            selections
                .next()
                .is_some_and(|[own, other]| own.len() == other.len() && is_top(a, own) && is_top(b, other))
        })?;
        Ok(!follows.contains(&false))
    }
}
