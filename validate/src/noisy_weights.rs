//! One replica's view of weights that the engine held, or multiplied, in another format than the checkpoint's.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use dsconform_checkpoint::{Activations, ColumnError};
use dsconform_reference::math::{map, tensor, values};
use dsconform_reference::{Linear, Result, Tensor, Weights};
use dsconform_tensor::Generator;

/// Root-mean-square relative errors.
#[derive(Clone, Debug, Default)]
pub(crate) struct FormatError {
    /// Of each element of a weight.
    pub(crate) weight: f64,
    /// How the input that a matrix is applied to is rounded.
    pub(crate) input: Option<Activations>,
    /// Of the elements of each column, if some have more than `weight`.
    pub(crate) columns: Option<Arc<[ColumnError]>>,
}

impl FormatError {
    /// Of each term of a GEMM, for inputs without outliers.
    pub(crate) fn of_terms(&self) -> f64 {
        self.weight.hypot(match self.input {
            None => 0.0,
            Some(Activations::Float(error)) => error,
            // The largest of a group is about 3σ.
            Some(Activations::Int8(_)) => 3.0 / INT8_TOP / 12f64.sqrt(),
        })
    }
}

const INT8_TOP: f64 = 127.0;

/// An outlier takes its group's small values to zero, which no independent noise would do. So this really rounds, under a
/// step that is a little larger at random.
fn round_to_int8(x: &Tensor, group: usize, generator: &mut Generator) -> Result<Tensor> {
    let mut all = values(x)?;
    for run in all.chunks_mut(x.dim(1)?).flat_map(|row| row.chunks_mut(group)) {
        let step = run.iter().fold(0.0, |top, value| value.abs().max(top)) / INT8_TOP
            * (1.0 + generator.uniform() / 8.0);
        run.iter_mut().filter(|_| step > 0.0).for_each(|value| *value = (*value / step).round() * step);
    }
    tensor(all, x.dims2()?)
}

/// The weights with errors of the size that `format_error` gives each name.
pub(crate) struct NoisyWeights<'a> {
    pub(crate) weights: &'a dyn Weights,
    pub(crate) format_error: &'a (dyn Fn(&str) -> FormatError + Sync),
    pub(crate) seed: u64,
}

/// A random factor of mean 1 and deviation `error`.
fn factor(generator: &mut Generator, error: f64) -> f64 {
    1.0 + error * generator.bell()
}

impl Weights for NoisyWeights<'_> {
    fn tensor(&self, name: &str) -> Result<Tensor> {
        let exact = self.weights.tensor(name)?;
        let error = (self.format_error)(name).weight;
        let mut generator = Generator::new(self.seed, name);
        if error == 0.0 { Ok(exact) } else { map(&exact, |value| value * factor(&mut generator, error)) }
    }

    fn linear(&self, name: &str) -> Result<Arc<dyn Linear + '_>> {
        let matrix = self.weights.linear(name)?;
        let format_error = (self.format_error)(name);
        if format_error.weight == 0.0 && format_error.input.is_none() {
            return Ok(matrix);
        }
        let fixed = Generator::new(self.seed, name);
        let fresh = Generator::new(!self.seed, name).into();
        Ok(Arc::new(NoisyMatrix { matrix, format_error, fixed, fresh }))
    }
}

struct NoisyMatrix<'a> {
    matrix: Arc<dyn Linear + 'a>,
    format_error: FormatError,
    /// Starts over at each use: a weight's error is the same for every token.
    fixed: Generator,
    fresh: Mutex<Generator>,
}

impl Linear for NoisyMatrix<'_> {
    /// An error in each column's input gives every output the variance that errors in the elements would.
    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        let mut fixed = self.fixed.clone();
        let mut fresh = self.fresh.lock().unwrap_or_else(PoisonError::into_inner);
        let FormatError { weight, columns, input } = &self.format_error;
        let error = |column: usize| {
            let own = columns.as_ref().map(|errors| errors[column]);
            let ColumnError { carrier, size } = own.unwrap_or(ColumnError { carrier: column, size: 0.0 });
            (carrier, weight.max(size) * fixed.bell())
        };
        let errors = Vec::from_iter((0..x.dim(1)?).map(error));
        let rounded = match *input {
            Some(Activations::Int8(group)) => round_to_int8(x, group, &mut fresh)?,
            Some(Activations::Float(error)) => map(x, |value| value * factor(&mut fresh, error))?,
            None => x.clone(),
        };
        let rounded = values(&rounded)?;
        let mut noisy = rounded.clone();
        for (noisy, rounded) in noisy.chunks_mut(errors.len()).zip(rounded.chunks(errors.len())) {
            errors.iter().zip(rounded).for_each(|(&(carrier, error), value)| noisy[carrier] += error * value);
        }
        self.matrix.apply(&tensor(noisy, x.dims2()?)?)
    }

    fn rows(&self, rows: Range<usize>) -> Result<Tensor> {
        let mut generator = Generator::new(self.fixed.clone().word() ^ rows.start as u64, "rows");
        let error = self.format_error.of_terms();
        map(&self.matrix.rows(rows)?, |value| value * factor(&mut generator, error))
    }
}
