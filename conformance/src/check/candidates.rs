//! Adds to a report the notes and problems that concern a user's candidate as a whole.

use std::collections::BTreeSet;

use dsconform_reports::{CaseResult, CheckReport, Verdict};

use super::Entry;
use crate::UserKernel;
use crate::generate::Kind;
use crate::ops::first_page;

/// Fewer failures than this may have a property in common by chance.
const LEAST_FAILURES: usize = 2;
const MOST_TRAITS: usize = 6;
/// One undeclared rounding takes a kernel about this far over its budget at most.
const NEAR_MISS: f64 = 2.0;

/// The selected entries: this shard's, the other shards', and those that produced a result in the report.
pub(super) struct ShardEntries<'s, 'a> {
    pub own: &'s [&'s Entry<'a>],
    pub others: &'s [&'s Entry<'a>],
    pub ran: &'s [&'s Entry<'a>],
}

/// Adds the notes on each candidate, and a problem if no shard can judge it.
pub(super) fn account_for(
    candidates: &[UserKernel],
    ShardEntries { own, others, ran }: ShardEntries,
    report: &mut CheckReport,
) {
    for candidate in candidates.iter().filter(|candidate| own.iter().any(|entry| entry.is_of(candidate))) {
        let notes = [
            Some(candidate.kernel.summary()),
            common_to_failures(candidate, ran, &report.cases),
            advice(candidate, ran, &report.cases),
        ];
        report.notes.extend(notes.into_iter().flatten());
        report.notes.extend(candidate.kernel.remarks());
        let mut elsewhere =
            others.iter().filter(|entry| entry.is_of(candidate)).filter_map(|entry| entry.kernel_case());
        if !ran.iter().any(|entry| entry.is_of(candidate))
            && !elsewhere.any(|(_, case)| candidate.kernel.takes(&case.shape_only()))
        {
            let problem = format!("{} supports none of the selected cases", candidate.kernel.manifest());
            report.add_problem(Verdict::Inconclusive, problem);
        } else if let Some(problem) = refuses_most(candidate, own, report) {
            report.add_problem(Verdict::Inconclusive, problem);
        }
        if !own.iter().chain(others).any(|entry| entry.is_of(candidate) && entry.generated().is_some()) {
            let name = candidate.kernel.manifest();
            match &candidate.own {
                Some(own) => report.notes.extend(own.notes.iter().cloned()),
                None => report.notes.push(format!(
                    "No generated case of {} ran, so {name} was not judged at serving sizes.",
                    candidate.op.name()
                )),
            }
            report.notes.extend(
                candidate.kernel.converted().iter().map(|own| format!("The harness converted {own}.")),
            );
        }
    }
}

/// Reports a candidate that declines most of the calls that its `supports` admits. Otherwise a wrapper that turns every
/// error into "unsupported" would pass. Calls past 2^32 elements or in a CUDA graph do not count, since the harness
/// itself may be unable to make them.
fn refuses_most(candidate: &UserKernel, entries: &[&Entry], report: &CheckReport) -> Option<String> {
    let is_plain = |entry: &Entry| {
        entry.generated().is_none_or(|own| !matches!(own.kind, Kind::Far(..) | Kind::Replayed { .. }))
    };
    let is_admitted = |entry: &Entry| {
        let shape_only = entry.kernel_case().map(|(_, case)| case.shape_only());
        shape_only
            .is_some_and(|shape_only| first_page(&shape_only) == 0 && candidate.kernel.takes(&shape_only))
    };
    let refusal = |entry: &&Entry| report.skipped.iter().find(|skip| entry.is(&skip.name, &skip.backend));
    let own =
        Vec::from_iter(entries.iter().copied().filter(|entry| entry.is_of(candidate) && is_plain(entry)));
    let refusals =
        Vec::from_iter(own.iter().filter_map(|entry| refusal(entry).filter(|_| is_admitted(entry))));
    let refused = refusals.len();
    let ran = own.iter().filter(|entry| refusal(entry).is_none()).count();
    (refused > ran).then(|| {
        format!(
            "{} declined {refused} of the {} cases that its `supports` admits, the first with: {}. State there what it is meant for.",
            candidate.kernel.manifest(),
            refused + ran,
            refusals[0].reason
        )
    })
}

