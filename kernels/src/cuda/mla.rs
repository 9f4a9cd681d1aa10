//! Launches `mla_decode.cu`.

use std::f64::consts::LOG2_E;

use bytemuck::NoUninit;
use dsconform_tensor::{Call, DType};

use super::{Memory, WARP, at_most, count, pool_start};
use crate::KernelError;
use crate::contract::MlaDecode;
use crate::device::{Address, Launch, Properties};

const MODULE: &str = "mla_decode";
const KEY_WIDTH: usize = 576;
const VALUE_WIDTH: usize = 512;
const TILE_KEYS: usize = 32;
const RING_BYTES: usize = 3 * TILE_KEYS * KEY_WIDTH * 2;
/// One warp's partial logits: 16 rows by a tile, in float32.
const WARP_LOGIT_BYTES: usize = 16 * TILE_KEYS * 4;
const COMBINE_THREADS: usize = VALUE_WIDTH / 8;

/// CUDA's limit on a grid's third axis.
const MAX_BATCH: usize = 65535;
/// Several times what fills any card with a single sequence. It bounds the workspace.
const MAX_SPLITS: usize = 1024;
/// A block's queries and its partial output move about as many bytes as this many tiles.
const SPLIT_OVERHEAD_TILES: usize = 4;

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct Params {
    q: Address,
    cache: Address,
    page_table: Address,
    lengths: Address,
    out: Address,
    lse: Address,
    split_out: Address,
    split_softmax: Address,
    q_stride: u64,
    out_stride: u64,
    queries: u32,
    heads: u32,
    max_pages: u32,
    log2_page_size: u32,
    splits: u32,
    scale_log2: f32,
}

/// How a call is cut into blocks.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Plan {
    pub block_rows: usize,
    pub warps: usize,
    /// Blocks of rows, splits, sequences. Blocks that read the same keys are neighbours, and share them in L2.
    pub grid: [u32; 3],
    pub shared_bytes: usize,
}

/// The fewest splits that finish soonest, when each multiprocessor takes one block at a time.
fn best_splits(blocks: usize, tiles: usize, multiprocessors: usize) -> usize {
    let time = |splits: &usize| {
        (blocks * splits).div_ceil(multiprocessors) * (tiles.div_ceil(*splits) + SPLIT_OVERHEAD_TILES)
    };
    (1..=tiles.min(multiprocessors)).min_by_key(time).unwrap_or(1)
}

impl Plan {
    /// Depends on shapes alone and never on the lengths, as a launch captured in a CUDA graph must.
    pub fn new(op: &MlaDecode, card: Properties) -> Result<Self, KernelError> {
        let unsupported = |reason| Err(KernelError::Unsupported(reason));
        if op.dtype == DType::F32 {
            return unsupported("fp32; the tensor cores take bf16 or fp16".into());
        }
        if (op.entry_width, op.latent_width) != (KEY_WIDTH, VALUE_WIDTH) {
            let (key, value) = (op.entry_width, op.latent_width);
            return unsupported(format!(
                "widths {key}/{value}; the kernel is built for {KEY_WIDTH}/{VALUE_WIDTH}"
            ));
        }
        let rows = op.queries * op.heads;
        let (block_rows, warps) = match rows {
            ..=16 => (16, 4),
            17..=32 => (32, 8),
            _ => (64, 8),
        };
        let (shared_bytes, available) = (RING_BYTES + warps * WARP_LOGIT_BYTES, card.shared_bytes_per_block);
        if shared_bytes > available {
            return unsupported(format!(
                "a block needs {shared_bytes} bytes of shared memory; the card has {available}"
            ));
        }
        let row_blocks = rows.div_ceil(block_rows);
        let tiles = (op.max_pages * op.page_size).div_ceil(TILE_KEYS);
        let splits = match op.splits {
            0 => best_splits(row_blocks * op.batch, tiles, card.multiprocessors),
            asked => asked,
        };
        let grid = [
            count("blocks of rows", row_blocks)?,
            at_most("splits", splits, MAX_SPLITS)?,
            at_most("sequences", op.batch, MAX_BATCH)?,
        ];
        Ok(Self { block_rows, warps, grid, shared_bytes })
    }
}

pub(super) fn decode(call: &Call, memory: &mut Memory) -> Result<Vec<Launch>, KernelError> {
    let op = MlaDecode::check(call)?;
    let plan = Plan::new(&op, memory.device.properties())?;
    let splits = plan.grid[1];
    let rows = op.batch * op.queries * op.heads;
    // A single split writes the result itself.
    let partial_rows = if splits > 1 { rows * splits as usize } else { 0 };
    let params = Params {
        q: memory.input(call, "q")?,
        cache: pool_start(memory.input(call, "cache")?, op.first_page * op.page_size, KEY_WIDTH, op.dtype),
        page_table: memory.input(call, "page_table")?,
        lengths: memory.input(call, "lengths")?,
        out: memory.output(call, "out")?,
        lse: memory.output(call, "lse")?,
        split_out: memory.workspace(call, "split_out", partial_rows * size_of::<[f32; VALUE_WIDTH]>())?,
        split_softmax: memory.workspace(call, "split_softmax", partial_rows * size_of::<[f32; 2]>())?,
        q_stride: op.q_stride as u64,
        out_stride: op.out_stride as u64,
        queries: op.queries as u32,
        heads: count("heads", op.heads)?,
        max_pages: count("pages", op.max_pages)?,
        log2_page_size: op.page_size.ilog2(),
        splits,
        scale_log2: (f64::from(op.softmax_scale) * LOG2_E) as f32,
    };
    let dtype = op.dtype.short_name();
    let attend = Launch {
        module: MODULE,
        entry: format!("mla_decode_rows{}_{dtype}", plan.block_rows),
        grid: plan.grid,
        threads: (plan.warps * WARP) as u32,
        shared_bytes: plan.shared_bytes as u32,
        params: bytemuck::bytes_of(&params).to_vec(),
    };
    let combine = Launch {
        entry: format!("mla_combine_{dtype}"),
        ..Launch::simple(MODULE, op.dtype, rows, COMBINE_THREADS, &params)?
    };
    Ok(if splits > 1 { vec![attend, combine] } else { vec![attend] })
}
