//! The steps of a self-test, and their order.

use anyhow::{Result, bail};
use dsconform_conformance::{Architecture, OPS};
use dsconform_kernels::cuda::KERNELS;
use dsconform_reports::Filter;

use super::Step;
use super::checks::LAWS;

/// Steps that may run side by side.
pub(super) struct Phase {
    pub steps: Vec<Step>,
    /// The share of the time limit at which it is ended. Time that it does not use goes to the next phase.
    pub ends_at: f64,
}

fn has_hopper_kernel(op: &str) -> bool {
    KERNELS.iter().any(|kernel| kernel.op == op && kernel.architecture == Architecture::Sm90a)
}

/// The operations that `filters` select, those with a Hopper kernel first.
fn selected(filters: &[String]) -> Result<Vec<String>> {
    let all = OPS.iter().map(|op| op.name()).chain([LAWS]);
    let filter = Filter::leading_parts(filters);
    if let Some(unused) = filter.unused(all.clone()) {
        bail!("`{unused}` is not an area or an operation; `dsconform list` names them");
    }
    let mut ops = Vec::from_iter(all.filter(|op| filter.selects(&[op])).map(str::to_owned));
    ops.sort_by_key(|op| !has_hopper_kernel(op));
    Ok(ops)
}

/// Without a GPU there is nothing to time, and nothing to compare the emulator with.
pub(super) fn phases(filters: &[String], gpu_is_hopper: Option<bool>) -> Result<Vec<Phase>> {
    let ops = selected(filters)?;
    let on_gpu = gpu_is_hopper.is_some();
    let is_hopper = gpu_is_hopper.unwrap_or(true);
    let checks = ops.iter().map(|op| Step::Check { op: op.clone(), on_gpu, is_hopper }).collect();
    let phase = |ends_at, steps| Phase { steps, ends_at };
    if !on_gpu {
        return Ok(vec![phase(0.95, checks), phase(1.0, vec![Step::Probe { on_gpu }])]);
    }
    let time = |has_target| vec![Step::Time { ops: ops.clone(), has_target, passed: Vec::new() }];
    let in_full =
        ops.iter().filter(|op| is_hopper && has_hopper_kernel(op)).cloned().map(Step::CheckHopperInFull);
    let comparisons =
        ops.iter().filter(|&op| op != LAWS).map(|op| Step::Compare { op: op.clone(), is_hopper });
    Ok(vec![
        phase(0.5, checks),
        phase(0.55, vec![Step::Probe { on_gpu }]),
        phase(0.65, time(true)),
        phase(0.87, in_full.chain(comparisons).collect()),
        phase(1.0, time(false)),
    ])
}
