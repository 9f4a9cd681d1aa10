//! The steps that lead to a failed stage, which diagnosis runs again with each suspected cause.

use anyhow::{Context, Result};
use dsconform_faults::{Cause, FailedStage, Failure, Fault, MODEL, Seen, diagnose};
use dsconform_judge::{Contribution, Evidence, Exact};
use dsconform_reference::math::matrix;
use dsconform_reference::stage::Kind;
use dsconform_reference::{Attention, ModelSettings, Probe, Scope};
use dsconform_reports::{Breach, Explanation, Verdict};

use crate::driver::Driver;
use crate::plan::missing_input;
use crate::steps::{Activations, MAX_CHUNK, Step};

/// Each head's part of the output is computed for this many tokens.
const TOKENS_FOR_HEADS: usize = 8;

/// One step of the span, as the correct model takes it.
struct CorrectStep {
    step: Step,
    rows: Vec<usize>,
    evidence: Evidence,
    input: Activations,
    output: Activations,
    exact: Exact,
    seen: Seen,
}

struct FailedSpan<'a> {
    /// Takes only the steps of the span.
    driver: Driver<'a>,
    stage: &'a str,
    steps: Vec<CorrectStep>,
    /// The trace's row for each row of the stage, if it has one for each token.
    rows: Option<Vec<usize>>,
    heads: Vec<Contribution>,
}

impl Driver<'_> {
    /// Explains a violation that [`Self::run`] found. `progress` is told how many faults were tried, of how many.
    pub fn explain(
        &self,
        breach: &Breach,
        progress: &dyn Fn(usize, usize) -> Result<()>,
    ) -> Result<Explanation> {
        let driver = self.span_of(breach)?;
        let steps = correct_steps(&driver.with_fault(&Fault::NONE))?;
        let stage = &breach.stage;
        let last = steps.last().context("the span is empty")?;
        let rows = (Kind::of(stage) != Kind::Constant).then(|| driver.stages.stored_rows(stage, &last.rows));
        let is_attention_output =
            matches!(last.step, Step::Attention(_)) && Kind::of(stage) == Kind::SublayerOutput;
        let heads =
            is_attention_output.then(|| head_parts(&driver, last)).and_then(Result::ok).unwrap_or_default();
        diagnose(&FailedSpan { driver, stage, steps, rows, heads }, progress)
    }
}

impl<'a> FailedSpan<'a> {
    fn with(&self, cause: Cause) -> Driver<'a> {
        let mut faulty = match cause {
            Cause::Fault(fault) => self.driver.with_fault(fault),
            Cause::Setting(nudge) => Driver { nudge: Some(nudge), ..self.driver.clone() },
        };
        faulty.precision.predicts_nan = true;
        faulty
    }
}

impl Failure for FailedSpan<'_> {
    fn stage(&self) -> FailedStage<'_> {
        let CorrectStep { evidence, exact, .. } = &self.steps[self.steps.len() - 1];
        let parts = if self.heads.is_empty() { exact.contributions_to(self.stage) } else { &self.heads };
        FailedStage { stage: self.stage, scope: "", evidence, exact, parts, rows: self.rows.as_deref() }
    }

    fn op(&self) -> &str {
        MODEL
    }

    /// Skips the steps that the cause leaves as they are.
    fn exact_with(&self, cause: Cause) -> Result<Option<Exact>> {
        let faulty = self.with(cause);
        let mut changed = None::<Activations>;
        let mut last = None;
        for own in &self.steps {
            last = None;
            if changed.is_some()
                || cause.edits_any_of(&own.seen)
                || !have_same_settings(&own.step, &self.driver.settings, &faulty.settings)
            {
                let input = changed.map_or_else(|| Ok(own.input.clone()), |flow| flow.gather(&own.rows))?;
                let (exact, output) =
                    faulty.exact(&own.step, &own.rows, &input, &own.evidence, &|_, _, _| None)?;
                changed = (!output.equals(&own.output)?).then_some(output);
                last = Some(exact);
            }
        }
        Ok(last)
    }

    fn passes_with(&self, cause: Cause) -> Result<bool> {
        self.with(cause).passes_at(self.stage)
    }
}

