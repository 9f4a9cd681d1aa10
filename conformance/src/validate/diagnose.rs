//! Tries the known faults on the steps that lead to a failed stage.

use anyhow::{Context, Result};
use dsconform_reference::blocks::mla::Sparsity;
use dsconform_reference::math::{matrix, values};
use dsconform_reference::{Attention, ModelSettings, Probe, Scope};
use dsconform_reports::{Breach, Explanation, Verdict};

use super::session::Session;
use super::steps::{Flow, Step};
use super::walk::Walk;
use crate::Fault;
use crate::diagnosis::{Failure, axis_names, explanation, residual};
use crate::faults::Seen;
use crate::job::{Event, Job};
use crate::judge::{Evidence, Exact, Precision, Share};

/// Each head's part of the output is computed for this many tokens.
const TOKENS_FOR_HEADS: usize = 8;

/// One step of the span, as the sound model takes it.
struct SoundStep<'a> {
    step: &'a Step,
    rows: Vec<usize>,
    evidence: Evidence,
    input: Flow,
    output: Flow,
    exact: Exact,
    seen: Seen,
}

/// Explains `breach`. `steps` are all that were taken, and `start` is the input of the first.
pub(super) fn explain(
    session: &Session,
    steps: &[Step],
    start: &Flow,
    breach: &Breach,
    job: &Job,
) -> Result<Explanation> {
    let (span, start) = span(session, steps, start, breach)?;
    let sound = sound_steps(&Session { fault: Some(&Fault::NONE), ..session.clone() }, &span, &start)?;
    let count = Fault::all().count();
    let mut fits = Vec::new();
    job.report(Event::Diagnosing)?;
    for (index, fault) in Fault::all().enumerate() {
        let settings = fault.edited_model(session.settings);
        let precision = Precision { predicts_nan: true, ..session.precision.clone() };
        let faulty = Session { settings: &settings, precision, fault: Some(fault), ..session.clone() };
        // A fault that cannot even be planted here explains nothing.
        if let Ok(Some(residual)) = screen(&faulty, fault, session.settings, &sound, &breach.stage)
            && is_within_budget(&faulty, &span, &start, &breach.stage).unwrap_or(false)
        {
            fits.push((fault, residual));
        }
        job.report(Event::Step(index + 1, count))?;
    }
    let last = sound.last().context("the span is empty")?;
    Ok(explanation(fits, || describe(session, last, &breach.stage)))
}

/// The steps from the last recorded stream to the one with `breach`, and their input.
fn span(session: &Session, steps: &[Step], start: &Flow, breach: &Breach) -> Result<(Vec<Step>, Flow)> {
    let has_breach = |step: &Step| {
        let rows = || session.stages.stored_rows(&breach.stage, &step.rows(session.tokens));
        step.owns(&breach.stage) && (breach.element.len() < 2 || rows().contains(&breach.element[0]))
    };
    let last = steps.iter().position(has_breach).context("no step has the failed stage")?;
    let recorded_after = |index: usize| {
        let Step::FeedForward(layer) = steps[index] else { return None };
        // A shared selection is not a part of the stream.
        let next = session.settings.layers.get(layer + 1).map(|next| &next.attention);
        let needs_selection =
            matches!(next, Some(Attention::Latent(mla)) if mla.sparsity == Sparsity::Shared);
        Some((index + 1, format!("layers.{layer}.out")))
            .filter(|(_, name)| session.stages.has(name) && !needs_selection)
    };
    let (first, input) = match (0..last).rev().find_map(recorded_after) {
        Some((first, name)) => (first, session.stages.flow(&name)?),
        None => (0, start.clone()),
    };
    let before = steps[first..last].iter().filter(|step| step.advances());
    Ok((before.chain([&steps[last]]).cloned().collect(), input))
}

