//! The engine behind a trace: its profile, its precision, and what it quantised.

use anyhow::{Context, Result, bail};
use dsconform_checkpoint::{CheckpointWeights, WeightFormat};
use dsconform_golden::TraceFile;
use dsconform_reference::profile::{GENERIC, PROFILES, Profile};
use dsconform_reference::{Attention, ModelSettings};
use dsconform_tensor::{DType, Quantizer, ScaleRule};

use super::ValidateOptions;
use super::rough_weights::Roughness;
use super::stages::TOP_LOG_PROBABILITIES;

/// The `engine` of the traces that `record` writes.
pub(crate) const REFERENCE_ENGINE: &str = "dsconform";
/// The stages that are read to infer a type.
const INFERENCE_STAGES: usize = 8;

pub(super) struct Engine {
    pub(super) profile: &'static Profile,
    pub(super) dtype: DType,
    /// The checkpoint is a quantised copy of the one that was traced.
    quantized_copy: bool,
    /// The format of the inputs of quantised products, if the trace states one.
    activations: Option<WeightFormat>,
    fp8_cache: bool,
}

/// A quantised format that metadata names; `None` for a plain type or `auto`.
fn declared_format(key: &str, text: &str) -> Result<Option<WeightFormat>> {
    Ok(match text.to_ascii_lowercase() {
        text if text.contains("fp8") || text.contains("e4m3") => Some(WeightFormat::FP8),
        text if text.contains("nvfp4") => Some(WeightFormat::NVFP4),
        text if text.contains("fp4") => Some(WeightFormat::Mxfp4),
        text if ["auto", "none"].contains(&text.as_str())
            || text.parse::<DType>().is_ok_and(|dtype| dtype.size() > 1) =>
        {
            None
        }
        _ => bail!("`{key}` is `{text}`; write fp8, mxfp4, nvfp4 or none"),
    })
}

impl Engine {
    /// What is not stated is inferred, with a note.
    pub(super) fn of(file: &TraceFile, options: &ValidateOptions, notes: &mut Vec<String>) -> Result<Self> {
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
        let format = |key| stated(key).map_or(Ok(None), |text| declared_format(key, text));
        let activations = format("activation_dtype")?;
        let fp8_cache = format("cache_dtype")?.is_some();
        let activations = activations.or(options.fp8_activations.then_some(WeightFormat::FP8));
        Ok(Self {
            profile,
            dtype,
            quantized_copy: options.quantized,
            activations,
            fp8_cache: fp8_cache || options.fp8_cache,
        })
    }

    /// The model that this engine computes.
    pub(super) fn adapt(&self, settings: &ModelSettings) -> ModelSettings {
        let mut adapted = self.profile.adapt(settings, self.dtype);
        for layer in adapted.all_layers_mut().filter(|_| self.fp8_cache) {
            match &mut layer.attention {
                Attention::Latent(mla) => {
                    mla.cache_quantizer = Some(Quantizer::fp8(128, ScaleRule::Reciprocal))
                }
                Attention::Compressed(v4) => {
                    v4.cache_quantizer = Some(Quantizer::fp8(64, ScaleRule::PowerOfTwo))
                }
                Attention::MultiHead(_) => {}
            }
        }
        adapted
    }

    /// Whether formats narrower than the engine's type are part of the budget.
    pub(super) fn declares_quantization(&self) -> bool {
        self.quantized_copy || self.activations.is_some()
    }

    /// How far the weight `name` and its input were from what the checkpoint gives exactly.
    pub(super) fn roughness(&self, weights: &CheckpointWeights, name: &str) -> Roughness {
        // A weight that cannot be read fails when it is used, with a better message.
        let Ok(format) = weights.format_of(name) else { return Roughness::default() };
        let own_rounding = WeightFormat::Plain(self.dtype).relative_error();
        let (on_loading, activations) = match format {
            WeightFormat::Plain(dtype) if !dtype.is_float() => return Roughness::default(),
            // Published checkpoints keep in float32 what engines keep so.
            WeightFormat::Plain(_) if is_wide(name) || format.relative_error() >= own_rounding => (0.0, None),
            WeightFormat::Plain(_) => (own_rounding, None),
            _ => (
                own_rounding,
                self.activations.or(format.activation_format().filter(|_| self.quantized_copy)),
            ),
        };
        Roughness {
            weight: on_loading.hypot(if self.quantized_copy { format.relative_error() } else { 0.0 }),
            input: activations.map_or(0.0, WeightFormat::relative_error),
        }
    }
}

fn is_wide(name: &str) -> bool {
    name.contains("_hc.") || ["router.bias", "attn_sink", ".ape"].iter().any(|ending| name.ends_with(ending))
}

/// The narrowest type that holds the computed stages exactly. People often widen a trace before saving it.
pub(crate) fn inferred_dtype(file: &TraceFile) -> Result<DType> {
    let is_computed = |name: &str| {
        ["_in", "_out", ".out", "final_norm"].iter().any(|ending| name.ends_with(ending)) || name == "logits"
    };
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
