//! Errors that are only a message. The caller adds the name of the file.

/// Why a file cannot be read, without its name.
pub(crate) type Cause = Box<dyn std::error::Error>;

/// Returns a formatted message as the error.
macro_rules! bail {
    ($($message:tt)+) => { return Err(format!($($message)+).into()) };
}

/// Returns a formatted message as the error, unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            $crate::cause::bail!($($message)+);
        }
    };
}
pub(crate) use {bail, ensure};
