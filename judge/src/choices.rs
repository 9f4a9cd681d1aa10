//! The test of a top-k selection: it may differ from the exact one only where the scores' error covers the gap.

use std::f64::consts::SQRT_2;
use std::ops::Range;

use dsconform_reference::math::top_k;
use dsconform_reference::{Chosen, Result, TopK};
use dsconform_reports::{Breach, Measure};
use dsconform_tensor::FloatFormat;

use crate::noise::rounding_variance;
use crate::{Finding, ObservedSelection, Replica, student};

/// Each score may be off by this many of its own σ.
const SCORE_SIGMAS: f64 = 4.0;

/// One token's top-k selection.
#[derive(Clone, Debug)]
pub struct SelectionRow {
    /// The score of each option, followed by the group scores if the selection is grouped.
    pub scores: Vec<f64>,
    /// The number of options.
    pub options: usize,
    pub(crate) kept_groups: usize,
    /// The selection that the exact scores give.
    pub exact: Vec<usize>,
    /// The selection that the computation continued with. It is the observed one, so later stages can still be judged.
    pub followed: Vec<usize>,
}

/// How a row's selection differs from the exact one.
struct Mismatch {
    slot: usize,
    test: String,
    /// The least amount by which the gap between two scores would have to shrink.
    gap: f64,
    /// The least fraction of their tolerance by which the scores would have to move.
    budget_used: f64,
}

/// Judges the rows of `observed` for which `is_judged` is true.
pub(crate) fn finding(
    observed: &ObservedSelection,
    rows: &[SelectionRow],
    replicas: &[Replica],
    is_judged: impl Fn(usize) -> bool,
) -> Finding {
    let mut budget_used = 0.0;
    let mut breach = None;
    for (token, row) in rows.iter().enumerate().filter(|&(token, _)| is_judged(token)) {
        let ids = &observed.ids(token, &row.scores);
        let tolerance = || row.tolerance(&observed.name, token, replicas);
        let Some(Mismatch { slot, test, gap, budget_used: used }) = row.mismatch(ids, tolerance) else {
            continue;
        };
        if used > f64::max(budget_used, 1.0) {
            let passed_over = row.exact.iter().find(|&&option| !ids.contains(&(option as i64)));
            breach = Some(Breach {
                stage: observed.name.clone(),
                element: vec![token, slot],
                expected: passed_over.map_or(-1.0, |&option| option as f64),
                got: ids.get(slot).map_or(-1.0, |&id| id as f64),
                test,
                error: gap,
                budget: if gap.is_finite() { gap / used } else { 0.0 },
                heat_map: None,
                tuning: None,
            });
        }
        budget_used = used.max(budget_used);
    }
    let measure = Measure { budget_used: budget_used.min(f64::MAX), ..Measure::default() };
    Finding { stage: observed.name.clone(), measure, breach, vacuous: false, tokens: Vec::new() }
}

/// The least `x` at which `holds` starts to hold, to three digits; infinite if it never does.
fn threshold(holds: impl Fn(f64) -> bool) -> f64 {
    let mut low = -150.0f64;
    let mut high = 150.0f64; // powers of two
    if !holds(high.exp2()) {
        return f64::INFINITY;
    }
    while high - low > 1e-3 {
        let middle = low.midpoint(high);
        *(if holds(middle.exp2()) { &mut high } else { &mut low }) = middle;
    }
    high.exp2()
}

impl SelectionRow {
    pub(crate) fn all(TopK { ranking, groups, .. }: TopK<'_>, chosen: Chosen) -> Result<Vec<Self>> {
        let group_scores =
            groups.map_or(Ok(vec![Vec::new(); chosen.len()]), |groups| groups.group_scores.to_vec2())?;
        let row = |((options, group_scores), exact): ((Vec<f64>, Vec<f64>), Vec<usize>)| Self {
            options: options.len(),
            scores: [options, group_scores].concat(),
            kept_groups: groups.map_or(0, |groups| groups.kept),
            followed: exact.clone(),
            exact,
        };
        Ok(ranking.to_vec2()?.into_iter().zip(group_scores).zip(chosen).map(row).collect())
    }

    /// Adopts `choice` as the exact selection if both have the same scores in `ranked`. A fault can tie many options,
    /// as when it masks with 0, and an implementation may then take any of them.
    pub(crate) fn break_ties_as(&mut self, choice: &[usize], ranked: &[f64]) {
        let [own, observed] = [&self.exact[..], choice].map(|chosen| {
            let mut values = Vec::from_iter(chosen.iter().map(|&option| ranked[option]));
            values.sort_by(f64::total_cmp);
            values
        });
        if own == observed {
            self.exact = choice.to_vec();
        }
    }

    /// Whether the selection takes an option of a rejected group, which `ranked` has level with one that is left out.
    pub(crate) fn takes_tied_outsider(&self, ranked: &[f64]) -> bool {
        let kept = top_k(&self.scores[self.groups()], self.kept_groups);
        let is_inside =
            |own: &usize| kept.iter().any(|group| self.members(self.options + group).contains(own));
        let is_level = |&own: &usize| {
            (0..self.options).any(|other| ranked[other] == ranked[own] && !self.exact.contains(&other))
        };
        self.exact.iter().any(|own| !is_inside(own) && is_level(own))
    }

