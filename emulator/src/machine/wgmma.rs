//! `wgmma`. Each warp computes its 16 rows at once, but its operands and sums stay off limits until the wait.

use super::product::{Tile, spread};
use super::warp::Turn;
use crate::FaultKind;
use crate::kernel::{Described, Factor, Pc, Proxy, Semantics, Wgmma};
use crate::memory::{Access, Agent, Checked, Violation, in_block, violation};
use crate::numeric::{COLUMNS, MAX_DEPTH, ROWS};
use crate::registers::{LANES, Mask, Slot};
use crate::syntax::{Space, Type};
use crate::tensor_map::{CHUNK, swizzled};

const WARPS_PER_GROUP: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// May be read, but not written.
    Factor,
    Sum,
    /// A `mov` of a sum, which the assembler gives the sum's register. May be written, but not read.
    Alias,
}

/// What a register has to do with a `wgmma`, until its group is complete.
#[derive(Clone, Copy)]
struct Claim {
    group: u32,
    role: Role,
    pc: Pc,
}

/// A warp's `wgmma` in flight. Groups are numbered from 0.
#[derive(Default)]
pub(super) struct Pipeline {
    is_fenced: bool,
    /// How many groups have any `wgmma` in or after them, and how many are complete.
    started: u32,
    completed: u32,
    /// By slot.
    claims: Vec<Option<Claim>>,
}

impl Pipeline {
    #[inline(always)]
    pub fn is_busy(&self) -> bool {
        self.completed < self.started
    }

    pub fn fence(&mut self) {
        self.is_fenced = true;
    }

    fn claim(&self, slot: Slot, except: Role) -> Option<Claim> {
        self.claims[slot.0 as usize].filter(|claim| claim.group >= self.completed && claim.role != except)
    }
}

/// A matrix descriptor. A matrix is made of cores: eight rows of 16 bytes.
#[derive(Clone, Copy)]
struct Descriptor {
    start: u64,
    leading: u64,
    stride: u64,
    /// In bytes, or 0.
    swizzle: u64,
    base_offset: u64,
}

impl Descriptor {
    fn new(bits: u64) -> Self {
        let [start, leading, stride] = [0, 16, 32].map(|shift| (bits >> shift & 0x3fff) << 4);
        Self {
            start,
            leading,
            stride,
            swizzle: [0, 128, 64, 32][(bits >> 62) as usize],
            base_offset: bits >> 49 & 7,
        }
    }

    /// The address of `row` of a core: the core `across` the rows or columns, and the one `along` the depth.
    fn row(self, transposed: bool, across: u64, along: u64, row: u64) -> u64 {
        const BYTES: u64 = CHUNK as u64;
        let Self { start, leading, stride, swizzle, base_offset } = self;
        let offset = match (swizzle / BYTES, transposed) {
            (0, _) => across * stride + along * leading + row * BYTES,
            (_, false) => across * stride + along * BYTES + row * swizzle,
            (cores, true) => {
                across / cores * leading + across % cores * BYTES + along * stride + row * swizzle
            }
        };
        swizzled(start + offset, swizzle, base_offset)
    }
}

impl Turn<'_, '_> {
    /// The first warp of this warp's warpgroup.
    fn warpgroup(&self) -> usize {
        self.warp.index - self.warp.index % self.cluster.grid.warps_per_block() % WARPS_PER_GROUP
    }

    /// `N` rows or columns of a factor in shared memory, from `first` on.
    fn read_factor<const N: usize>(
        &mut self,
        access: &Access,
        factor: Described,
        element: Type,
        first: usize,
    ) -> Checked<Tile<N>> {
        let registers = &self.warp.registers;
        let [low, high] =
            [factor.descriptor.slot, factor.descriptor.slot.high()].map(|slot| registers.get(slot)[0]);
        let descriptor = Descriptor::new(u64::from(high) << 32 | u64::from(low));
        let (mut tile, size) = ([[0; N]; MAX_DEPTH], element.bytes() as usize);
        for core in 0..N / 8 {
            for (along, tile) in tile.chunks_mut(CHUNK / size).take(2).enumerate() {
                for row in 0..8 {
                    let address = descriptor.row(
                        factor.transposed,
                        (first / 8 + core) as u64,
                        along as u64,
                        row as u64,
                    );
                    // Spare bytes let every element be read as a word.
                    let mut bytes = [0; CHUNK + 3];
                    self.read(Space::Shared, access, in_block(address, self.warp.rank), &mut bytes[..CHUNK])?;
                    for (index, word) in bytes.array_windows().step_by(size).enumerate() {
                        let (k, across) = if factor.transposed { (row, index) } else { (index, row) };
                        tile[k][8 * core + across] = u32::from_le_bytes(*word);
                    }
                }
            }
        }
        Ok(tile)
    }

