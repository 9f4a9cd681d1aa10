//! JUnit XML. A failure is a `failure`, and what reached no verdict an `error`.

use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};

use crate::Verdict;
use crate::section::Section;
use crate::text::{one_line, printable};

pub(crate) fn junit(sections: &[Section]) -> String {
    let mut report = Report::new("dsconform");
    report.add_test_suites(sections.iter().filter(|section| section.verdict.is_some()).map(suite));
    report.to_string().expect("writing to memory cannot fail")
}

fn suite(section: &Section) -> TestSuite {
    let mut suite = TestSuite::new(one_line(&section.title));
    suite.add_test_cases(
        section.tests.iter().map(|test| case(&test.name, &test.group, test.verdict, &test.detail)),
    );
    // CI goes by the cases, so a verdict that none of them accounts for needs one of its own.
    if section.tests.iter().filter_map(|test| test.verdict).max() < section.verdict {
        let detail = printable(&[std::slice::from_ref(&section.summary), &section.notes].concat().join("\n"));
        suite.add_test_case(case("the run as a whole", "run", section.verdict, &detail));
    }
    suite
}

fn case(name: &str, group: &str, verdict: Option<Verdict>, detail: &str) -> TestCase {
    let mut status = match verdict {
        None => TestCaseStatus::skipped(),
        Some(Verdict::Pass) => TestCaseStatus::success(),
        Some(Verdict::Inconclusive) => TestCaseStatus::non_success(NonSuccessKind::Error),
        Some(Verdict::Fail) => TestCaseStatus::non_success(NonSuccessKind::Failure),
    };
    status.set_message(detail.lines().next().unwrap_or_default()).set_description(detail);
    let mut case = TestCase::new(name, status);
    case.set_classname(group);
    case
}
