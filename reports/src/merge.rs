//! Puts the parts of a job together: the shards of a check, and the layers of a validation.

use std::hash::Hash;
use std::ops::Range;

use indexmap::IndexMap;
use itertools::Itertools;

use crate::{CheckReport, Coverage, LayerCost, Record, ValidateReport, Verdict};

/// One record for each job. What is missing from one goes to `problems`.
pub(crate) fn merge(
    records: Vec<Record>,
    layers: Option<Range<usize>>,
    problems: &mut Vec<String>,
) -> Vec<Record> {
    let mut checks = Vec::new();
    let mut validations = Vec::new();
    let mut others = Vec::new();
    for record in records {
        // A part's verdict is settled first, so that one which judged nothing cannot hide among the others.
        let verdict = record.verdict();
        match record {
            Record::Check(check) => checks.push(CheckReport { verdict, ..check }),
            Record::Validate(validation) => validations.push(ValidateReport { verdict, ..validation }),
            other => others.push(other),
        }
    }
    let checks = grouped(checks, |check| {
        (check.version.clone(), check.seed, check.selection.clone(), check.shards.count)
    });
    let validations =
        grouped(validations, |run| (run.checkpoint.clone(), run.subject.clone(), run.model_layers));
    let mut merged =
        Vec::from_iter(checks.into_iter().filter_map(|parts| shards(parts, problems)).map(Record::Check));
    let validations = validations.into_iter().flat_map(by_weights);
    let validations = validations.filter_map(|parts| layer_ranges(parts, layers.clone(), problems));
    merged.extend(validations.map(Record::Validate).chain(others));
    merged
}

/// Groups `items` by `key`, in order of first appearance.
fn grouped<T, K: Eq + Hash>(items: impl IntoIterator<Item = T>, key: impl Fn(&T) -> K) -> Vec<Vec<T>> {
    let mut groups = IndexMap::<K, Vec<T>>::new();
    items.into_iter().for_each(|item| groups.entry(key(&item)).or_default().push(item));
    groups.into_values().collect()
}

/// Splits `parts` into groups in which no two saw different contents in the same file.
fn by_weights(parts: Vec<ValidateReport>) -> Vec<Vec<ValidateReport>> {
    let mut groups = Vec::<Vec<ValidateReport>>::new();
    for part in parts {
        let agrees = |other: &ValidateReport| {
            part.weights.iter().all(|(file, own)| other.weights.get(file).is_none_or(|other| other == own))
        };
        match groups.iter_mut().find(|group| group.iter().all(agrees)) {
            Some(group) => group.push(part),
            None => groups.push(vec![part]),
        }
    }
    groups
}

/// Where a part was given twice, its worse result counts.
fn worst_of_each<T, K: Eq + Hash>(
    items: Vec<T>,
    key: impl Fn(&T) -> K,
    verdict: impl Fn(&T) -> Verdict,
) -> Vec<T> {
    grouped(items, key).into_iter().filter_map(|same| same.into_iter().max_by_key(&verdict)).collect()
}

/// The ranges of `whole` that `parts` do not cover.
fn uncovered(whole: Range<usize>, parts: impl Iterator<Item = Range<usize>>) -> Vec<Range<usize>> {
    let parts = parts.filter(|part| !part.is_empty()).sorted_by_key(|part| part.start);
    let mut gaps = Vec::new();
    let mut reached = whole.start;
    for part in parts.chain([whole.end..whole.end; 1]) {
        gaps.extend(Some(reached..part.start.min(whole.end)).filter(|gap| !gap.is_empty()));
        reached = reached.max(part.end);
    }
    gaps
}

/// Such as `2, 5 to 7`.
fn in_words(gaps: &[Range<usize>]) -> String {
    let mut words = gaps.iter().map(|gap| match gap.len() {
        1 => gap.start.to_string(),
        _ => format!("{} to {}", gap.start, gap.end - 1),
    });
    words.join(", ")
}

