//! Launches `routing_topk.cu`.

use bytemuck::NoUninit;
use dsconform_tensor::Call;

use super::Memory;
use super::launch::{WARP, count};
use crate::KernelError;
use crate::contract::{Method, RoutingTopK, Scoring};
use crate::device::{Address, Launch};

/// One for each token of a block.
const WARPS: usize = 4;
/// More experts than this take the `wide` entries, which need more registers.
const NARROW_EXPERTS: usize = 384;

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct Params {
    logits: Address,
    bias: Address,
    token_ids: Address,
    table: Address,
    ids: Address,
    weights: Address,
    logits_stride: u64,
    tokens: u32,
    experts: u32,
    top_k: u32,
    scoring: u32,
    groups: u32,
    kept_groups: u32,
    group_lanes: u32,
    sums_best_two: u32,
    normalize: u32,
    scale: f32,
}

pub(super) fn topk(call: &Call, memory: &mut Memory) -> Result<Vec<Launch>, KernelError> {
    let op = RoutingTopK::check(call)?;
    let params = Params {
        logits: memory.input(call, "logits")?,
        bias: memory.optional_input(call, "bias")?,
        token_ids: memory.optional_input(call, "token_ids")?,
        table: memory.optional_input(call, "table")?,
        ids: memory.output(call, "ids")?,
        weights: memory.output(call, "weights")?,
        logits_stride: op.logits_stride as u64,
        tokens: count("tokens", op.tokens)?,
        experts: op.experts as u32,
        top_k: op.top_k as u32,
        scoring: match op.scoring {
            Scoring::Softmax => 0,
            Scoring::Sigmoid => 1,
            Scoring::SqrtSoftplus => 2,
        },
        groups: op.groups as u32,
        kept_groups: op.kept_groups as u32,
        group_lanes: (WARP / op.groups.next_power_of_two()) as u32,
        sums_best_two: (op.method == Method::NoAuxTc).into(),
        normalize: op.normalize.into(),
        scale: op.scale,
    };
    let variant = if op.experts > NARROW_EXPERTS { "_wide" } else { "" };
    let entry = format!("routing_topk{variant}_{}", op.dtype.short_name());
    Ok(vec![Launch::new("routing_topk", entry, [op.tokens.div_ceil(WARPS), 1, 1], WARPS * WARP, &params)?])
}
