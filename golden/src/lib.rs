//! Traces that upstream engines produced, and their readers.
//!
//! Internal to `dsconform`: this API may change in any release.

mod embedded;
mod merge;
mod trace;
mod trace_file;

pub use embedded::{Cast, Golden, KnownDivergence, StandIn};
pub use merge::merge_parts;
pub use trace::{Pass, TRACE_FORMAT, Trace};
pub use trace_file::{Stored, TraceFile};
