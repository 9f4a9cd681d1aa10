//! Looks for a legitimate precision that the trace did not declare, and under which its failure vanishes.

use anyhow::Result;
use dsconform_checkpoint::WeightFormat;
use dsconform_reference::NumberFormat;
use dsconform_tensor::{DType, FloatFormat};

use crate::Engine;
use crate::engine::Cache;

/// One thing that an engine may have done, and the flag that declares it.
struct Declaration {
    deed: &'static str,
    flag: &'static str,
    /// The engine that did it, unless that is no coarser than the one given.
    apply: fn(&Engine) -> Option<Engine>,
}

fn with_cache(engine: &Engine, cache: Cache) -> Option<Engine> {
    let precision = |cache| match cache {
        Cache::Exact => engine.format().epsilon(),
        Cache::Cast(format) => format.epsilon().max(engine.format().epsilon()),
        // It spares the rotary channels, so it is a little finer than a cast.
        Cache::Grouped(NumberFormat::E4m3) => 0.5 * FloatFormat::E4M3.epsilon(),
        Cache::Grouped(_) => f64::INFINITY,
    };
    (precision(cache) > precision(engine.cache)).then(|| Engine { cache, ..engine.clone() })
}

fn with_dtype(engine: &Engine, dtype: DType) -> Option<Engine> {
    Some(Engine { dtype, ..engine.clone() })
        .filter(|coarser| coarser.format().epsilon() > engine.format().epsilon())
}

/// From the one that explains the least error to the one that explains the most.
const DECLARATIONS: [Declaration; 7] = [
    Declaration {
        deed: "kept its KV cache in float16",
        flag: "--cache-dtype float16",
        apply: |engine| with_cache(engine, Cache::Cast(FloatFormat::F16)),
    },
    Declaration {
        deed: "computed in float16",
        flag: "--dtype float16",
        apply: |engine| with_dtype(engine, DType::F16),
    },
    Declaration {
        deed: "kept its KV cache in bfloat16",
        flag: "--cache-dtype bfloat16",
        apply: |engine| with_cache(engine, Cache::Cast(FloatFormat::BF16)),
    },
    Declaration {
        deed: "computed in bfloat16",
        flag: "--dtype bfloat16",
        apply: |engine| with_dtype(engine, DType::BF16),
    },
    Declaration {
        deed: "kept its KV cache in DeepSeek's FP8 format",
        flag: "--fp8-cache",
        apply: |engine| with_cache(engine, Cache::Grouped(NumberFormat::E4m3)),
    },
    Declaration {
        deed: "cast its whole KV cache to FP8",
        flag: "--cache-dtype fp8_per_tensor",
        apply: |engine| with_cache(engine, Cache::Cast(FloatFormat::E4M3)),
    },
    Declaration {
        deed: "rounded the inputs of its quantised GEMMs to FP8",
        flag: "--fp8-activations",
        apply: |engine| {
            engine
                .activations
                .is_none()
                .then(|| Engine { activations: Some(WeightFormat::FP8), ..engine.clone() })
        },
    },
];

/// A note on the finest such precision. `passes` judges the failed stage for another engine.
pub(crate) fn undeclared_precision(
    engine: &Engine,
    passes: impl Fn(&Engine) -> Result<bool>,
) -> Result<Option<String>> {
    for Declaration { deed, flag, apply } in DECLARATIONS {
        if let Some(coarser) = apply(engine)
            && passes(&coarser)?
        {
            return Ok(Some(format!(
                "This failure vanishes if the engine {deed}, which the trace does not declare. If it did, add {flag}. \
                 If it did not, that flag would only hide a fault."
            )));
        }
    }
    Ok(None)
}
