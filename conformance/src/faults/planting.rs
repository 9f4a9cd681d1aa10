//! The hook that applies a fault's edits to probed values, and passes everything on to the judge's probe.
//!
//! Edits see names in a general form, so that one serves every layer, every expert and the kernels alike. Numbers
//! are dropped, `attn_hc` and the like become `hc`, `kv_norm` and the like become `norm`, and a kernel's names start
//! with the block that it computes: `layers.3.ffn.experts.7.gate` is `layers.ffn.experts.gate`.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

use anyhow::Result;
use dsconform_reference::blocks::moe::Experts;
use dsconform_reference::blocks::rope::Rotary;
use dsconform_reference::blocks::routing::Router;
use dsconform_reference::{
    Error, FeedForward, GroupChoice, Hook, LayerSettings, ModelSettings, Origin, Point, Probe, Tensor,
};
use dsconform_tensor::{Call, DType};

use super::{Chosen, Edit, Fault};
use crate::judge::{Computation, has_ending};
use crate::validate::stages::split_layer;
use crate::{Op, ops};

/// The block that the operation `op` is a part of.
pub(crate) fn scope(op: &str) -> &'static str {
    match op.split('/').next().unwrap_or_default() {
        _ if op == "v4/compress" => "attn.compressor.",
        "mla" | "rope" | "v4" => "attn.",
        "moe" => "ffn.experts.",
        "fp16" => "norm.",
        "routing" => "router.",
        "hc" => "hc.",
        "indexer" => "indexer.",
        "fp8" => "fp8.",
        _ => "",
    }
}

/// What is being computed: a call of an operation, a model, or both.
pub(crate) struct Scene<'a> {
    pub(crate) dtype: DType,
    pub(crate) scope: &'static str,
    pub(crate) call: Option<&'a Call>,
    pub(crate) model: Option<&'a ModelSettings>,
}

impl<'a> Scene<'a> {
    pub(crate) fn of_model(model: &'a ModelSettings, dtype: DType) -> Self {
        Self { dtype, scope: "", call: None, model: Some(model) }
    }
}

/// What a computation has shown so far, under general names.
#[derive(Default)]
pub(crate) struct Seen {
    names: HashSet<String>,
    /// The latest of each value in the current layer, and when it came.
    values: HashMap<String, (usize, Tensor)>,
    visits: usize,
    layer: Option<usize>,
    chosen: Chosen,
}

impl Seen {
    /// What the sound reference shows for `call`.
    pub(crate) fn in_call(op: &dyn Op, call: &Call) -> Result<Self> {
        let scene = Scene { dtype: DType::F32, scope: scope(op.name()), call: None, model: None };
        let reference: Computation = op.reference(call, &Fault::NONE)?;
        Ok(Fault::NONE.planted(&scene, &Probe::default(), reference)?.1)
    }

    pub(crate) fn has(&self, ending: &str) -> bool {
        self.names.iter().any(|name| matches(name, ending))
    }

    /// The latest value of this layer whose name has this ending.
    pub(crate) fn latest(&self, ending: &str) -> Option<&Tensor> {
        let named = self.values.iter().filter(|(name, _)| has_ending(name, ending));
        named.max_by_key(|(_, (visit, _))| visit).map(|(_, (_, value))| value)
    }
}

/// The ending `*` matches every name.
fn matches(name: &str, ending: &str) -> bool {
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

/// An edit needs something that this place lacks, such as a bias. It then changes nothing.
#[derive(Debug)]
struct NotHere;

impl std::fmt::Display for NotHere {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("the fault does not apply here")
    }
}

/// `found`, or else the error that leaves the value as it is.
pub(super) fn here<T>(found: Option<T>) -> Result<T> {
    found.ok_or_else(|| anyhow::Error::msg(NotHere))
}

/// Leaves the value as it is unless `condition` holds.
pub(super) fn only_if(condition: bool) -> Result<()> {
    here(condition.then_some(()))
}

/// The place of an edit.
pub(super) struct Site<'a> {
    pub(super) point: Point<'a>,
    pub(super) scene: &'a Scene<'a>,
    seen: &'a Seen,
}

