//! Launches `rope_append.cu` and `rope_heads.cu`.

use std::f64::consts::TAU;

use dsconform_tensor::Call;

use super::Memory;
use super::launch::{Launches, WARP, count, params, pool_start, require_head_dims, threads_for};
use crate::KernelError;
use crate::contract::{Rope, RopeAppend, RopeHeads, RopeLayout};
use crate::device::{Address, Launch};

const ROPE_DIM: usize = 64;
const KV_LORA_RANK: usize = 512;
const HEAD_THREADS: usize = 4;
const MAX_THREADS: usize = 256;

/// Uploads RoPE's frequencies in fixed point, with 2^64 to a full turn. Full turns rotate nothing, and are dropped.
pub(super) fn upload_inv_freq(
    memory: &mut Memory,
    rope: &Rope,
    is_inverse: bool,
) -> Result<Address, KernelError> {
    let fixed_point = |&radians: &f32| {
        let turns = ((f64::from(radians) / TAU).fract() * 2f64.powi(64)) as u64;
        if is_inverse { turns.wrapping_neg() } else { turns }
    };
    let inv_freq = Vec::from_iter(rope.inv_freq.iter().map(fixed_point));
    memory.constant("turns", bytemuck::cast_slice(&inv_freq))
}

pub(super) fn append(call: &Call, memory: &mut Memory) -> Launches {
    let op = RopeAppend::check(call)?;
    require_head_dims([op.kv_lora_rank, op.rope_dim], [KV_LORA_RANK, ROPE_DIM])?;
    let entry_bytes = (KV_LORA_RANK + ROPE_DIM) * op.dtype.size();
    let params = params! {
        q: Address = memory.input(call, "q")?,
        kv: Address = memory.input(call, "kv")?,
        norm_weight: Address = memory.input(call, "norm_weight")?,
        positions: Address = memory.input(call, "positions")?,
        slots: Address = memory.input(call, "slots")?,
        inv_freq: Address = upload_inv_freq(memory, &op.rope, false)?,
        q_out: Address = memory.output(call, "q_out")?,
        cache: Address = pool_start(memory.output(call, "cache")?, op.first_slot, entry_bytes),
        q_stride: u64 = op.q_stride as u64,
        kv_stride: u64 = op.kv_stride as u64,
        q_out_stride: u64 = op.q_out_stride as u64,
        heads: u32 = count("heads", op.heads)?,
        interleaved: u32 = (op.layout == RopeLayout::Interleaved).into(),
        mscale: f32 = op.rope.mscale,
        epsilon: f32 = op.epsilon,
    };
    // The key is one more head, and the latent needs a second warp.
    let threads = threads_for((op.heads + 1) * HEAD_THREADS, MAX_THREADS).max(2 * WARP);
    Ok(vec![Launch::simple("rope_append", op.dtype, op.tokens, threads, &params)?])
}

pub(super) fn heads(call: &Call, memory: &mut Memory) -> Launches {
    const THREADS: usize = 128;
    const HEAD_LANES: usize = 8;
    let op = RopeHeads::check(call)?;
    let rows = op.tokens * op.heads;
    let vectors = (op.width / ROPE_DIM) as u32;
    let params = params! {
        x: Address = memory.input(call, "x")?,
        weight: Address = memory.optional_input(call, "weight")?,
        bias: Address = memory.optional_input(call, "bias")?,
        positions: Address = memory.input(call, "positions")?,
        inv_freq: Address = upload_inv_freq(memory, &op.rope, op.is_inverse)?,
        out: Address = memory.output(call, "out")?,
        x_stride: u64 = op.x_stride as u64,
        out_stride: u64 = op.out_stride as u64,
        rows: u32 = count("heads in all", rows)?,
        heads: u32 = count("heads", op.heads)?,
        vectors: u32 = vectors,
        rotated: u32 = if op.rotates_last { vectors - 1 } else { 0 },
        interleaved: u32 = (op.layout == RopeLayout::Interleaved).into(),
        norm: u32 = op.norm as u32,
        mscale: f32 = op.rope.mscale,
        epsilon: f32 = op.epsilon,
    };
    Ok(vec![Launch::simple("rope_heads", op.dtype, rows.div_ceil(THREADS / HEAD_LANES), THREADS, &params)?])
}
