//! The state that all kinds of generated case share.

use std::collections::HashSet;

use super::effort::Effort;
use super::plan::{Generated, Kind, Plan};
use super::search::Search;
use crate::Case;
use crate::domain::{Coordinate, Point};

/// A plan while it is being built. The files beside this one each add one kind of case to it.
pub(super) struct Generation<'a> {
    pub search: Search<'a>,
    pub effort: Effort,
    /// The smallest point with the most default features that the kernel supports.
    pub base: Point,
    /// The points that cover every pair of values.
    pub pairs: Vec<Point>,
    /// The keys of the points that already have a single call.
    pub single_calls: HashSet<Vec<usize>>,
    pub plan: Plan,
}

impl Generation<'_> {
    /// Whether the kernel supports `point`, and the case costs no more than `cost`.
    pub fn fits(&self, point: &Point, cost: f64) -> bool {
        self.search.cost(self.effort, point) <= cost && self.search.admits(point)
    }

    /// Adds one call at `point`, unless there is one already.
    pub fn add(&mut self, label: &str, point: Point) {
        if self.single_calls.insert(point.key()) {
            self.add_as(label, point, Kind::Single);
        }
    }

    pub fn add_as(&mut self, label: &str, point: Point, kind: Kind) {
        let case = self.search.op.case_at(&point).map(|case| case.named(self.search.op.name(), label));
        let is_new = |case: &Case| self.plan.cases.iter().all(|other| other.case.name != case.name);
        let case = case.filter(is_new).map(|case| Generated { case, point, kind, effort: self.effort });
        self.plan.cases.extend(case);
    }

    /// Records why the kernel refuses each feature value and axis limit that no case has.
    pub fn explain_refusals(&mut self) {
        let domain = self.base.domain.clone();
        let features = domain.features.iter().enumerate().flat_map(|(index, feature)| {
            let values = feature.values.iter().enumerate();
            values.map(move |(choice, text)| (Coordinate::Feature(index), choice, (*text).to_owned(), ""))
        });
        let limits = domain.axes.iter().enumerate();
        let limits = limits
            .map(|(index, axis)| (Coordinate::Axis(index), axis.most, axis.most.to_string(), axis.needs));
        for (coordinate, value, text, needs) in features.chain(limits) {
            if self.plan.cases.iter().any(|own| own.point.get(coordinate) == value) {
                continue;
            }
            let mut values = domain.needed(needs);
            values.push((coordinate, value));
            let mut starts = [&self.base].into_iter().chain(&self.pairs);
            let shape_only = starts.find_map(|start| self.search.shape_only(&start.with(&values)));
            let reason = shape_only
                .and_then(|shape_only| self.search.support.objections(&shape_only).into_iter().next());
            self.plan
                .refused
                .extend(reason.map(|reason| (format!("{}={text}", domain.name_of(coordinate)), reason)));
        }
    }
}

/// The end of a case's label that names its set of features. Variant 0 has the default ones.
pub(super) fn variant_suffix(variant: usize) -> String {
    if variant > 0 { format!("-with-features-{variant}") } else { String::new() }
}
