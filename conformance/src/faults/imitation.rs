//! A candidate made of the reference: it rounds wherever its precision says, and may have a fault.

use std::cell::RefCell;

use anyhow::{Context, Result};
use dsconform_kernels::KernelError;
use dsconform_reference::math::{tensor, values};
use dsconform_reference::{GroupChoice, Hook, Origin, Point, Probe, Tensor};
use dsconform_tensor::{Call, FloatFormat};

use super::{Chosen, Fault};
use crate::judge::{Evidence, Precision};
use crate::{Candidate, Op, op_named};

/// Computes any operation as an implementation with this fault would.
#[derive(Clone, Copy)]
pub struct Imitation(pub &'static Fault);

impl Candidate for Imitation {
    fn run(&mut self, op: &str, call: &mut Call) -> Result<(), KernelError> {
        let result = op_named(op).context("there is no such operation").and_then(|op| self.fill(op, call));
        result.map_err(|error| {
            KernelError::Unavailable(format!("cannot plant `{}` in {op}: {error:#}", self.0.id))
        })
    }
}

impl Imitation {
    pub(super) fn fill(self, op: &dyn Op, call: &mut Call) -> Result<()> {
        let stages = self.stages(op, call, Some(op.precision(call)?))?;
        op.store(call, &stages)?;
        self.0.edit_finished(op, call)
    }

    /// The stages that `op` shows. Without a `precision`, nothing is rounded.
    pub(super) fn stages(self, op: &dyn Op, call: &Call, precision: Option<Precision>) -> Result<Evidence> {
        let mut stages = op.evidence(call)?;
        let widths =
            Vec::from_iter(stages.choices.iter().map(|choice| choice.rows.first().map_or(0, Vec::len)));
        stages.values.iter_mut().for_each(|stage| stage.values.clear());
        stages.choices.iter_mut().for_each(|choice| choice.rows.clear());
        let recorder = Recorder { precision, stages: stages.into() };
        self.0.computation(op, call)?(&Probe::new(&recorder))?;

        let mut stages = recorder.stages.into_inner();
        for (choice, width) in stages.choices.iter_mut().zip(widths) {
            choice.rows.iter_mut().for_each(|row| row.resize(width, -1));
        }
        Ok(stages)
    }
}

struct Recorder {
    precision: Option<Precision>,
    stages: RefCell<Evidence>,
}

impl Hook for Recorder {
    fn value(&self, point: Point<'_>, value: Tensor) -> dsconform_reference::Result<Tensor> {
        let mut stages = self.stages.borrow_mut();
        let stage = stages.values.iter_mut().find(|stage| stage.name == point.name);
        let format = self.precision.as_ref().and_then(|precision| {
            let read_back = stage.as_ref().filter(|stage| stage.followed).map(|stage| stage.format());
            let computed = (!matches!(point.origin, Origin::Given)).then_some(FloatFormat::F32);
            precision.stored_as(point).or(read_back).or(computed)
        });
        if stage.is_none() && format.is_none() {
            return Ok(value);
        }
        let mut elements = values(&value)?;
        match format {
            Some(FloatFormat::F32) => elements.iter_mut().for_each(|x| *x = f64::from(*x as f32)),
            Some(format) => elements.iter_mut().for_each(|x| *x = format.round(*x)),
            None => {}
        }
        stage.into_iter().for_each(|stage| stage.values.extend(&elements));
        tensor(elements, value.shape())
    }

    fn choice(
        &self,
        name: &str,
        _ranking: &Tensor,
        _groups: Option<GroupChoice<'_>>,
        chosen: Chosen,
    ) -> dsconform_reference::Result<Chosen> {
        if let Some(choice) = self.stages.borrow_mut().choices.iter_mut().find(|choice| choice.name == name) {
            choice.rows.extend(chosen.iter().map(|row| row.iter().map(|&id| id as i64).collect()));
        }
        Ok(chosen)
    }
}
