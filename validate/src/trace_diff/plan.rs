//! Which tensors of two traces are compared and in what order, and which parts of the model that leaves out.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use dsconform_reference::stage::{Block, Kind, LOG_PROBABILITIES, Owner, Part, Stage};
use dsconform_reports::{Measure, SkippedStage, StageResult, Verdict};

use super::pair::{Pair, Row};
use crate::tokens::{LOGIT_ROWS, TOP_TOKENS};

/// Far above any model. A name with a higher layer is no stage.
const MAX_LAYERS: usize = 1 << 12;

/// What a tensor is to the comparison.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// The sublayer's recorded top-k selection.
    Selection,
    /// A value between two blocks of the model. Its difference passes on to later stages.
    Boundary,
    /// Anything else. Engines lay such values out in their own ways, so a difference in one proves no fault.
    Detail,
}

/// A tensor that both traces hold.
pub(super) struct Shared {
    pub name: String,
    pub role: Role,
    /// How many sublayers its values have entered.
    pub depth: usize,
    pub rows: Vec<Row>,
}

impl Shared {
    /// Whether engines may order the elements of a row differently.
    pub fn is_unordered(&self) -> bool {
        let is_unordered = |stage: Stage| {
            matches!(stage.kind, Kind::Ids | Kind::RouterWeights | Kind::Rotated)
                || stage.block == Block::Indexer
        };
        self.name == TOP_TOKENS || Stage::parse(&self.name).is_some_and(is_unordered)
    }
}

pub(super) struct Plan {
    /// In the model's order.
    pub shared: Vec<Shared>,
    /// An inconclusive result for each tensor that should be compared and cannot be.
    pub gaps: Vec<StageResult>,
    /// The tensors of one trace alone that a compared stage accounts for.
    pub skipped: Vec<SkippedStage>,
}

/// The stage `name` of the main model.
fn main_stage(name: &str) -> Option<Stage<'_>> {
    Stage::parse(name).filter(|stage| matches!(stage.owner, Owner::Model | Owner::Layer(..MAX_LAYERS)))
}

/// The depth of `name` in a model of `layers`, its rank among the stages at that depth, and its role.
fn place(name: &str, layers: usize) -> ((usize, usize), Role) {
    let Some(Stage { owner, part, block, kind, .. }) = main_stage(name) else {
        // A prediction module is one more layer.
        return ((2 * layers + 2, 0), Role::Detail);
    };
    let before = match owner {
        Owner::Layer(layer) => 2 * layer + usize::from(part == Part::FeedForward),
        _ if part == Part::Embedding => 0,
        _ => 2 * layers,
    };
    match kind {
        Kind::Embedding => ((0, 0), Role::Boundary),
        Kind::Stream if block == Block::Engram => ((before, 4), Role::Boundary),
        Kind::SublayerInput => ((before, 5), Role::Boundary),
        Kind::Ids => ((before + 1, 0), Role::Selection),
        Kind::SublayerOutput => ((before + 1, 2), Role::Boundary),
        Kind::Stream => ((before + 1, 3), Role::Boundary),
        Kind::FinalNorm => ((before, 5), Role::Boundary),
        Kind::Logits => ((before, 6), Role::Boundary),
        Kind::TopLogits => ((before, 6), Role::Detail),
        _ if owner == Owner::Model => ((before, 4), Role::Detail),
        _ => ((before + 1, 1), Role::Detail),
    }
}

fn gap(name: &str, message: String) -> StageResult {
    let result = StageResult::new(name, Measure::default(), None);
    StageResult { verdict: Verdict::Inconclusive, message: Some(message), ..result }
}

impl Plan {
    pub fn of(pair: &Pair) -> Result<Self> {
        let names = pair.sides.iter().flat_map(|side| side.file.stages.keys()).map(String::as_str);
        let mut names = Vec::from_iter(BTreeSet::from_iter(names.filter(|&name| name != LOGIT_ROWS)));
        // Traces that show no layer are held to the limits of the shallowest model.
        let layers =
            names.iter().filter(|name| main_stage(name).is_some()).filter_map(|name| Owner::layer_of(name));
        let layers = layers.max().unwrap_or(0) + 1;
        names.sort_by_key(|&name| (place(name, layers).0, name == LOG_PROBABILITIES));
        let (common, lone): (Vec<_>, Vec<_>) = names.into_iter().partition(|name| pair.both_have(name));

        let mut plan = Self { shared: Vec::new(), gaps: Vec::new(), skipped: Vec::new() };
        for name in common {
            let ((depth, _), role) = place(name, layers);
            let rows = pair.rows(name)?;
            if rows.first().is_some_and(|row| row.token.is_some() || role == Role::Detail) {
                plan.shared.push(Shared { name: name.to_owned(), role, depth, rows });
                continue;
            }
            let [a, b] = pair.sides.each_ref().map(|side| &side.file.stages[name].shape);
            let shapes = format!("has the shapes {a:?} and {b:?}");
            ensure!(
                role != Role::Boundary || a.get(1..) == b.get(1..),
                "{}: `{name}` {shapes}",
                pair.names()
            );
            plan.gaps.push(gap(name, format!("it {shapes}, with no row of the same token in both")));
        }

        let boundaries =
            || plan.shared.iter().filter(|own| own.role == Role::Boundary).map(|own| own.name.as_str());
        let reach = boundaries().map(|name| place(name, layers).0).max();
        ensure!(reach.is_some(), "{} have no stage in common", pair.names());
        for name in lone {
            let owner = Owner::split(name).0;
            let has_owner = |other: &str| Owner::split(other).0 == owner;
            let uncovered = match (Stage::parse(name), main_stage(name)) {
                (None, _) => (name.contains("layers.") || owner != Owner::Model)
                    .then_some("it is named like a stage but is none"),
                (_, None) => (!plan.shared.iter().any(|own| has_owner(&own.name)))
                    .then_some("nothing else of its module is compared"),
                _ if Some(place(name, layers).0) > reach => Some("no later stage is compared"),
                _ => (owner != Owner::Model && !boundaries().any(has_owner))
                    .then_some("no stage of its layer is compared"),
            };
            let holder =
                &pair.sides[usize::from(pair.sides[1].file.stages.contains_key(name))].file.trace.name;
            match uncovered {
                Some(reason) => plan.gaps.push(gap(name, format!("only {holder} has it, and {reason}"))),
                None => {
                    let reason = "only one trace has it".to_owned();
                    plan.skipped.push(SkippedStage { name: name.to_owned(), reason })
                }
            }
        }
        Ok(plan)
    }
}
