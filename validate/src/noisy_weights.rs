//! One replica's view of weights that the engine held, or multiplied, in another format than the checkpoint's.

use std::ops::Range;
use std::sync::Arc;

use dsconform_checkpoint::{Activations, ColumnError};
use dsconform_reference::math::{map, tensor, values};
use dsconform_reference::{Linear, Result, Tensor, Weights};
use dsconform_tensor::Generator;

use crate::column_errors::Band;
use crate::rounded_inputs::{rounded, usual_error};

/// Root-mean-square relative errors.
#[derive(Clone, Debug, Default)]
pub(crate) struct FormatError {
    /// Of each element of a weight.
    pub(crate) weight: f64,
    /// How the input that a matrix is applied to is rounded.
    pub(crate) input: Option<Activations>,
    /// Of the elements of each column, if some have more than `weight`.
    pub(crate) bands: Option<Arc<[Band]>>,
    /// Whether the trace has the matrix's output after a norm, which undoes an error in the size of a dominant column.
    pub(crate) is_normalised: bool,
    /// For `W_kvb`: whether the engine may have applied it to the latent, though the reference absorbs it.
    pub(crate) may_be_expanded: bool,
}

impl FormatError {
    /// Of each term of a GEMM, for inputs without outliers.
    pub(crate) fn of_terms(&self) -> f64 {
        self.weight.hypot(self.input.map_or(0.0, usual_error))
    }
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
    /// Inputs whose products add up to `x`'s with the weight's errors.
    ///
    /// An error in each column's input gives every output the variance that errors in the elements would, but it lies along
    /// the column. Ahead of a norm, the errors of the columns that rounding has kept are therefore a second input, whose
    /// product gets a random sign in each row.
    fn inputs(&self, x: &Tensor, columns: &[ColumnError], generator: &mut Generator) -> Result<Vec<Tensor>> {
        let FormatError { weight, is_normalised, .. } = self.format_error;
        let exact = values(x)?;
        let width = x.dim(1)?;
        let mut inputs = vec![exact.clone()];
        inputs.extend(is_normalised.then(|| vec![0.0; exact.len()]));
        let error = |column: usize| {
            let ColumnError { carrier, size } =
                columns.get(column).copied().unwrap_or(ColumnError { carrier: column, size: 0.0 });
            (usize::from(is_normalised && carrier == column), carrier, weight.max(size) * generator.bell())
        };
        let errors = Vec::from_iter((0..width).map(error));
        for (token, exact) in exact.chunks(width).enumerate() {
            for (&(input, carrier, error), value) in errors.iter().zip(exact) {
                inputs[input][token * width + carrier] += error * value;
            }
        }
        inputs.into_iter().map(|input| tensor(input, x.shape())).collect()
    }
}

impl Linear for NoisyMatrix<'_> {
    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        let x = self.format_error.input.map_or(Ok(x.clone()), |format| rounded(x, format, self.seed))?;
        let mut fixed = self.fixed.clone();
        let bands = self.format_error.bands.as_deref().unwrap_or(&[]);
        let mut inputs = Vec::new();
        for band in 0..bands.len().max(1) {
            inputs.extend(self.inputs(&x, bands.get(band).map_or(&[], |band| &band.columns), &mut fixed)?);
        }
        // In one product, because replicas in lockstep meet at each.
        let mut outputs = self.matrix.apply(&Tensor::cat(&inputs, 0)?)?.chunk(inputs.len(), 0)?;
        if self.format_error.is_normalised {
            let rows = outputs[0].dim(1)?;
            let signs = tensor((0..rows).map(|_| fixed.bell().signum()).collect(), rows)?;
            let scattered = |pair: &[Tensor]| &pair[0] + pair[1].broadcast_mul(&signs)?;
            outputs = outputs.chunks(2).map(scattered).collect::<Result<_>>()?;
        }
        for (output, Band { rows, .. }) in outputs.iter_mut().zip(bands) {
            *output = output.narrow(1, rows.start, rows.len())?;
        }
        Tensor::cat(&outputs, 1)
    }

    /// `operands.rs` rounds what these are multiplied with.
    fn rows(&self, rows: Range<usize>) -> Result<Tensor> {
        let mut generator = Generator::new(self.fixed.clone().word() ^ rows.start as u64, "rows");
        map(&self.matrix.rows(rows)?, |value| value * factor(&mut generator, self.format_error.weight))
    }
}
