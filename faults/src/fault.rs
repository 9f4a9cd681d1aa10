//! A fault is a list of edits of the reference's settings, inputs, KV caches or probed values.

use anyhow::Result;
use dsconform_reference::blocks::hyper::HyperConnections;
use dsconform_reference::blocks::rope::Rotary;
use dsconform_reference::blocks::routing::Router;
use dsconform_reference::{Chosen, LayerState, ModelSettings, Tensor};
use dsconform_reports::Diagnosis;
use dsconform_tensor::{Call, DType};

use crate::site::{Seen, Site};

/// The `op` of the faults that lie outside any kernel, so that only the trace of a whole model shows them.
pub const MODEL: &str = "model/forward";

/// One way to get a block wrong.
#[derive(Debug)]
pub struct Fault {
    /// A name that says what is wrong.
    pub id: &'static str,
    /// The operation whose cases must catch it.
    pub op: &'static str,
    summary: &'static str,
    fix: &'static str,
    /// Paths on GitHub. A synthetic fault has none.
    sources: &'static [&'static str],
    /// For a fault that cannot show in bfloat16, the type in which it must be caught, and why.
    pub only_in: Option<(DType, &'static str)>,
    /// Whether its effect depends on how the engine cut a sequence into forward calls.
    pub depends_on_calls: bool,
    pub(crate) edits: &'static [Edit],
}

#[derive(Debug)]
pub(crate) enum Edit {
    /// Changes the inputs or settings of a call of the fault's own operation.
    Inputs(fn(&mut Call) -> Result<()>),
    /// Changes such a call after its outputs are written.
    Finished(fn(&mut Call) -> Result<()>),
    Model(fn(&mut ModelSettings)),
    /// This and the next two apply both to each layer of a model and to a kernel's own settings.
    Rotary(fn(&mut Rotary)),
    Router(fn(&mut Router)),
    HyperConnections(fn(&mut HyperConnections)),
    /// Changes the compressor state or the token history that a layer starts a forward call with.
    State(fn(&mut LayerState, &PreviousCall) -> dsconform_reference::Result<()>),
    /// Replaces each value whose name has this ending. See [`crate::site`] for the names.
    Value(&'static str, fn(&Site, Tensor) -> Result<Tensor>),
    /// Replaces a top-k selection, given the scores `[rows, options]`.
    Choice(&'static str, fn(&Site, &Tensor, Chosen) -> Result<Chosen>),
}

/// What the previous forward call left behind.
pub(crate) struct PreviousCall<'a> {
    /// The layer's caches at the end of that call.
    pub(crate) left: &'a LayerState,
    pub(crate) is_new_sequence: bool,
}

impl Fault {
    /// Changes nothing.
    pub const NONE: Self = fault("none", "", "", "");

    /// The activation type in which the scorecard must catch it.
    pub fn required_dtype(&self) -> DType {
        self.only_in.map_or(DType::BF16, |(dtype, _)| dtype)
    }

    /// The fault as a report names it.
    pub fn diagnosis(&self) -> Diagnosis {
        let sources = self.sources.iter().map(|path| format!("https://github.com/{path}"));
        Diagnosis::new(self.id, self.summary, self.fix, sources.collect())
    }

    /// `call` as a kernel with this fault reads it.
    pub fn misread(&self, op: &str, call: &Call) -> Result<Call> {
        let mut misread = call.clone();
        for edit in self.edits.iter().filter(|_| op == self.op) {
            if let Edit::Inputs(edit) = edit {
                edit(&mut misread)?;
            }
        }
        Ok(misread)
    }

