//! What the unit tests share.

use std::time::Duration;

use criterion::Criterion;
use tempfile::TempDir;

/// A criterion whose warm-up ends at once, since these tests' clocks are scripted.
pub fn criterion(home: &TempDir) -> Criterion {
    let instant = Duration::from_nanos(1);
    let criterion = Criterion::default().warm_up_time(instant).measurement_time(instant);
    criterion.output_directory(home.path()).sample_size(10).nresamples(1001)
}
