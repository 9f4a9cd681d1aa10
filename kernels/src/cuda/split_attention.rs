//! Launches the kernels of `split_attention.cuh`: dense and sparse MLA decode, and V4's attention.

use std::f64::consts::LOG2_E;

use bytemuck::{NoUninit, Pod, Zeroable};
use dsconform_tensor::{Call, DType};

use super::Memory;
use super::launch::{MAX_GRID_SIDE, SPECIALIZED_THREADS, WARP, count, pool_start, require_16_bits};
use crate::KernelError;
use crate::contract::{CacheFormat, ListedAttention, MlaDecode, SlotList};
use crate::device::{Address, Launch};

const KEY_WIDTH: usize = 576;
const VALUE_WIDTH: usize = 512;
const TILE_KEYS: usize = 32;
const RING_BYTES: usize = 3 * TILE_KEYS * KEY_WIDTH * 2;
/// One warp's partial logits: 16 rows by a tile, in float32.
const WARP_LOGIT_BYTES: usize = 16 * TILE_KEYS * 4;
/// Room for the rest of `AttentionShared`, or for the maxima, sums and barriers on Hopper.
const SMALL_SHARED_BYTES: usize = 2048;
/// Starting a piece costs as much as this many keys, so no part should have fewer.
const OVERHEAD_KEYS: usize = 128;
const COMBINE_WARPS: usize = 4;
/// The rows of a block on Hopper, and the keys of its tiles.
const HOPPER_ROWS: usize = 64;

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct SplitParams {
    q: Address,
    sinks: Address,
    out: Address,
    lse: Address,
    part_out: Address,
    part_softmax: Address,
    spans: Address,
    q_stride: u64,
    out_stride: u64,
    batch: u32,
    rows: u32,
    scale_log2: f32,
    value_scale: f32,
}

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct PagedKeys {
    cache: Address,
    page_table: Address,
    lengths: Address,
    max_pages: u32,
    log2_page_size: u32,
    queries: u32,
    heads: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ListParams {
    cache: Address,
    slots: Address,
    lengths: Address,
    width: u32,
    log2_page_size: u32,
}

/// What the host knows of a call. The lengths are not among it, so its launches can be replayed with others.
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
        let key = op.entry_width;
        let value = op.latent_width;
        if (key, value) != (KEY_WIDTH, VALUE_WIDTH) {
            let reason = format!("widths {key}/{value}; the kernel is built for {KEY_WIDTH}/{VALUE_WIDTH}");
            return Err(KernelError::Unsupported(reason));
        }
        let MlaDecode { dtype, batch, splits, q_stride, out_stride, softmax_scale, .. } = *op;
        let rows = op.queries * op.heads;
        let capacity = op.max_pages * op.page_size;
        let cache_scale = op.cache_scale.unwrap_or(1.0);
        Ok(Self { dtype, batch, rows, capacity, splits, q_stride, out_stride, softmax_scale, cache_scale })
    }

    /// Blocks of rows, and parts of the keys. Blocks that read the same keys are neighbours, and share them in L2.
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

    fn params(&self, parts: usize, call: &Call, memory: &mut Memory) -> Result<SplitParams, KernelError> {
        require_16_bits(self.dtype)?;
        count("keys in a sequence", self.capacity + OVERHEAD_KEYS)?;
        count("tiles in all", self.batch * ((self.capacity + OVERHEAD_KEYS) / TILE_KEYS + 1) + parts)?;
        let part_rows = if parts > 1 { 2 * parts * self.rows } else { 0 };
        Ok(SplitParams {
            q: memory.input(call, "q")?,
            sinks: memory.optional_input(call, "sinks")?,
            out: memory.output(call, "out")?,
            lse: memory.output(call, "lse")?,
            part_out: memory.workspace(call, "part_out", part_rows * size_of::<[f32; VALUE_WIDTH]>())?,
            part_softmax: memory.workspace(call, "part_softmax", part_rows * size_of::<[f32; 2]>())?,
            spans: memory.workspace(call, "spans", self.batch * size_of::<[u32; 2]>())?,
            q_stride: self.q_stride as u64,
            out_stride: self.out_stride as u64,
            batch: count("sequences", self.batch)?,
            rows: count("rows", self.rows)?,
            scale_log2: (f64::from(self.softmax_scale) * f64::from(self.cache_scale) * LOG2_E) as f32,
            value_scale: self.cache_scale,
        })
    }

    /// `attend`, which takes `keys` after `params`, and the combining of its parts if it has several.
    fn launches(
        &self,
        mut attend: Launch,
        params: &SplitParams,
        keys: &impl NoUninit,
    ) -> Result<Vec<Launch>, KernelError> {
        attend.params.extend(bytemuck::bytes_of(keys));
        let grid = [if attend.grid[1] > 1 { self.batch } else { 0 }, self.rows.div_ceil(COMBINE_WARPS), 1];
        Ok(vec![attend, Launch::typed("mla_combine", self.dtype, grid, COMBINE_WARPS * WARP, params)?])
    }

    /// The launches of the sm_80 entries of `module` whose names go on with `variant`.
    fn on_sm80(
        &self,
        (module, variant): (&'static str, &str),
        keys: &impl NoUninit,
        call: &Call,
        memory: &mut Memory,
    ) -> Result<Vec<Launch>, KernelError> {
        let (block_rows, warps) = match self.rows {
            ..=16 => (16, 4),
            17..=32 if (module, variant) == ("mla_decode", "") => (32, 8),
            _ => (64, 8),
        };
        let grid = self.grid(block_rows, memory.card.multiprocessors);
        let params = self.params(grid[1], call, memory)?;
        let entry = format!("{module}{variant}_rows{block_rows}_{}", self.dtype.short_name());
        let attend = Launch::new(module, entry, grid, warps * WARP, &params)?;
        self.launches(
            attend.with_shared(RING_BYTES + warps * WARP_LOGIT_BYTES + SMALL_SHARED_BYTES),
            &params,
            keys,
        )
    }
}

