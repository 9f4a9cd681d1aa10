//! Launches `mla_prefill.cu`, `mla_prefill_sm90a.cu` and `mla_merge.cu`.

use std::f64::consts::LOG2_E;

use dsconform_tensor::Call;

use super::Memory;
use super::launch::{Launches, SPECIALIZED_THREADS, count, params, require_16_bits, require_head_dims};
use crate::KernelError;
use crate::contract::{MlaMerge, MlaPrefill};
use crate::device::{Address, Launch};

const QK_HEAD_DIM: usize = 192;
const V_HEAD_DIM: usize = 128;
const BLOCK_QUERIES: usize = 128;
const THREADS: usize = 256;
/// The bytes of one key and its value.
const KEY_BYTES: usize = 2 * (QK_HEAD_DIM + V_HEAD_DIM);
const QUERY_BYTES: usize = 2 * QK_HEAD_DIM * BLOCK_QUERIES;

/// Returns the checked call, its `PrefillParams` and its grid.
fn prepare(call: &Call, memory: &mut Memory) -> Result<(MlaPrefill, Vec<u8>, [usize; 3]), KernelError> {
    let op = MlaPrefill::check(call)?;
    require_16_bits(op.dtype)?;
    require_head_dims([op.qk_head_dim, op.v_head_dim], [QK_HEAD_DIM, V_HEAD_DIM])?;
    count("queries and keys", op.queries + op.keys + 2 * BLOCK_QUERIES)?;
    let prefill = params! {
        q_starts: Address = memory.input(call, "q_starts")?,
        k_starts: Address = memory.input(call, "k_starts")?,
        out: Address = memory.output(call, "out")?,
        lse: Address = memory.output(call, "lse")?,
        out_stride: u64 = op.out_stride as u64,
        batch: u32 = count("sequences", op.batch)?,
        heads: u32 = count("heads", op.heads)?,
        causal: u32 = op.is_causal.into(),
        scale_log2: f32 = (f64::from(op.softmax_scale) * LOG2_E) as f32,
    };
    Ok((op, prefill, [op.queries / BLOCK_QUERIES + op.batch, op.heads, 1]))
}

pub(super) fn prefill(call: &Call, memory: &mut Memory) -> Launches {
    const TILE_KEYS: usize = 64;
    let (op, prefill, grid) = prepare(call, memory)?;
    let tensors = params! {
        q: Address = memory.input(call, "q")?,
        k: Address = memory.input(call, "k")?,
        v: Address = memory.input(call, "v")?,
        strides: [u64; 3] = op.strides.map(|stride| stride as u64),
    };
    let launch = Launch::typed("mla_prefill", op.dtype, grid, THREADS, &[prefill, tensors].concat())?;
    Ok(vec![launch.with_shared(TILE_KEYS * KEY_BYTES + QUERY_BYTES)])
}

pub(super) fn prefill_sm90a(call: &Call, memory: &mut Memory) -> Launches {
    const TILE_KEYS: usize = 128;
    const BARRIER_BYTES: usize = 1024;
    let (op, params, grid) = prepare(call, memory)?;
    let shapes = [(op.queries, QK_HEAD_DIM), (op.keys, QK_HEAD_DIM), (op.keys, V_HEAD_DIM)];
    let mut maps = Vec::new();
    for ((name, stride), (tokens, width)) in ["q", "k", "v"].into_iter().zip(op.strides).zip(shapes) {
        let address = memory.input(call, name)?;
        let shape = [tokens, op.heads, width];
        let strides = [2 * stride * op.heads, 2 * stride];
        maps.push(memory.tensor_map((address, op.dtype), shape, strides, [TILE_KEYS, 1])?);
    }
    let launch = Launch::typed("mla_prefill_sm90a", op.dtype, grid, SPECIALIZED_THREADS, &params)?;
    Ok(vec![launch.with_maps(&maps).with_shared(QUERY_BYTES + 2 * TILE_KEYS * KEY_BYTES + BARRIER_BYTES)])
}

pub(super) fn merge(call: &Call, memory: &mut Memory) -> Launches {
    let op = MlaMerge::check(call)?;
    let params = params! {
        parts: Address = memory.input(call, "parts")?,
        part_lse: Address = memory.input(call, "part_lse")?,
        out: Address = memory.output(call, "out")?,
        lse: Address = memory.output(call, "lse")?,
        part_stride: u64 = op.part_stride as u64,
        out_stride: u64 = op.out_stride as u64,
        part_count: u32 = count("parts", op.parts)?,
        rows: u32 = count("rows", op.rows)?,
        width: u64 = op.width as u64,
    };
    let vectors = count("vectors of 16 bytes", op.rows * op.width * op.dtype.size() / 16)? as usize;
    Ok(vec![Launch::simple("mla_merge", op.dtype, vectors.div_ceil(THREADS), THREADS, &params)?])
}
