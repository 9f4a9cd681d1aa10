//! Stage reports as text: a chart of the error by layer, then the first divergence.

use std::fmt::{self, Display, Formatter};

use crate::text::budget_share;
use crate::{
    Agreement, Explanation, Phase, SkippedStage, StageResult, TraceDiffReport, UnreachedExperts,
    ValidateReport, Verdict,
};

/// A bar spans this many factors of ten on either side of the budget.
const DECADES: f64 = 2.0;
const HALF_BAR: usize = 12;
/// Longer lists are cut; the JSON has them whole.
const LISTED: usize = 6;

/// `layers.3` for the stages of that layer, and otherwise the stage itself.
pub(crate) fn group(stage: &StageResult) -> &str {
    let end = stage.name.match_indices('.').nth(1).map_or(stage.name.len(), |(index, _)| index);
    &stage.name[..end]
}

fn bar(budget_used: f64) -> String {
    let length = (HALF_BAR as f64 * (1.0 + budget_used.log10() / DECADES))
        .ceil()
        .clamp(0.0, 2.0 * HALF_BAR as f64) as usize;
    format!(
        "{:HALF_BAR$}|{:HALF_BAR$}",
        "#".repeat(length.min(HALF_BAR)),
        "#".repeat(length.saturating_sub(HALF_BAR))
    )
}

fn chart(f: &mut Formatter<'_>, stages: &[StageResult]) -> fmt::Result {
    writeln!(f, "{:14}{:14}{:>9}  {:^25}  used", "", "worst stage", "error", "1%      budget      100x")?;
    for members in stages.chunk_by(|a, b| group(a) == group(b)) {
        let worse = |a: &&StageResult, b: &&StageResult| {
            a.verdict.cmp(&b.verdict).then(a.measure.budget_used.total_cmp(&b.measure.budget_used))
        };
        let Some(worst) = members.iter().max_by(worse) else { continue };
        let used = worst.measure.budget_used;
        let leaf = worst.name[group(worst).len()..].trim_start_matches('.');
        let share = budget_share(used);
        let verdict =
            if worst.verdict == Verdict::Pass { String::new() } else { format!(" {}", worst.verdict) };
        writeln!(
            f,
            "{:13} {leaf:14}{:9.1e}  {} {share:>5}{verdict}",
            group(worst),
            worst.measure.relative_error,
            bar(used)
        )?;
    }
    writeln!(f)
}

fn cut(items: impl ExactSizeIterator<Item = String>, separator: &str) -> String {
    let more = items.len().saturating_sub(LISTED);
    let listed = Vec::from_iter(items.take(LISTED)).join(separator);
    if more > 0 { format!("{listed}{separator}and {more} more") } else { listed }
}

/// What was skipped, the first stage that did not pass, and the verdict.
fn conclusion(
    f: &mut Formatter<'_>,
    verdict: Verdict,
    stages: &[StageResult],
    skipped: &[SkippedStage],
    explanation: &Explanation,
) -> fmt::Result {
    for reason in crate::distinct(skipped.iter().map(|stage| &stage.reason)) {
        let names = Vec::from_iter(
            skipped
                .iter()
                .filter(|stage| stage.reason == *reason)
                .map(|stage| stage.name.escape_debug().to_string()),
        );
        writeln!(f, "Skipped, as {reason}: {}", cut(names.into_iter(), ", "))?;
    }
    let near_ties: usize = stages.iter().map(|stage| stage.near_ties).sum();
    if near_ties > 0 {
        writeln!(f, "Near-tied top-k choices that went the other way: {near_ties}.")?;
    }
    for (wanted, label) in
        [(Verdict::Inconclusive, "First undecided stage"), (Verdict::Fail, "First divergence")]
    {
        if let Some(stage) = stages.iter().find(|stage| stage.verdict == wanted) {
            writeln!(f, "{label}: {}", stage.name)?;
            stage.breach.iter().try_for_each(|breach| writeln!(f, "    {breach}"))?;
            stage.message.iter().try_for_each(|message| writeln!(f, "    {message}"))?;
        }
    }
    explanation.to_string().lines().try_for_each(|line| writeln!(f, "    {line}"))?;
    let passed = stages.iter().filter(|stage| stage.verdict == Verdict::Pass).count();
    write!(f, "{verdict}: {passed} of {} stages are within budget", stages.len())
}

impl Display for Agreement {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let percent = |label: &str, share: Option<f64>| {
            share.map(|share| format!("{label} agreement {:.1}%", 100.0 * share))
        };
        let figures = [
            self.kl_divergence.map(|nats| format!("KL divergence {nats:.2e} nats")),
            percent("top-1", self.top_1),
            percent("routing", self.routing),
        ];
        let figures = Vec::from_iter(figures.into_iter().flatten());
        f.write_str(&if figures.is_empty() {
            "no logits or routing to compare".to_owned()
        } else {
            figures.join(", ")
        })
    }
}

impl ValidateReport {
    /// What was judged.
    pub(crate) fn heading(&self) -> String {
        let Self { tokens, dtype, profile, .. } = self;
        let engine = match self.engine.as_str() {
            "" => "an unnamed engine".to_owned(),
            engine => engine.escape_debug().to_string(),
        };
        let layers = Vec::from_iter(self.ranges().iter().map(|layers| format!("{layers:?}"))).join(", ");
        format!("{tokens} tokens from {engine} in {dtype}; profile {profile}; layers {layers}")
    }

    /// What was not checked or was assumed, a line each.
    pub(crate) fn remarks(&self) -> Vec<String> {
        let layer = |UnreachedExperts { layer, experts }: &UnreachedExperts| {
            format!("layer {layer}: {}", cut(experts.iter().map(usize::to_string), ", "))
        };
        let unreached = (!self.unreached_experts.is_empty()).then(|| {
            let layers = cut(self.unreached_experts.iter().map(layer), "; ");
            format!("Experts that no token reached, and so are not checked: {layers}")
        });
        let agreement = self.agreement.map(|agreement| format!("Running on its own: {agreement}."));
        // A pass of prefill alone says no more than the verdict.
        let is_telling = self.phases.contains_key(&Phase::Decode) || self.verdict == Verdict::Fail;
        let phases =
            self.phases.iter().filter(|_| is_telling).map(|(phase, result)| format!("{phase}: {result}"));
        unreached.into_iter().chain(agreement).chain(self.notes.iter().cloned()).chain(phases).collect()
    }
}

impl Display for ValidateReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\n", self.heading())?;
        chart(f, &self.stages)?;
        self.remarks().iter().try_for_each(|remark| writeln!(f, "{remark}"))?;
        conclusion(f, self.verdict, &self.stages, &self.skipped, &self.explanation)
    }
}

impl Display for TraceDiffReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        chart(f, &self.stages)?;
        conclusion(f, self.verdict, &self.stages, &self.skipped, &Explanation::default())
    }
}
