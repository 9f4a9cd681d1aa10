//! Merges several runs into one, as when a commit was measured in parts.

use dsconform_reports::BenchReport;

/// Of two results for the same benchmark the later counts. Timings on different machines are all kept.
pub fn combined(runs: impl IntoIterator<Item = BenchReport>) -> Option<BenchReport> {
    runs.into_iter().reduce(|mut earlier, mut later| {
        let is_refused = |name: &str, backend: &str| {
            later.untimed.iter().any(|own| own.name == name && own.backend == backend)
        };
        let has_result = |name: &str, backend: &str| {
            is_refused(name, backend)
                || later.counters.iter().any(|own| own.name == name && own.backend() == backend)
                || later.estimates.iter().any(|own| own.name == name && own.backend() == backend)
                || later.timings.iter().any(|own| own.name == name && own.platform.backend == backend)
        };
        earlier.timings.retain(|old| {
            let is_retimed =
                later.timings.iter().any(|own| own.name == old.name && own.platform == old.platform);
            !is_retimed && !is_refused(&old.name, &old.platform.backend)
        });
        earlier.counters.retain(|old| !has_result(&old.name, old.backend()));
        earlier.estimates.retain(|old| !has_result(&old.name, old.backend()));
        earlier.untimed.retain(|old| !has_result(&old.name, &old.backend));
        earlier.code.retain(|old| {
            later.code.iter().all(|own| (&own.entry, &own.target) != (&old.entry, &old.target))
        });
        later.timings.splice(..0, earlier.timings);
        later.counters.splice(..0, earlier.counters);
        later.estimates.splice(..0, earlier.estimates);
        later.code.splice(..0, earlier.code);
        earlier.untimed.into_iter().for_each(|untimed| later.add_untimed(untimed));
        later
    })
}
