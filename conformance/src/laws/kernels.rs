//! Laws of kernels. Each computes a call in an equivalent, indirect way, and is judged against the original call.

use anyhow::{Context, Result};
use dsconform_candidates::Allowances;
use dsconform_kernels::KernelError;
use dsconform_reference::Probe;
use dsconform_reference::blocks::rope::{Rotary, Yarn};
use dsconform_reference::math::{values, widen};
use dsconform_tensor::{Call, DType, Generator, Tensor};

use crate::candidate::kernel_error;
use crate::ops::rotary;
use crate::ops::slices::{place, take};
use crate::trial::{clear_unused_pages, with_shorter_lengths};
use crate::{Candidate, Case, Op, Outcome, op_named, try_call};

/// Fills the outputs of a call to the named operation indirectly, through other calls.
type Detour = fn(&mut dyn Candidate, &str, &mut Call) -> Result<()>;

/// A law that every kernel of one operation must obey.
pub struct KernelLaw {
    /// `AREA/law/NAME`.
    pub name: &'static str,
    /// The case that `check` tries it on, which also names the operation.
    case: &'static str,
    detour: Detour,
    /// Whether the detour leaves the arithmetic as it is, so that a deterministic kernel must give the same bits.
    is_exact: bool,
    /// Adapts a call so that the detour applies to it.
    prepare: fn(&mut Call),
}

const fn law(name: &'static str, case: &'static str, detour: Detour) -> KernelLaw {
    KernelLaw { name, case, detour, is_exact: false, prepare: |_| {} }
}

const fn exact_law(name: &'static str, case: &'static str, detour: Detour) -> KernelLaw {
    KernelLaw { is_exact: true, ..law(name, case, detour) }
}

const DECODE: &str = "mla/decode/32-heads-3-queries.bf16";
/// How far apart the two positions of a token are.
const SHIFT: usize = 4099;

/// Every law of kernels.
pub const KERNEL_LAWS: &[KernelLaw] = &[
    exact_law("mla/law/page-order", DECODE, with_pages_moved),
    exact_law("mla/law/later-keys-change-nothing", DECODE, with_last_key_changed),
    law("mla/law/split-count", DECODE, with_more_splits),
    law("mla/law/queries-equal-single-ones", DECODE, query_by_query),
    law("mla/law/batch-neighbours", DECODE, row_by_row),
    exact_law("mla/law/graph-replay", "mla/decode/16-heads-ragged.bf16", after_shorter_lengths),
    exact_law(
        "mla/law/sparse-graph-replay",
        "mla/sparse/packed-13-heads-one-block.bf16",
        after_shorter_lengths,
    ),
    exact_law("indexer/law/graph-replay", "indexer/scores/ragged.bf16", after_shorter_lengths),
    law("rope/law/batch-neighbours", "rope/append/padded-strided.bf16", row_by_row),
    KernelLaw {
        prepare: |call| shift_positions(call, SHIFT as f64),
        ..law("rope/law/relative-positions", "rope/append/unequal-mscales.fp16", from_earlier_positions)
    },
    law("fp16/law/batch-neighbours", "fp16/add_norm/v2-scaled.fp16", row_by_row),
    law("routing/law/batch-neighbours", "routing/topk/v3.fp32", row_by_row),
    law("hc/law/pre-batch-neighbours", "hc/pre/unequal-epsilons.bf16", row_by_row),
    law("hc/law/post-batch-neighbours", "hc/post/unequal-epsilons.bf16", row_by_row),
    law("hc/law/head-batch-neighbours", "hc/head/unequal-epsilons.bf16", row_by_row),
    KernelLaw {
        prepare: |call| drop(call.inputs.remove("norm_factor")),
        ..law("hc/law/handed-norm-factor", "hc/pre/unequal-epsilons.bf16", with_handed_norm_factor)
    },
];

