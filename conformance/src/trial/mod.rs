//! Runs one call on one candidate, checks that it wrote only its outputs, and judges them.

mod generated;

use std::borrow::Cow;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::Result;
use dsconform_candidates::{Allowances, HAZARDS, Operands, Sums};
use dsconform_faults::Fault;
use dsconform_judge::{Accumulator, Evidence, Finding, Precision, Storage, judge};
use dsconform_kernels::KernelError;
use dsconform_tensor::{Call, Tensor};

pub(crate) use generated::{clear_unused_pages, with_shorter_lengths};

use crate::ops::RowPicker;
use crate::tunings::in_every_tuning;
use crate::{Candidate, Op, Outcome};

/// How many elements of a benchmark-sized call the reference computes.
const BENCHMARK_ELEMENTS: usize = 150_000;

/// A call that was compared with the reference, before and after the kernel ran it.
pub(crate) struct Judged {
    pub call: Call,
    pub finished: Call,
    /// Whether it is the whole call that the kernel ran, rather than an excerpt.
    pub is_whole: bool,
}

/// Runs `call` on `candidate` and judges what it wrote. `seed` drives the judge's replicas.
pub fn try_call(op: &dyn Op, call: &Call, candidate: &mut dyn Candidate, seed: u64) -> Outcome {
    let run = |call: &Call| attempt(call, |finished| candidate.run(op.name(), finished));
    in_every_tuning(call, run, |finished| (assess(op, call, finished, seed).into(), ())).0
}

/// The same for a `call` that follows an `earlier` one, or with `is_graph` replays its launches.
pub(crate) fn try_second_call(
    op: &dyn Op,
    [earlier, call]: [&Call; 2],
    is_graph: bool,
    candidate: &mut dyn Candidate,
    seed: u64,
) -> Outcome {
    let earlier = std::slice::from_ref(earlier);
    try_call(op, call, &mut |op: &str, call: &mut Call| candidate.follow(op, earlier, is_graph, call), seed)
}

/// The same for a call that is too large for the reference: only its [`Op::excerpt`] is judged.
pub fn try_large_call(op: &dyn Op, call: &Call, candidate: &mut dyn Candidate, seed: u64) -> Outcome {
    let run = |call: &Call| attempt(call, |finished| candidate.run(op.name(), finished));
    in_every_tuning(call, run, |finished| assess_excerpt(op, call, finished, BENCHMARK_ELEMENTS, seed)).0
}

/// Runs a copy of `call` and returns it finished, or returns the outcome that ends the case.
fn attempt(call: &Call, run: impl FnOnce(&mut Call) -> Result<(), KernelError>) -> Result<Call, Outcome> {
    let mut finished = call.clone();
    Err(match catch_unwind(AssertUnwindSafe(|| run(&mut finished))) {
        Ok(Ok(())) => return Ok(finished),
        // Its values are still judged, and `in_every_tuning` fails it.
        Ok(Err(KernelError::Fault(_))) if finished.settings.contains(HAZARDS) => return Ok(finished),
        Ok(Err(KernelError::Unsupported(reason))) => Outcome::Unsupported(reason),
        Ok(Err(KernelError::Fault(fault))) => Outcome::Faulted(fault),
        Ok(Err(error)) => Outcome::Undecided(error.to_string()),
        Err(panic) => {
            let message =
                panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            Outcome::Faulted(format!("the candidate panicked: {}", message.unwrap_or("no message")))
        }
    })
}

