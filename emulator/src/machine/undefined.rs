//! Follows undefined values through the registers, until they are dropped or used.
//!
//! nvcc turns `if (warp < count) sum += tile[warp]`, as in CUB's reductions, into a load that always runs and a `selp`,
//! and pipelined kernels load a whole stage before they test which of its rows exist. DeepGEMM gives `wgmma` a tile of
//! fewer than its 64 rows, and drops the results of the warps whose rows lie past it. Compilers leave a register
//! unwritten wherever its value does not matter.

use super::targets::Targets;
use super::turn::Turn;
use super::warp::{Cause, Undefined};
use crate::FaultKind;
use crate::kernel::{Dependence, Exchange, Matrix, Op, Semantics, Step, Transfer, shuffle};
use crate::memory::{Access, Checked, Stamp, Violation};
use crate::registers::{Mask, Slot, each, lanes_where, members};
use crate::simd::Simd;
use crate::syntax::Space;

/// What a step does with an undefined operand.
enum Fate {
    Dropped,
    /// Its results are undefined in these lanes.
    HandedOn(Mask),
    Used,
}

impl Turn<'_, '_> {
    /// Whether the step reads an undefined register in these `lanes`, or writes one.
    #[inline(always)]
    pub fn meets_undefined(&self, step: &Step, lanes: Mask) -> bool {
        let meets_followed = || {
            let operands = &self.cluster.grid.kernel.operands[self.warp.pc as usize];
            let guard = step.guard.map(|guard| guard.slot);
            guard
                .iter()
                .chain(&operands.read)
                .chain(&operands.written)
                .any(|&slot| self.warp.undefined.get(slot).is_some())
        };
        step.reads_unwritten(&self.warp.registers, lanes)
            || (!self.warp.undefined.is_empty() && meets_followed())
    }

    /// Notes the elements of a load that nothing had written, or that race with a write.
    #[cold]
    pub fn note_undefined(&mut self, load: &Transfer, targets: &Targets, access: Access, lanes: Mask) {
        let has_unwritten = std::mem::take(&mut self.cluster.has_loaded_undefined);
        for (index, value) in load.values.iter().enumerate() {
            let size = value.element.bytes() as usize;
            for lane in members(lanes) {
                let address = targets.address(lane) + (index * size) as u64;
                let read = access.by(lane).stamp;
                let space = targets.space_of(lane);
                let racing =
                    self.cluster.known_racy.and_then(|all| all.find(&read, address..address + size as u64));
                let place = || format!("reads {size} bytes at {}", self.cluster.describe(space, address));
                let found = match (racing, space) {
                    (Some(write), _) => {
                        let detail =
                            format!("{}, and uses them, with no barrier between that and the write", place());
                        let conflicting = Some((write.thread(), write.pc));
                        Some((Cause::Race, Violation { kind: FaultKind::Race, lane, detail, conflicting }))
                    }
                    (None, Space::Shared) if has_unwritten => {
                        let access =
                            Access { stamp: Stamp { flags: read.flags & !Stamp::DROPS, ..read }, ..access };
                        let bytes = &mut [0; 16][..size];
                        let found = self
                            .cluster
                            .shared
                            .read::<false>(&self.cluster.order, &access, address, bytes)
                            .err();
                        found
                            .filter(|own| own.kind == FaultKind::Uninitialized)
                            .map(|own| (Cause::Memory, *own))
                    }
                    (None, Space::Local) if !self.warp.written_local(lane, address, size).contains(&true) => {
                        Some((
                            Cause::Compiler,
                            unwritten(lane, format!("{}, which nothing has written", place())),
                        ))
                    }
                    _ => None,
                };
                if let Some((cause, violation)) = found {
                    let earlier = self.warp.undefined.remove(value.slot);
                    let own =
                        earlier.unwrap_or(Undefined { lanes: 0, cause, read, violation: violation.into() });
                    self.warp
                        .undefined
                        .insert(value.slot.0, Undefined { lanes: own.lanes | 1 << lane, ..own });
                }
            }
        }
    }

