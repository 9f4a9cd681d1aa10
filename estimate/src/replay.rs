//! Replays traced clusters on one SM, or on as many as a cluster has blocks.
//!
//! PTX is not in the order in which ptxas will schedule it. So between two instructions that order a warp, such as a
//! loop's branch or a barrier, each starts as soon as its operands and its units allow. The warp whose next such
//! stretch is the earliest goes first.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, VecDeque};

use dsconform_emulator::trace::{Effect, Gate, Trace, Traffic, WarpTrace};

use crate::Resource;
use crate::cost::{Cost, Kind, Queue};
use crate::pipe::Pipe;
use crate::speeds::{
    BARRIER, BLOCK_START, BRANCH, SCHEDULERS, SECTOR_BYTES, Speeds, TENSOR_DRAIN, TMA, WAVEFRONT_BYTES,
};

const UNITS: usize = Resource::UNITS.len();
/// The most groups that a wait can leave pending in practice.
const KEPT_GROUPS: usize = 64;

pub(crate) struct Replayed {
    pub cycles: f64,
    /// By unit and instruction, the cycles for which it kept the unit busy.
    pub loads: [Vec<f64>; UNITS],
    /// By instruction, the cycles that warps waited at it.
    pub stalls: Vec<f64>,
}

/// When a warp's asynchronous work of one kind is complete.
#[derive(Default)]
struct Groups {
    all: f64,
    committed: VecDeque<f64>,
}

#[derive(Default)]
struct Warp<'t> {
    trace: Option<&'t WarpTrace>,
    /// Its next step, and its next effect.
    position: usize,
    effect: usize,
    /// No later instruction starts before this.
    clock: f64,
    /// The start of the instruction that starts last, and that instruction.
    latest: (f64, usize),
    /// When each register has its value.
    ready: Vec<f64>,
    /// By space, the start of its latest store.
    stores: [f64; 2],
    /// The end of all of its stores.
    stored: f64,
    queues: [Groups; 3],
    /// The gates at which its last step waits.
    awaited: Vec<Gate>,
}

#[derive(Default)]
struct GateState {
    missing: u32,
    opens: f64,
    waiting: Vec<usize>,
}

/// The place of one resident cluster.
#[derive(Default)]
struct Slot {
    gates: HashMap<Gate, GateState>,
    live_warps: usize,
    end: f64,
}

struct Replay<'t> {
    trace: &'t Trace,
    costs: &'t [Cost],
    speeds: Speeds,
    /// By SM, scheduler and unit. Scheduler 0 has the units that all share.
    pipes: Vec<[[Pipe; UNITS]; SCHEDULERS]>,
    slots: Vec<Slot>,
    /// Slot after slot.
    warps: Vec<Warp<'t>>,
    /// Each with the bits of its clock, which order as the clock does.
    runnable: BinaryHeap<Reverse<(u64, usize)>>,
    /// The clock of the running warp when its turn began.
    now: f64,
    result: Replayed,
}

/// A step in progress.
#[derive(Clone, Copy)]
struct Issue {
    instruction: usize,
    multiprocessor: usize,
    scheduler: usize,
}

/// Runs the traced clusters of `sequence` in order, `resident` at a time.
pub(crate) fn replay(
    trace: &Trace,
    costs: &[Cost],
    speeds: Speeds,
    sequence: &[usize],
    resident: usize,
) -> Replayed {
    let zeros = || vec![0.0; costs.len()];
    let slots = resident.min(sequence.len());
    let mut replay = Replay {
        trace,
        costs,
        speeds,
        pipes: vec![Default::default(); trace.blocks_per_cluster],
        slots: (0..slots).map(|_| Slot::default()).collect(),
        warps: (0..slots * trace.blocks_per_cluster * trace.warps_per_block)
            .map(|_| Warp::default())
            .collect(),
        runnable: BinaryHeap::new(),
        now: 0.0,
        result: Replayed { cycles: 0.0, loads: std::array::from_fn(|_| zeros()), stalls: zeros() },
    };
    let used = trace.instructions.iter().flat_map(|own| own.reads.iter().chain(&own.writes));
    let registers = used.max().map_or(0, |&last| last as usize + 1);
    let mut waiting = sequence.iter();
    for (slot, &cluster) in (0..slots).zip(&mut waiting) {
        replay.start(slot, cluster, registers, 0.0);
    }
    while let Some(Reverse((clock, warp))) = replay.runnable.pop() {
        replay.now = f64::from_bits(clock);
        if let Some(slot) = replay.run(warp)
            && let Some(&cluster) = waiting.next()
        {
            replay.start(slot, cluster, registers, replay.slots[slot].end + BLOCK_START);
        }
    }
    replay.result
}

