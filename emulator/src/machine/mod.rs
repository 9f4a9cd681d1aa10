//! Executes a decoded kernel: a grid of blocks, each a set of warps that take turns.

mod access;
mod barrier;
mod block;
mod collective;
mod copies;
mod flow;
mod matrix;
mod warp;

use std::sync::atomic::{AtomicU64, Ordering};

use rayon::prelude::*;

use crate::kernel::{Kernel, SharedVariable};
use crate::memory::{GlobalMemory, Overlay};
use crate::{Card, Counters, Fault};
use block::Block;

/// What all blocks of a launch have in common.
pub(crate) struct Grid<'a> {
    pub kernel: &'a Kernel,
    pub card: Card,
    pub seed: u64,
    pub step_limit: u64,
    pub size: [u32; 3],
    pub block_size: [u32; 3],
    pub parameters: Vec<u8>,
    /// The static variables, then the dynamic memory if there is any.
    pub shared: Vec<SharedVariable>,
    pub dynamic_shared_bytes: u32,
    /// The addresses of the module's variables.
    pub variables: &'a [u64],
}

/// What a run of consecutive blocks did, up to the first fault.
#[derive(Default)]
struct Effects {
    writes: Vec<Overlay>,
    /// All but `instructions`, which stay a plain list by kind until the end.
    counters: Counters,
    issued: Vec<u64>,
    fault: Option<Fault>,
}

impl Effects {
    fn then(mut self, later: Self) -> Self {
        if self.fault.is_none() {
            self.writes.extend(later.writes);
            self.counters += &later.counters;
            self.issued.resize(self.issued.len().max(later.issued.len()), 0);
            self.issued.iter_mut().zip(later.issued).for_each(|(total, count)| *total += count);
            self.fault = later.fault;
        }
        self
    }

    fn commit(&mut self, memory: &mut GlobalMemory) {
        self.writes.drain(..).for_each(|writes| writes.commit(memory));
    }
}

/// The x, y and z of the item at `index`, with x running fastest.
fn coordinates(index: u64, [x, y, _]: [u32; 3]) -> [u64; 3] {
    let (x, y) = (u64::from(x), u64::from(y));
    [index % x, index / x % y, index / x / y]
}

impl Grid<'_> {
    /// Runs every block. The result is that of the first block to fault, however the host schedules them.
    pub fn run(&self, memory: &mut GlobalMemory) -> Result<Counters, Fault> {
        let blocks: u64 = self.size.iter().map(|&size| u64::from(size)).product();
        let mut effects = Effects::default();
        if self.kernel.blocks_communicate {
            for index in 0..blocks {
                effects = effects.then(Block::new(self, memory, index).run());
                effects.commit(memory);
                if effects.fault.is_some() {
                    break;
                }
            }
        } else {
            effects = self.run_in_parallel(memory, blocks);
            effects.commit(memory);
        }

        let Effects { mut counters, issued, fault, .. } = effects;
        let kinds = self.kernel.kinds.iter().cloned().zip(issued);
        counters.instructions = kinds.filter(|&(_, count)| count > 0).collect();
        fault.map_or(Ok(counters), Err)
    }

    fn run_in_parallel(&self, memory: &GlobalMemory, blocks: u64) -> Effects {
        // Blocks are handed out in order, so every block before a faulty one runs, and few after it.
        let next = AtomicU64::new(0);
        let work = |_| {
            let mut done = Vec::new();
            while let Some(index) = Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&index| index < blocks)
            {
                let effects = Block::new(self, memory, index).run();
                if effects.fault.is_some() {
                    next.fetch_max(blocks, Ordering::Relaxed);
                }
                done.push((index, effects));
            }
            done
        };
        let mut done: Vec<_> =
            (0..rayon::current_num_threads()).into_par_iter().flat_map_iter(work).collect();
        done.sort_unstable_by_key(|&(index, _)| index);
        done.into_iter().map(|(_, effects)| effects).fold(Effects::default(), Effects::then)
    }
}
