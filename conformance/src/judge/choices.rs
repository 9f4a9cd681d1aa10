//! The test of a top-k choice: a set may differ from the exact one only where the scores' own error covers the gap.

use std::ops::Range;

use dsconform_reference::{GroupChoice, Result, Tensor};
use dsconform_reports::{Breach, Measure};
use dsconform_tensor::FloatFormat;

use super::noise::rounding_variance;
use super::{Finding, ObservedChoice};

/// Each score may be off by this many of its own σ.
const SCORE_SIGMAS: f64 = 4.0;

/// A score, and the sum over replicas of its squared error.
#[derive(Clone, Copy)]
struct Score {
    exact: f64,
    squared_errors: f64,
}

/// One token's choice.
struct Row {
    options: Vec<Score>,
    /// Empty if groups play no part.
    groups: Vec<Score>,
    kept_groups: usize,
    exact: Vec<usize>,
}

/// The exact scores of one choice and the replicas' errors.
pub(super) struct ChoiceTally<'a> {
    observed: Option<&'a ObservedChoice>,
    rows: Vec<Row>,
    replicas: usize,
}

fn group_rows(groups: Option<GroupChoice<'_>>, rows: usize) -> Result<Vec<Vec<f64>>> {
    groups.map_or(Ok(vec![Vec::new(); rows]), |groups| groups.worth.to_vec2())
}

impl<'a> ChoiceTally<'a> {
    pub(super) fn new(observed: Option<&'a ObservedChoice>) -> Self {
        Self { observed, rows: Vec::new(), replicas: 0 }
    }

    pub(super) fn add_exact(
        &mut self,
        ranking: &Tensor,
        groups: Option<GroupChoice<'_>>,
        chosen: Vec<Vec<usize>>,
    ) -> Result<()> {
        let scores =
            |values: Vec<f64>| values.into_iter().map(|exact| Score { exact, squared_errors: 0.0 }).collect();
        let (worth, kept_groups) =
            (group_rows(groups, chosen.len())?, groups.map_or(0, |groups| groups.kept));
        for ((options, worth), exact) in ranking.to_vec2()?.into_iter().zip(worth).zip(chosen) {
            self.rows.push(Row { options: scores(options), groups: scores(worth), kept_groups, exact });
        }
        Ok(())
    }

    pub(super) fn is_complete(&self) -> bool {
        self.observed.is_none_or(|observed| observed.rows.len() == self.rows.len())
    }

    pub(super) fn start_replica(&mut self) {
        self.replicas += 1;
    }

    pub(super) fn add_replica(
        &mut self,
        start: usize,
        ranking: &Tensor,
        groups: Option<GroupChoice<'_>>,
    ) -> Result<()> {
        let noisy = ranking.to_vec2::<f64>()?.into_iter().zip(group_rows(groups, ranking.dim(0)?)?);
        for (row, (options, worth)) in self.rows[start..].iter_mut().zip(noisy) {
            let pairs = row.options.iter_mut().zip(options).chain(row.groups.iter_mut().zip(worth));
            for (score, noisy) in pairs.filter(|(score, noisy)| (score.exact - noisy).is_finite()) {
                score.squared_errors += (noisy - score.exact).powi(2);
            }
        }
        Ok(())
    }

    /// What every pass goes on with: the observed choice wherever it is well formed, so that an excused row is
    /// still checked.
    pub(super) fn followed(&self, rows: Range<usize>) -> Vec<Vec<usize>> {
        let observed = |row: usize| self.rows[row].parse(self.observed?.rows.get(row)?).ok();
        rows.map(|row| observed(row).unwrap_or_else(|| self.rows[row].exact.clone())).collect()
    }

    pub(super) fn finding(&self) -> Option<Finding> {
        let observed = self.observed?;
        let (mut budget_used, mut breach) = (0.0, None);
        for (token, (row, ids)) in self.rows.iter().zip(&observed.rows).enumerate() {
            let Some(Departure { slot, test, gap, sigmas }) = row.departure(ids, self.replicas) else {
                continue;
            };
            let used = sigmas / SCORE_SIGMAS;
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
                });
            }
            budget_used = used.max(budget_used);
        }
        let measure = Measure { budget_used: budget_used.min(f64::MAX), relative_error: 0.0 };
        Some(Finding { stage: observed.name.clone(), measure, breach, vacuous: false })
    }
}

