//! A `check` report as text: failures first, then a table of areas against backends.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use crate::text::leading;
use crate::{Breach, CaseResult, CheckReport, Distance, Verdict, distinct};

/// Failures beyond this many get one line each.
const FAILURES_IN_FULL: usize = 5;
/// And those beyond this many are only counted.
const FAILURES_NAMED: usize = 25;
const CELL_WIDTH: usize = 20;

impl Display for CaseResult {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} on {}", self.verdict, self.name, self.backend)?;
        self.details().lines().try_for_each(|line| write!(f, "\n    {line}"))
    }
}

impl Display for Distance {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { op, backends: [first, second], cases, elements, equal_elements, .. } = self;
        write!(f, "{op}, {first} against {second}: {equal_elements} of {elements} elements ")?;
        write!(f, "in {cases} cases have the same bits")?;
        self.worst_case.iter().try_for_each(|case| {
            write!(f, "; rows differ by up to {:.1e}, in {case}", self.relative_difference)
        })
    }
}

impl Display for CheckReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let troubled: Vec<_> = self.cases.iter().filter(|case| case.verdict != Verdict::Pass).collect();
        for (index, case) in troubled.iter().enumerate() {
            match index {
                _ if index < FAILURES_IN_FULL || case.was_studied() => writeln!(f, "{case}")?,
                ..FAILURES_NAMED => writeln!(f, "{} {} on {}", case.verdict, case.name, case.backend)?,
                _ => {}
            }
        }
        let unnamed = troubled.iter().skip(FAILURES_NAMED).filter(|case| !case.was_studied()).count();
        if unnamed > 0 {
            writeln!(f, "and {unnamed} more, which --json and --report list")?;
        }
        if !troubled.is_empty() {
            writeln!(f)?;
        }
        self.table(f)?;
        self.distances.iter().try_for_each(|distance| writeln!(f, "{distance}"))?;
        self.notes(f)?;
        write!(f, "{}: {}", self.verdict, self.tally())
    }
}

impl CaseResult {
    /// Why it did not pass, and how to see that again.
    pub(crate) fn details(&self) -> String {
        let details = [
            self.shape
                .as_ref()
                .filter(|_| self.verdict != Verdict::Pass)
                .map(|shape| format!("shape: {shape}")),
            self.message.clone(),
            self.breach.as_ref().map(Breach::to_string),
            Some(self.explanation.to_string()),
            self.replay.as_ref().map(|command| format!("replay: {command}")),
        ];
        Vec::from_iter(details.iter().flatten().flat_map(|detail| detail.lines())).join("\n")
    }

    fn was_studied(&self) -> bool {
        self.saved.is_some() || !self.explanation.to_string().is_empty()
    }
}

fn area(case: &CaseResult) -> &str {
    leading(&case.name, 1)
}

impl CheckReport {
    pub(crate) fn tally(&self) -> String {
        let count = |verdict| self.cases.iter().filter(|case| case.verdict == verdict).count();
        let passed = count(Verdict::Pass);
        let failed = count(Verdict::Fail);
        let skipped = self.skipped.len();
        let undecided = match count(Verdict::Inconclusive) {
            0 => String::new(),
            undecided => format!("{undecided} inconclusive, "),
        };
        format!("{passed} passed, {failed} failed, {undecided}{skipped} skipped (seed {})", self.seed)
    }

    fn table(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if self.cases.is_empty() {
            return Ok(());
        }
        let backends = distinct(self.cases.iter().map(|case| case.backend.as_str()));
        let mut row = |label: &str, cells: Vec<String>| {
            let cells: String = cells.iter().map(|cell| format!("{cell:CELL_WIDTH$}")).collect();
            writeln!(f, "{label:12}{}", cells.trim_end())
        };
        row("area", backends.iter().map(|&backend| backend.to_owned()).collect())?;
        for name in distinct(self.cases.iter().map(area)) {
            let cell = |backend: &&str| self.cell(name, backend).map_or("-".to_owned(), |(_, text)| text);
            row(name, backends.iter().map(cell).collect())?;
        }
        writeln!(f, "\nEach cell: cases passed, and the largest share of an error budget that any used.")
    }

    /// An area on a backend, if it has a case there.
    pub(crate) fn cell(&self, name: &str, backend: &str) -> Option<(Verdict, String)> {
        let cases: Vec<_> =
            self.cases.iter().filter(|case| area(case) == name && case.backend == backend).collect();
        let passed = cases.iter().filter(|case| case.verdict == Verdict::Pass).count();
        let sound = cases.iter().filter(|case| !case.expected_failure);
        let used = sound.filter_map(|case| Some(case.measure?.budget_used)).fold(0.0, f64::max);
        let verdict = cases.iter().map(|case| case.verdict).max()?;
        let share = format!("{passed}/{}", cases.len());
        let text = match verdict {
            Verdict::Pass => format!("pass {share:>7} {:3.0}%", 100.0 * used),
            Verdict::Fail => format!("FAIL {share:>7}"),
            Verdict::Inconclusive => format!("?    {share:>7}"),
        };
        Some((verdict, text))
    }

    fn notes(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for case in self.cases.iter().filter(|case| case.expected_failure) {
            writeln!(
                f,
                "Known: {} on {}: {}",
                case.name,
                case.backend,
                case.message.as_deref().unwrap_or_default()
            )?;
        }
        let mut skipped: BTreeMap<_, Vec<&str>> = BTreeMap::new();
        for case in &self.skipped {
            skipped.entry((&case.backend, &case.reason)).or_default().push(&case.name);
        }
        for ((backend, reason), names) in skipped {
            let more = if names.len() > 1 { format!(" and {} more", names.len() - 1) } else { String::new() };
            writeln!(f, "Skipped on {backend}: {}{more}: {reason}", names[0])?;
        }
        let (candidates, built_in): (Vec<_>, Vec<_>) =
            self.coverage.iter().partition(|own| own.is_candidate());
        candidates.iter().try_for_each(|coverage| writeln!(f, "{coverage}"))?;
        let short = built_in.iter().filter(|own| !own.shortfalls().is_empty()).count();
        match built_in[..] {
            [] => {}
            [only] => writeln!(f, "{only}")?,
            _ => writeln!(
                f,
                "Of {} built-in kernels, {short} were not judged at every serving size. --json and --report list each one's domain.",
                built_in.len()
            )?,
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "Note: {note}"))?;
        self.problems.iter().try_for_each(|problem| writeln!(f, "Problem: {problem}"))
    }
}
