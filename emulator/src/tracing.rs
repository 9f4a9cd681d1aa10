//! Chooses the clusters of a launch that are traced, and assembles their [`Trace`].

use std::collections::{BTreeMap, BTreeSet};

use crate::Counters;
use crate::kernel::{Kernel, Op, Pc};
use crate::machine::{Grid, Recorder};
use crate::memory::GlobalMemory;
use crate::memory::traffic::SECTOR_BYTES;
use crate::trace::{Instruction, Trace};

/// The most clusters that are traced.
const MOST_TRACED: u64 = 24;
/// The warp instructions, with a step for each 256 FLOPs of the tensor cores, that a sample may take beyond its first.
const SAMPLE_STEPS: u64 = 4_000_000;

/// What the runs of a launch have recorded.
#[derive(Default)]
pub(crate) struct Recordings {
    /// The index and the warp instructions of each cluster that ran.
    pub ran: Vec<(u64, u64)>,
    pub recorders: Vec<Recorder>,
}

/// The clusters to trace among so many, the most telling first. Neighbours show what blocks share, and the two ends of
/// the grid often have the least and the most work.
pub(crate) fn telling_clusters(clusters: u64) -> Vec<u64> {
    const GOLDEN_RATIO: f64 = 0.618_033_988_749_895;
    let spread = (1..MOST_TRACED).map(|turn| ((turn as f64 * GOLDEN_RATIO).fract() * clusters as f64) as u64);
    let mut pairs = spread.flat_map(|index| [index & !1, index | 1]);
    let all = pairs.next().into_iter().chain(pairs.next()).chain([0, clusters - 1]).chain(pairs).chain(0..);
    let mut seen = BTreeSet::new();
    let distinct = all.filter(|&index| index < clusters && seen.insert(index));
    distinct.take(clusters.min(MOST_TRACED) as usize).collect()
}

/// How many of [`telling_clusters`] every sample has.
pub(crate) const FIRST_SAMPLE: usize = 4;

/// The rest of a sample whose `first` clusters have made these counts: all others if that is cheap.
pub(crate) fn rest_of_sample(clusters: u64, first: &[u64], counters: &Counters) -> Vec<u64> {
    let steps = (counters.warp_instructions + counters.tensor_core_flops / 256) / first.len() as u64;
    let affordable = SAMPLE_STEPS / steps.max(1);
    let mut rest = match clusters <= affordable {
        true => Vec::from_iter((0..clusters).filter(|index| !first.contains(index))),
        false => telling_clusters(clusters).into_iter().skip(first.len()).take(affordable as usize).collect(),
    };
    rest.sort_unstable();
    rest
}

fn instructions(kernel: &Kernel) -> Vec<Instruction> {
    let describe = |(pc, step): (usize, &crate::kernel::Step)| {
        let operands = &kernel.operands[pc];
        let guard = step.guard.map(|guard| guard.slot);
        Instruction {
            text: kernel.sites[pc].text.clone(),
            location: kernel.location(pc as Pc),
            reads: operands.read.iter().chain(&guard).map(|slot| slot.0).collect(),
            writes: operands.written.iter().map(|slot| slot.0).collect(),
            target: if let Op::Branch(branch) = &step.op {
                branch.targets.first().map(|&pc| pc as usize)
            } else {
                None
            },
        }
    };
    kernel.steps.iter().enumerate().map(describe).collect()
}

impl Recordings {
    /// The distinct bytes of the traced clusters, scaled to the grid. No buffer gives more than it has.
    fn footprint(&self, direction: usize, scale: f64, memory: &GlobalMemory) -> f64 {
        let mut sectors =
            Vec::from_iter(self.recorders.iter().flat_map(|own| own.sectors[direction].keys().copied()));
        sectors.sort_unstable();
        sectors.dedup();
        let mut by_buffer = BTreeMap::<usize, f64>::new();
        for sector in sectors {
            *by_buffer.entry(memory.index_of(sector * SECTOR_BYTES)).or_default() +=
                scale * SECTOR_BYTES as f64;
        }
        let size = |index| memory.buffer(index).map_or(f64::INFINITY, |buffer| buffer.bytes.len() as f64);
        by_buffer.into_iter().map(|(index, bytes)| bytes.min(size(index))).sum()
    }

    /// `whole` has the counters of the launch if one run covered its grid.
    pub fn into_trace(
        mut self,
        grid: &Grid,
        registers: Option<u32>,
        whole: Option<&Counters>,
        memory: &GlobalMemory,
    ) -> Option<Trace> {
        self.ran.sort_unstable();
        self.recorders.sort_by_key(|own| own.trace.index);
        if self.recorders.is_empty() {
            return None;
        }
        let mut trace = Trace {
            card: grid.card,
            instructions: instructions(grid.kernel),
            clusters: grid.clusters(),
            blocks_per_cluster: grid.blocks_per_cluster(),
            warps_per_block: grid.warps_per_block(),
            shared_bytes: grid.shared_bytes(),
            registers,
            ran: std::mem::take(&mut self.ran),
            traced: self.recorders.iter_mut().map(|own| std::mem::take(&mut own.trace)).collect(),
            footprint: [0.0; 2],
        };
        trace.footprint = match whole {
            Some(own) => [own.distinct_sectors_read, own.distinct_sectors_written]
                .map(|own| (own * SECTOR_BYTES) as f64),
            None => [0, 1].map(|direction| self.footprint(direction, trace.scale(), memory)),
        };
        Some(trace)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_has_both_ends_and_neighbours_and_no_repeat() {
        assert_eq!(telling_clusters(1), [0]);
        assert_eq!(telling_clusters(1000)[..5], [618, 619, 0, 999, 236]);
        for clusters in 1..100 {
            let chosen = BTreeSet::from_iter(telling_clusters(clusters));
            assert_eq!(chosen.len() as u64, clusters.min(MOST_TRACED));
        }
    }

    #[test]
    fn a_cheap_grid_runs_whole() {
        let rest = |warp_instructions| {
            let mut counters = Counters::default();
            counters.warp_instructions = warp_instructions;
            rest_of_sample(1000, &[618, 619, 0, 999], &counters)
        };
        assert_eq!([4000, 40_000, 8_000_000, 40_000_000].map(|steps| rest(steps).len()), [996, 20, 2, 0]);
    }
}
