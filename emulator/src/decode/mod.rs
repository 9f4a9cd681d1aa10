//! Turns an entry's syntax into a [`Kernel`], once.
//!
//! Each family of instructions has a module whose `decode` returns `None` for other families' opcodes.
//! A decoder must consume every modifier and operand, so nothing that it does not know is ever ignored.

mod assignment;
mod asynchronous;
mod bits;
mod call;
mod call_graph;
mod communication;
mod compare;
mod convert;
mod float;
mod integer;
mod launch_control;
mod matrix;
mod memory;
mod multimem;
mod narrow;
mod reader;
mod reconvergence;
mod requirements;
mod scope;
mod stack;
mod tensor_memory;
mod video;
mod warp;

use crate::LaunchError;
use crate::kernel::{Branch, Dependence, Kernel, Op, Operands, Pc, Site, Step};
use crate::registers::Place;
use crate::syntax::{Function, Instruction, Origin, Source, Statement, Type};
use call::{Call, Calls};
use reader::Reader;
use requirements::Missing;
use scope::{Decoded, Scopes, Symbol};

const MAX_STEPS: usize = 1 << 20;

type Family = fn(&mut Reader) -> Decoded<Option<Op>>;

const FAMILIES: [Family; 14] = [
    stack::decode,
    tensor_memory::decode,
    launch_control::decode,
    multimem::decode,
    video::decode,
    asynchronous::decode,
    matrix::decode,
    memory::decode,
    warp::decode,
    compare::decode,
    convert::decode,
    bits::decode,
    float::decode,
    integer::decode,
];

/// Comparisons count, and conversions and tensor cores do not.
fn is_float_arithmetic(opcode: &str) -> bool {
    const OPCODES: &str =
        "add sub mul fma mad div rcp sqrt rsqrt ex2 lg2 sin cos tanh min max set setp atom red";
    let mut words = opcode.split('.');
    words.next().is_some_and(|first| OPCODES.split(' ').any(|own| own == first))
        && words.any(|word| ["f16", "bf16", "f32", "f64"].iter().any(|own| word.starts_with(own)))
}

pub(crate) fn decode(source: &Source, entry: &Function) -> Result<Kernel, LaunchError> {
    let missing = Missing::on(&source.target);
    let mut decoder = Decoder {
        scopes: Scopes::new(source),
        missing,
        labels: Vec::new(),
        returns: Vec::new(),
        calls: Calls::new(source),
    };
    let parameters = decoder.scopes.lay_out_parameters(entry).map_err(LaunchError::Invalid)?;
    decoder.function(entry, parameters)?;
    decoder.push(Op::Exit, None, ("exit", false), end_of(entry));
    while let Some(&function) = decoder.calls.routines.get(decoder.scopes.kernel.routines.len()) {
        let formals = decoder.scopes.open_routine(function).map_err(LaunchError::Invalid)?;
        decoder.function(function, formals)?;
        decoder.push(Op::Return, None, ("ret", false), end_of(function));
        decoder.scopes.close_routine();
    }

    let mut kernel = decoder.scopes.finish();
    kernel.files.clone_from(&source.files);
    for step in &mut kernel.steps {
        if let Op::Branch(branch) = &mut step.op {
            branch.targets.iter_mut().for_each(|target| *target = decoder.labels[*target as usize]);
        }
    }
    reconvergence::assign(&mut kernel.steps);
    communication::assign(&mut kernel);
    assignment::note_doubts(&mut kernel);
    let mut plain = 0;
    for step in kernel.steps.iter_mut().rev() {
        step.plain_successors = plain;
        let is_plain = matches!(step.op, Op::Compute(_)) && step.guard.is_none() && step.doubtful.is_empty();
        plain = if is_plain && !step.may_join { plain + 1 } else { 0 };
    }
    Ok(kernel)
}

struct Decoder<'a> {
    scopes: Scopes<'a>,
    missing: Missing<'a>,
    /// The step of each label. Until the end, branches hold indices into this.
    labels: Vec<Pc>,
    /// The label at the end of each function that is being inlined, the entry or the routine first.
    returns: Vec<u32>,
    calls: Calls<'a>,
}

fn end_of(function: &Function) -> Site {
    Site { line: 0, text: format!("the end of {}", function.name), origin: Origin::default() }
}

fn jump(label: u32) -> Op {
    Op::Branch(Branch { targets: vec![label], index: None, join: None })
}

impl<'a> Decoder<'a> {
    fn new_label(&mut self) -> u32 {
        self.labels.push(0);
        self.labels.len() as u32 - 1
    }

    fn place_label(&mut self, label: u32) {
        self.labels[label as usize] = self.scopes.kernel.steps.len() as Pc;
    }

    fn push(&mut self, op: Op, guard: Option<Place>, (name, is_float): (&str, bool), site: Site) {
        let kernel = &mut self.scopes.kernel;
        let kind =
            kernel.kinds.iter().position(|known| known.0 == name && known.1 == is_float).unwrap_or_else(
                || {
                    kernel.kinds.push((name.to_owned(), is_float));
                    kernel.kinds.len() - 1
                },
            );
        let mut operands = std::mem::take(&mut self.scopes.operands);
        let family = name.split('.').next().unwrap_or(name);
        if ["mov", "cvt", "prmt", "bfi", "shf", "lop3"].contains(&family) {
            operands.dependence = Dependence::Packing;
        }
        kernel.operands.push(Operands { is_move: name == "mov", ..operands });
        kernel.steps.push(Step {
            guard,
            op,
            kind,
            doubtful: Box::default(),
            may_join: false,
            plain_successors: 0,
        });
        kernel.sites.push(site);
    }

