//! The happens-before relation among a block's threads, as vector clocks over its warps.

use crate::registers::{LANES, Mask, members};

const MAX_WARPS: usize = 32;

/// For each warp, a time on its clock: what that warp did earlier is known to have happened.
#[derive(Clone, Copy, Default)]
pub(crate) struct VectorClock([u32; MAX_WARPS]);

impl VectorClock {
    pub fn join(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(own, other)| *own = other.max(*own));
    }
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
    /// What the warp knew at its latest fence.
    fenced: Option<VectorClock>,
}

pub(crate) struct Order {
    warps: Vec<Timeline>,
    /// What fences followed by strong writes have made available to strong reads.
    published: Option<VectorClock>,
}

impl Order {
    pub fn new(warps: usize) -> Self {
        Self { warps: vec![Timeline::default(); warps], published: None }
    }

    #[inline(always)]
    pub fn now(&self, warp: usize) -> u32 {
        self.warps[warp].now
    }

    /// Those of `lanes` in the warp `other` whose access at `time` might not precede what a thread does now.
    #[inline(always)]
    pub fn concurrent(&self, other: usize, lanes: Mask, time: u32, warp: usize, lane: usize) -> Mask {
        let timeline = &self.warps[warp];
        if time < timeline.known.0[other] {
            return 0;
        }
        let others = lanes & !(1 << lane);
        match &timeline.known_by_lane {
            _ if other != warp => lanes,
            None => others,
            Some(known) => {
                members(others).filter(|&other| time >= known[lane][other]).map(|other| 1 << other).sum()
            }
        }
    }

    #[inline(always)]
    pub fn read_is_over(&self, warp: usize, time: u32) -> bool {
        time < self.warps[warp].reads_over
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
            timeline.known.0[warp] = timeline.now;
            return;
        }
        let known = timeline.known_by_lane.get_or_insert_default();
        let mut shared = VectorClock::default();
        members(lanes).for_each(|lane| shared.join(&VectorClock(known[lane])));
        members(lanes).for_each(|lane| shared.0[lane] = timeline.now);
        members(lanes).for_each(|lane| known[lane] = shared.0);
    }

    /// All that the warp has done or knows of, to hand to others.
    pub fn release(&mut self, warp: usize) -> VectorClock {
        let timeline = self.tick(warp);
        let mut clock = timeline.known;
        clock.0[warp] = timeline.now;
        clock
    }

    pub fn acquire(&mut self, warp: usize, clock: &VectorClock) {
        self.warps[warp].known.join(clock);
    }

    pub fn fence(&mut self, warp: usize) {
        self.warps[warp].fenced = Some(self.release(warp));
    }

    /// A strong write: whoever reads it learns what preceded the writer's last fence.
    pub fn publish(&mut self, warp: usize) {
        if let Some(fenced) = &self.warps[warp].fenced {
            self.published.get_or_insert_default().join(fenced);
        }
    }

    /// A strong read.
    pub fn observe(&mut self, warp: usize) {
        if let Some(published) = self.published {
            self.acquire(warp, &published);
        }
    }
}
