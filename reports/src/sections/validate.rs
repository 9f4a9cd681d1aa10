//! A `validate`, or a `diff` of two traces: the first divergence, and the error by layer.

use std::fmt::{self, Display, Formatter};

use itertools::Itertools;

use crate::section::{Section, Test};
use crate::table::{Cell, Table};
use crate::text::{budget_share, counted, first_few};
use crate::{
    Agreement, Explanation, Phase, Remark, SkippedStage, StageResult, TraceDiffReport, ValidateReport,
    Verdict, charts,
};

/// A bar spans this many factors of ten on either side of the budget.
const DECADES: f64 = 2.0;
const HALF_BAR: usize = 12;
/// Longer lists are cut; the JSON has them whole.
const LISTED: usize = 6;

/// `subject` is what ran, and `explanation` is that of the first stage that fails.
fn of_stages(
    subject: &str,
    verdict: Verdict,
    stages: &[StageResult],
    skipped: &[SkippedStage],
    explanation: &Explanation,
) -> Section {
    let first = |verdict| stages.iter().find(|stage| stage.verdict == verdict).map(|stage| &stage.name);
    let divergence = first(Verdict::Fail);
    let undecided = first(Verdict::Inconclusive);
    let test = |stage: &StageResult| {
        let explanation = (divergence == Some(&stage.name)).then(|| explanation.to_string());
        let lines = [stage.breach.as_ref().map(ToString::to_string), stage.message.clone(), explanation];
        Test {
            heat_map: stage.breach.as_ref().and_then(|breach| breach.heat_map.clone()),
            is_studied: undecided == Some(&stage.name),
            ..Test::new(&stage.name, subject, stage.verdict, &lines.iter().flatten().join("\n"))
        }
    };
    let untested = skipped.iter().map(|stage| Test::new(&stage.name, subject, None, &stage.reason));
    let every_stage = Table::of(
        stages,
        &[
            ("Stage", &|stage| Cell::name(&stage.name)),
            ("Verdict", &|stage| Cell::verdict(stage.verdict)),
            ("Budget used", &|stage| Cell::shown(stage.measure.budget_used, budget_share)),
            ("Relative error", &|stage| Cell::Number(format!("{:.1e}", stage.measure.relative_error))),
        ],
    );
    let unjudged = Table::of(
        skipped,
        &[("Tensor", &|stage| Cell::name(&stage.name)), ("Reason", &|stage| Cell::text(&stage.reason))],
    );
    let passed = stages.iter().filter(|stage| stage.verdict == Verdict::Pass).count();
    let first = divergence.map(|stage| format!("first divergence at {stage}; ")).unwrap_or_default();
    let summary = format!("{first}{passed} of {} stages are within budget", stages.len());
    Section {
        tests: stages.iter().map(test).chain(untested).collect(),
        appendices: vec![("Every stage".to_owned(), every_stage), ("Skipped".to_owned(), unjudged)],
        ..Section::new(&format!("Validation of {subject}"), verdict, summary)
    }
}

pub(super) fn section(report: &ValidateReport) -> Section {
    let ValidateReport { checkpoint, verdict, stages, skipped, explanation, .. } = report;
    let mut section = of_stages(checkpoint, *verdict, stages, skipped, explanation);
    for (noun, remarks, verdict) in
        [("problem", &report.problems, Verdict::Fail), ("gap", &report.gaps, Verdict::Inconclusive)]
    {
        let test = |(Remark { message }, number): (&Remark, usize)| Test {
            is_studied: number <= LISTED,
            ..Test::new(&format!("{noun} {number}"), checkpoint, verdict, message)
        };
        section.tests.extend(remarks.iter().zip(1..).map(test));
        if !remarks.is_empty() {
            section.summary = format!("{}; {}", counted(remarks.len(), noun), section.summary);
        }
    }
    Section { notes: notes(report), charts: charts::error_by_layer(stages), ..section }
}

