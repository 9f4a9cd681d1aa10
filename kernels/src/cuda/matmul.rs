//! Launches `matmul.cu` and `matmul_sm90a.cu`.

use dsconform_tensor::{Call, DType};

use super::Memory;
use super::launch::{Launches, SPECIALIZED_THREADS, count, element, params, require_16_bits};
use crate::KernelError;
use crate::contract::{GROUP, Gemm, MX_GROUP, Operand};
use crate::device::{Address, Launch};

/// Half of a tile's N, in weight rows.
const HALF_N: usize = 64;

fn gemm_params(op: &Gemm, out: Address, call: &Call, memory: &mut Memory) -> Result<Vec<u8>, KernelError> {
    Ok(params! {
        x: Address = memory.input(call, "x")?,
        x_scales: Address = memory.optional_input(call, "x_scales")?,
        w: Address = memory.input(call, op.w_names[0])?,
        w_scales: Address = memory.optional_input(call, op.w_names[1])?,
        offsets: Address = if op.is_ragged { memory.input(call, "offsets")? } else { 0 },
        out: Address = out,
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

/// The K blocks that one thread block of a dense product takes. Few tiles are split until each SM has two blocks.
pub(super) fn split_blocks(k_blocks: usize, tiles: usize, multiprocessors: usize) -> usize {
    /// Shorter splits would move more partial sums than weights.
    const FEWEST: usize = 8;
    k_blocks.div_ceil((2 * multiprocessors / tiles.max(1)).min(k_blocks / FEWEST).max(1))
}

fn on_sm80(op: &Gemm, call: &Call, memory: &mut Memory) -> Launches {
    const BLOCK_M: usize = 64;
    const STAGES: usize = 3;
    const THREADS: usize = 128;
    if let Operand::Plain(dtype) = op.x {
        require_16_bits(dtype)?;
    }
    let [across, down, groups] = match op.is_ragged {
        true => [column_tiles(op), op.rows / BLOCK_M + op.groups, 1],
        false => [column_tiles(op), op.rows.div_ceil(BLOCK_M), op.groups],
    };
    let scaled_rows = match (op.x, op.w) {
        (_, Operand::E2m1) => BLOCK_M + 2 * HALF_N,
        (_, Operand::Mx) => BLOCK_M + 2 * HALF_N / MX_GROUP,
        (Operand::E4m3, _) => BLOCK_M,
        _ => 0,
    };
    let stage_bytes = BLOCK_M * op.x.bytes(GROUP) + 2 * HALF_N * op.w.bytes(GROUP);
    let shared_bytes =
        STAGES.min(op.k_blocks()) * stage_bytes + scaled_rows * (op.k_blocks() | 1) * size_of::<u32>();
    let split_blocks = match op.is_ragged || op.swiglu_limit.is_some() {
        true => op.k_blocks(),
        false => split_blocks(op.k_blocks(), across * down * groups, memory.card.multiprocessors),
    };
    let splits = op.k_blocks().div_ceil(split_blocks);
    let multiply = |mut params: Vec<u8>| {
        params.extend(params! { splits: u32 = splits as u32, split_blocks: u32 = split_blocks as u32, });
        let entry = format!("matmul_{}_{}", op.x.name(), op.w.name());
        let launch = Launch::new("matmul", entry, [across, down, groups * splits], THREADS, &params);
        launch.map(|launch| launch.with_shared(shared_bytes))
    };
    let out = memory.output(call, "out")?;
    if splits == 1 {
        return Ok(vec![multiply(gemm_params(op, out, call, memory)?)?]);
    }

    let rows = op.rows * groups;
    let partials = memory.workspace(call, "partials", rows * splits * op.columns * size_of::<f32>())?;
    let partial = Gemm { out_type: DType::F32, out_stride: op.columns, ..*op };
    let sum_params = params! {
        partials: Address = partials,
        out: Address = out,
        out_stride: u64 = op.out_stride as u64,
        splits: u32 = splits as u32,
        columns: u32 = op.columns as u32,
    };
    let sum_grid = [rows, op.columns.div_ceil(8 * THREADS), 1];
    Ok(vec![
        multiply(gemm_params(&partial, partials, call, memory)?)?,
        Launch::new(
            "matmul",
            format!("matmul_sum_{}", op.out_type.short_name()),
            sum_grid,
            THREADS,
            &sum_params,
        )?,
    ])
}

pub(super) fn grouped(call: &Call, memory: &mut Memory) -> Launches {
    on_sm80(&Gemm::check_grouped(call)?, call, memory)
}

pub(super) fn fp8(call: &Call, memory: &mut Memory) -> Launches {
    on_sm80(&Gemm::check_fp8(call)?, call, memory)
}

pub(super) fn v41(call: &Call, memory: &mut Memory) -> Launches {
    on_sm80(&Gemm::check_v41(call)?, call, memory)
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
    let params = gemm_params(&op, memory.output(call, "out")?, call, memory)?;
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
