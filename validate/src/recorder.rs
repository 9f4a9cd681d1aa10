//! Turns a pass of the reference into a trace: an exact one for `record`, or a faulty engine's for the scorecard.

use std::cell::RefCell;
use std::collections::BTreeMap;

use anyhow::Result;
use dsconform_faults::{Fault, Seen};
use dsconform_golden::Trace;
use dsconform_judge::Precision;
use dsconform_reference::blocks::overflow::OverflowScaling;
use dsconform_reference::math::narrow;
use dsconform_reference::stage::{Kind, Stage};
use dsconform_reference::{Chosen, Hook, Model, Point, Probe, Tensor, TopK};
use dsconform_tensor::{DType, TensorFile};

use crate::forward::Forward;
use crate::resume::put;
use crate::steps::{Activations, Step};
use crate::tokens::Tokens;

/// Keeps the stages that every engine can record, and the top-k selections.
pub(crate) struct Recorder<'a> {
    /// Where values are rounded. Without one, they stay float64.
    precision: Option<&'a Precision>,
    /// The type of the recorded stages.
    dtype: DType,
    /// Whether attention's latents are kept too.
    keeps_latents: bool,
    /// The step that is running. A draft step passes through stages that others have recorded.
    step: RefCell<Step>,
    values: RefCell<BTreeMap<String, Vec<Tensor>>>,
    choices: RefCell<BTreeMap<String, Vec<Vec<usize>>>>,
}

impl<'a> Recorder<'a> {
    /// For `record`. A quantised copy needs the latents: see `lost_columns.rs`.
    pub(crate) fn of_golden() -> Self {
        Self { keeps_latents: true, ..Self::new(None, DType::F32) }
    }

    fn new(precision: Option<&'a Precision>, dtype: DType) -> Self {
        Self {
            precision,
            dtype,
            keeps_latents: false,
            step: Step::Embed.into(),
            values: RefCell::default(),
            choices: RefCell::default(),
        }
    }

    /// Advances `flow` through `steps`, and returns what a fault saw in each.
    pub(crate) fn run(&self, forward: &Forward, steps: &[Step], flow: &mut Activations) -> Result<Vec<Seen>> {
        let take = |step: &Step| {
            self.step.replace(step.clone());
            let rows = step.rows(forward.tokens);
            let (out, seen) = forward.run(step, &rows, &flow.gather(&rows)?, &Probe::new(self))?;
            if step.advances() {
                *flow = out;
            }
            Ok(seen)
        };
        steps.iter().map(take).collect()
    }

    /// Engines hand the late coefficients on in float32.
    fn dtype_of(&self, name: &str) -> DType {
        if Kind::of(name) == Kind::LatePre { DType::F32 } else { self.dtype }
    }

    pub(crate) fn into_file(self) -> Result<TensorFile> {
        let mut file = TensorFile::default();
        for (name, chunks) in self.values.take() {
            put(&mut file, &name, self.dtype_of(&name), &Tensor::cat(&chunks, 0)?)?;
        }
        for (name, rows) in self.choices.into_inner() {
            let width = rows.iter().map(Vec::len).max().unwrap_or(0).max(1);
            let id = |index: usize| rows[index / width].get(index % width).map_or(-1.0, |&id| id as f64);
            file.tensors
                .insert(name, dsconform_tensor::Tensor::from_fn(DType::I32, &[rows.len(), width], id));
        }
        Ok(file)
    }
}

impl Hook for Recorder<'_> {
    fn value(&self, point: Point<'_>, mut value: Tensor) -> dsconform_reference::Result<Tensor> {
        let is_kept = Stage::parse(point.name).is_some_and(|stage| {
            stage.is_at_module_boundary() || (self.keeps_latents && stage.kind == Kind::Latent)
        });
        if let Some(precision) = self.precision {
            value = precision.round(
                point,
                self.dtype_of(point.name).float_format().filter(|_| is_kept),
                value,
            )?;
        }
        if is_kept && self.step.borrow().owns(point.name) {
            self.values.borrow_mut().entry(point.name.to_owned()).or_default().push(narrow(&value)?);
        }
        Ok(value)
    }

    fn choice(&self, top_k: TopK<'_>, chosen: Chosen) -> dsconform_reference::Result<Chosen> {
        if self.step.borrow().owns(top_k.name) {
            self.choices
                .borrow_mut()
                .entry(top_k.name.to_owned())
                .or_default()
                .extend(chosen.iter().cloned());
        }
        Ok(chosen)
    }
}

/// The trace that an engine with `fault` would record for the tokens and forward calls of `request`, and what the
/// fault saw in each step. The engine rounds as `precision` says, or not at all. It drafts as many steps as the
/// request's metadata has in `draft_steps`.
pub fn simulate(
    model: Model,
    request: &Trace,
    precision: Option<&Precision>,
    fault: &'static Fault,
) -> Result<(Trace, Vec<Seen>)> {
    let tokens = Tokens::of(request);
    let settings = fault.edited_model(model.settings);
    let dtype = precision.map_or(DType::F32, |precision| precision.dtype);
    let forward = Forward {
        fault: Some((fault, dtype)),
        follows_calls: true,
        ..Forward::new(Model { settings: &settings, ..model }, &tokens)
    };
    // Stages are in the true scale, which a scaled stream's own type cannot hold.
    let is_scaled = model.settings.overflow_scaling != OverflowScaling::NONE;
    let recorder = Recorder::new(precision, if is_scaled { DType::F32 } else { dtype });
    let head = Step::Head((0..tokens.len()).collect());
    let drafts =
        (0..request.metadata.get("draft_steps").map_or(Ok(0), |count| count.parse())?).map(Step::Predict);
    let steps = Vec::from_iter(
        [Step::Embed]
            .into_iter()
            .chain(Step::of_layers(0..settings.layers.len()))
            .chain([head])
            .chain(drafts),
    );
    let seen = recorder.run(&forward, &steps, &mut Activations::empty(tokens.len())?)?;
    Ok((Trace { stages: recorder.into_file()?.tensors, ..request.clone() }, seen))
}
