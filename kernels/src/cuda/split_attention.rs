//! Launches the kernels of `split_attention.cuh`: dense and sparse MLA decode, and the attention of V4 and V4.1.

use std::f64::consts::LOG2_E;

use dsconform_tensor::{Call, DType};

use super::Memory;
use super::launch::{
    Launches, MAX_GRID_SIDE, SPECIALIZED_THREADS, WARP, count, params, pool_start, require_16_bits,
    require_head_dims,
};
use crate::KernelError;
use crate::contract::{CacheFormat, ListedAttention, MlaDecode, SlotList, V41Layout};
use crate::device::{Address, Launch};

const QK_HEAD_DIM: usize = 576;
const V_HEAD_DIM: usize = 512;
const TILE_KEYS: usize = 32;
const TILE_BYTES: usize = TILE_KEYS * QK_HEAD_DIM * 2;
/// The stages of the pipeline, and their bytes. Two FP8 stages and their dequantised tile take more than two tiles.
const PIPELINES: [(u64, usize); 2] = [(3, 3 * TILE_BYTES), (2, 2 * TILE_KEYS * 704 + TILE_BYTES)];
/// One warp's partial logits: 16 rows by a tile, in float32.
const WARP_LOGIT_BYTES: usize = 16 * TILE_KEYS * 4;
/// Room for the rest of `AttentionShared`, or for the masks, maxima, sums and barriers on Hopper.
const SMALL_SHARED_BYTES: usize = 3072;
/// A split's fixed overhead equals the cost of this many keys, so no part should have fewer.
const OVERHEAD_KEYS: usize = 128;
const COMBINE_WARPS: usize = 4;
/// From this many parts for each sequence on, this many warps also divide a row's channels.
const COMBINE_SLICES: usize = 4;
/// `ListedKeys` has two lists. One that is all zeros is empty.
const LISTED_KEYS_BYTES: usize = 2 * 32;
/// The rows of a block on Hopper, and the keys of its tiles.
const HOPPER_ROWS: usize = 64;

/// What the host knows of a call. That excludes the lengths, so a CUDA graph can replay the launches with others.
#[derive(Clone, Copy, Debug)]
pub(super) struct Problem {
    pub dtype: DType,
    pub batch: usize,
    pub rows: usize,
    /// The most keys that a sequence can have.
    pub capacity: usize,
    pub splits: usize,
    pub q_stride: usize,
    pub out_stride: usize,
    pub softmax_scale: f32,
    pub cache_scale: f32,
}

impl Problem {
    fn of_decode(op: &MlaDecode) -> Result<Self, KernelError> {
        require_head_dims([op.head_dim, op.kv_lora_rank], [QK_HEAD_DIM, V_HEAD_DIM])?;
        let MlaDecode { dtype, batch, splits, q_stride, out_stride, softmax_scale, .. } = *op;
        let rows = op.queries * op.heads;
        let capacity = op.max_pages * op.page_size;
        let cache_scale = op.cache_scale.unwrap_or(1.0);
        Ok(Self { dtype, batch, rows, capacity, splits, q_stride, out_stride, softmax_scale, cache_scale })
    }

    /// Axis x has the blocks of rows, and y the parts of the keys. Blocks that read the same keys are thus neighbours,
    /// and share them in L2.
    pub fn grid(&self, block_rows: usize, multiprocessors: usize) -> [usize; 3] {
        let row_blocks = self.rows.div_ceil(block_rows);
        let parts = match self.splits {
            0 => (multiprocessors / row_blocks)
                .max(1)
                .min(self.batch * self.capacity.div_ceil(OVERHEAD_KEYS).max(1)),
            splits => self.batch.saturating_mul(splits).min(MAX_GRID_SIDE),
        };
        [row_blocks, parts, 1]
    }

    fn params(&self, parts: usize, call: &Call, memory: &mut Memory) -> Result<Vec<u8>, KernelError> {
        require_16_bits(self.dtype)?;
        count("keys in a sequence", self.capacity + OVERHEAD_KEYS)?;
        count("tiles in all", self.batch * ((self.capacity + OVERHEAD_KEYS) / TILE_KEYS + 1) + parts)?;
        let part_rows = if parts > 1 { 2 * parts * self.rows } else { 0 };
        Ok(params! {
            q: Address = memory.input(call, "q")?,
            sinks: Address = memory.optional_input(call, "sinks")?,
            out: Address = memory.output(call, "out")?,
            lse: Address = memory.output(call, "lse")?,
            part_out: Address = memory.workspace(call, "part_out", part_rows * size_of::<[f32; V_HEAD_DIM]>())?,
            part_softmax: Address = memory.workspace(call, "part_softmax", part_rows * size_of::<[f32; 2]>())?,
            spans: Address = memory.workspace(call, "spans", self.batch * size_of::<[u32; 2]>())?,
            q_stride: u64 = self.q_stride as u64,
            out_stride: u64 = self.out_stride as u64,
            batch: u32 = count("sequences", self.batch)?,
            rows: u32 = count("rows", self.rows)?,
            scale_log2: f32 = (f64::from(self.softmax_scale) * f64::from(self.cache_scale) * LOG2_E) as f32,
            value_scale: f32 = self.cache_scale,
        })
    }

