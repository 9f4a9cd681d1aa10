//! The modules that a program has loaded, and the handles of their kernels and variables.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use cpp_demangle::{DemangleOptions, Symbol};
use dsconform_emulator::{Module, Resources};

use crate::error::{Error, INVALID_HANDLE, NOT_FOUND, Result};
use crate::image::Ptx;

/// A module's PTX, parsed.
pub struct Code {
    pub module: Module,
    /// Whether Triton compiled it, and so may have given several threads the same work.
    pub is_triton: bool,
}

impl Code {
    fn parse(Ptx { text, registers }: Ptx) -> std::result::Result<Self, String> {
        let module = Module::parse(&text).map_err(|error| format!("the emulator cannot read its {error}"))?;
        // A cubin keeps no comment or producer. These are LLVM's labels, Triton's fixed block, and its scratch pointer.
        let is_triton =
            ["$L__func_begin0:", ".reqntid", ".ptr .global .align 1"].iter().all(|mark| text.contains(mark));
        Ok(Self { module: module.with_registers(registers), is_triton })
    }
}

type Loaded = std::result::Result<Code, String>;
/// torch registers thousands of modules that never run, so each is read when it is first needed.
type LazyCode = LazyLock<Loaded, Box<dyn FnOnce() -> Loaded + Send>>;

/// A kernel or a variable of a module.
#[derive(Clone)]
pub struct Item {
    code: Arc<LazyCode>,
    pub name: String,
    /// The dynamic shared memory that the program has asked to be allowed.
    pub shared_limit: Option<u32>,
}

impl Item {
    /// As in the source, without the parameters.
    pub fn shown_name(&self) -> String {
        let options = DemangleOptions::new().no_params().no_return_type().hide_expression_literal_types();
        let symbol = Symbol::new(&self.name).ok().filter(|_| self.name.starts_with("_Z"));
        symbol
            .and_then(|symbol| symbol.demangle_with_options(&options).ok())
            .unwrap_or_else(|| self.name.clone())
    }

    pub fn gap(&self, cause: impl std::fmt::Display) -> Error {
        Error::Gap(format!("cannot run `{}`: {cause}", self.shown_name()))
    }

    pub fn code(&self) -> Result<&Code> {
        self.code.as_ref().as_ref().map_err(|cause| match self.name.starts_with("_ZN2at6native") {
            true => self.gap("it is torch's own, and should have run on the CPU. Does this Python have the package dsconform?"),
            false => self.gap(cause),
        })
    }

    pub fn resources(&self) -> Result<Resources> {
        self.code()?.module.resources(&self.name).map_err(|error| self.gap(error))
    }
}

#[derive(Default)]
pub struct Kernels {
    modules: HashMap<usize, Arc<LazyCode>>,
    /// By the address of the host's stub, or by a handle of ours.
    items: HashMap<usize, Item>,
    handles: HashMap<(usize, String), usize>,
}

/// An address that nothing else has. Programs may read the first word of a handle.
pub fn new_handle() -> usize {
    std::ptr::from_mut(Box::leak(Box::new(0usize))) as usize
}

impl Kernels {
    pub fn load(&mut self, ptx: impl FnOnce() -> std::result::Result<Ptx, String> + Send + 'static) -> usize {
        let handle = new_handle();
        self.modules.insert(handle, Arc::new(LazyLock::new(Box::new(|| Code::parse(ptx()?)))));
        handle
    }

    /// Graphs keep the kernels that they have captured.
    pub fn unload(&mut self, module: usize) {
        self.modules.remove(&module);
        for (_, item) in self.handles.extract_if(|(owner, _), _| *owner == module) {
            self.items.remove(&item);
        }
    }

    fn item_of(&self, module: usize, name: String) -> Result<Item> {
        Ok(Item { code: self.modules.get(&module).ok_or(INVALID_HANDLE)?.clone(), name, shared_limit: None })
    }

    /// Lets the host's `address` stand for a kernel or a variable.
    pub fn register(&mut self, module: usize, address: usize, name: String) -> Result {
        self.items.insert(address, self.item_of(module, name)?);
        Ok(())
    }

    /// The handle of a variable or a kernel that may not exist.
    pub fn handle(&mut self, module: usize, name: &str) -> Result<usize> {
        let handle = *self.handles.entry((module, name.to_owned())).or_insert_with(new_handle);
        if !self.items.contains_key(&handle) {
            self.register(module, handle, name.to_owned())?;
        }
        Ok(handle)
    }

    pub fn entries(&self, module: usize) -> Result<Vec<String>> {
        let item = self.item_of(module, "a module".into())?;
        Ok(item.code()?.module.entries().map(str::to_owned).collect())
    }

    pub fn kernel(&mut self, module: usize, name: &str) -> Result<usize> {
        let item = self.item_of(module, name.to_owned())?;
        let exists = item.code()?.module.entries().any(|entry| entry == name);
        if exists { self.handle(module, name) } else { Err(NOT_FOUND.into()) }
    }

    pub fn get(&mut self, handle: usize) -> Result<&mut Item> {
        self.items.get_mut(&handle).ok_or_else(|| {
            Error::Gap(
                "a kernel was loaded before the emulated GPU was there. Import its module later, or run the program \
                 with `dsconform emulate`"
                    .into(),
            )
        })
    }
}
