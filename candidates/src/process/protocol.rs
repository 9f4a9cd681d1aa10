//! The messages between the harness and a candidate's process. `docs/protocol.md` is their specification.

use std::collections::BTreeMap;
use std::path::PathBuf;

use dsconform_kernels::device::Card;
use dsconform_runtime::{Event, Settings};
use dsconform_tensor::Setting;
use serde::{Deserialize, Serialize};

use crate::{Device, Role, Site};

pub(super) const PROTOCOL: &str = "dsconform-protocol-1";
/// What precedes a reply. Anything else that the process prints is passed on to standard error.
pub(super) const MARKER: &str = "@dsconform ";

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub(super) enum Request<'a> {
    Open(&'a Opening),
    Run(&'a Description),
    Load(&'a Description),
    Time {
        calls: u64,
    },
    Launched {
        error: Option<String>,
        #[serde(flatten)]
        effects: Effects,
    },
    Emulate {
        settings: Settings,
    },
    Noted,
}

impl Request<'_> {
    /// How many times as long as one call it may take.
    pub fn timeout_factor(&self) -> u32 {
        match self {
            // A batch of several calls is one that should take a second or two.
            Self::Time { calls } => (*calls).min(4) as u32,
            _ => 1,
        }
    }
}

/// What a program can do beyond the first release of the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Ability {
    Graphs,
    #[serde(rename = "hollow")]
    ShapeOnly,
    Threads,
    DataFlow,
    Timing,
    #[serde(other)]
    Unknown,
}

/// What a launch did.
#[derive(Default, Serialize)]
pub(super) struct Effects {
    /// For each of its buffers.
    pub uses: Vec<Use>,
    /// Floating-point operations, counted for whole warps.
    pub operations: u64,
}

#[derive(Serialize)]
pub(super) struct Use {
    pub is_read: bool,
    pub bytes_written: u64,
}

#[derive(Clone, Serialize)]
pub(super) struct Opening {
    pub protocol: &'static str,
    pub op: &'static str,
    pub names: Vec<String>,
    pub device: Option<Device>,
    pub card: Card,
    pub gpu: GpuProperties,
    pub seed: u64,
    #[serde(skip)]
    pub is_timed: bool,
}

/// An emulated GPU, under the names of torch's device properties.
#[derive(Clone, Serialize)]
pub(super) struct GpuProperties {
    name: String,
    major: u32,
    minor: u32,
    multi_processor_count: u32,
    shared_memory_per_block_optin: u32,
    #[serde(rename = "L2_cache_size")]
    l2_cache_size: u32,
}

impl From<Card> for GpuProperties {
    fn from(card: Card) -> Self {
        Self {
            name: format!("NVIDIA {} (emulated)", card.to_string().to_uppercase()),
            major: card.architecture() / 10,
            minor: card.architecture() % 10,
            multi_processor_count: card.multiprocessors(),
            shared_memory_per_block_optin: card.shared_bytes_per_block(),
            l2_cache_size: card.datasheet().l2_bytes,
        }
    }
}

/// One call.
#[derive(Serialize)]
pub(super) struct Description {
    pub file: PathBuf,
    pub tensors: Vec<Placed>,
    pub settings: BTreeMap<String, Setting>,
    pub dimensions: BTreeMap<&'static str, usize>,
    #[serde(flatten)]
    pub turn: Turn,
}

/// A call's position in a run of calls.
#[derive(Serialize)]
pub(super) struct Turn {
    /// The call is not the first of its run.
    pub follows: bool,
    /// The first call is captured in a CUDA graph, and the others replay it.
    pub graph: bool,
    /// Each autotuner takes the configuration with this index, modulo its count. With `None` they tune.
    pub tuning: Option<u64>,
    /// The call is made like the timed calls before it, and its outputs keep what those wrote.
    pub timed: bool,
}

/// A tensor in the file of a call.
#[derive(Serialize)]
pub(super) struct Placed {
    /// For an output in place, the input whose storage it has.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub in_place_of: Option<String>,
    /// In bytes, what the address of its storage must be a multiple of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub alignment: Option<usize>,
    pub name: String,
    pub role: Role,
    pub dtype: String,
    pub shape: Vec<usize>,
    /// In elements.
    pub strides: Vec<usize>,
    /// Where its storage starts in the file, and its size there, in bytes.
    pub start: usize,
    pub bytes: usize,
    /// The offset of its first element within that storage, in bytes.
    pub offset: usize,
    pub first_page: usize,
    /// It is an output that starts with values which the kernel reads.
    pub in_place: bool,
    /// If it is shape-only, the start and the end of each range of its storage that holds data.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held: Option<Vec<[usize; 2]>>,
    /// As [`dsconform_tensor::Tensor::tail`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tail: Option<(usize, usize)>,
}

#[derive(Debug, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub(super) enum Reply {
    Ready {
        protocol: String,
        #[serde(default)]
        abilities: Vec<Ability>,
        #[serde(flatten)]
        site: Site,
    },
    Done(Done),
    Unsupported {
        message: String,
        #[serde(default)]
        fatal: bool,
    },
    Error {
        message: String,
        /// The process must be restarted.
        #[serde(default)]
        fatal: bool,
        tuning: Option<String>,
    },
    Launch(Box<LaunchRequest>),
    /// The process has an emulated GPU of its own, and is about to run a kernel on it.
    Emulating,
    Emulated {
        event: Event,
        /// As in [`LaunchRequest`].
        #[serde(default)]
        preparing: bool,
    },
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Done {
    pub seconds: Option<f64>,
    /// The seconds that it spent between the timed calls.
    pub untimed: f64,
    /// As [`crate::Ran::converted`].
    pub converted: Vec<String>,
    /// For each output that does not come from the launches, the reason.
    pub uncredited: BTreeMap<String, String>,
    /// The most configurations that one of its autotuners has, and those that ran, in words.
    pub tunings: usize,
    pub tuning: Option<String>,
}

/// A kernel that the process wants run on the emulator.
#[derive(Debug, Deserialize)]
pub(super) struct LaunchRequest {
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
    /// The launch belongs to `prepare`, so its counters are left out.
    #[serde(default)]
    pub preparing: bool,
    /// Holds the buffers that have no file of their own, one after another, and gets them back.
    pub file: PathBuf,
    pub buffers: Vec<Buffer>,
    pub args: Vec<LaunchArgument>,
}

#[derive(Debug, Deserialize)]
pub(super) struct Buffer {
    pub name: String,
    pub bytes: usize,
    /// A file that holds it from `start` on, and that is mapped in place of a copy.
    pub file: Option<PathBuf>,
    #[serde(default)]
    pub start: u64,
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
