//! What one golden shows about each area of `check`.

use anyhow::Result;
use dsconform_faults::Fault;
use dsconform_golden::KnownDivergence;
use dsconform_reference::stage::{Block, Kind, LOG_PROBABILITIES, Owner, Part, Stage};
use dsconform_reports::{Measure, StageResult, Verdict};
use dsconform_validate::GoldenModel;

use crate::Outcome;

/// The area that takes every stage of every golden.
pub const WHOLE_MODEL: &str = "model";

/// Whether `stage` is evidence about `area`.
fn concerns(area: &str, stage: Stage) -> bool {
    let Stage { owner, leaf, part, block, kind } = stage;
    let is_output_of = |own| (part, kind) == (own, Kind::SublayerOutput);
    let is_of_area = match area {
        "mla" | "mha" => block == Block::Attention,
        "rope" => {
            block == Block::Rope
                || matches!(kind, Kind::Rotated | Kind::Constant)
                || is_output_of(Part::Attention)
        }
        "fp16" => matches!(kind, Kind::SublayerInput | Kind::SublayerOutput | Kind::Stream | Kind::FinalNorm),
        "routing" => block == Block::Router || is_output_of(Part::FeedForward),
        "moe" => is_output_of(Part::FeedForward),
        "indexer" => block == Block::Indexer || kind == Kind::Heads || is_output_of(Part::Attention),
        "v4" => matches!(block, Block::Attention | Block::Indexer),
        "v4.1" => matches!(block, Block::Attention | Block::Indexer | Block::Engram),
        "hc" => block == Block::HyperConnections || kind == Kind::Stream,
        "mtp" => matches!(owner, Owner::Prediction(_)),
        _ => true,
    };
    // A served golden has no other stage.
    is_of_area || leaf == LOG_PROBABILITIES
}

/// The result of every stage of a golden.
pub struct Judgement {
    known: Option<KnownDivergence>,
    /// With the golden's known bug injected, if it has one.
    stages: Vec<StageResult>,
    /// The first stage that diverges without that bug.
    divergent_stage: Option<String>,
}

impl Judgement {
    /// Judges the golden, and if it is kept for a bug, judges it again with that bug injected.
    pub fn of(model: &GoldenModel, seed: u64) -> Result<Self> {
        let known = model.golden.known_divergence.clone();
        let mut stages = model.judge(&model.settings, None, seed)?;
        let divergent_stage =
            stages.iter().find(|stage| stage.verdict == Verdict::Fail).map(|stage| stage.name.clone());
        if let Some(divergence) = &known {
            stages = model.judge(&model.settings, Some(Fault::named(&divergence.fault)?), seed)?;
        }
        Ok(Self { known, stages, divergent_stage })
    }

    /// The outcome of the stages that concern `area`; `model` takes them all.
    pub fn outcome(&self, area: &str) -> Outcome {
        let is_own =
            |result: &&StageResult| Stage::parse(&result.name).is_some_and(|stage| concerns(area, stage));
        let own = || self.stages.iter().filter(is_own);
        let measure = own().map(|stage| stage.measure).reduce(Measure::max);
        let Some(measure) = measure else {
            return Outcome::Undecided("the case is refused: it compares nothing".to_owned());
        };
        let first = |verdict| own().find(|stage| stage.verdict == verdict);
        if let Some(stage) = first(Verdict::Fail).or(first(Verdict::Inconclusive)) {
            return match stage.breach.clone().filter(|_| stage.verdict == Verdict::Fail) {
                Some(breach) => Outcome::OverBudget(measure, Box::new(breach)),
                None => Outcome::Undecided(format!(
                    "`{}`: {}",
                    stage.name,
                    stage.message.as_deref().unwrap_or_default()
                )),
            };
        }
        let Some(KnownDivergence { stage, summary, .. }) = &self.known else {
            return Outcome::WithinBudget(measure);
        };
        let instead = match &self.divergent_stage {
            Some(first) if first == stage => {
                return Outcome::KnownDivergence(
                    measure,
                    format!("known divergence at `{stage}`: {summary}"),
                );
            }
            Some(first) => format!("does so at `{first}`"),
            None => "agrees".to_owned(),
        };
        Outcome::Faulted(format!("the golden is kept for diverging first at `{stage}`, but it {instead}"))
    }
}