    /// Whether it could change a call of `op`, whose correct computation probed the names in `seen`.
    pub fn may_change(&self, op: &str, seen: &Seen, model: Option<&ModelSettings>) -> bool {
        let by_edit = |edit: &Edit| match edit {
            Edit::Inputs(_) | Edit::Finished(_) => op == self.op,
            Edit::Rotary(_) => model.is_none() && seen.has("rope.angles"),
            Edit::Router(_) => model.is_none() && seen.has("router.scores"),
            Edit::HyperConnections(_) => model.is_none() && seen.has("hc.mixes"),
            Edit::Model(_) | Edit::State(_) | Edit::Value(..) | Edit::Choice(..) => false,
        };
        self.edits.iter().any(by_edit)
            || self.edits_any_of(seen)
            || model.is_some_and(|settings| self.edited_model(settings) != *settings)
    }

    /// Whether it edits a value, a top-k selection or a compressor that a computation has probed.
    pub fn edits_any_of(&self, seen: &Seen) -> bool {
        self.edits.iter().any(|edit| match edit {
            Edit::Value(name, _) | Edit::Choice(name, _) => seen.has(name),
            Edit::State(_) => {
                ["compressor.logits", "compressor.wgate", "engram.classes"].iter().any(|name| seen.has(name))
            }
            _ => false,
        })
    }

    /// A model's `settings` as an implementation with this fault reads them.
    pub fn edited_model(&self, settings: &ModelSettings) -> ModelSettings {
        let mut settings = settings.clone();
        for edit in self.edits {
            if let Edit::Model(edit) = edit {
                edit(&mut settings);
            }
        }
        settings.all_layers_mut().for_each(|layer| self.edit_rotary(layer.attention.rotary_mut()));
        settings.experts_mut().for_each(|experts| self.edit_router(&mut experts.router));
        settings.hyper_connections.iter_mut().for_each(|hyper| self.edit_hyper_connections(hyper));
        settings
    }

    /// Applies its edits to RoPE settings.
    pub fn edit_rotary(&self, rotary: &mut Rotary) {
        for edit in self.edits {
            if let Edit::Rotary(edit) = edit {
                edit(rotary);
            }
        }
    }

    /// Applies its edits to a router.
    pub fn edit_router(&self, router: &mut Router) {
        for edit in self.edits {
            if let Edit::Router(edit) = edit {
                edit(router);
            }
        }
    }

    /// Applies its edits to hyper-connections.
    pub fn edit_hyper_connections(&self, hyper: &mut HyperConnections) {
        for edit in self.edits {
            if let Edit::HyperConnections(edit) = edit {
                edit(hyper);
            }
        }
    }

    /// The KV caches that a layer starts a forward call with, if the previous call ended with `left`.
    pub fn caches_after(
        &self,
        left: &LayerState,
        is_new_sequence: bool,
    ) -> dsconform_reference::Result<LayerState> {
        let mut start = if is_new_sequence { LayerState::default() } else { left.clone() };
        for edit in self.edits {
            if let Edit::State(edit) = edit {
                edit(&mut start, &PreviousCall { left, is_new_sequence })?;
            }
        }
        Ok(start)
    }

    /// Makes the stray writes of a kernel of `op` with this fault.
    pub fn edit_finished(&self, op: &str, call: &mut Call) -> Result<()> {
        self.edits.iter().try_for_each(|edit| match edit {
            Edit::Finished(edit) if op == self.op => edit(call),
            _ => Ok(()),
        })
    }
}

pub(crate) const fn fault(
    id: &'static str,
    op: &'static str,
    summary: &'static str,
    fix: &'static str,
) -> Fault {
    Fault { id, op, summary, fix, sources: &[], only_in: None, depends_on_calls: false, edits: &[] }
}

impl Fault {
    pub(crate) const fn from(self, sources: &'static [&'static str]) -> Self {
        Self { sources, ..self }
    }

    pub(crate) const fn by(self, edits: &'static [Edit]) -> Self {
        Self { edits, ..self }
    }

    pub(crate) const fn in_each_call(self) -> Self {
        Self { depends_on_calls: true, ..self }
    }

    pub(crate) const fn only_in(self, dtype: DType, reason: &'static str) -> Self {
        Self { only_in: Some((dtype, reason)), ..self }
    }
}
