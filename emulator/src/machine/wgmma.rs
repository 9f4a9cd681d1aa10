//! `wgmma`. Each warp computes its 16 rows at once, but nothing may touch its operands and accumulators until the wait.

use super::descriptor::Descriptor;
use super::in_flight::{Claim, Role};
use super::mma::{load_fragments, place_words};
use super::turn::Turn;
use super::warp::{Cause, Undefined};
use crate::kernel::{OperandA, Operands, Proxy, Semantics, SharedOperand, Wgmma};
use crate::memory::{Access, Agent, Checked, Stamp, Threads, Violation, in_block, violation};
use crate::numeric::{COLUMNS, MmaOperands, OperandTile, ROWS};
use crate::registers::{LANES, Mask, Slot};
use crate::syntax::{Space, Type};
use crate::tensor_map::CHUNK;
use crate::{FaultKind, HazardKind, simd};

const WARPS_PER_GROUP: usize = 4;

/// The eight rows of a core matrix.
type Core = [[u32; 4]; 8];

/// As [`place_words`] for an MN-major core matrix, whose elements have 16 bits.
#[inline(always)]
fn place_transposed<const N: usize>(core: &Core, by_k: &mut [[u32; N]], first: usize) {
    for (codes, row) in by_k.iter_mut().zip(bytemuck::cast_ref::<_, [[u16; 8]; 8]>(core)) {
        let mut widened = [0; 8];
        for (code, &element) in widened.iter_mut().zip(row) {
            *code = element.into();
        }
        codes[first..][..8].copy_from_slice(&widened);
    }
}

impl Turn<'_, '_> {
    /// The first warp of this warp's warpgroup.
    fn warpgroup(&self) -> usize {
        self.warp.index - self.warp.index % self.cluster.grid.warps_per_block() % WARPS_PER_GROUP
    }

    /// Reads the core matrix whose index is `across` along M or N, and `along` along K.
    fn read_core(
        &mut self,
        access: &Access,
        descriptor: Descriptor,
        transposed: bool,
        [across, along]: [u64; 2],
        core: &mut Core,
    ) -> Checked {
        for (row, bytes) in (0..).zip(bytemuck::cast_mut::<_, [[u8; CHUNK]; 8]>(core)) {
            let address = match transposed {
                true => descriptor.chunk(true, across, 8 * along + row),
                false => descriptor.chunk(false, 8 * across + row, along),
            };
            self.read(Space::Shared, access, in_block(address, self.warp.rank), bytes)?;
        }
        Ok(())
    }

    fn descriptor(&self, operand: SharedOperand) -> Descriptor {
        let slot = operand.descriptor.slot;
        let [low, high] = [slot, slot.high()].map(|half| u64::from(self.warp.registers.get(half)[0]));
        Descriptor::of_wgmma(high << 32 | low)
    }

    /// Why the rows of A from `first` on hold no data, if even the first of them does not.
    fn find_spare_rows(&mut self, access: &Access, a: SharedOperand, first: usize) -> Option<Undefined> {
        let across = if a.transposed { first / 8 } else { first };
        let address = in_block(self.descriptor(a).chunk(a.transposed, across as u64, 0), self.warp.rank);
        let read = self.cluster.shared.read::<false>(&self.cluster.order, access, address, &mut [0; CHUNK]);
        // The real read reports a missing proxy fence.
        self.cluster.order.unfenced.take();
        let violation = read.err().filter(|own| own.kind != FaultKind::OutOfBounds)?;
        Some(Undefined {
            lanes: Mask::MAX,
            cause: Cause::Memory,
            read: access.stamp,
            violation: violation.into(),
        })
    }