impl PagedKeys {
    fn new(op: &MlaDecode, call: &Call, memory: &mut Memory) -> Result<Self, KernelError> {
        let page_bytes = op.page_size * KEY_WIDTH * call.inputs.require("cache")?.dtype().size();
        Ok(Self {
            cache: pool_start(memory.input(call, "cache")?, op.first_page, page_bytes),
            page_table: memory.input(call, "page_table")?,
            lengths: memory.input(call, "lengths")?,
            max_pages: count("pages", op.max_pages)?,
            log2_page_size: op.page_size.ilog2(),
            queries: count("queries", op.queries)?,
            heads: count("heads", op.heads)?,
        })
    }
}

fn decode_variant(op: &MlaDecode) -> &'static str {
    if op.cache_scale.is_some() { "_e4m3" } else { "" }
}

pub(super) fn decode(call: &Call, memory: &mut Memory) -> Result<Vec<Launch>, KernelError> {
    let op = MlaDecode::check(call)?;
    let problem = Problem::of_decode(&op)?;
    let keys = PagedKeys::new(&op, call, memory)?;
    problem.on_sm80(("mla_decode", decode_variant(&op)), &keys, call, memory)
}

pub(super) fn decode_sm90a(call: &Call, memory: &mut Memory) -> Result<Vec<Launch>, KernelError> {
    const MODULE: &str = "mla_decode_sm90a";
    let op = MlaDecode::check(call)?;
    let problem = Problem::of_decode(&op)?;
    let keys = PagedKeys::new(&op, call, memory)?;
    let grid = problem.grid(HOPPER_ROWS, memory.card.multiprocessors);
    let params = problem.params(grid[1], call, memory)?;

    let q_bytes = op.q_stride * 2;
    let entry_bytes = KEY_WIDTH * 2;
    let q = memory.tensor_map(
        (params.q, op.dtype),
        [op.batch, problem.rows, KEY_WIDTH],
        [problem.rows * q_bytes, q_bytes],
        [1, HOPPER_ROWS],
    )?;
    // An FP8 cache passes through registers, and needs no map.
    let slots = count("slots", (op.first_page + call.inputs.dims::<3>("cache")?[0]) * op.page_size)? as usize;
    let shape = [1, slots, KEY_WIDTH];
    let page_box = [1, op.page_size.min(HOPPER_ROWS)];
    let cache = match op.cache_scale {
        None => memory.tensor_map(
            (keys.cache, op.dtype),
            shape,
            [slots.max(1) * entry_bytes, entry_bytes],
            page_box,
        )?,
        Some(_) => [0; 128],
    };
    let entry = format!("{MODULE}{}_{}", decode_variant(&op), op.dtype.short_name());
    let attend = Launch::new(MODULE, entry, grid, SPECIALIZED_THREADS, &params)?;
    let mut launches = problem.launches(
        attend.with_shared(3 * HOPPER_ROWS * entry_bytes + SMALL_SHARED_BYTES),
        &params,
        &keys,
    )?;
    launches[0] = launches[0].clone().with_maps(&[q, cache]);
    Ok(launches)
}

pub(super) fn sparse(call: &Call, memory: &mut Memory) -> Result<Vec<Launch>, KernelError> {
    listed("mla_sparse", &ListedAttention::check_sparse(call)?, call, memory)
}

pub(super) fn v4(call: &Call, memory: &mut Memory) -> Result<Vec<Launch>, KernelError> {
    listed("v4_attention", &ListedAttention::check_v4(call)?, call, memory)
}

fn listed(
    module: &'static str,
    op: &ListedAttention,
    call: &Call,
    memory: &mut Memory,
) -> Result<Vec<Launch>, KernelError> {
    let mut keys = [ListParams::zeroed(); 2];
    for (params, &SlotList { names: [cache, slots, lengths], width, page_size, page_bytes }) in
        keys.iter_mut().zip(&op.lists)
    {
        *params = ListParams {
            cache: pool_start(memory.input(call, cache)?, op.first_page, page_bytes),
            slots: memory.input(call, slots)?,
            lengths: memory.optional_input(call, lengths)?,
            width: count("listed slots", width)?,
            log2_page_size: page_size.ilog2(),
        };
    }
    let (variant, cache_scale) = match op.format {
        CacheFormat::Plain => ("", 1.0),
        CacheFormat::E4m3(scale) => ("_e4m3", scale),
        CacheFormat::Packed => ("_packed", 1.0),
    };
    let ListedAttention {
        dtype,
        tokens: batch,
        heads: rows,
        splits,
        q_stride,
        out_stride,
        softmax_scale,
        ..
    } = *op;
    let capacity = op.lists.iter().map(|list| list.width).sum();
    let problem =
        Problem { dtype, batch, rows, capacity, splits, q_stride, out_stride, softmax_scale, cache_scale };
    problem.on_sm80((module, variant), &keys, call, memory)
}
