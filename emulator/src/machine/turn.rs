//! The interpreter's loop: one time slice of one warp. Other files add each family of instructions to [`Turn`].

use super::cluster::Cluster;
use super::flow::Path;
use super::in_flight::commit;
use super::warp::Warp;
use crate::FaultKind;
use crate::kernel::{Branch, Op, Step, Wait};
use crate::memory::{Checked, violation};
use crate::registers::{LANES, Mask, members};
use crate::simd::{self, Simd};
use crate::trace::{Effect, Gate};

/// After this many atomics, volatile reads or sleeps in one time slice, a warp may be spinning, and yields.
const POLLS_PER_TURN: u32 = 16;

/// A warp during one time slice, with the cluster that it runs in.
pub(super) struct Turn<'t, 'a> {
    pub cluster: &'t mut Cluster<'a>,
    pub warp: &'t mut Warp,
    pub steps: &'a [Step],
    pub polls: u32,
}

impl<'t, 'a> Turn<'t, 'a> {
    pub fn new(cluster: &'t mut Cluster<'a>, warp: &'t mut Warp) -> Self {
        Self { steps: &cluster.grid.kernel.steps, cluster, warp, polls: 0 }
    }

    /// Runs until the warp has made `length` steps, or cannot go on.
    pub fn take(mut self, length: u32) -> Checked {
        let end = self.cluster.counters.warp_instructions + u64::from(length);
        simd::widest!(simd => self.run_until(simd, end))
    }

    #[inline(always)]
    fn run_until(&mut self, simd: Simd, end: u64) -> Checked {
        while let Some(mut path) = self.warp.flow.next() {
            while path.lanes != 0 && !(self.steps[path.pc as usize].may_join && self.warp.flow.parks(path)) {
                let is_spinning = self.polls >= POLLS_PER_TURN;
                if is_spinning || self.cluster.counters.warp_instructions >= end {
                    self.warp.flow.make_ready(path);
                    if self.polls > 0 {
                        self.warp.flow.yield_to_others();
                    }
                    return self.serve_waiting();
                }
                let may_compute =
                    matches!(self.steps[path.pc as usize].op, Op::Compute(_) | Op::Collective(_));
                let count = if may_compute { self.compute(simd, path, end) } else { 0 };
                path = if count == 0 { self.step(simd, path)? } else { Path { pc: path.pc + count, ..path } };
            }
            let is_at_barrier = |path: &Path| matches!(self.steps[path.pc as usize].op, Op::Barrier(_));
            if !self.warp.flow.waiting.iter().all(is_at_barrier) {
                self.serve_waiting()?;
            }
        }
        Ok(())
    }

    /// Executes the steps from `path` on that only compute or shuffle, while nothing watches the registers, and counts them.
    #[inline(always)]
    fn compute(&mut self, simd: Simd, path: Path, end: u64) -> u32 {
        let is_traced = self.cluster.recorder.is_some();
        let Warp { registers, wgmma, tensor, undefined, index, .. } = &mut *self.warp;
        let steps = &self.steps[path.pc as usize..];
        if wgmma.is_busy() | wgmma.lacks_fence | tensor.is_loading() | !undefined.is_empty() | is_traced {
            return 0;
        }
        let issued = &mut self.cluster.issued[..];
        let most = (end - self.cluster.counters.warp_instructions) as usize;
        let steps = &steps[..most.min(steps.len())];
        let mut count = 0;
        let mut has_shuffled = false;
        while let Some((step, later)) = steps[count..].split_first() {
            if step.may_join && count > 0 || step.reads_unwritten(registers, path.lanes) {
                break;
            }
            match (&step.op, step.guard) {
                (Op::Compute(computation), None) => computation(registers, path.lanes),
                (Op::Compute(computation), Some(guard)) => match path.lanes & registers.mask(guard) {
                    0 => {}
                    lanes => computation(registers, lanes),
                },
                (Op::Collective(collective), None) if path.lanes == Mask::MAX => {
                    let Some(sources) = collective.sources else { break };
                    let received = simd.permute(registers.get(collective.inputs[0].slot), sources);
                    registers.set(collective.outputs[0].slot, &received, Mask::MAX);
                    has_shuffled = true;
                }
                _ => break,
            }
            issued[step.kind] += 1;
            let plain = &later[..later.len().min(step.plain_successors as usize)];
            for step in plain {
                issued[step.kind] += 1;
                if let Op::Compute(computation) = &step.op {
                    computation(registers, path.lanes);
                }
            }
            count += 1 + plain.len();
        }
        if has_shuffled {
            self.cluster.order.converge(*index);
        }
        self.cluster.counters.warp_instructions += count as u64;
        self.warp.pc = path.pc + count.saturating_sub(1) as u32;
        count as u32
    }

