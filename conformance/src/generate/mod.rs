//! Cases from an operation's domain, cut down to what one kernel takes and one backend can afford.
//!
//! Their shapes depend on those two alone, and never on the seed, so a name means the same call in every run.

mod effort;
mod far;
mod own_shape;
mod pairs;
mod runs;
mod search;
mod sizes;

use std::collections::HashSet;

pub use effort::Effort;
pub(crate) use own_shape::cases_of_shape;
use search::Search;
pub use search::Support;

use crate::domain::{Coordinate, Point};
use crate::hollow::Lengthening;
use crate::{Case, Draw, Op};

/// How a generated case is put to a kernel.
#[derive(Clone, Debug)]
pub(crate) enum Kind {
    /// As one call.
    Single,
    /// After a call of each of these cases, with other values.
    After(Vec<Case>),
    /// By launches that a CUDA graph captured on shorter lengths, or on longer ones.
    Replayed { grows: bool },
    /// On this many of a CPU's threads.
    OnThreads(usize),
    /// Behind hollow rows, which give these tensors that many elements.
    Far(Lengthening, Vec<(&'static str, usize)>),
}

/// A case, and where in the domain it lies.
#[derive(Clone, Debug)]
pub struct Generated {
    /// The case.
    pub case: Case,
    pub(crate) point: Point,
    pub(crate) kind: Kind,
    pub(crate) effort: Effort,
}

/// The cases for one kernel, and what they leave out.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// Empty if the kernel takes no point of the domain.
    pub cases: Vec<Generated>,
    /// Values of features and limits of axes, as `name=value`, each with why the kernel refuses it.
    pub(crate) refused: Vec<(String, String)>,
    /// The tensors that pass 2 GiB in service.
    pub(crate) far_tensors: Vec<&'static str>,
}

/// A plan in the making.
struct Generation<'a> {
    search: Search<'a>,
    effort: Effort,
    /// The smallest and plainest point that the kernel takes.
    anchor: Point,
    pairs: Vec<Point>,
    single_calls: HashSet<Vec<usize>>,
    plan: Plan,
}

/// The cases of `op` for a kernel with this `support`.
pub fn generate(op: &dyn Op, support: &dyn Support, effort: Effort) -> Plan {
    let search = Search::new(op, support);
    let domain = search.origin.domain.clone();
    let origin = search.origin.clone();
    let anchor = (!domain.axes.is_empty()).then(|| search.anywhere(&origin, &[]));
    let Some(anchor) = anchor.flatten() else { return Plan::default() };
    let pairs = pairs::cover(&search, effort, &pairs::witnesses(&search, &anchor));
    let mut generation =
        Generation { search, effort, anchor, pairs, single_calls: HashSet::new(), plan: Plan::default() };
    for (number, point) in (1..).zip(generation.pairs.clone()) {
        generation.add(&format!("features-{number}"), point);
    }
    if effort.is_thorough {
        generation.vary_values();
        generation.pair_widths();
    }
    generation.repeat_calls();
    generation.widen();
    generation.vary_threads();
    (0..domain.axes.len()).for_each(|axis| generation.stretch(axis));
    domain.far.iter().for_each(|far| generation.reach(far));
    generation.explain_refusals();
    generation.plan
}

impl Generation<'_> {
    /// Adds one call at `point`, unless there is one already.
    fn add(&mut self, label: &str, point: Point) {
        if self.single_calls.insert(point.key()) {
            self.add_as(label, point, Kind::Single);
        }
    }

    fn add_as(&mut self, label: &str, point: Point, kind: Kind) {
        let case = self.search.op.case_at(&point).map(|case| case.named(self.search.op.name(), label));
        let is_new = |case: &Case| self.plan.cases.iter().all(|other| other.case.name != case.name);
        let case = case.filter(is_new).map(|case| Generated { case, point, kind, effort: self.effort });
        self.plan.cases.extend(case);
    }

    /// Asks the kernel about each value that no case has.
    fn explain_refusals(&mut self) {
        let domain = self.anchor.domain.clone();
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
            let mut values = domain.parse(needs).expect("an axis needs values of its domain");
            values.push((coordinate, value));
            let mut starts = [&self.anchor].into_iter().chain(&self.pairs);
            let sketch = starts.find_map(|start| self.search.sketch(&start.with(&values)));
            let reason = sketch.and_then(|sketch| self.search.objections(&sketch).into_iter().next());
            self.plan
                .refused
                .extend(reason.map(|reason| (format!("{}={text}", domain.name_of(coordinate)), reason)));
        }
    }
}

/// A small case for each value of each feature and axis.
pub(crate) fn one_for_each_feature(op: &dyn Op) -> Vec<Case> {
    let takes_all = |_: &dsconform_tensor::Call| Vec::new();
    let search = Search::new(op, &takes_all);
    let points = pairs::witnesses(&search, &search.origin).into_iter();
    points.filter_map(|(_, point)| Some(op.case_at(&point)?.named(op.name(), &point.to_string()))).collect()
}

/// The generated cases that are one call, and cheap enough to run many times.
pub(crate) fn cheap_calls(op: &dyn Op, support: &dyn Support, effort: Effort) -> Vec<Case> {
    let is_cheap = |own: &Generated| {
        matches!(own.kind, Kind::Single) && effort.cost(op, &own.case.sketch()) <= 4.0 * effort.for_small()
    };
    generate(op, support, effort).cases.into_iter().filter(is_cheap).map(|own| own.case).collect()
}

/// A small case of any valid shape, for property tests. Far pages are left out, since laws move pages about.
pub fn sample(op: &dyn Op, draw: &mut Draw) -> Case {
    let origin = Point::origin(op.domain());
    if origin.domain.axes.is_empty() {
        let mut cases = op.cases();
        return cases.swap_remove(draw.within(0..=cases.len() - 1));
    }
    // A value that makes no valid call with those before it is passed over.
    let point = origin.domain.coordinates().fold(origin.clone(), |point, coordinate| {
        let value = match coordinate {
            Coordinate::Feature(_) if origin.domain.name_of(coordinate) == "far_pages" => 0,
            Coordinate::Feature(index) => draw.within(0..=origin.domain.features[index].values.len() - 1),
            Coordinate::Axis(index) => {
                let axis = origin.domain.axes[index];
                let steps = axis.small.iter().map(|size| size / axis.step);
                axis.step * draw.within(steps.clone().min().unwrap_or(1)..=steps.max().unwrap_or(1))
            }
        };
        Some(point.with(&[(coordinate, value)])).filter(|next| op.case_at(next).is_some()).unwrap_or(point)
    });
    op.case_at(&point).expect("the origin is valid, and so was each step").named(op.name(), "sample")
}
