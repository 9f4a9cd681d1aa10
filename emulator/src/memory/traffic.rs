//! What one warp's access costs: sectors of global memory, and passes through shared memory's banks.

use crate::registers::{LANES, Mask, members};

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

/// Calls `visit` once for each distinct value of `address / unit` among `lanes`.
#[inline(always)]
fn for_distinct(addresses: &[u64; LANES], lanes: Mask, unit: u64, mut visit: impl FnMut(u64)) {
    let (mut units, mut count) = ([0; LANES], 0);
    for lane in members(lanes) {
        if count == 0 || units[count - 1] != addresses[lane] / unit {
            units[count] = addresses[lane] / unit;
            count += 1;
        }
    }
    units[..count].sort_unstable();
    units[..count].chunk_by(u64::eq).for_each(|run| visit(run[0]));
}

pub(crate) fn sectors(addresses: &[u64; LANES], lanes: Mask) -> u64 {
    let mut count = 0;
    for_distinct(addresses, lanes, SECTOR_BYTES, |_| count += 1);
    count
}

/// The extra passes for accesses of `SIZE` bytes. Wide accesses are served a half or a quarter warp at a time.
pub(crate) fn bank_conflicts<const SIZE: usize>(addresses: &[u64; LANES], lanes: Mask) -> u64 {
    let unit = SIZE.max(4) as u64;
    let lanes_per_pass = BANK_ROW_BYTES / unit as usize;
    let bank = |index: u64| index as usize % lanes_per_pass;
    let conflicts = |first: usize| {
        let group = lanes & (Mask::MAX >> (LANES - lanes_per_pass)) << first;
        let banks = members(group).fold(0u32, |banks, lane| banks | 1 << bank(addresses[lane] / unit));
        if banks.count_ones() == group.count_ones() {
            return 0;
        }
        let mut demands = [0u8; LANES];
        for_distinct(addresses, group, unit, |index| demands[bank(index)] += 1);
        u64::from(demands.into_iter().fold(1, u8::max)) - 1
    };
    (0..LANES).step_by(lanes_per_pass).map(conflicts).sum()
}
