//! One replica's view of weights that the engine held, or multiplied, in another format than the checkpoint's.

use std::ops::Range;
use std::sync::Arc;

use dsconform_checkpoint::{Activations, ColumnError};
use dsconform_reference::math::{map, tensor, values};
use dsconform_reference::{Linear, Result, Tensor, Weights};
use dsconform_tensor::Generator;

use crate::column_errors::Band;

/// Root-mean-square relative errors.
#[derive(Clone, Debug, Default)]
pub(crate) struct FormatError {
    /// Of each element of a weight.
    pub(crate) weight: f64,
    /// How the input that a matrix is applied to is rounded.
    pub(crate) input: Option<Activations>,
    /// Of the elements of each column, if some have more than `weight`.
    pub(crate) bands: Option<Arc<[Band]>>,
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

/// One replica's random draws for rounding `value`. Equal inputs round alike, whichever matrix reads them, so their errors
/// do not average out over repeated tokens. The last bits depend on the order of the reference's own sums, and are dropped.
fn draws_for(value: f64, seed: u64) -> Generator {
    Generator::new(Generator::new(seed, "").word() ^ (value.to_bits().wrapping_add(1 << 23) >> 24), "")
}

/// An outlier takes its group's small values to zero, which no independent noise would do. So this really rounds, under a
/// step that is a little larger at random.
fn round_to_int8(x: &Tensor, group: usize, seed: u64) -> Result<Tensor> {
    let mut all = values(x)?;
    for run in all.chunks_mut(x.dim(1)?).flat_map(|row| row.chunks_mut(group)) {
        let top = run.iter().fold(0.0, |top, value| value.abs().max(top));
        let step = top / INT8_TOP * (1.0 + draws_for(top, seed).uniform() / 8.0);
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
        Ok(Arc::new(NoisyMatrix { matrix, format_error, fixed, seed: self.seed }))
    }
}

struct NoisyMatrix<'a> {
    matrix: Arc<dyn Linear + 'a>,
    format_error: FormatError,
    /// Starts over at each use: a weight's error is the same for every token.
    fixed: Generator,
    seed: u64,
}

impl NoisyMatrix<'_> {
    /// An error in each column's input gives every output the variance that errors in the elements would.
    fn with_column_errors(
        &self,
        x: &Tensor,
        columns: &[ColumnError],
        generator: &mut Generator,
    ) -> Result<Tensor> {
        let error = |column: usize| {
            let ColumnError { carrier, size } =
                columns.get(column).copied().unwrap_or(ColumnError { carrier: column, size: 0.0 });
            (carrier, self.format_error.weight.max(size) * generator.bell())
        };
        let errors = Vec::from_iter((0..x.dim(1)?).map(error));
        let exact = values(x)?;
        let mut noisy = exact.clone();
        for (noisy, exact) in noisy.chunks_mut(errors.len()).zip(exact.chunks(errors.len())) {
            errors.iter().zip(exact).for_each(|(&(carrier, error), value)| noisy[carrier] += error * value);
        }
        tensor(noisy, x.dims2()?)
    }
}

impl Linear for NoisyMatrix<'_> {
    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        let x = match self.format_error.input {
            Some(Activations::Int8(group)) => round_to_int8(x, group, self.seed)?,
            Some(Activations::Float(error)) => {
                map(x, |value| value * factor(&mut draws_for(value, self.seed), error))?
            }
            None => x.clone(),
        };
        let mut fixed = self.fixed.clone();
        let Some(bands) = &self.format_error.bands else {
            return self.matrix.apply(&self.with_column_errors(&x, &[], &mut fixed)?);
        };
        // In one product, because replicas in lockstep meet at each.
        let inputs = bands.iter().map(|band| self.with_column_errors(&x, &band.columns, &mut fixed));
        let outputs = self.matrix.apply(&Tensor::cat(&inputs.collect::<Result<Vec<_>>>()?, 0)?)?;
        let outputs = outputs.chunk(bands.len(), 0)?.into_iter().zip(bands.iter());
        let own_rows = outputs.map(|(output, band)| output.narrow(1, band.rows.start, band.rows.len()));
        Tensor::cat(&own_rows.collect::<Result<Vec<_>>>()?, 1)
    }

    fn rows(&self, rows: Range<usize>) -> Result<Tensor> {
        let mut generator = Generator::new(self.fixed.clone().word() ^ rows.start as u64, "rows");
        let error = self.format_error.of_terms();
        map(&self.matrix.rows(rows)?, |value| value * factor(&mut generator, error))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn a_repeated_token_repeats_the_rounding_of_its_input() {
        let mut generator = Generator::new(0, "values");
        let mut normal = |count| Vec::from_iter((0..count).map(|_| generator.bell()));
        let weights = BTreeMap::from([("w".to_owned(), tensor(normal(64), (1, 64)).unwrap())]);
        let twice = tensor(normal(64).repeat(2), (2, 64)).unwrap();
        for input in [Activations::Float(0.01), Activations::Int8(32)] {
            let format_error = |_: &str| FormatError { input: Some(input), ..FormatError::default() };
            let [first, second] = [0, 1].map(|seed| {
                let noisy = NoisyWeights { weights: &weights, format_error: &format_error, seed };
                values(&noisy.linear("w").unwrap().apply(&twice).unwrap()).unwrap()
            });
            assert!((first[0] - first[1]).abs() < 1e-12 && (first[0] - second[0]).abs() > 1e-6, "{input:?}");
        }
    }
}
