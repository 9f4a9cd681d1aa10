//! A `bench compare`: what regressed, what is undecided, and the rest.

use itertools::Itertools;

use crate::section::{Section, Test};
use crate::table::{Cell, Table};
use crate::text::{duration, growth};
use crate::{Change, ChangeOutcome, Comparison, charts};

pub(super) fn section(comparison: &Comparison) -> Section {
    let mut changes = Vec::from_iter(&comparison.changes);
    changes.sort_by_key(|change| change.outcome);
    let tally = changes.chunk_by(|a, b| a.outcome == b.outcome);
    let tally = Vec::from_iter(tally.map(|same| format!("{} {}", same.len(), same[0].outcome.name())));
    // Counts that held are most of the rows, and the least interesting.
    let (notable, rest): (Vec<&Change>, Vec<_>) = changes
        .iter()
        .partition(|change| change.outcome < ChangeOutcome::Added || change.figure == Change::SECONDS);
    let test = |change: &&Change| {
        let [old, new, ratio] = values(change);
        let growth = (!ratio.is_empty()).then(|| format!("from {old} to {new}: {ratio}"));
        let bounds = change.interval.map(|_| format!("between {}", bounds(change).replace(" to ", " and ")));
        let words = [Some(change.outcome.name().to_owned()), growth, bounds, change.reason.clone()];
        let name = format!("{} {}", change.name, change.figure);
        Test::new(&name, &change.backend, change.outcome.verdict(), &words.iter().flatten().join(", "))
    };
    let method = if comparison.paired { "interleaved" } else { "run separately" };
    let caption = format!("{} against {}, {method}", comparison.new, comparison.old);
    let tally = if tally.is_empty() { "nothing was compared".to_owned() } else { tally.join(", ") };
    let summary = format!("{tally} (threshold {})", growth(1.0 + comparison.threshold));
    Section {
        tables: Vec::from_iter((!notable.is_empty()).then(|| (caption, table(&notable)))),
        tests: changes.iter().map(test).collect(),
        lists_its_failures: true,
        notes: comparison.notes.clone(),
        charts: charts::changes(comparison).into_iter().collect(),
        appendices: vec![("Counts that held or are new".to_owned(), table(&rest))],
        ..Section::new("Comparison", comparison.verdict, summary)
    }
}

/// The old value, the new one and the growth, each empty if it is not known.
fn values(change: &Change) -> [String; 3] {
    let show = |value: f64| if change.is_time() { duration(value) } else { value.to_string() };
    let ratio = change.old.zip(change.new).map(|(old, new)| match old {
        0.0 if new > 0.0 => "from none".to_owned(),
        0.0 => growth(1.0),
        _ => growth(new / old),
    });
    [change.old.map(show), change.new.map(show), ratio].map(Option::unwrap_or_default)
}

fn bounds(change: &Change) -> String {
    change.interval.map(|bounds| bounds.map(growth).join(" to ")).unwrap_or_default()
}

fn table(changes: &[&Change]) -> Table {
    let value = |change: &Change, which: usize| Cell::count(&values(change)[which]);
    let outcome = |change: &Change| {
        let name = change.outcome.name();
        change.outcome.verdict().map_or(Cell::text(name), |verdict| Cell::Mark(verdict, name.to_owned()))
    };
    let table = Table::of(
        changes.iter().copied(),
        &[
            ("Outcome", &outcome),
            ("Benchmark", &|change| Cell::name(&change.name)),
            ("On", &|change| Cell::text(&change.backend)),
            ("Figure", &|change| Cell::text(change.figure.replace('_', " "))),
            ("Old", &|change| value(change, 0)),
            ("New", &|change| value(change, 1)),
            ("Change", &|change| value(change, 2)),
            ("Bounds", &|change| Cell::Number(bounds(change))),
            ("Reason", &|change| Cell::optional(change.reason.as_ref())),
        ],
    );
    table.without_empty_columns()
}
