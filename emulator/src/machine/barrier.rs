//! A block's sixteen barriers. A warp arrives once all of its threads have arrived or exited.

use super::recorder::Recorder;
use super::warp::Warp;
use crate::FaultKind;
use crate::kernel::{Barrier, Op, Pc, Reduction, Step};
use crate::memory::{Checked, Order, Threads, VectorClock, violation};
use crate::registers::{LANES, lanes_where, members};
use crate::trace::{Effect, Gate};

const BARRIERS: usize = 16;

/// One use of a barrier, from the first arrival to the last.
#[derive(Default)]
struct Phase {
    /// How many came before it.
    number: u32,
    /// The warps that it needs, or `None` for all that have not exited.
    expected: Option<u32>,
    arrivals: u32,
    /// The warps that wait for it, one bit each.
    waiting: u32,
    clock: VectorClock,
    threads: u32,
    true_votes: u32,
}

pub(super) struct Barriers<'a> {
    steps: &'a [Step],
    /// As far as the highest that has been used.
    phases: Vec<Phase>,
    first_warp: usize,
    /// The barriers that have arrivals, one bit each.
    in_use: u32,
    /// The warps that have exited, likewise.
    exited: u32,
}

impl<'a> Barriers<'a> {
    pub fn new(steps: &'a [Step], first_warp: usize) -> Self {
        Self { steps, first_warp, in_use: 0, exited: 0, phases: Default::default() }
    }

    fn at(&self, pc: Pc) -> Option<&'a Barrier> {
        match &self.steps[pc as usize].op {
            Op::Barrier(barrier) => Some(barrier),
            _ => None,
        }
    }

    pub fn have_all_exited(&self, warps: usize) -> bool {
        self.exited.count_ones() as usize == warps
    }

    /// Registers the warp's arrival, if its time slice has left all of its lanes at one barrier, or its exit.
    pub fn arrive(&mut self, warp: &mut Warp, order: &mut Order, recorder: Option<&mut Recorder>) -> Checked {
        self.exited |= u32::from(warp.flow.live == 0) << (warp.index - self.first_warp);
        let Some(&first) = warp.flow.waiting.first() else { return Ok(()) };
        let Some(barrier) = self.at(first.pc) else { return Ok(()) };
        let lane = first.first_lane();
        let id = warp.registers.get(barrier.id)[lane];
        let mut arrived = 0;
        let mut true_votes = 0;
        for path in &warp.flow.waiting {
            if let Some(other) = self.at(path.pc)
                && let ids = warp.registers.get(other.id)
                && if other.is_id_literal {
                    ids[0] == id
                } else {
                    path.lanes & lanes_where(|lane| ids[lane] != id) == 0
                }
            {
                arrived |= path.lanes;
                true_votes |=
                    other.vote.as_ref().map_or(0, |vote| warp.registers.mask(vote.predicate) & path.lanes);
            }
        }
        if arrived != warp.flow.live {
            return Ok(());
        }

        warp.pc = first.pc;
        let misuse = |detail| violation(FaultKind::Trap, lane, detail);
        if (self.phases.len()..BARRIERS).contains(&(id as usize)) {
            self.phases.resize_with(id as usize + 1, Phase::default);
        }
        let Some(phase) = self.phases.get_mut(id as usize) else {
            return misuse(format!("there is no barrier {id}"));
        };
        let threads = barrier.threads.map(|slot| warp.registers.get(slot)[lane]);
        if let Some(threads) =
            threads.filter(|threads| *threads == 0 || !threads.is_multiple_of(LANES as u32))
        {
            return misuse(format!(
                "a barrier's thread count must be a positive multiple of 32, not {threads}"
            ));
        }
        let expected = threads.map(|threads| threads / LANES as u32);
        if phase.arrivals > 0 && expected.zip(phase.expected).is_some_and(|(own, earlier)| own != earlier) {
            return misuse(format!("barrier {id} is in use with another thread count"));
        }
        phase.expected = expected;
        phase.arrivals += 1;
        self.in_use |= 1 << id;
        if let Some(recorder) = recorder {
            let gate =
                Gate::Barrier { first_warp: self.first_warp as u16, id: id as u8, phase: phase.number };
            recorder.note(warp.index, Effect::Arrive(gate));
            if barrier.waits {
                recorder.note(warp.index, Effect::Await(gate));
            }
        }
        order.gather(warp.index);
        order.release(Threads::all(warp.index), &mut phase.clock);
        phase.threads += arrived.count_ones();
        phase.true_votes += true_votes.count_ones();
        if barrier.waits {
            phase.waiting |= 1 << (warp.index - self.first_warp);
        } else {
            warp.flow.resume(arrived);
        }
        Ok(())
    }

    /// Ends each phase that has all of its arrivals. `warps` are the block's.
    pub fn release(&mut self, warps: &mut [Warp], order: &mut Order) {
        let exited = self.exited;
        for id in members(self.in_use) {
            let phase = &self.phases[id];
            let expected = phase.expected.unwrap_or(warps.len() as u32 - exited.count_ones());
            if phase.arrivals < expected {
                continue;
            }
            self.in_use &= !(1 << id);
            let mut phase = std::mem::take(&mut self.phases[id]);
            if phase.expected.is_none() {
                members(exited)
                    .for_each(|warp| order.release(Threads::all(self.first_warp + warp), &mut phase.clock));
            }
            for index in members(phase.waiting) {
                order.acquire(Threads::all(self.first_warp + index), &phase.clock);
                self.wake(&mut warps[index], &phase);
            }
            phase.clock.clear();
            self.phases[id].clock = phase.clock;
            self.phases[id].number = phase.number + 1;
        }
    }

    fn wake(&self, warp: &mut Warp, phase: &Phase) {
        for path in &warp.flow.waiting {
            if let Some(vote) = self.at(path.pc).and_then(|barrier| barrier.vote.as_ref()) {
                let result = match vote.reduction {
                    Reduction::And => (phase.true_votes == phase.threads).into(),
                    Reduction::Or => (phase.true_votes > 0).into(),
                    _ => phase.true_votes.into(),
                };
                warp.registers.write(vote.result, &[result; LANES], path.lanes);
            }
        }
        warp.flow.resume(warp.flow.live);
    }
}
