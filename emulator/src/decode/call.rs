//! `call`: of a function that is inlined, of a routine, of one that the driver provides, or of one that the emulator lacks.

use super::call_graph::{CallGraph, names};
use super::scope::{Decoded, Scopes, Symbol};
use crate::kernel::{self, Assertion, Callee, Op, Print};
use crate::registers::Slot;
use crate::syntax::{Function, Operand, Signature, Source, Space, Type};

const MAX_DEPTH: usize = 32;

pub(super) enum Call<'a> {
    /// With its results and then its arguments.
    Inlined(&'a Function, Vec<Symbol<'a>>),
    Step(Op),
}

pub(super) struct Calls<'a> {
    graph: CallGraph<'a>,
    /// The functions that need to be routines, in the order of the kernel's.
    pub routines: Vec<&'a Function>,
}

/// The `.param` variables of a call.
struct Actuals<'a> {
    results: &'a [Operand],
    arguments: &'a [Operand],
}

impl<'a> Actuals<'a> {
    /// The results, and then the arguments.
    fn symbols(&self, scopes: &mut Scopes<'a>) -> Decoded<Vec<Symbol<'a>>> {
        let bind = |operand: &'a Operand| match operand {
            Operand::Name(name, 0) => {
                scopes.find(name).filter(|symbol| matches!(symbol, Symbol::Variable(..)))
            }
            _ => None,
        };
        let symbols = self.results.iter().chain(self.arguments).map(bind).collect::<Option<_>>();
        Ok(symbols.ok_or("results and arguments must be `.param` variables")?)
    }

    /// Their local addresses.
    fn addresses(&self, scopes: &mut Scopes<'a>) -> Decoded<Vec<Slot>> {
        let symbols = self.symbols(scopes)?;
        let address = |symbol| match symbol {
            Symbol::Variable(Space::Local, start) => Ok(scopes.preset(start, Type::U32).slot),
            _ => Err("results and arguments must be `.param` variables of the caller".into()),
        };
        symbols.into_iter().map(address).collect()
    }

    fn check(&self, signature: &Signature, name: &str) -> Decoded<()> {
        match (self.results.len(), self.arguments.len())
            == (signature.results.len(), signature.parameters.len())
        {
            true => Ok(()),
            false => Err(mismatch(name)),
        }
    }
}

fn mismatch(name: &str) -> String {
    format!("the results and arguments do not match those of `{name}`")
}

fn lacking(what: &str) -> Op {
    Op::Lacking(format!("the emulator lacks {what}"))
}

/// Takes the next operand if it is a list.
fn take_list<'a>(operands: &mut &'a [Operand]) -> &'a [Operand] {
    let [Operand::List(items), rest @ ..] = *operands else { return &[] };
    *operands = rest;
    items
}

impl<'a> Calls<'a> {
    pub fn new(source: &'a Source) -> Self {
        Self { graph: CallGraph::new(source), routines: Vec::new() }
    }

    fn routine(&mut self, function: &'a Function) -> usize {
        self.routines.iter().position(|&known| std::ptr::eq(known, function)).unwrap_or_else(|| {
            self.routines.push(function);
            self.routines.len() - 1
        })
    }

