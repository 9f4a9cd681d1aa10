//! One access by many lanes. Lanes are checked together where that can find no fault, and otherwise one by one.

use super::targets::Targets;
use super::turn::Turn;
use crate::memory::traffic::{self, Spread};
use crate::memory::{Access, Checked, PAGE, Stamp, rank_of};
use crate::registers::{LANES, Mask, each, members, span};
use crate::simd::{self, Simd};
use crate::syntax::Space;

/// `SIZE` bytes for each lane.
pub(super) type Data<const SIZE: usize> = [[u8; SIZE]; LANES];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    Read,
    Write,
    Both,
}

impl Turn<'_, '_> {
    #[inline(always)]
    fn count_global(&mut self, targets: &Targets, size: usize, sectors: u64, direction: Direction) {
        let counters = &mut self.cluster.counters;
        let lanes = targets.lanes_in(Space::Global);
        let bytes = u64::from(lanes.count_ones()) * size as u64;
        if direction != Direction::Write {
            let first = targets.address(lanes.trailing_zeros() as usize);
            counters.count_read(self.cluster.global.memory.index_of(first), bytes, sectors);
        }
        if direction != Direction::Read {
            counters.global_bytes_written += bytes;
            counters.global_sectors_written += sectors;
        }
        counters.global_bytes_wide += bytes * u64::from(size >= 16);
        if self.cluster.recorder.is_some() {
            self.record_global(targets, direction);
        }
    }

    #[cold]
    fn record_global(&mut self, targets: &Targets, direction: Direction) {
        let addresses = || members(targets.lanes_in(Space::Global)).map(|lane| targets.address(lane));
        for (writes, other) in [(false, Direction::Write), (true, Direction::Read)] {
            if direction != other {
                self.cluster.record(|recorder| recorder.access(self.warp.index, writes, addresses()));
            }
        }
    }

    #[inline(always)]
    fn count_shared<const SIZE: usize>(&mut self, simd: Simd, spread: Spread) {
        self.cluster.counters.shared_passes += spread.ideal_wavefronts::<SIZE>();
        self.cluster.counters.shared_bank_conflicts += spread.bank_conflicts::<SIZE>(simd);
    }

    #[inline(never)]
    pub fn count<const SIZE: usize>(&mut self, targets: &Targets, direction: Direction) {
        let [global, shared] = [Space::Global, Space::Shared].map(|space| targets.lanes_in(space));
        simd::widest!(simd => {
            if global != 0 {
                let sectors = match targets.spread(simd) {
                    Some((_, spread)) => spread.sectors(),
                    None => traffic::sectors(&targets.addresses(), global),
                };
                self.count_global(targets, SIZE, sectors, direction);
            }
            if shared != 0 {
                self.count_shared::<SIZE>(simd, Spread::new(simd, &targets.lows, shared));
            }
        })
    }

    /// Reads each lane's bytes. Global memory leaves the other lanes' `data` alone.
    #[inline(always)]
    pub fn gather<const SIZE: usize>(
        &mut self,
        simd: Simd,
        targets: &Targets,
        access: &Access,
        data: &mut Data<SIZE>,
    ) -> Checked {
        let Some((space, spread)) = targets.spread(simd) else {
            return self.gather_apart(targets, access, data);
        };
        let first = targets.address(spread.lanes.trailing_zeros() as usize);
        let rank = self.warp.rank;
        let cluster = &mut *self.cluster;
        let is_read = match space {
            Space::Global => cluster.global.gather_unwatched(first, spread, data),
            Space::Local => false,
            _ if spread.is_uniform() => {
                let mut bytes = [0; SIZE];
                let read = self.read_outlined(space, &access.by_all(spread.lanes), first, &mut bytes);
                *data = [bytes; LANES];
                read.is_ok()
            }
            Space::Shared if rank_of(first) == Some(rank) && !access.stamp.has(Stamp::STRONG) => {
                cluster.shared.gather(&cluster.order, access, rank, spread, data)
            }
            _ => false,
        };
        match space {
            _ if !is_read => return self.gather_apart(targets, access, data),
            Space::Global => self.count_global(targets, SIZE, spread.sectors(), Direction::Read),
            Space::Shared => self.count_shared::<SIZE>(simd, spread),
            _ => {}
        }
        Ok(())
    }

