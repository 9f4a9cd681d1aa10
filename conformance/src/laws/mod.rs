//! Laws: two routes through the reference that must give the same values.
//!
//! Each takes any model or shape, so `check` runs it on a preset and the property tests on generated ones.

mod blocks;
mod models;

use anyhow::Result;
use dsconform_checkpoint::presets::small;
use dsconform_reference::math::values;
use dsconform_reference::{Family, ModelSettings, Tensor};
use dsconform_tensor::DType;
use serde_json::json;

pub use blocks::{handed_norm_factor, layouts_agree, scores_are_relative};
pub use models::{absorbed_equals_expanded, chunks_equal_prefill, scaling_changes_epsilon};

use crate::Outcome;
use crate::judge::{Computation, Observation, Precision, compare};

/// Float64 rounds to 1e-16. This leaves a factor of a million for sums, depth and large angles, and is still a
/// thousand times finer than float32.
const FLOAT64_AGREEMENT: f64 = 1e-10;

/// A law on a preset, as `check` runs it.
pub(crate) struct Law {
    pub(crate) name: &'static str,
    pub(crate) run: fn(seed: u64) -> Result<Outcome>,
}

fn preset(family: Family) -> Result<ModelSettings> {
    Ok(small(family, json!({}))?)
}

fn without_query_rank() -> Result<ModelSettings> {
    Ok(small(Family::V2, json!({"q_lora_rank": null}))?)
}

/// A prefill, a chunk and some decode steps.
const STEPS: &[usize] = &[6, 5, 1, 1, 1, 3];

pub(crate) const LAWS: &[Law] = &[
    Law {
        name: "mla/law/absorbed-equals-expanded",
        run: |seed| absorbed_equals_expanded(&preset(Family::V3)?, 12, seed),
    },
    Law {
        name: "mla/law/absorbed-equals-expanded-no-query-rank",
        run: |seed| absorbed_equals_expanded(&without_query_rank()?, 12, seed),
    },
    Law {
        name: "mla/law/decode-equals-prefill",
        run: |seed| chunks_equal_prefill(&preset(Family::V3)?, STEPS, seed),
    },
    Law {
        name: "rope/law/scores-depend-on-distance",
        run: |seed| scores_are_relative(preset(Family::V3)?.layers[0].attention.rotary(), 5000, seed),
    },
    Law {
        name: "rope/law/layouts-agree",
        run: |seed| layouts_agree(preset(Family::V3)?.layers[0].attention.rotary(), seed),
    },
    Law {
        name: "fp16/law/scaling-changes-epsilon",
        run: |seed| scaling_changes_epsilon(&preset(Family::V2)?, 16.0, 9, seed),
    },
    Law {
        name: "routing/law/decode-equals-prefill",
        run: |seed| chunks_equal_prefill(&preset(Family::V2)?, STEPS, seed),
    },
    Law { name: "hc/law/handed-norm-factor", run: |seed| handed_norm_factor(4, 24, seed) },
    Law {
        name: "hc/law/decode-equals-prefill",
        run: |seed| chunks_equal_prefill(&preset(Family::V4)?, STEPS, seed),
    },
];

/// Whether `got` equals `expected` up to float64's rounding, row by row.
fn agree(stage: &str, expected: &Tensor, got: &Tensor) -> Result<Outcome> {
    let got_values = values(got)?;
    let got = dsconform_tensor::Tensor::from_fn(DType::F64, got.dims(), |index| got_values[index]);
    let computation: Computation = Box::new(|probe| probe.given(stage, expected.clone()).map(drop));
    let evidence = [Observation::new(stage, &got)].into();
    Ok(Outcome::of(&compare(&computation, &evidence, &Precision::fused(DType::F64, &[]), FLOAT64_AGREEMENT)?))
}
