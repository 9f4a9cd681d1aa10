//! Launches `matmul.cu` and `matmul_sm90a.cu`.

use bytemuck::NoUninit;
use dsconform_tensor::{Call, DType};

use super::Memory;
use super::launch::{SPECIALIZED_THREADS, count, element, require_16_bits};
use crate::KernelError;
use crate::contract::{GROUP, Operand, Product};
use crate::device::{Address, Launch};

/// A tile takes two bands of this many weight rows.
const BAND: usize = 64;

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct ProductParams {
    x: Address,
    x_scales: Address,
    w: Address,
    w_scales: Address,
    offsets: Address,
    out: Address,
    x_row_bytes: u64,
    out_stride: u64,
    rows: u32,
    groups: u32,
    columns: u32,
    depth: u32,
    gated: u32,
    limit: f32,
    out_type: u32,
    slabs: u32,
}

impl ProductParams {
    fn new(op: &Product, call: &Call, memory: &mut Memory) -> Result<Self, KernelError> {
        Ok(Self {
            x: memory.input(call, "x")?,
            x_scales: memory.optional_input(call, "x_scales")?,
            w: memory.input(call, op.w_names[0])?,
            w_scales: memory.optional_input(call, op.w_names[1])?,
            offsets: if op.is_ragged { memory.input(call, "offsets")? } else { 0 },
            out: memory.output(call, "out")?,
            x_row_bytes: op.x.bytes(op.x_stride) as u64,
            out_stride: op.out_stride as u64,
            rows: count("rows", op.rows)?,
            groups: count("groups", op.groups)?,
            columns: count("columns", op.columns)?,
            depth: count("channels", op.depth)?,
            gated: op.swiglu_limit.is_some().into(),
            limit: op.swiglu_limit.unwrap_or(0.0),
            out_type: element(op.out_type),
            slabs: op.slabs() as u32,
        })
    }
}

fn column_tiles(op: &Product) -> usize {
    op.weight_rows().div_ceil(2 * BAND)
}

fn on_sm80(op: &Product, call: &Call, memory: &mut Memory) -> Result<Vec<Launch>, KernelError> {
    const TILE_ROWS: usize = 64;
    const STAGES: usize = 3;
    const THREADS: usize = 128;
    if let Operand::Plain(dtype) = op.x {
        require_16_bits(dtype)?;
    }
    let grid = match op.is_ragged {
        true => [column_tiles(op), op.rows / TILE_ROWS + op.groups, 1],
        false => [column_tiles(op), op.rows.div_ceil(TILE_ROWS), op.groups],
    };
    let scaled_rows = match (op.x, op.w) {
        (_, Operand::E2m1) => TILE_ROWS + 2 * BAND,
        (Operand::E4m3, _) => TILE_ROWS,
        _ => 0,
    };
    let stage_bytes = TILE_ROWS * op.x.bytes(GROUP) + 2 * BAND * op.w.bytes(GROUP);
    let entry = format!("matmul_{}_{}", op.x.name(), op.w.name());
    let params = ProductParams::new(op, call, memory)?;
    let launch = Launch::new("matmul", entry, grid, THREADS, &params)?;
    Ok(vec![launch.with_shared(STAGES * stage_bytes + scaled_rows * (op.slabs() | 1) * size_of::<u32>())])
}

pub(super) fn grouped(call: &Call, memory: &mut Memory) -> Result<Vec<Launch>, KernelError> {
    on_sm80(&Product::check_grouped(call)?, call, memory)
}

pub(super) fn fp8(call: &Call, memory: &mut Memory) -> Result<Vec<Launch>, KernelError> {
    on_sm80(&Product::check_fp8(call)?, call, memory)
}

pub(super) fn linear(call: &Call, memory: &mut Memory) -> Result<Vec<Launch>, KernelError> {
    on_sm80(&Product::check_linear(call)?, call, memory)
}

pub(super) fn grouped_sm90a(call: &Call, memory: &mut Memory) -> Result<Vec<Launch>, KernelError> {
    const TILE_ROWS: usize = 256;
    const STAGES: usize = 4;
    const BARRIER_BYTES: usize = 1024;
    let op = Product::check_grouped(call)?;
    if (op.x, op.w) != (Operand::E4m3, Operand::E4m3) {
        return Err(KernelError::Unsupported("the Hopper kernel takes FP8 activations and weights".into()));
    }
    let params = ProductParams::new(&op, call, memory)?;
    let weight_rows = op.weight_rows();
    let mut map = |address, [groups, rows]: [usize; 2], stride: usize| {
        memory.tensor_map(
            (address, DType::F8E4M3),
            [groups, rows, op.depth],
            [rows.max(1) * stride, stride],
            [1, BAND],
        )
    };
    let maps =
        [map(params.x, [1, op.rows], op.x_stride)?, map(params.w, [op.groups, weight_rows], op.depth)?];
    let tiles = count("tiles", (op.rows / TILE_ROWS + op.groups) * column_tiles(&op))? as usize;
    let grid = [tiles.min(memory.card.multiprocessors), 1, 1];
    let launch = Launch::new("matmul_sm90a", "matmul_sm90a_e4m3", grid, SPECIALIZED_THREADS, &params)?;
    Ok(vec![launch.with_maps(&maps).with_shared(STAGES * (TILE_ROWS + 2 * BAND) * GROUP + BARRIER_BYTES)])
}