    /// The same for any lanes. Those that read the same bytes still go together.
    #[inline(never)]
    pub fn gather_apart<const SIZE: usize>(
        &mut self,
        targets: &Targets,
        access: &Access,
        data: &mut Data<SIZE>,
    ) -> Checked {
        for (space, mut lanes) in targets.by_space() {
            let mut may_share = space != Space::Local;
            while let Some(first) = members(lanes).next() {
                let group = if may_share { lanes & targets.like(first) } else { 1 << first };
                let mut bytes = [0; SIZE];
                may_share = group != 1 << first;
                match self.read(space, &access.by_all(group), targets.address(first), &mut bytes) {
                    // The lanes retry one by one, to find the one that faults.
                    Err(_) if may_share => may_share = false,
                    Err(violation) => return Err(violation),
                    Ok(()) => {
                        members(group).for_each(|lane| data[lane] = bytes);
                        lanes &= !group;
                    }
                }
            }
        }
        self.count::<SIZE>(targets, Direction::Read);
        Ok(())
    }

    /// Writes each lane's bytes.
    #[inline(always)]
    pub fn scatter<const SIZE: usize>(
        &mut self,
        simd: Simd,
        targets: &Targets,
        access: &Access,
        data: &Data<SIZE>,
    ) -> Checked {
        let Some((space, spread)) = targets.spread(simd) else {
            return self.scatter_apart(targets, access, data);
        };
        let cluster = &mut *self.cluster;
        let mut lanes = spread.lanes;
        if space == Space::Global {
            for (first, last) in spread.runs(spread.followers(SIZE) & spread.neighbours(PAGE)) {
                let run = data[first..=last].as_flattened();
                if cluster.global.write_fresh(&access.by(first), targets.address(first), SIZE, run) {
                    lanes &= !span(first, last + 1 - first);
                }
            }
            self.count_global(targets, SIZE, spread.sectors(), Direction::Write);
        } else if space == Space::Shared {
            if !spread.is_uniform() {
                lanes = cluster.shared.scatter(&cluster.order, access, self.warp.rank, spread, data);
            }
            self.count_shared::<SIZE>(simd, spread);
        }
        if lanes == 0 { Ok(()) } else { self.write_lanes(targets, space, lanes, access, data) }
    }

    /// The same for any lanes.
    #[inline(never)]
    pub fn scatter_apart<const SIZE: usize>(
        &mut self,
        targets: &Targets,
        access: &Access,
        data: &Data<SIZE>,
    ) -> Checked {
        self.count::<SIZE>(targets, Direction::Write);
        targets
            .by_space()
            .try_for_each(|(space, lanes)| self.write_lanes(targets, space, lanes, access, data))
    }

    /// Lanes that store the same value to the same shared bytes go together.
    #[inline(never)]
    fn write_lanes<const SIZE: usize>(
        &mut self,
        targets: &Targets,
        space: Space,
        mut lanes: Mask,
        access: &Access,
        data: &Data<SIZE>,
    ) -> Checked {
        let mut may_share = space == Space::Shared && !access.stamp.has(Stamp::STRONG);
        while let Some(first) = members(lanes).next() {
            let mut group =
                if may_share && lanes != 1 << first { lanes & targets.like(first) } else { 1 << first };
            let is_one_value = |lanes: Mask| match lanes {
                Mask::MAX => data.as_flattened()[SIZE..] == data.as_flattened()[..SIZE * (LANES - 1)],
                _ => members(lanes).all(|lane| data[lane] == data[first]),
            };
            may_share = group != 1 << first && is_one_value(group);
            if !may_share {
                group = 1 << first;
            }
            self.write(space, &access.by_all(group), targets.address(first), &data[first])?;
            lanes &= !group;
        }
        Ok(())
    }
}

/// The word `index` of each lane's data, for each index. `WORDS` is `SIZE` in words, rounded up.
#[inline(always)]
pub(super) fn to_words<const SIZE: usize, const WORDS: usize>(
    simd: Simd,
    data: &Data<SIZE>,
) -> [[u32; LANES]; WORDS] {
    match SIZE {
        1 => [each(|lane| data.as_flattened()[lane].into()); WORDS],
        2 => {
            let halves: [u16; LANES] = bytemuck::pod_read_unaligned(data.as_flattened());
            [each(|lane| halves[lane].into()); WORDS]
        }
        _ => simd.unzip(bytemuck::pod_read_unaligned(data.as_flattened()), WORDS),
    }
}

/// The inverse of [`to_words`].
#[inline(always)]
pub(super) fn from_words<const SIZE: usize, const WORDS: usize>(
    simd: Simd,
    words: [[u32; LANES]; WORDS],
) -> Data<SIZE> {
    match SIZE {
        1 => bytemuck::cast::<[u8; LANES], _>(each(|lane| words[0][lane] as u8)),
        2 => bytemuck::cast::<[u16; LANES], _>(each(|lane| words[0][lane] as u16)),
        _ => bytemuck::cast(simd.zip(words, WORDS)),
    }
}