/// Points to the declaration that a newcomer's correct kernel most often lacks, if its failures look like that.
fn advice(candidate: &UserKernel, entries: &[&Entry], cases: &[CaseResult]) -> Option<String> {
    let own = entries.iter().zip(cases).filter(|(entry, _)| entry.is_of(candidate)).map(|(_, case)| case);
    let failed = Vec::from_iter(own.filter(|case| case.verdict == Verdict::Fail && !case.expected_failure));
    let changes_input =
        |case: &&CaseResult| case.message.as_ref().is_some_and(|text| text.starts_with("input `"));
    let is_near_miss = |case: &&CaseResult| {
        let is_close = case.breach.as_ref().is_some_and(|breach| breach.error < NEAR_MISS * breach.budget);
        is_close && case.explanation.diagnosis.is_empty()
    };
    let op = candidate.op.name();
    let are_near_misses = !failed.is_empty() && failed.iter().all(is_near_miss);
    if candidate.own.is_some() {
        let in_place = "If the kernel is meant to work in place, have the reference change that input too.";
        let rounding = "Every failure is within twice its budget. If the kernel rounds an intermediate value on purpose, cast that value in the reference too.";
        let advice = failed.first().is_some_and(changes_input).then_some(in_place);
        advice.or(are_near_misses.then_some(rounding)).map(str::to_owned)
    } else if failed.first().is_some_and(changes_input) {
        Some("If the kernel is meant to work in place, say so under `[conventions]`, as in `in_place = { out = \"x\" }`.".to_owned())
    } else {
        are_near_misses.then(|| {
            format!("Every failure is within twice its budget. If the kernel rounds an intermediate value to the activation dtype on purpose, name it in `rounds` under `[conventions]`; `dsconform list {op}` shows the names.")
        })
    }
}

/// Describes the kinds of call that the candidate always fails while it passes others, since a kernel often fails calls
/// that it was never meant for. `cases` are the results of `entries`.
fn common_to_failures(candidate: &UserKernel, entries: &[&Entry], cases: &[CaseResult]) -> Option<String> {
    let own =
        || entries.iter().zip(cases).filter(|(entry, case)| entry.is_of(candidate) && !case.expected_failure);
    let traits_of = |verdict| {
        let calls =
            own().filter(|(_, case)| case.verdict == verdict).filter_map(|(entry, _)| entry.kernel_case());
        Vec::from_iter(
            calls.map(|(_, case)| BTreeSet::from_iter(candidate.kernel.traits(&case.shape_only()))),
        )
    };
    let mut failed = Some(traits_of(Verdict::Fail)).filter(|failed| !failed.is_empty())?;
    let passed = Some(traits_of(Verdict::Pass)).filter(|passed| !passed.is_empty())?;
    let mut suspects = BTreeSet::from_iter(failed.iter().flatten().cloned());
    suspects.retain(|suspect| passed.iter().all(|traits| !traits.contains(suspect)));

    let mut found = Vec::new();
    while found.len() < MOST_TRAITS {
        let counted = suspects
            .iter()
            .map(|suspect| (failed.iter().filter(|own| own.contains(suspect)).count(), suspect));
        let Some((_, widest)) = counted.max().filter(|&(count, _)| count >= LEAST_FAILURES) else { break };
        failed.retain(|traits| !traits.contains(widest));
        found.push(format!("`{widest}`"));
    }
    let others = if failed.is_empty() {
        "and no other".to_owned()
    } else {
        format!("and {} other cases", failed.len())
    };
    (!found.is_empty()).then(|| {
        let name = candidate.kernel.manifest();
        let kinds = found.join(" or ");
        format!(
            "{name} fails every case with {kinds}, {others}. That may point to the bug. Exclude such calls with `supports` only if the kernel is not meant for them."
        )
    })
}
