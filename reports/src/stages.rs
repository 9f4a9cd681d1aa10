//! The records of `validate` and of `diff` between two traces: a verdict for each stage of a model.

use std::collections::BTreeMap;
use std::ops::Range;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{Breach, Explanation, Measure, PhaseResult, Phases, Remark, Verdict};

/// One stage.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StageResult {
    /// The stage's name in the trace.
    pub name: String,
    /// The verdict.
    pub verdict: Verdict,
    /// The size of its error.
    #[serde(flatten)]
    pub measure: Measure,
    /// The tokens whose top-k choice was found to have gone the other way at a near-tie.
    pub near_ties: usize,
    /// Its worst element, if it is over budget.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub breach: Option<Breach>,
    /// Its verdict for prefill and for decode.
    #[serde(default, skip_serializing_if = "Phases::is_empty")]
    pub phases: Phases,
    /// The ranks that it fails on, if that can be told.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ranks: Vec<usize>,
    /// Why there is no verdict and what would give one, or how its ranks differ.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
}

impl StageResult {
    /// A stage that fails if it has a breach.
    pub fn new(name: &str, measure: Measure, breach: Option<Breach>) -> Self {
        let verdict = if breach.is_some() { Verdict::Fail } else { Verdict::Pass };
        Self {
            name: name.to_owned(),
            verdict,
            measure,
            near_ties: 0,
            breach,
            phases: Phases::new(),
            ranks: Vec::new(),
            message: None,
        }
    }

    /// `layers.3` for the stages of that layer, and otherwise the stage itself.
    pub(crate) fn group(&self) -> &str {
        self.name.match_indices('.').nth(1).map_or(&self.name, |(end, _)| &self.name[..end])
    }

    /// Adds the result of further rows of the same stage.
    pub fn absorb(&mut self, other: Self) {
        let measure = self.measure.max(other.measure);
        let near_ties = self.near_ties + other.near_ties;
        let mut phases = std::mem::take(&mut self.phases);
        other.phases.iter().for_each(|(&phase, result)| result.clone().add_to(&mut phases, phase));
        if other.verdict > self.verdict {
            *self = other;
        }
        (self.measure, self.near_ties, self.phases) = (measure, near_ties, phases);
    }
}

/// A tensor of a trace that was not judged.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SkippedStage {
    /// Its name.
    pub name: String,
    /// Why.
    pub reason: String,
}

/// The experts of one layer that no token went to, so that no stage depends on them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UnreachedExperts {
    /// The layer.
    pub layer: usize,
    /// Their ids.
    pub experts: Vec<usize>,
}

/// How close a checkpoint that runs on its own ends to the golden. A figure is absent if the trace lacks its stage.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Agreement {
    /// The mean KL divergence of its next-token distribution from the golden's, in nats.
    pub kl_divergence: Option<f64>,
    /// The share of tokens with the same likeliest successor.
    pub top_1: Option<f64>,
    /// The share of the golden's expert choices that it makes too.
    pub routing: Option<f64>,
    /// At least how many times as far from the golden it is as its formats explain, at the worst stage.
    #[serde(default)]
    pub drift: Option<f64>,
}

/// What quantising one layer costs.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LayerCost {
    /// The layer.
    pub layer: usize,
    /// The error that it adds to the median token's residual stream, relative to that stream.
    pub error: f64,
}

impl LayerCost {
    /// The costliest first.
    pub fn ranked(costs: impl IntoIterator<Item = Self>) -> Vec<Self> {
        costs.into_iter().sorted_by(|a, b| b.error.total_cmp(&a.error)).unique_by(|cost| cost.layer).collect()
    }
}

/// The result of each phase over all `stages`, which are in the model's order.
pub(crate) fn phases_of(stages: &[StageResult]) -> Phases {
    let mut phases = Phases::new();
    for (stage, (&phase, own)) in
        stages.iter().flat_map(|stage| stage.phases.iter().map(move |own| (stage, own)))
    {
        let first_divergence = (own.verdict == Verdict::Fail).then(|| stage.name.clone());
        PhaseResult { first_divergence, ..own.clone() }.add_to(&mut phases, phase);
    }
    phases
}

/// The verdict of all stages, and the first that fails.
fn summary(stages: &[StageResult]) -> (Verdict, Option<String>) {
    let verdict = stages.iter().map(|stage| stage.verdict).max().unwrap_or(Verdict::Inconclusive);
    (verdict, stages.iter().find(|stage| stage.verdict == Verdict::Fail).map(|stage| stage.name.clone()))
}

