//! An operation that is ready to run, with its timed part apart from the rest.

use anyhow::Result;
use dsconform_tensor::Call;

use super::tensors::write;
use crate::array::Array;

/// A call whose inputs are in the library's own tensors: gathered from their pages, dequantised and converted.
pub trait Prepared {
    /// Computes the outputs, and leaves them in the library's tensors. This is all that is timed.
    fn compute(&mut self) -> Result<()>;

    /// Writes what was last computed into the outputs of the call.
    fn store(&self, call: &mut Call) -> Result<()>;
}

/// The timed part of an operation.
type Compute<A> = Box<dyn Fn() -> Result<Vec<A>>>;
/// Writes the values of its results into a call's outputs.
pub(super) type Store = Box<dyn Fn(Vec<Vec<f32>>, &mut Call) -> Result<()>>;

pub(super) struct Plan<A> {
    compute: Compute<A>,
    store: Store,
    results: Vec<A>,
}

impl<A: Array> Plan<A> {
    pub fn new(
        compute: impl Fn() -> Result<Vec<A>> + 'static,
        store: impl Fn(Vec<Vec<f32>>, &mut Call) -> Result<()> + 'static,
    ) -> Result<Self> {
        Ok(Self { compute: Box::new(compute), store: Box::new(store), results: Vec::new() })
    }

    /// Its results are these outputs, in order.
    pub fn of_outputs(
        names: &'static [&'static str],
        compute: impl Fn() -> Result<Vec<A>> + 'static,
    ) -> Result<Self> {
        Self::new(compute, move |results, call| {
            names.iter().zip(results).try_for_each(|(name, values)| write(call, name, 0.., &values))
        })
    }
}

impl<A: Array> Prepared for Plan<A> {
    fn compute(&mut self) -> Result<()> {
        // The allocator may then hand the same memory out again.
        self.results.clear();
        self.results = (self.compute)()?;
        Ok(())
    }

    fn store(&self, call: &mut Call) -> Result<()> {
        (self.store)(self.results.iter().map(A::values).collect::<Result<_>>()?, call)
    }
}