    /// `attend`, and then the combine kernel. Its grid is empty unless the keys are split.
    fn with_combine(&self, attend: Launch, params: &[u8]) -> Launches {
        let parts = attend.grid[1] as usize;
        let slices = if parts >= COMBINE_SLICES * self.batch { COMBINE_SLICES } else { 1 };
        let grid = [if parts > 1 { self.batch } else { 0 }, self.rows.div_ceil(COMBINE_WARPS), slices];
        Ok(vec![attend, Launch::typed("mla_combine", self.dtype, grid, COMBINE_WARPS * WARP, params)?])
    }

    /// The launches of the sm_80 kernel whose name starts with `module` and then `variant`.
    fn on_sm80(
        &self,
        (module, variant): (&'static str, &str),
        keys: &[u8],
        call: &Call,
        memory: &mut Memory,
    ) -> Launches {
        let (block_rows, warps) = match self.rows {
            ..=16 => (16, 4),
            17..=32 if (module, variant) == ("mla_decode", "") => (32, 8),
            _ => (64, 8),
        };
        let grid = self.grid(block_rows, memory.card.multiprocessors);
        let params = self.params(grid[1], call, memory)?;
        let entry = format!("{module}{variant}_rows{block_rows}_{}", self.dtype.short_name());
        let [deep, shallow] =
            PIPELINES.map(|(stages, bytes)| (stages, bytes + warps * WARP_LOGIT_BYTES + SMALL_SHARED_BYTES));
        let (stages, shared_bytes) =
            if deep.1 <= memory.card.shared_bytes_per_block { deep } else { shallow };
        let attend =
            Launch::new(module, entry, grid, warps * WARP, &[&params, keys, &stages.to_le_bytes()].concat())?;
        self.with_combine(attend.with_shared(shared_bytes), &params)
    }

    /// The same on Hopper, for queries of `width` channels. `cache` is a tensor map, if the kernel loads by TMA.
    fn on_sm90a(
        &self,
        (module, variant): (&'static str, &str),
        keys: &[u8],
        (width, cache): (usize, Option<[u8; 128]>),
        call: &Call,
        memory: &mut Memory,
    ) -> Launches {
        let grid = self.grid(HOPPER_ROWS, memory.card.multiprocessors);
        let params = self.params(grid[1], call, memory)?;
        let q = (memory.input(call, "q")?, self.dtype);
        let strides = [self.rows * self.q_stride * 2, self.q_stride * 2];
        let q = memory.tensor_map(q, [self.batch, self.rows, width], strides, [1, HOPPER_ROWS])?;
        let entry = format!("{module}{variant}_{}", self.dtype.short_name());
        let attend = Launch::new(module, entry, grid, SPECIALIZED_THREADS, &[&params, keys].concat())?;
        let shared_bytes = 3 * HOPPER_ROWS * QK_HEAD_DIM * 2 + SMALL_SHARED_BYTES;
        self.with_combine(
            attend.with_maps(&[q, cache.unwrap_or([0; 128])]).with_shared(shared_bytes),
            &params,
        )
    }
}

fn cache_start(op: &MlaDecode, call: &Call, memory: &mut Memory) -> Result<Address, KernelError> {
    let page_bytes = op.page_size * QK_HEAD_DIM * call.inputs.require("cache")?.dtype().size();
    Ok(pool_start(memory.input(call, "cache")?, op.first_page, page_bytes))
}

fn paged_keys(op: &MlaDecode, call: &Call, memory: &mut Memory) -> Result<Vec<u8>, KernelError> {
    Ok(params! {
        cache: Address = cache_start(op, call, memory)?,
        page_table: Address = memory.input(call, "page_table")?,
        lengths: Address = memory.input(call, "lengths")?,
        max_pages: u32 = count("pages", op.max_pages)?,
        log2_page_size: u32 = op.page_size.ilog2(),
        queries: u32 = count("queries", op.queries)?,
        heads: u32 = count("heads", op.heads)?,
    })
}

fn decode_variant(op: &MlaDecode) -> &'static str {
    if op.cache_scale.is_some() { "_e4m3" } else { "" }
}

pub(super) fn decode(call: &Call, memory: &mut Memory) -> Launches {
    let op = MlaDecode::check(call)?;
    let problem = Problem::of_decode(&op)?;
    let keys = paged_keys(&op, call, memory)?;
    problem.on_sm80(("mla_decode", decode_variant(&op)), &keys, call, memory)
}

pub(super) fn decode_sm90a(call: &Call, memory: &mut Memory) -> Launches {
    let op = MlaDecode::check(call)?;
    let problem = Problem::of_decode(&op)?;
    require_16_bits(op.dtype)?;
    let keys = paged_keys(&op, call, memory)?;
    let entry_bytes = QK_HEAD_DIM * 2;
    let slots = count("slots", (op.first_page + call.inputs.dims::<3>("cache")?[0]) * op.page_size)? as usize;
    let cache = (cache_start(&op, call, memory)?, op.dtype);
    let strides = [slots.max(1) * entry_bytes, entry_bytes];
    let page_box = [1, op.page_size.min(HOPPER_ROWS)];
    // An FP8 KV cache is loaded through registers.
    let map = op
        .cache_scale
        .is_none()
        .then(|| memory.tensor_map(cache, [1, slots, QK_HEAD_DIM], strides, page_box));
    let kernel = ("mla_decode_sm90a", decode_variant(&op));
    problem.on_sm90a(kernel, &keys, (QK_HEAD_DIM, map.transpose()?), call, memory)
}

pub(super) fn sparse(call: &Call, memory: &mut Memory) -> Launches {
    let (problem, variant, keys) = listed(&ListedAttention::check_sparse(call)?, call, memory)?;
    problem.on_sm80(("mla_sparse", variant), &keys, call, memory)
}

pub(super) fn sparse_sm90a(call: &Call, memory: &mut Memory) -> Launches {
    let (problem, variant, keys) = listed(&ListedAttention::check_sparse(call)?, call, memory)?;
    problem.on_sm90a(("mla_sparse_sm90a", variant), &keys, (QK_HEAD_DIM, None), call, memory)
}

pub(super) fn v4(call: &Call, memory: &mut Memory) -> Launches {
    let (problem, variant, keys) = listed(&ListedAttention::check_v4(call)?, call, memory)?;
    problem.on_sm80(("v4_attention", variant), &keys, call, memory)
}

pub(super) fn v4_sm90a(call: &Call, memory: &mut Memory) -> Launches {
    let (problem, variant, keys) = listed(&ListedAttention::check_v4(call)?, call, memory)?;
    problem.on_sm90a(("v4_attention_sm90a", variant), &keys, (V_HEAD_DIM, None), call, memory)
}

pub(super) fn v41(call: &Call, memory: &mut Memory) -> Launches {
    let op = ListedAttention::check_v41(call)?;
    let (problem, _, keys) = listed(&op, call, memory)?;
    let is_fp4 = |list: &SlotList| list.page_bytes == list.page_size * V41Layout::FP4.row_bytes;
    let format =
        params! { second_is_fp4: u32 = op.lists.get(1).is_some_and(is_fp4).into(), padding: u32 = 0, };
    problem.on_sm80(("v41_attention", ""), &[keys, format].concat(), call, memory)
}

/// The problem, the variant of the kernel, and `ListedKeys`.
fn listed(
    op: &ListedAttention,
    call: &Call,
    memory: &mut Memory,
) -> Result<(Problem, &'static str, Vec<u8>), KernelError> {
    let mut keys = Vec::new();
    for &SlotList { names: [cache, slots, lengths], width, page_size, page_bytes } in &op.lists {
        keys.extend(params! {
            cache: Address = pool_start(memory.input(call, cache)?, op.first_page, page_bytes),
            slots: Address = memory.input(call, slots)?,
            lengths: Address = memory.optional_input(call, lengths)?,
            width: u32 = count("listed slots", width)?,
            log2_page_size: u32 = page_size.ilog2(),
        });
    }
    keys.resize(LISTED_KEYS_BYTES, 0);
    let (variant, cache_scale) = match op.format {
        CacheFormat::Plain => ("", 1.0),
        CacheFormat::E4m3(scale) => ("_e4m3", scale),
        CacheFormat::Packed => ("_packed", 1.0),
    };
    let ListedAttention { dtype, splits, q_stride, out_stride, softmax_scale, .. } = *op;
    let batch = op.tokens;
    let rows = op.heads;
    let capacity = op.lists.iter().map(|list| list.width).sum();
    let problem =
        Problem { dtype, batch, rows, capacity, splits, q_stride, out_stride, softmax_scale, cache_scale };
    Ok((problem, variant, keys))
}
