//! What a report says of each candidate as a whole.

use std::collections::BTreeSet;

use dsconform_reports::{CaseResult, CheckReport, Verdict};

use super::Entry;
use crate::Entrant;

/// Fewer failures than this can share a trait by chance.
const LEAST_FAILURES: usize = 2;
const MOST_TRAITS: usize = 6;

/// The selected entries: this shard's, the other shards', and those that gave the report's cases.
pub(super) struct Shares<'s, 'a> {
    pub own: &'s [&'s Entry<'a>],
    pub others: &'s [&'s Entry<'a>],
    pub ran: &'s [&'s Entry<'a>],
}

/// Adds the notes on each of `entrants`, and a problem for one that no shard can judge.
pub(super) fn account_for(
    entrants: &[Entrant],
    Shares { own, others, ran }: Shares,
    report: &mut CheckReport,
) {
    for entrant in entrants.iter().filter(|entrant| own.iter().any(|entry| entry.is_of(entrant))) {
        let notes =
            [Some(entrant.kernel.summary()), common_to_failures(entrant, ran, &report.cases, report.seed)];
        report.notes.extend(notes.into_iter().flatten());
        let mut elsewhere =
            others.iter().filter(|entry| entry.is_of(entrant)).filter_map(|entry| entry.kernel_case());
        if !ran.iter().any(|entry| entry.is_of(entrant))
            && !elsewhere.any(|(_, case)| entrant.kernel.takes(&case.call(report.seed)))
        {
            let problem = format!("{} supports none of the selected cases", entrant.kernel.manifest());
            report.add_problem(Verdict::Inconclusive, problem);
        }
    }
}

/// A kernel often fails a whole kind of call that it was never meant for.
/// A sentence on the kinds of call that `entrant` fails without exception, if it passes others. `cases` are the results
/// of `entries`.
fn common_to_failures(
    entrant: &Entrant,
    entries: &[&Entry],
    cases: &[CaseResult],
    seed: u64,
) -> Option<String> {
    let own =
        || entries.iter().zip(cases).filter(|(entry, case)| entry.is_of(entrant) && !case.expected_failure);
    let traits_of = |verdict| {
        let calls =
            own().filter(|(_, case)| case.verdict == verdict).filter_map(|(entry, _)| entry.kernel_case());
        Vec::from_iter(calls.map(|(_, case)| BTreeSet::from_iter(entrant.kernel.traits(&case.call(seed)))))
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
    let others =
        if failed.is_empty() { "and no other".to_owned() } else { format!("and {} more", failed.len()) };
    (!found.is_empty()).then(|| {
        let (name, kinds) = (entrant.kernel.manifest(), found.join(" or "));
        format!(
            "{name} fails every case with {kinds}, {others}. `supports` leaves out what it is not meant for."
        )
    })
}
