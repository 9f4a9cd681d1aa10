//! The steps that lead to a failed stage, which diagnosis runs again with each known fault.

use anyhow::{Context, Result};
use dsconform_faults::{FailedStage, Failure, Fault, MODEL, Seen, diagnose};
use dsconform_judge::{Contribution, Evidence, Exact};
use dsconform_reference::blocks::mla::Sparsity;
use dsconform_reference::math::{matrix, values};
use dsconform_reference::stage::Kind;
use dsconform_reference::{Attention, ModelSettings, Probe, Scope};
use dsconform_reports::{Breach, Explanation, Verdict};

use crate::driver::Driver;
use crate::steps::{Activations, Step};
use crate::walk::Walk;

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
        let (steps, start) = span(self, breach)?;
        let driver = Driver { steps, start, ..self.clone() };
        let steps = correct_steps(&driver.with_fault(&Fault::NONE))?;
        let stage = &breach.stage;
        let last = steps.last().context("the span is empty")?;
        let rows = (Kind::of(stage) != Kind::Constant).then(|| self.stages.stored_rows(stage, &last.rows));
        let is_attention_output =
            matches!(last.step, Step::Attention(_)) && Kind::of(stage) == Kind::SublayerOutput;
        let heads =
            is_attention_output.then(|| head_parts(self, last)).and_then(Result::ok).unwrap_or_default();
        diagnose(&FailedSpan { driver, stage, steps, rows, heads }, progress)
    }
}

impl<'a> FailedSpan<'a> {
    fn with_fault(&self, fault: &'static Fault) -> Driver<'a> {
        let mut faulty = self.driver.with_fault(fault);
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

    /// Skips the steps that the fault leaves as they are.
    fn exact_with(&self, fault: &'static Fault) -> Result<Option<Exact>> {
        let faulty = self.with_fault(fault);
        let mut changed = None::<Activations>;
        let mut last = None;
        for own in &self.steps {
            last = None;
            if changed.is_some()
                || fault.edits_any_of(&own.seen)
                || !have_same_settings(&own.step, &self.driver.settings, &faulty.settings)
            {
                let input = changed.map_or_else(|| Ok(own.input.clone()), |flow| flow.gather(&own.rows))?;
                let (exact, output) =
                    faulty.exact(&own.step, &own.rows, &input, &own.evidence, &|_, _, _| None)?;
                let is_same = output.selection == own.output.selection
                    && values(&output.stream)? == values(&own.output.stream)?;
                changed = (!is_same).then_some(output);
                last = Some(exact);
            }
        }
        Ok(last)
    }

    /// The stage must pass, and nothing else in the span may fail.
    fn passes_with(&self, fault: &'static Fault) -> Result<bool> {
        let walk =
            self.with_fault(fault).walk_to_end(Walk::new(self.driver.start.clone(), false), |_, _| Ok(()))?;
        let worst_allowed =
            |name: &str| if name == self.stage { Verdict::Pass } else { Verdict::Inconclusive };
        Ok(walk.stages.iter().all(|result| result.verdict <= worst_allowed(&result.name)))
    }
}

/// The steps from the last recorded stream to the one with `breach`, and their input.
fn span(driver: &Driver, breach: &Breach) -> Result<(Vec<Step>, Activations)> {
    let Driver { steps, start, .. } = driver;
    let has_breach = |step: &Step| {
        let rows = || driver.stages.stored_rows(&breach.stage, &step.rows(driver.tokens()));
        step.owns(&breach.stage) && (breach.element.len() < 2 || rows().contains(&breach.element[0]))
    };
    let last = steps.iter().position(has_breach).context("no step has the failed stage")?;
    let recorded_after = |index: usize| {
        let Step::FeedForward(layer) = steps[index] else { return None };
        // A shared selection is not a part of the stream.
        let next = driver.settings.layers.get(layer + 1).map(|next| &next.attention);
        let needs_selection =
            matches!(next, Some(Attention::Latent(mla)) if mla.sparsity == Sparsity::Shared);
        Some((index + 1, format!("layers.{layer}.out")))
            .filter(|(_, name)| driver.stages.has(name) && !needs_selection)
    };
    let (first, input) = match (0..last).rev().find_map(recorded_after) {
        Some((first, name)) => (first, driver.stages.flow(&name)?),
        None => (0, start.clone()),
    };
    let before = steps[first..last].iter().filter(|step| step.advances());
    Ok((before.chain([&steps[last]]).cloned().collect(), input))
}

fn correct_steps(driver: &Driver) -> Result<Vec<CorrectStep>> {
    let mut taken: Vec<CorrectStep> = Vec::new();
    for step in &driver.steps {
        let rows = step.rows(driver.tokens());
        let input = taken.last().map_or(&driver.start, |before| &before.output).gather(&rows)?;
        let evidence = driver.stages.evidence(step, &rows)?;
        let (exact, output, seen) = driver.watched_exact(step, &rows, &input, &evidence, &|_, _, _| None)?;
        taken.push(CorrectStep { step: step.clone(), rows, evidence, input, output, exact, seen });
    }
    Ok(taken)
}

fn have_same_settings(step: &Step, a: &ModelSettings, b: &ModelSettings) -> bool {
    let in_step = match *step {
        Step::Attention(layer) => a.layers[layer].attention == b.layers[layer].attention,
        Step::FeedForward(layer) => a.layers[layer].feed_forward == b.layers[layer].feed_forward,
        Step::Predict => a.prediction_layers == b.prediction_layers,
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
