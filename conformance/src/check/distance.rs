//! Measures how far apart two backends' outputs are on the same calls. This never changes a verdict.

use std::collections::BTreeMap;
use std::sync::Mutex;

use dsconform_reports::Distance;
use dsconform_tensor::{Call, Tensor};

use crate::{Backend, Op};

/// The rows that one backend wrote in one case.
type Rows = Vec<Vec<f64>>;

/// Collects outputs as the cases finish, and keeps each only until the other backend's output arrives.
pub(super) struct Distances {
    between: [Backend; 2],
    waiting: Mutex<BTreeMap<String, Rows>>,
    by_op: Mutex<BTreeMap<&'static str, Distance>>,
}

impl Distances {
    pub(super) fn between(backends: [Backend; 2]) -> Self {
        Self { between: backends, waiting: Mutex::default(), by_op: Mutex::default() }
    }

    /// Records the `finished` call of `case`, if `backend` is one of the two.
    pub(super) fn add(&self, backend: Backend, op: &dyn Op, case: &str, finished: &Call) {
        if !self.between.contains(&backend) {
            return;
        }
        let own = written_rows(op, finished);
        let mut waiting = self.waiting.lock().expect("comparing does not panic");
        let Some(other) = waiting.remove(case) else {
            waiting.insert(case.to_owned(), own);
            return;
        };
        let mut by_op = self.by_op.lock().expect("comparing does not panic");
        let backends = self.between.map(Backend::name);
        let distance = by_op.entry(op.name()).or_insert_with(|| Distance::new(op.name(), backends));
        distance.cases += 1;
        for (own, other) in own.iter().zip(&other) {
            distance.elements += own.len();
            distance.equal_elements += own.iter().zip(other).filter(|(a, b)| is_same(**a, **b)).count();
            let difference = relative_difference(own, other);
            if difference > distance.relative_difference {
                (distance.relative_difference, distance.worst_case) = (difference, Some(case.to_owned()));
            }
        }
    }

    /// Returns one distance for each operation that ran on both backends.
    pub(super) fn finish(self) -> Vec<Distance> {
        self.by_op.into_inner().expect("comparing does not panic").into_values().collect()
    }
}

fn written_rows(op: &dyn Op, finished: &Call) -> Rows {
    let of_output = |(name, output): (&String, &Tensor)| {
        let values = output.to_f64();
        let written = op.written(finished, name).unwrap_or_default();
        Vec::from_iter(written.into_iter().map(|run| values[run].to_vec()))
    };
    finished.outputs.iter().flat_map(of_output).collect()
}

fn is_same(a: f64, b: f64) -> bool {
    a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan())
}

/// `‖a − b‖ / max(‖a‖, ‖b‖)`. Where only one side is finite, it is infinite.
fn relative_difference(a: &[f64], b: &[f64]) -> f64 {
    let gap: f64 = a.iter().zip(b).filter(|(a, b)| !is_same(**a, **b)).map(|(a, b)| (a - b).powi(2)).sum();
    let energy = |row: &[f64]| row.iter().filter(|x| x.is_finite()).map(|x| x * x).sum::<f64>();
    match gap {
        0.0 => 0.0,
        _ if gap.is_finite() => (gap / energy(a).max(energy(b))).sqrt(),
        _ => f64::INFINITY,
    }
}

#[cfg(test)]
mod tests {
    use super::super::{CheckOptions, catalogue, run_all, select};
    use super::*;

    #[test]
    fn rows_are_compared_in_their_own_scale() {
        assert_eq!(relative_difference(&[3.0, 4.0], &[3.0, 3.0]), 0.2);
        assert_eq!(relative_difference(&[0.0, f64::NEG_INFINITY], &[-0.0, f64::NEG_INFINITY]), 0.0);
        assert_eq!(relative_difference(&[1.0, f64::NAN], &[1.0, 2.0]), f64::INFINITY);
    }

    /// The SIMD kernels stand in for a GPU.
    #[test]
    fn each_operation_that_ran_on_both_gets_a_distance() {
        let backends = [Backend::Emulator, Backend::Cpu];
        let subjects = crate::check::Subjects { candidates: &[], model: None };
        let known = catalogue(&[], &[], &backends, &crate::CheckOptions::default(), &subjects).unwrap();
        let mut entries = select(&known, &["hc/head/narrow".to_owned()], &[]).unwrap();
        let cases = entries.len() / 2;
        entries.extend(known.iter().find(|entry| entry.name.starts_with("hc/post/")));

        let distances = Distances::between(backends);
        run_all(&entries, &CheckOptions::default(), Some(&distances), &|_, _| {});
        let [distance] = &distances.finish()[..] else { panic!("`hc/post` ran on one backend only") };
        assert_eq!((distance.op.as_str(), distance.cases), ("hc/head", cases));
        assert!((1..distance.elements).contains(&distance.equal_elements), "{distance:?}");
        assert!(0.0 < distance.relative_difference && distance.relative_difference < 1e-2, "{distance:?}");
    }
}
