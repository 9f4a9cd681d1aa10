//! An operation that a user defines by a PyTorch `reference` and its `inputs`. `docs/own-operation.md` describes it.

mod cases;
mod signature;

use std::sync::{Arc, Mutex, PoisonError, Weak};

use anyhow::{Context, Result, bail, ensure};
use dsconform_candidates::{Allowances, Manifest, Reference, Signature};
use dsconform_faults::Fault;
use dsconform_judge::Computation;
use dsconform_reports::Work;
use dsconform_tensor::{Call, Tensor};
use serde::de::IgnoredAny;
use serde_json::json;

pub(crate) use cases::SecondCall;

use crate::domain::Domain;
use crate::{Case, Op, Passes, Profile, case_file};

/// The running reference, and the cases of one seed.
pub(crate) struct OwnOperation {
    pub signature: Signature,
    pub second_calls: Vec<SecondCall>,
    /// What a reader of the report should know, a sentence each.
    pub notes: Vec<String>,
    cases: Vec<Case>,
    allowances: Allowances,
    reference: Mutex<Reference>,
}

impl OwnOperation {
    /// Starts the reference of `manifest`, and draws its cases.
    pub fn start(manifest: &Manifest, seed: u64) -> Result<Arc<Self>> {
        let allowances = manifest.allowances();
        ensure!(
            allowances.rounds.is_empty() && allowances.formats.is_empty() && !allowances.is_eager,
            "`rounds` does not apply to an operation of your own; cast those values in the reference"
        );
        let mut reference = manifest.reference()?.context("it has no `reference`")?;
        let mut drawn = cases::draw(&mut reference, seed, None)?;
        let calls = Vec::from_iter(drawn.calls.iter().map(|(_, call)| call));
        let signature = signature::of(manifest.op(), &calls, &drawn.names);
        let outputs = Vec::from_iter(calls.iter().flat_map(|call| call.outputs.iter()));
        for name in &allowances.omits {
            ensure!(
                outputs.iter().any(|(own, _)| *own == name),
                "`omits`: the reference has no output `{name}`"
            );
        }
        ensure!(
            outputs
                .iter()
                .any(|(name, output)| output.element_count() > 0 && !allowances.omits.contains(name)),
            "every output of every case is empty or omitted, so a pass would say nothing"
        );
        cases::number_repeated_labels(&mut drawn, &signature);
        let second_calls =
            cases::second_calls(&mut reference, &signature, &drawn, manifest.asks_for_graphs(), seed)?;
        let cases = Vec::from_iter(
            drawn.calls.into_iter().map(|(label, call)| cases::named(&signature, &label, call)),
        );
        let mut notes = vec![format!("{manifest} was judged only on cases that its `inputs` yields.")];
        notes.extend(drawn.notes);
        Ok(Arc::new(Self { signature, second_calls, notes, cases, allowances, reference: reference.into() }))
    }

    /// Operations live as long as the program. So this one is only a handle, and the process ends with `self`.
    pub fn as_op(self: &Arc<Self>) -> &'static dyn Op {
        Box::leak(Box::new(Handle { name: self.signature.op, operation: Arc::downgrade(self) }))
    }

    fn passes(&self, call: &Call, finished: &Call, seed: u64) -> Result<Passes> {
        let mut reference = self.reference.lock().unwrap_or_else(PoisonError::into_inner);
        let [given, got, passes] = ["call", "got", "passes"].map(|name| reference.folder().join(name));
        case_file::write(&given, self.signature.op, call)?;
        case_file::write(
            &got,
            self.signature.op,
            &Call { outputs: finished.outputs.clone(), ..Call::default() },
        )?;
        let files = json!({"call": given, "got": got, "passes": passes});
        let request = json!({"type": "passes", "files": files, "seed": seed, "allowances": self.allowances});
        reference.ask::<IgnoredAny>(&request)?;
        Passes::read(&passes)
    }
}

struct Handle {
    name: &'static str,
    operation: Weak<OwnOperation>,
}

impl Op for Handle {
    fn name(&self) -> &'static str {
        self.name
    }

    fn domain(&self) -> Domain {
        Domain::default()
    }

    fn cases(&self) -> Vec<Case> {
        self.operation.upgrade().map_or(Vec::new(), |operation| operation.cases.clone())
    }

    fn benchmarks(&self) -> Vec<Case> {
        let has_work = |case: &Case| case.call(0).outputs.values().any(|output| output.element_count() > 0);
        self.cases().into_iter().filter(has_work).collect()
    }

    fn profiles(&self) -> Vec<Profile> {
        self.benchmarks()
            .into_iter()
            .map(|case| Profile { case, is_memory_bound: false, reread: None })
            .collect()
    }

    fn reference(&self, _: &Call, _: &'static Fault) -> Result<Computation<'static>> {
        bail!("the reference of {} runs in Python", self.name)
    }

    fn passes(&self, call: &Call, finished: &Call, seed: u64) -> Option<Result<Passes>> {
        let operation = self.operation.upgrade().context("the reference has been stopped");
        Some(operation.and_then(|operation| operation.passes(call, finished, seed)))
    }

    /// As the reference's own operators add up. The tokens are the first axis of the largest output.
    fn work(&self, call: &Call) -> Result<Work> {
        let largest = call.outputs.values().max_by_key(|output| output.element_count());
        Ok(Work {
            flops: call.settings.count("work.flops")? as u64,
            bytes: call.settings.count("work.bytes")? as u64,
            tokens: largest.map(Tensor::shape).and_then(<[usize]>::first).map_or(1, |&tokens| tokens as u64),
        })
    }
}
