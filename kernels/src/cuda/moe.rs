//! Launches `moe_dispatch.cu` and `moe_combine.cu`.

use bytemuck::NoUninit;
use dsconform_tensor::Call;

use super::Memory;
use super::launch::{WARP, count, threads_for};
use crate::KernelError;
use crate::contract::{Combine, Dispatch};
use crate::device::{Address, Launch};

const CHUNK: usize = 128;
const MAX_THREADS: usize = 256;

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct DispatchParams {
    x: Address,
    x_scales: Address,
    ids: Address,
    out: Address,
    out_scales: Address,
    offsets: Address,
    places: Address,
    counts: Address,
    x_stride_bytes: u64,
    row_bytes: u32,
    scales: u32,
    choices: u32,
    top_k: u32,
    first_expert: u32,
    experts: u32,
}

pub(super) fn dispatch(call: &Call, memory: &mut Memory) -> Result<Vec<Launch>, KernelError> {
    let op = Dispatch::check(call)?;
    let chunks = (op.tokens * op.top_k).div_ceil(CHUNK);
    let params = DispatchParams {
        x: memory.input(call, "x")?,
        x_scales: memory.optional_input(call, "x_scales")?,
        ids: memory.input(call, "ids")?,
        out: memory.output(call, "out")?,
        out_scales: memory.optional_output(call, "out_scales")?,
        offsets: memory.output(call, "offsets")?,
        places: memory.output(call, "places")?,
        counts: memory.workspace(call, "counts", chunks * op.experts * size_of::<u32>())?,
        x_stride_bytes: op.x_stride_bytes as u64,
        row_bytes: count("bytes in a row", op.row_bytes)?,
        scales: count("scales in a row", op.scales)?,
        choices: count("choices", op.tokens * op.top_k)?,
        top_k: op.top_k as u32,
        first_expert: count("experts on earlier ranks", op.first_expert)?,
        experts: op.experts as u32,
    };
    let launch =
        |entry, blocks, threads| Launch::new("moe_dispatch", entry, [blocks, 1, 1], threads, &params);
    let expert_threads = op.experts.next_multiple_of(WARP);
    Ok(vec![
        launch("moe_rank", chunks, expert_threads.max(CHUNK))?,
        launch("moe_scan", 1, expert_threads)?,
        launch("moe_scatter", op.tokens, threads_for(op.row_bytes / 16, MAX_THREADS))?,
    ])
}

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct CombineParams {
    rows: Address,
    places: Address,
    weights: Address,
    shared: Address,
    out: Address,
    hidden: u64,
    top_k: u32,
    shared_scale: f32,
}

pub(super) fn combine(call: &Call, memory: &mut Memory) -> Result<Vec<Launch>, KernelError> {
    let op = Combine::check(call)?;
    let params = CombineParams {
        rows: memory.input(call, "rows")?,
        places: memory.input(call, "places")?,
        weights: memory.input(call, "weights")?,
        shared: memory.optional_input(call, "shared")?,
        out: memory.output(call, "out")?,
        hidden: op.hidden as u64,
        top_k: op.top_k as u32,
        shared_scale: op.shared_scale,
    };
    let vectors = op.hidden * op.dtype.size() / 16;
    let threads = threads_for(vectors, MAX_THREADS);
    Ok(vec![Launch::typed(
        "moe_combine",
        op.dtype,
        [op.tokens, vectors.div_ceil(threads), 1],
        threads,
        &params,
    )?])
}
