//! Why a call fails, as the program is told.

use std::ffi::CStr;

/// A `CUresult` or a `cudaError_t`. The two agree on all of those below.
pub type Code = i32;

pub const INVALID_VALUE: Code = 1;
pub const OUT_OF_MEMORY: Code = 2;
pub const INVALID_DEVICE: Code = 101;
pub const INVALID_HANDLE: Code = 400;
pub const ILLEGAL_STATE: Code = 401;
pub const NOT_FOUND: Code = 500;
pub const ALREADY_REGISTERED: Code = 712;
pub const LAUNCH_FAILED: Code = 719;
pub const NOT_SUPPORTED: Code = 801;
pub const CAPTURE_UNSUPPORTED: Code = 900;
pub const CAPTURE_INVALIDATED: Code = 901;

/// The name in the runtime, the name in the driver, and the meaning.
pub fn describe(code: Code) -> [&'static CStr; 3] {
    match code {
        0 => [c"cudaSuccess", c"CUDA_SUCCESS", c"no error"],
        INVALID_VALUE => [c"cudaErrorInvalidValue", c"CUDA_ERROR_INVALID_VALUE", c"invalid argument"],
        OUT_OF_MEMORY => [c"cudaErrorMemoryAllocation", c"CUDA_ERROR_OUT_OF_MEMORY", c"out of memory"],
        INVALID_DEVICE => {
            [c"cudaErrorInvalidDevice", c"CUDA_ERROR_INVALID_DEVICE", c"invalid device ordinal"]
        }
        INVALID_HANDLE => {
            [c"cudaErrorInvalidResourceHandle", c"CUDA_ERROR_INVALID_HANDLE", c"invalid resource handle"]
        }
        ILLEGAL_STATE => {
            [c"cudaErrorIllegalState", c"CUDA_ERROR_ILLEGAL_STATE", c"the stream is in the wrong state"]
        }
        NOT_FOUND => [c"cudaErrorSymbolNotFound", c"CUDA_ERROR_NOT_FOUND", c"named symbol not found"],
        ALREADY_REGISTERED => [
            c"cudaErrorHostMemoryAlreadyRegistered",
            c"CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED",
            c"the memory is already registered",
        ],
        LAUNCH_FAILED => [c"cudaErrorLaunchFailure", c"CUDA_ERROR_LAUNCH_FAILED", c"the kernel faulted"],
        NOT_SUPPORTED => {
            [c"cudaErrorNotSupported", c"CUDA_ERROR_NOT_SUPPORTED", c"the emulated GPU lacks this"]
        }
        CAPTURE_UNSUPPORTED => [
            c"cudaErrorStreamCaptureUnsupported",
            c"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED",
            c"operation not permitted when stream is capturing",
        ],
        CAPTURE_INVALIDATED => [
            c"cudaErrorStreamCaptureInvalidated",
            c"CUDA_ERROR_STREAM_CAPTURE_INVALIDATED",
            c"an earlier error ended the capture",
        ],
        _ => [c"cudaErrorUnknown", c"CUDA_ERROR_UNKNOWN", c"unknown error"],
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Error {
    /// What a GPU would answer too.
    Status(Code),
    /// A GPU could do this, and we cannot.
    Gap(String),
}

pub type Result<T = ()> = std::result::Result<T, Error>;

impl From<Code> for Error {
    fn from(code: Code) -> Self {
        Self::Status(code)
    }
}

pub fn require(holds: bool, code: Code) -> Result {
    if holds { Ok(()) } else { Err(code.into()) }
}
