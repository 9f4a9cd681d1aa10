//! Margins for a standard deviation that is only estimated.

/// A row may lie this many times as far from exact as the replicas do.
pub const ROW_SIGMAS: f64 = 6.0;

/// The multiple of an estimated σ that is as rarely exceeded as `sigmas` of the true one: Student's `t`.
/// For 6σ it is 6.0 with many degrees of freedom, and 12.1 with 16.
pub fn student(sigmas: f64, freedom: f64) -> f64 {
    (freedom * (sigmas * sigmas * (freedom - 1.5) / (freedom - 1.0).powi(2)).exp_m1()).sqrt()
}
