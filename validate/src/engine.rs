//! The engine behind a trace: its profile, its precision, and what it quantised.

use anyhow::{Context, Result, bail};
use dsconform_checkpoint::{Activations, WeightFormat};
use dsconform_golden::TraceFile;
use dsconform_judge::Precision;
use dsconform_reference::profile::{GENERIC, PROFILES, Profile, UNROUNDED};
use dsconform_reference::stage::{Kind, Stage, TOP_LOG_PROBABILITIES};
use dsconform_reference::{AttentionKind, Family, ModelSettings, NumberFormat, Role};
use dsconform_tensor::{DType, FloatFormat, Quantizer, ScaleRule};

use crate::ValidateOptions;
use crate::noisy_weights::FormatError;

/// The `engine` of the traces that `record` writes.
pub(crate) const REFERENCE_ENGINE: &str = "dsconform";
/// The stages that are read to infer a type.
const INFERENCE_STAGES: usize = 8;

/// How an engine stores its KV cache.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Cache {
    /// As it computed it.
    Exact,
    /// With a scale for each group of channels, and the rotary ones left out, as in DeepSeek's kernels.
    Grouped(NumberFormat),
    /// Every channel cast to this format. Under FP8, the queries are too.
    Cast(FloatFormat),
}

impl Cache {
    /// The cache that a trace's `cache_dtype` names.
    fn named(name: &str) -> Option<Self> {
        let is_per_tensor = name.to_ascii_lowercase().replace('-', "_").contains("per_tensor");
        Some(match NumberFormat::named(name)? {
            NumberFormat::Unquantized => {
                name.parse::<DType>().ok().and_then(DType::float_format).map_or(Self::Exact, Self::Cast)
            }
            NumberFormat::E4m3 if is_per_tensor => Self::Cast(FloatFormat::E4M3),
            NumberFormat::E5m2 => Self::Cast(FloatFormat::E5M2),
            format => Self::Grouped(format),
        })
    }
}

/// The engine that computed a trace.
#[derive(Clone)]
pub struct Engine {
    /// Its conventions.
    pub profile: &'static Profile,
    pub(crate) dtype: DType,
    /// The checkpoint is a quantised copy of the one that was traced.
    pub(crate) quantized_copy: bool,
    /// The format of the inputs of quantised GEMMs, if the trace states one.
    pub(crate) activations: Option<WeightFormat>,
    pub(crate) cache: Cache,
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
            (None, Some(REFERENCE_ENGINE)) => &UNROUNDED,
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
            None if profile.runs_on_ggml => DType::F32,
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
        let named = |text| {
            NumberFormat::named(text).with_context(|| {
                format!("`activation_dtype` is `{text}`; write fp8, fp8_e5m2, mxfp4, nvfp4 or none")
            })
        };
        let activations = match stated("activation_dtype").map_or(Ok(NumberFormat::Unquantized), named)? {
            NumberFormat::Unquantized => options.fp8_activations.then_some(WeightFormat::FP8),
            NumberFormat::E4m3 => Some(WeightFormat::FP8),
            NumberFormat::E5m2 => Some(WeightFormat::Plain(DType::F8E5M2)),
            NumberFormat::Mxfp4 => Some(WeightFormat::Mxfp4),
            NumberFormat::Nvfp4 => Some(WeightFormat::NVFP4),
        };
        let cache = match options.cache_dtype.as_deref().or(stated("cache_dtype")).or(profile.usual_cache) {
            Some(name) => Cache::named(name).with_context(|| {
                format!("`cache_dtype` is `{name}`; write a 16-bit type, fp8, fp8_per_tensor, fp8_e5m2, mxfp4, nvfp4 or none")
            })?,
            None => Cache::Exact,
        };
        let is_8_bit =
            matches!(cache, Cache::Grouped(_) | Cache::Cast(FloatFormat::E4M3 | FloatFormat::E5M2));
        let cache = if options.fp8_cache && !is_8_bit { Cache::Grouped(NumberFormat::E4m3) } else { cache };
        Ok(Self { profile, dtype, quantized_copy: options.quantized, activations, cache })
    }

    /// The format of its activations, at best float32.
    pub(crate) fn format(&self) -> FloatFormat {
        self.dtype.float_format().unwrap_or(FloatFormat::F32)
    }

    /// Where it may round, in a model of `family`.
    pub(crate) fn precision(&self, family: Family) -> Precision {
        let cache = match self.cache {
            Cache::Cast(format) if format.epsilon() > self.format().epsilon() => Some(format),
            // No grouped format exists for separate keys and values.
            Cache::Grouped(_) if family.attention == AttentionKind::MultiHead => Some(FloatFormat::E4M3),
            _ => None,
        };
        Precision { cache, ..Precision::of_engine(self.profile, family, self.dtype) }
    }

    /// The model that this engine computes.
    pub(crate) fn adapt(&self, settings: &ModelSettings) -> ModelSettings {
        let mut adapted = self.profile.adapt(settings, self.dtype);
        if let Cache::Grouped(format) = self.cache {
            let quantizer = |fp8| match format {
                NumberFormat::Mxfp4 => Quantizer::fp4(),
                NumberFormat::Nvfp4 => {
                    Quantizer { group: 16, scale_rule: ScaleRule::Quotient, ..Quantizer::fp4() }
                }
                _ => fp8,
            };
            adapted.all_layers_mut().for_each(|layer| layer.attention.quantize_cache(quantizer));
        }
        adapted
    }

    /// Whether formats narrower than the engine's type are part of the budget.
    pub(crate) fn declares_quantization(&self) -> bool {
        self.quantized_copy || self.activations.is_some()
    }

    /// Whether it is known to have rounded the inputs of some GEMMs further than to its own type.
    pub(crate) fn rounds_inputs(&self) -> bool {
        self.activations.is_some() || self.profile.runs_on_ggml
    }

    /// How far a weight that is stored in `format`, and its input, were from what the checkpoint gives exactly.
    pub(crate) fn format_error(&self, format: WeightFormat, role: Role) -> FormatError {
        let own_rounding = WeightFormat::Plain(self.dtype).relative_error();
        let on_loading = match format {
            WeightFormat::Plain(dtype) if !dtype.is_float() => return FormatError::default(),
            // Published checkpoints keep in float32 what engines keep so.
            WeightFormat::Plain(_) if role == Role::Wide || format.relative_error() >= own_rounding => 0.0,
            _ => own_rounding,
        };
        let declared = self
            .activations
            .filter(|_| format.is_quantized())
            .map(|own| Activations::Float(own.relative_error()));
        let usual = match self.profile.runs_on_ggml {
            true => format.activations_in_ggml(),
            false => format.activations().filter(|_| self.quantized_copy),
        };
        FormatError {
            weight: on_loading.hypot(if self.quantized_copy { format.relative_error() } else { 0.0 }),
            input: declared.or(usual),
            ..FormatError::default()
        }
    }
}

/// The narrowest type that holds the computed stages exactly. People often widen a trace before saving it.
pub(crate) fn inferred_dtype(file: &TraceFile) -> Result<DType> {
    let is_computed = |name: &str| {
        Stage::parse(name).is_some_and(|stage| {
            stage.is_at_module_boundary() && !matches!(stage.kind, Kind::Embedding | Kind::Rounded)
        })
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
