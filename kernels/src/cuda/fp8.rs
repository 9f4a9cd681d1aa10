//! Launches `fp8_quantize.cu` and `fp8_cache.cu`.

use bytemuck::NoUninit;
use dsconform_tensor::Call;

use super::Memory;
use super::launch::{count, pool_start};
use crate::KernelError;
use crate::contract::{CacheLayout, CacheWrite, GROUP, Quantize};
use crate::device::{Address, Launch};

const THREADS: usize = 256;
/// The runs of 128 channels that a block takes.
const BLOCK_RUNS: usize = THREADS / 8;

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct QuantizeParams {
    x: Address,
    scales: Address,
    codes: Address,
    rounded: Address,
    groups: u64,
    floor: f32,
    power_of_two: u32,
}

pub(super) fn quantize(call: &Call, memory: &mut Memory) -> Result<Vec<Launch>, KernelError> {
    let op = Quantize::check(call)?;
    let params = QuantizeParams {
        x: memory.input(call, "x")?,
        scales: memory.output(call, "scales")?,
        codes: memory.output(call, "codes")?,
        rounded: memory.optional_output(call, "rounded")?,
        groups: op.groups as u64,
        floor: op.floor,
        power_of_two: op.is_power_of_two.into(),
    };
    Ok(vec![Launch::simple("fp8_quantize", op.dtype, op.groups.div_ceil(BLOCK_RUNS), THREADS, &params)?])
}

/// Where the parts of an entry lie, in bytes.
#[derive(Clone, Copy, Default, NoUninit)]
#[repr(C)]
struct Offsets {
    codes: u32,
    group: u32,
    entry_bytes: u32,
    kept_offset: u32,
    scales_offset: u32,
    scales_bytes: u32,
}

impl Offsets {
    fn of(layout: CacheLayout, page_size: u32) -> Self {
        let [codes, group, entry_bytes, kept_offset, scales_offset, scales_bytes] = match layout {
            CacheLayout::E4m3 => [576, 0, 576, 0, 0, 0],
            CacheLayout::V32 => [512, 128, 656, 528, 512, 656],
            CacheLayout::V4 => [448, 64, 576, 448, 576 * page_size, 8],
            CacheLayout::Indexer => [128, 128, 128, 0, 128 * page_size, 4],
        };
        Self { codes, group, entry_bytes, kept_offset, scales_offset, scales_bytes }
    }
}

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct CacheParams {
    entries: Address,
    slots: Address,
    cache: Address,
    entries_stride: u64,
    page_bytes: u64,
    tokens: u32,
    width: u32,
    log2_page_size: u32,
    offsets: Offsets,
    power_of_two: u32,
    scale: f32,
    runs: u32,
}

pub(super) fn write_cache(call: &Call, memory: &mut Memory) -> Result<Vec<Launch>, KernelError> {
    let op = CacheWrite::check(call)?;
    let page_bytes = op.layout.page_bytes(op.page_size);
    let runs = op.layout.width().div_ceil(GROUP);
    let params = CacheParams {
        entries: memory.input(call, "entries")?,
        slots: memory.input(call, "slots")?,
        cache: pool_start(memory.output(call, "cache")?, op.first_page, page_bytes),
        entries_stride: op.entries_stride as u64,
        page_bytes: page_bytes as u64,
        tokens: count("runs of channels", op.tokens * runs)? / runs as u32,
        width: op.layout.width() as u32,
        log2_page_size: op.page_size.ilog2(),
        offsets: Offsets::of(op.layout, op.page_size as u32),
        power_of_two: op.is_power_of_two.into(),
        scale: op.scale,
        runs: runs as u32,
    };
    Ok(vec![Launch::simple(
        "fp8_cache",
        op.dtype,
        (op.tokens * runs).div_ceil(BLOCK_RUNS),
        THREADS,
        &params,
    )?])
}
