//! The record of one benchmark's estimated time.

use serde::{Deserialize, Serialize};

use crate::Work;

/// What the time model says of a benchmark's launches. It is no measurement, and does not depend on the host.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CaseEstimate {
    /// The case.
    pub name: String,
    /// Whether the kernels are a user's.
    #[serde(default, rename = "candidate", skip_serializing_if = "std::ops::Not::not")]
    pub is_candidate: bool,
    /// What it does.
    #[serde(flatten)]
    pub work: Work,
    /// The GPU that the estimate is for.
    pub card: String,
    /// The kernels that it launches.
    pub entries: Vec<String>,
    /// Of all of those in a row.
    pub seconds: f64,
    /// What their distinct bytes or their tensor-core work take at the card's peaks.
    pub lower_bound_seconds: f64,
    /// The resource that limits the longest launch. The fields below are of that launch too.
    pub limit: String,
    /// The source lines that load it most.
    pub lines: Vec<EstimatedLine>,
    /// Of a thread, if ptxas has counted them.
    pub registers: Option<u32>,
    /// How many blocks an SM holds at once.
    pub resident_blocks: u32,
    /// The grid, in units of what the GPU holds at once.
    pub waves: f64,
}

/// A source line's part in the limit of a launch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EstimatedLine {
    /// The file and the line.
    pub line: String,
    /// From 0 to 1.
    pub share: f64,
}

impl CaseEstimate {
    /// The backend that selects it.
    pub fn backend(&self) -> &'static str {
        if self.is_candidate { "candidate" } else { "emulator" }
    }
}
