//! One replica's view of weights that the engine held, or multiplied, in another format than the checkpoint's.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use dsconform_reference::math::map;
use dsconform_reference::{Linear, Result, Tensor, Weights};
use dsconform_tensor::Generator;

/// Root-mean-square relative errors.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Roughness {
    /// Of each element of a weight.
    pub(crate) weight: f64,
    /// Of each element of the input that a matrix is applied to.
    pub(crate) input: f64,
}

/// The weights with errors of the size that `roughness` gives each name.
pub(crate) struct RoughWeights<'a> {
    pub(crate) weights: &'a dyn Weights,
    pub(crate) roughness: &'a (dyn Fn(&str) -> Roughness + Sync),
    pub(crate) seed: u64,
}

/// A random factor of mean 1 and deviation `error`.
fn factor(generator: &mut Generator, error: f64) -> f64 {
    1.0 + error * generator.bell()
}

impl Weights for RoughWeights<'_> {
    fn tensor(&self, name: &str) -> Result<Tensor> {
        let exact = self.weights.tensor(name)?;
        let error = (self.roughness)(name).weight;
        let mut generator = Generator::new(self.seed, name);
        if error == 0.0 { Ok(exact) } else { map(&exact, |value| value * factor(&mut generator, error)) }
    }

    fn linear(&self, name: &str) -> Result<Arc<dyn Linear + '_>> {
        let matrix = self.weights.linear(name)?;
        let roughness = (self.roughness)(name);
        if roughness.weight == 0.0 && roughness.input == 0.0 {
            return Ok(matrix);
        }
        let fixed = Generator::new(self.seed, name);
        let fresh = Generator::new(!self.seed, name).into();
        Ok(Arc::new(RoughMatrix { matrix, roughness, fixed, fresh }))
    }
}

struct RoughMatrix<'a> {
    matrix: Arc<dyn Linear + 'a>,
    roughness: Roughness,
    /// Starts over at each use: a weight's error is the same for every token.
    fixed: Generator,
    fresh: Mutex<Generator>,
}

impl Linear for RoughMatrix<'_> {
    /// An error in each column's input gives every output the variance that errors in the elements would.
    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        let mut fixed = self.fixed.clone();
        let mut fresh = self.fresh.lock().unwrap_or_else(PoisonError::into_inner);
        let columns = Vec::from_iter((0..x.dim(1)?).map(|_| factor(&mut fixed, self.roughness.weight)));
        let mut columns = columns.iter().cycle();
        self.matrix.apply(&map(x, |value| {
            value * columns.next().unwrap_or(&1.0) * factor(&mut fresh, self.roughness.input)
        })?)
    }

    fn rows(&self, rows: Range<usize>) -> Result<Tensor> {
        let mut generator = Generator::new(self.fixed.clone().word() ^ rows.start as u64, "rows");
        let error = self.roughness.weight.hypot(self.roughness.input);
        map(&self.matrix.rows(rows)?, |value| value * factor(&mut generator, error))
    }
}
