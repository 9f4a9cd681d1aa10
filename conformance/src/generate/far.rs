//! Cases in which a tensor's offsets pass 2^31 and 2^32: a small call after rows of zeros that use no memory.

use std::collections::BTreeSet;

use dsconform_tensor::Call;

use super::generation::Generation;
use super::plan::Kind;
use crate::Backend;
use crate::domain::{Coordinate, Far, Point};
use crate::ops::slices::{extent, tensor_named};
use crate::zero_prefix::ZeroPrefix;

/// This is far enough past 2^32 elements that a wrapped offset does not land on the first rows.
const TARGET_ELEMENTS: usize = 5 << 30;
/// Below this many bytes no 32-bit offset can wrap.
const SAFE_BYTES: usize = 1 << 31;
/// Widths are cut back in steps that keep tiles and scale groups whole.
const ROUND: usize = 128;

/// How many elements each row of the far dimension adds to `tensor`.
fn per_row(shape_only: &Call, point: &Point, far: &Far, tensor: &str) -> usize {
    let rows = extent(&point.domain, shape_only, far.dimensions[0]).max(1);
    tensor_named(shape_only, tensor).map_or(0, |own| own.element_count() / rows)
}

impl Generation<'_> {
    /// Raises the axes of `start` that widen `tensor` until it passes the target size, or they reach their limits.
    fn widened(&self, start: &Point, far: &Far, tensor: &str, takes_all: bool) -> Point {
        let width = |point: &Point| {
            self.search.shape_only(point).map_or(0, |shape_only| per_row(&shape_only, point, far, tensor))
        };
        let mut point = start.clone();
        let wanted = TARGET_ELEMENTS.div_ceil(far.most).min(far.widest);
        let is_taken = |point: &Point| takes_all || self.search.admits(point);
        // Batch sizes stay small, since serving never has many sequences of the longest length.
        let axes = start.domain.axes.iter().enumerate();
        for (index, axis) in
            axes.filter(|(_, axis)| !(axis.is_count() && start.domain.independent.contains(&axis.name)))
        {
            let own = Coordinate::Axis(index);
            let sizes = axis.serving_values();
            let doubled = point.with(&[(own, 2 * point.get(own).max(ROUND.min(axis.most / 2)))]);
            let probes = [doubled, point.with(&[(own, sizes[0].max(2 * point.get(own)))])];
            if width(&point) >= wanted || probes.iter().all(|probe| width(probe) <= width(&point)) {
                continue;
            }
            let largest = axis.published.last().copied().unwrap_or(axis.most);
            for size in sizes.into_iter().filter(|&size| size <= largest) {
                let next = point.with(&[(own, size)]);
                if width(&point) < wanted && width(&next) > width(&point) && is_taken(&next) {
                    point = next;
                }
            }
            let enough = (point.get(own) * wanted).div_ceil(width(&point).max(1)).next_multiple_of(ROUND);
            let narrower = point.with(&[(own, enough.min(point.get(own)))]);
            if width(&narrower) >= wanted && is_taken(&narrower) {
                point = narrower;
            }
        }
        point
    }

    /// Lists the tensors that pass 2 GiB at `point` when `far` has `rows` rows, with their element counts.
    fn past_32_bits(&self, point: &Point, far: &Far, rows: usize) -> Vec<(&'static str, usize)> {
        let Some(shape_only) = self.search.shape_only(point) else { return Vec::new() };
        let tensors = far.dimensions.iter().flat_map(|dimension| point.domain.along(dimension));
        let sizes = tensors.filter_map(|(name, _)| {
            let elements = rows * per_row(&shape_only, point, far, name);
            (elements * tensor_named(&shape_only, name)?.dtype().size() > SAFE_BYTES)
                .then_some((name, elements))
        });
        sizes.collect()
    }

    /// The smallest change of features that gives the call the optional `tensor`.
    fn having(&self, point: &Point, tensor: &str) -> Vec<(Coordinate, usize)> {
        let features = (0..point.domain.features.len()).map(Coordinate::Feature);
        let changes =
            features.flat_map(|own| self.search.values(own).iter().map(move |&value| vec![(own, value)]));
        let has_it = |change: &Vec<_>| {
            self.search
                .shape_only(&point.with(change))
                .is_some_and(|shape_only| tensor_named(&shape_only, tensor).is_some())
        };
        [Vec::new()].into_iter().chain(changes).find(has_it).unwrap_or_default()
    }

    pub(super) fn add_far_cases(&mut self, far: &Far) {
        let domain = self.base.domain.clone();
        let needed = domain.needed(far.needs);
        let mut covered = BTreeSet::new();
        for (tensor, _) in far.dimensions.iter().flat_map(|own| domain.along(own)) {
            let needed = [needed.clone(), self.having(&self.search.origin.with(&needed), tensor)].concat();
            let start =
                self.search.near(&self.base, &needed).or_else(|| self.search.near(&self.base, &needed[1..]));
            let whole = self.search.origin.with(&needed);
            let in_serving = self.past_32_bits(&self.widened(&whole, far, tensor, true), far, far.most);
            if in_serving.iter().all(|(name, _)| *name != tensor) {
                continue;
            }
            self.plan.far_tensors.push(tensor);
            // The emulator can skip the blocks of the zero rows and a GPU can afford them, but a CPU can do neither.
            let can_run = far.is_idle || self.effort.device != Backend::Cpu;
            let Some(start) = start.as_ref().filter(|_| can_run && !covered.contains(tensor)) else {
                continue;
            };
            let point = self.widened(start, far, tensor, false);
            let Some(shape_only) = self.search.shape_only(&point) else { continue };
            let rows = TARGET_ELEMENTS.div_ceil(per_row(&shape_only, &point, far, tensor).max(1));
            // The zero rows cost the emulator nothing, so it takes the axis to its limit.
            let rows = if self.effort.device == Backend::Gpu { rows.min(far.most) } else { far.most };
            let step_limit =
                (self.effort.device == Backend::Emulator && !far.is_idle).then(|| self.effort.step_limit());
            let prefix = ZeroPrefix { far: *far, rows, step_limit };
            let passed = self.past_32_bits(&point, far, rows);
            let is_taken = |long: Call| self.search.support.objections(&long).is_empty();
            if passed.iter().any(|(name, _)| *name == tensor)
                && prefix.apply(&point.domain, &shape_only).is_ok_and(is_taken)
            {
                let past_2_32 = passed.iter().filter(|&&(_, elements)| elements > 1 << 32);
                covered.extend(past_2_32.map(|&(name, _)| name));
                let label = format!("far-{}-of-{tensor}", far.dimensions[0]);
                self.add_as(&label, point, Kind::Far(prefix, passed));
            }
        }
    }
}
