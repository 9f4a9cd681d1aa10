//! A started candidate: it converts each call to the kernel's conventions, runs it, and converts the outputs back.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use dsconform_kernels::KernelError;
use dsconform_kernels::cuda::LAUNCHED_BLOCKS;
use dsconform_kernels::device::{Card, ChosenBlocks, Clock, Hazards};
use dsconform_tensor::{Call, DType, Tensor};
use itertools::Itertools;
use parking_lot::Mutex;

use crate::formula::{Formula, Scope};
use crate::manifest::{Implementation, WorkspaceRule};
use crate::runner::{Earlier, Plan, Runner, Workspace};
use crate::timer::InConventions;
use crate::{Conditions, HAZARDS, Manifest, Ran, Signature, Site, Timer, cuda, process, supports, traits};

/// The limit for one workspace.
const MAX_WORKSPACE_BYTES: usize = 8 << 30;

/// A user's kernel, which takes calls in the operation's own conventions.
pub struct External {
    manifest: Manifest,
    /// The operation's names, with the axes in their own order.
    signature: Signature,
    /// The manifest's `supports`, split at each `and`, and with our names for dtypes.
    supports: Vec<Formula>,
    runner: Box<dyn Runner>,
    converted: Mutex<BTreeSet<String>>,
    hazards: Mutex<Hazards>,
}

impl External {
    /// Checks `manifest` against the `signature` of its operation, and starts or loads what it names.
    pub fn start(manifest: &Manifest, signature: Signature, conditions: Conditions) -> Result<Self> {
        let start = || {
            let declarations = &manifest.declarations;
            declarations.conventions.verify(&signature)?;
            let has_starts = signature.has_tensor("row_starts");
            ensure!(
                has_starts || !declarations.row_starts,
                "`row_starts` does not apply to {}",
                signature.op
            );
            let mut names = signature.names();
            let resolve = |rule| {
                supports::resolved(rule, &signature).and_then(|rule| rule.verify(&names).map(|()| rule))
            };
            let supports: Vec<_> =
                declarations.supports.iter().map(resolve).try_collect().context("`supports`")?;
            let supports = supports.into_iter().flat_map(supports::conjuncts).collect();
            for (name, rule) in &manifest.workspaces {
                ensure!(
                    !names.contains(&name.as_str()),
                    "a workspace cannot be called `{name}`, which is a tensor, a dimension or a setting of the operation"
                );
                rule.verify(&names).with_context(|| format!("the workspace `{name}`"))?;
            }
            names.extend(manifest.workspaces.keys().map(String::as_str));
            let conditions = Conditions { card: conditions.card.or(manifest.card), ..conditions };
            let runner: Box<dyn Runner> = match &manifest.implementation {
                Implementation::Process(program) => {
                    Box::new(process::Supervisor::start(program, manifest, signature.op, &names, conditions)?)
                }
                Implementation::Cuda(source) => {
                    Box::new(cuda::Launcher::start(source, &names, manifest.device, conditions)?)
                }
                Implementation::Native(native) => Box::new(native.clone()),
            };
            Ok((supports, runner))
        };
        let (supports, runner) = start().with_context(|| manifest.to_string())?;
        Ok(Self {
            manifest: manifest.clone(),
            signature,
            supports,
            runner,
            converted: Mutex::default(),
            hazards: Mutex::default(),
        })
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

    /// A sentence that says where it runs, and which of its conventions loosen the check.
    pub fn summary(&self) -> String {
        let Site { device, hardware, software, .. } = self.site();
        let software = software.map(|software| format!(", with {software}")).unwrap_or_default();
        let start =
            format!("{} ran on {}{software}", self.manifest, hardware.unwrap_or(format!("the {device}")));
        let mut clauses = [
            vec![start],
            self.manifest.conventions().placement().in_words(),
            self.manifest.allowances().in_words(),
        ]
        .concat();
        if self.manifest.conventions().ignores_empty {
            clauses.push("queries that see no key are not judged".to_owned());
        }
        format!("{}.", clauses.join("; "))
    }

    /// A sentence for each of its waivers, and for each notice of the emulator, in the calls that have finished.
    pub fn remarks(&self) -> Vec<String> {
        self.hazards.lock().remarks(&self.manifest.conventions().waivers)
    }

    /// What its conventions keep from being judged.
    pub fn unjudged(&self) -> Vec<String> {
        let omits = self.manifest.allowances().omits;
        let omitted = omits.iter().map(|name| format!("the output `{name}`, which it omits"));
        let empty = self.manifest.conventions().ignores_empty.then(|| "queries that see no key".to_owned());
        omitted.chain(empty).collect()
    }

    /// The outputs that have come back in another type so far.
    pub fn converted(&self) -> Vec<String> {
        self.converted.lock().iter().cloned().collect()
    }

    /// Whether its manifest accepts `call`.
    pub fn takes(&self, call: &Call) -> bool {
        self.objections(call).is_empty()
    }

    /// The reasons why its manifest rejects `call`, of which only the shapes and indices matter. A formula that cannot
    /// be evaluated is not among them: running the call reports it.
    pub fn objections(&self, call: &Call) -> Vec<String> {
        let mut scope = self.scope(&self.signature, call);
        self.manifest.conventions().rename(&mut scope);
        self.unmet(&scope, call).filter_map(Result::ok).collect()
    }

    /// The whole numbers in `supports`.
    pub fn hints(&self) -> Vec<usize> {
        self.supports.iter().flat_map(supports::numbers).collect()
    }

    fn scope(&self, signature: &Signature, call: &Call) -> Scope {
        let mut scope = Scope::of(signature, call);
        let most = self.manifest.card.unwrap_or(Card::H100).multiprocessors();
        scope.set("multiprocessors", call.settings.count("multiprocessors").unwrap_or(most as usize));
        scope
    }

    /// Why it does not take `call`, whose names are in `scope`.
    fn unmet<'s>(&'s self, scope: &'s Scope, call: &Call) -> impl Iterator<Item = Result<String>> + use<'s> {
        let unmet = |rule| {
            scope
                .value(rule)
                .map(|value| (!value.is_true()).then(|| format!("the kernel needs {rule}")))
                .transpose()
        };
        let is_native = matches!(self.manifest.implementation, Implementation::Native(_));
        let is_too_far = !self.manifest.declarations.far_pages.unwrap_or(!is_native)
            && call.settings.count("first_page").is_ok_and(|page| page > 0);
        let far = is_too_far.then(|| Ok("pages past 2^32 elements need `far_pages = true`".to_owned()));
        let takes_starts = self.manifest.declarations.row_starts || self.manifest.is_own_operation();
        let lacks_starts = !takes_starts && call.inputs.contains_key("row_starts");
        let starts =
            lacks_starts.then(|| Ok("rows that start past column 0 need `row_starts = true`".to_owned()));
        self.supports.iter().filter_map(unmet).chain(far).chain(starts)
    }

    /// Describes `call` by conditions that `supports` could state.
    pub fn traits(&self, call: &Call) -> Vec<String> {
        traits::of(&self.signature, call)
    }

    /// Fills the outputs of `call`.
    pub fn run(&self, call: &mut Call) -> Result<Ran, KernelError> {
        self.follow(&[], false, call)
    }

    /// Fills the outputs of `call` after running the `earlier` calls, in one process and one loaded module. With `is_graph`, the launches of the
    /// first are replayed for the others.
    pub fn follow(&self, earlier: &[Call], is_graph: bool, call: &mut Call) -> Result<Ran, KernelError> {
        if is_graph && self.manifest.declarations.graphs == Some(false) {
            return Err(KernelError::Unsupported("it declares `graphs = false`".into()));
        }
        let calls = earlier.iter().map(|own| self.plan(own)).collect::<Result<_, _>>()?;
        let (plan, given) = self.plan(call)?;
        let mut finished = given.clone();
        let ran = self.runner.run(Earlier { calls, is_graph }, plan, &mut finished)?;
        let hazards = ran.hazards.clone();
        self.hazards.lock().merge(hazards.clone());
        let restored = self.manifest.conventions().restore(&self.signature, [&given, &finished], call);
        let ran = Ran::with_hazards(restored.map(|()| ran), hazards)?;
        ran.tunings.declare(&mut call.settings);
        if ChosenBlocks::of(&call.settings).is_some() {
            call.settings.set(LAUNCHED_BLOCKS, ran.launched.iter().map(|own| own.blocks).sum::<usize>());
        }
        self.converted.lock().extend(ran.converted.iter().cloned());
        let Some(failure) = ran.hazards.failure() else { return Ok(ran) };
        call.settings.set(HAZARDS, failure.as_str());
        Err(KernelError::Fault(failure))
    }

    /// Makes `call` resident, so that it can be timed repeatedly. Only a GPU uses `clock`.
    pub fn timer(&mut self, call: &Call, clock: Clock) -> Result<Timer<'_>, KernelError> {
        let (plan, given) = self.plan(call)?;
        let timer = self.runner.timer(plan, given, clock)?;
        let conventions = self.manifest.conventions();
        Ok(Box::new(InConventions { timer, conventions, signature: &self.signature }))
    }