    /// Fills `N` rows or columns of an operand from shared memory, from `first` on.
    fn read_operand<const N: usize>(
        &mut self,
        access: &Access,
        operand: SharedOperand,
        element: Type,
        first: usize,
        codes: &mut OperandTile<N>,
    ) -> Checked {
        let descriptor = self.descriptor(operand);
        let mut core = Core::default();
        let transposed = operand.transposed;
        for across in 0..N / 8 {
            for along in 0..2 {
                self.read_core(
                    access,
                    descriptor,
                    transposed,
                    [(first / 8 + across) as u64, along as u64],
                    &mut core,
                )?;
                let by_k = &mut codes.by_k[along * (CHUNK >> element.bytes().ilog2())..];
                simd::widest!(match transposed {
                    true => place_transposed(&core, by_k, 8 * across),
                    false => place_words(&core, element, by_k, 8 * across),
                });
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub fn note_unfenced_step(&mut self) {
        let pipeline = &mut self.warp.wgmma;
        if !std::mem::replace(&mut pipeline.is_unfenced[self.warp.pc as usize], true) {
            pipeline.unfenced.push(self.warp.pc);
        }
    }

    /// A fence must come before the first `wgmma`, and between any other use of its registers and the next. Compilers
    /// move such uses past the fence, and ptxas repairs that, so only a group that has no fence at all is held to this.
    fn check_fence(&mut self, wgmma: &Wgmma) {
        let stamp = self.access(Semantics::default()).stamp;
        if !self.warp.wgmma.is_fenced {
            self.cluster.hazard(HazardKind::MissingWgmmaFence, stamp, |_| {
                ("has no `wgmma.fence` before it".into(), None)
            });
        }
        if !self.warp.wgmma.lacks_fence {
            return;
        }
        let a = if let OperandA::Registers(slots) = &wgmma.a { &slots[..] } else { &[] };
        let mut registers = Vec::from_iter(wgmma.mma.d.iter().chain(a).copied());
        let kernel = self.cluster.grid.kernel;
        // A `mov` between registers stands for one register with two names.
        let user = self.warp.wgmma.unfenced.iter().rev().find(|&&pc| {
            let Operands { read, written, is_move, .. } = &kernel.operands[pc as usize];
            let writes = written.iter().any(|slot| registers.contains(slot));
            let is_alias = *is_move && !read.is_empty();
            registers.extend(read.iter().filter(|_| writes && is_alias));
            !is_alias && (writes || read.iter().any(|slot| wgmma.mma.d.contains(slot)))
        });
        if let Some(&pc) = user {
            let detail = "has no `wgmma.fence` after the use of its registers";
            self.cluster.hazard(HazardKind::MissingWgmmaFence, stamp, |_| {
                (detail.into(), Some(Stamp { pc, ..stamp }))
            });
        }
    }

    pub fn wgmma(&mut self, wgmma: &Wgmma) -> Checked {
        let grid = self.cluster.grid;
        let mma = &wgmma.mma;
        let leader = self.warpgroup();
        if (leader % grid.warps_per_block() + WARPS_PER_GROUP) * LANES > grid.threads_per_block() {
            return violation(FaultKind::Deadlock, 0, "needs a whole warpgroup of 128 threads".into());
        }
        self.check_fence(wgmma);
        let group = self.cluster.wgmma_groups[self.warp.index];
        let [left, right] = mma.inputs;
        let access = Access { proxy: Some(Proxy::AsyncShared), ..self.access(Semantics::default()) };
        let access = access.on(self.cluster.order.component(Agent::Wgmma(leader)), group);
        let mut codes = std::mem::take(&mut self.cluster.operands);
        codes.fit(mma.rows, mma.columns);
        let MmaOperands { a_tiles, b_tiles } = &mut codes;
        let operands: &[Slot] = match &wgmma.a {
            OperandA::Registers(slots) => {
                load_fragments(&self.warp.registers, slots, left, ROWS, &mut a_tiles[0]);
                slots
            }
            OperandA::Shared(a) => {
                let first = ROWS * (self.warp.index - leader);
                if first > 0 && self.warp.spare_rows.is_none() {
                    self.warp.spare_rows = self.find_spare_rows(&access, *a, first);
                }
                match &self.warp.spare_rows {
                    Some(spare) => {
                        a_tiles[0].by_k.as_flattened_mut().fill(u32::MAX >> (32 - left.bits));
                        self.warp.undefined.extend(mma.d.iter().map(|slot| (slot.0, spare.clone())));
                    }
                    None => self.read_operand(&access, *a, left, first, &mut a_tiles[0])?,
                }
                &[]
            }
        };
        if wgmma.negates {
            a_tiles[0].by_k.as_flattened_mut().iter_mut().for_each(|code| *code ^= 1 << (left.bits - 1));
        }
        for (first, tile) in (0..mma.columns).step_by(COLUMNS).zip(b_tiles) {
            self.read_operand(&access, wgmma.b, right, first, tile)?;
        }
        self.cluster.operands = codes;
        self.multiply(mma, self.warp.registers.mask(wgmma.accumulates) != 0, true, None);

        let pipeline = &mut self.warp.wgmma;
        let pc = self.warp.pc;
        pipeline.started = group + 1;
        pipeline.claims.resize(grid.kernel.slots as usize, None);
        for (slots, role) in [(operands, Role::Operand), (&mma.d, Role::Accumulator)] {
            slots.iter().for_each(|slot| pipeline.claims[slot.0 as usize] = Some(Claim { group, role, pc }));
        }
        Ok(())
    }

    pub fn commit_wgmma(&mut self) {
        self.cluster.wgmma_groups[self.warp.index] += 1;
        self.warp.wgmma.lacks_fence = true;
        self.warp.wgmma.is_unfenced.resize(self.steps.len(), false);
        self.cluster.may_unblock = true;
    }

    /// A group is the whole warpgroup's, so it is complete only once all four warps have committed it.
    pub fn wait_for_wgmma(&mut self, pending: u32) -> bool {
        let leader = self.warpgroup();
        let groups = &self.cluster.wgmma_groups;
        let needed = groups[self.warp.index].saturating_sub(pending);
        let is_complete = groups[leader..].iter().take(WARPS_PER_GROUP).all(|&committed| committed >= needed);
        if is_complete {
            self.warp.wgmma.completed = self.warp.wgmma.completed.max(needed);
            self.cluster.order.await_agent(Threads::all(self.warp.index), Agent::Wgmma(leader), needed);
        }
        is_complete
    }

    /// Checks that the current step leaves the registers of `wgmma` in flight alone.
    pub fn check_claims(&mut self, lanes: Mask) -> Checked {
        let operands = &self.cluster.grid.kernel.operands[self.warp.pc as usize];
        let pipeline = &mut self.warp.wgmma;
        let read = operands.read.iter().find_map(|&slot| pipeline.claim(slot, Role::Operand));
        let written = operands.written.iter().find_map(|&slot| pipeline.claim(slot, Role::Alias));
        let (verb, claim) = match (read, written) {
            (Some(claim), _) if !operands.is_move => ("reads", claim),
            (None, Some(claim)) => ("writes", claim),
            _ => {
                let alias = read.map(|claim| Claim { role: Role::Alias, ..claim });
                operands.written.iter().for_each(|slot| pipeline.claims[slot.0 as usize] = alias);
                return Ok(());
            }
        };
        let lane = lanes.trailing_zeros() as usize;
        let detail = format!("{verb} a register before the wait for its asynchronous use");
        let conflicting = Some((self.warp.index * LANES + lane, claim.pc));
        Err(Box::new(Violation { kind: FaultKind::Race, lane, detail, conflicting }))
    }
}
