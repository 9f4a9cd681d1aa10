//! The happens-before relation within a cluster, as vector clocks.
//!
//! Each warp has a component, which is told apart by lane only where lanes have synchronised on their own. So has each
//! [`Agent`] of asynchronous work: waiting for it advances that component, and the knowledge then spreads through
//! barriers like any other.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::sync::Arc;

use super::Stamp;
use super::clock::{Remote, VectorClock};
use super::releases::Released;
use crate::kernel::{Pc, Proxy, Scope};
use crate::registers::Mask;

/// Something that accesses memory on a thread's behalf, and keeps time of its own.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Agent {
    /// The copies that signal the mbarrier at this address. It counts phases.
    Mbarrier(u64),
    /// The `wgmma` of a warpgroup. It counts groups, as do the next two.
    Wgmma(usize),
    /// The reading half of a thread's bulk stores.
    BulkReads(usize),
    BulkWrites(usize),
    /// Work on tensor memory.
    Tensor(super::tensor::Worker),
}

/// Some lanes of a warp.
#[derive(Clone, Copy)]
pub(crate) struct Threads {
    pub warp: usize,
    pub lanes: Mask,
    /// Whether all others have exited.
    pub are_all: bool,
}

impl Threads {
    pub fn all(warp: usize) -> Self {
        Self { warp, lanes: Mask::MAX, are_all: true }
    }
}

/// What a warp's lanes knew of other clusters at some time. The first entry that has a lane holds for it.
pub(crate) type Knowledge = Vec<(Mask, Remote)>;

#[derive(Clone, Default)]
struct Timeline {
    /// Ticks at each synchronisation that the warp takes part in.
    now: u32,
    /// What every lane knows.
    known: VectorClock,
    /// All that some lanes know, where that is more. No lane is in two.
    groups: Vec<(Mask, VectorClock)>,
    /// An index into [`Order::knowledge`].
    knowledge: u32,
}

impl Timeline {
    /// What all of `lanes` know, or at least what every lane does.
    #[inline(always)]
    fn known_to(&self, lanes: Mask) -> &VectorClock {
        self.groups.iter().find(|(group, _)| lanes & !group == 0).map_or(&self.known, |(_, clock)| clock)
    }

    /// The clocks of any of `lanes`.
    #[inline(always)]
    fn clocks(&self, lanes: Mask) -> impl Iterator<Item = &VectorClock> {
        let groups = self.groups.iter().filter(move |(group, _)| lanes & group != 0);
        std::iter::once(&self.known).chain(groups.map(|(_, clock)| clock))
    }

    /// Applies `learn` to the clock of each of `threads`.
    fn change(&mut self, threads: Threads, learn: impl Fn(&mut VectorClock)) {
        if threads.are_all {
            learn(&mut self.known);
            return self.groups.iter_mut().for_each(|(_, clock)| learn(clock));
        }
        let mut rest = threads.lanes;
        for index in 0..self.groups.len() {
            let (group, clock) = &mut self.groups[index];
            let others = *group & !threads.lanes;
            if others != *group {
                let unchanged = (others != 0).then(|| (others, clock.clone()));
                *group &= threads.lanes;
                rest &= !*group;
                learn(clock);
                self.groups.extend(unchanged);
            }
        }
        if rest != 0 {
            let mut clock = self.known.clone();
            learn(&mut clock);
            self.groups.push((rest, clock));
        }
    }
}

/// What some lanes of a warp know of whole agents. Each time that it takes is the first after the accesses in question.
#[derive(Clone, Copy)]
pub(super) struct View<'o> {
    clock: &'o VectorClock,
    warps: usize,
    /// Whether the other lanes know as much.
    pub is_whole_warps: bool,
}

impl View<'_> {
    /// Whether `earlier` is over for a write through `proxy`.
    #[inline(always)]
    pub fn is_past(self, earlier: &Stamp, proxy: Option<Proxy>) -> bool {
        let after = earlier.time.saturating_add(1);
        match earlier.flags & (Stamp::WRITE | Stamp::IN_FLIGHT) {
            0 => self.follows_reads(earlier.agent, after),
            Stamp::WRITE => self.follows_writes(earlier.agent, after, proxy),
            _ => false,
        }
    }

    #[inline(always)]
    pub fn follows_reads(self, agent: u16, time: u32) -> bool {
        let agent = usize::from(agent);
        time <= self.clock.get(agent) || (agent < self.warps && time <= self.clock.get(self.warps + agent))
    }

    /// For an access through `proxy`, a warp's writes also need its fence.
    #[inline(always)]
    pub fn follows_writes(self, agent: u16, time: u32, proxy: Option<Proxy>) -> bool {
        let agent = usize::from(agent);
        let is_fenced =
            |proxy: Proxy| time <= self.clock.get(proxy_component(proxy as usize, agent, self.warps));
        time <= self.clock.get(agent) && (agent >= self.warps || proxy.is_none_or(is_fenced))
    }
}