    /// `call` in the candidate's conventions, if it supports it.
    fn plan(&self, call: &Call) -> Result<(Plan, Call), KernelError> {
        let unusable =
            |error: anyhow::Error| KernelError::Unavailable(format!("{}: {error:#}", self.manifest));
        let given = self.manifest.conventions().adapt(&self.signature, call)?;
        let signature = self.manifest.conventions().as_seen(&self.signature);
        let scope = self.scope(&signature, &given);
        if let Some(reason) = self.unmet(&scope, &given).next() {
            return Err(KernelError::Unsupported(reason.map_err(unusable)?));
        }
        let dtype = signature.dtype(&given);
        let workspaces =
            self.manifest.workspaces.iter().map(|(name, rule)| rule.resolve(name, dtype, &scope));
        let workspaces = match workspaces.collect::<Result<Vec<_>>>() {
            // A serving-size call may exceed the harness's workspace limit although the manifest is correct.
            Err(error) if given.inputs.values().any(Tensor::is_hollow) => {
                return Err(KernelError::Unsupported(format!("{error:#}")));
            }
            other => other.map_err(unusable)?,
        };
        let placement = self.manifest.conventions().placement();
        let waivers = self.manifest.conventions().waivers.clone();
        Ok((Plan { scope, dimensions: signature.dimensions(&given), workspaces, placement, waivers }, given))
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
