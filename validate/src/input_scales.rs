//! Whether the calibrated input scales of matrices fit the inputs that those matrices get.
//!
//! The reference multiplies by exact inputs, so no stage depends on these scales. An engine quantises a token to FP8, or each
//! of its groups of 16 channels to NVFP4, under the matrix's scale `s`:
//!
//! ```text
//! x̂ = s · e4m3(clamp(x / s, ±448))
//! b = e4m3(min(max|x| / (6 s), 448)),   x̂ = b s · e2m1(clamp(x / (b s), ±6))
//! ```
//!
//! Any `s` within about four orders of magnitude gives the same error. A smaller one clips, and a larger one takes `x / s` or `b`
//! below e4m3's range.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use dsconform_checkpoint::{Calibrated, CheckpointWeights, InputScale, WeightFormat};
use dsconform_reference::blocks::swiglu::gated;
use dsconform_reference::math::{tensor, values};
use dsconform_reference::{FeedForward, Linear, ModelSettings, Probe, Result, Tensor, Weights};
use dsconform_tensor::FloatFormat;

use crate::agreement::median;

const GROUP: usize = 16;
const ROUTER: &str = "router.gate";
/// The tokens whose inputs are kept for each matrix, besides the one with the largest element.
const SAMPLE: usize = 16;
/// A scale may cause this many times the error of one that fits the token.
const EXCESS: f64 = 1.5;
/// Calibration can miss a rare outlier, but not one so far out that clipping takes this share of a token's norm.
const LOST: f64 = 0.5;

/// What one matrix was applied to.
#[derive(Clone, Default)]
struct Inputs {
    sample: Vec<Vec<f64>>,
    /// Empty for an expert that no token reached.
    largest: Vec<f64>,
}

impl Inputs {
    fn add(&mut self, x: &Tensor) -> Result<()> {
        let all = values(x)?;
        let rows = all.chunks(x.dim(1)?);
        let spread = rows.clone().step_by(rows.len().div_ceil(SAMPLE).max(1));
        self.sample.extend(spread.take(SAMPLE - self.sample.len()).map(<[f64]>::to_vec));
        let peaks = rows.chain([&self.largest[..]]).map(|row| (amax(row), row));
        self.largest = peaks.max_by(|a, b| a.0.total_cmp(&b.0)).map_or(Vec::new(), |(_, row)| row.to_vec());
        Ok(())
    }
}

fn amax(row: &[f64]) -> f64 {
    row.iter().fold(0.0, |largest, value| value.abs().max(largest))
}

/// The format that a matrix's inputs are quantised to.
#[derive(Clone, Copy)]
enum Codes {
    Fp8,
    Nvfp4,
}

impl Codes {
    /// The largest input that `scale` does not clip.
    fn range(self, scale: f64) -> f64 {
        let top_code = if let Self::Nvfp4 = self { FloatFormat::E2M1.largest() } else { 1.0 };
        scale * FloatFormat::E4M3.largest() * top_code
    }

    /// The L2 error of quantising `row` under `scale`, relative to the row. It is 0 for a row of zeros.
    fn error(self, row: &[f64], scale: f64) -> f64 {
        let rounded =
            |format: FloatFormat, value: f64| format.round(value.clamp(-format.largest(), format.largest()));
        let squares = |group: &[f64]| {
            let (format, step) = match self {
                Self::Fp8 => (FloatFormat::E4M3, scale),
                Self::Nvfp4 => {
                    let block_scale = amax(group) / (FloatFormat::E2M1.largest() * scale);
                    (FloatFormat::E2M1, scale * rounded(FloatFormat::E4M3, block_scale))
                }
            };
            let kept = |value: f64| if step > 0.0 { step * rounded(format, value / step) } else { 0.0 };
            group.iter().map(|&value| (value - kept(value)).powi(2)).sum::<f64>()
        };
        let energy = row.iter().map(|value| value * value).sum::<f64>();
        (row.chunks(GROUP).map(squares).sum::<f64>() / energy.max(f64::MIN_POSITIVE)).sqrt()
    }

    /// That error over the one under a scale that fits. A token that one element dominates can have almost none.
    fn excess(self, row: &[f64], scale: f64) -> f64 {
        let (format, fitting) = match self {
            // A shift by a power of two keeps each element's rounding, so that only the range makes a difference.
            Self::Fp8 => (WeightFormat::FP8, scale * (amax(row) / self.range(scale)).log2().ceil().exp2()),
            Self::Nvfp4 => (WeightFormat::NVFP4, amax(row) / self.range(1.0)),
        };
        self.error(row, scale) / self.error(row, fitting).max(format.relative_error())
    }
}

/// A checkpoint's weights, which keep some inputs of each matrix that has an input scale.
pub(crate) struct WatchedWeights<'a> {
    weights: &'a CheckpointWeights,
    inputs: Mutex<BTreeMap<String, Inputs>>,
}

impl<'a> WatchedWeights<'a> {
    pub(crate) fn new(weights: &'a CheckpointWeights) -> Self {
        Self { weights, inputs: Mutex::default() }
    }

