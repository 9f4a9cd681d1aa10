//! The search for the near-ties that went the other way in the engine.
//!
//! When two scores are within rounding error, the engine may have selected either; taking the other one is a *flip*.
//! The search retries each failing token with every plausible selection, and keeps the one that matches the trace.
//! If there are too many to try, a stage fails only when its error is far larger than flips can cause.

use std::cell::RefCell;

use anyhow::{Context, Result};
use dsconform_tensor::Generator;

use super::{RecordedStage, UnrecordedSpan};
use crate::cost::flops_per_token;
use crate::driver::Driver;
use crate::steps::{Activations, Step};
use dsconform_judge::{Chooser, Evidence, Exact, Finding, SelectionRow};

/// A correct token lies about one σ from exact; from this many σ on, its other selections are tried.
const SUSPECT_SIGMAS: f64 = 2.0;
/// Each round tries a token's likeliest sets up to this count. Later rounds also find second flips.
const ROUNDS: [usize; 5] = [6, 6, 48, 48, 512];
/// Another selection is kept if it leaves at most this fraction of the token's distance from the trace.
const IMPROVEMENT: f64 = 0.85;
/// The arithmetic that a search may always spend: some seconds.
const SEARCH_FLOPS: f64 = 3e11;
/// What any run costs per step, in the same unit, however small the model.
const OVERHEAD_FLOPS: f64 = 2e8;
/// The runs that perturb every score at random within its error, to learn how far flips can move a token.
const ENVELOPE_RUNS: usize = 3;
/// Flips cannot explain a token that exceeds its budget by this many times the distance that they moved it.
const ENVELOPE_FACTOR: f64 = 3.0;

/// The index of a selection in the span, and other ids for one token there.
type Flip = (usize, Vec<usize>);

/// May replace an open selection, given its index, the row, the row's token and the scores.
type Flipper<'a> = &'a dyn Fn(usize, usize, usize, &SelectionRow) -> Option<Vec<usize>>;

/// The result of a search.
#[derive(Default)]
pub(crate) struct Search {
    pub(crate) flipped_tokens: usize,
    /// The tokens that have tried every feasible set.
    exhausted: Vec<usize>,
}

impl UnrecordedSpan {
    fn last_rows(&self, driver: &Driver) -> Vec<usize> {
        self.steps[self.steps.len() - 1].rows(driver.tokens())
    }

    fn mixes_tokens(&self) -> bool {
        self.steps.iter().any(Step::mixes_tokens)
    }

    /// Runs the span exactly, on all tokens or on `batch`, in which a token may repeat.
    fn run(
        &self,
        driver: &Driver,
        evidence: &Evidence,
        batch: Option<&[usize]>,
        flip: Flipper,
    ) -> Result<(Exact, Activations)> {
        let mut flow = self.start.clone().context("the span has no start")?;
        flow = batch.map_or(Ok(flow.clone()), |rows| flow.gather(rows))?;
        let mut last = Exact::default();
        for (place, step) in self.steps.iter().enumerate() {
            let rows = batch.map_or_else(|| step.rows(driver.tokens()), <[usize]>::to_vec);
            let chooser: Chooser = &|name, row, scores| {
                let index = self.choices.iter().position(|choice| choice.name == name)?;
                flip(index, row, rows[row], scores)
                    .or_else(|| self.choices[index].flips.get(&rows[row]).cloned())
            };
            let is_read = batch.is_none() && place + 1 == self.steps.len();
            let read = (!is_read).then(|| driver.stages.evidence(step, &rows)).transpose()?;
            let input = if batch.is_some() { flow } else { flow.gather(&rows)? };
            (last, flow) = driver.exact(step, &rows, &input, read.as_ref().unwrap_or(evidence), chooser)?;
        }
        Ok((last, flow))
    }

