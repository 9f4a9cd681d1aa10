//! The emulator as a device.

use std::collections::BTreeMap;
use std::io::{Write, stderr};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use dsconform_emulator::{self as emulator, AddressError, Argument, Counters, Emulator, LaunchError, Module};
use dsconform_estimate::{Estimate, estimate};

use super::{
    Address, Card, ChosenBlocks, Clock, Code, Device, Hazards, Launch, Properties, TensorMap, Waiver,
};
use crate::{KernelError, ptx};

/// Runs the committed PTX on the CPU, with sanitizers.
pub struct EmulatedDevice {
    card: Card,
    emulator: Emulator,
    launched: Vec<Emulated>,
    chosen: Option<ChosenBlocks>,
    stand_in: Option<PtxOverride>,
    /// Set if its owner reports hazards. Otherwise each is a fault, and so is a notice.
    hazards: Option<Hazards>,
}

/// What one kernel did.
#[derive(Clone, Debug)]
pub struct Emulated {
    /// Of the blocks that ran.
    pub counters: Counters,
    /// Of the whole grid, if a [sample](ChosenBlocks::Sample) of it ran.
    pub estimate: Option<Estimate>,
}

/// Shows what a kernel has printed, on standard error.
pub fn show_printed(text: &str) {
    if !text.is_empty() {
        let ending = if text.ends_with('\n') { "" } else { "\n" };
        // Without a standard error there is nobody to show it to.
        let _ = write!(stderr().lock(), "{text}{ending}");
    }
}

/// PTX that replaces one of the project's modules, such as a mutant.
#[derive(Clone)]
pub struct PtxOverride {
    name: String,
    module: Arc<Module>,
}

impl PtxOverride {
    /// `ptx` in place of the module `name`, if the emulator can run its `entry`.
    pub fn new(name: &str, ptx: &str, entry: &str) -> Result<Self, KernelError> {
        let module = Module::parse(ptx).map_err(|error| unusable(&name, &error))?;
        module.check_entry(entry).map_err(|error| unusable(&name, &error))?;
        Ok(Self { name: name.to_owned(), module: Arc::new(module) })
    }
}

impl EmulatedDevice {
    /// Emulates `card`, or else the A100 that the PTX targets. `seed` picks the order of the warps, and the errors of
    /// approximate instructions.
    pub fn new(card: Option<Card>, seed: u64) -> Self {
        Self::in_order(card, seed, 0)
    }

    /// The same with the seed's `warp_order`-th order of the warps.
    pub fn in_order(card: Option<Card>, seed: u64, warp_order: u64) -> Self {
        Self::with_options(emulator::Options { card, seed, warp_order, ..Default::default() }, None)
    }

    /// The same, running `stand_in` for at most `step_limit` warp instructions in a block.
    pub fn with_override(card: Option<Card>, seed: u64, stand_in: PtxOverride, step_limit: u64) -> Self {
        Self::with_options(emulator::Options { card, seed, step_limit, ..Default::default() }, Some(stand_in))
    }

    fn with_options(options: emulator::Options, stand_in: Option<PtxOverride>) -> Self {
        let emulator = Emulator::new(emulator::Options { perturb_approximations: true, ..options });
        let card = options.card.unwrap_or(Card::A100);
        Self { card, emulator, launched: Vec::new(), chosen: None, stand_in, hazards: None }
    }

    /// Runs `work`, in which a hazard does not stop a launch, and returns the hazards beside its result.
    pub fn noting_hazards<T>(
        &mut self,
        waivers: &[Waiver],
        work: impl FnOnce(&mut Self) -> T,
    ) -> (T, Hazards) {
        self.emulator.waive(waivers.to_vec());
        self.hazards = Some(Hazards::default());
        let result = work(self);
        (result, self.hazards.take().unwrap_or_default())
    }

    /// What each kernel of the latest [`Device::launch`] did.
    pub fn launched(&self) -> &[Emulated] {
        &self.launched
    }
}

/// Each module is parsed once, for all devices and threads.
fn parsed(name: &'static str) -> Result<Arc<Module>, KernelError> {
    static MODULES: Mutex<BTreeMap<&str, Arc<Module>>> = Mutex::new(BTreeMap::new());
    let mut modules = MODULES.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(module) = modules.get(name) {
        return Ok(Arc::clone(module));
    }
    let module = Module::parse(ptx::load(name)?).map_err(|error| unusable(&Code::Own(name), &error))?;
    Ok(Arc::clone(modules.entry(name).or_insert(Arc::new(module))))
}

fn unusable(code: &dyn std::fmt::Display, cause: &dyn std::error::Error) -> KernelError {
    KernelError::Unavailable(format!("the emulator cannot run {code}: {cause}"))
}

