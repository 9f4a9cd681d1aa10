//! `wgmma`. Each warp computes its 16 rows at once, but nothing may touch its operands and accumulators until the wait.

use super::coalescing::Data;
use super::descriptor::Descriptor;
use super::in_flight::{Claim, Role};
use super::matrix::transpose;
use super::mma::{code_type, load_fragments, place};
use super::turn::Turn;
use super::warp::{Cause, Undefined};
use crate::kernel::{OperandA, Operands, Proxy, Semantics, SharedOperand, Wgmma};
use crate::memory::traffic::Spread;
use crate::memory::{Access, Agent, Checked, Stamp, Threads, Violation, in_block, violation};
use crate::numeric::{MmaOperands, OperandTile, ROWS};
use crate::registers::{LANES, Mask, Slot, members, span};
use crate::simd::{self, Aligned};
use crate::syntax::{Space, Type};
use crate::tensor_map::CHUNK;
use crate::{FaultKind, HazardKind};

const WARPS_PER_GROUP: usize = 4;

impl Turn<'_, '_> {
    /// The first warp of the warpgroup of `warp`.
    pub fn warpgroup_of(&self, warp: usize) -> usize {
        warp - warp % self.cluster.grid.warps_per_block() % WARPS_PER_GROUP
    }

    fn warpgroup(&self) -> usize {
        self.warpgroup_of(self.warp.index)
    }

    fn descriptor(&self, operand: SharedOperand) -> Descriptor {
        let slot = operand.descriptor.slot;
        let [low, high] = [slot, slot.high()].map(|half| u64::from(self.warp.registers.get(half)[0]));
        Descriptor::of_wgmma(high << 32 | low)
    }

    /// Why the rows of A from `first` on hold no data, if even the first of them does not.
    fn find_spare_rows(&mut self, access: &Access, a: SharedOperand, first: usize) -> Option<Undefined> {
        let across = if a.transposed { first / 8 } else { first };
        let address =
            in_block(self.descriptor(a).chunk(a.transposed, across as u32, 0).into(), self.warp.rank);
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

    /// Fills `tiles` with so many `lines` of an operand in shared memory, from `first` on. `step` counts 32 bytes along K.
    fn read_operand<const N: usize>(
        &mut self,
        access: &Access,
        operand: SharedOperand,
        element: Type,
        [first, lines, step]: [usize; 3],
        tiles: &mut [OperandTile<N>],
    ) -> Checked {
        let descriptor = self.descriptor(operand);
        let transposed = operand.transposed;
        let rank = self.warp.rank;
        let element = code_type(element);
        // As `ldmatrix` would, it takes four core matrices at a time: two along K, for each of two groups of 8 lines.
        for (start, tiles) in (0..lines).step_by(ROWS).zip(tiles.chunks_mut(ROWS / N)) {
            let rows = span(0, 2 * ROWS.min(lines - start));
            let group = ((first + start) / 8) as u32;
            let Aligned(cores) = &mut Aligned([[0; LANES]; 4]);
            let chunks: &mut Data<CHUNK> = bytemuck::cast_mut(cores);
            let (is_read, addresses) = simd::widest!(simd => {
                let row = simd.lane_numbers();
                let (across, along) = match transposed {
                    true => ((row >> 4) + group, (row & 15) + 16 * step as u32),
                    false => ((row >> 4 << 3 | row & 7) + 8 * group, (row >> 3 & 1) + 2 * step as u32),
                };
                let addresses = descriptor.chunk(transposed, across, along) + in_block(0, rank) as u32;
                let addresses = Aligned(addresses.to_array());
                let spread = Spread::new(simd, &addresses.0, rows);
                (self.cluster.shared.gather(&self.cluster.order, access, rank, spread, chunks), addresses)
            });
            for row in members(rows).filter(|_| !is_read) {
                self.read_outlined(Space::Shared, access, addresses.0[row].into(), &mut chunks[row])?;
            }
            simd::widest!(simd => {
                for core in cores.iter_mut().filter(|_| transposed) {
                    *core = transpose(simd, core);
                }
                for (half, tile) in tiles.iter_mut().enumerate() {
                    for along in 0..2 {
                        let by_k = &mut tile.by_k[along * (CHUNK >> element.bytes().ilog2())..];
                        place(simd, [&cores[2 * half + along], &cores[2 + along]], element, by_k);
                    }
                }
            });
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
                        a_tiles[0].by_k.as_flattened_mut().fill(u32::MAX >> (32 - code_type(left).bits));
                        self.warp.undefined.extend(mma.d.iter().map(|slot| (slot.0, spare.clone())));
                    }
                    None => self.read_operand(&access, *a, left, [first, ROWS, 0], a_tiles)?,
                }
                &[]
            }
        };
        if wgmma.negates {
            a_tiles[0].by_k.as_flattened_mut().iter_mut().for_each(|code| *code ^= 1 << (left.bits - 1));
        }
        let accumulates = self.warp.registers.mask(wgmma.accumulates) != 0;
        if let Some(sparsity) = &wgmma.sparsity {
            for (step, half) in self.expand(mma, &a_tiles[0], sparsity)?.into_iter().enumerate() {
                codes.a_tiles[0] = half;
                self.read_operand(&access, wgmma.b, right, [0, mma.columns, step], &mut codes.b_tiles)?;
                self.cluster.operands = codes;
                self.multiply(&mma.half(&mma.d), accumulates || step > 0, true, None);
                codes = std::mem::take(&mut self.cluster.operands);
            }
            self.cluster.operands = codes;
        } else {
            self.read_operand(&access, wgmma.b, right, [0, mma.columns, 0], b_tiles)?;
            self.cluster.operands = codes;
            self.multiply(mma, accumulates, true, None);
        }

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
