//! Runs a grid's clusters, and merges what they did in a fixed order, however the host schedules them.
//!
//! The clusters of a wave run side by side until they end, or would first look at a flag in global memory. From there
//! on they run one at a time. One that keeps finding the same values waits, while later ones start as far as the GPU has
//! room for them.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::prelude::*;

use super::cluster::{Cluster, UninitializedRead};
use super::grid::Grid;
use super::racy_loads::RacyLoads;
use super::schedule::{Ending, Progress, Running, Stretch};
use crate::kernel::Pc;
use crate::memory::{GlobalMemory, GridRace, Lines, Overlay, Usage};
use crate::printing::Printed;
use crate::tracing::Recordings;
use crate::{Counters, Fault, FaultKind, Hazard, HazardKind, LaunchError};

/// How many clusters run side by side before their effects are merged.
const WAVE: usize = 256;
/// The same for clusters that will pause, and keep their shared memory and registers meanwhile.
const PAUSING_WAVE: usize = 32;

/// What all clusters so far did, up to the first fault.
#[derive(Default)]
pub(super) struct Effects {
    /// Running clusters share it.
    pub lines: Arc<Lines>,
    /// All but `instructions`, which stay a plain list by kind until the end.
    pub counters: Counters,
    pub issued: Vec<u64>,
    pub suspect: Option<UninitializedRead>,
    /// A fault, or a call that the emulator lacks.
    pub stop: Option<LaunchError>,
    pub hazards: BTreeMap<(Pc, HazardKind), Hazard>,
    pub printed: Printed,
    /// By cluster.
    pub racy_loads: HashMap<u64, RacyLoads>,
    pub recorded: Recordings,
}

/// One attempt at a launch.
pub(super) struct Dispatch<'a> {
    grid: &'a Grid<'a>,
    memory: &'a GlobalMemory,
    usage: &'a Usage,
    /// What an earlier attempt has found.
    racy_loads: &'a HashMap<u64, RacyLoads>,
    total: Effects,
    waiting: VecDeque<Box<Running<'a>>>,
    /// The steps at which clusters have waited, since none last did.
    waits: BTreeSet<Pc>,
    /// The warp instructions since any cluster ended or found something new.
    idle_steps: u64,
    /// The later clusters that the latest one has cancelled, and whose work it has done.
    taken_over: Range<u64>,
    has_stopped: bool,
}

impl<'a> Dispatch<'a> {
    pub fn new(
        grid: &'a Grid<'a>,
        memory: &'a GlobalMemory,
        usage: &'a Usage,
        racy_loads: &'a HashMap<u64, RacyLoads>,
    ) -> Self {
        let total = Effects { issued: vec![0; grid.kernel.kinds.len()], ..Effects::default() };
        let waiting = VecDeque::new();
        Self {
            grid,
            memory,
            usage,
            racy_loads,
            total,
            waiting,
            waits: BTreeSet::new(),
            idle_steps: 0,
            taken_over: 0..0,
            has_stopped: false,
        }
    }

    /// Runs the `chosen` clusters, or all.
    pub fn run(mut self, chosen: Option<&[u64]>) -> Effects {
        let Self { grid, memory, usage, racy_loads, .. } = self;
        let count = chosen.map_or(grid.clusters(), |chosen| chosen.len() as u64);
        let wave = match grid.kernel {
            _ if grid.offers_work => 1,
            kernel if kernel.blocks_communicate => PAUSING_WAVE,
            _ => WAVE,
        };
        for first in (0..count).step_by(wave) {
            let turns = first..count.min(first + wave as u64);
            let indices = turns.map(|turn| chosen.map_or(turn, |chosen| chosen[turn as usize]));
            let indices = Vec::from_iter(indices.filter(|index| !self.taken_over.contains(index)));
            let lines = &self.total.lines;
            let start = |index: u64| {
                let cluster = Cluster::new(grid, Overlay::new(memory, usage), index, racy_loads.get(&index));
                Box::new(Running::new(cluster)).run(lines.clone())
            };
            let stretches = in_parallel(&indices, start);
            let lines = Arc::get_mut(&mut self.total.lines).expect("no cluster is running");
            lines.reserve_for(stretches.iter().map(|stretch| &stretch.segment));
            for stretch in stretches {
                self.settle(stretch);
                self.serve_waiting(grid.resident_clusters() - 1);
                if self.has_stopped {
                    return self.total;
                }
            }
            if self.total.suspect.is_some() {
                break;
            }
        }
        self.serve_waiting(0);
        self.total
    }

