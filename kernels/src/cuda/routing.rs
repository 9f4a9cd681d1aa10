//! Launches `routing_topk.cu`.

use dsconform_tensor::Call;

use super::Memory;
use super::launch::{Launches, WARP, count, params};
use crate::contract::{Method, RoutingTopK};
use crate::device::{Address, Launch};

/// One for each token of a block.
const WARPS: usize = 4;
/// More experts than this take the `wide` kernels, which need more registers.
const NARROW_EXPERTS: usize = 384;

pub(super) fn topk(call: &Call, memory: &mut Memory) -> Launches {
    let op = RoutingTopK::check(call)?;
    let params = params! {
        logits: Address = memory.input(call, "logits")?,
        bias: Address = memory.optional_input(call, "bias")?,
        token_ids: Address = memory.optional_input(call, "token_ids")?,
        table: Address = memory.optional_input(call, "table")?,
        ids: Address = memory.output(call, "ids")?,
        weights: Address = memory.output(call, "weights")?,
        logits_stride: u64 = op.logits_stride as u64,
        tokens: u32 = count("tokens", op.tokens)?,
        experts: u32 = op.experts as u32,
        top_k: u32 = op.top_k as u32,
        scoring: u32 = op.scoring as u32,
        groups: u32 = op.groups as u32,
        kept_groups: u32 = op.kept_groups as u32,
        group_lanes: u32 = (WARP / op.groups.next_power_of_two()) as u32,
        sums_top_two: u32 = (op.method == Method::NoAuxTc).into(),
        normalize: u32 = op.normalize.into(),
        scale: f32 = op.scale,
    };
    let variant = if op.experts > NARROW_EXPERTS { "_wide" } else { "" };
    let entry = format!("routing_topk{variant}_{}", op.dtype.short_name());
    Ok(vec![Launch::new("routing_topk", entry, [op.tokens.div_ceil(WARPS), 1, 1], WARPS * WARP, &params)?])
}
