//! Zeros where data never arrived, as a preallocated download or a crashed writer leaves them.
//!
//! Sound checkpoints hold zeros too: padded rows and columns, a dead expert, or shared experts and biases that a
//! conversion had no values for. What tells a hole from those is that it ignores the structure of the model.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ops::Range;

use dsconform_reference::Role;
use dsconform_reference::stage::has_part;

use super::summary::{Summary, ZERO_RUN_BYTES};
use crate::error::{CheckpointError, Result};
use crate::findings::Collector;
use crate::layout::Layout;
use crate::names::split_expert;
use crate::store::{Located, Shard};
use crate::stored::StoredWeight;

const ADVICE: &str = "the file may never have been written in full";
/// At a tenth of zero bytes, as FP4 may have, this many in a row have a chance of 1e-16.
const LEAST_EDGE_BYTES: usize = 16;

/// A norm or a matrix, and whether all its values are zero.
type Weight<'a> = (&'a StoredWeight<'a>, bool);

/// Reports zeros that no model has, and returns the files with holes, in which all else is a consequence.
pub(super) fn check<'a>(
    layout: &Layout,
    weights: &'a [StoredWeight<'a>],
    summaries: &HashMap<&str, Summary>,
    found: &mut Collector,
) -> Result<HashSet<&'a str>> {
    let mut by_shard: BTreeMap<&str, Vec<Weight>> = BTreeMap::new();
    for weight in
        weights.iter().filter(|weight| matches!(weight.spec.role, Role::Matrix | Role::Table | Role::Norm))
    {
        let Some(is_zero) =
            found.check("missing or malformed tensors", is_zero(weight, summaries[weight.values.name]))?
        else {
            continue;
        };
        by_shard.entry(&weight.values.shard.file).or_default().push((weight, is_zero));
    }
    let mut damaged = HashSet::new();
    for (&file, weights) in &mut by_shard {
        weights.sort_by_key(|(weight, _)| {
            (weight.values.entry.bytes.start, weight.slice(), weight.placement.first_row.index)
        });
        if let Some(hole) = hole(weights, summaries)? {
            found.problem("files with holes", hole);
            damaged.insert(file);
        }
    }
    let intact =
        by_shard.iter().filter(|(file, _)| !damaged.contains(*file)).flat_map(|(_, weights)| weights);
    let zeros = Vec::from_iter(intact.filter(|(_, is_zero)| *is_zero).map(|&(weight, _)| weight));
    for weight in &zeros {
        let error = weight.values.defect(format_args!("holds only zeros for `{}`", weight.spec.name));
        // Without one of these, the model ignores its input.
        if weight.spec.role == Role::Norm || ["embed", "head"].contains(&weight.spec.name.as_str()) {
            found.problem("zero tensors", error);
        } else {
            found.warn("zero matrices", error);
        }
    }
    check_dead_experts(layout, &zeros, found);
    Ok(damaged)
}

/// `summary` is that of the whole tensor, which may hold other weights too.
fn is_zero(weight: &StoredWeight, summary: Summary) -> Result<bool> {
    if weight.format.is_quantized() && weight.format.kind().codes().is_none() {
        // Zero need not be the code 0.
        let matrix = weight.matrix()?;
        return Ok(
            (0..matrix.rows).all(|row| matrix.row(row).iter().all(|value| value.abs() <= matrix.underflow))
        );
    }
    let bytes = weight.bytes_of(weight.values, weight.rows());
    if summary.is_all_zero() || (!summary.has_zero_run && bytes.len() >= 2 * ZERO_RUN_BYTES) {
        return Ok(summary.is_all_zero());
    }
    Ok(weight.values.map(bytes)?.iter().all(|&byte| byte == 0))
}

/// The first sign of a hole among the `weights` of one shard, which are in the file's order.
fn hole(weights: &[Weight], summaries: &HashMap<&str, Summary>) -> Result<Option<CheckpointError>> {
    let shard = weights[0].0.values.shard;
    if weights.iter().all(|(_, is_zero)| *is_zero) && is_blank(shard)? {
        return Ok(Some(CheckpointError::defect(
            shard.describe(),
            format_args!("every tensor is zero; {ADVICE}"),
        )));
    }
    if let Some(run) = long_run(weights) {
        return Ok(Some(run));
    }
    let mut seen = HashSet::new();
    let partly_zero = |(weight, is_zero): &&Weight| !is_zero && summaries[weight.values.name].has_zero_run;
    for (weight, _) in weights.iter().filter(partly_zero).filter(|(own, _)| seen.insert(own.values.name)) {
        let bytes = weight.values.map_all()?;
        let row_bytes = weight.values.entry.row_bytes();
        let is_hole =
            |run: &Range<usize>| weight.spec.role == Role::Norm || is_ragged(&bytes, row_bytes, run);
        if let Some(run) = zero_runs(&bytes).find(is_hole) {
            let offset = weight.values.entry.bytes.start + run.start as u64;
            let cause =
                format!("has a hole of {} zero bytes at byte {offset} of the file; {ADVICE}", run.len());
            return Ok(Some(weight.values.defect(cause)));
        }
    }
    Ok(None)
}