/// How a row's choice differs from the exact one.
struct Departure {
    slot: usize,
    test: String,
    /// The least amount by which two scores would have to close in on each other.
    gap: f64,
    /// The least number of σ by which the scores would have to be off.
    sigmas: f64,
}

/// The least `x` at which `holds` starts to hold, to three digits; infinite if it never does.
fn threshold(holds: impl Fn(f64) -> bool) -> f64 {
    let (mut low, mut high) = (-150.0f64, 150.0f64); // powers of two
    if !holds(high.exp2()) {
        return f64::INFINITY;
    }
    while high - low > 1e-3 {
        let middle = low.midpoint(high);
        *(if holds(middle.exp2()) { &mut high } else { &mut low }) = middle;
    }
    high.exp2()
}

impl Row {
    /// The ids as a set of eligible options, or the slot at fault and why.
    fn parse(&self, ids: &[i64]) -> std::result::Result<Vec<usize>, (usize, String)> {
        let (mut chosen, mut taken) = (Vec::new(), vec![false; self.options.len()]);
        for (slot, &id) in ids.iter().enumerate().filter(|&(_, &id)| id != -1) {
            match usize::try_from(id).ok().filter(|&option| option < taken.len()) {
                None => return Err((slot, "the id is out of range".to_owned())),
                Some(option) if taken[option] => return Err((slot, "the id is chosen twice".to_owned())),
                Some(option) if !self.options[option].exact.is_finite() => {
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

    fn departure(&self, ids: &[i64], replicas: usize) -> Option<Departure> {
        let chosen = match self.parse(ids) {
            Ok(chosen) => chosen,
            Err((slot, test)) => {
                return Some(Departure { slot, test, gap: f64::INFINITY, sigmas: f64::INFINITY });
            }
        };
        let slot = ids.iter().position(|&id| id != -1 && !self.exact.contains(&(id as usize)))?;
        let sigma = |score: &Score| {
            (score.squared_errors / replicas as f64)
                .max(rounding_variance(FloatFormat::F32, score.exact))
                .sqrt()
        };
        let mut is_chosen = vec![false; self.options.len()];
        chosen.iter().for_each(|&option| is_chosen[option] = true);
        Some(Departure {
            slot,
            test: "the gap in score that this choice ignores".to_owned(),
            gap: threshold(|gap| self.is_feasible(&is_chosen, &|_| gap / 2.0)),
            sigmas: threshold(|sigmas| self.is_feasible(&is_chosen, &|score| sigmas * sigma(score))),
        })
    }

    /// Whether some scores within `slack` of the exact ones lead to this choice, groups included.
    fn is_feasible(&self, is_chosen: &[bool], slack: &dyn Fn(&Score) -> f64) -> bool {
        let shifted = |score: &Score, sign: f64| {
            if score.exact.is_finite() { score.exact + sign * slack(score) } else { score.exact }
        };
        let (low, high) = (|score: &Score| shifted(score, -1.0), |score: &Score| shifted(score, 1.0));
        let chosen = self.options.iter().zip(is_chosen).filter(|(_, chosen)| **chosen);
        let cut = chosen.map(|(score, _)| high(score)).fold(f64::INFINITY, f64::min);
        // A run of options may take part only if none that was passed over is surely above the cut.
        let may_compete =
            |mut run: Range<usize>| run.all(|option| is_chosen[option] || low(&self.options[option]) <= cut);
        if self.groups.is_empty() {
            return may_compete(0..self.options.len());
        }
        let size = self.options.len() / self.groups.len();
        let members = |group: usize| group * size..(group + 1) * size;
        let competes: Vec<bool> = (0..self.groups.len()).map(|group| may_compete(members(group))).collect();
        // The bar between kept and rejected groups can be taken to be the best case of some group.
        self.groups.iter().map(high).any(|bar| {
            let (mut must, mut may) = (0, 0);
            for (group, worth) in self.groups.iter().enumerate() {
                let must_keep = low(worth) > bar || is_chosen[members(group)].contains(&true);
                let may_keep = high(worth) >= bar && competes[group];
                if must_keep && !may_keep {
                    return false;
                }
                (must, may) = (must + usize::from(must_keep), may + usize::from(may_keep));
            }
            (must..=may).contains(&self.kept_groups)
        })
    }
}
