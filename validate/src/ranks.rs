//! Which rank a failure lies on.

use anyhow::Result;
use dsconform_golden::{RankFacts, Trace, ranks_in_words};
use dsconform_reports::{Measure, PhaseResult, StageResult, Verdict};

use crate::tokens::Tokens;

/// How the trace's stages were split over ranks. A trace of one rank has no such facts.
pub(crate) fn rank_facts(trace: &Trace) -> Result<RankFacts> {
    Ok(if trace.metadata.contains_key(RankFacts::KEY) {
        trace.json(RankFacts::KEY)?
    } else {
        RankFacts::default()
    })
}

/// Names the ranks whose shards of a failed stage are wrong. `fails` judges some indices of one axis.
pub(crate) fn blame_parts(
    facts: &RankFacts,
    result: &mut StageResult,
    shape: &[usize],
    fails: impl Fn(usize, &[usize]) -> bool,
) {
    if facts.sums.contains(&result.name) {
        result.message = Some("it is a sum over the ranks, which cannot show whose term is wrong".to_owned());
    }
    let Some(split) = facts.splits.get(&result.name) else { return };
    let Some(axis) = shape.len().checked_sub(split.axis_from_end.saturating_add(1)) else { return };
    let parts = [0]
        .iter()
        .chain(&split.ends)
        .zip(&split.ends)
        .map(|(&start, &end)| Vec::from_iter(start..end.min(shape[axis])));
    result.ranks = parts.enumerate().filter(|(_, part)| fails(axis, part)).map(|(rank, _)| rank).collect();
    if !result.ranks.is_empty() {
        let ranks = ranks_in_words(result.ranks.iter().copied());
        let count = split.ends.len();
        result.message = Some(format!("of its {count} parts, what is over budget comes from {ranks}"));
    }
}

/// Fails the stages that should be equal on all ranks and are not. One that was not judged is added if it `is_in_scope`.
pub(crate) fn fail_disagreeing_ranks(
    facts: &RankFacts,
    tokens: &Tokens,
    stages: &mut Vec<StageResult>,
    is_in_scope: impl Fn(&str) -> bool,
) {
    for (name, dissent) in &facts.dissents {
        let known = stages.iter().position(|stage| stage.name == *name);
        if known.is_none() && is_in_scope(name) {
            stages.push(StageResult {
                verdict: Verdict::Inconclusive,
                ..StageResult::new(name, Measure::default(), None)
            });
        }
        let Some(stage) = stages.iter_mut().find(|stage| stage.name == *name) else { continue };
        let judged = facts.judged;
        let others = ranks_in_words(dissent.ranks.iter().copied());
        let standing = match stage.verdict {
            Verdict::Pass => ", which is within budget",
            Verdict::Fail => ", which is over budget",
            Verdict::Inconclusive => "",
        };
        let other = dissent.ranks.first().unwrap_or(&judged);
        stage.message = Some(format!(
            "its copy on {others} differs from that on rank {judged}{standing}: {}. `--rank {other}` judges the other",
            dissent.detail
        ));
        stage.ranks = dissent.ranks.iter().copied().filter(|_| stage.verdict != Verdict::Fail).collect();
        stage.ranks.extend((stage.verdict != Verdict::Pass).then_some(judged));
        stage.verdict = Verdict::Fail;
        let mut differing = Vec::from_iter(
            (0..tokens.len()).filter(|&token| dissent.rows.contains(&tokens.trace_rows[token])),
        );
        differing.sort_by_key(|&token| tokens.places[token]);
        for token in differing {
            PhaseResult::new(Verdict::Fail, Some(tokens.places[token]))
                .add_to(&mut stage.phases, tokens.phases[token]);
        }
    }
}
