//! Traces that upstream engines produced, and their readers.
//!
//! Internal to `dsconform`: this API may change in any release.