fn shards(parts: Vec<CheckReport>, problems: &mut Vec<String>) -> Option<CheckReport> {
    let mut all = parts.into_iter().reduce(|mut all, part| {
        all.verdict = all.verdict.max(part.verdict);
        all.shards.numbers.extend(part.shards.numbers);
        all.cases.extend(part.cases);
        all.skipped.extend(part.skipped);
        all.problems.extend(part.problems);
        all.notes.extend(part.notes);
        all.distances.extend(part.distances);
        all.coverage.extend(part.coverage);
        part.seconds
            .into_iter()
            .for_each(|(backend, own)| all.seconds.entry(backend).or_default().extend(own));
        all
    })?;
    all.shards.numbers.sort_unstable();
    all.shards.numbers.dedup();
    all.cases =
        worst_of_each(all.cases, |case| (case.name.clone(), case.backend.clone()), |case| case.verdict);
    all.skipped =
        worst_of_each(all.skipped, |case| (case.name.clone(), case.backend.clone()), |_| Verdict::Pass);
    let kernels = grouped(all.coverage, |own| (own.op.clone(), own.backend.clone(), own.kernel.clone()));
    let united = |mut whole: Coverage, part| {
        whole.absorb(part);
        whole
    };
    all.coverage = kernels.into_iter().filter_map(|parts| parts.into_iter().reduce(united)).collect();
    all.notes = all.notes.into_iter().unique().collect_vec();
    all.problems = all.problems.into_iter().unique().collect_vec();

    let count = all.shards.count;
    let present = all.shards.numbers.iter().map(|&number| number..number.saturating_add(1));
    let gaps = uncovered(1..count.saturating_add(1), present);
    if !gaps.is_empty() {
        all.verdict = all.verdict.max(Verdict::Inconclusive);
        problems.push(format!(
            "The check of selection {:.8} with seed {} lacks shard {} of {count}. Shards belong together only if \
             their release, seed, filters, backends, card and tier are the same.",
            all.selection,
            all.seed,
            in_words(&gaps)
        ));
    }
    Some(all)
}

fn layer_ranges(
    mut parts: Vec<ValidateReport>,
    expected: Option<Range<usize>>,
    problems: &mut Vec<String>,
) -> Option<ValidateReport> {
    parts.sort_by_key(|part| part.layers.start);
    let count = parts.first()?.model_layers;
    let needs_head = expected.is_none();
    let whole =
        expected.map_or(0..count, |expected| expected.start..expected.end.min(count).max(expected.start + 1));
    let gaps = uncovered(whole, parts.iter().flat_map(ValidateReport::ranges));
    let mut all = parts.into_iter().reduce(|mut all, part| {
        all.parts = all.ranges().into_iter().chain(part.ranges()).unique().collect_vec();
        if all.first_divergence.is_none() {
            all.first_divergence = part.first_divergence;
            all.explanation = part.explanation;
        }
        all.verdict = all.verdict.max(part.verdict);
        all.layers.end = all.layers.end.max(part.layers.end);
        // Each part ran on its own from its first layer, so none of their figures is the model's.
        all.agreement = None;
        all.seconds = all.seconds.zip(part.seconds).map(|(all, part)| (all + part).min(f64::MAX));
        all.weights.extend(part.weights);
        all.layer_costs.extend(part.layer_costs);
        all.problems.extend(part.problems);
        all.gaps.extend(part.gaps);
        all.sketched_weights += part.sketched_weights;
        all.stages.extend(part.stages);
        all.skipped.extend(part.skipped);
        all.unreached_experts.extend(part.unreached_experts);
        all.notes.extend(part.notes);
        all
    })?;
    all.stages = worst_of_each(all.stages, |stage| stage.name.clone(), |stage| stage.verdict);
    all.phases = crate::stages::phases_of(&all.stages);
    all.notes = all.notes.into_iter().unique().collect_vec();
    all.problems = all.problems.into_iter().unique().collect_vec();
    all.gaps = all.gaps.into_iter().unique().collect_vec();
    all.layer_costs = LayerCost::ranked(all.layer_costs);
    if needs_head && gaps.is_empty() && all.verdict == Verdict::Pass && !all.has_logits() {
        all.verdict = Verdict::Inconclusive;
        problems.push(format!(
            "The validation of {} has no logits, so its LM head is not judged. `--layers 0..{count}` asks only \
             about the layers.",
            all.checkpoint
        ));
    }
    if !gaps.is_empty() {
        all.verdict = all.verdict.max(Verdict::Inconclusive);
        problems.push(format!(
            "The validation of {} lacks layer {}. Parts belong together only if their checkpoint's name, \
             config and weights, their trace, their release and their options are the same.",
            all.checkpoint,
            in_words(&gaps)
        ));
    }
    Some(all)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gaps_are_found_among_parts_in_any_order() {
        let gaps = |whole, parts: &[Range<usize>]| in_words(&uncovered(whole, parts.iter().cloned()));
        assert_eq!(gaps(0..8, &[4..8, 0..5]), "");
        assert_eq!(gaps(0..10, &[7..9, 1..4, 2..3]), "0, 4 to 6, 9");
        assert_eq!(gaps(2..4, &[9..12, 0..1]), "2 to 3");
        assert_eq!(gaps(1..usize::MAX, &[]), format!("1 to {}", usize::MAX - 1));
    }
}
