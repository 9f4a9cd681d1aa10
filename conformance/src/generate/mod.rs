//! Generates cases from an operation's domain, limited to what one kernel supports and one backend can afford.
//!
//! Their shapes depend only on the kernel and the backend, not on the seed, so a name means the same shape each run.

mod effort;
mod far;
mod generation;
mod own_shape;
mod pairs;
mod plan;
mod runs;
mod sample;
mod search;
mod sizes;

pub use effort::Effort;
use generation::Generation;
pub(crate) use own_shape::cases_of_shape;
pub(crate) use plan::Kind;
pub use plan::{Generated, Plan};
pub(crate) use sample::sampled_cases;
pub use sample::{Draw, sample};
use search::Search;
pub use search::Support;

use crate::{Case, Op};

/// Generates the cases of `op` for a kernel with this `support`.
pub fn generate(op: &dyn Op, support: &dyn Support, effort: Effort) -> Plan {
    let search = Search::new(op, support);
    let domain = search.origin.domain.clone();
    let origin = search.origin.clone();
    let base = (!domain.axes.is_empty()).then(|| search.anywhere(&origin, &[]));
    let Some(base) = base.flatten() else { return Plan::default() };
    let pairs = pairs::cover(&search, effort, &pairs::examples(&search, &base));
    let mut generation =
        Generation { search, effort, base, pairs, single_calls: Default::default(), plan: Plan::default() };
    for (number, point) in (1..).zip(generation.pairs.clone()) {
        generation.add(&format!("features-{number}"), point);
    }
    if effort.is_thorough {
        generation.vary_values();
        generation.pair_widths();
    }
    generation.repeat_calls();
    generation.add_full_width_cases();
    generation.vary_threads();
    (0..domain.axes.len()).for_each(|axis| generation.add_axis_cases(axis));
    domain.far.iter().for_each(|far| generation.add_far_cases(far));
    generation.explain_refusals();
    generation.plan
}

/// A small case for each value of each feature and axis.
pub(crate) fn one_for_each_feature(op: &dyn Op) -> Vec<Case> {
    let takes_all = |_: &dsconform_tensor::Call| Vec::new();
    let search = Search::new(op, &takes_all);
    let points = pairs::examples(&search, &search.origin).into_iter();
    points.filter_map(|(_, point)| Some(op.case_at(&point)?.named(op.name(), &point.to_string()))).collect()
}

/// The generated cases that are one call, and cheap enough to run many times.
pub(crate) fn cheap_calls(op: &dyn Op, support: &dyn Support, effort: Effort) -> Vec<Case> {
    let is_cheap = |own: &Generated| {
        matches!(own.kind, Kind::Single)
            && effort.cost(op, &own.case.shape_only()) <= 4.0 * effort.for_small()
    };
    generate(op, support, effort).cases.into_iter().filter(is_cheap).map(|own| own.case).collect()
}
