//! Chooses the rows of a large call that the reference computes.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use dsconform_reports::Breach;
use dsconform_tensor::{Call, Generator, Tensor};

use super::slices::{extent, row_values, take_along, tensor_named};
use crate::domain::Domain;

/// At least this many rows are picked, however wide they are: the first, the last two, and two in between.
const LEAST_ROWS: usize = 5;
/// This many GEMM FLOPs take the reference as long as adding noise to one element.
const FLOPS_PER_ELEMENT: u64 = 100;
/// Of the rows that look unwritten, this many are taken from each end.
const SUSPECTS: usize = 2;

/// Picks the same rows from a call before and after a kernel has run it.
pub struct RowPicker<'a> {
    pub(crate) domain: Domain,
    pub(crate) finished: &'a Call,
    /// Gives the runs of elements that the kernel should have written in the named output of `finished`.
    pub(crate) written: &'a dyn Fn(&str) -> Option<Vec<Range<usize>>>,
    /// Gives the FLOPs of a call.
    pub(crate) flops: &'a dyn Fn(&Call) -> u64,
    /// How many elements the reference can afford to compute.
    pub(crate) elements: usize,
    pub(crate) seed: u64,
    /// The indices that were kept, for each dimension that was cut.
    pub(crate) taken: RefCell<BTreeMap<String, Vec<usize>>>,
}

impl RowPicker<'_> {
    /// The indices of `dimension` at which an output looks unwritten: NaN for a float, or -1 for an integer.
    fn suspects(&self, dimension: &str) -> BTreeSet<usize> {
        let of_output = |(name, axis): (&str, usize)| {
            let output: &Tensor = self.finished.outputs.get(name)?;
            let shape = output.shape();
            let width = output.row_len().max(1);
            let inner: usize = shape.get(axis + 1..)?.iter().product();
            let written = (self.written)(name)?;
            let unwritten = written.into_iter().filter_map(|run| {
                let mut values =
                    row_values(output, run.start / width).skip(run.start % width).take(run.len());
                let at = values.position(|value| {
                    if output.dtype().is_float() { value.is_nan() } else { value == -1.0 }
                })?;
                Some((run.start + at) / inner % shape[axis])
            });
            let all = BTreeSet::from_iter(unwritten);
            Some(Vec::from_iter(all.iter().take(SUSPECTS).chain(all.iter().rev().take(SUSPECTS)).copied()))
        };
        self.domain.along(dimension).into_iter().filter_map(of_output).flatten().collect()
    }

    /// Picks sorted indices below `extent`, if each costs `elements`: both ends, those around the powers of two, and
    /// others at random. `suspects` are always included.
    pub(crate) fn among(&self, extent: usize, elements: usize, suspects: BTreeSet<usize>) -> Vec<usize> {
        let count = (self.elements / elements.max(1)).max(LEAST_ROWS);
        if count >= extent {
            return Vec::from_iter(0..extent);
        }
        let mut random = Generator::new(self.seed, "excerpt");
        let edges = (1..=extent.ilog2())
            .rev()
            .flat_map(|bits| [1 << bits, (1 << bits) - 1])
            .filter(|&at| at < extent);
        let likely = [extent - 1, 0, extent - 2].into_iter().chain(edges.take((count - 3) / 2));
        let mut picked = BTreeSet::from_iter(likely);
        while picked.len() < count {
            picked.insert(random.below(extent));
        }
        picked.union(&suspects).copied().collect()
    }

    /// The indices of `dimension` to keep of `call`.
    pub(crate) fn indices(&self, call: &Call, dimension: &str) -> Vec<usize> {
        let tensors =
            self.domain.along(dimension).into_iter().filter_map(|(name, _)| tensor_named(call, name));
        let flops = (self.flops)(call);
        let elements =
            tensors.map(Tensor::element_count).sum::<usize>() + (flops / FLOPS_PER_ELEMENT) as usize;
        let extent = extent(&self.domain, call, dimension);
        let suspects = if elements > self.elements { self.suspects(dimension) } else { BTreeSet::new() };
        self.among(extent, elements / extent.max(1), suspects)
    }

    /// `call` with only these `indices` of `dimension`.
    pub(crate) fn take(&self, call: &Call, dimension: &str, indices: &[usize]) -> Call {
        if indices.len() == extent(&self.domain, call, dimension) {
            return call.clone();
        }
        self.taken.borrow_mut().insert(dimension.to_owned(), indices.to_vec());
        take_along(call, &self.domain.along(dimension), indices)
    }

    /// Translates a violation's index in `excerpt` to the whole call. If it cannot, it says so in the stage's name.
    pub(crate) fn locate(&self, excerpt: &Call, breach: &mut Breach) {
        let taken = self.taken.borrow();
        let shape = excerpt.outputs.get(&breach.stage).map(Tensor::shape);
        let spec = self.domain.tensors.iter().find(|own| own.name == breach.stage);
        let Some(spec) =
            spec.filter(|_| !taken.is_empty() && shape.map(<[_]>::len) == Some(breach.element.len()))
        else {
            return breach.stage.insert_str(0, "the judged rows of ");
        };
        for (index, dimension) in breach.element.iter_mut().zip(spec.dimensions.split(' ')) {
            *index = taken.get(dimension).and_then(|indices| indices.get(*index)).copied().unwrap_or(*index);
        }
    }

    /// `call`, cut down along each of its independent dimensions.
    pub(crate) fn independent_parts(&self, call: &Call) -> Call {
        let cut = |call: Call, dimension: &&str| self.take(&call, dimension, &self.indices(&call, dimension));
        self.domain.independent.iter().fold(call.clone(), cut)
    }
}
