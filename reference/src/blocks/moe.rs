//! The mixture of experts.
//!
//! ```text
//! MoE(x) = Σ_{e ∈ S} w_e · FFN_e(x) + FFN_shared(x)          S and w from the router's logits W_r x
//! ```
//!
//! V4's first layers take `S` from a table of token ids, and still weight it by the scores. In V4.1 the
//! tokens of an image rank the experts with a bias of their own.

use std::collections::BTreeMap;

use candle_core::{Device, Result, Tensor, bail};
use serde::Serialize;

use super::attention::selection_mask;
use super::overflow::OverflowScaling;
use super::routing::Router;
use super::swiglu::swiglu;
use crate::Scope;

/// The settings of a mixture of experts.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Experts {
    /// `E`.
    pub routed: usize,
    /// The number of shared experts, which form one FFN of width `shared · width`.
    pub shared: usize,
    /// The inner width of one expert.
    pub width: usize,
    /// The router.
    pub router: Router,
    /// Whether the router has a correction bias.
    pub biased: bool,
    /// Whether the layer uses hash routing, in which the token id picks the experts.
    pub hashed: bool,
    /// The id of the tokens that take `bias_vl` as their correction bias.
    pub image_token: Option<usize>,
    /// The SwiGLU limit of every expert, shared ones too.
    pub limit: Option<f64>,
}

impl Experts {
    /// `MoE(x)` for `x` of `[T, d]`, in the stream's stored scale.
    pub fn forward(
        &self,
        layer: &Scope,
        x: &Tensor,
        tokens: &[usize],
        scaling: OverflowScaling,
    ) -> Result<Tensor> {
        let at = layer.enter("ffn");
        let (chosen, weights) = self.route(&layer.enter("router").wide(), x, tokens)?;
        let weights = scaling.stored(&weights)?.flatten_all()?;

        // Slot `token · k + i` is the token's i-th selected expert.
        let mut slots_of: BTreeMap<usize, Vec<u32>> = BTreeMap::new();
        for (slot, &expert) in chosen.iter().flatten().enumerate() {
            slots_of.entry(expert).or_default().push(slot as u32);
        }
        let mut routed = x.zeros_like()?;
        for (expert, slots) in slots_of {
            let at = at.enter(format_args!("experts.{expert}"));
            let rows =
                Tensor::from_iter(slots.iter().map(|slot| slot / self.router.top_k as u32), &Device::Cpu)?;
            let weight = weights.index_select(&Tensor::new(slots, &Device::Cpu)?, 0)?.unsqueeze(1)?;
            let y = swiglu(&at, &x.contiguous()?.index_select(&rows, 0)?, self.limit)?;
            routed = routed.index_add(&rows, &at.value("weighted", y.broadcast_mul(&weight)?)?, 0)?;
        }
        let routed = at.value("routed", routed)?;
        if self.shared == 0 {
            return Ok(routed);
        }
        let shared = scaling.shrink(&at, "scaled", swiglu(&at.enter("shared_experts"), x, self.limit)?)?;
        at.add("sum", &routed, &at.given("shared", shared)?)
    }

    fn route(&self, at: &Scope, x: &Tensor, tokens: &[usize]) -> Result<(Vec<Vec<usize>>, Tensor)> {
        let scores = self.router.scores(at, &at.project("logits", &*at.matrix("gate")?, x)?)?;
        let chosen = if self.hashed {
            self.look_up_experts(at, tokens)?
        } else {
            self.router.select(
                at,
                &scores,
                self.biased.then(|| self.bias(at, tokens)).transpose()?.as_ref(),
            )?
        };
        let weights = self.router.weights(at, &scores, &chosen)?;
        Ok((chosen, weights))
    }

    /// The correction bias: `[E]`, or `[T, E]` if some of the tokens are of an image.
    fn bias(&self, at: &Scope, tokens: &[usize]) -> Result<Tensor> {
        let of_text = at.weight("bias")?;
        let Some(image) = self.image_token.filter(|image| tokens.contains(image)) else { return Ok(of_text) };
        let of_images = at.weight("bias_vl")?;
        Tensor::stack(
            &Vec::from_iter(tokens.iter().map(|&id| if id == image { &of_images } else { &of_text })),
            0,
        )
    }

    /// Looks `S` up in the table, and probes it as a top-k selection in which only those experts are eligible.
    fn look_up_experts(&self, at: &Scope, tokens: &[usize]) -> Result<Vec<Vec<usize>>> {
        let table = at.look_up("tid2eid", tokens)?.to_vec2::<f64>()?;
        if let Some(id) = table.iter().flatten().find(|id| !(0.0..self.routed as f64).contains(id)) {
            bail!("`{}` names expert {id}, but there are {}", at.name("tid2eid"), self.routed);
        }
        let chosen: Vec<Vec<usize>> =
            table.iter().map(|row| row.iter().map(|&id| id as usize).collect()).collect();
        at.choose("ids", &selection_mask(&chosen, self.routed)?, None, chosen)
    }
}
