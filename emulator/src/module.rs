//! A parsed PTX file.

use std::collections::HashMap;
use std::fmt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::decode::decode;
use crate::kernel::Kernel;
use crate::syntax::{self, Function, Kind, Source};
use crate::target::Target;
use crate::{Card, LaunchError, ParseError};

/// A parsed PTX file. Each entry is decoded when it is first needed, and only once.
pub struct Module {
    /// Tells modules apart, so that each has its own variables on a device.
    pub(crate) id: u64,
    pub(crate) source: Source,
    /// One for each function.
    kernels: Vec<OnceLock<Result<Kernel, LaunchError>>>,
    /// A thread's registers by the name of its kernel, where ptxas has counted them.
    registers: OnceLock<HashMap<String, u32>>,
}

/// One parameter of a kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parameter {
    /// Its byte range within the packed parameters.
    pub bytes: std::ops::Range<usize>,
    /// In bytes.
    pub alignment: usize,
    /// `None` if the PTX does not say, as for a structure.
    pub is_float: Option<bool>,
}

/// What a driver reports of a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Resources {
    /// The most threads of a block, if the kernel sets a limit.
    pub max_threads: Option<u32>,
    /// The shared memory that it declares.
    pub static_shared_bytes: u32,
    /// The size of a cluster, if the kernel fixes it.
    pub cluster: Option<[u32; 3]>,
    /// The registers of a thread, if they are known.
    pub registers: Option<u32>,
}

impl Module {
    /// Parses PTX text. An instruction that the emulator lacks is no error until its entry is needed.
    pub fn parse(text: &str) -> Result<Self, ParseError> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let source = syntax::parse(text)?;
        let kernels = source.functions.iter().map(|_| OnceLock::new()).collect();
        Ok(Self { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), source, kernels, registers: OnceLock::new() })
    }

    /// The module with the registers that ptxas gave a thread of each kernel, which PTX does not say.
    pub fn with_registers(self, registers: HashMap<String, u32>) -> Self {
        Self { registers: registers.into(), ..self }
    }

    /// Takes those registers from `count`, if they are not known yet and decide whether a `block` of `entry` fits. They do
    /// not if it is small, or if the entry bounds its threads, for then ptxas keeps to what fits.
    pub fn ask_for_registers(
        &self,
        entry: &str,
        block: [u32; 3],
        count: impl FnOnce() -> HashMap<String, u32>,
    ) {
        const MOST_REGISTERS: u32 = 255;
        let function = self.index_of(entry).ok().map(|index| &self.source.functions[index]);
        let is_unbounded = function.is_some_and(|own| own.required_threads.or(own.max_threads).is_none());
        if is_unbounded && block.into_iter().fold(1, u32::saturating_mul) > Card::threads_with(MOST_REGISTERS)
        {
            self.require_registers(count);
        }
    }

    /// Takes those registers from `count`, if they are not known yet.
    pub fn require_registers(&self, count: impl FnOnce() -> HashMap<String, u32>) {
        self.registers.get_or_init(count);
    }

    pub(crate) fn registers(&self, entry: &str) -> Option<u32> {
        self.registers.get()?.get(entry).copied()
    }

    /// The names of the kernels.
    pub fn entries(&self) -> impl Iterator<Item = &str> {
        self.source.functions.iter().filter(|function| function.is_entry).map(|entry| entry.name.as_str())
    }

    /// Checks, without running anything, that the emulator has the target and every entry's instructions.
    pub fn check(&self) -> Result<(), LaunchError> {
        self.card(None)?;
        self.entries().try_for_each(|entry| self.check_entry(entry))
    }

    /// Checks that the emulator has the instructions of `entry`.
    pub fn check_entry(&self, entry: &str) -> Result<(), LaunchError> {
        self.kernel(entry).map(drop)
    }

    /// The parameters of `entry`, which need not be one that the emulator can run.
    pub fn parameters(&self, entry: &str) -> Result<Vec<Parameter>, LaunchError> {
        let mut end = 0usize;
        let parameters = self.source.functions[self.index_of(entry)?].parameters.iter().map(|parameter| {
            let alignment = parameter.alignment.max(1) as usize;
            let start = end.next_multiple_of(alignment);
            end = start + parameter.size as usize;
            let is_typed = parameter.element.kind != Kind::Bits;
            Parameter {
                bytes: start..end,
                alignment,
                is_float: is_typed.then(|| parameter.element.format().is_some()),
            }
        });
        Ok(parameters.collect())
    }

    /// What `entry` needs of a block.
    pub fn resources(&self, entry: &str) -> Result<Resources, LaunchError> {
        let (function, kernel) = self.kernel(entry)?;
        let threads = function.required_threads.or(function.max_threads);
        Ok(Resources {
            max_threads: threads.map(|sizes| sizes.into_iter().fold(1, u32::saturating_mul)),
            static_shared_bytes: kernel.static_shared.iter().map(|variable| variable.size).sum(),
            cluster: function.required_cluster,
            registers: self.registers(entry),
        })
    }

    /// The GPU that runs this module: the one asked for, or else the first of [`Card::ALL`] that can.
    pub fn card(&self, asked: Option<Card>) -> Result<Card, LaunchError> {
        let name = &self.source.target;
        let runs_on =
            |card: &Card| Target::parse(name).is_some_and(|target| target.runs_on(card.architecture()));
        let Some(first) = Card::ALL.into_iter().find(runs_on) else {
            let known = Card::ALL.map(|card| format!("{card} (sm_{})", card.architecture())).join(", ");
            return Err(LaunchError::Invalid(format!(
                "the emulator lacks the target {name}; its cards are {known}"
            )));
        };
        match asked {
            Some(card) if !runs_on(&card) => Err(LaunchError::Invalid(format!(
                "the {card} cannot run PTX for {name}, but the {first} can"
            ))),
            _ => Ok(asked.unwrap_or(first)),
        }
    }

    fn index_of(&self, entry: &str) -> Result<usize, LaunchError> {
        let index =
            self.source.functions.iter().position(|function| function.is_entry && function.name == entry);
        index.ok_or_else(|| {
            let known: Vec<_> = self.entries().collect();
            LaunchError::Invalid(format!("the PTX has no entry `{entry}`, only {known:?}"))
        })
    }

    pub(crate) fn kernel(&self, entry: &str) -> Result<(&Function, &Kernel), LaunchError> {
        let index = self.index_of(entry)?;
        let function = &self.source.functions[index];
        let kernel = &self.kernels[index];
        Ok((function, kernel.get_or_init(|| decode(&self.source, function)).as_ref().map_err(Clone::clone)?))
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Module({}, {:?})", self.source.target, self.entries().collect::<Vec<_>>())
    }
}
