//! What the kinds of candidate have in common.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use dsconform_estimate::Estimate;
use dsconform_kernels::KernelError;
use dsconform_kernels::device::{Card, Clock, Counters, Hazards, Waiver};
use dsconform_tensor::{Call, DType};
use serde::{Deserialize, Serialize};

use crate::Tunings;
use crate::conventions::Placement;
use crate::formula::Scope;

/// Where a candidate's kernels run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Device {
    /// The CPU.
    Cpu,
    /// The first GPU.
    Gpu,
    /// The PTX emulator.
    Emulator,
}

impl FromStr for Device {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        serde_json::from_value(text.to_ascii_lowercase().into())
            .map_err(|_| format!("there is no device `{text}`; the devices are cpu, gpu and emulator"))
    }
}

impl std::fmt::Display for Device {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.pad(["cpu", "gpu", "emulator"][*self as usize])
    }
}

/// How a candidate's kernels are run.
#[derive(Clone, Copy, Debug, Default)]
pub struct Conditions {
    /// Overrides the `card` of the manifest.
    pub card: Option<Card>,
    /// Seeds the emulator's warp order.
    pub seed: u64,
    /// Whether some calls will be timed, and not only judged.
    pub is_timed: bool,
}

/// Where a candidate turned out to run.
#[derive(Clone, Debug, Deserialize)]
pub struct Site {
    /// The kind of device.
    pub device: Device,
    /// The GPU, real or emulated, if it runs on one.
    pub hardware: Option<String>,
    /// Its software, such as `torch 2.14.0`.
    pub software: Option<String>,
    /// On a CPU, the threads that it uses.
    pub threads: Option<usize>,
}

/// One kernel's run on the emulator.
#[derive(Clone, Debug)]
pub struct Launched {
    /// The kernel.
    pub entry: String,
    /// The size of its grid, however many of the blocks ran.
    pub blocks: usize,
    /// The emulated GPU.
    pub card: Card,
    /// What it did.
    pub counters: Counters,
    /// Its time, if a sample of its blocks ran.
    pub estimate: Option<Estimate>,
}

/// A kernel whose tensors are resident, so that the same call can be timed repeatedly.
pub trait Timed {
    /// Makes a number of calls, and says how long they took.
    fn time(&mut self, calls: u64) -> Result<Duration, KernelError>;

    /// Makes one more call on the same buffers, with the inputs of `call`, and fills its outputs for the judge.
    fn finish(&mut self, call: &mut Call) -> Result<(), KernelError>;

    /// What a reader of its times should know.
    fn caveat(&self) -> Option<&'static str> {
        None
    }
}

/// Any [`Timed`] kernel.
pub type Timer<'a> = Box<dyn Timed + 'a>;

/// Memory that a kernel may use as it likes.
pub(crate) struct Workspace {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub bytes: usize,
    pub is_zeroed: bool,
}

/// The manifest's formulas, evaluated for one call.
pub(crate) struct Plan {
    pub scope: Scope,
    pub dimensions: BTreeMap<&'static str, usize>,
    pub workspaces: Vec<Workspace>,
    pub placement: Placement,
    pub waivers: Vec<Waiver>,
}

impl Plan {
    pub fn zeroed_workspaces(&self) -> Vec<String> {
        self.workspaces.iter().filter(|own| own.is_zeroed).map(|own| own.name.clone()).collect()
    }
}

/// The calls that come before the one that is judged.
pub(crate) struct Earlier {
    pub calls: Vec<(Plan, Call)>,
    /// Whether the launches of the first are captured, and replayed for the others. All then have one layout.
    pub is_graph: bool,
}

/// What was seen of a call besides its outputs.
#[derive(Clone, Debug, Default)]
pub struct Ran {
    /// What ran on the emulator.
    pub launched: Vec<Launched>,
    /// The outputs that came back in another type, such as "`ids` from int64 to int32".
    pub converted: Vec<String>,
    /// The configurations of its autotuners.
    pub tunings: Tunings,
    /// What the emulator found and went on after, in this call and in the earlier ones.
    pub hazards: Hazards,
}

impl Ran {
    /// Joins the `hazards` of a run to its `result`. They fail a run that gave no outputs, whatever ended it.
    pub(crate) fn with_hazards(
        result: Result<Self, KernelError>,
        hazards: Hazards,
    ) -> Result<Self, KernelError> {
        match (result, hazards.failure()) {
            (Ok(ran), _) => Ok(Self { hazards, ..ran }),
            (Err(error), Some(failure)) => Err(KernelError::Fault(format!("{failure}\nAfter that: {error}"))),
            (Err(error), None) => Err(error),
        }
    }
}

/// The setting in which a call that failed by its hazards describes them. Its outputs are complete, and can be judged.
pub const HAZARDS: &str = "hazards";

/// Runs calls that are already in the candidate's conventions.
pub(crate) trait Runner: Send + Sync {
    fn site(&self) -> Site;

    /// Fills the outputs of `call`, after the `earlier` calls and with whatever state they leave.
    fn run(&self, earlier: Earlier, plan: Plan, call: &mut Call) -> Result<Ran, KernelError>;

    /// Makes `call` resident, so that it can be timed repeatedly. Only a GPU uses `clock`.
    fn timer(&mut self, plan: Plan, call: Call, clock: Clock) -> Result<Timer<'_>, KernelError>;
}
