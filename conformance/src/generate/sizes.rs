//! Cases that take one axis to a serving size, or all widths at once, with the rest as small as the kernel allows.

use super::generation::{Generation, variant_suffix};
use super::pairs::features_of;
use crate::domain::{Axis, Coordinate, Point};

/// Counts around the powers of two, where launchers switch kernels and tiles fill up.
const SWEPT_COUNTS: [usize; 18] = [2, 4, 5, 7, 8, 9, 16, 17, 31, 32, 33, 64, 65, 127, 128, 129, 256, 512];
/// Widths, in steps of their axis. For each tile size, one of them is a multiple of that size but not of the next.
const SWEPT_STEPS: [usize; 6] = [3, 6, 12, 24, 48, 96];
/// The most sets of features that one large size is tried with.
const MOST_VARIANTS: usize = 5;
/// The batch sizes for full-width cases: one token, a decode step, and a prefill with more tokens than a GPU has SMs.
const BATCHES: [usize; 3] = [1, 19, 300];
/// Each count is also tried up to this size at full width, since a workspace overflows with a product of sizes.
const LONG: usize = 8200;

impl Generation<'_> {
    /// An upper bound, at most `most`, on the count that `cost` affords. It searches upwards, as large calls are slow.
    fn bound(&self, point: &Point, index: usize, most: usize, cost: f64) -> usize {
        let cost_at = |size| self.search.cost(self.effort, &point.with(&[(Coordinate::Axis(index), size)]));
        let mut probes =
            std::iter::successors(Some(256), |size| Some(4 * size)).take_while(|&size| size < most);
        let is_too_much = |&size: &usize| cost_at(size).is_finite() && cost_at(size) > cost;
        if point.domain.axes[index].is_count() { probes.find(is_too_much).unwrap_or(most) } else { most }
    }

    /// The point near `start` with `size` on axis `index` and the values that the axis needs, if it fits `cost`.
    fn at_size(&self, start: &Point, index: usize, size: usize, cost: f64) -> Option<Point> {
        let own = (Coordinate::Axis(index), size);
        let needed = start.domain.needed(start.domain.axes[index].needs);
        // Large calls are slow to build, so the other values are settled first, at the size of `start`.
        let prepared = self.search.near(start, &needed).unwrap_or(start.clone());
        let point = match start.domain.axes[index].is_count() {
            true => (self.bound(&prepared, index, size, cost) == size).then(|| prepared.with(&[own])),
            false => self.search.near(&prepared, &[own]),
        };
        point.filter(|point| self.fits(point, cost))
    }

    /// Adds the cases that take one axis through its sizes.
    pub(super) fn add_axis_cases(&mut self, index: usize) {
        let axis = self.base.domain.axes[index];
        let base = self.base.clone();
        let needed = base.domain.needed(axis.needs);
        let start = self.search.near(&base, &needed).unwrap_or(base.clone());
        // Past the last threshold, more rows can only overflow an offset, which the far cases test.
        let has_far = base.domain.far.iter().any(|far| far.needs.starts_with(axis.name));
        let are_rows = axis.is_count() && (has_far || base.domain.independent.contains(&axis.name));
        let mut sizes = axis.serving_values();
        sizes.truncate(sizes.len() - usize::from(are_rows && sizes.len() > 4));
        let top = sizes[sizes.len() - 1];
        let cost = self.effort.for_limit();
        let limit = self.at_size(&base, index, top, cost);
        let limit = limit.or_else(|| {
            self.search.stretched(&start, index, self.bound(&start, index, top, cost), |point| {
                self.fits(point, cost)
            })
        });
        let Some(limit) = limit else { return };

        let reached = limit.get(Coordinate::Axis(index));
        sizes.retain(|&size| size < reached && self.effort.is_thorough);
        self.add_size(&axis, limit, 0);
        for &size in &sizes {
            let point = self.at_size(&base, index, size, cost / 8.0);
            point.into_iter().for_each(|point| self.add_size(&axis, point, 0));
        }
        if self.effort.is_thorough {
            sizes.iter().chain([&reached]).for_each(|&size| self.add_variants(index, size, size == reached));
            let swept = if axis.is_count() {
                SWEPT_COUNTS.to_vec()
            } else {
                SWEPT_STEPS.map(|steps| steps * axis.step).into()
            };
            for size in swept.into_iter().filter(|&size| size < reached) {
                let point = self.at_size(&base, index, size, self.effort.for_variant());
                point.into_iter().for_each(|point| self.add_size(&axis, point, 0));
            }
        }
    }

    fn add_size(&mut self, axis: &Axis, point: Point, variant: usize) {
        self.add(&format!("{}-{}{}", axis.name, point.size(axis.name), variant_suffix(variant)), point);
    }

    /// Adds cases of the same size with other features.
    fn add_variants(&mut self, index: usize, size: usize, is_limit: bool) {
        let axis = self.base.domain.axes[index];
        // A JIT kernel is compiled again for each width, but not for each count, so widths get fewer variants.
        let most = if axis.is_count() { MOST_VARIANTS } else { 1 + usize::from(size == axis.most) };
        // Each size starts at another pairwise point, so that ties break differently.
        for (variant, own) in (1..).zip(self.most_varied(most, size + index)) {
            let with_its_sizes = self.at_size(&own, index, size, self.effort.for_variant());
            let point = with_its_sizes.or_else(|| {
                let smallest = self.search.near(&self.base, &features_of(&own))?;
                // The first variant may cost more, since it is the only other case at the largest size.
                let may_cost_more = variant == 1 && is_limit;
                let cost =
                    if may_cost_more { self.effort.for_limit() / 4.0 } else { self.effort.for_variant() };
                self.at_size(&smallest, index, size, cost)
            });
            point.into_iter().for_each(|point| self.add_size(&axis, point, variant));
        }
    }

    /// Raises every width to the largest published value that is supported and affordable. The number of splits
    /// multiplies the cost, so it is raised only if `with_splits` is set.
    pub(super) fn full_width(&self, start: &Point, with_splits: bool) -> Point {
        let is_raised = |axis: &Axis| !axis.is_count() && (with_splits || axis.name != "splits");
        let widths = Vec::from_iter(start.domain.axes.iter().enumerate().filter(|(_, axis)| is_raised(axis)));
        let ranks = widths.iter().map(|(_, axis)| axis.published.len()).max().unwrap_or(0);
        let steps = (0..ranks).flat_map(|rank| {
            widths
                .iter()
                .filter_map(move |&(index, axis)| Some((Coordinate::Axis(index), *axis.published.get(rank)?)))
        });
        steps.fold(start.clone(), |point, step| {
            Some(point.with(&[step]))
                .filter(|next| self.fits(next, self.effort.for_variant()))
                .unwrap_or(point)
        })
    }

    /// Kernels are specialised for whole model shapes, so this adds every cheap pair of published widths.
    pub(super) fn pair_widths(&mut self) {
        let domain = self.base.domain.clone();
        let published = domain.axes.iter().enumerate().flat_map(|(index, axis)| {
            axis.published.iter().map(move |&size| (axis.name, (Coordinate::Axis(index), size)))
        });
        for (name, first) in published.clone() {
            for (other, second) in published.clone().filter(|(_, second)| first.0 < second.0) {
                let point = self.base.with(&[first, second]);
                if self.fits(&point, self.effort.for_small() / 16.0) {
                    self.add(&format!("{name}-{}-{other}-{}", first.1, second.1), point);
                }
            }
        }
    }

    /// Sets axis `index` of `point` to the largest affordable size up to `count`.
    fn with_count(&self, point: &Point, index: usize, count: usize) -> Option<Point> {
        let cost = 2.0 * self.effort.for_variant();
        let own = Coordinate::Axis(index);
        let most = self.bound(point, index, count, cost);
        self.search.stretched(&point.with(&[(own, 0)]), index, most, |point| self.fits(point, cost))
    }

    /// Adds cases with all widths raised at once, at each batch size. The first count is the tokens or sequences.
    pub(super) fn add_full_width_cases(&mut self) {
        let domain = self.base.domain.clone();
        let is_thorough = self.effort.is_thorough;
        let counts = Vec::from_iter((0..domain.axes.len()).filter(|&index| domain.axes[index].is_count()));
        let starts =
            [self.base.clone()].into_iter().chain(self.most_varied(if is_thorough { 3 } else { 0 }, 0));
        let wide =
            starts.enumerate().map(|(variant, start)| (variant, self.full_width(&start, variant == 2)));
        for (variant, wide) in Vec::from_iter(wide) {
            let suffix = variant_suffix(variant);
            let batches = BATCHES.into_iter().take(if is_thorough { BATCHES.len() } else { 1 });
            // The variants skip the decode step, which adds little to one token and a prefill.
            let batches = batches.step_by(if variant > 0 { 2 } else { 1 });
            let long = counts.iter().filter(|_| is_thorough && variant == 0).map(|&index| (index, LONG));
            for (index, count) in batches.map(|count| (counts[0], count)).chain(long) {
                let Some(point) = self.with_count(&wide, index, count) else { continue };
                let axis = domain.axes[index].name;
                self.add(&format!("full-width-{axis}-{}{suffix}", point.size(axis)), point);
            }
        }
    }
}