    /// Looks for flips that bring the tokens of `finding` closer to the trace, and updates `judged`, the last
    /// step's exact pass, with them.
    pub(crate) fn search(
        &mut self,
        driver: &Driver,
        recorded: &RecordedStage,
        finding: &Finding,
        judged: &mut (Exact, Activations),
    ) -> Result<Search> {
        let rows = self.last_rows(driver);
        let mut distances = Vec::from_iter(finding.tokens.iter().map(|token| token.distance));
        let mut search = Search::default();
        let mut flipped = std::collections::BTreeSet::new();
        let per_token: f64 =
            self.steps.iter().map(|step| flops_per_token(&driver.settings, driver.tokens(), step)).sum();
        let per_run = per_token * driver.tokens().len() as f64 + OVERHEAD_FLOPS * self.steps.len() as f64;
        let mut allowance = SEARCH_FLOPS.max(4.0 * per_run);
        let mut tried = 0;
        let mut progressed = true;

        for limit in ROUNDS {
            let is_suspect = |&row: &usize| {
                distances[row] > SUSPECT_SIGMAS * finding.tokens[row].sigma
                    && !search.exhausted.contains(&rows[row])
            };
            let suspects = Vec::from_iter((0..rows.len()).filter(is_suspect));
            if suspects.is_empty() || allowance < per_run {
                break;
            }
            if limit == tried && !progressed {
                continue;
            }
            let tokens = Vec::from_iter(suspects.iter().map(|&row| rows[row]));
            let mut options = self.options(driver, recorded, &judged.0, &tokens, limit)?;
            let affordable =
                allowance / if self.mixes_tokens() { per_run } else { per_token * tokens.len() as f64 };
            for (flips, complete) in &mut options {
                *complete &= flips.len() <= affordable as usize;
                flips.truncate(affordable as usize);
            }
            let flips = Vec::from_iter(options.iter().map(|(flips, _)| flips.as_slice()));
            let outcomes = self.try_flips(driver, recorded, &suspects, &flips)?;
            allowance -= match self.mixes_tokens() {
                true => per_run * flips.iter().map(|flips| flips.len() + 1).max().unwrap_or(0) as f64,
                false => per_token * flips.iter().map(|flips| flips.len() + 1).sum::<usize>() as f64,
            };

            (tried, progressed) = (limit, false);
            for ((&row, (flips, complete)), outcomes) in suspects.iter().zip(&options).zip(outcomes) {
                let best = outcomes.iter().zip(flips).min_by(|a, b| a.0.total_cmp(b.0));
                if let Some((&distance, (index, set))) =
                    best.filter(|(distance, _)| **distance < IMPROVEMENT * distances[row])
                {
                    self.choices[*index].flips.insert(rows[row], set.clone());
                    (distances[row], progressed) = (distance, true);
                    flipped.insert(row);
                }
                if *complete && recorded.choices.len() == 1 && !self.spreads_between_tokens(recorded) {
                    search.exhausted.push(rows[row]);
                }
            }
            if progressed && self.spreads_between_tokens(recorded) {
                let (exact, _) = self.run(driver, recorded.evidence, None, &|_, _, _, _| None)?;
                distances = exact.distances(recorded.stage, recorded.evidence);
            }
        }
        search.flipped_tokens = flipped.len();
        if !flipped.is_empty() {
            self.update(driver, recorded, &Vec::from_iter(flipped), judged)?;
        }
        Ok(search)
    }

    /// Runs the span again under its flips: only for the `flipped` tokens, if they touch no others.
    fn update(
        &self,
        driver: &Driver,
        recorded: &RecordedStage,
        flipped: &[usize],
        judged: &mut (Exact, Activations),
    ) -> Result<()> {
        let is_local = matches!(self.steps[..], [Step::FeedForward(_)]);
        let (exact, out) =
            self.run(driver, recorded.evidence, is_local.then_some(flipped), &|_, _, _, _| None)?;
        if is_local {
            judged.0.replace_rows(flipped, exact);
            judged.1 = judged.1.with_rows(flipped, &out)?;
        } else {
            let sensitivities = std::mem::take(&mut judged.0.sensitivities);
            *judged = (exact, out);
            judged.0.sensitivities = sensitivities;
        }
        Ok(())
    }

    /// Whether attention lies between one of the recorded stage's choices and the recorded.
    fn spreads_between_tokens(&self, recorded: &RecordedStage) -> bool {
        recorded.choices.iter().any(|&index| self.reaches_other_tokens(index))
    }

    fn reaches_other_tokens(&self, choice: usize) -> bool {
        self.steps[self.choices[choice].step + 1..].iter().any(Step::mixes_tokens)
    }

    /// For each of `tokens`, its likeliest flips, and whether those are all that it has.
    fn options(
        &self,
        driver: &Driver,
        recorded: &RecordedStage,
        judged: &Exact,
        tokens: &[usize],
        limit: usize,
    ) -> Result<Vec<(Vec<Flip>, bool)>> {
        let found = RefCell::new(vec![(Vec::new(), true); tokens.len()]);
        let collect = |index: usize, _, token: usize, scores: &SelectionRow| {
            let place = tokens.binary_search(&token).ok().filter(|_| recorded.choices.contains(&index))?;
            let choice = &self.choices[index];
            let current = choice.flips.get(&token).unwrap_or(&scores.exact);
            let alternatives = scores.alternatives(current, choice.spreads[&token], limit);
            let (flips, complete) = &mut found.borrow_mut()[place];
            flips.extend(alternatives.sets.into_iter().map(|(cost, set)| (cost, (index, set))));
            *complete &= !alternatives.truncated;
            None
        };
        match recorded.choices[..] {
            // No flip changes the scores of a lone choice, and the last step's are at hand.
            [index] if !self.inherits(&[index]) => {
                for (token, scores) in
                    self.last_rows(driver).into_iter().zip(&judged.choices[&self.choices[index].name])
                {
                    collect(index, 0, token, scores);
                }
            }
            _ => drop(self.run(
                driver,
                recorded.evidence,
                (!self.mixes_tokens()).then_some(tokens),
                &collect,
            )?),
        }
        let likeliest = |(mut flips, complete): (Vec<(f64, Flip)>, bool)| {
            flips.sort_by(|a, b| a.0.total_cmp(&b.0));
            let complete = complete && flips.len() <= limit;
            (flips.into_iter().take(limit).map(|(_, flip)| flip).collect(), complete)
        };
        Ok(found.into_inner().into_iter().map(likeliest).collect())
    }

