//! A `ptx mutate`: what became of each module's mutants, and those that survived.

use itertools::Itertools;

use crate::section::Section;
use crate::table::{Cell, Table};
use crate::{Fate, MutantResult, MutantsReport};

const FATES: [Fate; 6] =
    [Fate::Judged, Fate::Sanitized, Fate::Crashed, Fate::Survived, Fate::Equivalent, Fate::Invalid];

fn module(mutant: &MutantResult) -> &str {
    mutant.id.split(':').next().unwrap_or_default()
}

pub(super) fn section(report: &MutantsReport) -> Section {
    let row = |name: Option<&str>| {
        let mutants = report.mutants.iter().filter(|mutant| name.is_none_or(|name| module(mutant) == name));
        let counts = FATES.map(|fate| Cell::count(mutants.clone().filter(|own| own.fate == fate).count()));
        [Cell::name(name.unwrap_or("all"))].into_iter().chain(counts).collect()
    };
    let headings = ["Module".to_owned()].into_iter().chain(FATES.map(|fate| format!("{fate:?}")));
    let rows = report.mutants.iter().map(module).unique().map(Some).chain([None]).map(row);
    let survivors = report.mutants.iter().filter(|mutant| mutant.fate == Fate::Survived).map(|mutant| {
        let MutantResult { id, entry, source, original, mutated, .. } = mutant;
        let effect = if mutant.changed_output { "within budget" } else { "same outputs" };
        format!("SURVIVED {id} in {entry}, from {source} ({effect})\n- {original}\n+ {mutated}")
    });
    let (caught, counted) = report.score();
    let percent = 100.0 * caught as f64 / counted.max(1) as f64;
    let summary = format!("{caught} of {counted} mutants caught, {percent:.1}% (seed {})", report.seed);
    Section {
        tables: vec![("Mutants by outcome".to_owned(), Table::new(headings, rows))],
        notes: survivors.collect(),
        ..Section::new("Mutants", report.verdict, summary)
    }
}
