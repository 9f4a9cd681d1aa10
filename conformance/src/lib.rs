//! Cases, the judge and the laws.
//!
//! Internal to `dsconform`: this API may change in any release.
