//! Model configs, tensor names and weights.
//!
//! Internal to `dsconform`: this API may change in any release.
