//! Equal runs at the same time.

use std::cell::Cell;
use std::ops::ControlFlow;
use std::time::Duration;

use dsconform::Verdict;
use dsconform_validate::{Event, Job, Prompt, ValidateOptions, record, validate};

use crate::recorded;

/// Each job runs to its end, and cleans up, while an equal one is halfway.
#[test]
fn equal_runs_neither_share_nor_remove_each_others_state() {
    let folder = recorded();
    let path = |name: &str| folder.path().join(name);
    let model = path("model").display().to_string();
    let recording =
        |job: &Job| record(&model, &Prompt::Ids(vec![3, 1, 4]), 0, &path("trace"), job).map(drop).unwrap();
    let validating = |job: &Job| {
        let report = validate(&model, &path("golden"), &ValidateOptions::default(), job).unwrap();
        assert_eq!(report.verdict, Verdict::Pass, "{report}");
    };
    for run in [&recording as &dyn Fn(&Job), &validating] {
        let job = |observer| Job { observer, state_folder: path("state"), save_every: Duration::ZERO };
        let overtaken = Cell::new(false);
        let from_the_start = |event| {
            assert!(!matches!(event, Event::Resumed(_)));
            ControlFlow::Continue(())
        };
        let second = job(&from_the_start);
        let overtake = |event| {
            if matches!(event, Event::Step(3, _)) && !overtaken.replace(true) {
                run(&second);
            }
            ControlFlow::Continue(())
        };
        run(&Job { observer: &overtake, state_folder: path("state"), save_every: Duration::ZERO });
        assert!(overtaken.get());
        assert_eq!(path("state").read_dir().unwrap().count(), 0);
    }
}