    pub fn wgmma(&mut self, wgmma: &Wgmma) -> Checked {
        let (grid, product, leader) = (self.cluster.grid, &wgmma.product, self.warpgroup());
        if (leader % grid.warps_per_block() + WARPS_PER_GROUP) * LANES > grid.threads_per_block() {
            return violation(FaultKind::Deadlock, 0, "needs a whole warpgroup of 128 threads".into());
        }
        if !self.warp.wgmma.is_fenced {
            return violation(FaultKind::Race, 0, "has no `wgmma.fence` before it".into());
        }
        let (group, [left, right]) = (self.cluster.wgmma_groups[self.warp.index], product.inputs);
        let access = Access { proxy: Some(Proxy::AsyncShared), ..self.access(Semantics::default()) };
        let access = access.on(self.cluster.order.component(Agent::Wgmma(leader)), group);
        let (mut band, factors): (Tile<ROWS>, &[Slot]) = match &wgmma.a {
            Factor::Registers(slots) => (spread(&self.warp.registers, slots, left, ROWS), slots),
            Factor::Shared(a) => {
                (self.read_factor(&access, *a, left, ROWS * (self.warp.index - leader))?, &[])
            }
        };
        if wgmma.negates {
            band.as_flattened_mut().iter_mut().for_each(|code| *code ^= 1 << (left.bits - 1));
        }
        let mut tiles = Vec::with_capacity(product.columns / COLUMNS);
        for first in (0..product.columns).step_by(COLUMNS) {
            tiles.push(self.read_factor(&access, wgmma.b, right, first)?);
        }
        let accumulates = self.warp.registers.mask(wgmma.accumulates) != 0;
        self.multiply(product, &[band], &tiles, accumulates, true);

        let (pipeline, pc) = (&mut self.warp.wgmma, self.warp.pc);
        pipeline.started = group + 1;
        pipeline.claims.resize(grid.kernel.slots as usize, None);
        for (slots, role) in [(factors, Role::Factor), (&product.d, Role::Sum)] {
            slots.iter().for_each(|slot| pipeline.claims[slot.0 as usize] = Some(Claim { group, role, pc }));
        }
        Ok(())
    }

    pub fn commit_wgmma(&mut self) {
        self.cluster.wgmma_groups[self.warp.index] += 1;
        self.cluster.has_news = true;
    }

    /// A group is the whole warpgroup's, so it is complete only once all four warps have committed it.
    pub fn wait_for_wgmma(&mut self, pending: u32) -> bool {
        let (leader, groups) = (self.warpgroup(), &self.cluster.wgmma_groups);
        let needed = groups[self.warp.index].saturating_sub(pending);
        let is_complete = groups[leader..].iter().take(WARPS_PER_GROUP).all(|&committed| committed >= needed);
        if is_complete {
            self.warp.wgmma.completed = self.warp.wgmma.completed.max(needed);
            self.cluster.order.await_agent(self.warp.index, Agent::Wgmma(leader), needed);
        }
        is_complete
    }

    /// Checks that the current step leaves the registers of `wgmma` in flight alone.
    pub fn check_claims(&mut self, lanes: Mask) -> Checked {
        let (operands, pipeline) =
            (&self.cluster.grid.kernel.operands[self.warp.pc as usize], &mut self.warp.wgmma);
        let read = operands.read.iter().find_map(|&slot| pipeline.claim(slot, Role::Factor));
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
        let rival = Some((self.warp.index * LANES + lane, claim.pc));
        Err(Box::new(Violation { kind: FaultKind::Race, lane, detail, rival }))
    }
}
