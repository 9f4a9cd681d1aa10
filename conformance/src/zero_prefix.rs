//! Prepends rows of zeros to a small call until it has serving size, and extracts its outputs afterwards.

use anyhow::{Context, Result};
use dsconform_kernels::device::{ChosenBlocks, Ends};
use dsconform_tensor::{Call, Tensor};

use crate::domain::{Domain, Far, Indices};
use crate::ops::GUARD;
use crate::ops::slices::extent;

/// The rows of zeros that are prepended to a call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ZeroPrefix {
    pub far: Far,
    /// The total size of its first dimension, including the small call's rows.
    pub rows: usize,
    /// If only the first and last blocks of a grid are to run, the limit on each one's warp instructions.
    pub step_limit: Option<u64>,
}

impl ZeroPrefix {
    /// How many rows are prepended to `small` along `dimension`.
    fn added(&self, domain: &Domain, small: &Call, dimension: &str) -> usize {
        let own = extent(domain, small, self.far.dimensions[0]);
        let factor =
            if self.far.dimensions.contains(&dimension) { extent(domain, small, dimension) / own } else { 0 };
        factor * self.rows.saturating_sub(own)
    }

    /// Adds `sign` times the added rows to the indices that `tensor` holds.
    fn shift(&self, domain: &Domain, small: &Call, indices: Indices, tensor: &mut Tensor, sign: f64) {
        let (Indices::Into(dimension) | Indices::Starts(dimension)) = indices else { return };
        let added = sign * self.added(domain, small, dimension) as f64;
        let stays = |at, index: f64| index < 0.0 || (at == 0 && matches!(indices, Indices::Starts(_)));
        tensor.rewrite(|at, index| if stays(at, index) { index } else { index + added });
    }

    /// Builds the call of serving size.
    pub fn apply(&self, domain: &Domain, small: &Call) -> Result<Call> {
        let mut long = small.clone();
        for (name, tensor) in long.inputs.iter_mut().chain(long.outputs.iter_mut()) {
            let Some(spec) = domain.tensors.iter().find(|own| own.name == name) else { continue };
            if small.inputs.contains_key(name) {
                self.shift(domain, small, spec.indices, tensor, 1.0);
            }
            let mut dimensions = self.far.dimensions.iter();
            let along = dimensions.find_map(|own| Some((spec.axis_of(own)?, self.added(domain, small, own))));
            let Some((axis, added)) = along else { continue };
            *tensor = match spec.indices {
                Indices::Slots => prepended(tensor, added, -1.0),
                Indices::Starts(_) => prepended(tensor, added, 0.0),
                _ => {
                    tensor.behind_hollow(axis, added).with_context(|| format!("`{name}` cannot be mapped"))?
                }
            };
        }
        if let Some(step_limit) = self.step_limit {
            let tail = extent(domain, small, self.far.dimensions[0]) as u64;
            ChosenBlocks::Ends(Ends { rows: self.rows as u64, tail, step_limit }).ask(&mut long.settings);
        }
        Ok(long)
    }

    /// Copies the outputs and settings of the finished call `long` back into `small`.
    pub fn undo(&self, domain: &Domain, small: &Call, long: &Call) -> Result<Call> {
        let mut finished = Call { settings: long.settings.clone(), ..small.clone() };
        for (name, tensor) in finished.outputs.iter_mut() {
            match long.outputs.require(name)? {
                prefixed if prefixed.is_hollow() => prefixed.copy_tail_to(tensor),
                whole => tensor.clone_from(whole),
            }
            let spec = domain.tensors.iter().find(|own| own.name == name);
            spec.into_iter().for_each(|spec| self.shift(domain, small, spec.indices, tensor, -1.0));
        }
        Ok(finished)
    }
}

/// Prepends `count` copies of `filler` to a list of integers.
fn prepended(list: &Tensor, count: usize, filler: f64) -> Tensor {
    let own = list.to_f64();
    Tensor::from_fn(list.dtype(), &[count + own.len()], |at| {
        at.checked_sub(count).map_or(filler, |at| own[at])
    })
    .padded(0, GUARD)
}
