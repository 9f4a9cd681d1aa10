//! The precision that a candidate declares, from which its budgets follow.

use dsconform_reference::math::map;
use dsconform_reference::profile::Profile;
use dsconform_reference::stage::has_ending;
use dsconform_reference::{Family, Origin, Point, Result, Tensor};
use dsconform_tensor::{DType, FloatFormat};

use crate::Finding;
use crate::statistics::ROW_SIGMAS;

/// What attention and the indexer multiply, besides a token's own KV entry.
const ATTENTION_OPERANDS: &[&str] = &[
    "attn.queries",
    "attn.k_nope",
    "attn.values",
    "attn.softmax.probabilities",
    "attn.mix",
    "indexer.queries",
    "indexer.keys",
    "compressor.entries",
];

/// Which values are rounded to the activation type. All others are float32.
#[derive(Clone, Debug)]
pub enum Storage {
    /// A fused kernel: only the values whose names end in one of these.
    Fused {
        /// Results.
        outputs: &'static [&'static str],
        /// Intermediates that are rounded before the results are computed.
        intermediates: &'static [&'static str],
    },
    /// An eager engine: it rounds every value, except those that DeepSeek's code keeps in float32.
    Eager {
        /// The name endings of the float32 values that it rounds anyway.
        narrowed: Vec<&'static str>,
    },
}

/// The accumulator of a GEMM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Accumulator {
    /// Float32 additions, rounded to nearest, in any order.
    Float32,
    /// Tensor cores, which truncate.
    TensorCore,
    /// The same, on float32 operands that are cut to TF32's ten fraction bits.
    Tf32TensorCore,
    /// Hopper's FP8 tensor cores, which keep 14 bits. Their accumulators are promoted to float32 every 128 terms.
    Fp8TensorCore,
}

/// A declared precision.
#[derive(Clone, Debug)]
pub struct Precision {
    /// The activation type.
    pub dtype: DType,
    /// Which values are rounded to it.
    pub storage: Storage,
    /// The name endings of further values that a user's candidate declares it rounds.
    pub declared: Vec<String>,
    /// The same for values that it rounds to other formats, with any scale near 1.
    pub formats: Vec<(String, FloatFormat)>,
    /// The inputs that the harness rescales for such a candidate, which adds a rounding.
    pub rescaled: Vec<String>,
    /// How GEMMs accumulate.
    pub accumulator: Accumulator,
    /// The relative error of the coarsest quantised format of weights or activations, if there is one.
    pub quantization: Option<f64>,
    /// Whether the exact values come from a quantised copy of the weights that gave the observed ones.
    pub is_of_quantized_copy: bool,
    /// The format that an engine casts whole KV cache entries to, if it is not that of the activations.
    pub cache: Option<FloatFormat>,
    /// Whether attention's kernels compute in that format too, and GEMMs round their inputs to suit their weights.
    pub runs_on_ggml: bool,
    /// Whether a value may be NaN or infinite where the reference's is. Only an injected fault predicts that.
    pub predicts_nan: bool,
}

