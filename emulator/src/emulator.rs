//! The emulated device.

use std::collections::HashMap;

use memmap2::MmapMut;

use crate::machine::Grid;
use crate::memory::{GlobalMemory, MULTIMEM};
use crate::printing::Printed;
use crate::syntax::{Operand, Source, Space, Variable};
use crate::trace::Trace;
use crate::tracing::{FIRST_SAMPLE, Recordings, rest_of_sample, telling_clusters};
use crate::{
    AddressError, ChosenBlocks, Counters, Ends, FaultKind, Hazards, Launch, LaunchError, Module, Options,
    Touched, Waiver,
};

const MAX_VARIABLE_BYTES: usize = 1 << 30;

/// A device: global memory, and launches on it.
#[derive(Default)]
pub struct Emulator {
    options: Options,
    chosen: Option<ChosenBlocks>,
    memory: GlobalMemory,
    /// For each module that has run here, the addresses of its variables.
    variables: HashMap<u64, Vec<u64>>,
    waivers: Vec<Waiver>,
    /// The notices and the waived hazards of every [`Self::launch`] so far.
    tolerated: Hazards,
    printed: Printed,
    touched: Option<Touched>,
    barrier: Option<u64>,
    trace: Option<Trace>,
}

fn outside(size: usize) -> impl Fn(String) -> AddressError {
    move |place| AddressError(format!("a host access of {size} bytes is out of bounds at {place}"))
}

impl Emulator {
    /// A device with nothing allocated.
    pub fn new(options: Options) -> Self {
        Self { options, ..Self::default() }
    }

    /// Allocates `bytes` uninitialised, poisoned bytes, aligned to 256. Faults name the buffer `label`.
    pub fn allocate(&mut self, label: &str, bytes: usize) -> u64 {
        self.memory.allocate(label, bytes)
    }

    /// The address of a buffer that lives in `bytes`, all of which count as initialised. Only the pages that a kernel
    /// touches take memory, so it may be larger than the machine's.
    pub fn attach(&mut self, label: &str, bytes: MmapMut) -> u64 {
        self.memory.attach(label, bytes)
    }

    /// Lets kernels reach the host's `bytes` at the host's own address, until that is freed. They count as initialised.
    pub fn borrow(&mut self, label: &str, bytes: &'static mut [u8]) -> Result<(), AddressError> {
        let taken =
            || AddressError(format!("`{label}` lies within a line of 128 bytes that another buffer has"));
        self.memory.borrow(label, bytes).then_some(()).ok_or_else(taken)
    }

    /// Whether `address` can be the host's. The emulator's own buffers lie above all of those.
    pub fn is_hosts(address: u64) -> bool {
        GlobalMemory::is_hosts(address)
    }

    /// The multimem address whose only member is `address`. Only `multimem` instructions may use it, and they use no other.
    pub fn multimem_address(address: u64) -> u64 {
        address.wrapping_add(MULTIMEM)
    }

    /// The settings of later launches.
    pub fn options_mut(&mut self) -> &mut Options {
        &mut self.options
    }

    /// The address and the size of a module's global or constant variable.
    pub fn variable(&mut self, module: &Module, name: &str) -> Result<Option<(u64, usize)>, LaunchError> {
        let variables = &module.source.variables;
        if !self.variables.contains_key(&module.id) {
            let addresses = self.load_variables(&module.source).map_err(LaunchError::Invalid)?;
            self.variables.insert(module.id, addresses);
        }
        let index = variables.iter().rposition(|variable| variable.name == name);
        Ok(index.map(|index| (self.variables[&module.id][index], variables[index].size as usize)))
    }

    /// Makes later launches run only these of their blocks, or all again.
    pub fn choose_blocks(&mut self, chosen: Option<ChosenBlocks>) {
        self.chosen = chosen;
    }

    /// Releases the buffer that holds `address`.
    pub fn free(&mut self, address: u64) -> Result<(), AddressError> {
        self.memory.free(address).map_err(outside(0))
    }

