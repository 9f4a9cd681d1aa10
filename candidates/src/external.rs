//! A candidate that is ready for calls.

use anyhow::{Context, Result, ensure};
use dsconform_kernels::KernelError;
use dsconform_kernels::cuda::LAUNCHED_BLOCKS;
use dsconform_kernels::device::{Card, ChosenBlocks, Clock};
use dsconform_tensor::{Call, DType, Tensor};

use crate::formula::Scope;
use crate::manifest::{Implementation, WorkspaceRule};
use crate::runner::{Earlier, Plan, Runner, Workspace};
use crate::timer::InConventions;
use crate::{Conditions, Manifest, Ran, Signature, Site, Timer, cuda, process, traits};

/// Of one workspace.
const MAX_WORKSPACE_BYTES: usize = 8 << 30;

/// A user's kernel, which takes calls in the operation's own conventions.
pub struct External {
    manifest: Manifest,
    /// The operation's names, with the axes in their own order.
    signature: Signature,
    runner: Box<dyn Runner>,
}

impl External {
    /// Holds `manifest` against the `signature` of its operation, and starts or loads what it names.
    pub fn start(manifest: &Manifest, signature: Signature, conditions: Conditions) -> Result<Self> {
        let start = || {
            let declarations = &manifest.declarations;
            declarations.conventions.verify(&signature)?;
            let mut names = signature.names();
            declarations.supports.iter().try_for_each(|rule| rule.verify(&names)).context("`supports`")?;
            for (name, rule) in &manifest.workspaces {
                ensure!(!names.contains(&name.as_str()), "the workspace `{name}` needs a name of its own");
                rule.verify(&names).with_context(|| format!("the workspace `{name}`"))?;
            }
            names.extend(manifest.workspaces.keys().map(String::as_str));
            let conditions = Conditions { card: conditions.card.or(manifest.card), ..conditions };
            let runner: Box<dyn Runner> = match &manifest.implementation {
                Implementation::Process(program) => Box::new(process::Supervisor::start(
                    program,
                    (signature.op, &names),
                    (manifest.device, manifest.allowances().omits),
                    conditions,
                )?),
                Implementation::Cuda(source) => {
                    Box::new(cuda::Launcher::start(source, &names, manifest.device, conditions)?)
                }
                Implementation::Native(native) => Box::new(native.clone()),
            };
            Ok(runner)
        };
        let runner = start().with_context(|| manifest.to_string())?;
        Ok(Self { manifest: manifest.clone(), signature, runner })
    }

    /// What it was started from.
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// Its name in reports.
    pub fn name(&self) -> &str {
        &self.manifest.name
    }

    /// Where it runs.
    pub fn site(&self) -> Site {
        self.runner.site()
    }

    /// Where it runs, and all that it is excused from.
    pub fn summary(&self) -> String {
        let Site { device, hardware, software, .. } = self.site();
        let software = software.map(|software| format!(", with {software}")).unwrap_or_default();
        let start =
            format!("{} ran on {}{software}", self.manifest, hardware.unwrap_or(format!("the {device}")));
        let mut clauses = [vec![start], self.manifest.allowances().in_words()].concat();
        if self.manifest.declarations.conventions.ignores_empty {
            clauses.push("queries that see no key are not judged".to_owned());
        }
        format!("{}.", clauses.join("; "))
    }

    /// Whether its file lets it take `call`.
    pub fn takes(&self, call: &Call) -> bool {
        self.plan(call).is_ok()
    }

    /// What sets `call` apart in kind, as conditions that `supports` could state.
    pub fn traits(&self, call: &Call) -> Vec<String> {
        traits::of(&self.signature, call)
    }

    /// Fills the outputs of `call`.
    pub fn run(&self, call: &mut Call) -> Result<Ran, KernelError> {
        self.follow(&[], false, call)
    }

