//! Cases that run after other calls, as in an engine, and cases with other thread counts.

use dsconform_tensor::Call;

use super::generation::{Generation, variant_suffix};
use super::plan::Kind;
use crate::Backend;
use crate::domain::{Coordinate, Point};

/// One thread, a count that divides no width, and more threads than a large server has cores.
const THREADS: [usize; 3] = [1, 3, 200];

fn layout(call: &Call) -> Vec<String> {
    let tensors = call.inputs.iter().chain(call.outputs.iter());
    tensors.map(|(name, tensor)| format!("{name}{tensor:?}{:?}", tensor.strides())).collect()
}

impl Generation<'_> {
    /// Raises each axis of `point` through its small sizes, as long as the kernel supports the call and it stays cheap.
    fn enlarged(&self, point: &Point) -> Point {
        let axes = || point.domain.axes.iter().enumerate();
        let of_rank = |rank| {
            axes().filter_map(move |(index, axis)| Some((Coordinate::Axis(index), *axis.small.get(rank)?)))
        };
        let most = self.effort.for_small().max(2.0 * self.search.cost(self.effort, point));
        (1..4).flat_map(of_rank).fold(point.clone(), |point, step @ (own, size): (_, usize)| {
            Some(point.with(&[step]))
                .filter(|next| size > point.get(own) && self.fits(next, most))
                .unwrap_or(point)
        })
    }

    /// Changes every setting of `point` that can change without changing the tensors' layout.
    fn with_other_settings(&self, point: &Point) -> Point {
        let layout_at = |point: &Point| self.search.shape_only(point).as_ref().map(layout);
        let own = self.search.shape_only(point).unwrap_or_default().settings;
        let features = point.domain.features.iter().enumerate();
        let settings = features.filter(|(_, feature)| feature.is_setting || own.contains(feature.name));
        settings.fold(point.clone(), |point, (index, feature)| {
            let own = Coordinate::Feature(index);
            let count = feature.values.len();
            let mut others = (1..count).map(|turn| point.with(&[(own, (point.get(own) + turn) % count)]));
            others
                .find(|other| self.search.admits(other) && layout_at(other) == layout_at(&point))
                .unwrap_or(point.clone())
        })
    }

    pub(super) fn repeat_calls(&mut self) {
        let others = self.most_varied(if self.effort.is_thorough { 2 } else { 0 }, 0);
        let starts = Vec::from_iter([self.enlarged(&self.base)].into_iter().chain(others));
        for (variant, point) in starts.into_iter().enumerate() {
            let suffix = variant_suffix(variant);
            let small = self.base.clone();
            let large = self.enlarged(&point);
            let runs = [
                ("after-other-values", vec![point.clone(); 2], &point),
                ("after-other-settings", vec![self.with_other_settings(&point)], &point),
                ("after-a-smaller-call", vec![small.clone()], &large),
                ("after-a-larger-call", vec![large.clone()], &small),
            ];
            for (label, earlier, judged) in runs {
                let earlier = earlier.iter().filter_map(|own| self.search.op.case_at(own)).collect();
                self.add_as(&format!("{label}{suffix}"), judged.clone(), Kind::After(earlier));
            }
            for (label, grows) in [("graph-on-longer-lengths", true), ("graph-on-shorter-lengths", false)] {
                if point.domain.is_graphed {
                    self.add_as(&format!("{label}{suffix}"), large.clone(), Kind::Replayed { grows });
                }
            }
        }
    }

    /// CPU kernels split their work by rows if there are many, and by columns if there is one, so this tests both.
    pub(super) fn vary_threads(&mut self) {
        if self.effort.device != Backend::Cpu {
            return;
        }
        let points =
            [("full-width", self.full_width(&self.base, true)), ("batch", self.enlarged(&self.base))];
        for (label, point) in points {
            for threads in THREADS.into_iter().skip(if self.effort.is_thorough { 0 } else { 1 }) {
                let label = format!("{label}-on-{threads}-threads");
                self.add_as(&label, point.clone(), Kind::OnThreads(threads));
            }
        }
    }
}
