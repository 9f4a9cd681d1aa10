//! `indexer/scores`, `indexer/topk`, `indexer/hadamard`, and V4.1's scores and selections.

use super::*;

/// A valid `indexer/scores` or `v41/scores` call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct IndexerScores {
    /// The type of the heads' weights.
    pub dtype: DType,
    pub batch: usize,
    pub queries: usize,
    pub heads: usize,
    pub pages: usize,
    pub first_page: usize,
    /// The width of the page table.
    pub max_pages: usize,
    pub scale: f32,
}

impl IndexerScores {
    pub const WIDTH: usize = 128;
    pub const PAGE_KEYS: usize = 64;
    pub const PAGE_BYTES: usize = Self::PAGE_KEYS * (Self::WIDTH + size_of::<f32>());
    pub const FP4_PAGE_BYTES: usize = Self::PAGE_KEYS * V41Layout::INDEXER.row_bytes;
    pub const MAX_HEADS: usize = 64;

    pub fn check(call: &Call) -> Result<Self, CallError> {
        let op @ Self { batch, queries, heads, .. } = Self::check_with(call, Self::PAGE_BYTES)?;
        contiguous(&call.inputs, "q", DType::F8E4M3, &[batch, queries, heads, Self::WIDTH])?;
        optional(&call.inputs, "q_scales", DType::F32, &[batch, queries, heads])?;
        Ok(op)
    }

    pub fn check_fp4(call: &Call) -> Result<Self, CallError> {
        let op @ Self { batch, queries, heads, .. } = Self::check_with(call, Self::FP4_PAGE_BYTES)?;
        contiguous(&call.inputs, "q", DType::U8, &[batch, queries, heads, Self::WIDTH / 2])?;
        contiguous(
            &call.inputs,
            "q_scales",
            DType::F8E8M0,
            &[batch, queries, heads, Self::WIDTH / MX_GROUP],
        )?;
        Ok(op)
    }

    /// Checks all but the queries.
    fn check_with(call: &Call, page_bytes: usize) -> Result<Self, CallError> {
        let inputs = &call.inputs;
        let dtype = activation(call, "weights")?;
        let [batch, queries, heads, _] = inputs.dims("q")?;
        let [pages, _] = inputs.dims("cache")?;
        let [_, max_pages] = inputs.dims("page_table")?;
        let first_page = first_page(call)?;
        check_count("the number of heads", heads, Self::MAX_HEADS)?;
        contiguous(inputs, "weights", dtype, &[batch, queries, heads])?;
        contiguous(inputs, "cache", DType::U8, &[pages, page_bytes])?;
        let capacity = max_pages * Self::PAGE_KEYS;
        contiguous(&call.outputs, "scores", DType::F32, &[batch, queries, capacity])?;
        let lengths = lengths(call, "lengths", &[batch, queries], capacity)?;
        let longest = |sequence| lengths[sequence * queries..][..queries].iter().copied().fold(0, i32::max);
        let longest = Vec::from_iter((0..batch).map(longest));
        check_page_table(call, &longest, Self::PAGE_KEYS, first_page..first_page + pages)?;
        let scale = finite_or(call, "scale", 1.0)?;
        Ok(Self { dtype, batch, queries, heads, pages, first_page, max_pages, scale })
    }
}

/// A valid `indexer/topk` call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct IndexerTopK {
    pub dtype: DType,
    pub rows: usize,
    pub width: usize,
    pub scores_stride: usize,
    pub top_k: usize,
}

impl IndexerTopK {
    const MAX_TOP_K: usize = 8192;

    pub fn check(call: &Call) -> Result<Self, CallError> {
        let dtype = activation(call, "scores")?;
        let scores = call.inputs.require("scores")?;
        let [rows, width] = call.inputs.dims("scores")?;
        let [_, top_k] = call.outputs.dims("ids")?;
        check_count("`top_k`", top_k, Self::MAX_TOP_K)?;
        let scores_stride = scores.strides()[0];
        let is_aligned =
            [scores.byte_offset(), scores_stride * dtype.size()].map(|bytes| bytes.is_multiple_of(ALIGNMENT));
        ensure!(is_aligned == [true; 2], "each row of `scores` must start on a {ALIGNMENT}-byte boundary");
        let row_lengths = lengths(call, "lengths", &[rows], width)?;
        if call.inputs.contains_key("row_starts") {
            for (row, &start) in lengths(call, "row_starts", &[rows], width)?.iter().enumerate() {
                let end = start as usize + row_lengths[row] as usize;
                ensure!(end <= width, "row {row} ends at column {end}, but `scores` has {width}");
            }
        }
        contiguous(&call.outputs, "ids", DType::I32, &[rows, top_k])?;
        Ok(Self { dtype, rows, width, scores_stride, top_k })
    }
}

/// A valid `v41/blocks` or `v41/topk` call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LevelTopK {
    pub top_k: IndexerTopK,
    pub block_size: usize,
    /// The length of each row's list of blocks, in `v41/topk`.
    pub listed: usize,
}

impl LevelTopK {
    const MAX_BLOCK_SIZE: usize = 128;

    pub fn check_blocks(call: &Call) -> Result<Self, CallError> {
        let block_size = call.settings.count("block_size")?;
        check_count("`block_size`", block_size, Self::MAX_BLOCK_SIZE)?;
        Ok(Self { top_k: IndexerTopK::check(call)?, block_size, listed: 0 })
    }

    pub fn check_within(call: &Call) -> Result<Self, CallError> {
        let op = Self::check_blocks(call)?;
        let [_, listed] = call.inputs.dims("blocks")?;
        ensure!(listed > 0, "`blocks` has no columns");
        let count = op.top_k.width.div_ceil(op.block_size);
        let lists = integers::<i32>(call, "blocks", &[op.top_k.rows, listed])?;
        for &block in lists {
            ensure!(
                block == -1 || is_within(block, &(0..count)),
                "`blocks` has {block}, but a row has {count}"
            );
        }
        Ok(Self { listed, ..op })
    }
}

/// A valid `indexer/hadamard` call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Hadamard {
    pub dtype: DType,
    pub rows: usize,
}

impl Hadamard {
    pub fn check(call: &Call) -> Result<Self, CallError> {
        let dtype = activation(call, "x")?;
        let [rows, _] = call.inputs.dims("x")?;
        let shape = [rows, IndexerScores::WIDTH];
        contiguous(&call.inputs, "x", dtype, &shape)?;
        contiguous(&call.outputs, "out", dtype, &shape)?;
        optional(&call.outputs, "rounded", dtype, &shape)?;
        Ok(Self { dtype, rows })
    }
}
