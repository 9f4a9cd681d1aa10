//! Why a kernel gave no result.

use dsconform_tensor::CallError;

/// Why a kernel gave no result. The variants lead to different verdicts.
#[derive(Debug, thiserror::Error)]
pub enum KernelError {
    /// The call is valid, but this kernel cannot do it: the case is skipped.
    #[error("unsupported: {0}")]
    Unsupported(String),
    /// The kernel ran and misbehaved, such as by an access out of bounds: the case fails.
    #[error("{0}")]
    Fault(String),
    /// The kernel could not be run at all, such as with stale PTX or no driver: there is no verdict.
    #[error("{0}")]
    Unavailable(String),
    /// The call breaks its operation's contract: there is no verdict.
    #[error(transparent)]
    Call(#[from] CallError),
}
