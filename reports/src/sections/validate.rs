//! A `validate`: the first divergence, and the error by layer.

use super::{Section, Test};
use crate::table::{Cell, Table};
use crate::text::budget_share;
use crate::{StageResult, ValidateReport, Verdict, charts};

pub(super) fn section(report: &ValidateReport) -> Section {
    let test = |stage: &StageResult| {
        let is_first = report.first_divergence.as_ref() == Some(&stage.name);
        let explanation = is_first.then(|| report.explanation.to_string());
        let lines = [stage.breach.as_ref().map(ToString::to_string), stage.message.clone(), explanation];
        let detail = Vec::from_iter(lines.into_iter().flatten()).join("\n");
        Test {
            heat_map: stage.breach.as_ref().and_then(|breach| breach.heat_map.clone()),
            ..Test::new(&stage.name, &report.checkpoint, stage.verdict, &detail)
        }
    };
    let skipped =
        report.skipped.iter().map(|stage| Test::new(&stage.name, &report.checkpoint, None, &stage.reason));
    let stages = Table::of(
        &report.stages,
        &[
            ("Stage", &|stage| Cell::name(&stage.name)),
            ("Verdict", &|stage| Cell::verdict(stage.verdict)),
            ("Budget used", &|stage| Cell::shown(stage.measure.budget_used, budget_share)),
            ("Relative error", &|stage| {
                Cell::shown(stage.measure.relative_error, |error| format!("{error:.1e}"))
            }),
        ],
    );
    let unjudged = Table::of(
        &report.skipped,
        &[("Tensor", &|stage| Cell::name(&stage.name)), ("Reason", &|stage| Cell::text(&stage.reason))],
    );
    let passed = report.stages.iter().filter(|stage| stage.verdict == Verdict::Pass).count();
    let first = report.first_divergence.iter().map(|stage| format!("first divergence at {stage}; "));
    Section {
        title: format!("Validation of {}", report.checkpoint),
        summary: format!(
            "{}{passed} of {} stages are within budget",
            String::from_iter(first),
            report.stages.len()
        ),
        tests: report.stages.iter().map(test).chain(skipped).collect(),
        notes: [report.heading()].into_iter().chain(report.remarks()).collect(),
        charts: charts::error_by_layer(&report.stages),
        appendices: vec![("Every stage".to_owned(), stages), ("Skipped".to_owned(), unjudged)],
        ..Section::default()
    }
}