    /// Makes the current step the last of the time slice.
    pub fn end_slice(&mut self) {
        self.polls = POLLS_PER_TURN;
    }

    /// Executes one step, and returns the lanes that go straight on.
    #[inline(always)]
    fn step(&mut self, simd: Simd, path: Path) -> Checked<Path> {
        let step = &self.steps[path.pc as usize];
        self.warp.pc = path.pc;
        if self.cluster.is_early && step.op.reads_global_flag() {
            self.cluster.has_reached_flag = true;
            self.end_slice();
            return Ok(path);
        }
        self.cluster.counters.warp_instructions += 1;
        self.cluster.issued[step.kind] += 1;
        let lanes = match step.guard {
            Some(guard) => path.lanes & self.warp.registers.mask(guard),
            None => path.lanes,
        };
        if let Some(recorder) = &mut self.cluster.recorder {
            recorder.step(self.warp.index, path.pc, lanes != 0, &self.cluster.counters);
        }
        let next = Path { pc: path.pc + 1, ..path };
        let active = Path { lanes, ..path };
        let skipping = Path { lanes: path.lanes & !lanes, ..next };

        if self.warp.wgmma.is_busy() && lanes != 0 {
            self.check_claims(lanes)?;
        }
        if self.warp.tensor.is_loading() && lanes != 0 {
            self.follow_tensor_loads();
        }
        if self.warp.wgmma.lacks_fence && lanes != 0 {
            self.note_unfenced_step();
        }
        if self.meets_undefined(step, path.lanes) {
            self.follow_undefined(step, path.lanes, lanes)?;
        }
        match &step.op {
            _ if lanes == 0 => {}
            Op::Nothing => {}
            Op::Compute(computation) => computation(&mut self.warp.registers, lanes),
            Op::Clock(result) => {
                self.warp.registers.write(*result, &[self.cluster.counters.warp_instructions; LANES], lanes);
            }
            Op::Load(transfer) => self.load(transfer, lanes)?,
            Op::Store(transfer) => self.store(transfer, lanes)?,
            Op::Atomic(atomic) => self.atomic(atomic, lanes)?,
            Op::Fence(scope) => self.cluster.order.fence(self.warp.threads(lanes), *scope),
            Op::ProxyFence(proxies) => proxies
                .iter()
                .for_each(|&proxy| self.cluster.order.fence_proxy(self.warp.threads(lanes), proxy)),
            Op::CopyAsync(copy) => self.start_copies(copy, lanes)?,
            Op::CommitCopies => commit(&mut self.warp.copies.groups, lanes),
            Op::WaitCopies(pending) => self.wait_for_copies(*pending, lanes),
            Op::BulkCopy(copy) => self.bulk_copy(copy, lanes)?,
            Op::CommitBulk => commit(&mut self.warp.copies.bulk_groups, lanes),
            &Op::WaitBulk { pending, only_reads } => self.wait_for_bulk_groups(pending, only_reads, lanes),
            &Op::ReplaceField { map, field, index, value } => {
                self.replace_field(map, field, index, value, lanes)?
            }
            Op::Mbarrier(address, signal) => self.signal(*address, signal, lanes)?,
            &Op::Fill { address, size, alignment, byte } => {
                self.fill(address, size, alignment, byte, lanes)?
            }
            Op::TensorCore(work) => self.start_tensor_work(work, lanes)?,
            Op::CancelCluster { response, mbarrier, multicasts } => {
                self.cancel_cluster(**response, **mbarrier, *multicasts, lanes)?
            }
            &Op::ClusterArrive { releases } => self.arrive_at_cluster(releases, lanes)?,
            Op::Wait(wait) if self.wait(wait, step, lanes)? => {}
            Op::Sleep => self.polls += 1,
            Op::Matrix(matrix) if lanes == Mask::MAX => self.matrix(matrix)?,
            Op::Collective(collective) if self.is_self_contained(collective, lanes) => {
                self.exchange_within(simd, collective, active)
            }
            Op::Matrix(_) | Op::Collective(_) | Op::Barrier(_) | Op::Wait(_) => {
                if skipping.lanes != 0 {
                    self.warp.flow.expect_at(next.pc, path.lanes);
                }
                self.warp.flow.hold(active);
                return Ok(skipping);
            }
            Op::Branch(branch) => return self.branch(branch, active, skipping),
            Op::Call(call) => return self.call(call, active, skipping),
            Op::Return => return self.return_from_routine(active).map(|()| skipping),
            Op::Exit => {
                self.warp.flow.live &= !lanes;
                return Ok(skipping);
            }
            Op::Trap => return violation(FaultKind::Trap, active.first_lane(), "the kernel trapped".into()),
            Op::Print(print) => self.print(print, lanes)?,
            Op::FailAssertion(assertion) => return self.fail_assertion(assertion, active.first_lane()),
            Op::Lacking(reason) => return self.cluster.give_up(path.pc, reason),
        }
        Ok(next)
    }

