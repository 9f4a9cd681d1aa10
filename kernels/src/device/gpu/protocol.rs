//! The requests that a CUDA context serves. They are plain data, so the context may be in another process.

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::device::{Address, Clock, Properties};

/// One piece of work. Bulk data travels beside it: an input of bytes, and an output of a known length.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Request {
    Describe,
    Allocate {
        bytes: usize,
        fill: u8,
    },
    Free(Address),
    /// Copies the input there.
    Upload(Address),
    /// Fills the output from there.
    Download(Address),
    /// Fills the output with an encoded tensor map.
    EncodeMap(TiledMap),
    /// Compiles the input, which is PTX.
    Load,
    Launch(Vec<KernelLaunch>),
    Time {
        launches: Vec<KernelLaunch>,
        clock: Clock,
        calls: u64,
    },
}

/// The arguments of `cuTensorMapEncodeTiled`, innermost dimension first.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct TiledMap {
    pub address: Address,
    /// The name of the elements' type.
    pub dtype: String,
    pub shape: Vec<u64>,
    /// In bytes, for all dimensions but the innermost.
    pub strides: Vec<u64>,
    pub box_shape: Vec<u32>,
    /// 0, 32, 64 or 128 bytes.
    pub swizzle: u32,
}

/// A launch of a kernel in a loaded module.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct KernelLaunch {
    /// From [`Reply::Loaded`].
    pub module: usize,
    pub entry: String,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub cluster: Option<[u32; 3]>,
    pub shared_bytes: u32,
    pub arguments: Vec<u8>,
    /// Where each parameter's value lies in `arguments`.
    pub parameters: Vec<Range<usize>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Reply {
    Done,
    Described(Description),
    Allocated(Address),
    Loaded(usize),
    Timed(Duration),
}

/// A GPU's name, driver and limits.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Description {
    pub name: String,
    /// Such as `CUDA 12.4`.
    pub cuda_version: String,
    /// Ten times the major number, plus the minor one.
    pub compute_capability: u32,
    pub properties: Properties,
    /// As NVML spells it.
    pub bus_id: Option<String>,
}

/// Why a request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Cause {
    /// A kernel, or its launch, is wrong.
    Fault,
    OutOfMemory,
    /// No reply came in time.
    Timeout,
    Other,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Failure {
    pub cause: Cause,
    pub message: String,
    /// Whether the context is dead, and its buffers are gone.
    pub is_fatal: bool,
}

impl Failure {
    pub fn new(cause: Cause, message: impl Into<String>) -> Self {
        Self { cause, message: message.into(), is_fatal: false }
    }

    pub fn fatal(cause: Cause, message: impl Into<String>) -> Self {
        Self { is_fatal: true, ..Self::new(cause, message) }
    }
}

/// A CUDA context, in this process or another.
pub(super) trait Context: Send {
    /// Returns once the work is done. A context in another process gives up after `timeout`.
    fn perform(
        &mut self,
        request: &Request,
        input: &[u8],
        output: &mut [u8],
        timeout: Duration,
    ) -> Result<Reply, Failure>;
}