fn sound_steps<'a>(session: &Session, span: &'a [Step], start: &Flow) -> Result<Vec<SoundStep<'a>>> {
    let mut taken: Vec<SoundStep> = Vec::new();
    for step in span {
        let rows = step.rows(session.tokens);
        let input = taken.last().map_or(start, |before| &before.output).gather(&rows)?;
        let evidence = session.stages.evidence(step, &rows)?;
        let (exact, output, seen) = session.watched_exact(step, &rows, &input, &evidence, &|_, _, _| None)?;
        taken.push(SoundStep { step, rows, evidence, input, output, exact, seen });
    }
    Ok(taken)
}

/// One exact pass with `fault`, which skips the steps that it leaves as they are. See [`residual`].
fn screen(
    session: &Session,
    fault: &Fault,
    plain: &ModelSettings,
    sound: &[SoundStep],
    stage: &str,
) -> Result<Option<f64>> {
    let mut changed = None::<Flow>;
    let mut fit = None;
    for own in sound {
        fit = None;
        if changed.is_some()
            || fault.edits_any_of(&own.seen)
            || !have_same_settings(own.step, plain, session.settings)
        {
            let input = changed.map_or_else(|| Ok(own.input.clone()), |flow| flow.gather(&own.rows))?;
            let (exact, output) =
                session.exact(own.step, &own.rows, &input, &own.evidence, &|_, _, _| None)?;
            fit = residual(stage, &own.evidence, &own.exact, &exact);
            let is_same = output.selection == own.output.selection
                && values(&output.stream)? == values(&own.output.stream)?;
            changed = (!is_same).then_some(output);
        }
    }
    Ok(fit)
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

/// Whether `stage` passes, and nothing else in the span fails.
fn is_within_budget(session: &Session, span: &[Step], start: &Flow, stage: &str) -> Result<bool> {
    let mut walk = Walk::new(start.clone(), false);
    span.iter().try_for_each(|step| walk.take(session, step))?;
    let worst_allowed = |name: &str| if name == stage { Verdict::Pass } else { Verdict::Inconclusive };
    Ok(walk.progress.stages.iter().all(|result| result.verdict <= worst_allowed(&result.name)))
}

fn describe(session: &Session, last: &SoundStep, stage: &str) -> String {
    let rank = last.evidence.value(stage).map_or(0, |observed| observed.shape.len());
    let heads =
        if stage.ends_with("attn_out") { head_parts(session, last).unwrap_or_default() } else { Vec::new() };
    let rows = session.stages.stored_rows(stage, &last.rows);
    Failure {
        stage,
        evidence: &last.evidence,
        exact: &last.exact,
        axes: axis_names(stage, rank),
        parts: if heads.is_empty() { last.exact.shares_of(stage) } else { &heads },
        rows: (rank != 1).then_some(&rows),
    }
    .describe()
}

/// What each head adds to the attention's output, for the last few tokens.
fn head_parts(session: &Session, last: &SoundStep) -> Result<Vec<Share>> {
    let (layer, all) = last.step.layer().zip(last.seen.latest("attn.heads")).context("there are no heads")?;
    let (chunk, count, _) = all.dims3()?;
    let tokens = chunk.min(TOKENS_FOR_HEADS);
    let only_own = matrix(count, count, |own, head| f64::from(own == head))?.reshape((count, 1, count, 1))?;
    let alone =
        all.narrow(0, chunk - tokens, tokens)?.unsqueeze(0)?.broadcast_mul(&only_own)?.flatten_to(1)?;
    let at = Scope::new(session.weights, &Probe::default()).enter(format_args!("layers.{layer}.attn"));
    let outputs = match &session.settings.layers[layer].attention {
        Attention::Compressed(v4) => v4.output(&at, &alone)?,
        _ => at.linear("wo", &alone.flatten_from(1)?)?,
    };
    let part = |(head, rows): (usize, &[Vec<f64>])| {
        let rows = rows.iter().map(|row| row.iter().map(|&value| value as f32).collect());
        Share { label: format!("head {head}"), rows: (last.rows.len() - tokens..).zip(rows).collect() }
    };
    Ok(outputs.to_vec2()?.chunks(tokens).enumerate().map(part).collect())
}
