//! The happens-before relation within a cluster, as vector clocks.
//!
//! Each warp has a component. So has each [`Agent`] of asynchronous work: waiting for it advances that
//! component, and the knowledge then spreads through barriers like any other.

use std::cell::Cell;
use std::collections::HashMap;

use super::Stamp;
use crate::kernel::{Proxy, Scope};
use crate::registers::{LANES, Mask, members};

/// For each component, a time: what happened there earlier is known. Missing components are zero.
#[derive(Clone, Default)]
pub(crate) struct VectorClock(Vec<u32>);

impl VectorClock {
    #[inline(always)]
    pub fn get(&self, component: usize) -> u32 {
        self.0.get(component).copied().unwrap_or(0)
    }

    pub fn raise(&mut self, component: usize, time: u32) {
        self.0.resize(self.0.len().max(component + 1), 0);
        self.0[component] = self.0[component].max(time);
    }

    pub fn join(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(own, &other)| *own = other.max(*own));
    }

    fn meet(mut self, other: &Self) -> Self {
        self.0.iter_mut().enumerate().for_each(|(component, own)| *own = other.get(component).min(*own));
        self
    }
}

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

#[derive(Clone, Default)]
struct Timeline {
    /// Ticks at each synchronisation that the warp takes part in.
    now: u32,
    /// What every lane knows.
    known: VectorClock,
    /// What lane `i` knows of lane `j` beyond that, from a `__syncwarp` of only some lanes.
    known_by_lane: Option<Box<[[u32; LANES]; LANES]>>,
    /// The time of the latest shuffle, vote or the like of the whole warp. Its reads before then are over.
    reads_over: u32,
}

/// The components are: the warps; one that becomes 1 once a warp has acquired from earlier clusters; for each [`Proxy`]
/// the warps again, as far as a proxy fence has covered them; and the agents.
#[derive(Default)]
pub(crate) struct Order {
    warps: Vec<Timeline>,
    agents: HashMap<Agent, u16>,
    /// By [`Scope`], what fences have covered.
    fenced: [VectorClock; 2],
    /// By [`Scope`], what of that strong writes have made available to strong reads.
    published: [VectorClock; 2],
    /// As in [`crate::Options`].
    pub replicates_values: bool,
    /// A write that the current access follows without the proxy fence that it needs. The access goes through all the
    /// same, and whoever made it takes this.
    pub unfenced: Cell<Option<Stamp>>,
}

impl Order {
    pub fn new(warps: usize, replicates_values: bool) -> Self {
        Self { warps: vec![Timeline::default(); warps], replicates_values, ..Self::default() }
    }

    #[inline(always)]
    fn proxy_component(&self, proxy: usize, warp: usize) -> usize {
        (proxy + 1) * self.warps.len() + 1 + warp
    }

    /// The component of `agent`.
    pub fn component(&mut self, agent: Agent) -> u16 {
        let next = self.proxy_component(Proxy::COUNT, self.agents.len());
        *self.agents.entry(agent).or_insert(next.try_into().unwrap_or(u16::MAX))
    }

    pub fn is_component(&self, agent: Agent, component: u16) -> bool {
        self.agents.get(&agent) == Some(&component)
    }

    #[inline(always)]
    pub fn now(&self, warp: usize) -> u32 {
        self.warps[warp].now
    }

    #[inline(always)]
    pub fn knows(&self, warp: usize, component: u16, time: u32) -> bool {
        time < self.warps[warp].known.get(component.into())
    }

    /// Whether all that `clock` holds of the warps precedes what `warp` does now.
    pub fn covers(&self, warp: usize, clock: &VectorClock) -> bool {
        let known = &self.warps[warp].known;
        (0..self.warps.len()).all(|other| other == warp || clock.get(other) <= known.get(other))
    }

    /// Those lanes of `earlier` whose access might not precede what the threads of `later` do now.
    #[inline(always)]
    pub fn concurrent(&self, earlier: &Stamp, later: &Stamp) -> Mask {
        if self.knows(later.warp.into(), earlier.agent, earlier.time) {
            return 0;
        }
        // If several lanes come later, each earlier lane differs from at least one of them.
        if !later.lanes.is_power_of_two() {
            return earlier.lanes;
        }
        let others = earlier.lanes & !later.lanes;
        match &self.warps[usize::from(later.warp)].known_by_lane {
            _ if earlier.agent != u16::from(later.warp) => earlier.lanes,
            None => others,
            Some(known) => members(others)
                .filter(|&other| earlier.time >= known[later.lane()][other])
                .map(|other| 1 << other)
                .sum(),
        }
    }

