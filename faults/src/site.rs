//! What an edit can see of the computation around it.
//!
//! Edits see names in a general form, so that one serves every layer, every expert and the kernels alike. Numbers
//! are dropped, `attn_hc` and the like become `hc`, `kv_norm` and the like become `norm`, and a kernel's names start
//! with the block that it computes: `layers.3.ffn.experts.7.gate` is `layers.ffn.experts.gate`.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use dsconform_reference::blocks::moe::Experts;
use dsconform_reference::blocks::routing::Router;
use dsconform_reference::stage::{Owner, has_ending};
use dsconform_reference::{Chosen, FeedForward, LayerSettings, ModelSettings, Origin, Point, Tensor};
use dsconform_tensor::{Call, DType};

/// What is being computed: a call of an operation, a model, or both.
pub struct Scene<'a> {
    /// The activation type.
    pub dtype: DType,
    /// The block that a kernel computes, as the prefix of its values' general names.
    pub scope: &'static str,
    /// A kernel's call.
    pub call: Option<&'a Call>,
    /// The settings of a routing kernel.
    pub router: Option<&'a Router>,
    /// A model's settings.
    pub model: Option<&'a ModelSettings>,
}

impl<'a> Scene<'a> {
    /// A whole model.
    pub fn of_model(model: &'a ModelSettings, dtype: DType) -> Self {
        Self { dtype, scope: "", call: None, router: None, model: Some(model) }
    }
}

/// The values that a computation has probed so far, under their general names.
#[derive(Default)]
pub struct Seen {
    names: HashSet<String>,
    /// The latest value of each name in the current layer, with the number of its visit.
    values: HashMap<String, (usize, Tensor)>,
    visits: usize,
    layer: Option<usize>,
    /// The latest top-k selection.
    pub(crate) chosen: Chosen,
}

impl Seen {
    /// Notes a visit of `name` in a kernel's `scope`, and returns its general name.
    pub(crate) fn arrive(&mut self, scope: &str, name: &str) -> String {
        let general = general_name(scope, name);
        let layer = Owner::layer_of(name);
        if layer != std::mem::replace(&mut self.layer, layer) {
            self.values.clear();
        }
        self.visits += 1;
        if !self.names.contains(&general) {
            self.names.insert(general.clone());
        }
        general
    }

    pub(crate) fn keep(&mut self, general_name: String, value: Tensor) {
        self.values.insert(general_name, (self.visits, value));
    }

    /// Whether a name with this ending has been probed.
    pub fn has(&self, ending: &str) -> bool {
        self.names.iter().any(|name| matches(name, ending))
    }

    /// The latest value of this layer whose name has this ending.
    pub fn latest(&self, ending: &str) -> Option<&Tensor> {
        let named = self.values.iter().filter(|(name, _)| has_ending(name, ending));
        named.max_by_key(|(_, (visit, _))| visit).map(|(_, (_, value))| value)
    }
}

/// The ending `*` matches every name.
pub(crate) fn matches(name: &str, ending: &str) -> bool {
    ending == "*" || has_ending(name, ending)
}

fn general_name(scope: &str, name: &str) -> String {
    let parts = name.split('.').filter(|part| !part.starts_with(|first: char| first.is_ascii_digit()));
    let parts = parts.map(|part| match part.rsplit_once('_') {
        Some((_, block @ ("hc" | "norm"))) => block,
        _ => part,
    });
    format!("{scope}{}", Vec::from_iter(parts).join("."))
}

/// The error of an edit that needs something that is missing here, such as a bias. The value then stays unchanged.
#[derive(Debug)]
pub(crate) struct NotHere;

impl std::fmt::Display for NotHere {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("the fault does not apply here")
    }
}

/// Unwraps `found`, or returns the error that leaves the value unchanged.
pub(crate) fn here<T>(found: Option<T>) -> Result<T> {
    found.ok_or_else(|| anyhow::Error::msg(NotHere))
}

/// Leaves the value as it is unless `condition` holds.
pub(crate) fn only_if(condition: bool) -> Result<()> {
    here(condition.then_some(()))
}

/// The point of the computation at which an edit applies.
pub(crate) struct Site<'a> {
    pub(crate) point: Point<'a>,
    pub(crate) scene: &'a Scene<'a>,
    pub(crate) seen: &'a Seen,
}

impl Site<'_> {
    /// See [`Seen::latest`].
    pub(crate) fn latest(&self, ending: &str) -> Result<&Tensor> {
        here(self.seen.latest(ending))
    }

    /// The two terms of a sum.
    pub(crate) fn terms(&self) -> Result<(&Tensor, &Tensor)> {
        here(if let Origin::Sum(&[a, b]) = self.point.origin { Some((a, b)) } else { None })
    }

    /// The terms of a total over the last axis.
    pub(crate) fn summands(&self) -> Result<&Tensor> {
        here(if let Origin::Total(terms) = self.point.origin { Some(terms) } else { None })
    }

    pub(crate) fn call(&self) -> Result<&Call> {
        here(self.scene.call)
    }

    pub(crate) fn model(&self) -> Result<&ModelSettings> {
        here(self.scene.model)
    }

    /// The number of the main layer.
    pub(crate) fn layer_index(&self) -> Result<usize> {
        here(self.seen.layer)
    }

    pub(crate) fn layer(&self) -> Result<&LayerSettings> {
        let model = self.model()?;
        here(self.seen.layer.map_or(model.prediction_layers.first(), |index| model.layers.get(index)))
    }

    pub(crate) fn experts(&self) -> Result<&Experts> {
        here(if let FeedForward::Experts(experts) = &self.layer()?.feed_forward {
            Some(experts)
        } else {
            None
        })
    }

    pub(crate) fn router(&self) -> Result<Router> {
        match self.scene.model {
            Some(_) => Ok(self.experts()?.router.clone()),
            None => here(self.scene.router.cloned()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::general_name;

    #[test]
    fn layers_experts_and_kernels_share_their_names() {
        assert_eq!(general_name("", "layers.3.ffn.experts.17.w1"), "layers.ffn.experts.w1");
        assert_eq!(general_name("", "layers.0.ffn_hc.sinkhorn.4.rows"), "layers.hc.sinkhorn.rows");
        assert_eq!(general_name("", "layers.0.attn.kv_norm.norm_factor"), "layers.attn.norm.norm_factor");
        assert_eq!(general_name("hc.", "comb"), "hc.comb");
    }
}
