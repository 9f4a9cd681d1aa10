//! Lists the other top-k selections that an engine may have made at a near-tie, for traces that do not record them.

use dsconform_reference::math::top_k;
use dsconform_tensor::Generator;
use serde::{Deserialize, Serialize};

use crate::{Exact, Replica, SelectionRow};

/// The largest tolerance among this many scores on either side of the top-k cut is used for all scores.
const NEIGHBOURS: usize = 4;

/// How far the scores near a row's top-k cut, and near its cut between groups, may be off.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Spread {
    options: f64,
    groups: f64,
}

/// The selections that near-ties allow in place of the current one.
#[derive(Clone, Debug, Default)]
pub struct Alternatives {
    /// Each selection with the fraction of the tolerance that it needs, likeliest first.
    pub sets: Vec<(f64, Vec<usize>)>,
    /// Whether there are more than these.
    pub truncated: bool,
}

impl Exact {
    /// The spread of each row of the top-k selection `name`.
    pub fn spreads(&self, name: &str, replicas: &[Replica]) -> Vec<Spread> {
        let spread = |(index, row): (usize, &SelectionRow)| {
            let tolerance = row.tolerance(name, index, replicas);
            let near = |scores: &[f64], tolerance: &[f64], kept: usize| {
                let ranked = top_k(scores, kept + NEIGHBOURS);
                ranked
                    .iter()
                    .skip(kept.saturating_sub(NEIGHBOURS))
                    .map(|&index| tolerance[index])
                    .fold(0.0, f64::max)
            };
            Spread {
                options: near(&row.scores[..row.options], &tolerance, row.exact.len()),
                groups: near(&row.scores[row.groups()], &tolerance[row.groups()], row.kept_groups),
            }
        };
        self.choices[name].iter().enumerate().map(spread).collect()
    }
}

impl SelectionRow {
    /// The selection that results when each score is off by a random amount within `spread`.
    pub fn perturbed(&self, spread: Spread, generator: &mut Generator) -> Vec<usize> {
        let mut with_noise = |scores: &[f64], tolerance: f64| {
            Vec::from_iter(scores.iter().map(|score| score + tolerance * (2.0 * generator.uniform() - 1.0)))
        };
        let kept = top_k(&with_noise(&self.scores[self.groups()], spread.groups), self.kept_groups);
        top_k(&with_noise(&self.within(&kept), spread.options), self.exact.len())
    }

    /// The options' scores, with those outside the `kept` groups masked.
    fn within(&self, kept: &[usize]) -> Vec<f64> {
        if self.groups().is_empty() {
            return self.scores.clone();
        }
        let mut eligible = vec![f64::NEG_INFINITY; self.options];
        for members in kept.iter().map(|group| self.members(self.options + group)) {
            eligible[members.clone()].copy_from_slice(&self.scores[members]);
        }
        eligible
    }

    /// Lists at most `limit` selections besides `current` that scores within `spread` could lead to.
    pub fn alternatives(&self, current: &[usize], spread: Spread, limit: usize) -> Alternatives {
        let mut found = Alternatives::default();
        let kept = match self.groups().is_empty() {
            true => Alternatives { sets: vec![(0.0, Vec::new())], truncated: false },
            false => top_sets(&self.scores[self.groups()], self.kept_groups, spread.groups, limit + 1),
        };
        found.truncated = kept.truncated;
        for (group_cost, groups) in kept.sets {
            let within = top_sets(&self.within(&groups), self.exact.len(), spread.options, limit + 1);
            found.truncated |= within.truncated;
            found.sets.extend(within.sets.into_iter().map(|(cost, set)| (cost + group_cost, set)));
        }
        found.sets.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut current = current.to_vec();
        current.sort_unstable();
        let mut seen = std::collections::HashSet::from([current]);
        found.sets.retain(|(_, set)| seen.insert(set.clone()));
        found.truncated |= found.sets.len() > limit;
        found.sets.truncate(limit);
        found
    }
}

