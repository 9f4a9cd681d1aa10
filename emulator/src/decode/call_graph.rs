//! Which of a module's functions are recursive, and which a pointer can reach.

use std::collections::{HashMap, HashSet};

use crate::syntax::{Function, Instruction, Operand, Source, Statement};

/// The functions that are no kernels and have a body, by name.
pub(super) struct CallGraph<'a> {
    source: &'a Source,
    functions: HashMap<&'a str, &'a Function>,
    recursive: HashMap<&'a str, bool>,
    pointed_to: Option<Vec<&'a Function>>,
}

fn visit<'a>(body: &'a [Statement], visitor: &mut impl FnMut(&'a Instruction)) {
    for statement in body {
        match statement {
            Statement::Scope(inner) => visit(inner, visitor),
            Statement::Instruction(instruction) => visitor(instruction),
            _ => {}
        }
    }
}

pub(super) fn names(operands: &[Operand]) -> impl Iterator<Item = &str> {
    operands.iter().filter_map(|operand| match operand {
        Operand::Name(name, _) => Some(name.as_str()),
        _ => None,
    })
}

impl<'a> CallGraph<'a> {
    pub fn new(source: &'a Source) -> Self {
        let functions = source.functions.iter().rev().filter(|function| !function.is_entry);
        let functions = functions.map(|function| (function.name.as_str(), function)).collect();
        Self { source, functions, recursive: HashMap::new(), pointed_to: None }
    }

    pub fn function(&self, name: &str) -> Option<&'a Function> {
        self.functions.get(name).copied()
    }

    /// Whether direct calls lead from `function` back to it.
    pub fn is_recursive(&mut self, function: &'a Function) -> bool {
        *self.recursive.entry(&function.name).or_insert_with(|| {
            let mut reached = HashSet::new();
            let mut pending = vec![function];
            while let Some(caller) = pending.pop() {
                visit(&caller.body, &mut |instruction| {
                    let callees = names(&instruction.operands).filter(|_| instruction.is_call());
                    pending.extend(
                        callees
                            .filter(|&name| reached.insert(name))
                            .filter_map(|name| self.functions.get(name)),
                    );
                });
            }
            reached.contains(function.name.as_str())
        })
    }

    /// The functions whose address an instruction or an initialiser takes, in the module's order.
    pub fn pointed_to(&mut self) -> &[&'a Function] {
        let source = self.source;
        self.pointed_to.get_or_insert_with(|| {
            let mut named =
                HashSet::<&str>::from_iter(source.variables.iter().flat_map(|own| names(&own.initializer)));
            for function in &source.functions {
                visit(&function.body, &mut |instruction| {
                    named.extend(names(&instruction.operands).filter(|_| !instruction.is_call()));
                });
            }
            source.functions.iter().filter(|own| !own.is_entry && named.contains(own.name.as_str())).collect()
        })
    }
}