    /// Decodes a function in place. `bindings` stand for its results and then its parameters.
    fn function(&mut self, function: &'a Function, bindings: Vec<Symbol<'a>>) -> Result<(), LaunchError> {
        let end = self.new_label();
        self.returns.push(end);
        self.scopes.open(true);
        for (formal, actual) in function.results.iter().chain(&function.parameters).zip(bindings) {
            self.scopes.define(&formal.name, actual);
        }
        self.scope(&function.body)?;
        self.scopes.close();
        self.returns.pop();
        self.place_label(end);
        Ok(())
    }

    fn scope(&mut self, body: &'a [Statement]) -> Result<(), LaunchError> {
        self.scopes.open(false);
        for statement in body {
            match statement {
                Statement::Label(name) => {
                    let label = self.new_label();
                    self.scopes.define(name, Symbol::Label(label));
                }
                Statement::Targets { name, members } => self.scopes.define(name, Symbol::Targets(members)),
                Statement::Prototype(name, signature) => {
                    self.scopes.define(name, Symbol::Prototype(signature))
                }
                _ => {}
            }
        }
        for statement in body {
            match statement {
                Statement::Scope(inner) => self.scope(inner)?,
                Statement::Label(name) => {
                    let label = self.scopes.label(name).map_err(LaunchError::Invalid)?;
                    self.place_label(label);
                }
                Statement::Targets { .. } | Statement::Prototype(..) => {}
                Statement::Registers { name, count, element } => {
                    self.scopes.declare_registers(name, *count, *element)
                }
                Statement::Variable(variable) => {
                    self.scopes.declare(variable).map_err(LaunchError::Invalid)?
                }
                Statement::Instruction(instruction) => self.instruction(instruction)?,
            }
        }
        self.scopes.close();
        Ok(())
    }

    fn instruction(&mut self, instruction: &'a Instruction) -> Result<(), LaunchError> {
        let Instruction { line, text, .. } = instruction;
        let refuse = |reason| LaunchError::Instruction { line: *line, instruction: text.clone(), reason };
        if self.scopes.kernel.steps.len() >= MAX_STEPS {
            return Err(refuse(format!(
                "with calls inlined, the kernel exceeds the limit of {MAX_STEPS} instructions"
            )));
        }
        let site = Site { line: *line, text: text.clone(), origin: instruction.origin.clone() };
        let guard = instruction.guard.as_ref().map(|guard| self.scopes.input(guard, Type::PRED));
        let guard = guard.transpose().map_err(refuse)?;

        if !instruction.is_call() {
            let (op, kind) = match self.operation(instruction) {
                // A kernel has every routine that a pointer could reach, and may never call this one.
                Err(reason) if self.scopes.is_in_routine() => {
                    self.scopes.operands = Operands::default();
                    (Op::Lacking(reason), "call".into())
                }
                decoded => decoded.map_err(refuse)?,
            };
            self.push(op, guard, (&kind, is_float_arithmetic(&instruction.opcode)), site);
            return Ok(());
        }
        match self
            .calls
            .decode(&instruction.operands, &mut self.scopes, self.returns.len())
            .map_err(refuse)?
        {
            Call::Step(op) => self.push(op, guard, ("call", false), site),
            Call::Inlined(callee, bindings) => {
                let after = self.new_label();
                let skip = guard.map(|guard| Place { negated: !guard.negated, ..guard });
                let op = if skip.is_some() { jump(after) } else { Op::Nothing };
                self.push(op, skip, ("call", false), site.clone());
                let frame = stack::allocates(&callee.body)
                    .then(|| (self.scopes.stack_pointer(), self.scopes.scratch(Type::U32)));
                if let Some((pointer, saved)) = frame {
                    self.push(stack::copy(saved, pointer), None, ("stacksave", false), site.clone());
                }
                self.function(callee, bindings)?;
                if let Some((pointer, saved)) = frame {
                    self.push(stack::copy(pointer, saved), None, ("stackrestore", false), site);
                }
                self.place_label(after);
            }
        }
        Ok(())
    }

    /// The operation, and the kind that it is counted under.
    fn operation(&mut self, instruction: &'a Instruction) -> Decoded<(Op, String)> {
        self.missing.check(&instruction.opcode)?;
        let is_in_routine = self.scopes.is_in_routine();
        let mut reader = Reader::new(instruction, &mut self.scopes);
        let op = match reader.opcode {
            "bra" | "brx" | "ret" => {
                reader.has("uni");
                match (reader.opcode, &self.returns[..]) {
                    ("bra", _) => jump(reader.label()?),
                    ("ret", &[_, .., end]) => jump(end),
                    ("ret", &[end]) if is_in_routine => jump(end),
                    ("ret", _) => Op::Exit,
                    _ => {
                        reader.require("idx")?;
                        let index = Some(reader.slot(Type::U32)?);
                        Op::Branch(Branch { targets: reader.branch_targets()?, index, join: None })
                    }
                }
            }
            "exit" => Op::Exit,
            "trap" | "brkpt" => Op::Trap,
            _ => (FAMILIES.iter().find_map(|family| family(&mut reader).transpose()))
                .ok_or("the emulator lacks this instruction")??,
        };
        Ok((op, reader.finish()?))
    }
}