    /// `depth` functions are being inlined.
    pub fn decode(
        &mut self,
        mut operands: &'a [Operand],
        scopes: &mut Scopes<'a>,
        depth: usize,
    ) -> Decoded<Call<'a>> {
        let results = take_list(&mut operands);
        let Some(target @ Operand::Name(name, 0)) = operands.split_off_first() else {
            return Err("expected a function or a register".into());
        };
        let actuals = Actuals { results, arguments: take_list(&mut operands) };
        match operands {
            [] => {}
            [Operand::Name(list, 0)] => return self.indirect(target, list, &actuals, scopes).map(Call::Step),
            _ => return Err("expected a prototype or a list of targets after the arguments".into()),
        }
        let Some(callee) = self.graph.function(name) else {
            return provided(name, &actuals, scopes).map(Call::Step);
        };
        actuals.check(&callee.signature(), name)?;
        if self.graph.is_recursive(callee) {
            return self
                .routine_call(
                    |calls| Callee::Direct(calls.routine(callee)),
                    &callee.signature(),
                    &actuals,
                    scopes,
                )
                .map(Call::Step);
        }
        if depth > MAX_DEPTH {
            return Err(format!("calls are nested deeper than the limit of {MAX_DEPTH}"));
        }
        Ok(Call::Inlined(callee, actuals.symbols(scopes)?))
    }

    fn routine_call(
        &mut self,
        callee: impl FnOnce(&mut Self) -> Callee,
        signature: &Signature,
        actuals: &Actuals<'a>,
        scopes: &mut Scopes<'a>,
    ) -> Decoded {
        if signature.parameters.contains(&0) {
            return Ok(lacking("recursive and indirect calls with a parameter of unstated size"));
        }
        let actuals = match actuals.addresses(scopes) {
            Ok(addresses) => addresses,
            Err(reason) => return Ok(Op::Lacking(reason)),
        };
        scopes.kernel.stack_pointer = Some(scopes.stack_pointer().slot);
        Ok(Op::Call(Box::new(kernel::Call { callee: callee(self), actuals })))
    }

    /// `list` names a `.callprototype`, a `.calltargets` or a table of functions.
    fn indirect(
        &mut self,
        pointer: &'a Operand,
        list: &'a str,
        actuals: &Actuals<'a>,
        scopes: &mut Scopes<'a>,
    ) -> Decoded {
        let source = scopes.source;
        let (prototype, listed) = match scopes.resolve(list)? {
            Symbol::Prototype(signature) => (Some(signature.clone()), Vec::new()),
            Symbol::Targets(listed) => (None, listed.iter().map(String::as_str).collect()),
            Symbol::Variable(_, kernel::Preset::Global(index, _)) => {
                (None, names(&source.variables[index].initializer).collect())
            }
            _ => return Err(format!("`{list}` is no prototype, and no list of functions")),
        };
        let first_listed = listed.iter().find_map(|name| self.graph.function(name)).map(Function::signature);
        let Some(signature) = prototype.or(first_listed) else {
            return Ok(lacking(&format!("the functions of `{list}`, which the module does not define")));
        };
        actuals.check(&signature, list)?;
        let pointer = scopes.input(pointer, Type::U64).or_else(|_| scopes.input(pointer, Type::U32))?;
        let fits = |function: &Function| {
            function.signature() == signature
                && (listed.is_empty() || listed.contains(&function.name.as_str()))
        };
        let callee = |calls: &mut Self| {
            let (mut targets, mut misfits) = (Vec::new(), Vec::new());
            for function in calls.graph.pointed_to().to_vec() {
                let address = source.address_of_function(&function.name);
                match fits(function) {
                    true => targets.push((address, calls.routine(function))),
                    false => misfits.push((address, function.name.clone())),
                }
            }
            Callee::Indirect { pointer, targets, misfits }
        };
        self.routine_call(callee, &signature, actuals, scopes)
    }
}

/// A call of a function that the module does not define.
fn provided<'a>(name: &str, actuals: &Actuals<'a>, scopes: &mut Scopes<'a>) -> Decoded {
    if !matches!(name, "vprintf" | "__assertfail") {
        return Ok(lacking(&format!("the function `{name}`, which the module does not define")));
    }
    let addresses = actuals.addresses(scopes)?;
    let (results, arguments) = addresses.split_at(actuals.results.len());
    Ok(match (name, results, arguments) {
        ("vprintf", [] | [_], &[format, arguments]) => {
            Op::Print(Box::new(Print { format, arguments, result: results.first().copied() }))
        }
        ("__assertfail", [], &[message, file, line, function, _character_size]) => {
            Op::FailAssertion(Box::new(Assertion { message, file, line, function }))
        }
        _ => return Err(mismatch(name)),
    })
}