impl KernelLaw {
    /// The operation.
    pub fn op(&self) -> &'static dyn Op {
        self.case
            .rsplit_once('/')
            .and_then(|(op, _)| op_named(op))
            .expect("a law names a case of an operation")
    }

    /// The case that `check` tries it on.
    pub fn case(&self) -> Case {
        self.op().cases().into_iter().find(|case| case.name == self.case).expect("a law names a case")
    }

    /// Tries the law on any case of its operation.
    pub fn run(&self, case: &Case, candidate: &mut dyn Candidate, seed: u64) -> Outcome {
        let mut call = case.call(seed);
        (self.prepare)(&mut call);
        let mut by_detour = |op: &str, call: &mut Call| {
            let untouched = call.clone();
            (self.detour)(candidate, op, call).map_err(kernel_error)?;
            let mut directly = || {
                let mut call = untouched.clone();
                candidate.run(op, &mut call).map(|()| output_bytes(&call))
            };
            if self.is_exact {
                let direct = directly()?;
                if direct != output_bytes(call) && direct == directly()? {
                    let message =
                        "the kernel repeats its bits on the same call, but not on this equivalent one";
                    return Err(KernelError::Fault(message.to_owned()));
                }
            }
            Ok(())
        };
        try_call(self.op(), &call, &mut by_detour, seed)
    }
}

fn output_bytes(call: &Call) -> Vec<Vec<u8>> {
    call.outputs.values().map(Tensor::to_bytes).collect()
}

/// Runs the call with edited inputs and settings, and copies the outputs back.
fn edited(
    candidate: &mut dyn Candidate,
    op: &str,
    call: &mut Call,
    edit: impl FnOnce(&mut Call) -> Result<()>,
) -> Result<()> {
    let mut other = call.clone();
    edit(&mut other)?;
    candidate.run(op, &mut other)?;
    Allowances::carry(&other.settings, &mut call.settings);
    call.outputs = other.outputs;
    Ok(())
}

/// Runs the part of the call at `index` along `axis`; tensors for which `is_cut` is false go in whole.
fn part(
    candidate: &mut dyn Candidate,
    op: &str,
    call: &mut Call,
    (axis, index): (usize, usize),
    is_cut: fn(&str) -> bool,
    edit: impl FnOnce(&mut Call) -> Result<()>,
) -> Result<()> {
    let mut part = call.clone();
    for (_, tensor) in part.inputs.iter_mut().chain(part.outputs.iter_mut()).filter(|(name, _)| is_cut(name))
    {
        *tensor = take(tensor, axis, &[index]);
    }
    edit(&mut part)?;
    candidate.run(op, &mut part)?;
    Allowances::carry(&part.settings, &mut call.settings);
    for (name, whole) in call.outputs.iter_mut() {
        let own = part.outputs.require(name)?;
        if is_cut(name) { place(whole, axis, index, own) } else { whole.clone_from(own) }
    }
    Ok(())
}

/// Runs each token or sequence of the batch alone.
fn row_by_row(candidate: &mut dyn Candidate, op: &str, call: &mut Call) -> Result<()> {
    let is_cut = |name: &str| {
        !["cache", "weight", "norm_weight", "bias", "table", "projection", "base", "alpha"].contains(&name)
    };
    let (_, batched) =
        call.outputs.iter().find(|(name, _)| is_cut(name)).context("no output has a batch axis")?;
    (0..batched.shape()[0]).try_for_each(|row| part(candidate, op, call, (0, row), is_cut, |_| Ok(())))
}

/// Runs each query alone, with the KV cache ending at its own token.
fn query_by_query(candidate: &mut dyn Candidate, op: &str, call: &mut Call) -> Result<()> {
    let [_, queries, _, _] = call.inputs.dims("q")?;
    let is_cut = |name: &str| ["q", "out", "lse"].contains(&name);
    (0..queries).try_for_each(|query| {
        part(candidate, op, call, (1, query), is_cut, |single| {
            let [lengths] = single.inputs.require_mut(["lengths"])?;
            lengths.rewrite(|_, length| (length - (queries - 1 - query) as f64).max(0.0));
            clear_unused_pages(single);
            Ok(())
        })
    })
}

/// Replays a CUDA graph that was captured, and has run, on a batch with shorter lengths.
fn after_shorter_lengths(candidate: &mut dyn Candidate, op: &str, call: &mut Call) -> Result<()> {
    Ok(candidate.follow(op, &[with_shorter_lengths(call)], true, call)?)
}

fn with_more_splits(candidate: &mut dyn Candidate, op: &str, call: &mut Call) -> Result<()> {
    edited(candidate, op, call, |other| {
        other.settings.set("splits", other.settings.count("splits")? + 3);
        Ok(())
    })
}