    /// The same after the `earlier` calls, in one process and one loaded module. With `is_graph`, the launches of the
    /// first are replayed for the others.
    pub fn follow(&self, earlier: &[Call], is_graph: bool, call: &mut Call) -> Result<Ran, KernelError> {
        let calls = earlier.iter().map(|own| self.plan(own)).collect::<Result<_, _>>()?;
        let (plan, given) = self.plan(call)?;
        let mut finished = given.clone();
        let ran = self.runner.run(Earlier { calls, is_graph }, plan, &mut finished)?;
        self.manifest.declarations.conventions.restore(&self.signature, [&given, &finished], call)?;
        self.manifest.allowances().declare(self.signature.dtype(call), &mut call.settings);
        ran.tunings.declare(&mut call.settings);
        if ChosenBlocks::of(&call.settings).is_some() {
            call.settings.set(LAUNCHED_BLOCKS, ran.launched.iter().map(|own| own.blocks).sum::<usize>());
        }
        Ok(ran)
    }

    /// Makes `call` resident, to be computed again and again. `clock` is for a GPU.
    pub fn timer(&mut self, call: &Call, clock: Clock) -> Result<Timer<'_>, KernelError> {
        let (plan, given) = self.plan(call)?;
        let timer = self.runner.timer(plan, given, clock)?;
        Ok(Box::new(InConventions { timer, manifest: &self.manifest, signature: &self.signature }))
    }

    /// `call` in the candidate's conventions, if it supports it.
    fn plan(&self, call: &Call) -> Result<(Plan, Call), KernelError> {
        let unusable =
            |error: anyhow::Error| KernelError::Unavailable(format!("{}: {error:#}", self.manifest));
        let declarations = &self.manifest.declarations;
        let given = declarations.conventions.adapt(&self.signature, call)?;
        let signature = declarations.conventions.as_seen(&self.signature);
        let mut scope = Scope::of(&signature, &given);
        let most = self.manifest.card.unwrap_or(Card::H100).multiprocessors() as usize;
        scope.set("multiprocessors", given.settings.count("multiprocessors").unwrap_or(most));
        for rule in &declarations.supports {
            if !scope.value(rule).map_err(unusable)?.is_true() {
                return Err(KernelError::Unsupported(format!("it needs {rule}")));
            }
        }
        let takes_far_pages = declarations.far_pages.unwrap_or(match &self.manifest.implementation {
            Implementation::Process(program) => program.has_triton,
            Implementation::Cuda(_) => true,
            Implementation::Native(_) => false,
        });
        if !takes_far_pages && given.settings.count("first_page").is_ok_and(|page| page > 0) {
            return Err(KernelError::Unsupported("pages past 2^32 elements need `far_pages = true`".into()));
        }
        let dtype = signature.dtype(&given);
        let workspaces =
            self.manifest.workspaces.iter().map(|(name, rule)| rule.resolve(name, dtype, &scope));
        let workspaces = workspaces.collect::<Result<Vec<_>>>().map_err(unusable)?;
        Ok((Plan { scope, dimensions: signature.dimensions(&given), workspaces }, given))
    }
}

impl WorkspaceRule {
    fn dtype(&self, activation: DType) -> Result<DType> {
        Ok(if self.dtype == "T" { activation } else { self.dtype.parse()? })
    }

    fn verify(&self, names: &[&str]) -> Result<()> {
        self.dtype(DType::F32)?;
        self.shape.iter().try_for_each(|extent| extent.verify(names))
    }

    fn resolve(&self, name: &str, activation: DType, scope: &Scope) -> Result<Workspace> {
        let shape = self.shape.iter().map(|extent| scope.count(extent)).collect::<Result<Vec<_>>>()?;
        let dtype = self.dtype(activation)?;
        let bytes = Tensor::byte_size(dtype, &shape).filter(|&bytes| bytes <= MAX_WORKSPACE_BYTES);
        let bytes =
            bytes.with_context(|| format!("the workspace `{name}` is larger than the limit of 8 GiB"))?;
        Ok(Workspace { name: name.to_owned(), dtype, shape, bytes, is_zeroed: self.zeroed })
    }
}
