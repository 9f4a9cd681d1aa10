//! Launches `fp8_quantize.cu`, `fp8_cache.cu` and `v41_cache.cu`.

use dsconform_tensor::Call;

use super::Memory;
use super::launch::{Launches, count, params, pool_start};
use crate::contract::{CacheLayout, CacheWrite, GROUP, Quantize, V41CacheWrite};
use crate::device::{Address, Launch};

const THREADS: usize = 256;
/// The 1x128 tiles that a block takes.
const BLOCK_TILES: usize = THREADS / 8;

pub(super) fn quantize(call: &Call, memory: &mut Memory) -> Launches {
    let op = Quantize::check(call)?;
    let params = params! {
        x: Address = memory.input(call, "x")?,
        scales: Address = memory.output(call, "scales")?,
        codes: Address = memory.output(call, "codes")?,
        rounded: Address = memory.optional_output(call, "rounded")?,
        groups: u64 = op.groups as u64,
        floor: f32 = op.floor,
        power_of_two: u32 = op.is_power_of_two.into(),
    };
    Ok(vec![Launch::simple("fp8_quantize", op.dtype, op.groups.div_ceil(BLOCK_TILES), THREADS, &params)?])
}

pub(super) fn write_cache(call: &Call, memory: &mut Memory) -> Launches {
    let op = CacheWrite::check(call)?;
    let page_bytes = op.layout.page_bytes(op.page_size);
    let tiles = op.layout.width().div_ceil(GROUP);
    let page_size = op.page_size as u32;
    let [codes, group, entry_bytes, rope_offset, scales_offset, scales_bytes] = match op.layout {
        CacheLayout::E4m3 => [576, 0, 576, 0, 0, 0],
        CacheLayout::V32 => [512, 128, 656, 528, 512, 656],
        CacheLayout::V4 => [448, 64, 576, 448, 576 * page_size, 8],
        CacheLayout::Indexer => [128, 128, 128, 0, 128 * page_size, 4],
    };
    let params = params! {
        entries: Address = memory.input(call, "entries")?,
        slots: Address = memory.input(call, "slots")?,
        cache: Address = pool_start(memory.output(call, "cache")?, op.first_page, page_bytes),
        entries_stride: u64 = op.entries_stride as u64,
        page_bytes: u64 = page_bytes as u64,
        tokens: u32 = count("tiles of 128 channels", op.tokens * tiles)? / tiles as u32,
        width: u32 = op.layout.width() as u32,
        log2_page_size: u32 = op.page_size.ilog2(),
        codes: u32 = codes,
        group: u32 = group,
        entry_bytes: u32 = entry_bytes,
        rope_offset: u32 = rope_offset,
        scales_offset: u32 = scales_offset,
        scales_bytes: u32 = scales_bytes,
        power_of_two: u32 = op.is_power_of_two.into(),
        scale: f32 = op.scale,
        tiles: u32 = tiles as u32,
    };
    let blocks = (op.tokens * tiles).div_ceil(BLOCK_TILES);
    Ok(vec![Launch::simple("fp8_cache", op.dtype, blocks, THREADS, &params)?])
}

pub(super) fn write_v41_cache(call: &Call, memory: &mut Memory) -> Launches {
    const LANE_CHANNELS: usize = 16;
    let op = V41CacheWrite::check(call)?;
    let params = params! {
        entries: Address = memory.input(call, "entries")?,
        slots: Address = memory.input(call, "slots")?,
        cache: Address = pool_start(memory.output(call, "cache")?, op.first_page, op.page_size * op.layout.row_bytes),
        entries_stride: u64 = op.entries_stride as u64,
        tokens: u32 = count("tokens", op.tokens)?,
        log2_page_size: u32 = op.page_size.ilog2(),
    };
    let entry = format!("v41_cache_{}_{}", op.layout.name, op.dtype.short_name());
    let blocks = (op.tokens * op.layout.width / LANE_CHANNELS).div_ceil(THREADS);
    Ok(vec![Launch::new("v41_cache", entry, [blocks, 1, 1], THREADS, &params)?])
}