    fn arrive_at_cluster(&mut self, releases: bool, lanes: Mask) -> Checked<()> {
        let (warp, lane) = (self.warp.index, lanes.trailing_zeros() as usize);
        if !self.cluster.peers.may_arrive(self.warp, &self.cluster.order, lanes) {
            let detail = "arrives at the cluster's barrier again, before it has waited for the last phase";
            return violation(FaultKind::Trap, lane, detail.into());
        }
        let stamp = self.access(Default::default()).by(lane).stamp;
        let cluster = &mut *self.cluster;
        cluster.record(|own| own.note(warp, Effect::Arrive(Gate::Cluster { phase: own.cluster_phases + 1 })));
        cluster.tensor.release(&mut cluster.order, warp, cluster.peers.arriving());
        if !releases {
            cluster.mbarriers.excuse_waits_before(warp, &cluster.order);
        }
        cluster.peers.arrive(self.warp, &mut cluster.order, releases, lanes, stamp);
        Ok(())
    }

    /// Says whether the wait is over. If not, the step will run again, and counts only then.
    fn wait(&mut self, wait: &Wait, step: &Step, lanes: Mask) -> Checked<bool> {
        let is_over = match *wait {
            Wait::Mbarrier { address, phase, result } => {
                self.wait_for_phase(address, phase, result, lanes)?
            }
            Wait::Wgmma(pending) => self.wait_for_wgmma(pending),
            Wait::TensorMemory(ref allocation) => self.allocate_or_free(allocation, lanes)?,
            Wait::Cluster => {
                let stamp = self.access(Default::default()).by(lanes.trailing_zeros() as usize).stamp;
                self.cluster.peers.wait(self.warp, &mut self.cluster.order, lanes, stamp)
            }
        };
        let warp = self.warp.index;
        self.cluster.record(|recorder| match wait {
            _ if !is_over => recorder.retry(warp),
            Wait::Cluster => {
                recorder.note(warp, Effect::Await(Gate::Cluster { phase: recorder.cluster_phases }))
            }
            _ => {}
        });
        self.cluster.counters.warp_instructions -= u64::from(!is_over);
        self.cluster.issued[step.kind] -= u64::from(!is_over);
        Ok(is_over)
    }

    #[inline]
    fn branch(&mut self, branch: &Branch, taken: Path, skipping: Path) -> Checked<Path> {
        if branch.index.is_none() && skipping.lanes == 0 {
            return Ok(Path { pc: branch.targets[0], ..taken });
        }
        if let Some(join) = branch.join {
            self.warp.flow.expect_at(join, taken.lanes | skipping.lanes);
        }
        let Some(index) = branch.index else {
            self.warp.flow.make_ready(Path { pc: branch.targets[0], ..taken });
            return Ok(skipping);
        };
        for lane in members(taken.lanes) {
            let index = self.warp.registers.get(index)[lane];
            let Some(&pc) = branch.targets.get(index as usize) else {
                return violation(FaultKind::Trap, lane, format!("there is no branch target {index}"));
            };
            self.warp.flow.make_ready(Path { pc, lanes: 1 << lane });
        }
        Ok(skipping)
    }

    /// Executes each blocked instruction whose threads have all arrived or exited.
    fn serve_waiting(&mut self) -> Checked {
        let mut index = 0;
        while let Some(&path) = self.warp.flow.waiting.get(index) {
            self.warp.pc = path.pc;
            let served = match &self.steps[path.pc as usize].op {
                Op::Collective(collective) => self.serve_collective(collective, path)?,
                Op::Matrix(_) if path.lanes != self.warp.flow.live => 0,
                Op::Matrix(matrix) if path.lanes == Mask::MAX => self.matrix(matrix).map(|()| path.lanes)?,
                Op::Matrix(_) => {
                    let detail = format!("needs all 32 lanes, but only {:#010x} are left", path.lanes);
                    return violation(FaultKind::Trap, path.first_lane(), detail);
                }
                _ => 0,
            };
            self.warp.flow.resume(served);
            index = if served == 0 { index + 1 } else { 0 };
        }
        Ok(())
    }
}
