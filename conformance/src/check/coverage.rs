//! Reports how much of each kernel's domain the generated cases covered.

use std::sync::Arc;

use dsconform_reports::{AxisCoverage, CaseResult, Coverage, FarCoverage, FeatureCoverage, Skipped, Verdict};

use super::entry::{Entry, Job};
use crate::domain::Coordinate;
use crate::generate::{Generated, Kind, Plan};

/// Returns one record for each kernel that has a generated case among `entries`.
pub(super) fn of(entries: &[&Entry], cases: &[CaseResult], skipped: &[Skipped]) -> Vec<Coverage> {
    let mut kernels: Vec<(&Arc<Plan>, Vec<_>)> = Vec::new();
    for entry in entries {
        let Job::Generated(_, plan, index) = &entry.job else { continue };
        let member = (*entry, &plan.cases[*index]);
        match kernels.iter_mut().find(|(own, _)| Arc::ptr_eq(own, plan)) {
            Some((_, members)) => members.push(member),
            None => kernels.push((plan, vec![member])),
        }
    }
    kernels.into_iter().map(|(plan, members)| of_kernel(plan, &members, cases, skipped)).collect()
}

fn of_kernel(
    plan: &Plan,
    members: &[(&Entry, &Generated)],
    cases: &[CaseResult],
    skipped: &[Skipped],
) -> Coverage {
    let first = members[0].0;
    let domain = &members[0].1.point.domain;
    let has_passed = |entry: &Entry| {
        cases.iter().any(|case| {
            entry.is(&case.name, &case.backend) && case.verdict == Verdict::Pass && !case.expected_failure
        })
    };
    let passed = Vec::from_iter(members.iter().filter(|(entry, _)| has_passed(entry)).map(|&(_, own)| own));
    let far = || {
        passed.iter().filter_map(|own| {
            if let Kind::Far(prefix, tensors) = &own.kind { Some((prefix, tensors)) } else { None }
        })
    };

    let kernel = first.candidate.map(|own| own.kernel.manifest().to_string());
    let kernel = kernel.or(first.architecture.map(|own| own.name().to_owned()));
    let op = first.kernel_case().map_or("", |(op, _)| op.name());
    let mut coverage = Coverage::new(op, first.backend.name(), kernel);
    for (index, axis) in domain.axes.iter().enumerate() {
        let sizes = || passed.iter().map(|own| own.point.get(Coordinate::Axis(index)));
        let prefixed = far().filter(|(own, _)| own.far.dimensions[0] == axis.name).map(|(own, _)| own.rows);
        coverage.axes.push(AxisCoverage {
            name: axis.name.to_owned(),
            judged: sizes().min().zip(sizes().max()).map(Into::into),
            last_rows_of: prefixed.max().filter(|&rows| Some(rows) > sizes().max()),
            serving: axis.most,
        });
    }
    for feature in &domain.features {
        let is_judged = |value: &String| passed.iter().any(|own| own.point.text(feature.name) == value);
        let (judged, not_judged) = feature.values.iter().map(|&value| value.to_owned()).partition(is_judged);
        coverage.features.push(FeatureCoverage { name: feature.name.to_owned(), judged, not_judged });
    }
    for &tensor in &plan.far_tensors {
        let sizes = far().flat_map(|(_, tensors)| tensors).filter(|(name, _)| *name == tensor);
        coverage.far.push(FarCoverage {
            tensor: tensor.to_owned(),
            elements: sizes.map(|&(_, elements)| elements).max(),
        });
    }
    let refusals = members.iter().filter_map(|(entry, own)| {
        let skip = skipped.iter().find(|skip| entry.is(&skip.name, &skip.backend))?;
        Some((own.case.label().to_owned(), skip.reason.clone()))
    });
    for (item, reason) in plan.refused.iter().cloned().chain(refusals) {
        coverage.excluded.entry(reason).or_default().push(item);
    }
    if let Some(candidate) = first.candidate {
        coverage.excluded.extend(candidate.kernel.unjudged().into_iter().map(|what| (what, Vec::new())));
        coverage.converted = candidate.kernel.converted();
    }
    coverage
}