    /// The lanes in which `slot` is undefined, and why.
    fn undefined_in(&self, slot: Slot, lanes: Mask) -> impl Iterator<Item = Undefined> + use<> {
        let tainted = self.warp.undefined.get(slot).filter(|own| own.lanes & lanes != 0).cloned();
        let lanes = lanes & !self.warp.registers.written(slot);
        let never_written = members(lanes).next().map(|lane| {
            let read = self.access(Semantics::default()).by(lane).stamp;
            let violation = unwritten(lane, "reads a register that nothing has written".into()).into();
            Undefined { lanes, cause: Cause::Compiler, read, violation }
        });
        tainted.into_iter().chain(never_written)
    }

    /// Runs before a step that [meets](Self::meets_undefined) such a register. `reached` lanes come to the step, and
    /// `lanes` pass its guard.
    #[cold]
    pub fn follow_undefined(&mut self, step: &Step, reached: Mask, lanes: Mask) -> Checked {
        let operands = &self.cluster.grid.kernel.operands[self.warp.pc as usize];
        step.doubtful.iter().for_each(|&slot| self.warp.registers.prepare_to_read(slot));
        let guard = step.guard.map(|guard| (guard.slot, true));
        let mut source: Option<Undefined> = None;
        let others = operands.read.iter().filter(|&&slot| guard != Some((slot, true)));
        for (slot, is_guard) in guard.into_iter().chain(others.map(|&slot| (slot, false))) {
            let among =
                if is_guard { reached } else { lanes & self.lanes_that_take(slot, operands.dependence) };
            for own in self.undefined_in(slot, among) {
                let own = Undefined { lanes: own.lanes & among, ..own };
                match self.fate(step, (!is_guard).then_some(slot), &own, lanes) {
                    Fate::Dropped | Fate::HandedOn(0) => {}
                    Fate::HandedOn(lanes) => {
                        let lanes = lanes | source.as_ref().map_or(0, |earlier| earlier.lanes);
                        let strictest = source.filter(|earlier| earlier.cause <= own.cause).unwrap_or(own);
                        source = Some(Undefined { lanes, ..strictest });
                    }
                    Fate::Used => self.use_undefined(&own)?,
                }
            }
        }
        for (index, &slot) in operands.written.iter().enumerate() {
            let before =
                self.warp.undefined.remove(slot).map(|own| Undefined { lanes: own.lanes & !lanes, ..own });
            let kept = before.as_ref().map_or(0, |own| own.lanes);
            // A shuffle's second result only says whether its source was in range.
            let source = source.clone().filter(|_| index == 0 || !matches!(step.op, Op::Collective(_)));
            let after = source.map(|own| Undefined { lanes: own.lanes | kept, ..own }).or(before);
            self.warp.undefined.extend(after.filter(|own| own.lanes != 0).map(|own| (slot.0, own)));
        }
        Ok(())
    }

    /// Whether storing it to shared memory hands it on. A waiver covers the first read, so that must stay the culprit.
    fn may_spoil(&self, own: &Undefined) -> bool {
        own.cause == Cause::Memory
            && own.violation.kind == FaultKind::Uninitialized
            && !self.cluster.is_read_waived(own.read.pc)
    }

    /// Follows a store of `slot` to shared memory. `pieces` gives the address and the size of each part of a lane's value.
    #[cold]
    pub fn spoil_shared<const N: usize>(
        &mut self,
        slot: Slot,
        lanes: Mask,
        pieces: impl Fn(usize) -> [(u64, usize); N],
    ) {
        if let Some(own) = self.warp.undefined.get(slot).filter(|own| self.may_spoil(own)) {
            let source = self.cluster.grid.kernel.describe(own.read.pc).into();
            for (address, size) in members(own.lanes & lanes).flat_map(pieces) {
                self.cluster.shared.spoil(address, size, &source);
            }
        }
    }

    fn use_undefined(&mut self, own: &Undefined) -> Checked {
        let mut violation = Box::new((*own.violation).clone());
        if violation.kind == FaultKind::Uninitialized && own.read.pc != self.warp.pc {
            violation.detail +=
                &format!(", and the value reaches {}", self.cluster.grid.kernel.describe(self.warp.pc));
        }
        self.cluster.suspect_use(own.read, violation)
    }

