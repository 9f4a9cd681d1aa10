//! Traces that upstream engines produced, and their readers.
//!
//! Internal to `dsconform`: this API may change in any release.

mod embedded;
mod trace;

pub use embedded::{Golden, StandIn};
pub use trace::{Pass, TRACE_FORMAT, Trace};