/// Looks for stray writes in all of `finished`, and judges an excerpt of about that many `elements`.
fn assess_excerpt(
    op: &dyn Op,
    call: &Call,
    finished: &Call,
    elements: usize,
    seed: u64,
) -> (Outcome, Option<Judged>) {
    let assess = || {
        if let Some(damage) = first_stray_write(op, call, finished)? {
            return Ok((Outcome::Faulted(damage), None));
        }
        if let Some(passes) = op.passes(call, finished, seed) {
            return Ok((passes?.outcome(), None));
        }
        let written = &|name: &str| op.written(finished, name).ok();
        let flops = &|call: &Call| op.work(call).map_or(0, |work| work.flops);
        let taken = Default::default();
        let picker = RowPicker { domain: op.domain(), finished, written, flops, elements, seed, taken };
        let whole = call;
        let call = op.excerpt(call, &picker)?;
        let finished = op.excerpt(finished, &picker)?;
        let is_whole = call
            .outputs
            .values()
            .zip(whole.outputs.values())
            .all(|(own, whole)| own.shape() == whole.shape());
        let mut findings = findings(op, &call, &finished, seed)?;
        let violations = findings.iter_mut().filter_map(|finding| finding.breach.as_mut());
        violations.filter(|_| !is_whole).for_each(|breach| picker.locate(&call, breach));
        let outcome = outcome_of(op, &call, findings);
        anyhow::Ok((outcome, Some(Judged { call, finished, is_whole })))
    };
    assess().unwrap_or_else(|error| (Err(error).into(), None))
}

/// Judges the outputs in `finished`, which a candidate computed for `call`.
pub(crate) fn assess(op: &dyn Op, call: &Call, finished: &Call, seed: u64) -> Result<Outcome> {
    if let Some(damage) = first_stray_write(op, call, finished)? {
        return Ok(Outcome::Faulted(damage));
    }
    match op.passes(call, finished, seed) {
        Some(passes) => Ok(passes?.outcome()),
        None => Ok(outcome_of(op, call, findings(op, call, finished, seed)?)),
    }
}

/// On an idle rank the right output is zeros or no write at all, so such a case is not refused as vacuous.
fn outcome_of(op: &dyn Op, call: &Call, mut findings: Vec<Finding>) -> Outcome {
    let is_zero = |finding: &&mut Finding| finding.tokens.iter().all(|token| token.norm == 0.0);
    findings.iter_mut().filter(is_zero).for_each(|finding| finding.vacuous = false);
    let writes_nothing =
        || call.outputs.keys().all(|name| op.written(call, name).is_ok_and(|runs| runs.is_empty()));
    if findings.is_empty() && writes_nothing() {
        Outcome::WithinBudget(Default::default())
    } else {
        Outcome::of(&findings)
    }
}

fn first_stray_write(op: &dyn Op, call: &Call, finished: &Call) -> Result<Option<String>> {
    for (name, before) in call.inputs.iter() {
        if let Some(damage) = stray_write(before, finished.inputs.get(name), &[]) {
            return Ok(Some(format!("input `{name}` {damage}")));
        }
    }
    let in_place = Allowances::of(&finished.settings).in_place;
    for (name, before) in call.outputs.iter() {
        // Where a kernel in place writes nothing, the input's values remain.
        let mut before = Cow::Borrowed(before);
        let input = in_place.get(name).and_then(|input| call.inputs.get(input));
        if let Some(input) = input.filter(|input| input.shape() == before.shape()) {
            before.to_mut().set_bytes(&input.to_bytes());
        }
        if let Some(damage) = stray_write(&before, finished.outputs.get(name), &op.writable(call, name)?) {
            return Ok(Some(format!("output `{name}` {damage}")));
        }
    }
    Ok(None)
}

fn findings(op: &dyn Op, call: &Call, finished: &Call, seed: u64) -> Result<Vec<Finding>> {
    let evidence = evidence(op, call, finished)?;
    if evidence.names().next().is_none() {
        return Ok(Vec::new());
    }
    let precision = precision(op, call, finished)?;
    let findings = judge(&op.reference(call, &Fault::NONE)?, &evidence, &precision, seed)?;
    precision.too_coarse_for(&findings).map_or(Ok(findings), |reason| Err(anyhow::Error::msg(reason)))
}