    /// The gap between two scores that the selection `ids` ignores, relative to the scores' root mean square.
    pub(crate) fn ignored_gap(&self, ids: &[i64]) -> f64 {
        let Ok(chosen) = self.parse(ids).map(|chosen| self.flags(&chosen)) else { return f64::INFINITY };
        if chosen == self.flags(&self.exact) {
            return 0.0;
        }
        let finite = || self.scores[..self.options].iter().filter(|score| score.is_finite());
        let mean_square = finite().map(|score| score * score).sum::<f64>() / finite().count() as f64;
        threshold(|gap| self.is_feasible(&chosen, &|_| gap / 2.0)) / mean_square.max(f64::MIN_POSITIVE).sqrt()
    }

    /// The indices of the group scores in `scores`.
    pub(crate) fn groups(&self) -> Range<usize> {
        self.options..self.scores.len()
    }

    /// The options of the group whose score is at `index`.
    pub(crate) fn members(&self, index: usize) -> Range<usize> {
        let group = index - self.options;
        let size = self.options / self.groups().len();
        group * size..(group + 1) * size
    }

    /// How far each score in row `row` of the selection `name` may be off.
    pub(crate) fn tolerance(&self, name: &str, row: usize, replicas: &[Replica]) -> Vec<f64> {
        let mut variances = vec![0.0; self.scores.len()];
        for replica in replicas {
            for (variance, &error) in variances.iter_mut().zip(&replica.score_errors[name][row]) {
                *variance += f64::from(error).powi(2) / replicas.len() as f64;
            }
        }
        // A swap involves two scores, and the σ of each is an estimate.
        let sigmas = student(SQRT_2 * SCORE_SIGMAS, 2.0 * replicas.len() as f64) / SQRT_2;
        let floor =
            |score: f64| if score.is_finite() { rounding_variance(FloatFormat::F32, score) } else { 0.0 };
        variances
            .into_iter()
            .zip(&self.scores)
            .map(|(variance, &score)| sigmas * floor(score).max(variance).sqrt())
            .collect()
    }

    /// Parses the ids as a set of eligible options, or returns the invalid slot and the reason.
    pub(crate) fn parse(&self, ids: &[i64]) -> std::result::Result<Vec<usize>, (usize, String)> {
        // A hash-routing table may list an expert twice, and an injected fault may select anything.
        if ids.iter().filter(|&&id| id != -1).copied().eq(self.exact.iter().map(|&id| id as i64)) {
            return Ok(self.exact.clone());
        }
        let mut chosen = Vec::new();
        let mut taken = vec![false; self.options];
        for (slot, &id) in ids.iter().enumerate().filter(|&(_, &id)| id != -1) {
            match usize::try_from(id).ok().filter(|&option| option < self.options) {
                None => return Err((slot, "the id is out of range".to_owned())),
                Some(option) if taken[option] => return Err((slot, "the id is selected twice".to_owned())),
                Some(option) if !self.scores[option].is_finite() => {
                    return Err((slot, "the id is not eligible".to_owned()));
                }
                Some(option) => {
                    taken[option] = true;
                    chosen.push(option);
                }
            }
        }
        if chosen.len() != self.exact.len() {
            let slot = ids.iter().position(|&id| id == -1).unwrap_or(0);
            return Err((slot, format!("{} ids were written, not {}", chosen.len(), self.exact.len())));
        }
        Ok(chosen)
    }

    fn mismatch(&self, ids: &[i64], tolerance: impl FnOnce() -> Vec<f64>) -> Option<Mismatch> {
        let chosen = match self.parse(ids) {
            Ok(chosen) => self.flags(&chosen),
            Err((slot, test)) => {
                return Some(Mismatch { slot, test, gap: f64::INFINITY, budget_used: f64::INFINITY });
            }
        };
        let is_exact = self.flags(&self.exact);
        let slot = ids.iter().position(|&id| id != -1 && !is_exact[id as usize])?;
        let tolerance = tolerance();
        Some(Mismatch {
            slot,
            test: "the score gap that this top-k selection ignores".to_owned(),
            gap: threshold(|gap| self.is_feasible(&chosen, &|_| gap / 2.0)),
            budget_used: threshold(|share| self.is_feasible(&chosen, &|index| share * tolerance[index])),
        })
    }

    fn flags(&self, chosen: &[usize]) -> Vec<bool> {
        let mut flags = vec![false; self.options];
        chosen.iter().for_each(|&option| flags[option] = true);
        flags
    }

    /// Whether some scores within `tolerance` of the exact ones lead to this selection, groups included.
    fn is_feasible(&self, is_chosen: &[bool], tolerance: &dyn Fn(usize) -> f64) -> bool {
        let low = |index| self.scores[index] - tolerance(index);
        let high = |index| self.scores[index] + tolerance(index);
        let cut =
            (0..self.options).filter(|&option| is_chosen[option]).map(high).fold(f64::INFINITY, f64::min);
        // A group may be kept only if none of its unselected options is certainly above the cut.
        let may_compete = |mut run: Range<usize>| run.all(|option| is_chosen[option] || low(option) <= cut);
        if self.groups().is_empty() {
            return may_compete(0..self.options);
        }
        let competes = |group: usize| may_compete(self.members(group));
        let is_used = |&group: &usize| is_chosen[self.members(group)].contains(&true);
        // The best threshold between kept and rejected groups is the highest that keeps enough, and all the used ones.
        let mut highs = Vec::from_iter(self.groups().filter(|&group| competes(group)).map(high));
        highs.sort_by(|a, b| b.total_cmp(a));
        let Some(&last_kept) = highs.get(self.kept_groups - 1) else { return false };
        let bar = self.groups().filter(is_used).map(high).fold(last_kept, f64::min);
        let must_keep = Vec::from_iter(self.groups().filter(|group| low(*group) > bar || is_used(group)));
        must_keep.len() <= self.kept_groups && must_keep.into_iter().all(competes)
    }
}
