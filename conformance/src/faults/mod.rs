//! Known faults, each as edits of the reference's settings, inputs, state or probed values. See `docs/faults.md`.

mod catalogue;
mod imitation;
mod planting;
mod scorecard;
mod usual_rules;

use anyhow::{Context, Result};
use dsconform_reference::blocks::hyper::HyperConnections;
use dsconform_reference::blocks::rope::Rotary;
use dsconform_reference::blocks::routing::Router;
use dsconform_reference::{LayerState, ModelSettings, Tensor};
use dsconform_reports::Diagnosis;
use dsconform_tensor::{Call, DType};

pub use imitation::Imitation;
use planting::Site;
pub(crate) use planting::{Scene, Seen, scope};
pub use scorecard::score_faults;

use crate::Op;
use crate::judge::Computation;
use crate::ops::model_settings;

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
    only_in: Option<(DType, &'static str)>,
    edits: &'static [Edit],
}

/// The options that each row chose.
type Chosen = Vec<Vec<usize>>;

#[derive(Debug)]
enum Edit {
    /// Misreads a call of the fault's own operation.
    Inputs(fn(&mut Call) -> Result<()>),
    /// Tampers with such a call once its outputs are written.
    Finished(fn(&mut Call) -> Result<()>),
    Model(fn(&mut ModelSettings)),
    /// The three after this apply to each layer of a model, and to a kernel's own settings.
    Rotary(fn(&mut Rotary)),
    Router(fn(&mut Router)),
    HyperConnections(fn(&mut HyperConnections)),
    /// Changes the caches that a layer starts a forward call with.
    State(fn(&mut LayerState, &Handover) -> dsconform_reference::Result<()>),
    /// Replaces each value whose name has this ending. See [`planting`] for the names.
    Value(&'static str, fn(&Site, Tensor) -> Result<Tensor>),
    /// Replaces a top-k choice, given the ranking `[rows, options]`.
    Choice(&'static str, fn(&Site, &Tensor, Chosen) -> Result<Chosen>),
}

/// What comes before a forward call.
pub(crate) struct Handover<'a> {
    /// The caches as the call before left them.
    pub(crate) left: &'a LayerState,
    pub(crate) is_new_sequence: bool,
}

impl Fault {
    /// Changes nothing.
    pub const NONE: Self = catalogue::fault("none", "", "", "");

    /// Every known fault.
    pub fn all() -> impl Iterator<Item = &'static Self> {
        catalogue::GROUPS.iter().copied().flatten()
    }

    /// The fault called `id`.
    pub fn named(id: &str) -> Result<&'static Self> {
        Self::all().find(|fault| fault.id == id).with_context(|| format!("there is no known fault `{id}`"))
    }

    /// The type in which the gate must catch it.
    pub fn required_dtype(&self) -> DType {
        self.only_in.map_or(DType::BF16, |(dtype, _)| dtype)
    }

    /// The fault as a report names it.
    pub(crate) fn diagnosis(&self) -> Diagnosis {
        let sources = self.sources.iter().map(|path| format!("https://github.com/{path}"));
        Diagnosis::new(self.id, self.summary, self.fix, sources.collect())
    }

    /// What an implementation of `op` with this fault computes for `call`.
    pub(crate) fn computation(&'static self, op: &dyn Op, call: &Call) -> Result<Computation<'static>> {
        let misread = self.misread(op, call)?;
        let reference = op.reference(&misread, self)?;
        let mut model = model_settings(call)?;
        model.iter_mut().for_each(|settings| self.edit_model(settings));
        let dtype = op.precision(call)?.dtype;
        let scope = scope(op.name());
        Ok(Box::new(move |probe| {
            let scene = Scene { dtype, scope, call: Some(&misread), model: model.as_ref() };
            self.planted(&scene, probe, &reference).map(drop)
        }))
    }

    /// `call` as a kernel with this fault reads it.
    pub(crate) fn misread(&self, op: &dyn Op, call: &Call) -> Result<Call> {
        let mut misread = call.clone();
        for edit in self.edits.iter().filter(|_| op.name() == self.op) {
            if let Edit::Inputs(edit) = edit {
                edit(&mut misread)?;
            }
        }
        Ok(misread)
    }

    /// Whether it could change a call of `op`, whose sound computation saw `seen`.
    pub(crate) fn may_change(&self, op: &dyn Op, seen: &Seen, model: Option<&ModelSettings>) -> bool {
        let by_edit = |edit: &Edit| match edit {
            Edit::Inputs(_) | Edit::Finished(_) | Edit::State(_) => op.name() == self.op,
            Edit::Rotary(_) => model.is_none() && seen.has("rope.angles"),
            Edit::Router(_) => model.is_none() && seen.has("router.scores"),
            Edit::HyperConnections(_) => model.is_none() && seen.has("hc.mixes"),
            Edit::Model(_) | Edit::Value(..) | Edit::Choice(..) => false,
        };
        self.edits.iter().any(by_edit)
            || self.edits_any_of(seen)
            || model.is_some_and(|settings| self.edited_model(settings) != *settings)
    }

    /// Whether it edits a value or a choice that a computation has shown.
    pub(crate) fn edits_any_of(&self, seen: &Seen) -> bool {
        self.edits
            .iter()
            .any(|edit| matches!(edit, Edit::Value(name, _) | Edit::Choice(name, _) if seen.has(name)))
    }

    pub(crate) fn edited_model(&self, settings: &ModelSettings) -> ModelSettings {
        let mut edited = settings.clone();
        self.edit_model(&mut edited);
        edited
    }

    pub(crate) fn edit_model(&self, settings: &mut ModelSettings) {
        for edit in self.edits {
            if let Edit::Model(edit) = edit {
                edit(settings);
            }
        }
        settings.all_layers_mut().for_each(|layer| self.edit_rotary(layer.attention.rotary_mut()));
        settings.experts_mut().for_each(|experts| self.edit_router(&mut experts.router));
        settings.hyper_connections.iter_mut().for_each(|hyper| self.edit_hyper_connections(hyper));
    }

    pub(crate) fn edit_rotary(&self, rotary: &mut Rotary) {
        for edit in self.edits {
            if let Edit::Rotary(edit) = edit {
                edit(rotary);
            }
        }
    }

    pub(crate) fn edit_router(&self, router: &mut Router) {
        for edit in self.edits {
            if let Edit::Router(edit) = edit {
                edit(router);
            }
        }
    }

    pub(crate) fn edit_hyper_connections(&self, hyper: &mut HyperConnections) {
        for edit in self.edits {
            if let Edit::HyperConnections(edit) = edit {
                edit(hyper);
            }
        }
    }

    pub(crate) fn edit_state(
        &self,
        start: &mut LayerState,
        handover: &Handover,
    ) -> dsconform_reference::Result<()> {
        self.edits.iter().try_for_each(|edit| match edit {
            Edit::State(edit) => edit(start, handover),
            _ => Ok(()),
        })
    }

    fn edit_finished(&self, op: &dyn Op, call: &mut Call) -> Result<()> {
        self.edits.iter().try_for_each(|edit| match edit {
            Edit::Finished(edit) if op.name() == self.op => edit(call),
            _ => Ok(()),
        })
    }
}