    /// The distance from the trace of each suspect row under each of its flips.
    fn try_flips(
        &self,
        driver: &Driver,
        recorded: &RecordedStage,
        suspects: &[usize],
        flips: &[&[Flip]],
    ) -> Result<Vec<Vec<f64>>> {
        let rows = self.last_rows(driver);
        let at = |flip: &Flip, choice: usize| (flip.0 == choice).then(|| flip.1.clone());
        if self.mixes_tokens() {
            // Every suspect tries its next flip in the same run.
            let mut outcomes = vec![Vec::new(); suspects.len()];
            for turn in 0..flips.iter().map(|flips| flips.len()).max().unwrap_or(0) {
                let (exact, _) = self.run(driver, recorded.evidence, None, &|choice, _, token, _| {
                    at(flips[suspects.iter().position(|&row| rows[row] == token)?].get(turn)?, choice)
                })?;
                let distances = exact.distances(recorded.stage, recorded.evidence);
                outcomes.iter_mut().zip(suspects).for_each(|(outcomes, &row)| outcomes.push(distances[row]));
            }
            return Ok(outcomes);
        }
        // Tokens are independent, so each flip gets a row of its own, and batches share a pass over the weights.
        let trials = Vec::from_iter(
            suspects.iter().zip(flips).flat_map(|(&row, flips)| flips.iter().map(move |flip| (row, flip))),
        );
        let mut distances = Vec::new();
        for trials in trials.chunks(rows.len().max(256)) {
            let batch = Vec::from_iter(trials.iter().map(|(row, _)| rows[*row]));
            let (exact, _) = self.run(driver, recorded.evidence, Some(&batch), &|choice, row, _, _| {
                at(trials[row].1, choice)
            })?;
            distances.extend(exact.distances(
                recorded.stage,
                &driver.stages.evidence(&self.steps[self.steps.len() - 1], &batch)?,
            ));
        }
        let mut distances = distances.into_iter();
        Ok(flips.iter().map(|flips| distances.by_ref().take(flips.len()).collect()).collect())
    }

    /// Whether flips that the search has not ruled out could be the cause of the violation in `finding`.
    pub(crate) fn may_explain(
        &self,
        driver: &Driver,
        recorded: &RecordedStage,
        search: &Search,
        finding: &Finding,
        exact: &Exact,
    ) -> Result<bool> {
        let rows = self.last_rows(driver);
        let is_exposed = |row: usize| {
            let token = rows[row];
            let start = driver.tokens().sequence_start(rows[row]);
            let exposes = |&index: &usize| {
                let tied = &self.choices[index].tied;
                let first = if self.reaches_other_tokens(index) { start } else { token };
                tied.get(tied.partition_point(|&other| other < first)).is_some_and(|&other| other <= token)
            };
            !search.exhausted.contains(&token) && recorded.choices.iter().any(exposes)
        };
        let tokens = &finding.tokens;
        let is_off = |&row: &usize| tokens[row].distance > SUSPECT_SIGMAS * tokens[row].sigma;
        if (0..rows.len()).any(|row| tokens[row].budget_used > 1.0 && !is_exposed(row))
            || !(0..rows.len()).filter(is_off).any(is_exposed)
        {
            return Ok(false);
        }
        // Among tokens that were picked for their errors, any number may have flipped.
        if driver.is_picked {
            return Ok(true);
        }
        let mut reach = vec![0.0f64; rows.len()];
        for run in 0..ENVELOPE_RUNS {
            let generator = RefCell::new(Generator::new(run as u64, "flips"));
            let (flipped, _) = self.run(driver, recorded.evidence, None, &|index, _, token, scores| {
                let spread =
                    *self.choices[index].spreads.get(&token).filter(|_| recorded.choices.contains(&index))?;
                Some(scores.perturbed(spread, &mut generator.borrow_mut()))
            })?;
            let moved = flipped.distances_from(recorded.stage, &exact.values[recorded.stage], rows.len());
            reach.iter_mut().zip(moved).for_each(|(reach, moved)| *reach = reach.max(moved));
        }
        // One flip can cause others that no run met, so a few unexplained tokens are not enough to fail.
        let is_beyond = |&row: &usize| {
            tokens[row].budget_used * (1.0 - ENVELOPE_FACTOR * reach[row] / tokens[row].distance) > 1.0
        };
        Ok((0..rows.len()).filter(is_beyond).count() < rows.len().div_ceil(4).max(3))
    }
}
