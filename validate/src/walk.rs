//! The walk through a model's steps, judging each stage from the trace's own earlier values.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use dsconform_reference::stage::{Block, Kind, Owner, Stage};
use dsconform_reports::{StageResult, Verdict};
use serde::{Deserialize, Serialize};

use crate::agreement::AgreementTally;
use crate::driver::Driver;
use crate::free_run::{FreeRun, Judged};
use crate::lost_columns::LostColumns;
use crate::near_ties::{RecordedStage, Search, UnrecordedSpan};
use crate::phases::PhaseFindings;
use crate::ranks::blame_parts;
use crate::replicas::Deviations;
use crate::steps::{Activations, Step};
use dsconform_judge::{Exact, Finding, TokenError};

/// A stage is inconclusive if rounding alone may move the median token by this fraction of its norm.
const TOO_NOISY: f64 = 0.2;
/// The same for a log-probability, in nats: six times that is nearly a factor of two in the probability.
const TOO_NOISY_NATS: f64 = 0.1;

/// The results so far. With the residual streams beside it, it is enough to resume from.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Progress {
    pub(crate) steps_done: usize,
    pub(crate) stages: Vec<StageResult>,
    /// The experts that some token went to, by layer.
    pub(crate) reached_experts: BTreeMap<usize, BTreeSet<usize>>,
    pub(crate) agreement: AgreementTally,
    pub(crate) span: UnrecordedSpan,
    /// An inconclusive stage whose flipped near-tie may still be in the residual stream.
    doubt: Option<String>,
    /// Lost columns whose effect the trace has not shown yet.
    lost: Option<LostColumns>,
}

pub(crate) struct Walk {
    pub(crate) progress: Progress,
    pub(crate) flow: Activations,
    pub(crate) deviations: Deviations,
    /// The stream of a run that takes nothing from the trace, if agreement is measured.
    pub(crate) free: Option<FreeRun>,
}

impl Progress {
    /// Batches of tokens add to the same stages' results.
    pub(crate) fn record(&mut self, result: StageResult) {
        match self.stages.iter_mut().find(|earlier| earlier.name == result.name) {
            Some(earlier) => earlier.absorb(result),
            None => self.stages.push(result),
        }
    }

    pub(crate) fn count_experts(&mut self, step: &Step, exact: &Exact) {
        if let Some((layer, rows)) =
            step.layer().and_then(|layer| Some((layer, exact.choices.get(&router(layer))?)))
        {
            self.reached_experts.entry(layer).or_default().extend(rows.iter().flat_map(|row| &row.followed));
        }
    }
}

impl Walk {
    /// A walk that starts from `flow`, with a second, free-running stream if it `measures_agreement`.
    pub(crate) fn new(flow: Activations, measures_agreement: bool) -> Self {
        Self {
            progress: Progress::default(),
            free: measures_agreement.then(|| FreeRun::new(&flow)),
            flow,
            deviations: Deviations::new(),
        }
    }

    pub(crate) fn take(&mut self, driver: &Driver, step: &Step) -> Result<()> {
        let rows = step.rows(driver.tokens());
        let evidence = driver.stages.evidence(step, &rows)?;
        let input = self.flow.gather(&rows)?;
        if let Some(lost) = LostColumns::of(driver, step, &input)? {
            self.progress.agreement.doubt_from_here(&lost);
            self.progress.lost = Some(lost);
        }
        let mut judged = driver.exact(step, &rows, &input, &evidence, &|_, _, _| None)?;
        let (replicas, deviations) =
            driver.run_replicas(step, (&self.flow, &self.deviations), &evidence, &mut judged)?;
        self.progress.span.enter(driver, step, &self.flow, &evidence, (&judged.0, &replicas));

        let mut findings = driver.judge(&evidence).findings(&judged.0, &replicas);
        for index in 0..findings.len() {
            let stage = findings[index].stage.clone();
            let choices = self.progress.span.choices_before(&stage, &judged.0);
            let recorded = RecordedStage { choices, stage: &stage, evidence: &evidence };
            let mut search = Search::default();
            if self.can_search(&recorded) {
                search = self.progress.span.search(driver, &recorded, &findings[index], &mut judged)?;
            }
            if search.flipped_tokens > 0 {
                findings = driver.judge(&evidence).findings(&judged.0, &replicas);
            }
            if step.owns(&stage) {
                let judge = driver.judge(&evidence);
                let part = |axis, indices: &[usize]| {
                    judge.finding_of_part(&stage, (&judged.0, &replicas), axis, indices)
                };
                let shape = evidence.value(&stage).map_or(&[][..], |observation| &observation.shape);
                let whole = Some(&findings[index]).filter(|_| shape.len() != 1);
                let phases = PhaseFindings::new(driver.tokens(), &rows, whole, |rows| part(0, rows));
                let finding = phases.sharpen(&findings[index]);
                let mut result = self.conclude(driver, &recorded, &search, &finding, &judged.0)?;
                result.phases = phases.results(&finding, result.verdict);
                if result.verdict == Verdict::Fail {
                    let fails = |axis, indices: &[usize]| {
                        part(axis, indices).is_some_and(|part| part.breach.is_some())
                    };
                    blame_parts(&driver.stages.ranks, &mut result, shape, fails);
                }
                self.progress.record(driver.stages.locate(result, &rows));
            }
            self.progress.span.settle(&recorded);
        }
        let (exact, out) = judged;
        self.progress.span.leave(&self.flow);
        self.progress.count_experts(step, &exact);
        if let Some(free) = &mut self.free {
            let judged = Judged { input: &input, evidence: &evidence, exact: &exact, findings: &findings };
            free.take(driver, step, &judged, &mut self.progress.agreement)?;
        }
        if step.advances() {
            (self.flow, self.deviations) = (out, deviations);
        }
        self.progress.steps_done += 1;
        Ok(())
    }

