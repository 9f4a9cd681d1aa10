//! Judges a part of a stage by itself, since a bias in a few tokens or heads is diluted in the whole stage.

use crate::values::ValueStage;
use crate::{Exact, Finding, Judge, Observation, Replica, choices};

impl Judge<'_> {
    /// Judges these `indices` of one `axis` of the stage `name`. A violation's index refers to the whole stage.
    ///
    /// `None` if the stage has no such part.
    pub fn finding_of_part(
        &self,
        name: &str,
        (exact, replicas): (&Exact, &[Replica]),
        axis: usize,
        indices: &[usize],
    ) -> Option<Finding> {
        let Some(whole) = self.value_stage(name, exact, replicas) else {
            let is_judged = |token| indices.binary_search(&token).is_ok();
            let finding =
                choices::finding(self.evidence.choice(name)?, &exact.choices[name], replicas, is_judged);
            return Some(finding).filter(|_| axis == 0);
        };
        let observation = whole.observation;
        let mut shape = whole.observation.shape.clone();
        let extent = *shape.get(axis).filter(|&&extent| indices.last().is_some_and(|&last| last < extent))?;
        let slab: usize = shape[axis + 1..].iter().product();
        let starts = (0..shape[..axis].iter().product())
            .flat_map(|block: usize| indices.iter().map(move |index| (block * extent + index) * slab));
        let runs = Vec::from_iter(starts.map(|start| start..start + slab));
        shape[axis] = indices.len();

        fn taken<T: Copy>(values: &[T], runs: &[std::ops::Range<usize>]) -> Vec<T> {
            runs.iter().flat_map(|run| &values[run.clone()]).copied().collect()
        }
        let part = Observation {
            name: name.to_owned(),
            values: taken(&observation.values, &runs),
            row_len: observation.row_len.min(shape[shape.len() - 1]),
            shape,
            ..*observation
        };
        let exact = taken(whole.exact, &runs);
        let errors = Vec::from_iter(whole.replica_errors.iter().map(|own| taken(own, &runs)));
        let changes =
            Vec::from_iter(whole.changes.iter().map(|&(setting, own)| (setting, taken(own, &runs))));
        let stage = ValueStage {
            observation: &part,
            exact: &exact,
            replica_errors: errors.iter().map(Vec::as_slice).collect(),
            variances: taken(&whole.variances, &runs),
            changes: changes.iter().map(|(setting, change)| (*setting, change.as_slice())).collect(),
        };
        let mut finding = stage.finding(self.precision, &[]);
        if let Some(index) = finding.breach.as_mut().and_then(|breach| breach.element.get_mut(axis)) {
            *index = indices[*index];
        }
        Some(finding)
    }
}
