//! The engine behind a trace: its profile, its precision, and what it quantised.

use anyhow::{Context, Result, bail};
use dsconform_checkpoint::WeightFormat;
use dsconform_golden::TraceFile;
use dsconform_reference::profile::{GENERIC, PROFILES, Profile};
use dsconform_reference::stage::{Stage, TOP_LOG_PROBABILITIES};
use dsconform_reference::{Attention, ModelSettings, NumberFormat, Role};
use dsconform_tensor::{DType, FloatFormat, Quantizer, ScaleRule};

use crate::ValidateOptions;
use crate::noisy_weights::FormatError;

/// The `engine` of the traces that `record` writes.
pub(crate) const REFERENCE_ENGINE: &str = "dsconform";
/// The stages that are read to infer a type.
const INFERENCE_STAGES: usize = 8;

/// The engine that computed a trace.
pub struct Engine {
    /// Its conventions.
    pub profile: &'static Profile,
    pub(crate) dtype: DType,
    /// The checkpoint is a quantised copy of the one that was traced.
    quantized_copy: bool,
    /// The format of the inputs of quantised GEMMs, if the trace states one.
    pub(crate) activations: Option<WeightFormat>,
    cache: NumberFormat,
}

impl Engine {
    /// What is not stated is inferred, with a note.
    pub fn of(file: &TraceFile, options: &ValidateOptions, notes: &mut Vec<String>) -> Result<Self> {
        let stated =
            |key: &str| file.trace.metadata.get(key).map(String::as_str).filter(|text| !text.is_empty());
        let profile = match (&options.profile, stated("engine")) {
            (Some(name), _) => Profile::named(name).with_context(|| {
                format!(
                    "there is no profile `{name}`; there are {}",
                    PROFILES.map(|profile| profile.name).join(", ")
                )
            })?,
            (None, Some(REFERENCE_ENGINE)) => &GENERIC,
            (None, engine) => engine
                .and_then(|name| Profile::of(name, stated("engine_version").unwrap_or("")))
                .unwrap_or_else(|| {
                    let unknown = engine.map_or("The trace names no engine".to_owned(), |name| {
                        format!("`{name}` has no profile")
                    });
                    notes.push(format!(
                        "{unknown}, so the generic profile is assumed; --profile picks another."
                    ));
                    &GENERIC
                }),
        };
        let dtype = match stated("dtype") {
            Some(_) => file.trace.dtype()?,
            None => inferred_dtype(file).inspect(|dtype| {
                notes.push(format!(
                    "The trace states no `dtype`, so {} is assumed; --dtype says otherwise.",
                    dtype.short_name()
                ));
            })?,
        };
        if !matches!(dtype, DType::F64 | DType::F32 | DType::F16 | DType::BF16) {
            bail!(
                "`dtype` is {dtype}, but must be the type of the activations; declare FP8 in `activation_dtype`"
            );
        }
        let format = |key, is_flagged| match stated(key).map(|text| (text, NumberFormat::named(text))) {
            Some((text, None)) => bail!("`{key}` is `{text}`; write fp8, fp8_e5m2, mxfp4, nvfp4 or none"),
            Some((_, Some(format))) if format != NumberFormat::Unquantized => Ok(format),
            _ => Ok(if is_flagged { NumberFormat::E4m3 } else { NumberFormat::Unquantized }),
        };
        let activations = match format("activation_dtype", options.fp8_activations)? {
            NumberFormat::Unquantized => None,
            NumberFormat::E4m3 => Some(WeightFormat::FP8),
            NumberFormat::E5m2 => Some(WeightFormat::Plain(DType::F8E5M2)),
            NumberFormat::Mxfp4 => Some(WeightFormat::Mxfp4),
            NumberFormat::Nvfp4 => Some(WeightFormat::NVFP4),
        };
        let cache = format("cache_dtype", options.fp8_cache)?;
        Ok(Self { profile, dtype, quantized_copy: options.quantized, activations, cache })
    }