impl Site<'_> {
    /// See [`Seen::latest`].
    pub(super) fn latest(&self, ending: &str) -> Result<&Tensor> {
        here(self.seen.latest(ending))
    }

    /// The latest top-k choice.
    pub(super) fn chosen(&self) -> &Chosen {
        &self.seen.chosen
    }

    /// The two terms of a sum.
    pub(super) fn terms(&self) -> Result<(&Tensor, &Tensor)> {
        here(if let Origin::Sum(&[a, b]) = self.point.origin { Some((a, b)) } else { None })
    }

    /// The terms of a total over the last axis.
    pub(super) fn summands(&self) -> Result<&Tensor> {
        here(if let Origin::Total(terms) = self.point.origin { Some(terms) } else { None })
    }

    pub(super) fn call(&self) -> Result<&Call> {
        here(self.scene.call)
    }

    pub(super) fn model(&self) -> Result<&ModelSettings> {
        here(self.scene.model)
    }

    /// The number of the main layer.
    pub(super) fn layer_index(&self) -> Result<usize> {
        here(self.seen.layer)
    }

    pub(super) fn layer(&self) -> Result<&LayerSettings> {
        let model = self.model()?;
        here(self.seen.layer.map_or(model.prediction_layers.first(), |index| model.layers.get(index)))
    }

    pub(super) fn experts(&self) -> Result<&Experts> {
        here(if let FeedForward::Experts(experts) = &self.layer()?.feed_forward {
            Some(experts)
        } else {
            None
        })
    }

    pub(super) fn router(&self) -> Result<Router> {
        match self.scene.model {
            Some(_) => Ok(self.experts()?.router.clone()),
            None => ops::router(self.call()?),
        }
    }

    pub(super) fn rotary(&self) -> Result<&Rotary> {
        Ok(self.layer()?.attention.rotary())
    }
}

impl Fault {
    /// Runs `compute` with this fault's edits of values and choices, ahead of `probe`.
    pub(crate) fn planted<T>(
        &self,
        scene: &Scene,
        probe: &Probe,
        compute: impl FnOnce(&Probe) -> dsconform_reference::Result<T>,
    ) -> dsconform_reference::Result<(T, Seen)> {
        let hook = Planted { edits: self.edits, scene, probe, seen: RefCell::default() };
        Ok((compute(&Probe::new(&hook))?, hook.seen.into_inner()))
    }
}

struct Planted<'a> {
    edits: &'a [Edit],
    scene: &'a Scene<'a>,
    probe: &'a Probe<'a>,
    seen: RefCell<Seen>,
}

impl Planted<'_> {
    /// Notes the visit, and returns its general name.
    fn arrive(&self, name: &str) -> String {
        let mut seen = self.seen.borrow_mut();
        let general = general_name(self.scene.scope, name);
        let layer = split_layer(name).map(|(layer, _)| layer);
        if layer != std::mem::replace(&mut seen.layer, layer) {
            seen.values.clear();
        }
        seen.visits += 1;
        if !seen.names.contains(&general) {
            seen.names.insert(general.clone());
        }
        general
    }
}

fn or_unchanged<T>(edited: Result<T>, unchanged: T) -> dsconform_reference::Result<T> {
    match edited {
        Err(error) if error.is::<NotHere>() => Ok(unchanged),
        edited => edited.map_err(|error| Error::Msg(format!("{error:#}"))),
    }
}

impl Hook for Planted<'_> {
    fn value(&self, point: Point<'_>, mut value: Tensor) -> dsconform_reference::Result<Tensor> {
        let name = self.arrive(point.name);
        for edit in self.edits {
            if let Edit::Value(ending, edit) = edit
                && matches(&name, ending)
            {
                let site = Site { point, scene: self.scene, seen: &self.seen.borrow() };
                value = or_unchanged(edit(&site, value.clone()), value)?;
            }
        }
        let probe = if point.wide { &self.probe.wide() } else { self.probe };
        let value = probe.visit(point.name, point.origin, value)?;
        let Seen { values, visits, .. } = &mut *self.seen.borrow_mut();
        values.insert(name, (*visits, value.clone()));
        Ok(value)
    }

    fn choice(
        &self,
        name: &str,
        ranking: &Tensor,
        groups: Option<GroupChoice<'_>>,
        mut chosen: Chosen,
    ) -> dsconform_reference::Result<Chosen> {
        let general = self.arrive(name);
        for edit in self.edits {
            if let Edit::Choice(ending, edit) = edit
                && matches(&general, ending)
            {
                let point = Point { name, origin: Origin::Given, wide: false };
                let site = Site { point, scene: self.scene, seen: &self.seen.borrow() };
                chosen = or_unchanged(edit(&site, ranking, chosen.clone()), chosen)?;
            }
        }
        let chosen = self.probe.choose(name, ranking, groups, chosen)?;
        self.seen.borrow_mut().chosen.clone_from(&chosen);
        Ok(chosen)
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