    /// Whether `read` may be a redundant thread's read of what `write` then updates in place.
    #[inline(always)]
    pub fn is_redundant_read(&self, read: &Stamp, write: &Stamp) -> bool {
        self.replicates_values && read.pc < write.pc && !(read.is_asynchronous() || write.is_asynchronous())
    }

    /// Whether a fence for `proxy` lies between `earlier` and what `warp` does now.
    #[inline(always)]
    pub fn is_proxied(&self, earlier: &Stamp, proxy: Proxy, warp: usize) -> bool {
        earlier.time < self.warps[warp].known.get(self.proxy_component(proxy as usize, earlier.warp.into()))
    }

    #[inline(always)]
    pub fn read_is_over(&self, warp: usize, time: u32) -> bool {
        time < self.warps[warp].reads_over
    }

    /// Whether what earlier clusters published precedes what `warp` does now.
    #[inline(always)]
    pub fn follows_earlier_clusters(&self, warp: usize) -> bool {
        self.warps[warp].known.get(self.warps.len()) > 0
    }

    pub fn is_published_to_grid(&self, stamp: &Stamp) -> bool {
        stamp.time < self.published[Scope::Grid as usize].get(stamp.agent.into())
    }

    fn tick(&mut self, warp: usize) -> &mut Timeline {
        let timeline = &mut self.warps[warp];
        timeline.now = timeline.now.saturating_add(1);
        timeline
    }

    /// The whole warp has exchanged registers.
    pub fn converge(&mut self, warp: usize) {
        let timeline = self.tick(warp);
        timeline.reads_over = timeline.now;
    }

    /// `__syncwarp` among `lanes`, which may be all that are left of the warp.
    pub fn sync_lanes(&mut self, warp: usize, lanes: Mask, is_whole_warp: bool) {
        let timeline = self.tick(warp);
        if is_whole_warp {
            timeline.known.raise(warp, timeline.now);
            return;
        }
        let known = timeline.known_by_lane.get_or_insert_default();
        let mut shared: [u32; LANES] =
            std::array::from_fn(|other| members(lanes).map(|lane| known[lane][other]).max().unwrap_or(0));
        members(lanes).for_each(|lane| shared[lane] = timeline.now);
        members(lanes).for_each(|lane| known[lane] = shared);
    }

    /// Adds all that the warp has done or knows of to `clock`, to hand to others.
    pub fn release(&mut self, warp: usize, clock: &mut VectorClock) {
        let timeline = self.tick(warp);
        clock.join(&timeline.known);
        clock.raise(warp, timeline.now);
    }

    /// As [`Self::release`] for a relaxed operation, which hands on only what a fence has covered.
    pub fn release_fenced(&mut self, warp: usize, scope: Scope, clock: &mut VectorClock) {
        if !self.fenced[scope as usize].0.is_empty() {
            let mut all = VectorClock::default();
            self.release(warp, &mut all);
            clock.join(&all.meet(&self.fenced[scope as usize]));
        }
    }

    pub fn acquire(&mut self, warp: usize, clock: &VectorClock) {
        self.warps[warp].known.join(clock);
    }

    /// The warp has waited for all that `agent` did before `time`.
    pub fn await_agent(&mut self, warp: usize, agent: Agent, time: u32) {
        let component = self.component(agent);
        self.warps[warp].known.raise(component.into(), time);
    }

    pub fn fence(&mut self, warp: usize, scope: Scope) {
        let mut clock = VectorClock::default();
        self.release(warp, &mut clock);
        self.fenced[..=scope as usize].iter_mut().for_each(|fenced| fenced.join(&clock));
    }

    pub fn fence_proxy(&mut self, warp: usize, proxy: Proxy) {
        let first = self.proxy_component(proxy as usize, 0);
        let count = self.warps.len();
        let Timeline { now, known, .. } = self.tick(warp);
        for other in 0..count {
            known.raise(first + other, if other == warp { *now } else { known.get(other) });
        }
    }

    /// A strong write, which others as far away as `scope` can read.
    pub fn publish(&mut self, warp: usize, scope: Scope) {
        for &scope in &[Scope::Cluster, Scope::Grid][..=scope as usize] {
            let mut published = std::mem::take(&mut self.published[scope as usize]);
            self.release_fenced(warp, scope, &mut published);
            self.published[scope as usize] = published;
        }
    }

    /// A strong read, of what others as far away as `scope` can have written.
    pub fn observe(&mut self, warp: usize, scope: Scope) {
        let earlier_clusters = self.warps.len();
        let known = &mut self.warps[warp].known;
        known.join(&self.published[Scope::Cluster as usize]);
        if scope == Scope::Grid {
            known.raise(earlier_clusters, 1);
        }
    }
}