fn bad_address(error: AddressError) -> KernelError {
    KernelError::Unavailable(error.to_string())
}

impl Device for EmulatedDevice {
    fn name(&self) -> String {
        format!("emulated {}", self.card.to_string().to_uppercase())
    }

    fn properties(&self) -> Properties {
        self.card.into()
    }

    fn allocate(&mut self, label: &str, bytes: usize) -> Result<Address, KernelError> {
        Ok(self.emulator.allocate(label, bytes))
    }

    fn allocate_zeroed(&mut self, label: &str, bytes: usize) -> Result<Address, KernelError> {
        let zeros = dsconform_tensor::untouched_zeros(bytes)
            .map_err(|error| KernelError::Unsupported(format!("`{label}` cannot be mapped: {error}")))?;
        Ok(self.emulator.attach(label, zeros))
    }

    fn choose_blocks(&mut self, chosen: Option<ChosenBlocks>) {
        self.chosen = chosen;
        self.emulator.choose_blocks(chosen);
    }

    fn free(&mut self, buffer: Address) -> Result<(), KernelError> {
        self.emulator.free(buffer).map_err(bad_address)
    }

    fn upload(&mut self, target: Address, bytes: &[u8]) -> Result<(), KernelError> {
        self.emulator.write(target, bytes).map_err(bad_address)
    }

    fn upload_uninitialized(&mut self, target: Address, bytes: &[u8]) -> Result<(), KernelError> {
        self.upload(target, bytes)?;
        self.emulator.mark_uninitialized(target, bytes.len()).map_err(bad_address)
    }

    fn download(&mut self, source: Address, bytes: &mut [u8]) -> Result<(), KernelError> {
        self.emulator.read(source, bytes).map_err(bad_address)
    }

    fn tensor_map(&mut self, map: &TensorMap) -> Result<[u8; 128], KernelError> {
        map.encode().map_err(KernelError::Unsupported)
    }

    fn launch(&mut self, launches: &[Launch]) -> Result<(), KernelError> {
        self.launched.clear();
        for launch in launches {
            let own;
            let (module, args) = match &launch.code {
                Code::Own(name) => {
                    let stand_in = self.stand_in.as_ref().filter(|stand_in| stand_in.name == *name);
                    own =
                        stand_in.map_or_else(|| parsed(name), |stand_in| Ok(Arc::clone(&stand_in.module)))?;
                    (&*own, vec![Argument::Bytes(launch.params.clone())])
                }
                Code::Foreign(ptx) => {
                    let count = || crate::ptx::count_registers(&ptx.name, &ptx.text, self.card);
                    ptx.module.ask_for_registers(&launch.entry, launch.block, count);
                    let parameters = ptx.module.parameters(&launch.entry).unwrap_or_default().into_iter();
                    let bytes = parameters.filter_map(|parameter| launch.params.get(parameter.bytes));
                    (&ptx.module, bytes.map(|bytes| Argument::Bytes(bytes.to_vec())).collect())
                }
            };
            if ChosenBlocks::needs_registers(self.chosen) {
                let text = match &launch.code {
                    Code::Own(name) => ptx::load(name)?,
                    Code::Foreign(ptx) => &ptx.text,
                };
                module.require_registers(|| ptx::count_registers(&launch.code.to_string(), text, self.card));
            }
            let Launch { ref entry, grid, block, cluster, shared_bytes, .. } = *launch;
            let run = emulator::Launch { entry, grid, block, cluster, shared_bytes, args: &args };
            let mut unexpected = Hazards::default();
            let result =
                self.emulator.launch_noting(module, &run, self.hazards.as_mut().unwrap_or(&mut unexpected));
            show_printed(&self.emulator.take_printed());
            if let Some(hazard) = unexpected.failing.iter().chain(&unexpected.tolerated).next() {
                return Err(KernelError::Fault(hazard.to_string()));
            }
            match result {
                Ok(counters) => {
                    let estimate = self.emulator.take_trace().as_ref().map(estimate);
                    self.launched.push(Emulated { counters, estimate });
                }
                Err(LaunchError::Fault(fault)) => return Err(KernelError::Fault(fault.to_string())),
                Err(LaunchError::Refused(cause)) => return Err(KernelError::Fault(cause)),
                Err(LaunchError::OutOfReach(reason)) => return Err(KernelError::Unsupported(reason)),
                Err(error) => return Err(unusable(&launch.code, &error)),
            }
        }
        Ok(())
    }

    fn time(&mut self, _: &[Launch], _: Clock, _: u64) -> Result<Duration, KernelError> {
        Err(KernelError::Unsupported(
            "timing needs a GPU: the emulator's speed says nothing about a GPU's".into(),
        ))
    }
}
