//! What one warp's access costs: sectors of global memory, and wavefronts of shared memory.

use crate::registers::{LANES, Mask, lanes_where, members, span};

pub(crate) const SECTOR_BYTES: u64 = 32;
/// 32 banks of 4 bytes.
const BANK_ROW_BYTES: usize = 128;

/// How much memory was touched at all.
#[derive(Default)]
pub(crate) struct Footprint {
    pub bytes: u64,
    pub sectors: u64,
}

impl Footprint {
    /// From words with a bit for each byte of two sectors.
    pub fn of(words: impl Iterator<Item = u64>) -> Self {
        words.fold(Self::default(), |Self { bytes, sectors }, word| Self {
            bytes: bytes + u64::from(word.count_ones()),
            sectors: sectors + u64::from(word as u32 != 0) + u64::from(word >> SECTOR_BYTES != 0),
        })
    }
}

/// The lanes that have a new value of `address / unit`, unlike any lane before them.
#[inline(always)]
fn firsts(addresses: &[u64; LANES], lanes: Mask, unit: u64) -> Mask {
    let mut rest = lanes;
    let mut firsts = 0;
    while let Some(first) = members(rest).next() {
        firsts |= 1 << first;
        rest &= !lanes_where(|lane| addresses[lane] ^ addresses[first] < unit);
    }
    firsts
}

#[inline(always)]
pub(crate) fn sectors(addresses: &[u64; LANES], lanes: Mask) -> u64 {
    firsts(addresses, lanes, SECTOR_BYTES).count_ones().into()
}

/// The wavefronts that accesses of `SIZE` bytes need without bank conflicts.
#[inline(always)]
pub(crate) fn ideal_wavefronts<const SIZE: usize>(lanes: Mask) -> u64 {
    let lanes_per_wavefront = BANK_ROW_BYTES / SIZE.max(4);
    (0..LANES)
        .step_by(lanes_per_wavefront)
        .map(|first| u64::from(lanes & span(first, lanes_per_wavefront) != 0))
        .sum()
}

/// The extra wavefronts that bank conflicts cost accesses of `SIZE` bytes. Wide accesses are served a half or a quarter
/// warp at a time.
#[inline(always)]
pub(crate) fn bank_conflicts<const SIZE: usize>(addresses: &[u64; LANES], lanes: Mask) -> u64 {
    let unit = SIZE.max(4) as u64;
    let lanes_per_wavefront = BANK_ROW_BYTES / unit as usize;
    let bank = |lane: usize| (addresses[lane] / unit) as usize % lanes_per_wavefront;
    let mut conflicts = 0;
    for first in (0..LANES).step_by(lanes_per_wavefront) {
        let group = lanes & span(first, lanes_per_wavefront);
        let leader = addresses[group.trailing_zeros() as usize % LANES];
        let is_one_row = group & lanes_where(|lane| addresses[lane] ^ leader >= BANK_ROW_BYTES as u64) == 0;
        let banks = || members(group).fold(0u32, |banks, lane| banks | 1 << bank(lane));
        if !is_one_row && banks().count_ones() < group.count_ones() {
            let mut demands = [0u8; LANES];
            members(firsts(addresses, group, unit)).for_each(|lane| demands[bank(lane)] += 1);
            conflicts += u64::from(demands.into_iter().fold(1, u8::max)) - 1;
        }
    }
    conflicts
}
