//! The cases of an operation, on a kernel that the faulty reference stands in for.

use std::sync::OnceLock;

use anyhow::{Result, ensure};
use dsconform_faults::{Fault, Seen};
use dsconform_judge::Evidence;
use dsconform_reports::{Catch, UsualRules};
use dsconform_tensor::{Call, DType, Generator};

use super::case::{Caught, FaultCase, catch_by, shared};
use super::usual_rules::{PlainTest, root_mean_square};
use crate::injection::seen_in_call;
use crate::same_bytes::have_same_bytes;
use crate::trial::{assess, evidence};
use crate::{Case, Op, Outcome, SimulatedKernel, explain_call};

struct KernelCase {
    op: &'static dyn Op,
    case: Case,
    seed: u64,
    prepared: OnceLock<Result<Prepared>>,
    control: OnceLock<Outcome>,
    plain: OnceLock<Result<(Call, PlainTest)>>,
}

struct Prepared {
    call: Call,
    /// The call as correct code leaves it.
    correct: Call,
    seen: Seen,
}

pub(super) fn cases(op: &'static dyn Op, seed: u64) -> Vec<Box<dyn FaultCase>> {
    let wrapped = |case| -> Box<dyn FaultCase> {
        Box::new(KernelCase {
            op,
            case,
            seed,
            prepared: OnceLock::new(),
            control: OnceLock::new(),
            plain: OnceLock::new(),
        })
    };
    op.cases().into_iter().map(wrapped).collect()
}

impl KernelCase {
    fn prepared(&self) -> Result<&Prepared> {
        shared(&self.prepared, || {
            let call = self.case.call(self.seed);
            Ok(Prepared {
                seen: seen_in_call(self.op, &call)?,
                correct: self.finished(&call, &Fault::NONE)?,
                call,
            })
        })
    }

    fn finished(&self, call: &Call, fault: &'static Fault) -> Result<Call> {
        let mut finished = call.clone();
        SimulatedKernel(fault).fill(self.op, &mut finished)?;
        Ok(finished)
    }

    fn outputs(&self, call: &Call, fault: &'static Fault) -> Result<Evidence> {
        evidence(self.op, call, &self.finished(call, fault)?)
    }

    /// Redraws every float input around zero, keeping its size. Unused slots get numbers too.
    fn plain_test(&self) -> Result<(Call, PlainTest)> {
        let mut call = self.case.call(self.seed);
        let mut random = Generator::new(self.seed, "plain inputs");
        for input in call.inputs.values_mut().filter(|input| input.dtype().is_float()) {
            let size = root_mean_square(&input.to_f64());
            input.rewrite(|_, _| size * random.bell());
        }
        let exact = SimulatedKernel(&Fault::NONE).stages(self.op, &call, None)?;
        let correct = self.outputs(&call, &Fault::NONE)?;
        Ok((call, PlainTest { exact, correct }))
    }
}

impl FaultCase for KernelCase {
    fn dtype(&self) -> DType {
        self.case.dtype
    }

    fn is_published(&self) -> bool {
        self.op.domain().published_cases.contains(&self.case.label())
    }

    fn catch(&self, fault: &'static Fault) -> Result<Option<Caught<'_>>> {
        let Prepared { call, correct, seen } = self.prepared()?;
        let name = &self.case.name;
        let finished =
            fault.may_change(self.op.name(), seen, None).then(|| self.finished(call, fault)).transpose()?;
        let Some(finished) = finished.filter(|finished| !have_same_bytes(finished, correct)) else {
            return Ok(None);
        };
        let catch = match assess(self.op, call, &finished, self.seed)? {
            Outcome::OverBudget(_, breach) => catch_by(name, &breach),
            Outcome::Faulted(test) => Catch { case: name.clone(), margin: None, test },
            _ => return Ok(None),
        };
        let control = self.control.get_or_init(|| assess(self.op, call, correct, self.seed).into());
        ensure!(
            matches!(control, Outcome::WithinBudget(_)),
            "correct code does not pass {name}: {control:?}"
        );
        Ok(Some(Caught {
            catch,
            diagnose: Box::new(move || explain_call(self.op, call, &finished, self.seed)),
        }))
    }

    fn usual_rules(&self, fault: &'static Fault) -> Result<UsualRules> {
        let (call, plain) = shared(&self.plain, || self.plain_test())?;
        let may_change = fault.may_change(self.op.name(), &self.prepared()?.seen, None);
        Ok(plain.outcomes(may_change.then(|| self.outputs(call, fault)).transpose()?.as_ref()))
    }
}