impl Replay<'_> {
    fn warps_per_cluster(&self) -> usize {
        self.trace.blocks_per_cluster * self.trace.warps_per_block
    }

    fn make_runnable(&mut self, warp: usize, clock: f64) {
        self.runnable.push(Reverse((clock.max(self.now).to_bits(), warp)));
    }

    fn start(&mut self, slot: usize, cluster: usize, registers: usize, clock: f64) {
        let traces = &self.trace.traced[cluster].warps;
        self.slots[slot] = Slot { live_warps: traces.len(), ..Slot::default() };
        for (index, trace) in (slot * traces.len()..).zip(traces) {
            for (_, effect) in &trace.effects {
                if let Effect::Arrive(gate) = *effect {
                    self.slots[slot].gates.entry(gate).or_default().missing += 1;
                }
            }
            self.warps[index] =
                Warp { trace: Some(trace), clock, ready: vec![0.0; registers], ..Warp::default() };
            self.make_runnable(index, clock);
        }
    }

    /// Runs one stretch of a warp, and returns its slot if that has become free.
    fn run(&mut self, index: usize) -> Option<usize> {
        let mut warp = std::mem::take(&mut self.warps[index]);
        let slot = index / self.warps_per_cluster();
        let has_ended = self.pass_gates(&mut warp, index) && self.run_stretch(&mut warp, index);
        let end = warp.clock.max(warp.latest.0);
        self.warps[index] = warp;
        let slot_state = &mut self.slots[slot];
        slot_state.live_warps -= usize::from(has_ended);
        slot_state.end = slot_state.end.max(end);
        self.result.cycles = self.result.cycles.max(end);
        (has_ended && slot_state.live_warps == 0).then_some(slot)
    }

    fn wait_until(&mut self, warp: &mut Warp, time: f64, instruction: usize) {
        self.result.stalls[instruction] += (time - warp.clock).max(0.0);
        warp.clock = warp.clock.max(time);
    }

    /// Whether the warp can go on now. If not, it becomes runnable when it can.
    fn pass_gates(&mut self, warp: &mut Warp, index: usize) -> bool {
        let slot = index / self.warps_per_cluster();
        let Some(gate) = warp.awaited.pop() else { return true };
        let state = self.slots[slot].gates.entry(gate).or_default();
        if state.missing > 0 {
            state.waiting.push(index);
            warp.awaited.push(gate);
            return false;
        }
        let opens = state.opens + BARRIER;
        self.wait_until(warp, opens, warp.latest.1);
        self.make_runnable(index, warp.clock);
        false
    }

    fn arrive(&mut self, slot: usize, gate: Gate, time: f64) {
        let state = self.slots[slot].gates.entry(gate).or_default();
        state.missing -= 1;
        state.opens = state.opens.max(time);
        if state.missing == 0 {
            let opens = state.opens;
            std::mem::take(&mut state.waiting).into_iter().for_each(|warp| self.make_runnable(warp, opens));
        }
    }

    /// Whether the warp has ended.
    fn run_stretch(&mut self, warp: &mut Warp, index: usize) -> bool {
        let (slot, within) = (index / self.warps_per_cluster(), index % self.warps_per_cluster());
        let per_block = self.trace.warps_per_block;
        let multiprocessor = within / per_block;
        let scheduler = (slot * per_block + within % per_block) % SCHEDULERS;
        let Some(trace) = warp.trace else { return true };
        while let Some(step) = trace.steps.get(warp.position) {
            let effects = &trace.effects[warp.effect..];
            let effects =
                &effects[..effects.iter().take_while(|own| own.0 as usize == warp.position).count()];
            warp.position += 1;
            warp.effect += effects.len();
            let issue = Issue { instruction: step.instruction(), multiprocessor, scheduler };
            let is_ordering = self.step(warp, slot, issue, step.is_active(), effects);
            if is_ordering || !warp.awaited.is_empty() {
                self.make_runnable(index, warp.clock);
                return false;
            }
        }
        true
    }

    /// Occupies a unit from `start` on, and returns when it is free again.
    fn occupy(&mut self, issue: Issue, unit: Resource, start: f64, cycles: f64) -> f64 {
        if cycles <= 0.0 {
            return start;
        }
        let scheduler = if unit.is_per_scheduler() { issue.scheduler } else { 0 };
        self.result.loads[unit as usize][issue.instruction] += cycles;
        let end = self.pipes[issue.multiprocessor][scheduler][unit as usize].reserve(start, cycles, self.now);
        self.result.cycles = self.result.cycles.max(end);
        end
    }

    /// When an access to global memory is complete.
    fn access(&mut self, issue: Issue, start: f64, traffic: Traffic, writes: bool) -> f64 {
        let Speeds { rates, l2_sector, memory_sector, first_read } = self.speeds;
        let cost = &self.costs[issue.instruction];
        let is_bulk = cost.kind == Kind::Start(Queue::BulkCopies);
        let [sectors, lines, new] = [traffic.sectors, traffic.lines, traffic.new_sectors].map(f64::from);
        let missed = if cost.uses_l1 && !writes { f64::from(traffic.stale_sectors) } else { sectors };
        let passes = (sectors * SECTOR_BYTES / WAVEFRONT_BYTES).max(if is_bulk { 0.0 } else { lines });
        let looked_up = self.occupy(issue, Resource::SharedMemory, start, passes);
        let from_l2 = self.occupy(issue, Resource::L2, start, missed * l2_sector);
        let from_memory =
            self.occupy(issue, Resource::Memory, start, new * memory_sector[usize::from(writes)]);
        let latency = match () {
            () if new > 0.0 && !writes => first_read,
            () => f64::from(rates.load_cycles[usize::from(missed > 0.0)]),
        };
        looked_up.max(from_l2).max(from_memory) + latency + if is_bulk { TMA } else { 0.0 }
    }

    /// When a product is complete. Those of one queue run in order.
    fn multiply(&mut self, issue: Issue, start: f64, flops: u64, queue_end: f64) -> f64 {
        let Cost { kind, product, latency, .. } = self.costs[issue.instruction];
        let is_asynchronous = kind != Kind::Plain;
        let start = if is_asynchronous { start.max(queue_end) } else { start };
        let cycles = self.speeds.tensor_cycles(flops as f64 * product.slowness, is_asynchronous);
        let fed = self.occupy(issue, Resource::SharedMemory, start, product.shared_bytes / WAVEFRONT_BYTES);
        let cores = product.multiprocessors * SCHEDULERS;
        let mut end = self.occupy(issue, Resource::TensorCores, start, if cores == 0 { cycles } else { 0.0 });
        for core in 0..cores {
            let multiprocessor = (issue.multiprocessor ^ (core / SCHEDULERS)) % self.pipes.len();
            let own = Issue { multiprocessor, scheduler: core % SCHEDULERS, ..issue };
            end = end.max(self.occupy(own, Resource::TensorCores, start, cycles / cores as f64));
        }
        end.max(fed) + latency
    }

    /// Replays one step, and says whether it orders the warp.
    fn step(
        &mut self,
        warp: &mut Warp,
        slot: usize,
        issue: Issue,
        is_active: bool,
        effects: &[(u32, Effect)],
    ) -> bool {
        let instruction = &self.trace.instructions[issue.instruction];
        let cost = self.costs[issue.instruction];
        let operands = instruction.reads.iter().map(|&own| warp.ready[own as usize]).fold(0.0, f64::max);
        let kind = if is_active || instruction.target.is_some() { cost.kind } else { Kind::Plain };
        if cost.issues == 0.0 && effects.is_empty() {
            instruction.writes.iter().for_each(|&own| warp.ready[own as usize] = operands);
            return false;
        }
        let after = match kind {
            Kind::Plain => 0.0,
            Kind::Load(space) | Kind::Store(space) => warp.stores[space as usize],
            Kind::Start(_) => warp.stores[0].max(warp.stores[1]),
            _ => warp.latest.0,
        };
        let wanted = warp.clock.max(operands).max(after);
        let mut start = self.occupy(issue, Resource::Issue, wanted, cost.issues) - cost.issues;
        if let Some((unit, cycles)) = cost.unit.filter(|_| is_active) {
            start = self.occupy(issue, unit, start, cycles) - cycles;
        }
        warp.clock += cost.issues;
        let cause = warp.latest.1;
        if start >= warp.latest.0 && after < start {
            warp.latest.1 = issue.instruction;
        }
        warp.latest.0 = warp.latest.0.max(start);

        let mut end = start + cost.latency;
        for &(_, effect) in effects {
            end = end.max(match effect {
                Effect::Shared(passes) => {
                    self.occupy(issue, Resource::SharedMemory, start, passes.into()) + cost.latency
                }
                Effect::Read(traffic) => self.access(issue, start, traffic, false),
                Effect::Write(traffic) => self.access(issue, start, traffic, true),
                Effect::Flops(flops) => {
                    self.multiply(issue, start, flops, warp.queues[Queue::Tensor as usize].all)
                }
                Effect::Arrive(_) | Effect::Await(_) => end,
            });
        }
        for &register in instruction.writes.iter().filter(|_| is_active) {
            warp.ready[register as usize] = end;
        }
        let drain = |queue| if queue == Queue::Tensor { TENSOR_DRAIN } else { 0.0 };
        let mut resumes = None;
        match kind {
            Kind::Plain | Kind::Load(_) => {}
            Kind::Store(space) => (warp.stores[space as usize], warp.stored) = (start, warp.stored.max(end)),
            Kind::Ordering => resumes = Some(start + if instruction.target.is_some() { BRANCH } else { 0.0 }),
            Kind::Fence => resumes = Some(start.max(warp.stored)),
            Kind::Start(queue) => warp.queues[queue as usize].all = end.max(warp.queues[queue as usize].all),
            Kind::Commit(queue) => {
                let groups = &mut warp.queues[queue as usize];
                groups.committed.truncate(KEPT_GROUPS);
                groups.committed.push_front(groups.all);
            }
            Kind::Wait(queue, pending) => {
                let groups = &warp.queues[queue as usize];
                let complete = pending.map_or(Some(&groups.all), |pending| groups.committed.get(pending));
                resumes = Some(start.max(complete.map_or(0.0, |own| own + drain(queue))));
            }
            Kind::ArriveAfter(queue) => end = end.max(warp.queues[queue as usize].all + drain(queue)),
        }
        if let Some(time) = resumes {
            self.wait_until(warp, after, cause);
            self.wait_until(warp, time, issue.instruction);
            warp.latest.1 = issue.instruction;
        }
        for &(_, effect) in effects {
            match effect {
                Effect::Arrive(gate) => self.arrive(slot, gate, end),
                Effect::Await(gate) => warp.awaited.push(gate),
                _ => {}
            }
        }
        resumes.is_some()
    }
}
