//! Diagnoses a kernel call that is over budget, by computing it again with each suspected cause.

use anyhow::Result;
use dsconform_faults::{Cause, FailedStage, Failure, Fault, Nudge, Seen, diagnose};
use dsconform_judge::{Computation, Evidence, Exact, Judge, Precision, judge};
use dsconform_reference::ModelSettings;
use dsconform_reports::Explanation;
use dsconform_tensor::Call;

use crate::injection::{faulty_reference, scope, seen_in_call};
use crate::ops::model_settings;
use crate::{Op, trial};

struct FailedCall<'a> {
    op: &'a dyn Op,
    call: &'a Call,
    finished: &'a Call,
    seed: u64,
    stage: String,
    evidence: Evidence,
    precision: Precision,
    exact: Exact,
    seen: Seen,
    model: Option<ModelSettings>,
}

/// Explains why `finished`, which is `call` with a candidate's outputs, is over budget.
pub fn explain_call(op: &dyn Op, call: &Call, finished: &Call, seed: u64) -> Result<Explanation> {
    let evidence = trial::evidence(op, call, finished)?;
    let precision = trial::precision(op, call, finished)?;
    let reference = op.reference(call, &Fault::NONE)?;
    let findings = judge(&reference, &evidence, &precision, seed)?;
    let Some(stage) = findings.into_iter().find_map(|finding| Some(finding.breach?.stage)) else {
        return Ok(Explanation::default());
    };
    let precision = Precision { predicts_nan: true, ..precision };
    let exact = Judge { evidence: &evidence, precision: &precision }.whole_exact(&reference)?;
    let seen = seen_in_call(op, call)?;
    let model = model_settings(call)?;
    let failure = FailedCall { op, call, finished, seed, stage, evidence, precision, exact, seen, model };
    diagnose(&failure, &|_, _| Ok(()))
}

impl FailedCall<'_> {
    fn reference_with(&self, cause: Cause) -> Result<Computation<'_>> {
        match cause {
            Cause::Fault(fault) => faulty_reference(self.op, self.call, fault),
            Cause::Setting(nudge) => {
                let reference = self.op.reference(self.call, &Fault::NONE)?;
                let scope = scope(self.op.name());
                Ok(Box::new(move |probe| Nudge::applied(&[nudge], scope, &[], probe, &reference)))
            }
        }
    }
}

impl Failure for FailedCall<'_> {
    fn stage(&self) -> FailedStage<'_> {
        let Self { stage, evidence, exact, .. } = self;
        FailedStage { stage, scope: scope(self.op.name()), evidence, exact, parts: &[], rows: None }
    }

    fn op(&self) -> &str {
        self.op.name()
    }

    fn exact_with(&self, cause: Cause) -> Result<Option<Exact>> {
        let judge = Judge { evidence: &self.evidence, precision: &self.precision };
        let may_change = match cause {
            Cause::Fault(fault) => fault.may_change(self.op.name(), &self.seen, self.model.as_ref()),
            Cause::Setting(nudge) => nudge.edits_any_of(&self.seen),
        };
        may_change.then(|| judge.whole_exact(&self.reference_with(cause)?)).transpose()
    }

    fn passes_with(&self, cause: Cause) -> Result<bool> {
        let fault = if let Cause::Fault(fault) = cause { fault } else { &Fault::NONE };
        // Which outputs must be exact can depend on a setting that the fault misreads.
        let misread =
            Call { settings: fault.misread(self.op.name(), self.call)?.settings, ..self.call.clone() };
        let evidence = trial::evidence(self.op, &misread, self.finished)?;
        let findings = judge(&self.reference_with(cause)?, &evidence, &self.precision, self.seed)?;
        Ok(findings.iter().all(|finding| finding.breach.is_none()))
    }
}
