//! Hands a grid's clusters to the SMs, and finds the SM that gets the most work.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use dsconform_emulator::trace::Trace;

/// A longer grid is taken to repeat one of this length.
const MOST_SCHEDULED: u64 = 1 << 18;

/// The busiest SM's part of a launch. Work is counted in warp instructions.
#[derive(Debug)]
pub(crate) struct Schedule {
    /// For each of its clusters in turn, the traced one that is most like it.
    pub sequence: Vec<usize>,
    /// The work of each traced cluster.
    pub traced_work: Vec<f64>,
    pub own_work: f64,
    pub all_work: f64,
    /// The blocks that it holds at once.
    pub resident: usize,
    pub waves: f64,
}

impl Schedule {
    pub fn of(trace: &Trace) -> Self {
        let card = trace.card;
        let resident =
            card.resident_blocks(trace.warps_per_block as u32, trace.shared_bytes, trace.registers) as usize;
        let places = (card.multiprocessors() as usize / trace.blocks_per_cluster).max(1);
        let scheduled = trace.clusters.min(MOST_SCHEDULED);
        let repeats = trace.clusters as f64 / scheduled as f64;

        // An SM's blocks share its units. So the next cluster goes to the SM with the least work, once all are full.
        let mut loads = BinaryHeap::from_iter((0..places).map(|place| Reverse((0, place))));
        let mut given = vec![Vec::new(); places];
        for turn in 0..scheduled {
            let work = trace.work_of((turn as f64 * repeats) as u64);
            let Some(Reverse((load, least))) = loads.pop() else { break };
            given[least].push(work);
            loads.push(Reverse((load + work, least)));
        }
        let total = |works: &Vec<u64>| works.iter().sum::<u64>();
        let all_work = given.iter().map(total).sum::<u64>() as f64 * repeats;
        let own = given.into_iter().max_by_key(total).unwrap_or_default();
        let traced = Vec::from_iter(trace.traced.iter().map(|cluster| trace.work_of(cluster.index)));
        // Among equals each takes its turn, since they may differ in more than their work.
        let like = |(turn, &work): (usize, &u64)| {
            let rotated = (0..traced.len()).map(|index| (index + turn) % traced.len());
            rotated.min_by_key(|&index| traced[index].abs_diff(work)).unwrap_or(0)
        };
        Self {
            sequence: own.iter().enumerate().map(like).collect(),
            traced_work: traced.iter().map(|&work| work as f64).collect(),
            own_work: total(&own) as f64 * repeats,
            all_work,
            resident,
            waves: trace.clusters as f64 / (places * resident) as f64,
        }
    }

    /// The work of the traced clusters that stand for the first `count` of the sequence.
    pub fn work_of_first(&self, count: usize) -> f64 {
        self.sequence[..count].iter().map(|&index| self.traced_work[index]).sum()
    }
}
