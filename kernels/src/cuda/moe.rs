//! Launches `moe_dispatch.cu` and `moe_combine.cu`.

use dsconform_tensor::Call;

use super::Memory;
use super::launch::{Launches, WARP, count, params, threads_for};
use crate::contract::{Combine, Dispatch};
use crate::device::{Address, Launch};

const CHUNK: usize = 128;
const MAX_THREADS: usize = 256;

pub(super) fn dispatch(call: &Call, memory: &mut Memory) -> Launches {
    let op = Dispatch::check(call)?;
    let chunks = (op.tokens * op.top_k).div_ceil(CHUNK);
    let params = params! {
        x: Address = memory.input(call, "x")?,
        x_scales: Address = memory.optional_input(call, "x_scales")?,
        ids: Address = memory.input(call, "ids")?,
        out: Address = memory.output(call, "out")?,
        out_scales: Address = memory.optional_output(call, "out_scales")?,
        offsets: Address = memory.output(call, "offsets")?,
        places: Address = memory.output(call, "places")?,
        counts: Address = memory.workspace(call, "counts", chunks * op.experts * size_of::<u32>())?,
        x_stride_bytes: u64 = op.x_stride_bytes as u64,
        row_bytes: u32 = count("bytes in a row", op.row_bytes)?,
        scales: u32 = count("scales in a row", op.scales)?,
        pairs: u32 = count("(token, expert) pairs", op.tokens * op.top_k)?,
        top_k: u32 = op.top_k as u32,
        first_expert: u32 = count("experts on earlier ranks", op.first_expert)?,
        experts: u32 = op.experts as u32,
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

pub(super) fn combine(call: &Call, memory: &mut Memory) -> Launches {
    let op = Combine::check(call)?;
    let params = params! {
        rows: Address = memory.input(call, "rows")?,
        places: Address = memory.input(call, "places")?,
        weights: Address = memory.input(call, "weights")?,
        shared: Address = memory.optional_input(call, "shared")?,
        out: Address = memory.output(call, "out")?,
        hidden: u64 = op.hidden as u64,
        top_k: u32 = op.top_k as u32,
        shared_scale: f32 = op.shared_scale,
    };
    let vectors = op.hidden * op.dtype.size() / 16;
    let threads = threads_for(vectors, MAX_THREADS);
    let grid = [op.tokens, vectors.div_ceil(threads), 1];
    Ok(vec![Launch::typed("moe_combine", op.dtype, grid, threads, &params)?])
}
