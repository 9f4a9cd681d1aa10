//! A `.cu` or `.ptx` kernel, launched as its manifest says.

mod arguments;
mod tensor_map;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use dsconform_kernels::KernelError;
use dsconform_kernels::cuda::{Memory, Prepared, pool_start};
use dsconform_kernels::device::{
    Card, Clock, Code, Device as _, Emulated, EmulatedDevice, ForeignPtx, GpuDevice, Launch,
};
use dsconform_kernels::ptx::ForeignCompiler;
use dsconform_tensor::{Call, read_text};
use itertools::Itertools;
use parking_lot::Mutex;
use serde::Deserialize;

use crate::formula::{Formula, Scope, Template};
use crate::runner::{Earlier, Plan, Runner};
use crate::signature::first_page;
use crate::syntax::one_or_many;
use crate::{Conditions, Device, Launched, Ran, Site, Timed, Timer};
use arguments::{ArgumentRule, Values};

/// The same limit as in `ptx run`.
const MAX_BYTES: u64 = 64 << 20;

/// One `[[launch]]`.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct LaunchRule {
    entry: Template,
    #[serde(deserialize_with = "one_or_many")]
    grid: Vec<Formula>,
    #[serde(deserialize_with = "one_or_many")]
    block: Vec<Formula>,
    shared_bytes: Option<Formula>,
    args: Vec<ArgumentRule>,
    /// The launch is left out unless this holds.
    when: Option<Formula>,
}

/// A file of kernels, and how to launch them.
#[derive(Clone, Debug)]
pub(crate) struct Source {
    /// The manifest's, to which paths in `options` are relative.
    folder: PathBuf,
    path: PathBuf,
    text: String,
    options: Vec<Template>,
    launches: Vec<LaunchRule>,
}

impl Source {
    pub fn read(
        folder: &Path,
        file: &Path,
        options: Vec<Template>,
        launches: Vec<LaunchRule>,
    ) -> Result<Self> {
        ensure!(!launches.is_empty(), "a `cuda` kernel needs a `[[launch]]`");
        let path = folder.join(file);
        let folder = std::path::absolute(folder.join("."))?;
        let source = Self { text: read_text(&path, MAX_BYTES)?, folder, path, options, launches };
        ensure!(!source.is_ptx() || source.options.is_empty(), "`options` are for compiling a `.cu` file");
        Ok(source)
    }

    /// `option`, with an absolute path if it names a folder of headers or a header.
    fn anchored(&self, option: String) -> String {
        let split = |flag| Some((flag, option.strip_prefix(flag)?));
        match ["-I", "--include-path=", "--pre-include="].into_iter().find_map(split) {
            Some((flag, path)) if self.folder.join(path).exists() => {
                format!("{flag}{}", self.folder.join(path).display())
            }
            _ => option,
        }
    }

    fn is_ptx(&self) -> bool {
        self.path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("ptx"))
    }
}

impl LaunchRule {
    fn verify(&self, names: &[&str]) -> Result<()> {
        for (key, sides) in [("grid", &self.grid), ("block", &self.block)] {
            ensure!((1..=3).contains(&sides.len()), "`{key}` has one to three dimensions");
        }
        self.entry.verify(names)?;
        let mut formulas = self.grid.iter().chain(&self.block).chain(&self.shared_bytes).chain(&self.when);
        formulas.try_for_each(|formula| formula.verify(names))?;
        self.args.iter().try_for_each(|argument| argument.verify(names))
    }

    fn launch(&self, ptx: &Arc<ForeignPtx>, entry: String, values: &mut Values) -> Result<Launch> {
        let scope = values.scope;
        let count =
            |formula: &Formula| u32::try_from(scope.count(formula)?).with_context(|| format!("`{formula}`"));
        let sides = |formulas: &[Formula]| {
            let mut sides = [1; 3];
            for (side, formula) in sides.iter_mut().zip(formulas) {
                *side = count(formula)?;
            }
            anyhow::Ok(sides)
        };
        Ok(Launch {
            code: Code::Foreign(Arc::clone(ptx)),
            grid: sides(&self.grid)?,
            block: sides(&self.block)?,
            cluster: None,
            shared_bytes: self.shared_bytes.as_ref().map_or(Ok(0), count)?,
            params: arguments::pack(&self.args, &ptx.module().parameters(&entry)?, values)
                .context(entry.clone())?,
            entry,
        })
    }
}

/// PTX, and the name in it of each kernel that was asked for.
type Compiled = (Arc<ForeignPtx>, Vec<String>);

/// Keyed by the compiler options and the names of the kernels.
type Compilations = HashMap<[Vec<String>; 2], Result<Compiled, String>>;

/// The kernels of a source.
enum Kernels {
    Ptx(Arc<ForeignPtx>),
    Cu(ForeignCompiler, Mutex<Compilations>),
}

