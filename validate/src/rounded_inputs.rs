//! How an engine rounds the input of a matrix to suit the matrix's format.
//!
//! A replica really rounds, on a grid of its own. Independent noise would not take the small values beside an outlier to
//! zero, and would average out over tokens that are equal or nearly so.

use std::f64::consts::LN_2;

use dsconform_checkpoint::Activations;
use dsconform_reference::math::{map, tensor, values};
use dsconform_reference::{Result, Tensor};
use dsconform_tensor::{FloatFormat, Generator};

const INT8_TOP: f64 = 127.0;

/// The root mean square of the relative error, for inputs without outliers.
pub(crate) fn usual_error(format: Activations) -> f64 {
    match format {
        Activations::Float(error) => error,
        // The largest of a group is about 3σ.
        Activations::Int8(_) => 3.0 / INT8_TOP / 12f64.sqrt(),
    }
}

/// `x` as the replica of this `seed` rounds it, along the last axis. Matrices that read one input share its rounding.
pub(crate) fn rounded(x: &Tensor, format: Activations, seed: u64) -> Result<Tensor> {
    let mut generator = Generator::new(seed, "grid of inputs");
    match format {
        Activations::Float(error) => {
            let scale = generator.uniform().exp2();
            // The step of a format with this error, in units of float32's.
            let coarseness = error * (32.0 * LN_2).sqrt() / FloatFormat::F32.epsilon();
            map(x, |value| on_grid(value, coarseness * FloatFormat::F32.ulp(value * scale) / scale))
        }
        Activations::Int8(group) => {
            let mut all = values(x)?;
            for row in all.chunks_mut(x.dim(x.rank() - 1)?) {
                let mut generator = generator.clone();
                for run in row.chunks_mut(group) {
                    let top = run.iter().fold(0.0, |top, value| value.abs().max(top));
                    let step = top / INT8_TOP * (1.0 + generator.uniform() / 8.0);
                    run.iter_mut().for_each(|value| *value = on_grid(*value, step));
                }
            }
            tensor(all, x.shape())
        }
    }
}

fn on_grid(value: f64, step: f64) -> f64 {
    if step.is_normal() { (value / step).round() * step } else { value }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nearly_equal_tokens_round_alike_and_by_the_usual_error() {
        let mut generator = Generator::new(0, "values");
        let token = Vec::from_iter((0..4096).map(|_| generator.bell()));
        let other = token.iter().map(|value| value * (1.0 + 1e-6 * generator.bell()));
        let both = tensor(token.iter().copied().chain(other).collect(), (2, 4096)).unwrap();
        let norm = |x: Tensor| x.sqr().unwrap().sum_all().unwrap().to_scalar::<f64>().unwrap().sqrt();
        for format in [Activations::Float(0.002), Activations::Int8(256)] {
            let [first, second] = [0, 1].map(|seed| (rounded(&both, format, seed).unwrap() - &both).unwrap());
            let error = norm(first.get(0).unwrap());
            let ratio = error / norm(both.get(0).unwrap()) / usual_error(format);
            assert!((0.9..1.1).contains(&ratio), "{format:?} {ratio}");
            // Independent errors would be √2 times their size apart.
            assert!(norm((first.get(0).unwrap() - first.get(1).unwrap()).unwrap()) < 0.3 * error);
            assert!(norm((first - second).unwrap()) > error);
        }
    }
}
