//! The messages between the harness and a candidate's process. `docs/protocol.md` is their specification.

use std::collections::BTreeMap;
use std::path::PathBuf;

use dsconform_kernels::device::Card;
use dsconform_tensor::Setting;
use serde::{Deserialize, Serialize};

use crate::{Device, Role, Site};

pub(super) const PROTOCOL: &str = "dsconform-protocol-1";
/// What precedes a reply. Anything else that the process prints is its own affair.
pub(super) const MARKER: &str = "@dsconform ";

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub(super) enum Request<'a> {
    Open(&'a Opening),
    Run(&'a Description),
    Load(&'a Description),
    Time { calls: u64 },
    Launched { error: Option<String> },
}

#[derive(Serialize)]
pub(super) struct Opening {
    pub protocol: &'static str,
    pub op: &'static str,
    pub names: Vec<String>,
    pub device: Option<Device>,
    pub card: Card,
    pub seed: u64,
}

/// One call.
#[derive(Serialize)]
pub(super) struct Description {
    pub file: PathBuf,
    pub tensors: Vec<Placed>,
    pub settings: BTreeMap<String, Setting>,
    pub dimensions: BTreeMap<&'static str, usize>,
}

/// A tensor in the file of a call.
#[derive(Serialize)]
pub(super) struct Placed {
    pub name: String,
    pub role: Role,
    pub dtype: String,
    pub shape: Vec<usize>,
    /// In elements.
    pub strides: Vec<usize>,
    /// Where its storage starts in the file, and its size there, in bytes.
    pub start: usize,
    pub bytes: usize,
    /// Of its first element within that storage, in bytes.
    pub offset: usize,
    pub first_page: usize,
}

#[derive(Debug, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub(super) enum Reply {
    Ready {
        protocol: String,
        #[serde(flatten)]
        site: Site,
    },
    Done {
        seconds: Option<f64>,
    },
    Unsupported {
        message: String,
    },
    Error {
        message: String,
        /// The process is of no more use.
        #[serde(default)]
        fatal: bool,
    },
    Launch(Box<LaunchOrder>),
}

/// A kernel that the process wants run on the emulator.
#[derive(Debug, Deserialize)]
pub(super) struct LaunchOrder {
    pub ptx: PathBuf,
    pub entry: String,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub cluster: Option<[u32; 3]>,
    #[serde(default)]
    pub shared_bytes: u32,
    /// As [`dsconform_emulator::Options::replicates_values`].
    #[serde(default)]
    pub replicates_values: bool,
    /// It is part of the preparation, and so is not counted.
    #[serde(default)]
    pub preparing: bool,
    /// Holds the buffers, one after another, and gets them back.
    pub file: PathBuf,
    pub buffers: Vec<Buffer>,
    pub args: Vec<LaunchArgument>,
}

#[derive(Debug, Deserialize)]
pub(super) struct Buffer {
    pub name: String,
    pub bytes: usize,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum LaunchArgument {
    Pointer(Pointer),
    /// A scalar or a structure, little-endian.
    Bytes(Vec<u8>),
    TensorMap {
        base: Pointer,
        dtype: String,
        shape: Vec<usize>,
        /// In bytes, for all axes but the last.
        strides: Vec<usize>,
        r#box: Vec<usize>,
        swizzle: u32,
    },
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub(super) struct Pointer {
    /// An index into the buffers.
    pub buffer: usize,
    /// In bytes. It is negative for the start of a pool of far pages.
    pub offset: i64,
}