#[inline(always)]
fn proxy_component(proxy: usize, warp: usize, warps: usize) -> usize {
    (proxy + 2) * warps + warp
}

/// The components are: the warps; the warps again, for their reads alone; for each [`Proxy`] the warps once more, as
/// far as a proxy fence has covered them; and the agents.
#[derive(Default)]
pub(crate) struct Order {
    warps: Vec<Timeline>,
    agents: HashMap<Agent, u16, foldhash::fast::FixedState>,
    /// By [`Scope`], what fences have covered.
    fenced: [VectorClock; Scope::ALL.len()],
    /// The steps whose accesses are strong only within their block, in order, and how many warps a block has.
    block_scoped: (Vec<Pc>, usize),
    /// All that strong writes have made available to other clusters.
    published: VectorClock,
    /// What [`Stamp::origin`] indexes. It stays empty until a thread learns of another cluster.
    pub knowledge: Vec<Knowledge>,
    /// As in [`crate::Options`].
    pub replicates_values: bool,
    /// A write that the current access follows without the proxy fence that it needs. The access goes through all the
    /// same, and whoever made it takes this.
    pub unfenced: Cell<Option<Stamp>>,
    /// Each read and write that the current access has let race, since the read may be dropped. It takes these too.
    pub excused: RefCell<Vec<(Stamp, Stamp)>>,
}

impl Order {
    pub fn new(warps: usize, replicates_values: bool) -> Self {
        let known = VectorClock::zeros(2 * warps);
        Self {
            warps: vec![Timeline { known, ..Timeline::default() }; warps],
            replicates_values,
            ..Self::default()
        }
    }

    /// For a cluster of several blocks, in which the accesses of these `steps` have `.cta` scope.
    pub fn with_blocks(self, warps_per_block: usize, steps: &[Pc]) -> Self {
        let steps = if warps_per_block < self.warps.len() { steps.to_vec() } else { Vec::new() };
        Self { block_scoped: (steps, warps_per_block), ..self }
    }

    /// Whether both accesses are strong, and each is within the other's scope.
    #[inline(always)]
    pub fn are_mutually_strong(&self, one: &Stamp, other: &Stamp) -> bool {
        let (steps, per_block) = &self.block_scoped;
        let reaches = |own: &Stamp| steps.binary_search(&own.pc).is_err();
        let share_a_block = || usize::from(one.warp) / per_block == usize::from(other.warp) / per_block;
        one.flags & other.flags & Stamp::STRONG != 0
            && (steps.is_empty() || reaches(one) && reaches(other) || share_a_block())
    }

    pub fn warp_count(&self) -> usize {
        self.warps.len()
    }