/// Takes only the outputs from `finished`, so that a candidate cannot change the inputs of the reference.
pub(crate) fn evidence(op: &dyn Op, call: &Call, finished: &Call) -> Result<Evidence> {
    let mut evidence = op.evidence(&Call {
        inputs: call.inputs.clone(),
        outputs: finished.outputs.clone(),
        settings: call.settings.clone(),
    })?;
    let allowances = Allowances::of(&finished.settings);
    evidence.values.retain(|stage| !stage.values.is_empty() && !allowances.omits_stage(&stage.name));
    Ok(evidence)
}

/// The precision of `call`, widened by what the candidate declared in `finished`.
pub(crate) fn precision(op: &dyn Op, call: &Call, finished: &Call) -> Result<Precision> {
    let mut declared = call.clone();
    let allowances = Allowances::of(&finished.settings);
    let has_fp8_sums =
        finished.settings.flag("fp8_sums").unwrap_or(allowances.sums == Some(Sums::Fp8TensorCores));
    declared.settings.set("fp8_sums", has_fp8_sums);
    let mut precision = op.precision(&declared)?;
    precision.dtype = allowances.rounding_type().unwrap_or(precision.dtype);
    if let (true, Storage::Fused { outputs, intermediates }) = (allowances.is_eager, &precision.storage) {
        precision.storage = Storage::Eager { narrowed: [*outputs, *intermediates].concat() };
    }
    if allowances.sums.is_some() && precision.accumulator == Accumulator::Float32 {
        precision.accumulator = Accumulator::TensorCore;
    }
    if allowances.operands == Some(Operands::Tf32) && precision.accumulator != Accumulator::Fp8TensorCore {
        precision.accumulator = Accumulator::Tf32TensorCore;
    }
    precision.formats = allowances.named_formats();
    Ok(Precision { declared: allowances.rounds, rescaled: allowances.rescaled, ..precision })
}

/// Describes the first change outside the `writable` runs of elements, each of which lies within a row.
fn stray_write(before: &Tensor, after: Option<&Tensor>, writable: &[Range<usize>]) -> Option<String> {
    let has_same_layout = |after: &&Tensor| {
        (after.dtype(), after.shape(), after.strides()) == (before.dtype(), before.shape(), before.strides())
            && (after.byte_offset(), after.storage().len()) == (before.byte_offset(), before.storage().len())
    };
    let Some(after) = after.filter(has_same_layout) else {
        return Some("was removed, or replaced by a tensor of another layout".to_owned());
    };
    if before.storage() == after.storage() {
        return None;
    }
    let rows: Vec<_> = before.row_ranges().collect();
    let mut allowed = before.storage().to_vec();
    let size = before.dtype().size();
    let width = before.run_len();
    for run in writable.iter().filter(|run| !run.is_empty()) {
        let start = rows[run.start / width].start + run.start % width * size;
        let bytes = start..start + run.len() * size;
        allowed[bytes.clone()].copy_from_slice(&after.storage()[bytes]);
    }
    if allowed == after.storage() {
        return None;
    }
    let byte = allowed.iter().zip(after.storage()).position(|(allowed, found)| allowed != found)?;
    // With a user's strides, the runs may be single elements, and lie in any order.
    let nearest = (0..rows.len()).filter(|&run| rows[run].start <= byte).max_by_key(|&run| rows[run].start);
    let runs_in_row = (before.row_len() / width.max(1)).max(1);
    Some(match nearest {
        None => {
            format!("was written {} elements before its start", (before.byte_offset() - byte).div_ceil(size))
        }
        Some(run) if byte < rows[run].end => {
            let element = run % runs_in_row + (byte - rows[run].start) / size;
            format!("was changed at element {element} of row {}, which must stay as it is", run / runs_in_row)
        }
        Some(run) => {
            let distance = (byte - rows[run].end) / size + 1;
            format!("was written {distance} elements past the end of row {}", run / runs_in_row)
        }
    })
}
