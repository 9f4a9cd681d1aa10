//! `diff` of two traces. With no weights nothing can be recomputed, and how much a sublayer amplifies an error is
//! unknown. So a stage passes only if rounding explains its difference, fails only if nothing legitimate can, and is
//! inconclusive in between.

mod comparison;
mod distance;
mod gain;
mod limits;
mod pair;
mod plan;
mod selections;

use anyhow::Result;
use dsconform_golden::TraceFile;
use dsconform_reports::TraceDiffReport;

use crate::ranks::{fail_disagreeing_ranks, rank_facts};
use comparison::Comparison;
use pair::Pair;
use plan::Plan;

/// Compares every tensor that both traces hold. A part of the model that only one of them holds is no pass.
pub fn diff_traces(first: TraceFile, second: TraceFile) -> Result<TraceDiffReport> {
    let pair = Pair::new(first, second)?;
    let Plan { shared, gaps, skipped } = Plan::of(&pair)?;
    let mut comparison = Comparison::new(&pair);
    let mut stages = shared.iter().map(|tensor| comparison.judge(tensor)).collect::<Result<Vec<_>>>()?;
    stages.extend(gaps);
    for side in &pair.sides {
        fail_disagreeing_ranks(&rank_facts(&side.file.trace)?, &side.tokens, &mut stages, |_| true);
    }
    Ok(TraceDiffReport::new(stages, skipped))
}
