//! Launches the `indexer_*.cu` files and `v41_select.cu`.

use dsconform_tensor::{Call, DType};

use super::Memory;
use super::launch::{Launches, SPECIALIZED_THREADS, WARP, count, element, params, pool_start};
use crate::KernelError;
use crate::contract::{Hadamard, IndexerScores, IndexerTopK, LevelTopK};
use crate::device::{Address, Launch};

const WIDTH: usize = IndexerScores::WIDTH;
const PAGE_KEYS: usize = IndexerScores::PAGE_KEYS;
const PAGE_BYTES: usize = IndexerScores::PAGE_BYTES;
/// Loading a query's heads costs as much as a page, so a block should have at least this many pages.
const BLOCK_PAGES: usize = 8;
const SELECTION_THREADS: usize = 16 * WARP;
/// At least the size of `Scratch`, where one block takes a row.
const SCRATCH_BYTES: usize = 35 * 1024;

fn score_params(
    op: &IndexerScores,
    block_queries: usize,
    call: &Call,
    memory: &mut Memory,
) -> Result<Vec<u8>, KernelError> {
    count("queries", op.batch * op.queries)?;
    count("keys in a sequence", op.max_pages * PAGE_KEYS)?;
    let [_, page_bytes] = call.inputs.dims("cache")?;
    Ok(params! {
        q: Address = memory.input(call, "q")?,
        q_scales: Address = if page_bytes == PAGE_BYTES { memory.optional_input(call, "q_scales")? } else { 0 },
        weights: Address = memory.input(call, "weights")?,
        cache: Address = pool_start(memory.input(call, "cache")?, op.first_page, page_bytes),
        page_table: Address = memory.input(call, "page_table")?,
        lengths: Address = memory.input(call, "lengths")?,
        scores: Address = memory.output(call, "scores")?,
        queries: u32 = op.queries as u32,
        heads: u32 = op.heads as u32,
        max_pages: u32 = op.max_pages as u32,
        weight_type: u32 = element(op.dtype),
        scale: f32 = op.scale,
        query_blocks: u32 = op.queries.div_ceil(block_queries) as u32,
    })
}

/// Axis x has the blocks of queries, and y the blocks that share their pages. There are enough for a few waves, so that
/// short sequences leave no SM idle for long.
fn score_grid(op: &IndexerScores, block_queries: usize, multiprocessors: usize) -> [usize; 3] {
    let rows = op.batch * op.queries.div_ceil(block_queries);
    [rows, (4 * multiprocessors).div_ceil(rows.max(1)).min(op.max_pages.div_ceil(BLOCK_PAGES)), 1]
}

fn scores_on_sm80(op: &IndexerScores, name: &str, params: &[u8], memory: &Memory) -> Launches {
    let entry = format!("{name}_heads{}", op.heads.next_multiple_of(32));
    let grid = score_grid(op, 1, memory.card.multiprocessors);
    Ok(vec![Launch::new("indexer_scores", entry, grid, 4 * WARP, params)?])
}

pub(super) fn scores(call: &Call, memory: &mut Memory) -> Launches {
    let op = IndexerScores::check(call)?;
    scores_on_sm80(&op, "indexer_scores", &score_params(&op, 1, call, memory)?, memory)
}

pub(super) fn fp4_scores(call: &Call, memory: &mut Memory) -> Launches {
    let op = IndexerScores::check_fp4(call)?;
    let mut params = score_params(&op, 1, call, memory)?;
    params.extend(memory.input(call, "q_scales")?.to_le_bytes());
    scores_on_sm80(&op, "v41_scores", &params, memory)
}

pub(super) fn scores_sm90a(call: &Call, memory: &mut Memory) -> Launches {
    const MODULE: &str = "indexer_scores_sm90a";
    const QUERIES: usize = 4;
    const STAGES: usize = 8;
    const BARRIER_BYTES: usize = 1024;
    let op = IndexerScores::check(call)?;
    let params = score_params(&op, QUERIES, call, memory)?;
    let q = memory.input(call, "q")?;
    let cache = pool_start(memory.input(call, "cache")?, op.first_page, PAGE_BYTES);
    let mut map = |address, [planes, rows]: [usize; 2], plane_bytes| {
        let shape = [planes, rows, WIDTH];
        memory.tensor_map((address, DType::F8E4M3), shape, [plane_bytes, WIDTH], [1, PAGE_KEYS])
    };
    let maps = [
        map(q, [op.batch * op.queries, op.heads], op.heads * WIDTH)?,
        map(cache, [count("pages", op.first_page + op.pages)? as usize, PAGE_KEYS], PAGE_BYTES)?,
    ];
    let grid = score_grid(&op, QUERIES, memory.card.multiprocessors);
    let launch = Launch::new(MODULE, MODULE, grid, SPECIALIZED_THREADS, &params)?;
    let shared_bytes = QUERIES * IndexerScores::MAX_HEADS * WIDTH + STAGES * PAGE_BYTES + BARRIER_BYTES;
    Ok(vec![launch.with_maps(&maps).with_shared(shared_bytes)])
}

