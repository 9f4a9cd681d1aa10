//! Rounds the inputs of the matrices that the reference applies a few rows at a time, and so not through `Linear::apply`.

use dsconform_reference::stage::{Owner, has_ending};
use dsconform_reference::{Chosen, Hook, Point, Probe, Result, Tensor, TopK};

use crate::noisy_weights::NoisyWeights;
use crate::rounded_inputs::rounded;

/// Shows each value to `probe`, and then rounds it if it is such an input.
pub(crate) struct RoundedOperands<'a> {
    pub(crate) weights: &'a NoisyWeights<'a>,
    /// The number of MTP modules, which the draft steps take in turn.
    pub(crate) modules: usize,
    pub(crate) probe: &'a Probe<'a>,
}

impl Hook for RoundedOperands<'_> {
    fn value(&self, point: Point<'_>, value: Tensor) -> Result<Tensor> {
        let value = if point.wide { self.probe.wide() } else { self.probe.clone() }.visit(
            point.name,
            point.origin,
            value,
        )?;
        let (owner, leaf) = Owner::split(point.name);
        let matrix = match leaf {
            "attn.q_absorbed.input" | "attn.values_absorbed.input" | "attn.latent" => "wkv_b",
            _ if leaf.starts_with("attn.wo_a.") && has_ending(leaf, "input") => "wo_a",
            _ => return Ok(value),
        };
        let error = (self.weights.format_error)(&match owner {
            Owner::Layer(layer) => format!("layers.{layer}.attn.{matrix}"),
            Owner::Prediction(step) => format!("mtp.{}.attn.{matrix}", step % self.modules),
            Owner::Model => return Ok(value),
        });
        match error.input.filter(|_| leaf != "attn.latent" || error.may_be_expanded) {
            Some(format) => rounded(&value, format, self.weights.seed),
            None => Ok(value),
        }
    }

    fn choice(&self, top_k: TopK<'_>, chosen: Chosen) -> Result<Chosen> {
        self.probe.choose(top_k.name, top_k.ranking, top_k.groups, chosen)
    }
}
