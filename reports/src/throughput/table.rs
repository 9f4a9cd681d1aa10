//! Timings as CSV.

use super::{ThroughputReport, Timing, significant};

const FORMAT: &str = "dsconform-throughput-1";

type Column = (&'static str, fn(&Timing) -> String);

const COLUMNS: [Column; 15] = [
    ("format", |_| FORMAT.to_owned()),
    ("area", |timing| text(timing.area())),
    ("case", |timing| text(&timing.case)),
    ("backend", |timing| text(&timing.platform.backend)),
    ("hardware", |timing| text(&timing.platform.hardware)),
    ("threads", |timing| timing.platform.threads.map(|threads| threads.to_string()).unwrap_or_default()),
    ("build", |timing| if timing.platform.debug_build { "debug" } else { "release" }.to_owned()),
    ("samples", |timing| timing.samples.to_string()),
    ("time_us", |timing| number(timing.seconds() * 1e6)),
    ("time_q1_us", |timing| number(timing.quartiles[0] * 1e6)),
    ("time_q3_us", |timing| number(timing.quartiles[2] * 1e6)),
    ("tokens_per_s", |timing| number(timing.tokens_per_second())),
    ("gb_per_s", |timing| number(timing.gigabytes_per_second())),
    ("gflop_per_s", |timing| number(timing.gigaflops_per_second())),
    ("form", |timing| timing.form.as_deref().map(text).unwrap_or_default()),
];

impl ThroughputReport {
    /// A header, and a row for each timing.
    pub fn to_csv(&self) -> Vec<u8> {
        const INFALLIBLE: &str = "rows of one length can be written to memory";
        let mut writer = csv::Writer::from_writer(Vec::new());
        let names = COLUMNS.map(|(name, _)| name).into_iter().chain(["roofline_share", "speedup"]);
        writer.write_record(names).expect(INFALLIBLE);
        for timing in &self.timings {
            let ratios = [self.roofline_share(timing), self.speedup(timing)]
                .map(|ratio| ratio.map(number).unwrap_or_default());
            writer
                .write_record(COLUMNS.map(|(_, cell)| cell(timing)).into_iter().chain(ratios))
                .expect(INFALLIBLE);
        }
        writer.into_inner().expect(INFALLIBLE)
    }
}

fn number(value: f64) -> String {
    significant(value, 5)
}

/// A leading apostrophe keeps a spreadsheet from reading the cell as a formula.
fn text(cell: &str) -> String {
    let is_formula = cell.starts_with(['\t', '\r']) || cell.trim_start().starts_with(['=', '+', '-', '@']);
    if is_formula { format!("'{cell}") } else { cell.to_owned() }
}