impl Precision {
    /// A kernel that computes in float32 and rounds only `outputs`.
    pub fn fused(dtype: DType, outputs: &'static [&'static str]) -> Self {
        Self {
            dtype,
            storage: Storage::Fused { outputs, intermediates: &[] },
            declared: Vec::new(),
            formats: Vec::new(),
            rescaled: Vec::new(),
            accumulator: Accumulator::Float32,
            quantization: None,
            is_of_quantized_copy: false,
            cache: None,
            runs_on_ggml: false,
            predicts_nan: false,
        }
    }

    /// An engine of `profile`, running a model of `family`.
    pub fn of_engine(profile: &Profile, family: Family, dtype: DType) -> Self {
        Self {
            storage: Storage::Eager { narrowed: profile.narrowed(family) },
            runs_on_ggml: profile.runs_on_ggml,
            ..Self::fused(dtype, &[])
        }
    }

    /// The format of the activation type, at best float32.
    pub(crate) fn format(&self) -> FloatFormat {
        self.dtype.float_format().unwrap_or(FloatFormat::F32)
    }

    /// The format narrower than float32 that the value at `point` is rounded to, if there is one.
    pub fn stored_as(&self, point: Point<'_>) -> Option<FloatFormat> {
        if let Some(cache) = self.cache {
            // Attention kernels that read an FP8 cache take FP8 queries too.
            let is_fp8 = cache.epsilon() > FloatFormat::BF16.epsilon();
            let is_operand =
                self.runs_on_ggml && ATTENTION_OPERANDS.iter().any(|own| has_ending(point.name, own));
            if has_ending(point.name, "cache_entries")
                || (is_fp8 && has_ending(point.name, "attn.queries"))
                || is_operand
            {
                return Some(cache);
            }
        }
        let listed = |endings: &[&str]| endings.iter().any(|ending| has_ending(point.name, ending));
        let narrow = match &self.storage {
            Storage::Fused { outputs, intermediates } => listed(outputs) || listed(intermediates),
            Storage::Eager { narrowed } => {
                listed(narrowed) || !(point.wide || matches!(point.origin, Origin::Given | Origin::Operand))
            }
        };
        let narrow = narrow || self.declared.iter().any(|ending| has_ending(point.name, ending));
        Some(self.format()).filter(|&format| narrow && format != FloatFormat::F32)
    }

    /// The format that a candidate has named for the value at `point`.
    pub(crate) fn named_format(&self, point: Point<'_>) -> Option<FloatFormat> {
        self.formats.iter().find(|(ending, _)| has_ending(point.name, ending)).map(|&(_, format)| format)
    }

    /// Why `findings` that are all within budget are no pass, if the named formats leave too little to judge.
    pub fn too_coarse_for(&self, findings: &[Finding]) -> Option<String> {
        if self.formats.is_empty() || findings.iter().any(|finding| finding.breach.is_some()) {
            return None;
        }
        // A logarithm may lie near zero, so its relative error says nothing. The same logits move `out`.
        findings.iter().filter(|finding| !has_ending(&finding.stage, "lse")).find_map(|finding| {
            let tokens = finding.tokens.iter().filter(|token| token.norm > 0.0);
            let mut noises = Vec::from_iter(tokens.map(|token| token.relative_noise));
            noises.sort_by(f64::total_cmp);
            let budget = ROW_SIGMAS * noises.get(noises.len() / 2)?;
            // Zeros would pass in place of any one such row.
            (budget >= 1.0).then(|| {
                format!(
                    "with the formats in `rounds`, a typical row of `{}` may be off by {:.0}%, which is too much to judge",
                    finding.stage,
                    100.0 * budget
                )
            })
        })
    }

    /// Rounds `value` as a correct implementation of this precision does at `point`. If the implementation stores the
    /// value in a tensor and reads it back, `read_back` is that tensor's format.
    pub fn round(&self, point: Point<'_>, read_back: Option<FloatFormat>, value: Tensor) -> Result<Tensor> {
        let computed = (!matches!(point.origin, Origin::Given)).then_some(FloatFormat::F32);
        match self.stored_as(point).or(read_back).or(computed) {
            Some(FloatFormat::F32) => map(&value, |x| f64::from(x as f32)),
            Some(format) => map(&value, |x| format.round(x)),
            None => Ok(value),
        }
    }

    /// The relative bias that rounding intermediates can give all rows in the same direction.
    pub(crate) fn coherent_error(&self) -> f64 {
        let ulps = match self.storage {
            // Equal values round the same way, such as the weights of flat attention.
            Storage::Fused { intermediates, .. } => 0.5 * (intermediates.len() + self.declared.len()) as f64,
            // Some engines truncate.
            Storage::Eager { .. } => 1.0,
        };
        ulps * self.format().epsilon() + self.attenuation()
    }

    /// The relative error of a setting in a correct implementation, which may round it to the activation type.
    pub fn setting_error(&self) -> f64 {
        0.5 * self.format().epsilon() + self.attenuation()
    }

    /// Regressed on a quantised copy, the original is smaller by the square of the format's error. A sublayer chains
    /// up to four GEMMs, each with two quantised operands.
    fn attenuation(&self) -> f64 {
        8.0 * self.quantization.unwrap_or(0.0).powi(2)
    }
}
