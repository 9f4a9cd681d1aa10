//! Throughput of the kernels.
//!
//! Internal to `dsconform`: this API may change in any release.