/// The sorted sets that can be the top `k` when each score may be off by `tolerance`, fewest swaps first.
fn top_sets(scores: &[f64], k: usize, tolerance: f64, limit: usize) -> Alternatives {
    let ranked = top_k(scores, scores.len());
    let (inside, outside) = ranked.split_at(k.min(ranked.len()));
    let gap = |leaving: usize, entering: usize| (scores[leaving] - scores[entering]) / (2.0 * tolerance);
    // Both lists start at the cut.
    let may_leave = |&option: &usize| outside.first().is_some_and(|&best| gap(option, best) <= 1.0);
    let may_enter = |&option: &usize| inside.last().is_some_and(|&worst| gap(worst, option) <= 1.0);
    let leavers = Vec::from_iter(inside.iter().rev().copied().take_while(may_leave));
    let newcomers = Vec::from_iter(outside.iter().copied().take_while(may_enter));

    let mut found = Alternatives::default();
    for exchanges in 0..=leavers.len().min(newcomers.len()) {
        for leaving in Subsets::new(&leavers, exchanges) {
            for entering in Subsets::new(&newcomers, exchanges) {
                // The last of each is furthest from the cut, and that pair decides.
                let cost = leaving
                    .last()
                    .zip(entering.last())
                    .map_or(0.0, |(&leaver, &newcomer)| gap(leaver, newcomer));
                if cost > 1.0 {
                    break;
                }
                if found.sets.len() == limit {
                    found.truncated = true;
                    return found;
                }
                let mut set = Vec::from_iter(
                    inside.iter().filter(|option| !leaving.contains(option)).chain(&entering).copied(),
                );
                set.sort_unstable();
                found.sets.push((cost, set));
            }
            // Later subsets reach no nearer to the cut than this one.
            if leaving.last().is_some_and(|&leaver| gap(leaver, newcomers[exchanges - 1]) > 1.0) {
                break;
            }
        }
    }
    found
}

/// The subsets of one size, ordered by their last item.
struct Subsets<'a> {
    items: &'a [usize],
    next: Option<Vec<usize>>,
}

impl<'a> Subsets<'a> {
    fn new(items: &'a [usize], size: usize) -> Self {
        Self { items, next: Some((0..size).collect()) }
    }
}

impl Iterator for Subsets<'_> {
    type Item = Vec<usize>;

    fn next(&mut self) -> Option<Vec<usize>> {
        let mut places = self.next.take()?;
        let subset = places.iter().map(|&place| self.items[place]).collect();
        let has_room =
            |index: usize| places[index] + 1 < places.get(index + 1).copied().unwrap_or(self.items.len());
        if let Some(moved) = (0..places.len()).find(|&index| has_room(index)) {
            places[moved] += 1;
            (0..moved).for_each(|index| places[index] = index);
            self.next = Some(places);
        }
        Some(subset)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sets(found: Alternatives) -> Vec<Vec<usize>> {
        found.sets.into_iter().map(|(_, set)| set).collect()
    }

    #[test]
    fn only_scores_within_twice_the_slack_change_places() {
        let scores = [9.0, 5.3, 5.1, 5.0, 4.8, 1.0];
        let expected = [[0, 1, 2], [0, 1, 3], [0, 1, 4], [0, 2, 3]];
        assert_eq!(sets(top_sets(&scores, 3, 0.2, 99)), expected);
        assert_eq!(sets(top_sets(&scores, 3, 0.01, 99)), expected[..1]);
    }

    #[test]
    fn equal_scores_allow_every_subset_up_to_the_limit() {
        assert_eq!(top_sets(&[0.0; 6], 3, 1e-9, 99).sets.len(), 20);
        assert!(top_sets(&[0.0; 4000], 2048, 1e-9, 10).truncated);
    }

    #[test]
    fn a_near_tie_between_groups_changes_several_options() {
        let scores = vec![0.9, 0.1, 0.6, 0.4, 1.0, 0.999];
        let row =
            SelectionRow { scores, options: 4, kept_groups: 1, exact: vec![0, 1], followed: vec![0, 1] };
        assert_eq!(sets(row.alternatives(&[0, 1], Spread { options: 0.01, groups: 0.01 }, 9)), [[2, 3]]);
    }
}
