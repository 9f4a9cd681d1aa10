//! Launches `matmul.cu` and `matmul_sm90a.cu`.

use dsconform_tensor::{Call, DType};

use super::Memory;
use super::launch::{Launches, SPECIALIZED_THREADS, count, element, params, require_16_bits};
use crate::KernelError;
use crate::contract::{GROUP, Gemm, Operand};
use crate::device::{Address, Launch};

/// Half of a tile's N, in weight rows.
const HALF_N: usize = 64;

fn gemm_params(op: &Gemm, call: &Call, memory: &mut Memory) -> Result<Vec<u8>, KernelError> {
    Ok(params! {
        x: Address = memory.input(call, "x")?,
        x_scales: Address = memory.optional_input(call, "x_scales")?,
        w: Address = memory.input(call, op.w_names[0])?,
        w_scales: Address = memory.optional_input(call, op.w_names[1])?,
        offsets: Address = if op.is_ragged { memory.input(call, "offsets")? } else { 0 },
        out: Address = memory.output(call, "out")?,
        x_row_bytes: u64 = op.x.bytes(op.x_stride) as u64,
        out_stride: u64 = op.out_stride as u64,
        rows: u32 = count("rows", op.rows)?,
        groups: u32 = count("groups", op.groups)?,
        columns: u32 = count("columns", op.columns)?,
        k: u32 = count("channels", op.k)?,
        gated: u32 = op.swiglu_limit.is_some().into(),
        limit: f32 = op.swiglu_limit.unwrap_or(0.0),
        out_type: u32 = element(op.out_type),
        k_blocks: u32 = op.k_blocks() as u32,
    })
}

fn column_tiles(op: &Gemm) -> usize {
    op.weight_rows().div_ceil(2 * HALF_N)
}

fn on_sm80(op: &Gemm, call: &Call, memory: &mut Memory) -> Launches {
    const BLOCK_M: usize = 64;
    const STAGES: usize = 3;
    const THREADS: usize = 128;
    if let Operand::Plain(dtype) = op.x {
        require_16_bits(dtype)?;
    }
    let grid = match op.is_ragged {
        true => [column_tiles(op), op.rows / BLOCK_M + op.groups, 1],
        false => [column_tiles(op), op.rows.div_ceil(BLOCK_M), op.groups],
    };
    let scaled_rows = match (op.x, op.w) {
        (_, Operand::E2m1) => BLOCK_M + 2 * HALF_N,
        (Operand::E4m3, _) => BLOCK_M,
        _ => 0,
    };
    let stage_bytes = BLOCK_M * op.x.bytes(GROUP) + 2 * HALF_N * op.w.bytes(GROUP);
    let entry = format!("matmul_{}_{}", op.x.name(), op.w.name());
    let params = gemm_params(op, call, memory)?;
    let launch = Launch::new("matmul", entry, grid, THREADS, &params)?;
    Ok(vec![launch.with_shared(STAGES * stage_bytes + scaled_rows * (op.k_blocks() | 1) * size_of::<u32>())])
}

pub(super) fn grouped(call: &Call, memory: &mut Memory) -> Launches {
    on_sm80(&Gemm::check_grouped(call)?, call, memory)
}

pub(super) fn fp8(call: &Call, memory: &mut Memory) -> Launches {
    on_sm80(&Gemm::check_fp8(call)?, call, memory)
}

pub(super) fn linear(call: &Call, memory: &mut Memory) -> Launches {
    on_sm80(&Gemm::check_linear(call)?, call, memory)
}

pub(super) fn grouped_sm90a(call: &Call, memory: &mut Memory) -> Launches {
    const BLOCK_M: usize = 256;
    const STAGES: usize = 4;
    const CLUSTER: usize = 2;
    /// For the scales and the barriers.
    const SMALL_BYTES: usize = 17 * 1024;
    let op = Gemm::check_grouped(call)?;
    if (op.x, op.w) != (Operand::E4m3, Operand::E4m3) {
        return Err(KernelError::Unsupported("the Hopper kernel takes FP8 activations and weights".into()));
    }
    let params = gemm_params(&op, call, memory)?;
    let weight_rows = op.weight_rows();
    let mut map = |name, [groups, rows]: [usize; 2], stride: usize| {
        let tensor = (memory.input(call, name)?, DType::F8E4M3);
        memory.tensor_map(tensor, [groups, rows, op.k], [rows.max(1) * stride, stride], [1, HALF_N])
    };
    let maps = [map("x", [1, op.rows], op.x_stride)?, map("w", [op.groups, weight_rows], op.k)?];
    let tiles = (op.rows / BLOCK_M + op.groups) * column_tiles(&op).next_multiple_of(CLUSTER);
    count("tiles", tiles)?;
    let grid = [tiles.min((memory.card.multiprocessors / CLUSTER).max(1) * CLUSTER), 1, 1];
    let launch = Launch::new("matmul_sm90a", "matmul_sm90a_e4m3", grid, SPECIALIZED_THREADS, &params)?;
    Ok(vec![launch.with_maps(&maps).with_shared(STAGES * (BLOCK_M + 2 * HALF_N) * GROUP + SMALL_BYTES)])
}