/// What was judged, and then what was assumed or not checked.
fn notes(report: &ValidateReport) -> Vec<String> {
    let ValidateReport { tokens, dtype, profile, engine, unreached_experts, phases, .. } = report;
    let engine =
        if engine.is_empty() { "an unnamed engine".to_owned() } else { engine.escape_debug().to_string() };
    let layers = report.ranges().into_iter().format(", ");
    let mut notes =
        vec![format!("{tokens} tokens from {engine} in {dtype}; profile {profile}; layers {layers:?}")];
    if report.sketched_weights > 0 {
        notes.push(format!("Weights held to the golden's sketches: {}.", report.sketched_weights));
    } else if !unreached_experts.is_empty() {
        let layers = unreached_experts
            .iter()
            .map(|own| format!("layer {}: {}", own.layer, first_few(&own.experts, LISTED, ", ")));
        notes.push(format!(
            "Experts that no token reached, and that are therefore not compared with anything: {}",
            first_few(layers, LISTED, "; ")
        ));
    }
    notes.extend(report.agreement.map(|agreement| format!("Running on its own: {agreement}.")));
    if !report.layer_costs.is_empty() {
        let costs =
            report.layer_costs.iter().map(|cost| format!("layer {} {:.2}%", cost.layer, 100.0 * cost.error));
        notes.push(format!(
            "Error added to the residual stream, the costliest first: {}.",
            first_few(costs, LISTED, ", ")
        ));
    }
    notes.extend(report.notes.iter().cloned());
    if report.stages.iter().filter(|stage| stage.verdict == Verdict::Fail).count() > 1 {
        notes.push("Only the first stage that fails is diagnosed.".to_owned());
    }
    notes.extend(phases.iter().map(|(phase, result)| format!("{phase}: {result}")));
    if !phases.is_empty() && !phases.contains_key(&Phase::Decode) {
        notes.push("Decode: not checked, since the trace marks no token as a decode step.".to_owned());
    }
    notes
}

fn bar(budget_used: f64) -> String {
    let length = (HALF_BAR as f64 * (1.0 + budget_used.log10() / DECADES)).ceil() as usize;
    let [below, above] = [length, length.saturating_sub(HALF_BAR)].map(|own| "#".repeat(own.min(HALF_BAR)));
    format!("{below:HALF_BAR$}|{above}")
}

/// Adds what stands in for the charts and the appendices in the terminal: a bar for each layer, and what was skipped.
fn with_bars(mut section: Section, stages: &[StageResult], skipped: &[SkippedStage]) -> Section {
    let worse = |a: &&StageResult, b: &&StageResult| {
        a.verdict.cmp(&b.verdict).then(a.measure.budget_used.total_cmp(&b.measure.budget_used))
    };
    let layers = Table::of(
        stages.chunk_by(|a, b| a.group() == b.group()).filter_map(|layer| layer.iter().max_by(worse)),
        &[
            ("Layer", &|stage| Cell::name(stage.group())),
            ("Stage", &|stage| Cell::name(stage.name[stage.group().len()..].trim_start_matches('.'))),
            ("1%      budget       100x", &|stage| Cell::text(bar(stage.measure.budget_used))),
            ("Used", &|stage| Cell::shown(stage.measure.budget_used, budget_share)),
            ("Error", &|stage| Cell::Number(format!("{:.1e}", stage.measure.relative_error))),
            ("", &|stage| Cell::optional(Some(stage.verdict).filter(|&own| own != Verdict::Pass))),
        ],
    );
    section
        .tables
        .push(("The worst stage of each layer, and how much of its error budget it used".to_owned(), layers));
    for reason in skipped.iter().map(|stage| &stage.reason).unique() {
        let names =
            skipped.iter().filter(|stage| stage.reason == *reason).map(|stage| stage.name.escape_debug());
        section.notes.push(format!("Skipped, as {reason}: {}", first_few(names, LISTED, ", ")));
    }
    let near_ties: usize = stages.iter().map(|stage| stage.near_ties).sum();
    if near_ties > 0 {
        section.notes.push(format!("Near-tied top-k selections that went the other way: {near_ties}."));
    }
    section
}

impl Display for Agreement {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let figures = [
            self.kl_divergence.map(|nats| format!("KL divergence {nats:.2e} nats")),
            self.top_1.map(|share| format!("top-1 agreement {:.1}%", 100.0 * share)),
            self.routing.map(|share| format!("routing agreement {:.1}%", 100.0 * share)),
            self.drift.map(|ratio| format!("drift {ratio:.2} times what its formats explain")),
        ];
        let figures = figures.iter().flatten().join(", ");
        f.write_str(if figures.is_empty() { "no logits or routing to compare" } else { &figures })
    }
}

pub(super) fn for_terminal(report: &ValidateReport) -> Section {
    with_bars(section(report), &report.stages, &report.skipped)
}

pub(super) fn trace_diff(report: &TraceDiffReport) -> Section {
    let section = of_stages(
        "the second trace",
        report.verdict,
        &report.stages,
        &report.skipped,
        &Explanation::default(),
    );
    with_bars(section, &report.stages, &report.skipped)
}
