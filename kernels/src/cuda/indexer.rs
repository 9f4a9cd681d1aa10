//! Launches the `indexer_*.cu` files.

use bytemuck::NoUninit;
use dsconform_tensor::{Call, DType};

use super::Memory;
use super::launch::{SPECIALIZED_THREADS, WARP, count, element, pool_start};
use crate::KernelError;
use crate::contract::{Hadamard, IndexerScores, IndexerTopK};
use crate::device::{Address, Launch};

const WIDTH: usize = IndexerScores::WIDTH;
const PAGE_KEYS: usize = IndexerScores::PAGE_KEYS;
const PAGE_BYTES: usize = IndexerScores::PAGE_BYTES;
/// Loading a query's heads costs as much as a page, so a block should have at least this many pages.
const BLOCK_PAGES: usize = 8;

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct ScoreParams {
    q: Address,
    q_scales: Address,
    weights: Address,
    cache: Address,
    page_table: Address,
    lengths: Address,
    scores: Address,
    queries: u32,
    heads: u32,
    max_pages: u32,
    weight_type: u32,
    scale: f32,
    query_blocks: u32,
}

impl ScoreParams {
    fn new(
        op: &IndexerScores,
        block_queries: usize,
        call: &Call,
        memory: &mut Memory,
    ) -> Result<Self, KernelError> {
        count("queries", op.batch * op.queries)?;
        count("keys in a sequence", op.max_pages * PAGE_KEYS)?;
        Ok(Self {
            q: memory.input(call, "q")?,
            q_scales: memory.optional_input(call, "q_scales")?,
            weights: memory.input(call, "weights")?,
            cache: pool_start(memory.input(call, "cache")?, op.first_page, PAGE_BYTES),
            page_table: memory.input(call, "page_table")?,
            lengths: memory.input(call, "lengths")?,
            scores: memory.output(call, "scores")?,
            queries: op.queries as u32,
            heads: op.heads as u32,
            max_pages: op.max_pages as u32,
            weight_type: element(op.dtype),
            scale: op.scale,
            query_blocks: op.queries.div_ceil(block_queries) as u32,
        })
    }

    /// Blocks of queries, and for each the blocks that share its pages: enough to fill the card a few times over, so
    /// that short sequences leave no multiprocessor idle for long.
    fn grid(&self, op: &IndexerScores, multiprocessors: usize) -> [usize; 3] {
        let rows = op.batch * self.query_blocks as usize;
        [rows, (4 * multiprocessors).div_ceil(rows.max(1)).min(op.max_pages.div_ceil(BLOCK_PAGES)), 1]
    }
}

pub(super) fn scores(call: &Call, memory: &mut Memory) -> Result<Vec<Launch>, KernelError> {
    let op = IndexerScores::check(call)?;
    let params = ScoreParams::new(&op, 1, call, memory)?;
    let entry = format!("indexer_scores_heads{}", op.heads.next_multiple_of(32));
    Ok(vec![Launch::new(
        "indexer_scores",
        entry,
        params.grid(&op, memory.card.multiprocessors),
        4 * WARP,
        &params,
    )?])
}

pub(super) fn scores_sm90a(call: &Call, memory: &mut Memory) -> Result<Vec<Launch>, KernelError> {
    const MODULE: &str = "indexer_scores_sm90a";
    const QUERIES: usize = 4;
    const STAGES: usize = 8;
    const BARRIER_BYTES: usize = 1024;
    let op = IndexerScores::check(call)?;
    let params = ScoreParams::new(&op, QUERIES, call, memory)?;
    let mut map = |address, [planes, rows]: [usize; 2], plane_bytes| {
        memory.tensor_map(
            (address, DType::F8E4M3),
            [planes, rows, WIDTH],
            [plane_bytes, WIDTH],
            [1, PAGE_KEYS],
        )
    };
    let maps = [
        map(params.q, [op.batch * op.queries, op.heads], op.heads * WIDTH)?,
        map(params.cache, [count("pages", op.first_page + op.pages)? as usize, PAGE_KEYS], PAGE_BYTES)?,
    ];
    let launch = Launch::new(
        MODULE,
        MODULE,
        params.grid(&op, memory.card.multiprocessors),
        SPECIALIZED_THREADS,
        &params,
    )?;
    let shared_bytes = QUERIES * IndexerScores::MAX_HEADS * WIDTH + STAGES * PAGE_BYTES + BARRIER_BYTES;
    Ok(vec![launch.with_maps(&maps).with_shared(shared_bytes)])
}

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct TopKParams {
    scores: Address,
    lengths: Address,
    ids: Address,
    scores_stride: u64,
    top_k: u32,
    capacity: u32,
}

pub(super) fn top_k(call: &Call, memory: &mut Memory) -> Result<Vec<Launch>, KernelError> {
    const THREADS: usize = 16 * WARP;
    /// At least the static shared memory of `Scratch`.
    const SCRATCH_BYTES: usize = 34 * 1024;
    let op = IndexerTopK::check(call)?;
    let row_bytes = count("bytes in a row", op.width * op.dtype.size())? as usize;
    let capacity =
        row_bytes.div_ceil(16).min(memory.card.shared_bytes_per_block.saturating_sub(SCRATCH_BYTES) / 16);
    let params = TopKParams {
        scores: memory.input(call, "scores")?,
        lengths: memory.input(call, "lengths")?,
        ids: memory.output(call, "ids")?,
        scores_stride: op.scores_stride as u64,
        top_k: op.top_k as u32,
        capacity: capacity as u32,
    };
    Ok(vec![Launch::simple("indexer_topk", op.dtype, op.rows, THREADS, &params)?.with_shared(16 * capacity)])
}

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct HadamardParams {
    x: Address,
    out: Address,
    rounded: Address,
    rows: u64,
}

pub(super) fn hadamard(call: &Call, memory: &mut Memory) -> Result<Vec<Launch>, KernelError> {
    const THREADS: usize = 256;
    let op = Hadamard::check(call)?;
    let params = HadamardParams {
        x: memory.input(call, "x")?,
        out: memory.output(call, "out")?,
        rounded: memory.optional_output(call, "rounded")?,
        rows: op.rows as u64,
    };
    Ok(vec![Launch::simple(
        "indexer_hadamard",
        op.dtype,
        (op.rows * WIDTH / 8).div_ceil(THREADS),
        THREADS,
        &params,
    )?])
}
