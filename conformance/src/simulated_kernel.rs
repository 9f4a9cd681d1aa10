//! A candidate simulated by the reference: it rounds wherever the contract allows, and may have an injected fault.

use std::cell::RefCell;

use anyhow::{Context, Result};
use dsconform_faults::Fault;
use dsconform_judge::{Evidence, Precision};
use dsconform_kernels::KernelError;
use dsconform_reference::math::values;
use dsconform_reference::{Chosen, Hook, Point, Probe, Tensor, TopK};
use dsconform_tensor::Call;

use crate::injection::faulty_reference;
use crate::{Candidate, Op, op_named};

/// Computes any operation as an implementation with this fault would.
#[derive(Clone, Copy)]
pub struct SimulatedKernel(pub &'static Fault);

impl Candidate for SimulatedKernel {
    fn run(&mut self, op: &str, call: &mut Call) -> Result<(), KernelError> {
        let result = op_named(op).context("there is no such operation").and_then(|op| self.fill(op, call));
        result.map_err(|error| {
            KernelError::Unavailable(format!("cannot inject `{}` in {op}: {error:#}", self.0.id))
        })
    }
}

impl SimulatedKernel {
    pub(crate) fn fill(self, op: &dyn Op, call: &mut Call) -> Result<()> {
        let stages = self.stages(op, call, Some(op.precision(call)?))?;
        op.store(call, &stages)?;
        self.0.edit_finished(op.name(), call)
    }

    /// Computes the stages that `op` judges. Without a `precision`, nothing is rounded.
    pub(crate) fn stages(self, op: &dyn Op, call: &Call, precision: Option<Precision>) -> Result<Evidence> {
        let mut stages = op.evidence(call)?;
        let widths =
            Vec::from_iter(stages.choices.iter().map(|choice| choice.rows.first().map_or(0, Vec::len)));
        stages.values.iter_mut().for_each(|stage| stage.values.clear());
        stages.choices.iter_mut().for_each(|choice| choice.rows.clear());
        let recorder = Recorder { precision, stages: stages.into() };
        faulty_reference(op, call, self.0)?(&Probe::new(&recorder))?;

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
    fn value(&self, point: Point<'_>, mut value: Tensor) -> dsconform_reference::Result<Tensor> {
        let mut stages = self.stages.borrow_mut();
        let stage = stages.values.iter_mut().find(|stage| stage.name == point.name);
        if let Some(precision) = &self.precision {
            let read_back = stage.as_ref().filter(|stage| stage.followed).map(|stage| stage.format());
            value = precision.round(point, read_back, value)?;
        }
        if let Some(stage) = stage {
            stage.values.extend(values(&value)?);
        }
        Ok(value)
    }

    fn choice(&self, top_k: TopK<'_>, chosen: Chosen) -> dsconform_reference::Result<Chosen> {
        if let Some(choice) =
            self.stages.borrow_mut().choices.iter_mut().find(|choice| choice.name == top_k.name)
        {
            choice.rows.extend(chosen.iter().map(|row| row.iter().map(|&id| id as i64).collect()));
        }
        Ok(chosen)
    }
}
