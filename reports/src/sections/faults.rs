//! A `faults`: the scorecard.

use super::{Section, Test};
use crate::faults::margin;
use crate::table::{Cell, Table};
use crate::{FaultResult, FaultsReport, charts};

pub(super) fn section(report: &FaultsReport) -> Section {
    let dtypes = report.dtypes();
    let scores = report.scores();
    let row = |(rule, counts): &(&str, Vec<usize>)| {
        [Cell::text(rule)].into_iter().chain(counts.iter().map(Cell::count)).collect()
    };
    let scorecard = Table {
        headings: ["Rule"].iter().chain(&dtypes).map(|&heading| heading.to_owned()).collect(),
        rows: scores.iter().map(row).collect(),
    };
    let catch = |fault: &FaultResult| fault.required_trial().and_then(|trial| trial.catch.clone());
    let each = Table::of(
        &report.faults,
        &[
            ("Fault", &|fault| Cell::name(&fault.id)),
            ("Result", &|fault| {
                Cell::Mark(fault.verdict(), if fault.caught { "caught" } else { "survived" }.into())
            }),
            ("Type", &|fault| Cell::text(&fault.dtype)),
            ("Margin", &|fault| Cell::Number(margin(catch(fault).as_ref()))),
            ("Caught by", &|fault| Cell::Name(catch(fault).map(|catch| catch.case).unwrap_or_default())),
        ],
    );
    let test = |fault: &FaultResult| {
        let detail = format!("No case catches it in {}. {}", fault.dtype, fault.summary);
        Test::new(&fault.id, &fault.op, fault.verdict(), &detail)
    };
    Section {
        title: "Faults".to_owned(),
        summary: report.tally(),
        tables: vec![("Faults caught by each rule".to_owned(), scorecard)],
        tests: report.faults.iter().map(test).collect(),
        charts: charts::scorecard(&dtypes, &scores, report.faults.len()).into_iter().collect(),
        appendices: vec![("Every fault".to_owned(), each)],
        ..Section::default()
    }
}