/// Plans the launches of calls.
struct Planner {
    source: Source,
    kernels: Kernels,
    /// The GPU that the emulator imitates.
    card: Card,
}

/// Runs a source on the first GPU, or else on the emulator.
pub(crate) struct Launcher {
    planner: Planner,
    gpu: Option<Mutex<GpuDevice>>,
    site: Site,
    seed: u64,
}

impl Launcher {
    pub fn start(
        source: &Source,
        names: &[&str],
        device: Option<Device>,
        conditions: Conditions,
    ) -> Result<Self> {
        source.options.iter().try_for_each(|option| option.verify(names)).context("`options`")?;
        source.launches.iter().try_for_each(|launch| launch.verify(names)).context("`[[launch]]`")?;
        let gpu = match device {
            Some(Device::Cpu) => bail!("a CUDA kernel runs on the gpu or on the emulator"),
            Some(Device::Emulator) => None,
            Some(Device::Gpu) => Some(GpuDevice::open()?),
            None => GpuDevice::open().ok(),
        };
        let (kernels, oldest_card) = if source.is_ptx() {
            let ptx = ForeignPtx::parse(&source.path.display().to_string(), source.text.clone())?;
            let card = ptx.module().card(None).ok();
            (Kernels::Ptx(Arc::new(ptx)), card)
        } else {
            let emulated = conditions.card.unwrap_or(Card::A100).architecture();
            let compiler = match &gpu {
                Some(gpu) => ForeignCompiler::load(gpu.compute_capability())?,
                None => ForeignCompiler::load(emulated)?.for_exactly(emulated),
            };
            (Kernels::Cu(compiler, Mutex::default()), None)
        };
        let card = conditions.card.or(oldest_card).unwrap_or(Card::A100);
        let (device, hardware) = match &gpu {
            Some(gpu) => (Device::Gpu, gpu.name()),
            None => (Device::Emulator, format!("an {}", EmulatedDevice::new(Some(card), 0).name())),
        };
        let software = gpu.as_ref().map(|gpu| match &kernels {
            Kernels::Cu(compiler, _) => format!("{}, compiled for {}", gpu.cuda_version(), compiler.target()),
            Kernels::Ptx(_) => gpu.cuda_version().to_owned(),
        });
        Ok(Self {
            planner: Planner { source: source.clone(), kernels, card },
            gpu: gpu.map(Mutex::new),
            site: Site { device, hardware: Some(hardware), software, threads: None },
            seed: conditions.seed,
        })
    }
}

impl Planner {
    fn compiled(&self, entries: Vec<String>, scope: &Scope) -> Result<Compiled> {
        let (compiler, cache) = match &self.kernels {
            Kernels::Ptx(ptx) => {
                let entries = entries.into_iter().map(|entry| demangled(ptx, entry)).collect();
                return Ok((Arc::clone(ptx), entries));
            }
            Kernels::Cu(compiler, cache) => (compiler, cache),
        };
        let options = self.source.options.iter().map(|option| Ok(self.source.anchored(scope.text(option)?)));
        let options = options.collect::<Result<_>>()?;
        let mut cache = cache.lock();
        let compiled = cache.entry([options, entries]).or_insert_with_key(|[options, entries]| {
            let compiled = compiler.compile((&self.source.path, &self.source.text), options, entries);
            compiled.map(|(ptx, entries)| (Arc::new(ptx), entries)).map_err(|error| error.to_string())
        });
        compiled.clone().map_err(anyhow::Error::msg)
    }

    /// Runs the `earlier` calls and then `call` in one loaded module, and gives the last one's launches.
    fn run(
        &self,
        device: &mut dyn dsconform_kernels::device::Device,
        Earlier { calls, is_graph }: Earlier,
        plan: Plan,
        call: &mut Call,
    ) -> Result<Vec<Launch>, KernelError> {
        let mut calls = calls.into_iter();
        for (plan, own) in calls.by_ref().take(if is_graph { 0 } else { usize::MAX }) {
            Prepared::new(device, &own, |memory| self.launches(plan, &own, memory))?.run()?;
        }
        let (plan, first) = calls.next().unwrap_or((plan, call.clone()));
        let zeroed = plan.zeroed_workspaces();
        let mut prepared = Prepared::new(device, &first, |memory| self.launches(plan, &first, memory))?;
        prepared.run()?;
        for next in calls.map(|(_, own)| own).chain(is_graph.then(|| call.clone())) {
            replay(&mut prepared, &next, &zeroed)?;
        }
        prepared.download(call)?;
        Ok(prepared.launches().to_vec())
    }

