//! Executes a decoded kernel: a grid of clusters, whose warps run in seeded time slices.
//!
//! A launch without clusters has one block in each.

mod access;
mod barrier;
mod bulk;
mod byte_matrices;
mod cluster;
mod collective;
mod copies;
mod descriptor;
mod fill;
mod flow;
mod grid;
mod in_flight;
mod launch_control;
mod matrix;
mod mbarrier;
mod mbarrier_state;
mod mma;
mod mma_variants;
mod peers;
mod runtime;
mod schedule;
mod targets;
mod tensor_access;
mod tensor_allocation;
mod tensor_core;
mod tensor_mma;
mod tensor_operands;
mod tensor_shape;
mod tensor_state;
mod tensor_transfer;
mod turn;
mod undefined;
mod warp;
mod wgmma;

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use rayon::prelude::*;

use crate::memory::{GlobalMemory, GridRace, Overlay, Usage};
use crate::printing::Printed;
use crate::{Counters, Fault, FaultKind, Hazards, LaunchError, Touched};
use cluster::Cluster;
pub(crate) use grid::Grid;
use schedule::Effects;

/// How many clusters run side by side before their effects are merged, unless they communicate.
const WAVE: u64 = 256;

impl Grid<'_> {
    /// Runs the `chosen` clusters, or all. The result is that of the first block to fault, however the host schedules them.
    /// What the blocks up to that one printed and risked is added to `printed` and `hazards`.
    pub fn run(
        &self,
        chosen: Option<&[u64]>,
        memory: &mut GlobalMemory,
        printed: &mut Printed,
        hazards: &mut Hazards,
        touched: Option<&mut Touched>,
    ) -> Result<Counters, LaunchError> {
        let mut usage = Usage::new(memory.buffer_count(), touched.is_some());
        let Effects { lines, mut counters, issued, suspect, stop, hazards: found, printed: text, .. } = loop {
            let effects = self.attempt(chosen, memory, &usage);
            if !usage.must_restart() {
                break effects;
            }
            usage.restart();
        };
        let read = usage.read_footprint();
        let written = lines.written_footprint();
        (counters.distinct_bytes_read, counters.distinct_sectors_read) = (read.bytes, read.sectors);
        (counters.distinct_bytes_written, counters.distinct_sectors_written) =
            (written.bytes, written.sectors);
        for ((name, is_float), count) in self.kernel.kinds.iter().zip(issued).filter(|own| own.1 > 0) {
            *counters.instructions.entry(name.clone()).or_default() += count;
            counters.float_instructions += if *is_float { count } else { 0 };
        }
        counters.bytes_written_by_buffer = lines.written_by_buffer(memory);
        counters.label_buffers(memory);
        if let Some(touched) = touched {
            *touched = Touched { read: usage.read_ranges(memory), ..lines.written_ranges() };
        }
        lines.commit(memory);
        printed.append(&text);
        found.into_values().for_each(|hazard| hazards.add(hazard, self.waivers));
        stop.or(suspect.map(|suspect| suspect.fault.into())).map_or(Ok(counters), Err)
    }

    fn attempt(&self, chosen: Option<&[u64]>, memory: &GlobalMemory, usage: &Usage) -> Effects {
        let clusters = chosen.map_or(self.clusters(), |chosen| chosen.len() as u64);
        let wave = if self.kernel.blocks_communicate || self.kernel.takes_over_work { 1 } else { WAVE };
        let mut total = Effects { issued: vec![0; self.kernel.kinds.len()], ..Effects::default() };
        for first in (0..clusters).step_by(wave as usize) {
            let run = |turn: u64| {
                let index = chosen.map_or(turn, |chosen| chosen[turn as usize]);
                if total.taken_over.contains(&index) {
                    return Effects { taken_over: total.taken_over.clone(), ..Effects::default() };
                }
                Cluster::new(self, Overlay::new(memory, usage, &total.lines), index).run()
            };
            for effects in in_parallel(first..clusters.min(first + wave), run) {
                total.counters += &effects.counters;
                total.taken_over = effects.taken_over;
                total.issued.iter_mut().zip(effects.issued).for_each(|(total, count)| *total += count);
                total.printed.append(&effects.printed);
                for (key, hazard) in effects.hazards {
                    total.hazards.entry(key).or_insert(hazard);
                }
                // A race comes first: it may be why the cluster went on to fault.
                let race = total.lines.absorb(effects.lines).err();
                let must_stop = race.is_some() || effects.stop.is_some() || usage.must_restart();
                if let Some(suspect) = &total.suspect {
                    total.stop = race
                        .filter(|race| suspect.steps.contains(&race.earlier.pc))
                        .map(|race| self.race(memory, &race).into());
                } else {
                    total.stop = race.map(|race| self.race(memory, &race).into()).or(effects.stop);
                    total.suspect = effects.suspect;
                }
                if must_stop {
                    return total;
                }
            }
            if total.suspect.is_some() {
                break;
            }
        }
        total
    }

    fn race(&self, memory: &GlobalMemory, &GridRace { address, size, earlier, later }: &GridRace) -> Fault {
        let [first, second] = [earlier, later].map(|stamp| {
            let cluster = stamp.time.into();
            let thread = stamp.thread();
            format!("{}, {}", self.name_block(cluster, thread), self.name_thread(thread, stamp.pc))
        });
        let place = memory.describe(address);
        let verb = later.verb();
        let other_verb = earlier.verb();
        let message = format!(
            "{second}: {verb} {size} bytes at {place}, in no order with {first}, which {other_verb} them"
        );
        Fault { kind: FaultKind::Race, message, location: self.kernel.location(later.pc) }
    }
}

/// The effects of `clusters` in order, at least up to the first that faults.
fn in_parallel(clusters: Range<u64>, run: impl Fn(u64) -> Effects + Sync) -> Vec<Effects> {
    // Clusters are handed out in order, so every one before a faulty one runs, and few after it.
    let next = AtomicU64::new(clusters.start);
    let work = |_| {
        let mut done = Vec::new();
        while let Some(index) =
            Some(next.fetch_add(1, Ordering::Relaxed)).filter(|index| clusters.contains(index))
        {
            let effects = run(index);
            if effects.stop.is_some() {
                next.fetch_max(clusters.end, Ordering::Relaxed);
            }
            done.push((index, effects));
        }
        done
    };
    let mut done: Vec<_> = match rayon::current_num_threads().min((clusters.end - clusters.start) as usize) {
        1 => work(0),
        workers => (0..workers).into_par_iter().flat_map_iter(work).collect(),
    };
    done.sort_unstable_by_key(|&(index, _)| index);
    done.into_iter().map(|(_, effects)| effects).collect()
}