    /// Copies `bytes` to the device, where they count as initialised.
    pub fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), AddressError> {
        let (buffer, range) = self.memory.locate_mut(address, bytes.len()).map_err(outside(bytes.len()))?;
        buffer.bytes[range.clone()].copy_from_slice(bytes);
        buffer.initialize(range);
        Ok(())
    }

    /// Copies from the device, whether or not the bytes are initialised.
    pub fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), AddressError> {
        let (buffer, range) = self.memory.locate(address, bytes.len()).map_err(outside(bytes.len()))?;
        bytes.copy_from_slice(&buffer.bytes[range]);
        Ok(())
    }

    /// Keeps the content of a range, but makes it a fault for a kernel to read it before writing it.
    pub fn mark_uninitialized(&mut self, address: u64, bytes: usize) -> Result<(), AddressError> {
        let (buffer, range) = self.memory.locate_mut(address, bytes).map_err(outside(bytes))?;
        buffer.mark_uninitialized(range);
        Ok(())
    }

    /// Makes later launches tolerate these hazards, in place of those of an earlier call.
    pub fn waive(&mut self, waivers: Vec<Waiver>) {
        self.waivers = waivers;
    }

    /// The [remarks](Hazards::remarks) on the waivers and the notices of every [`Self::launch`] so far.
    pub fn remarks(&self) -> Vec<String> {
        self.tolerated.remarks(&self.waivers)
    }

    /// Takes what kernels have printed since the last call, up to 1 MiB, including in launches that failed.
    pub fn take_printed(&mut self) -> String {
        std::mem::take(&mut self.printed).into_text()
    }

    /// Takes what the latest launch touched. Launches keep that only from the first call on.
    pub fn take_touched(&mut self) -> Touched {
        self.touched.replace(Touched::default()).unwrap_or_default()
    }

    /// Takes the trace of the latest launch. It has one if [`Options::keeps_trace`] or [`ChosenBlocks::Sample`] asks for
    /// it, unless it faulted or its blocks were too long.
    pub fn take_trace(&mut self) -> Option<Trace> {
        self.trace.take()
    }

    /// Runs a kernel to its end, or to its first fault. After [`LaunchError::Hazards`] its results are in memory.
    pub fn launch(&mut self, module: &Module, launch: &Launch) -> Result<Counters, LaunchError> {
        let mut found = Hazards::default();
        let result = self.launch_noting(module, launch, &mut found);
        let hazards = std::mem::take(&mut found.failing);
        self.tolerated.merge(found);
        let counters = result?;
        if hazards.is_empty() {
            Ok(counters)
        } else {
            Err(LaunchError::Hazards { hazards, counters: counters.into() })
        }
    }

    /// The same for a caller that runs several launches before it reports: their hazards are added to `hazards`, and
    /// are no error.
    pub fn launch_noting(
        &mut self,
        module: &Module,
        launch: &Launch,
        hazards: &mut Hazards,
    ) -> Result<Counters, LaunchError> {
        self.trace = None;
        let invalid = |cause| LaunchError::Invalid(format!("cannot launch `{}`: {cause}", launch.entry));
        let card = module.card(self.options.card)?;
        let (function, kernel) = module.kernel(launch.entry)?;
        let refused = |cause| LaunchError::Refused(format!("cannot launch `{}`: {cause}", launch.entry));
        launch.check_dimensions(function).map_err(refused)?;
        module
            .registers(launch.entry)
            .map_or(Ok(()), |count| launch.check_registers(count))
            .map_err(refused)?;
        if !self.variables.contains_key(&module.id) {
            let addresses = self.load_variables(&module.source).map_err(invalid)?;
            self.variables.insert(module.id, addresses);
        }
        let cluster = launch.cluster_size(function, card).map_err(invalid)?;
        let barrier = if self.options.is_cooperative { self.grid_barrier() } else { 0 };
        let ends =
            self.chosen.and_then(|own| if let ChosenBlocks::Ends(ends) = own { Some(ends) } else { None });
        let is_sampled = matches!(self.chosen, Some(ChosenBlocks::Sample { .. }));
        let mut grid = Grid {
            kernel,
            card,
            options: Options {
                step_limit: ends.map_or(self.options.step_limit, |ends| ends.step_limit),
                ..self.options
            },
            size: launch.grid,
            block_size: launch.block,
            cluster_size: cluster.unwrap_or([1; 3]),
            has_clusters: cluster.is_some(),
            parameters: launch.parameters(function, kernel).map_err(invalid)?,
            shared: launch.shared_layout(kernel, card).map_err(invalid)?,
            dynamic_shared_bytes: launch.shared_bytes,
            variables: &self.variables[&module.id],
            barrier,
            waivers: &self.waivers,
            offers_work: false,
            traced: Vec::new(),
        };
        if barrier != 0 && grid.clusters() > grid.resident_clusters() as u64 {
            let most = grid.resident_clusters();
            return Err(refused(format!(
                "it is cooperative, and the GPU holds only {most} of its blocks or clusters at once"
            )));
        }
        let clusters = grid.clusters();
        if is_sampled || self.options.keeps_trace {
            grid.traced = telling_clusters(clusters);
        }
        // Blocks that wait for one another, or take over each other's work, can only run together.
        let may_sample = is_sampled && !kernel.blocks_communicate && !kernel.takes_over_work;
        let chosen = match ends {
            Some(ends) => Some(ends.clusters(grid.size_in_clusters())?),
            None => may_sample.then(|| grid.traced.iter().copied().take(FIRST_SAMPLE).collect()),
        };
        let mut recordings = Recordings::default();
        let mut run = |chosen: Option<&[u64]>| {
            grid.run(
                chosen,
                &mut self.memory,
                &mut self.printed,
                hazards,
                self.touched.as_mut(),
                &mut recordings,
            )
        };
        let mut counters = match run(chosen.as_deref()) {
            Err(LaunchError::Fault(fault)) if ends.is_some() && fault.kind == FaultKind::StepLimit => {
                return Err(Ends::too_long());
            }
            result => result?,
        };
        if let Some(first) = chosen.as_ref().filter(|_| may_sample) {
            counters += &run(Some(&rest_of_sample(clusters, first, &counters)))?;
            self.memory.initialize_all();
        }
        let whole = chosen.is_none().then_some(&counters);
        self.trace = recordings.into_trace(&grid, module.registers(launch.entry), whole, &self.memory);
        Ok(counters)
    }

    /// The address of a cleared workspace for cooperative groups: its size, and the counter of its barrier.
    fn grid_barrier(&mut self) -> u64 {
        const WORKSPACE: [u8; 8] = [8, 0, 0, 0, 0, 0, 0, 0];
        let address =
            *self.barrier.get_or_insert_with(|| self.memory.allocate("the grid's barrier", WORKSPACE.len()));
        self.write(address, &WORKSPACE).expect("it has that size");
        address
    }

    /// Gives a module's global and constant variables their memory, which lasts from launch to launch.
    fn load_variables(&mut self, source: &Source) -> Result<Vec<u64>, String> {
        let variables = &source.variables;
        let size =
            |variable: &Variable| if variable.space == Space::Shared { 0 } else { variable.size as usize };
        if variables.iter().map(size).sum::<usize>() > MAX_VARIABLE_BYTES {
            return Err("the module's variables exceed the limit of 1 GiB".into());
        }
        let addresses: Vec<u64> =
            variables.iter().map(|variable| self.allocate(&variable.name, size(variable))).collect();
        for (variable, &address) in variables.iter().zip(&addresses) {
            let mut bytes = Vec::new();
            for value in &variable.initializer {
                let bits = match value {
                    Operand::Name(name, offset) => (variables.iter().rposition(|other| other.name == *name))
                        .map(|index| addresses[index])
                        .or_else(|| source.callable.contains(name).then(|| source.address_of_function(name)))
                        .map(|address| address.wrapping_add_signed(*offset)),
                    literal => literal.literal(variable.element),
                };
                let bits =
                    bits.ok_or_else(|| format!("the emulator lacks the initialiser of `{}`", variable.name))?;
                bytes.extend(&bits.to_le_bytes()[..variable.element.bytes() as usize]);
            }
            bytes.resize(size(variable), 0);
            self.write(address, &bytes).map_err(|error| error.to_string())?;
        }
        Ok(addresses)
    }
}