fn is_blank(shard: &Shard) -> Result<bool> {
    for (name, entry) in shard.header()? {
        if (Located { name, entry, shard }).map_all()?.iter().any(|&byte| byte != 0) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Adjacent zero weights that are more than one matrix or one MLP. Zero shared experts do not count.
fn long_run(weights: &[Weight]) -> Option<CheckpointError> {
    fn block_of<'a>((weight, _): &Weight<'a>) -> Option<&'a str> {
        let name = weight.spec.name.as_str();
        let mlp = name.rsplit_once('.').filter(|_| has_part(name, "ffn")).map(|(mlp, _)| mlp);
        (!has_part(name, "shared_experts")).then(|| mlp.unwrap_or(name))
    }
    let is_long =
        |run: &&[Weight]| run[0].1 && BTreeSet::from_iter(run.iter().filter_map(block_of)).len() > 1;
    let run = weights.chunk_by(|a, b| a.1 == b.1).find(is_long)?;
    let last = &run[run.len() - 1].0.spec.name;
    let cause = format!("starts a run of {} zero weights, up to `{last}`; {ADVICE}", run.len());
    Some(run[0].0.values.defect(cause))
}

/// The runs of zero bytes that are long enough for [`Summary`] to notice.
fn zero_runs(bytes: &[u8]) -> impl Iterator<Item = Range<usize>> {
    let mut start = 0;
    bytes.chunk_by(|a, b| (*a == 0) == (*b == 0)).filter_map(move |chunk| {
        start += chunk.len();
        (chunk[0] == 0 && chunk.len() >= 2 * ZERO_RUN_BYTES).then_some(start - chunk.len()..start)
    })
}

/// Whether `run` starts or ends within a row, in columns that the neighbouring rows fill. Padding and zero blocks have
/// straight edges: the next row outwards is zero in the same columns.
fn is_ragged(bytes: &[u8], row_bytes: usize, run: &Range<usize>) -> bool {
    let first_row_end = run.start.next_multiple_of(row_bytes);
    let last_row_start = run.end / row_bytes * row_bytes;
    // Float32 values that came from bfloat16 fill half of their bytes.
    let is_dense = |bytes: &[u8]| 3 * bytes.iter().filter(|&&byte| byte != 0).count() >= bytes.len();
    // A nearly dead row underflows to zeros with a few values between them.
    let before = &bytes[run.start.saturating_sub(LEAST_EDGE_BYTES)..run.start];
    let after = &bytes[run.end..bytes.len().min(run.end + LEAST_EDGE_BYTES)];
    if !is_dense(before) || !is_dense(after) {
        return false;
    }
    // `None` beyond the matrix.
    let is_filled = |edge: &Range<usize>, rows: isize| {
        let start = edge.start.checked_add_signed(rows * row_bytes as isize)?;
        Some(is_dense(bytes.get(start..start + edge.len())?) && edge.len() >= LEAST_EDGE_BYTES)
    };
    if first_row_end < last_row_start {
        let is_ragged = |edge, rows| is_filled(&edge, rows) == Some(true);
        return is_ragged(run.start..first_row_end, -1) || is_ragged(last_row_start..run.end, 1);
    }
    // The run holds no whole row, so it could be the top or the bottom of a zero block.
    let split = last_row_start.max(run.start);
    [run.start..split, split..run.end].iter().any(|edge| {
        let neighbours = [-1, 1].map(|rows| is_filled(edge, rows));
        neighbours.contains(&Some(true)) && !neighbours.contains(&Some(false))
    })
}

/// A few experts may die in training. A conversion that loses a projection silences most of them.
fn check_dead_experts(layout: &Layout, zeros: &[&StoredWeight], found: &mut Collector) {
    let mut dead: BTreeMap<&str, BTreeMap<usize, Located>> = BTreeMap::new();
    for weight in zeros {
        if let Some((experts, index, _)) = split_expert(&weight.spec.name) {
            dead.entry(experts).or_default().insert(index, weight.values);
        }
    }
    for (experts, dead) in dead {
        let count =
            layout.spec(&experts.replace("ffn.experts", "router.gate")).map_or(0, |gate| gate.shape[0]);
        if let Some(first) = dead.values().next().filter(|_| dead.len() > 1 && 2 * dead.len() >= count) {
            let cause = format!("is zero, and so is a matrix of {} of the {count} `{experts}`", dead.len());
            found.problem("zero tensors", first.defect(cause));
        }
    }
}