impl Driver<'_> {
    /// Whether `stage` passes, and nothing else fails.
    pub(crate) fn passes_at(&self, stage: &str) -> Result<bool> {
        let progress = self.walk_to_end(self.new_walk(false)?, |_, _| Ok(()))?;
        let worst_allowed = |name: &str| if name == stage { Verdict::Pass } else { Verdict::Inconclusive };
        Ok(progress.stages.iter().all(|result| result.verdict <= worst_allowed(&result.name)))
    }

    /// The same for the steps from the last recorded stream to the one with `breach`. Of a long trace, it has only
    /// the tokens around the violation.
    pub(crate) fn span_of(&self, breach: &Breach) -> Result<Self> {
        let steps = &self.steps;
        let token_in = |step: &Step| {
            let tokens = step.rows(self.tokens());
            let rows = step.owns(&breach.stage).then(|| self.stages.stored_rows(&breach.stage, &tokens))?;
            let place = rows.iter().position(|&row| breach.element.len() < 2 || row == breach.element[0])?;
            Some(tokens[place])
        };
        let found = steps.iter().enumerate().find_map(|(index, step)| Some((index, token_in(step)?)));
        let (last, token) = found.context("no step has the failed stage")?;
        let precedes_recorded_input = |&index: &usize| match steps[index] {
            Step::FeedForward(layer) => {
                missing_input(&self.settings, &self.stages, layer + 1).is_none()
                    && self.settings.independent_layer(layer + 1) > layer
            }
            _ => false,
        };
        let first = (0..last).rev().find(precedes_recorded_input).map_or(0, |index| index + 1);
        let before = steps[first..last].iter().filter(|step| step.advances());
        let span = self.of_steps(&Vec::from_iter(before.chain([&steps[last]]).cloned()));
        if !self.is_sampled(false)
            || self.tokens().len() <= MAX_CHUNK
            || matches!(steps[last], Step::Predict(_))
        {
            return Ok(span);
        }
        let window = match &steps[last] {
            Step::Head(tokens) => tokens.clone(),
            _ => window_around(self, token).collect(),
        };
        Ok(span.of_tokens(&window, None))
    }
}

/// Consecutive tokens around `token`, which start with one of the engine's forward calls if they can.
fn window_around(driver: &Driver, token: usize) -> std::ops::Range<usize> {
    let earliest = (token + 1).saturating_sub(MAX_CHUNK);
    let centred = token.saturating_sub(MAX_CHUNK / 2).min(driver.tokens().len() - MAX_CHUNK);
    let starts = (earliest..=token).filter(|&start| driver.tokens().starts_call(start));
    let start = starts.min_by_key(|start| start.abs_diff(centred)).unwrap_or(centred);
    start..driver.tokens().len().min(start + MAX_CHUNK)
}

fn correct_steps(driver: &Driver) -> Result<Vec<CorrectStep>> {
    let start = driver.start()?;
    let mut taken: Vec<CorrectStep> = Vec::new();
    for step in &driver.steps {
        let rows = step.rows(driver.tokens());
        let input = taken.last().map_or(&start, |before| &before.output).gather(&rows)?;
        let evidence = driver.stages.evidence(step, &rows)?;
        let (exact, output, seen) = driver.watched_exact(step, &rows, &input, &evidence, &|_, _, _| None)?;
        taken.push(CorrectStep { step: step.clone(), rows, evidence, input, output, exact, seen });
    }
    Ok(taken)
}

fn have_same_settings(step: &Step, a: &ModelSettings, b: &ModelSettings) -> bool {
    let in_step = match *step {
        Step::Attention(layer) => a.layers[layer].attends_as(&b.layers[layer]),
        Step::FeedForward(layer) => a.layers[layer].feed_forward == b.layers[layer].feed_forward,
        Step::Predict(_) => a.prediction_layers == b.prediction_layers,
        Step::Embed | Step::Head(_) => true,
    };
    in_step
        && (a.epsilon, &a.hyper_connections, a.overflow_scaling)
            == (b.epsilon, &b.hyper_connections, b.overflow_scaling)
}

/// What each head adds to the attention's output, for the last few tokens.
fn head_parts(driver: &Driver, last: &CorrectStep) -> Result<Vec<Contribution>> {
    let (layer, all) = last.step.layer().zip(last.seen.latest("attn.heads")).context("there are no heads")?;
    let (chunk, count, _) = all.dims3()?;
    let tokens = chunk.min(TOKENS_FOR_HEADS);
    let only_own = matrix(count, count, |own, head| f64::from(own == head))?.reshape((count, 1, count, 1))?;
    let alone =
        all.narrow(0, chunk - tokens, tokens)?.unsqueeze(0)?.broadcast_mul(&only_own)?.flatten_to(1)?;
    let at = Scope::new(driver.weights, &Probe::default()).enter(format_args!("layers.{layer}.attn"));
    let outputs = match &driver.settings.layers[layer].attention {
        Attention::Compressed(v4) => v4.output(&at, &alone)?,
        _ => at.linear("wo", &alone.flatten_from(1)?)?,
    };
    let part = |(head, rows): (usize, &[Vec<f64>])| {
        let rows = rows.iter().map(|row| row.iter().map(|&value| value as f32).collect());
        Contribution { label: format!("head {head}"), rows: (last.rows.len() - tokens..).zip(rows).collect() }
    };
    Ok(outputs.to_vec2()?.chunks(tokens).enumerate().map(part).collect())
}
