//! Launches `mla_prefill.cu`, `mla_prefill_sm90a.cu` and `mla_merge.cu`.

use std::f64::consts::LOG2_E;

use bytemuck::NoUninit;
use dsconform_tensor::Call;

use super::Memory;
use super::launch::{SPECIALIZED_THREADS, count, require_16_bits};
use crate::KernelError;
use crate::contract::{MlaMerge, MlaPrefill};
use crate::device::{Address, Launch};

const KEY_WIDTH: usize = 192;
const VALUE_WIDTH: usize = 128;
const BLOCK_QUERIES: usize = 128;
const THREADS: usize = 256;
/// Of a key and its value.
const KEY_BYTES: usize = 2 * (KEY_WIDTH + VALUE_WIDTH);
const QUERY_BYTES: usize = 2 * KEY_WIDTH * BLOCK_QUERIES;

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct PrefillParams {
    q_starts: Address,
    k_starts: Address,
    out: Address,
    lse: Address,
    out_stride: u64,
    batch: u32,
    heads: u32,
    causal: u32,
    scale_log2: f32,
}

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct Params {
    prefill: PrefillParams,
    /// `q`, `k` and `v`.
    tensors: [Address; 3],
    strides: [u64; 3],
}

fn prepare(call: &Call, memory: &mut Memory) -> Result<(MlaPrefill, Params, [usize; 3]), KernelError> {
    let op = MlaPrefill::check(call)?;
    require_16_bits(op.dtype)?;
    let key = op.key_width;
    let value = op.value_width;
    if (key, value) != (KEY_WIDTH, VALUE_WIDTH) {
        let reason = format!("widths {key}/{value}; the kernel is built for {KEY_WIDTH}/{VALUE_WIDTH}");
        return Err(KernelError::Unsupported(reason));
    }
    count("queries and keys", op.queries + op.keys + 2 * BLOCK_QUERIES)?;
    let prefill = PrefillParams {
        q_starts: memory.input(call, "q_starts")?,
        k_starts: memory.input(call, "k_starts")?,
        out: memory.output(call, "out")?,
        lse: memory.output(call, "lse")?,
        out_stride: op.out_stride as u64,
        batch: count("sequences", op.batch)?,
        heads: count("heads", op.heads)?,
        causal: op.is_causal.into(),
        scale_log2: (f64::from(op.softmax_scale) * LOG2_E) as f32,
    };
    let tensors = [memory.input(call, "q")?, memory.input(call, "k")?, memory.input(call, "v")?];
    let params = Params { prefill, tensors, strides: op.strides.map(|stride| stride as u64) };
    Ok((op, params, [op.queries / BLOCK_QUERIES + op.batch, op.heads, 1]))
}

pub(super) fn prefill(call: &Call, memory: &mut Memory) -> Result<Vec<Launch>, KernelError> {
    const TILE_KEYS: usize = 64;
    let (op, params, grid) = prepare(call, memory)?;
    let launch = Launch::typed("mla_prefill", op.dtype, grid, THREADS, &params)?;
    Ok(vec![launch.with_shared(TILE_KEYS * KEY_BYTES + QUERY_BYTES)])
}

pub(super) fn prefill_sm90a(call: &Call, memory: &mut Memory) -> Result<Vec<Launch>, KernelError> {
    const TILE_KEYS: usize = 128;
    const BARRIER_BYTES: usize = 1024;
    let (op, params, grid) = prepare(call, memory)?;
    let shapes = [(op.queries, KEY_WIDTH), (op.keys, KEY_WIDTH), (op.keys, VALUE_WIDTH)];
    let mut maps = Vec::new();
    for ((address, stride), (tokens, width)) in params.tensors.into_iter().zip(op.strides).zip(shapes) {
        let shape = [tokens, op.heads, width];
        let strides = [2 * stride * op.heads, 2 * stride];
        maps.push(memory.tensor_map((address, op.dtype), shape, strides, [TILE_KEYS, 1])?);
    }
    let launch = Launch::typed("mla_prefill_sm90a", op.dtype, grid, SPECIALIZED_THREADS, &params.prefill)?;
    Ok(vec![launch.with_maps(&maps).with_shared(QUERY_BYTES + 2 * TILE_KEYS * KEY_BYTES + BARRIER_BYTES)])
}

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct MergeParams {
    parts: Address,
    part_lse: Address,
    out: Address,
    lse: Address,
    part_stride: u64,
    out_stride: u64,
    part_count: u32,
    rows: u32,
    width: u64,
}

pub(super) fn merge(call: &Call, memory: &mut Memory) -> Result<Vec<Launch>, KernelError> {
    let op = MlaMerge::check(call)?;
    let params = MergeParams {
        parts: memory.input(call, "parts")?,
        part_lse: memory.input(call, "part_lse")?,
        out: memory.output(call, "out")?,
        lse: memory.output(call, "lse")?,
        part_stride: op.part_stride as u64,
        out_stride: op.out_stride as u64,
        part_count: count("parts", op.parts)?,
        rows: count("rows", op.rows)?,
        width: op.width as u64,
    };
    let vectors = count("vectors of 16 bytes", op.rows * op.width * op.dtype.size() / 16)? as usize;
    Ok(vec![Launch::simple("mla_merge", op.dtype, vectors.div_ceil(THREADS), THREADS, &params)?])
}