/// Everything that one `validate` found.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ValidateReport {
    /// [`Self::FORMAT`].
    pub format: String,
    /// The worst verdict of the stages. A problem makes it a failure, and a gap inconclusive.
    pub verdict: Verdict,
    /// The first stage that fails.
    pub first_divergence: Option<String>,
    /// What fails apart from the stages: the config, the weights, and the figures of a free run.
    #[serde(default)]
    pub problems: Vec<Remark>,
    /// What was asked about and could not be judged.
    #[serde(default)]
    pub gaps: Vec<Remark>,
    /// The verdict and first divergence for prefill and for decode, with the sequence and the step.
    #[serde(default)]
    pub phases: Phases,
    /// Why it fails.
    #[serde(flatten)]
    pub explanation: Explanation,
    /// The checkpoint's name, without the folders above it.
    pub checkpoint: String,
    /// A hash of its settings, the trace, the engine and the options. Parts of one job have the same.
    pub subject: String,
    /// A hash of each of its files that the machine had. Parts of one job agree in those that they share.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub weights: BTreeMap<String, String>,
    /// The engine and its version, as the trace states them.
    pub engine: String,
    /// The profile that it was judged under.
    pub profile: String,
    /// The type that it computed in.
    pub dtype: String,
    /// The layers that were asked for.
    pub layers: Range<usize>,
    /// The parts of `layers` that it holds, if it was merged from several jobs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub parts: Vec<Range<usize>>,
    /// The number of layers in the model.
    pub model_layers: usize,
    /// The number of tokens.
    pub tokens: usize,
    /// How long the command took, or all of its parts together. Results of earlier releases lack it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seconds: Option<f64>,
    /// The stages, in the model's order.
    pub stages: Vec<StageResult>,
    /// The tensors that were not judged.
    pub skipped: Vec<SkippedStage>,
    /// The number of weights that were held to the golden's sketches.
    #[serde(default)]
    pub sketched_weights: usize,
    /// The experts that no stage depends on.
    pub unreached_experts: Vec<UnreachedExperts>,
    /// For a quantised copy, how close it ends to the golden.
    pub agreement: Option<Agreement>,
    /// For a quantised copy, what each layer costs, the costliest first.
    #[serde(default)]
    pub layer_costs: Vec<LayerCost>,
    /// What was assumed, and hints.
    pub notes: Vec<String>,
}

impl ValidateReport {
    /// The name and version of this format.
    pub const FORMAT: &str = "dsconform-validate-1";

    /// The layers that it answers for.
    pub(crate) fn ranges(&self) -> Vec<Range<usize>> {
        if self.parts.is_empty() { vec![self.layers.clone()] } else { self.parts.clone() }
    }

    /// Whether a stage shows the output of the LM head.
    pub fn has_logits(&self) -> bool {
        let names = ["logits", "log_probabilities", "top_log_probabilities"];
        self.stages.iter().any(|stage| names.contains(&stage.name.as_str()))
    }

    /// Adds problems and gaps, and makes the verdict as bad as they call for.
    pub fn add_findings(&mut self, problems: Vec<String>, gaps: Vec<String>) {
        for (messages, list, verdict) in
            [(problems, &mut self.problems, Verdict::Fail), (gaps, &mut self.gaps, Verdict::Inconclusive)]
        {
            for message in messages {
                self.verdict = self.verdict.max(verdict);
                list.push(Remark { message });
            }
        }
    }

    /// A report of these stages.
    pub fn new(stages: Vec<StageResult>, layers: Range<usize>, tokens: usize) -> Self {
        let (verdict, first_divergence) = summary(&stages);
        Self {
            format: Self::FORMAT.to_owned(),
            verdict,
            first_divergence,
            problems: Vec::new(),
            gaps: Vec::new(),
            phases: phases_of(&stages),
            explanation: Explanation::default(),
            checkpoint: String::new(),
            subject: String::new(),
            weights: BTreeMap::new(),
            engine: String::new(),
            profile: String::new(),
            dtype: String::new(),
            model_layers: layers.end,
            layers,
            parts: Vec::new(),
            tokens,
            seconds: None,
            stages,
            skipped: Vec::new(),
            sketched_weights: 0,
            unreached_experts: Vec::new(),
            agreement: None,
            layer_costs: Vec::new(),
            notes: Vec::new(),
        }
    }
}

/// Everything that one `diff` of two traces found.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TraceDiffReport {
    /// `dsconform-trace-diff-1`.
    pub format: String,
    /// The worst verdict of the stages.
    pub verdict: Verdict,
    /// The first stage that fails.
    pub first_divergence: Option<String>,
    /// The stages, in the model's order. The first trace's values are the expected ones.
    pub stages: Vec<StageResult>,
    /// The tensors that were not compared.
    pub skipped: Vec<SkippedStage>,
}

impl TraceDiffReport {
    /// A report of these stages.
    pub fn new(stages: Vec<StageResult>, skipped: Vec<SkippedStage>) -> Self {
        let (verdict, first_divergence) = summary(&stages);
        Self { format: "dsconform-trace-diff-1".to_owned(), verdict, first_divergence, stages, skipped }
    }
}
