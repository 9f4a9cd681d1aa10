//! JUnit XML. A failure is a `failure`, and what reached no verdict an `error`.

use std::time::Duration;

use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};

use crate::Verdict;
use crate::section::{Section, Test};
use crate::text::one_line;

pub(crate) fn junit(sections: &[Section]) -> String {
    let mut report = Report::new("dsconform");
    report.add_test_suites(sections.iter().filter(|section| section.verdict.is_some()).map(suite));
    report.time = report.test_suites.iter().filter_map(|suite| suite.time).reduce(Duration::saturating_add);
    report.to_string().expect("writing to memory cannot fail")
}

fn time(seconds: Option<f64>) -> Option<Duration> {
    Duration::try_from_secs_f64(seconds?).ok()
}

fn suite(section: &Section) -> TestSuite {
    let mut suite = TestSuite::new(one_line(&section.title));
    suite.add_test_cases(section.tests.iter().map(case));
    // CI goes by the cases, so a verdict or a time that none of them accounts for needs one of its own.
    let is_worse = section.tests.iter().filter_map(|test| test.verdict).max() < section.verdict;
    if is_worse || section.seconds.is_some() {
        let detail = [std::slice::from_ref(&section.summary), &section.notes].concat().join("\n");
        let whole = Test::new("the run as a whole", "run", section.verdict, &detail);
        suite.add_test_case(case(&Test { seconds: section.seconds, ..whole }));
    }
    suite.time = suite.test_cases.iter().filter_map(|case| case.time).reduce(Duration::saturating_add);
    suite
}

fn case(Test { name, group, verdict, detail, seconds, .. }: &Test) -> TestCase {
    let mut status = match verdict {
        None => TestCaseStatus::skipped(),
        Some(Verdict::Pass) => TestCaseStatus::success(),
        Some(Verdict::Inconclusive) => TestCaseStatus::non_success(NonSuccessKind::Error),
        Some(Verdict::Fail) => TestCaseStatus::non_success(NonSuccessKind::Failure),
    };
    status.set_message(detail.lines().next().unwrap_or_default()).set_description(detail);
    let mut case = TestCase::new(name, status);
    case.set_classname(group);
    case.time = time(*seconds);
    case
}
