//! Shuffles, votes, matches, reductions and `__syncwarp`.

use std::array::from_fn;

use super::flow::Path;
use super::warp::Turn;
use crate::kernel::{Collective, Exchange, Op, Shuffle};
use crate::memory::{Checked, violation};
use crate::registers::{LANES, Mask, Registers, Slot, members};
use crate::{FaultKind, simd};

type Column = [u64; LANES];

/// The lane that `lane` reads, or `None` if that is outside its segment.
#[inline(always)]
fn shuffle_source(mode: Shuffle, lane: usize, operand: u64, control: u64) -> Option<usize> {
    let [lane, operand, clamp, segment] =
        [lane as u64, operand, control, control >> 8].map(|field| (field & 31) as i32);
    let bound = lane & segment | clamp & !segment;
    let source = match mode {
        Shuffle::Up => lane.wrapping_sub(operand),
        Shuffle::Down => lane.wrapping_add(operand),
        Shuffle::Butterfly => lane ^ operand,
        Shuffle::Index => lane & segment | operand & !segment,
    };
    (if mode == Shuffle::Up { source >= bound } else { source <= bound }).then_some(source as usize % LANES)
}

/// The value and the predicate that each of `lanes` receives.
#[inline(always)]
fn evaluate(exchange: Exchange, [values, operands, controls]: &[Column; 3], lanes: Mask) -> [Column; 2] {
    let holding = |wanted: u64| {
        members(lanes).filter(|&lane| values[lane] == wanted).map(|lane| 1u64 << lane).sum::<u64>()
    };
    let all_agree = || holding(values[lanes.trailing_zeros() as usize]) == u64::from(lanes);
    let (value, predicate) = match exchange {
        Exchange::Shuffle(mode) => {
            let mut results = [[0; LANES]; 2];
            for lane in 0..LANES {
                let source = shuffle_source(mode, lane, operands[lane], controls[lane]);
                // What a lane that takes no part would give is undefined.
                let given = |source: usize| {
                    if lanes >> source & 1 == 1 { values[source] } else { Registers::POISON.into() }
                };
                (results[0][lane], results[1][lane]) =
                    (given(source.unwrap_or(lane)), source.is_some().into());
            }
            return results;
        }
        Exchange::MatchAny => return [from_fn(|lane| holding(values[lane])), [0; LANES]],
        Exchange::MatchAll if all_agree() => (lanes.into(), true),
        Exchange::MatchAll | Exchange::Sync => (0, false),
        Exchange::Elect => {
            let leader = lanes.trailing_zeros() as usize;
            return [[leader as u64; LANES], from_fn(|lane| (lane == leader).into())];
        }
        Exchange::Uniform => (all_agree().into(), false),
        Exchange::Ballot => (holding(1), false),
        Exchange::Reduce(reduction, element) => {
            let terms = members(lanes).map(|lane| element.wrap(values[lane]));
            (terms.reduce(|a, b| reduction.apply(a, b)).unwrap_or_default() as u64, false)
        }
    };
    [[value; LANES], [predicate.into(); LANES]]
}

impl<'a> Turn<'_, 'a> {
    fn collective_at(&self, path: Path) -> Option<&'a Collective> {
        match &self.steps[path.pc as usize].op {
            Op::Collective(collective) => Some(collective),
            _ => None,
        }
    }

    /// The lanes in which `slot` holds `value`.
    #[inline(always)]
    fn lanes_holding(&self, slot: Slot, value: u32) -> Mask {
        let values = self.warp.registers.get(slot).iter().enumerate();
        values.fold(0, |lanes, (lane, &held)| lanes | if held == value { 1 << lane } else { 0 })
    }

    /// Whether `lanes` are exactly the live members that each of them names.
    #[inline(always)]
    pub fn is_self_contained(&self, collective: &Collective, lanes: Mask) -> bool {
        let named = self.warp.registers.get(collective.members)[lanes.trailing_zeros() as usize];
        named & self.warp.flow.live == lanes && lanes & !self.lanes_holding(collective.members, named) == 0
    }

    /// Serves one group among the lanes of `path` whose members are all waiting, and returns the group.
    ///
    /// Members may wait at different instructions, if those have the same form and the same mask.
    pub fn serve_collective(&mut self, collective: &Collective, path: Path) -> Checked<Mask> {
        let mut untried = path.lanes;
        while let Some(lane) = members(untried).next() {
            let named = self.warp.registers.get(collective.members)[lane];
            let naming = path.lanes & self.lanes_holding(collective.members, named);
            if let Some(outsider) = members(naming & !named).next() {
                return violation(
                    FaultKind::Trap,
                    outsider,
                    format!("is not in its own member mask {named:#010x}"),
                );
            }
            untried &= !naming;
            let part = |&other: &Path| {
                let partner =
                    self.collective_at(other).filter(|partner| partner.exchange == collective.exchange)?;
                Some(Path {
                    lanes: other.lanes & named & self.lanes_holding(partner.members, named),
                    ..other
                })
            };
            let parts: Vec<Path> = self.warp.flow.waiting.iter().filter_map(part).collect();
            let present = parts.iter().fold(0, |lanes, part| lanes | part.lanes);
            if present == named & self.warp.flow.live {
                self.exchange(&parts, present);
                return Ok(present);
            }
        }
        Ok(0)
    }

    /// Carries out one exchange among `lanes`, each part of them using its own instruction's operands.
    pub fn exchange(&mut self, parts: &[Path], lanes: Mask) {
        let mut inputs = [[0; LANES]; 3];
        let mut exchange = Exchange::Sync;
        for &part in parts {
            let Some(collective) = self.collective_at(part) else { continue };
            exchange = collective.exchange;
            for (column, &input) in inputs.iter_mut().zip(&collective.inputs) {
                let values = self.warp.registers.read(input);
                if part.lanes == lanes {
                    *column = values;
                } else {
                    members(part.lanes).for_each(|lane| column[lane] = values[lane]);
                }
            }
        }
        let results = simd::widest(
            #[inline(always)]
            || evaluate(exchange, &inputs, lanes),
        );
        for &part in parts {
            let Some(collective) = self.collective_at(part) else { continue };
            for (column, &output) in results.iter().zip(&collective.outputs) {
                self.warp.registers.write(output, column, part.lanes);
            }
        }

        let is_whole_warp = lanes == self.warp.flow.live;
        if exchange == Exchange::Sync {
            self.cluster.order.sync_lanes(self.warp.index, lanes, is_whole_warp);
        } else if is_whole_warp {
            self.cluster.order.converge(self.warp.index);
        }
    }
}
