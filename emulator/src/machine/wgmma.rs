//! `wgmma`. Each warp computes its 16 rows at once, but its operands and sums stay off limits until the wait.

use super::product::{Factors, place_words, spread};
use super::warp::Turn;
use crate::kernel::{Described, Factor, Pc, Proxy, Semantics, Wgmma};
use crate::memory::{Access, Agent, Checked, Violation, in_block, violation};
use crate::numeric::{COLUMNS, Codes, ROWS};
use crate::registers::{LANES, Mask, Slot};
use crate::syntax::{Space, Type};
use crate::tensor_map::{CHUNK, swizzled};
use crate::{FaultKind, simd};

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

    /// The address of a core's first row before the swizzle, and the step to its next: the core `across` the rows
    /// or columns, and the one `along` the depth.
    fn core(self, transposed: bool, across: u64, along: u64) -> (u64, u64) {
        const BYTES: u64 = CHUNK as u64;
        let Self { start, leading, stride, swizzle, .. } = self;
        let offset = match (swizzle / BYTES, transposed) {
            (0, _) => across * stride + along * leading,
            (_, false) => across * stride + along * BYTES,
            (cores, true) => {
                (across >> cores.ilog2()) * leading + (across & (cores - 1)) * BYTES + along * stride
            }
        };
        (start + offset, swizzle.max(BYTES))
    }
}

/// The eight rows of a core.
type Core = [[u32; 4]; 8];

/// As [`place_words`] for a core whose rows run across the lines. Its elements have 16 bits.
#[inline(always)]
fn place_transposed<const N: usize>(core: &Core, by_depth: &mut [[u32; N]], first: usize) {
    for (codes, row) in by_depth.iter_mut().zip(bytemuck::cast_ref::<_, [[u16; 8]; 8]>(core)) {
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

    fn read_core(
        &mut self,
        access: &Access,
        descriptor: Descriptor,
        (start, step): (u64, u64),
        core: &mut Core,
    ) -> Checked {
        for (row, bytes) in (0..).zip(bytemuck::cast_mut::<_, [[u8; CHUNK]; 8]>(core)) {
            let address = swizzled(start + row * step, descriptor.swizzle, descriptor.base_offset);
            self.read(Space::Shared, access, in_block(address, self.warp.rank), bytes)?;
        }
        Ok(())
    }

    /// Fills `N` rows or columns of a factor from shared memory, from `first` on.
    fn read_factor<const N: usize>(
        &mut self,
        access: &Access,
        factor: Described,
        element: Type,
        first: usize,
        codes: &mut Codes<N>,
    ) -> Checked {
        let registers = &self.warp.registers;
        let slot = factor.descriptor.slot;
        let descriptor = Descriptor::new(
            u64::from(registers.get(slot.high())[0]) << 32 | u64::from(registers.get(slot)[0]),
        );
        let mut core = Core::default();
        let transposed = factor.transposed;
        for across in 0..N / 8 {
            for along in 0..2 {
                let rows = descriptor.core(transposed, (first / 8 + across) as u64, along as u64);
                self.read_core(access, descriptor, rows, &mut core)?;
                let by_depth = &mut codes.by_depth[along * (CHUNK >> element.bytes().ilog2())..];
                simd::widest(
                    #[inline(always)]
                    || match transposed {
                        true => place_transposed(&core, by_depth, 8 * across),
                        false => place_words(&core, element, by_depth, 8 * across),
                    },
                );
            }
        }
        Ok(())
    }

    pub fn wgmma(&mut self, wgmma: &Wgmma) -> Checked {
        let grid = self.cluster.grid;
        let product = &wgmma.product;
        let leader = self.warpgroup();
        if (leader % grid.warps_per_block() + WARPS_PER_GROUP) * LANES > grid.threads_per_block() {
            return violation(FaultKind::Deadlock, 0, "needs a whole warpgroup of 128 threads".into());
        }
        if !self.warp.wgmma.is_fenced {
            return violation(FaultKind::Race, 0, "has no `wgmma.fence` before it".into());
        }
        let group = self.cluster.wgmma_groups[self.warp.index];
        let [left, right] = product.inputs;
        let access = Access { proxy: Some(Proxy::AsyncShared), ..self.access(Semantics::default()) };
        let access = access.on(self.cluster.order.component(Agent::Wgmma(leader)), group);
        let mut codes = std::mem::take(&mut self.cluster.factors);
        codes.fit(product);
        let Factors { bands, tiles } = &mut codes;
        let factors: &[Slot] = match &wgmma.a {
            Factor::Registers(slots) => {
                spread(&self.warp.registers, slots, left, ROWS, &mut bands[0]);
                slots
            }
            Factor::Shared(a) => {
                self.read_factor(&access, *a, left, ROWS * (self.warp.index - leader), &mut bands[0])?;
                &[]
            }
        };
        if wgmma.negates {
            bands[0].by_depth.as_flattened_mut().iter_mut().for_each(|code| *code ^= 1 << (left.bits - 1));
        }
        for (first, tile) in (0..product.columns).step_by(COLUMNS).zip(tiles) {
            self.read_factor(&access, wgmma.b, right, first, tile)?;
        }
        self.cluster.factors = codes;
        self.multiply(product, self.warp.registers.mask(wgmma.accumulates) != 0, true);

        let pipeline = &mut self.warp.wgmma;
        let pc = self.warp.pc;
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
        let leader = self.warpgroup();
        let groups = &self.cluster.wgmma_groups;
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
        let operands = &self.cluster.grid.kernel.operands[self.warp.pc as usize];
        let pipeline = &mut self.warp.wgmma;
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
