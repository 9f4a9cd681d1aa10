//! Follows the undefined values of speculative loads through registers, until they are dropped or used.

use super::targets::Targets;
use super::turn::Turn;
use super::warp::Undefined;
use crate::FaultKind;
use crate::kernel::{Op, Step, Transfer};
use crate::memory::{Access, Checked, violation};
use crate::registers::{Mask, Slot, lanes_where, members};

impl Turn<'_, '_> {
    /// Notes which elements of a speculative load nothing had written.
    #[cold]
    pub fn note_undefined(&mut self, load: &Transfer, targets: &Targets, access: Access, lanes: Mask) {
        for (index, value) in load.values.iter().enumerate() {
            let size = value.element.bytes() as usize;
            for lane in members(lanes) {
                let address = targets.addresses[lane] + (index * size) as u64;
                let access = access.by(lane);
                let read = self.cluster.shared.read::<false>(
                    &self.cluster.order,
                    &access,
                    address,
                    &mut [0; 16][..size],
                );
                let Some(found) = read.err().filter(|found| found.kind == FaultKind::Uninitialized) else {
                    continue;
                };
                match self.warp.undefined.iter_mut().find(|own| own.slot == value.slot) {
                    Some(known) => known.lanes |= 1 << lane,
                    None => self.warp.undefined.push(Undefined {
                        slot: value.slot,
                        lanes: 1 << lane,
                        read: access.stamp,
                        detail: found.detail.into(),
                    }),
                }
            }
        }
    }

    /// Runs before each step while a register is undefined. `reached` lanes come to the step, and `lanes` pass its guard.
    #[cold]
    pub fn follow_undefined(&mut self, step: &Step, reached: Mask, lanes: Mask) -> Checked {
        let operands = &self.cluster.grid.kernel.operands[self.warp.pc as usize];
        let guard = step.guard.map(|guard| guard.slot);
        let lanes_that_need = |slot: Slot| match operands.selection {
            _ if Some(slot) == guard => reached,
            Some([first, second, predicate]) if slot != predicate => {
                let values = self.warp.registers.get(predicate);
                let takes_first = lanes_where(|lane| values[lane] & 1 == 1);
                lanes
                    & (if slot == first { takes_first } else { 0 }
                        | if slot == second { !takes_first } else { 0 })
            }
            _ if operands.read.contains(&slot) => lanes,
            _ => 0,
        };
        let mut source: Option<Undefined> = None;
        for own in &self.warp.undefined {
            let needing = own.lanes & lanes_that_need(own.slot);
            if needing == 0 {
                continue;
            }
            if Some(own.slot) == guard || !matches!(step.op, Op::Compute(_)) || operands.written.is_empty() {
                let Undefined { read, detail, .. } = own.clone();
                self.warp.undefined.clear();
                let used = violation(FaultKind::Uninitialized, read.lane(), detail.to_string());
                return used.or_else(|violation| self.cluster.suspect_use(read, violation));
            }
            source.get_or_insert(Undefined { lanes: 0, ..own.clone() }).lanes |= needing;
        }
        self.warp.undefined.retain_mut(|own| {
            own.lanes &= if operands.written.contains(&own.slot) { !lanes } else { Mask::MAX };
            own.lanes != 0
        });
        if let Some(source) = source {
            self.warp
                .undefined
                .extend(operands.written.iter().map(|&slot| Undefined { slot, ..source.clone() }));
        }
        Ok(())
    }
}