    fn can_search(&self, recorded: &RecordedStage) -> bool {
        let is_per_token = recorded.evidence.value(recorded.stage).is_some_and(|stage| stage.shape.len() > 1);
        let depends_on_stream =
            is_per_token && Stage::parse(recorded.stage).is_some_and(|stage| stage.block != Block::Rope);
        depends_on_stream && self.progress.doubt.is_none() && self.progress.span.has_ties(&recorded.choices)
    }

    fn conclude(
        &mut self,
        driver: &Driver,
        recorded: &RecordedStage,
        search: &Search,
        finding: &Finding,
        exact: &Exact,
    ) -> Result<StageResult> {
        let span = &self.progress.span;
        let stage = recorded.stage;
        let mut result = StageResult::new(stage, finding.measure, finding.breach.clone());
        result.near_ties = search.flipped_tokens;
        let is_typical = !driver.is_picked && exact.undetermined.is_empty();
        // A flipped near-tie cannot explain a NaN.
        let is_excusable = finding.breach.as_ref().is_some_and(|breach| breach.error.is_finite());
        let parsed = Stage::parse(stage);
        let lost = self.progress.lost.as_ref().filter(|_| parsed.as_ref().is_some_and(LostColumns::reach));
        let doubt = match &self.progress.doubt {
            _ if is_excusable && let Some(lost) = lost => Some(lost.message.clone()),
            Some(earlier) if is_excusable => {
                Some(format!("it builds on `{earlier}`, which could not be decided"))
            }
            None if is_excusable && span.has_ties(&recorded.choices) => {
                let explained = match self.can_search(recorded) {
                    true => span.may_explain(driver, recorded, search, finding, exact)?,
                    false => finding.tokens.is_empty(),
                };
                explained.then(|| flips_message(&span.names(&recorded.choices)))
            }
            _ if finding.breach.is_none() && is_typical && is_too_noisy(finding, driver) => Some(
                "rounding alone could hide almost any fault here; record the stages before it".to_owned(),
            ),
            _ => None,
        };
        if doubt.is_some() {
            (result.verdict, result.message) = (Verdict::Inconclusive, doubt);
        }
        self.progress.lost.take_if(|_| parsed.as_ref().is_some_and(LostColumns::end_at));
        // Later stages start from the recorded stream, so an earlier flip no longer affects them.
        if Kind::of(stage) == Kind::Stream {
            self.progress.doubt = None;
        } else if result.verdict == Verdict::Inconclusive
            && is_excusable
            && span.inherits(&recorded.choices)
            && Owner::layer_of(stage).is_some()
        {
            self.progress.doubt.get_or_insert(stage.to_owned());
        }
        Ok(result)
    }
}

fn router(layer: usize) -> String {
    format!("layers.{layer}.router.ids")
}

fn is_too_noisy(finding: &Finding, driver: &Driver) -> bool {
    let top_count = driver
        .tokens()
        .top_ids
        .values()
        .next()
        .filter(|_| Kind::of(&finding.stage) == Kind::TopLogits)
        .map(Vec::len);
    let is_noisy = |token: &&TokenError| match top_count {
        Some(count) => token.sigma > TOO_NOISY_NATS * (count as f64).sqrt() && token.norm > 0.0,
        None => token.relative_noise > TOO_NOISY,
    };
    let too_noisy = finding.tokens.iter().filter(is_noisy).count();
    // Under a quantised format the pooled tests carry the verdict, and stay sharp.
    let in_bulk = 2 * too_noisy > finding.tokens.len() && driver.precision.quantization.is_none();
    in_bulk || (finding.vacuous && finding.tokens.iter().any(|token| token.norm > 0.0))
}

fn flips_message(choices: &[&str]) -> String {
    let more = if choices.len() > 1 {
        format!(" and the {} choices after it", choices.len() - 1)
    } else {
        String::new()
    };
    format!("near-tied top-k choices could explain this as well as a fault; record `{}`{more}", choices[0])
}
