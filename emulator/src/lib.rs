//! Runs PTX on the CPU.
//!
//! Internal to `dsconform`: this API may change in any release.
