//! Small cases of random shape, for property tests and the full tier.

use dsconform_tensor::Generator;

use crate::domain::{Coordinate, Point};
use crate::{Case, Op};

/// How many shapes the full tier draws for each operation.
const SAMPLES: u64 = 24;

/// The numbers that determine a sampled case. Smaller numbers give smaller cases, so shrinking the list shrinks the
/// case. Once the list runs out, every draw gives its lowest value.
#[derive(Debug)]
pub struct Draw<'a>(pub &'a [u16]);

impl Draw<'_> {
    /// A number in `range`.
    pub fn within(&mut self, range: std::ops::RangeInclusive<usize>) -> usize {
        let next = self.0.split_off_first().map_or(0, |&number| usize::from(number));
        range.start() + ((next * (range.end() - range.start() + 1)) >> u16::BITS)
    }
}

/// Draws a small case of any valid shape. It never has far pages, because the laws move pages around.
pub fn sample(op: &dyn Op, draw: &mut Draw) -> Case {
    let origin = Point::origin(op.domain());
    if origin.domain.axes.is_empty() {
        let mut cases = op.cases();
        return cases.swap_remove(draw.within(0..=cases.len() - 1));
    }
    // A value is skipped if it makes the call invalid together with the earlier ones.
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

/// The full tier's cases. Their shapes do not depend on the run's seed, so a name always means the same shape.
pub(crate) fn sampled_cases(op: &dyn Op) -> impl Iterator<Item = Case> {
    (0..SAMPLES).map(|index| {
        let mut random = Generator::new(index, op.name());
        let draws = Vec::from_iter((0..32).map(|_| random.word() as u16));
        sample(op, &mut Draw(&draws)).named(op.name(), &format!("sampled-{index}"))
    })
}
