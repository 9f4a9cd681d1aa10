//! How fast the kernels ran.

mod chart;
mod standing;
mod table;
#[cfg(test)]
mod tests;

pub use standing::Roofs;

/// The timings of one benchmark run.
#[derive(Clone, Debug, Default)]
pub struct ThroughputReport {
    /// In the order in which they were measured.
    pub timings: Vec<Timing>,
    /// Why something was not measured, a sentence each.
    pub omissions: Vec<String>,
    /// Measured in the same run, if a CPU kernel was timed.
    pub cpu_roofs: Option<Roofs>,
}

/// Where a kernel ran.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Platform {
    /// `cpu`, `gpu`, `torch` or `candle`.
    pub backend: String,
    /// The processor and its instruction set, or the card.
    pub hardware: String,
    /// The size of the thread pool, on a CPU.
    pub threads: Option<usize>,
    /// Whether the host code had debug assertions, which slow the CPU kernels.
    pub debug_build: bool,
}

/// One case on one platform.
#[derive(Clone, Debug)]
pub struct Timing {
    /// The case's name, which starts with its area.
    pub case: String,
    /// Where it ran.
    pub platform: Platform,
    /// The type and the formulation in which a peer was fastest.
    pub form: Option<String>,
    /// The number of timed batches of calls.
    pub samples: usize,
    /// Seconds for a call: the first quartile, the median and the third quartile of the samples.
    pub quartiles: [f64; 3],
    /// The tokens in a call.
    pub tokens: f64,
    /// The least bytes that a call must move.
    pub bytes: f64,
    /// The floating-point operations that a call needs.
    pub flops: f64,
}

impl Timing {
    fn area(&self) -> &str {
        self.case.split_once('/').map_or(&self.case, |(area, _)| area)
    }

    fn seconds(&self) -> f64 {
        self.quartiles[1]
    }

    fn tokens_per_second(&self) -> f64 {
        self.tokens / self.seconds()
    }

    fn gigabytes_per_second(&self) -> f64 {
        self.bytes / self.seconds() / 1e9
    }

    fn gigaflops_per_second(&self) -> f64 {
        self.flops / self.seconds() / 1e9
    }
}

/// A positive value in plain decimals, with at least `digits` significant ones.
fn significant(value: f64, digits: i32) -> String {
    let whole_digits = if value.is_normal() { value.log10().floor() as i32 + 1 } else { digits };
    format!("{value:.*}", (digits - whole_digits).max(0) as usize)
}
