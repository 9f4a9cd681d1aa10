//! Routing: which `k` of the `E` experts a token goes to, and with what weights.
//!
//! ```text
//! a = softmax(z),  σ(z)  or  sqrt(ln(1 + e^z))          scores of the logits z
//! r = a + b                                             the bias ranks, and never enters a weight
//! a group's score is its largest r (group_limited_greedy), or the sum of its two largest (noaux_tc)
//! S = top_k of r within the best groups                 the others rank as −∞, since r can be negative
//! w_e = f · a_e,   divided by Σ_S a if normalised
//! ```

use candle_core::{Result, Tensor};
use serde::{Deserialize, Serialize};

use super::softmax::softmax;
use crate::math::{matrix, sigmoid, softplus, top_k, top_k_rows};
use crate::{GroupSelection, Probe};

/// The function from logits to scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scoring {
    /// V1 and V2.
    Softmax,
    /// V3 and V3.2.
    Sigmoid,
    /// V4.
    SqrtSoftplus,
}

/// How expert groups limit the selection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Method {
    /// Groups are ignored.
    Greedy,
    /// A group's score is that of its best expert.
    GroupLimitedGreedy,
    /// A group's score is the sum of its two best experts' scores.
    NoauxTc,
}

/// The settings of a router.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Router {
    /// The scoring function.
    pub scoring: Scoring,
    /// The rule for groups.
    pub method: Method,
    /// The number of expert groups, the config's `n_group`.
    pub groups: usize,
    /// How many groups a token may use, the config's `topk_group`.
    pub kept_groups: usize,
    /// `k`.
    pub top_k: usize,
    /// Whether the selected scores are divided by their sum.
    pub normalize: bool,
    /// `f`, the config's `routed_scaling_factor`.
    pub scale: f64,
}

impl Router {
    /// `a`, for logits `[T, E]`.
    pub fn scores(&self, at: &Probe, logits: &Tensor) -> Result<Tensor> {
        match self.scoring {
            Scoring::Softmax => {
                at.value("scores", softmax(&at.enter("softmax"), logits, None)?.probabilities)
            }
            Scoring::Sigmoid => at.function("scores", logits, sigmoid),
            Scoring::SqrtSoftplus => at.function("scores", logits, |z| softplus(z).sqrt()),
        }
    }

    /// `S` for each token. Ties go to the lower index.
    pub fn select(&self, at: &Probe, scores: &Tensor, bias: Option<&Tensor>) -> Result<Vec<Vec<usize>>> {
        let ranking = match bias {
            Some(bias) => at.add("ranking", scores, &at.given("bias", bias.clone())?)?,
            None => scores.clone(),
        };
        if self.method == Method::Greedy || self.kept_groups >= self.groups {
            return at.choose("ids", &ranking, None, top_k_rows(&ranking, self.top_k)?);
        }
        let (tokens, experts) = ranking.dims2()?;
        let rows = ranking.to_vec2::<f64>()?;
        let size = experts / self.groups;
        let counted = if self.method == Method::NoauxTc { 2 } else { 1 };
        let group_scores = matrix(tokens, self.groups, |token, group| {
            let members = &rows[token][group * size..][..size];
            top_k(members, counted).into_iter().map(|member| members[member]).sum()
        })?;
        let group_scores = at.value("group_worth", group_scores)?;
        let kept = top_k_rows(&group_scores, self.kept_groups)?;
        let eligible = matrix(tokens, experts, |token, expert| {
            if kept[token].contains(&(expert / size)) { rows[token][expert] } else { f64::NEG_INFINITY }
        })?;
        let chosen = top_k_rows(&at.given("eligible", eligible)?, self.top_k)?;
        at.choose(
            "ids",
            &ranking,
            Some(GroupSelection { group_scores: &group_scores, kept: self.kept_groups }),
            chosen,
        )
    }

    /// `w` as `[T, k]`, in the order of `chosen`.
    pub fn weights(&self, at: &Probe, scores: &Tensor, chosen: &[Vec<usize>]) -> Result<Tensor> {
        let rows = scores.to_vec2::<f64>()?;
        let picked = matrix(chosen.len(), self.top_k, |token, slot| {
            chosen[token].get(slot).map_or(f64::NAN, |&expert| rows[token][expert]) // NaN scores choose nothing
        })?;
        let mut weights = at.given("chosen_scores", picked)?;
        if self.normalize {
            weights = weights.broadcast_div(&(at.total("sum", &weights)? + 1e-20)?)?;
        }
        at.value("weights", (weights * self.scale)?)
    }
}
