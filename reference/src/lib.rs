//! Each DeepSeek block in float64.
//!
//! Internal to `dsconform`: this API may change in any release.
