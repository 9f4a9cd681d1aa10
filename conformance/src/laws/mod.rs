//! Laws: two ways to compute the same values must agree, so they need no golden.
//!
//! Each takes any model or shape, so `check` runs it on a preset and the property tests on generated ones.

mod blocks;
mod formats;
mod kernels;
mod models;
mod parallel;
mod presets;
mod subject;

use anyhow::Result;
use dsconform_judge::{Computation, Observation, Precision, compare};
use dsconform_reference::Tensor;
use dsconform_reference::math::values;
use dsconform_tensor::DType;

pub use blocks::{hadamard_keeps_products, handed_norm_factor, layouts_agree, scores_are_relative};
pub use formats::{blocks_are_independent, cache_round_trips};
pub use kernels::{KERNEL_LAWS, KernelLaw};
pub use models::{
    absorbed_equals_expanded, chunks_equal_prefill, later_tokens_change_nothing, positions_are_relative,
    scaling_changes_epsilon, sequences_are_independent,
};
pub use parallel::{expert_shards_recombine, pipeline_stages_recombine, tensor_shards_recombine};
pub(crate) use presets::{Law, laws};
pub use subject::Subject;

use crate::Outcome;

/// Float64 rounds to 1e-16. This leaves a factor of a million for long sums, many layers and large angles, and is still
/// a thousand times finer than float32.
const FLOAT64_AGREEMENT: f64 = 1e-10;

/// Whether `got` equals `expected` up to float64's rounding, row by row.
fn agree(stage: &str, expected: &Tensor, got: &Tensor) -> Result<Outcome> {
    within(FLOAT64_AGREEMENT, stage, expected, got)
}

/// Whether each row of `got` is within the relative error `limit` of `expected`.
fn within(limit: f64, stage: &str, expected: &Tensor, got: &Tensor) -> Result<Outcome> {
    let got_values = values(got)?;
    let got = dsconform_tensor::Tensor::from_fn(DType::F64, got.dims(), |index| got_values[index]);
    let computation: Computation = Box::new(|probe| probe.given(stage, expected.clone()).map(drop));
    let evidence = [Observation::new(stage, &got)].into();
    Ok(Outcome::of(&compare(&computation, &evidence, &Precision::fused(DType::F64, &[]), limit)?))
}