    /// `operand` is `None` for the guard. `lanes` pass that.
    fn fate(&self, step: &Step, operand: Option<Slot>, own: &Undefined, lanes: Mask) -> Fate {
        let operands = &self.cluster.grid.kernel.operands[self.warp.pc as usize];
        let is_loose = own.cause == Cause::Compiler;
        let Some(slot) = operand else {
            let only_fills_registers = matches!(step.op, Op::Compute(_) | Op::Load(_));
            return if only_fills_registers && own.cause != Cause::Memory {
                Fate::HandedOn(own.lanes)
            } else {
                Fate::Used
            };
        };
        match &step.op {
            // The other part of a packed register may be all that is wanted.
            Op::Compute(_) if is_loose && matches!(operands.dependence, Dependence::Packing) => {
                let undefined =
                    |&other: &Slot| self.undefined_in(other, lanes).fold(0, |all, own| all | own.lanes);
                Fate::HandedOn(operands.read.iter().map(undefined).fold(own.lanes, |all, own| all & own))
            }
            Op::Compute(_) if !operands.written.is_empty() => Fate::HandedOn(own.lanes),
            Op::Matrix(matrix) if matches!(**matrix, Matrix::Wgmma(_)) && self.warp.spare_rows.is_some() => {
                Fate::Dropped
            }
            Op::Collective(collective) => match (collective.exchange, &collective.inputs[..]) {
                (Exchange::Shuffle(mode), [value, operand, control]) if value.slot == slot => {
                    let marks = each(|lane| own.lanes >> lane & 1);
                    let inputs = [
                        &marks,
                        self.warp.registers.get(operand.slot),
                        self.warp.registers.get(control.slot),
                    ];
                    let [received, _] = shuffle(Simd::Portable, mode, inputs, Mask::MAX);
                    Fate::HandedOn(lanes & lanes_where(|lane| received[lane] == 1))
                }
                _ if is_loose => Fate::Dropped,
                _ if own.cause == Cause::Race => Fate::HandedOn(lanes),
                _ => Fate::Used,
            },
            // The bytes become undefined instead. DeepGEMM stages the columns past N, which its TMA store then clips.
            Op::Store(store) if self.may_spoil(own) && store.address.space == Space::Shared => {
                if slot == store.address.base.slot || store.mbarrier.is_some() {
                    Fate::Used
                } else {
                    Fate::Dropped
                }
            }
            Op::Matrix(matrix)
                if self.may_spoil(own)
                    && matches!(**matrix, Matrix::Move { stores: true, address, .. } if address.base.slot != slot) =>
            {
                Fate::Dropped
            }
            Op::Load(_) if own.cause == Cause::Race => Fate::HandedOn(own.lanes),
            Op::Store(store) if is_loose && slot != store.address.base.slot => {
                let targets = self.targets(store.address, own.lanes, 1, "writes");
                if targets.is_ok_and(|own| own.lanes_in(Space::Global) == 0) {
                    Fate::Dropped
                } else {
                    Fate::Used
                }
            }
            Op::Load(_)
            | Op::Store(_)
            | Op::Atomic(_)
            | Op::Branch(_)
            | Op::Call(_)
            | Op::Barrier(_)
            | Op::Mbarrier(..) => Fate::Used,
            // A copy of no bytes may have any source.
            Op::CopyAsync(copy) if slot != copy.source.base.slot => Fate::Used,
            _ if is_loose => Fate::Dropped,
            _ => Fate::Used,
        }
    }

    /// The lanes in which a step's result depends on `slot`.
    fn lanes_that_take(&self, slot: Slot, dependence: Dependence) -> Mask {
        let values = |slot| self.warp.registers.get(slot);
        match dependence {
            Dependence::Selection([first, second, predicate]) if predicate != slot => {
                lanes_where(|lane| slot == if values(predicate)[lane] & 1 == 1 { first } else { second })
            }
            Dependence::Logic { operands, absorbing } => {
                let other = if operands[0].slot == slot { operands[1] } else { operands[0] };
                let bits = u64::MAX >> (64 - other.element.bits);
                let given = self.warp.registers.read(other);
                let absorbs = lanes_where(|lane| given[lane] & bits == if absorbing { bits } else { 0 });
                !absorbs | self.undefined_in(other.slot, Mask::MAX).fold(0, |all, own| all | own.lanes)
            }
            _ => Mask::MAX,
        }
    }
}

fn unwritten(lane: usize, detail: String) -> Violation {
    Violation { kind: FaultKind::Uninitialized, lane, detail, conflicting: None }
}
