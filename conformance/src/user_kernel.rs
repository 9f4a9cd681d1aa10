//! A user's kernel as a candidate of the judge.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use dsconform_candidates::{Allowances, Conditions, Device, External, Manifest};
use dsconform_kernels::KernelError;
use dsconform_tensor::Call;

use crate::candidate::no_kernel;
use crate::own::OwnOperation;
use crate::signature::{Survey, candidate_op};
use crate::{Backend, Candidate, Op, Support};
use dsconform_reference::stage::has_ending;

/// A user's kernel, started, and the operation that it computes.
pub struct UserKernel {
    /// The operation.
    pub op: &'static dyn Op,
    /// The kernel.
    pub kernel: External,
    /// The reference and the cases behind `op`, if the manifest defines the operation.
    pub(crate) own: Option<Arc<OwnOperation>>,
}

impl UserKernel {
    /// Starts each of `manifests`, after checking that they name distinct, known operations.
    pub fn start_all(manifests: &[Manifest], conditions: Conditions) -> Result<Vec<Self>> {
        let mut ops = Vec::new();
        for (index, manifest) in manifests.iter().enumerate() {
            let op = (!manifest.is_own_operation()).then(|| candidate_op(manifest.op()));
            ops.push(op.transpose().with_context(|| manifest.to_string())?);
            if let Some(other) = manifests[..index].iter().find(|other| other.op() == manifest.op()) {
                anyhow::bail!(
                    "{other} and {manifest} are both for {}; give each a run of its own",
                    manifest.op()
                );
            }
        }
        let start = |(manifest, op): (&Manifest, Option<_>)| {
            let Some(op) = op else {
                let own =
                    OwnOperation::start(manifest, conditions.seed).with_context(|| manifest.to_string())?;
                let kernel = External::start(manifest, own.signature.clone(), conditions)?;
                return Ok(Self { op: own.as_op(), kernel, own: Some(own) });
            };
            let survey = Survey::of(op);
            verify(&manifest.allowances().resolved(&survey.signature()), op, &survey)
                .with_context(|| manifest.to_string())?;
            Ok(Self { op, kernel: External::start(manifest, survey.signature(), conditions)?, own: None })
        };
        manifests.iter().zip(ops).map(start).collect()
    }

    /// The backend whose sizes suit the device that it runs on.
    pub fn like(&self) -> Backend {
        match self.kernel.site().device {
            Device::Gpu => Backend::Gpu,
            Device::Emulator => Backend::Emulator,
            _ => Backend::Cpu,
        }
    }
}

/// Rejects an unknown name in `rounds` or `omits`, which would otherwise silently have no effect.
fn verify(allowances: &Allowances, op: &dyn Op, survey: &Survey) -> Result<()> {
    if !allowances.rounds.is_empty() || !allowances.formats.is_empty() || allowances.operands.is_some() {
        let known = survey.intermediates()?;
        let has_matmul = known.iter().any(|own| has_ending(own, "input"));
        ensure!(has_matmul || allowances.operands.is_none(), "`operands` does not apply to {}", op.name());
        for name in allowances.rounds.iter().chain(allowances.formats.keys()) {
            let is_known = known.iter().any(|own| has_ending(own, name));
            ensure!(is_known, "`rounds`: there is no `{name}`; the values are all, {}", known.join(", "));
        }
    }
    if !allowances.omits.is_empty() {
        let stages = Vec::from_iter(survey.stages()?);
        for name in &allowances.omits {
            let is_known = stages.iter().any(|stage| Allowances::is_part_of(stage, name));
            ensure!(is_known, "`omits`: `{name}` cannot be left out; these can: {}", stages.join(", "));
        }
        let main = op.domain().main_outputs;
        let is_main = |stage: &&String| main.iter().any(|own| Allowances::is_part_of(stage, own));
        let mut of_main = stages.iter().filter(is_main).peekable();
        ensure!(
            of_main.peek().is_none() || !of_main.all(|stage| allowances.omits_stage(stage)),
            "`omits`: a kernel without `{}` does not compute {}, so a pass would say nothing",
            main.join("` and `"),
            op.name()
        );
    }
    Ok(())
}

impl Support for UserKernel {
    fn objections(&self, sketch: &Call) -> Vec<String> {
        self.kernel.objections(sketch)
    }

    fn hints(&self) -> Vec<usize> {
        self.kernel.hints()
    }
}

impl Candidate for &UserKernel {
    fn run(&mut self, op: &str, call: &mut Call) -> Result<(), KernelError> {
        if op != self.op.name() {
            return Err(no_kernel(op));
        }
        self.kernel.run(call).map(drop)
    }

    fn follow(
        &mut self,
        _: &str,
        earlier: &[Call],
        is_graph: bool,
        call: &mut Call,
    ) -> Result<(), KernelError> {
        self.kernel.follow(earlier, is_graph, call).map(drop)
    }
}
