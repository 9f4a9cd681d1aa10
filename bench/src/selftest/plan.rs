//! The steps of a self-test, and their order.

use anyhow::{Result, ensure};
use dsconform_conformance::{Architecture, OPS};
use dsconform_kernels::cuda::KERNELS;

use super::checks::LAWS;
use super::{Step, Subject};

/// Steps that may run side by side.
pub(super) struct Phase {
    pub steps: Vec<Step>,
    /// The share of the time limit at which it is ended. What it leaves over goes to the next.
    pub ends_at: f64,
}

fn has_hopper_kernel(op: &str) -> bool {
    KERNELS.iter().any(|kernel| kernel.op == op && kernel.architecture == Architecture::Sm90a)
}

/// The operations that `filters` select, those with a Hopper kernel first.
fn selected(filters: &[String]) -> Result<Vec<String>> {
    let all = Vec::from_iter(OPS.iter().map(|op| op.name()).chain([LAWS]));
    let selects = |filter: &String, op: &str| {
        format!("{op}/").starts_with(&format!("{}/", filter.trim_end_matches('/')))
    };
    for filter in filters {
        let is_used = all.iter().any(|op| selects(filter, op));
        ensure!(is_used, "`{filter}` is no area or operation; `dsconform list` names them");
    }
    let is_wanted = |op: &&str| filters.is_empty() || filters.iter().any(|filter| selects(filter, op));
    let mut ops = Vec::from_iter(all.into_iter().filter(is_wanted).map(str::to_owned));
    ops.sort_by_key(|op| !has_hopper_kernel(op));
    Ok(ops)
}

/// Without a GPU there is nothing to time, and nothing to compare the emulator with.
pub(super) fn phases(filters: &[String], gpu: Option<&Subject>) -> Result<Vec<Phase>> {
    let ops = selected(filters)?;
    let on_gpu = gpu.is_some();
    let is_hopper = gpu.is_none_or(|gpu| gpu.is_hopper);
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