    /// How it rounds its KV cache, if `fp8` is what DeepSeek's code does for e4m3.
    fn cache_quantizer(&self, fp8: Quantizer) -> Option<Quantizer> {
        match self.cache {
            NumberFormat::Unquantized => None,
            NumberFormat::E4m3 => Some(fp8),
            NumberFormat::E5m2 => Some(Quantizer { format: FloatFormat::E5M2, ..fp8 }),
            NumberFormat::Mxfp4 => Some(Quantizer::fp4()),
            NumberFormat::Nvfp4 => {
                Some(Quantizer { group: 16, scale_rule: ScaleRule::Quotient, ..Quantizer::fp4() })
            }
        }
    }

    /// The model that this engine computes.
    pub(crate) fn adapt(&self, settings: &ModelSettings) -> ModelSettings {
        let mut adapted = self.profile.adapt(settings, self.dtype);
        for layer in adapted.all_layers_mut().filter(|_| self.cache != NumberFormat::Unquantized) {
            match &mut layer.attention {
                Attention::Latent(mla) => {
                    mla.cache_quantizer = self.cache_quantizer(Quantizer::fp8(128, ScaleRule::Reciprocal))
                }
                Attention::Compressed(v4) => {
                    v4.cache_quantizer = self.cache_quantizer(Quantizer::fp8(64, ScaleRule::PowerOfTwo))
                }
                Attention::MultiHead(_) => {}
            }
        }
        adapted
    }

    /// Whether formats narrower than the engine's type are part of the budget.
    pub(crate) fn declares_quantization(&self) -> bool {
        self.quantized_copy || self.activations.is_some()
    }

    /// How far a weight that is stored in `format`, and its input, were from what the checkpoint gives exactly.
    pub(crate) fn format_error(&self, format: WeightFormat, role: Role) -> FormatError {
        let own_rounding = WeightFormat::Plain(self.dtype).relative_error();
        let (on_loading, activations) = match format {
            WeightFormat::Plain(dtype) if !dtype.is_float() => return FormatError::default(),
            // Published checkpoints keep in float32 what engines keep so.
            WeightFormat::Plain(_) if role == Role::Wide || format.relative_error() >= own_rounding => {
                (0.0, None)
            }
            WeightFormat::Plain(_) => (own_rounding, None),
            _ => (
                own_rounding,
                self.activations.or(format.activation_format().filter(|_| self.quantized_copy)),
            ),
        };
        FormatError {
            weight: on_loading.hypot(if self.quantized_copy { format.relative_error() } else { 0.0 }),
            input: activations.map_or(0.0, WeightFormat::relative_error),
            columns: None,
        }
    }
}

/// The narrowest type that holds the computed stages exactly. People often widen a trace before saving it.
pub(crate) fn inferred_dtype(file: &TraceFile) -> Result<DType> {
    let is_computed =
        |name: &str| name != "embed" && Stage::parse(name).is_some_and(|stage| stage.is_at_module_boundary());
    let computed = file
        .stages
        .iter()
        .filter(|(name, stored)| is_computed(name) && stored.shape.len() > 1 && stored.shape[0] > 0);
    // Servers widen their log-probabilities, so those say nothing. Most serve in bfloat16.
    let mut narrowest =
        if file.stages.contains_key(TOP_LOG_PROBABILITIES) { DType::BF16 } else { DType::F32 };
    for (name, _) in computed.take(INFERENCE_STAGES) {
        let values = file.read(name, Some(&[0]))?.to_f64();
        let holds = |dtype: &DType| {
            dtype
                .float_format()
                .is_some_and(|format| values.iter().all(|&value| format.round(value) == value))
        };
        // Zeros and round numbers fit every type, and tell nothing.
        if !holds(&DType::F8E5M2) {
            narrowest = [DType::BF16, DType::F16]
                .into_iter()
                .find(holds)
                .map_or(narrowest, |dtype| dtype.max(narrowest));
        }
    }
    Ok(narrowest)
}