/// A launch in which `parts` blocks share each row. `scratch_bytes` is at least the size of the kernel's `Scratch`.
fn selection(
    module: &'static str,
    op: &IndexerTopK,
    parts: usize,
    scratch_bytes: usize,
    call: &Call,
    memory: &mut Memory,
) -> Result<Launch, KernelError> {
    let row_bytes = count("bytes in a row", op.width * op.dtype.size())? as usize;
    let room = memory.card.shared_bytes_per_block.saturating_sub(scratch_bytes);
    let capacity = row_bytes.div_ceil(16 * parts).min(room / 16);
    let params = params! {
        scores: Address = memory.input(call, "scores")?,
        lengths: Address = memory.input(call, "lengths")?,
        row_starts: Address = memory.optional_input(call, "row_starts")?,
        ids: Address = memory.output(call, "ids")?,
        scores_stride: u64 = op.scores_stride as u64,
        top_k: u32 = op.top_k as u32,
        capacity: u32 = capacity as u32,
    };
    let launch = Launch::typed(module, op.dtype, [op.rows, parts, 1], SELECTION_THREADS, &params)?;
    Ok(launch.with_shared(scratch_bytes + 16 * capacity))
}

pub(super) fn top_k(call: &Call, memory: &mut Memory) -> Launches {
    Ok(vec![selection("indexer_topk", &IndexerTopK::check(call)?, 1, SCRATCH_BYTES, call, memory)?])
}

/// One level of V4.1's selection, which selects among `options` float32 scores in each row.
fn level(op: &LevelTopK, entry: &str, options: usize, call: &Call, memory: &mut Memory) -> Launches {
    let IndexerTopK { dtype, rows, width, scores_stride, top_k } = op.top_k;
    count("bytes in a row", (width + op.block_size) * dtype.size())?;
    let vectors = count("options", options)?.div_ceil(4) as usize;
    let capacity = vectors.min(memory.card.shared_bytes_per_block.saturating_sub(SCRATCH_BYTES) / 16);
    let uncached = 4 * (vectors - capacity);
    let own = params! {
        scores: Address = memory.input(call, "scores")?,
        lengths: Address = memory.input(call, "lengths")?,
        row_starts: Address = memory.optional_input(call, "row_starts")?,
        blocks: Address = memory.optional_input(call, "blocks")?,
        row_bytes: u64 = (scores_stride * dtype.size()) as u64,
        block_size: u32 = op.block_size as u32,
        listed: u32 = op.listed as u32,
        element: u32 = element(dtype),
        element_bytes: u32 = dtype.size() as u32,
    };
    let selection = params! {
        scores: Address = memory.workspace(call, "uncached", rows * uncached * size_of::<f32>())?,
        lengths: Address = 0,
        row_starts: Address = 0,
        ids: Address = memory.output(call, "ids")?,
        scores_stride: u64 = uncached as u64,
        top_k: u32 = top_k as u32,
        capacity: u32 = capacity as u32,
    };
    let launch =
        Launch::new("v41_select", entry, [rows, 1, 1], SELECTION_THREADS, &[own, selection].concat())?;
    Ok(vec![launch.with_shared(SCRATCH_BYTES + 16 * capacity)])
}

pub(super) fn blocks(call: &Call, memory: &mut Memory) -> Launches {
    let op = LevelTopK::check_blocks(call)?;
    level(&op, "v41_blocks", op.top_k.width.div_ceil(op.block_size), call, memory)
}

pub(super) fn top_k_within(call: &Call, memory: &mut Memory) -> Launches {
    let op = LevelTopK::check_within(call)?;
    level(&op, "v41_topk", op.listed * op.block_size, call, memory)
}

/// The blocks that share a row on Hopper: enough to fill the GPU, while each has a pass's worth of scores.
pub(super) fn row_parts(rows: usize, width: usize, multiprocessors: usize) -> usize {
    const MAX_CLUSTER: usize = 8;
    const PART_SCORES: usize = 2048;
    1 << (multiprocessors / rows.max(1)).min(width / PART_SCORES).clamp(1, MAX_CLUSTER).ilog2()
}

pub(super) fn top_k_sm90a(call: &Call, memory: &mut Memory) -> Launches {
    let op = IndexerTopK::check(call)?;
    let parts = row_parts(op.rows, op.width, memory.card.multiprocessors);
    let launch = selection("indexer_topk_sm90a", &op, parts, 52 * 1024, call, memory)?;
    Ok(vec![Launch { cluster: Some([1, parts as u32, 1]), ..launch }])
}

pub(super) fn hadamard(call: &Call, memory: &mut Memory) -> Launches {
    const THREADS: usize = 256;
    let op = Hadamard::check(call)?;
    let params = params! {
        x: Address = memory.input(call, "x")?,
        out: Address = memory.output(call, "out")?,
        rounded: Address = memory.optional_output(call, "rounded")?,
        rows: u64 = op.rows as u64,
    };
    let blocks = (op.rows * WIDTH / 8).div_ceil(THREADS);
    Ok(vec![Launch::simple("indexer_hadamard", op.dtype, blocks, THREADS, &params)?])
}
