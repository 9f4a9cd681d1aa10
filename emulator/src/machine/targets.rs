//! The addresses of one instruction's lanes.

use super::turn::Turn;
use crate::kernel::{Address, Scope, Semantics};
use crate::memory::{Checked, bad_access, in_block, resolve, violation};
use crate::registers::{LANES, Mask, blend, each, lanes_where, members};
use crate::syntax::Space;
use crate::{FaultKind, simd};

/// Where each lane of one instruction points.
pub(super) struct Targets {
    /// Each within its lane's space.
    pub addresses: [u64; LANES],
    /// The lanes in each space; only a generic address can give more than one.
    pub spaces: [(Space, Mask); 4],
}

/// How many lanes from `first` on follow one another, if each of `followers` follows the lane before it.
#[inline(always)]
pub(super) fn run_length(followers: Mask, first: usize) -> usize {
    1 + (followers >> first >> 1).trailing_ones() as usize
}

impl Targets {
    /// The lanes that point where `lane` does.
    #[inline(always)]
    pub fn like(&self, lane: usize) -> Mask {
        lanes_where(|other| self.addresses[other] == self.addresses[lane])
    }

    /// Those of `lanes` that point `distance` bytes past the lane before them, which is of `lanes` too.
    #[inline(always)]
    pub fn followers(&self, lanes: Mask, distance: usize) -> Mask {
        let step = |lane: usize| self.addresses[(lane + 1) % LANES].wrapping_sub(self.addresses[lane]);
        lanes & (lanes & lanes_where(|lane| step(lane) == distance as u64)) << 1
    }

    pub fn space_of(&self, lane: usize) -> Space {
        self.spaces
            .iter()
            .find(|(_, lanes)| lanes & 1 << lane != 0)
            .map_or(Space::Global, |&(space, _)| space)
    }

    /// Only global memory reaches other clusters.
    pub fn scope(&self, semantics: Semantics) -> Scope {
        if self.lanes_in(Space::Global) == 0 { Scope::Cluster } else { semantics.scope }
    }

    #[inline(always)]
    pub fn lanes_in(&self, space: Space) -> Mask {
        self.spaces.iter().find(|(other, _)| *other == space).map_or(0, |&(_, lanes)| lanes)
    }
}

impl Turn<'_, '_> {
    /// Resolves an address for `lanes`, and checks that it is a multiple of `size`.
    pub fn targets(&self, address: Address, lanes: Mask, size: usize, verb: &str) -> Checked<Targets> {
        let (targets, remote, misaligned) = simd::widest!({
            let bases = self.warp.registers.read(address.base);
            let given = each(|lane| bases[lane].wrapping_add_signed(address.offset));
            let within = |space: Space| match address.space {
                Space::Generic => lanes & lanes_where(|lane| space.is_window_of(given[lane])),
                named if named == space => lanes,
                _ => 0,
            };
            let shared = within(Space::Shared);
            let local = within(Space::Local);
            let param = within(Space::Param);
            let global = lanes & !(shared | local | param);
            let mut addresses = given;
            let mut remote = 0;
            if global != lanes {
                let unranked = if address.cluster_wide { 0 } else { self.warp.rank };
                let [offsets, highs] =
                    [each(|lane| given[lane] as u32), each(|lane| (given[lane] >> 32) as u32)];
                let ranked = each(|lane| resolve(offsets[lane], unranked));
                let lows = blend(shared, &ranked, &offsets);
                let highs = blend(global, &highs, &[0; LANES]);
                addresses = each(|lane| u64::from(highs[lane]) << 32 | u64::from(lows[lane]));
                if !address.cluster_wide {
                    remote = shared
                        & lanes_where(|lane| in_block(addresses[lane], self.warp.rank) != addresses[lane]);
                }
            }
            let spaces = [
                (Space::Global, global),
                (Space::Shared, shared),
                (Space::Local, local),
                (Space::Param, param),
            ];
            let misaligned = lanes & lanes_where(|lane| given[lane] & (size as u64 - 1) != 0);
            (Targets { addresses, spaces }, remote, misaligned)
        });
        match members(remote | misaligned).next() {
            None => Ok(targets),
            Some(lane) => {
                let kind =
                    if misaligned & 1 << lane != 0 { FaultKind::Misaligned } else { FaultKind::OutOfBounds };
                let place = &self.cluster.describe(targets.space_of(lane), targets.addresses[lane]);
                bad_access(kind, lane, verb, size, place)
            }
        }
    }

    /// The same for an address that must be in shared memory.
    pub fn shared_targets(&self, address: Address, lanes: Mask, size: usize, verb: &str) -> Checked<Targets> {
        let targets = self.targets(address, lanes, size, verb)?;
        match members(lanes & !targets.lanes_in(Space::Shared)).next() {
            Some(lane) => violation(FaultKind::OutOfBounds, lane, "points outside shared memory".into()),
            None => Ok(targets),
        }
    }
}