    fn inputs(&self) -> MutexGuard<'_, BTreeMap<String, Inputs>> {
        self.inputs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Judges the scale of each matrix that was used since the last call, and of every expert of their layers.
    pub(crate) fn misfits(&self, settings: &ModelSettings) -> anyhow::Result<Vec<String>> {
        for (index, layer) in settings.layers.iter().enumerate() {
            if let FeedForward::Experts(moe) = &layer.feed_forward {
                self.feed_experts(index, moe.routed, moe.limit)?;
            }
        }
        let inputs = std::mem::take(&mut *self.inputs());
        let mut scales = BTreeMap::new();
        for name in inputs.keys() {
            scales.extend(self.weights.input_scale(name)?.map(|scale| (name, scale)));
        }
        // Some engines give all experts of a layer the largest of their scales.
        let mut widest = BTreeMap::<_, f64>::new();
        for (name, scale) in &scales {
            let shared = widest.entry(without_expert(name)).or_default();
            *shared = shared.max(scale.value);
        }
        let misfit = |(name, scale): (&&String, &InputScale)| {
            let Inputs { sample, largest } = &inputs[*name];
            let codes = if scale.format == Calibrated::Nvfp4 { Codes::Nvfp4 } else { Codes::Fp8 };
            let is_clipped = |row: &Vec<f64>| amax(row) > codes.range(scale.value);
            let clipping =
                |row: &Vec<f64>| if is_clipped(row) { codes.excess(row, scale.value) } else { 0.0 };
            let peak = sample.iter().chain([largest]).max_by(|a, b| amax(a).total_cmp(&amax(b)))?;
            let cause = if median(sample.iter().map(clipping)) > EXCESS {
                "clips most tokens"
            } else if is_clipped(largest) && codes.error(largest, widest[&without_expert(name)]) > LOST {
                "clips most of a token away"
            } else if !is_clipped(peak) && codes.excess(peak, scale.value) > EXCESS {
                "is so wide that the inputs underflow"
            } else {
                return None;
            };
            Some(format!(
                "{} gives `{name}` an input range of {:.2e}, which {cause}: its inputs reach {:.2e}",
                scale.source,
                codes.range(scale.value),
                amax(peak)
            ))
        };
        Ok(scales.iter().filter_map(misfit).collect())
    }

    /// An expert's own tokens are too few to go by, or none. So each gets the sample that the router of `layer` got.
    fn feed_experts(&self, layer: usize, experts: usize, limit: Option<f64>) -> anyhow::Result<()> {
        let Some(routed) = self.inputs().get(&format!("layers.{layer}.{ROUTER}")).cloned() else {
            return Ok(());
        };
        let x = tensor(routed.sample.concat(), (routed.sample.len(), routed.largest.len()))?;
        for expert in 0..experts {
            let [w1, w3, w2] =
                ["w1", "w3", "w2"].map(|leaf| format!("layers.{layer}.ffn.experts.{expert}.{leaf}"));
            if !self.has_input_scale(&w2) {
                continue;
            }
            let matrices = [self.weights.linear(&w1)?, self.weights.linear(&w3)?];
            let hidden = gated(&Probe::default(), [&*matrices[0], &*matrices[1]], &x, limit)?;
            for (name, input) in [(w1, &x), (w3, &x), (w2, &hidden)] {
                let sample = values(input)?.chunks(input.dim(1)?).map(<[f64]>::to_vec).collect();
                self.inputs().entry(name).or_default().sample = sample;
            }
        }
        Ok(())
    }

    /// A weight that cannot be read has none, and fails when it is used.
    fn has_input_scale(&self, name: &str) -> bool {
        matches!(self.weights.input_scale(name), Ok(Some(_)))
    }
}

/// The name that a routed expert's matrix has in common with the other experts'.
fn without_expert(name: &str) -> (&str, &str) {
    let (layer, rest) = name.split_once(".experts.").unwrap_or((name, ""));
    (layer, rest.trim_start_matches(char::is_numeric))
}

impl Weights for WatchedWeights<'_> {
    fn tensor(&self, name: &str) -> Result<Tensor> {
        self.weights.tensor(name)
    }

    fn linear(&self, name: &str) -> Result<Arc<dyn Linear + '_>> {
        let matrix = self.weights.linear(name)?;
        let is_watched = match name.strip_suffix(ROUTER) {
            Some(layer) => self.has_input_scale(&format!("{layer}ffn.experts.0.w2")),
            None => self.has_input_scale(name),
        };
        Ok(if is_watched {
            Arc::new(WatchedMatrix { all: self, name: name.to_owned(), matrix })
        } else {
            matrix
        })
    }
}

struct WatchedMatrix<'a> {
    all: &'a WatchedWeights<'a>,
    name: String,
    matrix: Arc<dyn Linear + 'a>,
}

impl Linear for WatchedMatrix<'_> {
    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        self.all.inputs().entry(self.name.clone()).or_default().add(x)?;
        self.matrix.apply(x)
    }

    fn rows(&self, rows: Range<usize>) -> Result<Tensor> {
        self.matrix.rows(rows)
    }
}