    /// What the threads of `later` know.
    #[inline(always)]
    pub(super) fn view(&self, later: &Stamp) -> View<'_> {
        let timeline = &self.warps[usize::from(later.warp)];
        let clock = timeline.known_to(later.lanes);
        View { clock, warps: self.warps.len(), is_whole_warps: std::ptr::eq(clock, &timeline.known) }
    }

    /// The component of `agent`.
    pub fn component(&mut self, agent: Agent) -> u16 {
        let next = proxy_component(Proxy::COUNT, self.agents.len(), self.warps.len());
        *self.agents.entry(agent).or_insert(next.try_into().unwrap_or(u16::MAX))
    }

    pub fn is_component(&self, agent: Agent, component: u16) -> bool {
        self.agents.get(&agent) == Some(&component)
    }

    /// The [`Stamp::time`] and the [`Stamp::origin`] of what `warp` does now.
    #[inline(always)]
    pub fn now(&self, warp: usize) -> (u32, u32) {
        (self.warps[warp].now, self.warps[warp].knowledge)
    }

    /// Whether any lane of `warp` knows that `component` has passed `time`.
    #[inline(always)]
    pub fn knows(&self, warp: usize, component: u16, time: u32) -> bool {
        self.warps[warp].clocks(Mask::MAX).any(|clock| time < clock.get(component.into()))
    }

    /// Whether any lane of `warp` follows `earlier`.
    pub fn follows(&self, warp: usize, earlier: &Stamp) -> bool {
        let mut clocks = self.warps[warp].clocks(Mask::MAX);
        clocks.any(|clock| earlier.lanes & !earlier.lanes_known_to(clock, self.warps.len()) == 0)
    }

    /// Whether `warp` made `earlier`, or follows at least one of its lanes.
    pub fn follows_a_lane(&self, warp: usize, earlier: &Stamp) -> bool {
        let mut clocks = self.warps[warp].clocks(Mask::MAX);
        usize::from(earlier.warp) == warp
            || clocks.any(|clock| earlier.lanes & earlier.lanes_known_to(clock, self.warps.len()) != 0)
    }

    /// Whether all that `clock` holds of the other warps precedes what `threads` do now.
    pub fn covers(&self, threads: Threads, clock: &VectorClock) -> bool {
        let known = self.warps[threads.warp].known_to(threads.lanes);
        let is_known = |other: usize| {
            clock.lane_times(other).iter().zip(known.lane_times(other)).all(|(&own, known)| own <= known)
        };
        let others = || (0..self.warps.len()).filter(|&other| other != threads.warp);
        others().all(|other| clock.get(other) <= known.get(other)) && others().all(is_known)
    }

    /// Those lanes of `earlier` whose access might not precede what the threads of `later` do now.
    #[inline(always)]
    pub fn concurrent(&self, earlier: &Stamp, later: &Stamp) -> Mask {
        let timeline = &self.warps[usize::from(later.warp)];
        if earlier.time < timeline.known.get(earlier.agent.into()) {
            return 0;
        }
        // If several lanes come later, each earlier lane differs from at least one of them.
        let is_own = later.lanes.is_power_of_two() && earlier.agent == u16::from(later.warp);
        match earlier.lanes & !if is_own { later.lanes } else { 0 } {
            0 => 0,
            others => others & !earlier.lanes_known_to(timeline.known_to(later.lanes), self.warps.len()),
        }
    }

    /// Lets `read` race with `write` if it may be a redundant thread's read of what `write` then updates in place.
    #[cold]
    pub fn excuse(&self, read: Stamp, write: &Stamp) -> bool {
        let may_be_dropped = read.has(Stamp::DROPS) && !read.has(Stamp::STRONG);
        let is_excused = may_be_dropped && read.pc < write.pc && !write.is_asynchronous();
        self.excused.borrow_mut().extend(is_excused.then_some((read, *write)));
        is_excused
    }

    /// Whether a fence for `proxy` lies between `earlier` and `later`.
    #[inline(always)]
    pub fn is_proxied(&self, earlier: &Stamp, proxy: Proxy, later: &Stamp) -> bool {
        let known = self.warps[usize::from(later.warp)].known_to(later.lanes);
        // Several lanes wrote the same value.
        earlier.lanes
            & known.lanes_past(
                proxy_component(proxy as usize, earlier.warp.into(), self.warps.len()),
                earlier.time,
            )
            != 0
    }

    pub fn is_published_to_grid(&self, stamp: &Stamp) -> bool {
        !self.published.is_empty()
            && stamp.lanes & !stamp.lanes_known_to(&self.published, self.warps.len()) == 0
    }

    #[inline(always)]
    fn tick(&mut self, warp: usize) -> u32 {
        let timeline = &mut self.warps[warp];
        timeline.now = timeline.now.saturating_add(1);
        timeline.now
    }

    /// Gives the warp's later accesses a new origin, if it has learnt something of other clusters.
    fn note_knowledge(&mut self, warp: usize) {
        let timeline = &mut self.warps[warp];
        if timeline.clocks(Mask::MAX).all(|clock| clock.remote.is_empty()) {
            return;
        }
        let groups = timeline.groups.iter().filter(|(_, clock)| clock.remote != timeline.known.remote);
        let groups = groups.map(|(lanes, clock)| (*lanes, clock.remote.clone()));
        let knowledge = Vec::from_iter(groups.chain([(Mask::MAX, timeline.known.remote.clone())]));
        self.knowledge.resize(self.knowledge.len().max(1), Knowledge::new());
        if self.knowledge[timeline.knowledge as usize] != knowledge {
            timeline.knowledge = self.knowledge.len() as u32;
            self.knowledge.push(knowledge);
        }
    }

    /// The whole warp is at one instruction that needs all its lanes. What one has waited for holds for all from here on.
    #[inline(always)]
    pub fn gather(&mut self, warp: usize) {
        if !self.warps[warp].groups.is_empty() {
            self.join_groups(warp);
        }
    }

    #[inline(never)]
    fn join_groups(&mut self, warp: usize) {
        let Timeline { known, groups, .. } = &mut self.warps[warp];
        groups.drain(..).for_each(|(_, clock)| known.join(&clock));
        self.note_knowledge(warp);
    }

    /// The whole warp has exchanged registers, so its reads are over.
    #[inline(always)]
    pub fn converge(&mut self, warp: usize) {
        self.gather(warp);
        let now = self.tick(warp);
        let reads = self.warps.len() + warp;
        self.warps[warp].known.raise(reads, now);
    }

    /// `__syncwarp`.
    pub fn synchronize(&mut self, threads: Threads) {
        if threads.are_all {
            self.gather(threads.warp);
            let now = self.tick(threads.warp);
            return self.warps[threads.warp].known.raise(threads.warp, now);
        }
        let mut clock = VectorClock::default();
        self.release(threads, &mut clock);
        let groups = &mut self.warps[threads.warp].groups;
        groups.iter_mut().for_each(|(group, _)| *group &= !threads.lanes);
        groups.retain(|(group, _)| *group != 0);
        groups.push((threads.lanes, clock));
        self.note_knowledge(threads.warp);
    }

    /// Adds all that `threads` have done or know of to `clock`, to hand to others.
    pub fn release(&mut self, threads: Threads, clock: &mut VectorClock) {
        let now = self.tick(threads.warp);
        self.warps[threads.warp].clocks(threads.lanes).for_each(|known| clock.join(known));
        clock.raise_lanes(threads.warp, threads.lanes, now);
    }

    /// As [`Self::release`] for a relaxed operation, which hands on only what a fence has covered.
    pub fn release_fenced(&mut self, threads: Threads, scope: Scope, clock: &mut VectorClock) {
        if !self.fenced[scope as usize].is_empty() || !self.knowledge.is_empty() {
            let mut all = VectorClock::default();
            self.release(threads, &mut all);
            clock.join(&all.meet(&self.fenced[scope as usize]));
        }
    }

    pub fn acquire(&mut self, threads: Threads, clock: &VectorClock) {
        self.warps[threads.warp].change(threads, |known| known.join(clock));
        if !clock.remote.is_empty() {
            self.note_knowledge(threads.warp);
        }
    }

    pub fn knows_remote(&self, threads: Threads, remote: &Remote) -> bool {
        self.warps[threads.warp].known_to(threads.lanes).remote.includes(remote)
    }

    /// `threads` have waited for all that `agent` did before `time`.
    pub fn await_agent(&mut self, threads: Threads, agent: Agent, time: u32) {
        let component = self.component(agent).into();
        self.warps[threads.warp].change(threads, |known| known.raise(component, time));
    }

    pub fn fence(&mut self, threads: Threads, scope: Scope) {
        let mut clock = VectorClock::default();
        self.release(threads, &mut clock);
        self.fenced[..=scope as usize].iter_mut().for_each(|fenced| fenced.join(&clock));
    }

    pub fn fence_proxy(&mut self, threads: Threads, proxy: Proxy) {
        let first = proxy_component(proxy as usize, 0, self.warps.len());
        let count = self.warps.len();
        let now = self.tick(threads.warp);
        self.warps[threads.warp].change(threads, |known| {
            known.copy_to(first, count);
            known.raise_lanes(first + threads.warp, threads.lanes, now);
        });
    }

    /// What a strong write by `threads` hands to others as far away as `scope`.
    pub fn publish(&mut self, threads: Threads, scope: Scope) -> Released {
        let released = Scope::ALL.map(|own| {
            let mut clock = VectorClock::default();
            if own <= scope {
                self.release_fenced(threads, own, &mut clock);
            }
            (!clock.is_empty()).then(|| Arc::new(clock))
        });
        released[Scope::Grid as usize].iter().for_each(|clock| self.published.join(clock));
        released
    }
}
