//! The state of the mock GPU.

use std::io::Write;
use std::ops::Range;
use std::sync::{LazyLock, Mutex, MutexGuard};
use std::{env, fs, thread};

use dsconform_emulator::{Argument, Card, Emulator, FaultKind, Launch, LaunchError, Module, Options};

use crate::parameter_layout;

/// A `CUresult` other than success.
pub type Code = i32;

pub const INVALID_VALUE: Code = 1;
pub const OUT_OF_MEMORY: Code = 2;
pub const INVALID_CONTEXT: Code = 201;
pub const INVALID_PTX: Code = 218;
pub const NOT_FOUND: Code = 500;
pub const ILLEGAL_ADDRESS: Code = 700;
pub const CAPTURE_UNSUPPORTED: Code = 900;

pub struct Function {
    module: usize,
    entry: String,
    pub parameters: Vec<Range<usize>>,
    pub shared_limit: u32,
}

/// What the next synchronisation finds.
#[derive(Clone, Copy, PartialEq)]
enum Health {
    Healthy,
    Faulted,
    Hung,
}

pub struct Gpu {
    pub card: Card,
    pub emulator: Emulator,
    modules: Vec<(String, Module)>,
    pub functions: Vec<Function>,
    health: Health,
    /// In microseconds: the clock, and the length of the graph that is being captured.
    pub now: usize,
    pub capture: Option<usize>,
}

pub fn gpu() -> MutexGuard<'static, Gpu> {
    static GPU: LazyLock<Mutex<Gpu>> = LazyLock::new(|| {
        let card = env::var(crate::CARD).map_or(Card::H100, |name| name.parse().unwrap());
        let emulator = Emulator::new(Options { card: Some(card), ..Options::default() });
        let modules = Vec::new();
        let functions = Vec::new();
        Mutex::new(Gpu { card, emulator, modules, functions, health: Health::Healthy, now: 0, capture: None })
    });
    GPU.lock().unwrap()
}

pub fn log(line: &str) {
    if let Some(path) = env::var_os(crate::LOG) {
        let mut file = fs::OpenOptions::new().create(true).append(true).open(path).unwrap();
        file.write_all(format!("{line}\n").as_bytes()).unwrap();
    }
}

fn is_told_to(misbehaviour: &str, entry: &str) -> bool {
    env::var(crate::MISBEHAVE).is_ok_and(|told| told == format!("{misbehaviour}:{entry}"))
}

impl Gpu {
    pub fn spend(&mut self, microseconds: usize) {
        *self.capture.as_mut().unwrap_or(&mut self.now) += microseconds;
    }

    /// A fault is sticky, and a kernel that hangs blocks all later work.
    pub fn wait(&self) -> Result<(), Code> {
        match self.health {
            Health::Healthy => Ok(()),
            Health::Faulted => Err(ILLEGAL_ADDRESS),
            Health::Hung => loop {
                thread::park();
            },
        }
    }

    /// The module's number, or the compiler's log.
    pub fn load(&mut self, ptx: String) -> Result<usize, String> {
        log(&format!("module {}", ptx.lines().find_map(|line| line.strip_prefix(".target ")).unwrap_or("")));
        let module = Module::parse(&ptx).map_err(|error| error.to_string())?;
        module.card(Some(self.card)).map_err(|error| error.to_string())?;
        if let Some(entry) = module.entries().find(|entry| is_told_to("reject", entry)) {
            return Err(format!("ptxas application ptx input, line 1; error   : {entry} is rejected"));
        }
        self.modules.push((ptx, module));
        Ok(self.modules.len() - 1)
    }

    pub fn find(&mut self, module: usize, entry: &str) -> Result<usize, Code> {
        let (ptx, parsed) = &self.modules[module];
        let target = format!("sm_{}", self.card.architecture());
        let parameters = parameter_layout(ptx, parsed, entry, &target).ok_or(NOT_FOUND)?;
        self.functions.push(Function { module, entry: entry.to_owned(), parameters, shared_limit: 48 << 10 });
        Ok(self.functions.len() - 1)
    }

    /// Like a real launch, it succeeds whatever the kernel goes on to do.
    pub fn launch(
        &mut self,
        function: usize,
        [grid, block]: [[u32; 3]; 2],
        cluster: Option<[u32; 3]>,
        shared_bytes: u32,
        args: &[Argument],
    ) -> Result<(), Code> {
        let Function { module, ref entry, .. } = self.functions[function];
        if is_told_to("crash", entry) {
            std::process::exit(70);
        }
        let launch = Launch { entry, grid, block, cluster, shared_bytes, args };
        self.health = match self.emulator.launch(&self.modules[module].1, &launch) {
            _ if is_told_to("hang", entry) => Health::Hung,
            _ if is_told_to("fault", entry) => Health::Faulted,
            Ok(_) => Health::Healthy,
            Err(LaunchError::Fault(fault))
                if matches!(fault.kind, FaultKind::Deadlock | FaultKind::StepLimit) =>
            {
                Health::Hung
            }
            Err(LaunchError::Fault(_) | LaunchError::Hazards { .. }) => Health::Faulted,
            Err(_) => return Err(INVALID_VALUE),
        };
        Ok(())
    }
}
