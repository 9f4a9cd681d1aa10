//! How far a sound quantiser may stray that searches for its scales, or that moves weights to make up for earlier errors.
//!
//! No single value of such a copy is bounded. Its errors are compared, in sums, with those that its format typically causes.

use crate::formats::QUANTIZER_ARITHMETIC;

/// How many times its `typical` relative error a matrix may have. GPTQ trades the weights' error for the outputs', and an
/// importance matrix trades one column's for another's. The coarsest formats have no room for that.
pub(crate) fn error_margin(typical: f64) -> f64 {
    (0.35 / typical).clamp(1.25, 2.5)
}

/// How far the size of a copy with this relative `error` may be from the original's, beyond what least squares takes away.
/// ggml enlarges some IQ types by up to 3%, and clipping shrinks.
pub(crate) fn gain_slack(error: f64) -> f64 {
    QUANTIZER_ARITHMETIC + (2.0 * error * error).min(0.04)
}
