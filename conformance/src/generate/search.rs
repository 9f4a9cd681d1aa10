//! Finds the points of a domain that a kernel supports. Its support is a black box, so this is a local search.

use std::cell::RefCell;
use std::collections::HashMap;

use dsconform_tensor::{Call, Generator};

use super::Effort;
use crate::Op;
use crate::domain::{Coordinate, Point};

/// If changing one value at a time finds no supported point, this many random points are tried.
const RESTARTS: usize = 400;
/// The number of objections that counts for a point that is not a valid call.
const INVALID: usize = 1000;

/// Values that must stay as they are.
pub(super) type Fixed<'a> = &'a [(Coordinate, usize)];

/// Which calls a kernel supports.
pub trait Support {
    /// Lists each reason why it would refuse this call, whose floating-point tensors have shapes but no values.
    fn objections(&self, shape_only: &Call) -> Vec<String>;

    /// The numbers that its conditions mention, which are good sizes to try.
    fn hints(&self) -> Vec<usize> {
        Vec::new()
    }
}

impl<F: Fn(&Call) -> Vec<String>> Support for F {
    fn objections(&self, shape_only: &Call) -> Vec<String> {
        self(shape_only)
    }
}

pub(super) struct Search<'a> {
    pub op: &'a dyn Op,
    pub support: &'a dyn Support,
    pub origin: Point,
    /// The values to try for each coordinate, cheapest first.
    values: HashMap<Coordinate, Vec<usize>>,
    known: RefCell<HashMap<Vec<usize>, usize>>,
    costs: RefCell<HashMap<Vec<usize>, f64>>,
}

impl<'a> Search<'a> {
    pub fn new(op: &'a dyn Op, support: &'a dyn Support) -> Self {
        let origin = Point::origin(op.domain());
        let hints = support.hints();
        let values = |coordinate| match coordinate {
            Coordinate::Feature(index) => Vec::from_iter(0..origin.domain.features[index].values.len()),
            Coordinate::Axis(index) => {
                let axis = origin.domain.axes[index];
                let near = hints.iter().flat_map(|&hint| [hint, hint + axis.step]);
                let near =
                    near.filter(|size| (1..=axis.most).contains(size) && size.is_multiple_of(axis.step));
                let mut others = Vec::from_iter(axis.small.iter().chain(axis.published).copied().chain(near));
                others.sort_by_key(|&size| (!axis.small.contains(&size), size != axis.small[0], size));
                others.dedup();
                others
            }
        };
        let values = origin.domain.coordinates().map(|own| (own, values(own))).collect();
        Self { op, support, origin, values, known: RefCell::default(), costs: RefCell::default() }
    }

    pub fn values(&self, coordinate: Coordinate) -> &[usize] {
        &self.values[&coordinate]
    }

    /// The shape-only call at `point`, if the point is valid.
    pub fn shape_only(&self, point: &Point) -> Option<Call> {
        Some(self.op.case_at(point)?.shape_only())
    }

    /// The estimated cost of `point`, which is infinite if it is not a valid call.
    pub fn cost(&self, effort: Effort, point: &Point) -> f64 {
        let cost =
            || self.shape_only(point).map_or(f64::INFINITY, |shape_only| effort.cost(self.op, &shape_only));
        *self.costs.borrow_mut().entry(point.key()).or_insert_with(cost)
    }

    fn distance(&self, point: &Point) -> usize {
        let count = || {
            self.shape_only(point).map_or(INVALID, |shape_only| self.support.objections(&shape_only).len())
        };
        *self.known.borrow_mut().entry(point.key()).or_insert_with(count)
    }

    pub fn admits(&self, point: &Point) -> bool {
        self.distance(point) == 0
    }

    fn free(&self, fixed: Fixed) -> Vec<Coordinate> {
        self.origin.domain.coordinates().filter(|own| fixed.iter().all(|(other, _)| other != own)).collect()
    }

    /// Finds a supported point with the values `fixed`, going from `start` by steps that each remove an objection.
    pub fn near(&self, start: &Point, fixed: Fixed) -> Option<Point> {
        let mut point = start.with(fixed);
        let free = self.free(fixed);
        while let distance @ 1.. = self.distance(&point) {
            let steps = free.iter().flat_map(|&own| self.values(own).iter().map(move |&value| (own, value)));
            let better = steps.map(|step| point.with(&[step])).find(|next| self.distance(next) < distance)?;
            point = better;
        }
        Some(point)
    }

    /// Like `near`, but also tries random starts, and then moves the result as close to `start` as the kernel allows.
    pub fn anywhere(&self, start: &Point, fixed: Fixed) -> Option<Point> {
        let free = self.free(fixed);
        let mut random = Generator::new(0, "search");
        let found = self.near(start, fixed).or_else(|| {
            let mut draw = |own| (own, self.values(own)[random.below(self.values(own).len())]);
            let drawn = (0..RESTARTS)
                .map(|_| start.with(fixed).with(&Vec::from_iter(free.iter().copied().map(&mut draw))));
            let mut best = Vec::from_iter(drawn);
            best.sort_by_key(|point| self.distance(point));
            best.iter().take(3).find_map(|point| self.near(point, fixed))
        })?;
        // Two passes, because one value may be needed only until a later one has changed.
        Some(free.iter().chain(&free).fold(found, |point, &own| {
            let values = [start.get(own)].into_iter().chain(self.values(own).iter().copied());
            let earlier = values.take_while(|&value| value != point.get(own));
            earlier
                .map(|value| point.with(&[(own, value)]))
                .find(|next| self.admits(next))
                .unwrap_or(point.clone())
        }))
    }

    /// Raises `axis` of `point` to the largest size up to `most` that `fits`. Returns `None` if no larger size does.
    pub fn stretched(
        &self,
        point: &Point,
        axis: usize,
        most: usize,
        fits: impl Fn(&Point) -> bool,
    ) -> Option<Point> {
        let own = Coordinate::Axis(axis);
        let step = point.domain.axes[axis].step;
        let powers = (0..usize::BITS - most.leading_zeros()).map(|bits| 1usize << bits);
        let rounded = powers
            .flat_map(|power| [power, power + 1, power + power / 2])
            .filter(|size| size.is_multiple_of(step));
        let named = self.values(own).iter().flat_map(|&size| [size, size.saturating_sub(step)]);
        let mut sizes = Vec::from_iter(rounded.chain(named).chain([most]));
        sizes.retain(|size| (point.get(own) + 1..=most).contains(size));
        sizes.sort_unstable();
        sizes.dedup();
        sizes.into_iter().rev().map(|size| point.with(&[(own, size)])).find(fits)
    }
}
