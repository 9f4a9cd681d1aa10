//! The precision that a candidate declares, from which its budgets follow.

use dsconform_reference::math::map;
use dsconform_reference::profile::Profile;
use dsconform_reference::stage::has_ending;
use dsconform_reference::{Family, Origin, Point, Result, Tensor};
use dsconform_tensor::{DType, FloatFormat};

/// Which values are rounded to the activation type. All others are float32.
#[derive(Clone, Debug)]
pub enum Storage {
    /// A fused kernel: only the values whose names end in one of these.
    Fused {
        /// Results.
        outputs: &'static [&'static str],
        /// Values rounded on the way to them.
        intermediates: &'static [&'static str],
    },
    /// An engine that runs operator by operator: every value but the wide ones, and of those the ones named here.
    Eager {
        /// The endings of those names.
        narrowed: Vec<&'static str>,
    },
}

/// What adds the terms of matrix products.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Accumulator {
    /// Float32 additions, rounded to nearest, in any order.
    Float32,
    /// Tensor cores, which truncate.
    TensorCore,
    /// Hopper's FP8 tensor cores, which keep 14 bits. Their sums move to float32 every 128 terms.
    Fp8TensorCore,
}

/// A declared precision.
#[derive(Clone, Debug)]
pub struct Precision {
    /// The activation type.
    pub dtype: DType,
    /// Where it applies.
    pub storage: Storage,
    /// The endings of the names of more values that are rounded, as a user's candidate declares.
    pub declared: Vec<String>,
    /// The inputs that such a candidate is given in other units.
    pub rescaled: Vec<String>,
    /// How products are summed.
    pub accumulator: Accumulator,
    /// The relative error of the coarsest quantised format of weights or activations, if there is one.
    pub quantization: Option<f64>,
    /// Whether a value may be NaN or infinite where the computation's is. Only a planted fault predicts that.
    pub predicts_nan: bool,
}

impl Precision {
    /// A kernel that computes in float32 and rounds only `outputs`.
    pub fn fused(dtype: DType, outputs: &'static [&'static str]) -> Self {
        Self {
            dtype,
            storage: Storage::Fused { outputs, intermediates: &[] },
            declared: Vec::new(),
            rescaled: Vec::new(),
            accumulator: Accumulator::Float32,
            quantization: None,
            predicts_nan: false,
        }
    }

    /// An engine of `profile`, running a model of `family`.
    pub fn of_engine(profile: &Profile, family: Family, dtype: DType) -> Self {
        Self { storage: Storage::Eager { narrowed: profile.narrowed(family) }, ..Self::fused(dtype, &[]) }
    }

    /// The format of the activation type, at best float32.
    pub(crate) fn format(&self) -> FloatFormat {
        self.dtype.float_format().unwrap_or(FloatFormat::F32)
    }

    /// The format narrower than float32 that the value at `point` is rounded to, if there is one.
    pub fn stored_as(&self, point: Point<'_>) -> Option<FloatFormat> {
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

    /// `value` as a correct implementation of this precision holds it at `point`. `read_back` is the format of the
    /// tensor that the implementation stores it in and goes on from, if there is one.
    pub fn round(&self, point: Point<'_>, read_back: Option<FloatFormat>, value: Tensor) -> Result<Tensor> {
        let computed = (!matches!(point.origin, Origin::Given)).then_some(FloatFormat::F32);
        match self.stored_as(point).or(read_back).or(computed) {
            Some(FloatFormat::F32) => map(&value, |x| f64::from(x as f32)),
            Some(format) => map(&value, |x| format.round(x)),
            None => Ok(value),
        }
    }

    /// The relative bias that rounding on the way to an output can give every row alike.
    pub(crate) fn coherent_error(&self) -> f64 {
        let ulps = match self.storage {
            // Equal values round the same way, such as the weights of flat attention.
            Storage::Fused { intermediates, .. } => 0.5 * (intermediates.len() + self.declared.len()) as f64,
            // Some engines truncate.
            Storage::Eager { .. } => 1.0,
        };
        // Regressed on a quantised copy, the original is smaller by the square of the format's error, and a
        // sublayer chains up to four such products, each of two factors.
        ulps * self.format().epsilon() + 8.0 * self.quantization.unwrap_or(0.0).powi(2)
    }
}
