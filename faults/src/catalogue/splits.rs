//! Faults in log-sum-exps, and in merging attention over KV splits.

use std::f64::consts::{LN_2, LOG2_E};

use super::edits::*;

const MERGE: &str = "mla/merge";

pub(super) const FAULTS: &[Fault] = &[
    fault(
        "lse-in-base-2",
        "mla/decode",
        "The kernel returns the log-sum-exp in base 2, but its caller expects base e.",
        "Multiply it by `ln 2` before storing it.",
    )
    .by(&[Edit::Value("attn.lse", |_, lse| Ok((lse * LOG2_E)?))]),
    fault(
        "base-2-lse-merged-with-exp",
        MERGE,
        "Parts whose log-sum-exps are in base 2 are merged with `exp`.",
        "Convert by `ln 2` before merging.",
    )
    .from(&["vllm-project/vllm/pull/52796", "vllm-project/vllm/pull/47079"])
    .by(&[Edit::Value("attn.part_lse", |_, lse| Ok((lse * LOG2_E)?))]),
    fault(
        "natural-lse-merged-with-exp2",
        MERGE,
        "Parts whose log-sum-exps are in base e are merged with `exp2`.",
        "Convert by `log2(e)` before merging.",
    )
    .from(&["sgl-project/sglang/issues/40903", "sgl-project/sglang/issues/33064"])
    .by(&[
        Edit::Value("attn.part_lse", |_, lse| Ok((lse * LN_2)?)),
        Edit::Value("attn.lse", |_, lse| Ok((lse * LOG2_E)?)),
    ]),
    fault(
        "lse-transposed",
        MERGE,
        "Log-sum-exps that are stored as `[tokens, heads]` are read as `[heads, tokens]`.",
        "Transpose them before the merge.",
    )
    .from(&["vllm-project/vllm/pull/26063"])
    .by(&[Edit::Inputs(|call| {
        let [_, tokens, heads] = call.inputs.dims("part_lse")?;
        let [lse] = call.inputs.require_mut(["part_lse"])?;
        let stored = lse.to_f64();
        let part = tokens * heads;
        lse.rewrite(|at, _| stored[at / part * part + at % heads * tokens + at % part / heads]);
        Ok(())
    })]),
    fault(
        "empty-split-lse-infinite",
        MERGE,
        "A split with no keys reports a log-sum-exp of +inf, which turns the merge into NaN.",
        "Report -inf, or map +inf to it in the merge.",
    )
    .from(&["vllm-project/vllm/pull/15492"])
    .by(&[Edit::Value("attn.part_lse", |_, lse| {
        each(&lse, |lse| if lse.is_infinite() { f64::INFINITY } else { lse })
    })]),
    fault(
        "empty-split-output-merged",
        MERGE,
        "The output of a split with no keys is multiplied by its weight of zero, so a NaN in it spreads.",
        "Skip parts whose log-sum-exp is -inf.",
    )
    .from(&["ROCm/aiter/pull/4711"])
    .by(&[Edit::Value("attn.parts", |site, parts| {
        let lse = values(site.latest("attn.part_lse")?)?;
        each_row(&parts, |part, row| {
            row.iter_mut().filter(|_| lse[part].is_infinite()).for_each(|x| *x = f64::NAN)
        })
    })]),
    fault(
        "merge-ignores-head-stride",
        MERGE,
        "Outputs that were sliced from padded values are merged as if their heads were contiguous.",
        "Pass the stride between heads, or slice after the merge.",
    )
    .from(&["vllm-project/vllm/pull/18807"])
    .by(&[Edit::Inputs(|call| ignore_stride(call, "parts"))]),
];