    /// Runs the waiting clusters in turn, until only `room` of them are left.
    fn serve_waiting(&mut self, room: usize) {
        while self.waiting.len() > room
            && !self.has_stopped
            && let Some(mut running) = self.waiting.pop_front()
        {
            if self.idle_steps > self.grid.options.step_limit {
                running.run_out_of_steps();
            }
            self.resume(running);
        }
    }

    fn resume(&mut self, running: Box<Running<'a>>) {
        if self.waiting.is_empty() {
            self.waits.clear();
        }
        self.settle(running.resume(self.total.lines.clone(), &self.waits));
    }

    /// Merges a stretch, and runs its cluster on until it ends or waits.
    fn settle(&mut self, Stretch { segment, reductions, progress }: Stretch<'a>) {
        let lines = Arc::get_mut(&mut self.total.lines).expect("no cluster is running");
        // A race comes first: it may be why the cluster went on to fault.
        let race = match lines.absorb(segment) {
            Ok(stale) => {
                reductions.iter().for_each(|own| own.repeat(self.grid.kernel, lines, &stale));
                None
            }
            Err(race) => Some(race),
        };
        self.has_stopped |= race.is_some() || self.usage.must_restart();
        let is_relevant = |race: &GridRace| {
            self.total.suspect.as_ref().is_none_or(|suspect| suspect.steps.contains(&race.earlier.pc))
        };
        self.total.stop = race.filter(is_relevant).map(|race| self.describe(&race).into());
        match progress {
            Progress::Ended(ending) => self.add(*ending),
            _ if self.has_stopped => {}
            Progress::Early(running) => self.resume(running),
            Progress::Waiting { running, idle_steps } => {
                self.idle_steps = idle_steps.map_or(0, |steps| self.idle_steps + steps);
                self.waits.extend(running.waits_at());
                self.waiting.push_back(running);
            }
        }
    }

    fn add(&mut self, ending: Ending) {
        let total = &mut self.total;
        total.counters += &ending.counters;
        if !self.grid.traced.is_empty() {
            total.recorded.ran.push((ending.index, ending.counters.warp_instructions));
            total.recorded.recorders.extend(ending.recorder.map(|recorder| *recorder));
        }
        total.issued.iter_mut().zip(ending.issued).for_each(|(total, count)| *total += count);
        total.printed.append(&ending.printed);
        for (key, hazard) in ending.hazards {
            total.hazards.entry(key).or_insert(hazard);
        }
        total.racy_loads.extend(Some((ending.index, ending.racy_loads)).filter(|own| !own.1.is_empty()));
        self.taken_over = ending.index + 1..ending.index + 1 + ending.taken_over;
        self.idle_steps = 0;
        self.has_stopped |= ending.stop.is_some();
        if total.suspect.is_none() {
            total.stop = total.stop.take().or(ending.stop);
            total.suspect = ending.suspect;
        }
        // Those that wait for a cluster which has stopped searching would wait for ever.
        self.has_stopped |= total.suspect.is_some() && !self.waiting.is_empty();
    }

    fn describe(&self, &GridRace { address, size, earlier, later }: &GridRace) -> Fault {
        let grid = self.grid;
        let [first, second] = [earlier, later].map(|stamp| {
            let thread = stamp.thread();
            format!(
                "{}, {}",
                grid.name_block(stamp.origin.into(), thread),
                grid.name_thread(thread, stamp.pc)
            )
        });
        let place = self.memory.describe(address);
        let verb = later.verb();
        let other_verb = earlier.verb();
        let message = format!(
            "{second}: {verb} {size} bytes at {place}, in no order with {first}, which {other_verb} them"
        );
        Fault { kind: FaultKind::Race, message, location: grid.kernel.location(later.pc) }
    }
}

/// The first stretch of each of `clusters` in order, at least up to the first that faults.
fn in_parallel<'a>(clusters: &[u64], start: impl Fn(u64) -> Stretch<'a> + Sync) -> Vec<Stretch<'a>> {
    // Clusters are handed out in order, so every one before a faulty one runs, and few after it.
    let next = AtomicUsize::new(0);
    let work = |_| {
        let mut done = Vec::new();
        while let Some(&index) = clusters.get(next.fetch_add(1, Ordering::Relaxed)) {
            let stretch = start(index);
            if matches!(&stretch.progress, Progress::Ended(ending) if ending.stop.is_some()) {
                next.fetch_max(clusters.len(), Ordering::Relaxed);
            }
            done.push((index, stretch));
        }
        done
    };
    let mut done: Vec<_> = match rayon::current_num_threads().min(clusters.len()) {
        0 | 1 => work(0),
        workers => (0..workers).into_par_iter().flat_map_iter(work).collect(),
    };
    done.sort_unstable_by_key(|&(index, _)| index);
    done.into_iter().map(|(_, stretch)| stretch).collect()
}