/// Runs the call with its pages shuffled within the KV cache.
fn with_pages_moved(candidate: &mut dyn Candidate, op: &str, call: &mut Call) -> Result<()> {
    edited(candidate, op, call, |other| {
        let [cache, table] = other.inputs.require_mut(["cache", "page_table"])?;
        let old = cache.to_f64();
        let pages = cache.shape()[0];
        let order = Generator::new(0, "pages").permutation(pages);
        let page_len = old.len() / pages;
        cache.rewrite(|at, _| old[order[at / page_len] * page_len + at % page_len]);
        table.rewrite(|_, page| {
            order.iter().position(|&old| old as f64 == page).map_or(page, |new| new as f64)
        });
        Ok(())
    })
}

/// Computes all queries but the last after changing the KV entry that only the last query may see.
fn with_last_key_changed(candidate: &mut dyn Candidate, op: &str, call: &mut Call) -> Result<()> {
    let mut direct = call.clone();
    candidate.run(op, &mut direct)?;
    edited(candidate, op, call, |other| {
        let [_, page_size, width] = other.inputs.dims("cache")?;
        let [cache, table, lengths] = other.inputs.require_mut(["cache", "page_table", "lengths"])?;
        let last_slot = |(pages, length): (&[i64], i64)| {
            let key = (length as usize).checked_sub(1)?;
            Some(pages[key / page_size] as usize * page_size + key % page_size)
        };
        let slots = Vec::from_iter(
            table.to_i64().chunks(table.row_len()).zip(lengths.to_i64()).filter_map(last_slot),
        );
        cache.rewrite(|at, value| if slots.contains(&(at / width)) { -30.0 * value } else { value });
        Ok(())
    })?;
    for (name, output) in call.outputs.iter_mut() {
        let last = output.shape()[1] - 1;
        place(output, 1, last, &take(direct.outputs.require(name)?, 1, &[last]));
    }
    Ok(())
}

fn shift_positions(call: &mut Call, shift: f64) {
    call.inputs
        .entry("positions".to_owned())
        .and_modify(|positions| positions.rewrite(|_, position| position + shift));
}

/// Runs the kernel at earlier positions, and applies the remaining RoPE angle in float64. If that matches the original
/// call, the dot product of a query and a key depends only on their distance.
fn from_earlier_positions(candidate: &mut dyn Candidate, op: &str, call: &mut Call) -> Result<()> {
    edited(candidate, op, call, |other| {
        shift_positions(other, -(SHIFT as f64));
        Ok(())
    })?;
    let rotary = rotary(call)?;
    let probe = Probe::default();
    let unit = Rotary { yarn: rotary.yarn.map(|yarn| Yarn { amplitude: Some(1.0), ..yarn }), ..rotary };
    for output in call.outputs.values_mut() {
        let rows = widen(output)?.reshape((1, (), output.row_len()))?;
        let turned = values(&unit.at(&probe, &[SHIFT])?.apply_to_last(&probe, "turned", &rows)?)?;
        output.rewrite(|at, _| turned[at]);
    }
    Ok(())
}

/// Takes the norm factor from an `hc/post` call that leaves the streams unchanged.
fn with_handed_norm_factor(candidate: &mut dyn Candidate, op: &str, call: &mut Call) -> Result<()> {
    let [tokens, n, hidden] = call.inputs.dims("streams")?;
    let streams = call.inputs.require("streams")?;
    let mut post = Call::default();
    post.settings.set("norm_epsilon", call.settings.number("norm_epsilon")?);
    post.inputs.set("streams", streams.clone());
    post.inputs.set("update", Tensor::zeros(streams.dtype(), &[tokens, hidden]));
    post.inputs.set("post", Tensor::zeros(DType::F32, &[tokens, n]));
    post.inputs
        .set("comb", Tensor::from_fn(DType::F32, &[tokens, n, n], |at| f64::from(at % n == at / n % n)));
    post.outputs.set("out", Tensor::poisoned(streams.dtype(), streams.shape()));
    post.outputs.set("norm_factor", Tensor::poisoned(DType::F32, &[tokens]));
    candidate.run("hc/post", &mut post)?;
    edited(candidate, op, call, |pre| {
        pre.inputs.set("streams", post.outputs.require("out")?.clone());
        pre.inputs.set("norm_factor", post.outputs.require("norm_factor")?.clone());
        Ok(())
    })
}