    /// Uploads `call` and its workspaces, and gives the launches that compute it.
    fn launches(&self, plan: Plan, call: &Call, memory: &mut Memory) -> Result<Vec<Launch>, KernelError> {
        let Plan { mut scope, workspaces, placement, .. } = plan;
        scope.set("multiprocessors", memory.card.multiprocessors);
        for (name, tensor) in call.inputs.iter().chain(call.outputs.iter()) {
            let held = match placement.input_under(call, name) {
                Some(input) => memory.output_in_place(call, name, input)?,
                None if call.inputs.contains_key(name) => memory.input(call, name)?,
                None => memory.output(call, name)?,
            };
            let page_bytes = tensor.strides().first().unwrap_or(&0) * tensor.dtype().size();
            scope.set_tensor(name, tensor, Some(pool_start(held, first_page(call, name), page_bytes)));
        }
        for workspace in workspaces {
            let address = match workspace.is_zeroed {
                true => memory.zeros(&workspace.name, workspace.bytes)?,
                false => memory.workspace(call, &workspace.name, workspace.bytes)?,
            };
            scope.set(&workspace.name, address);
        }
        let mut plan = || -> Result<_> {
            let mut rules = Vec::new();
            for rule in &self.source.launches {
                let is_due = rule.when.as_ref().map(|when| scope.value(when)).transpose()?;
                rules.extend(is_due.is_none_or(|is_due| is_due.is_true()).then_some(rule));
            }
            let entries = rules.iter().map(|rule| scope.text(&rule.entry)).collect::<Result<_>>()?;
            let (ptx, entries) = self.compiled(entries, &scope)?;
            let values = &mut Values { scope: &scope, encoder: &mut |map| memory.encode(map) };
            rules.iter().zip(entries).map(|(rule, entry)| rule.launch(&ptx, entry, values)).try_collect()
        };
        plan().map_err(|error| KernelError::Unavailable(format!("{error:#}")))
    }
}

/// Repeats the launches on the inputs of `call`, after clearing the `zeroed` workspaces.
fn replay(prepared: &mut Prepared, call: &Call, zeroed: &[String]) -> Result<(), KernelError> {
    prepared.refill(call)?;
    zeroed.iter().try_for_each(|name| prepared.clear(name))?;
    prepared.run()
}

/// The only kernel of `ptx` whose C++ name is `name`, or else `name` itself.
fn demangled(ptx: &ForeignPtx, name: String) -> String {
    let mangled = format!("{}{name}", name.len());
    let is_its = |entry: &&str| *entry == name || (entry.starts_with("_Z") && entry.contains(&mangled));
    let only = ptx.module().entries().filter(is_its).exactly_one().ok().map(str::to_owned);
    only.unwrap_or(name)
}

impl Runner for Launcher {
    fn site(&self) -> Site {
        self.site.clone()
    }

    fn run(&self, earlier: Earlier, plan: Plan, call: &mut Call) -> Result<Ran, KernelError> {
        if let Some(gpu) = &self.gpu {
            let mut gpu = gpu.lock();
            return self.planner.run(&mut *gpu, earlier, plan, call).map(|_| Ran::default());
        }
        let mut emulator = EmulatedDevice::new(Some(self.planner.card), self.seed);
        let waivers = plan.waivers.clone();
        let (launches, hazards) =
            emulator.noting_hazards(&waivers, |emulator| self.planner.run(emulator, earlier, plan, call));
        let record = |(launch, Emulated { counters, estimate }): (Launch, _)| Launched {
            blocks: launch.blocks(),
            card: self.planner.card,
            entry: launch.entry,
            counters,
            estimate,
        };
        let ran = launches.map(|launches| {
            let launched =
                launches.into_iter().zip(emulator.launched().iter().cloned()).map(record).collect();
            Ran { launched, ..Ran::default() }
        });
        Ran::with_hazards(ran, hazards)
    }

    fn timer(&mut self, plan: Plan, call: Call, clock: Clock) -> Result<Timer<'_>, KernelError> {
        let gpu = self.gpu.as_mut().ok_or_else(|| KernelError::Unsupported("timing needs a GPU".into()))?;
        let gpu = gpu.get_mut();
        let zeroed = plan.zeroed_workspaces();
        let prepared = Prepared::new(gpu, &call, |memory| self.planner.launches(plan, &call, memory))?;
        Ok(Box::new(TimedLaunches { prepared, clock, zeroed }))
    }
}

struct TimedLaunches<'d> {
    prepared: Prepared<'d>,
    clock: Clock,
    /// The workspaces that a call needs zeroed.
    zeroed: Vec<String>,
}

impl Timed for TimedLaunches<'_> {
    fn time(&mut self, calls: u64) -> Result<Duration, KernelError> {
        self.prepared.time(self.clock, calls)
    }

    fn finish(&mut self, call: &mut Call) -> Result<(), KernelError> {
        replay(&mut self.prepared, call, &self.zeroed)?;
        self.prepared.download(call)
    }
}
