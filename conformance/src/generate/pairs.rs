//! Pairwise testing: a few small points that cover every pair of values of different features and axes.

use std::collections::BTreeSet;

use dsconform_tensor::Generator;

use super::Effort;
use super::generation::Generation;
use super::search::Search;
use crate::domain::{Coordinate, Point};

type Value = (Coordinate, usize);

/// Even if a kernel refuses an axis's small sizes, the axis gets this many values.
const LEAST_SIZES: usize = 2;

/// Lists each value that the kernel supports, with a point near `base` that has it.
pub(super) fn examples(search: &Search, base: &Point) -> Vec<(Value, Point)> {
    let of_coordinate = |coordinate| {
        let mut found = Vec::new();
        for &value in search.values(coordinate) {
            let is_spare = matches!(coordinate, Coordinate::Axis(index) if !base.domain.axes[index].small.contains(&value));
            if !(is_spare && found.len() >= LEAST_SIZES) {
                let point = search.anywhere(base, &[(coordinate, value)]);
                found.extend(point.map(|point| ((coordinate, value), point)));
            }
        }
        found
    };
    base.domain.coordinates().flat_map(of_coordinate).collect()
}

fn pairs_of(point: &Point) -> impl Iterator<Item = (Value, Value)> {
    let values = Vec::from_iter(point.domain.coordinates().map(|own| (own, point.get(own))));
    let pairs = values.iter().flat_map(|&first| values.iter().map(move |&second| (first, second)));
    Vec::from_iter(pairs.filter(|(first, second)| first.0 < second.0)).into_iter()
}

/// Covers the pairs greedily: each point starts from a missing pair, then takes the values that cover most others.
pub(super) fn cover(search: &Search, effort: Effort, examples: &[(Value, Point)]) -> Vec<Point> {
    let values = || examples.iter().map(|&(value, _)| value);
    let example = |value| examples.iter().filter(move |(own, _)| *own == value).map(|(_, point)| point);
    let mut missing = BTreeSet::from_iter(values().flat_map(|first| {
        values().filter(move |second| first.0 < second.0).map(move |second| (first, second))
    }));
    let mut points = Vec::new();
    let mut random = Generator::new(0, "pairs");
    while let Some((first, second)) = missing.pop_last() {
        // Pairs of two sizes come last. They get points of their own only at thorough effort.
        if !effort.is_thorough && matches!(first.0, Coordinate::Axis(_)) {
            break;
        }
        let mut starts = example(first).chain(example(second));
        let Some(mut point) = starts.find_map(|start| search.near(start, &[first, second])) else { continue };
        let gain = |point: &Point, value: Value| {
            let others =
                point.domain.coordinates().filter(|&own| own != value.0).map(|own| (own, point.get(own)));
            others.filter(|&other| missing.contains(&(value.min(other), value.max(other)))).count()
        };
        for index in [random.permutation(examples.len()), random.permutation(examples.len())].concat() {
            let (value @ (coordinate, _), _) = examples[index];
            let is_better = gain(&point, value) > gain(&point, (coordinate, point.get(coordinate)));
            if coordinate != first.0
                && coordinate != second.0
                && is_better
                && search.admits(&point.with(&[value]))
                && (matches!(coordinate, Coordinate::Feature(_))
                    || search.cost(effort, &point.with(&[value]))
                        <= effort.for_small().max(search.cost(effort, &point)))
            {
                point = point.with(&[value]);
            }
        }
        pairs_of(&point).for_each(|pair| _ = missing.remove(&pair));
        points.push(point);
    }
    points
}

pub(super) fn features_of(point: &Point) -> Vec<Value> {
    (0..point.domain.features.len()).map(Coordinate::Feature).map(|own| (own, point.get(own))).collect()
}

impl Generation<'_> {
    /// Whether a number overflows depends on its type and on the code path. So this repeats the pairwise points with
    /// other input magnitudes, until each magnitude has met each value of the other features in each type.
    pub(super) fn vary_values(&mut self) {
        let domain = self.base.domain.clone();
        let dtype = Coordinate::Feature(0);
        for (index, feature) in domain.features.iter().enumerate().filter(|(_, own)| own.is_of_values) {
            let own = Coordinate::Feature(index);
            let triples = |point: &Point| {
                let others = features_of(point).into_iter();
                Vec::from_iter(others.map(|other| (point.get(dtype), point.get(own), other)))
            };
            let mut met = BTreeSet::from_iter(self.pairs.iter().flat_map(triples));
            let mut pool = Vec::new();
            for (number, point) in (1..).zip(&self.pairs) {
                pool.extend((1..feature.values.len()).map(|choice| (number, point.with(&[(own, choice)]))));
            }
            pool.retain(|(_, point)| self.fits(point, self.effort.for_small()));
            loop {
                let gain = |point: &Point| triples(point).iter().filter(|own| !met.contains(own)).count();
                let best = pool.iter().max_by_key(|(_, point)| gain(point));
                let Some((number, point)) = best.filter(|(_, point)| gain(point) > 0) else { break };
                met.extend(triples(point));
                let label = format!("features-{number}-with-{}-{}", feature.name, point.text(feature.name));
                self.add(&label, point.clone());
            }
        }
    }

    /// Picks up to `count` of the pairwise points. Each adds the most feature values that neither `base` nor the
    /// earlier picks have. `turn` breaks ties.
    pub(super) fn most_varied(&self, count: usize, turn: usize) -> Vec<Point> {
        let mut pool = self.pairs.clone();
        let mut met = BTreeSet::from_iter(features_of(&self.base));
        pool.rotate_left(turn % self.pairs.len().max(1));
        let next = || {
            let gain = |point: &&Point| features_of(point).iter().filter(|own| !met.contains(own)).count();
            let best = pool.iter().max_by_key(gain).filter(|best| gain(best) > 0)?;
            met.extend(features_of(best));
            Some(best.clone())
        };
        std::iter::from_fn(next).take(count).collect()
    }
}
