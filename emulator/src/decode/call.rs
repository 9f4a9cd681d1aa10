//! `call`: of a function that is inlined, of one that the driver provides, or of one that the emulator lacks.

use super::scope::{Decoded, Scopes, Symbol};
use crate::kernel::{Assertion, Op, Preset, Print};
use crate::syntax::{Function, Operand, Space};

const MAX_DEPTH: usize = 32;

pub(super) enum Call<'a> {
    /// With its results and then its arguments.
    Inlined(&'a Function, Vec<Symbol<'a>>),
    Step(Op),
}

/// `callers` are the functions that are being inlined.
pub(super) fn decode<'a>(
    operands: &'a [Operand],
    scopes: &mut Scopes<'a>,
    callers: &[&str],
) -> Decoded<Call<'a>> {
    let lacking = |what: &str| Ok(Call::Step(Op::Lacking(format!("the emulator lacks {what}"))));
    let (results, name, arguments) = match operands {
        [Operand::List(results), Operand::Name(name, 0), Operand::List(arguments)] => {
            (&results[..], name, &arguments[..])
        }
        [Operand::List(results), Operand::Name(name, 0)] => (&results[..], name, &[][..]),
        [Operand::Name(name, 0), Operand::List(arguments)] => (&[][..], name, &arguments[..]),
        [Operand::Name(name, 0)] => (&[][..], name, &[][..]),
        _ => return lacking("indirect calls"),
    };
    let source = scopes.source;
    let bind = |operand: &'a Operand| match operand {
        Operand::Name(name, 0) => scopes.find(name).filter(|symbol| matches!(symbol, Symbol::Variable(..))),
        _ => None,
    };
    let bindings = results.iter().chain(arguments).map(bind).collect::<Option<Vec<_>>>();
    let bindings = bindings.ok_or("results and arguments must be `.param` variables");
    let mismatch = || format!("the results and arguments do not match those of `{name}`");

    if let Some(callee) =
        source.functions.iter().find(|function| !function.is_entry && function.name == *name)
    {
        if callers.contains(&name.as_str()) {
            return lacking("recursion");
        }
        if callers.len() > MAX_DEPTH {
            return Err(format!("calls are nested deeper than the limit of {MAX_DEPTH}"));
        }
        if (results.len(), arguments.len()) != (callee.results.len(), callee.parameters.len()) {
            return Err(mismatch());
        }
        return Ok(Call::Inlined(callee, bindings?));
    }
    if !matches!(name.as_str(), "vprintf" | "__assertfail") {
        return lacking(&format!("the function `{name}`, which the module does not define"));
    }
    let local_address = |symbol| match symbol {
        Symbol::Variable(Space::Local, Preset::Literal(address)) => Some(address),
        _ => None,
    };
    let addresses =
        bindings?.into_iter().map(local_address).collect::<Option<Vec<_>>>().ok_or_else(mismatch)?;
    let (results, arguments) = addresses.split_at(results.len());
    Ok(Call::Step(match (name.as_str(), results, arguments) {
        ("vprintf", [] | [_], &[format, arguments]) => {
            Op::Print(Box::new(Print { format, arguments, result: results.first().copied() }))
        }
        ("__assertfail", [], &[message, file, line, function, _character_size]) => {
            Op::FailAssertion(Box::new(Assertion { message, file, line, function }))
        }
        _ => return Err(mismatch()),
    }))
}
