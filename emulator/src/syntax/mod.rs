//! PTX as written. The parser knows the grammar but no opcodes: those are the decoder's business.

mod lexer;
mod parser;
mod types;

use std::collections::{HashMap, HashSet};
use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::quality::FixedState;

pub(crate) use parser::parse;
pub(crate) use types::{Kind, Space, Type};

#[derive(Debug, Default)]
pub(crate) struct Source {
    /// Such as `sm_80`.
    pub target: String,
    pub variables: Vec<Variable>,
    /// Those with a body.
    pub functions: Vec<Function>,
    /// The names of the `.func`s, with or without a body.
    pub callable: HashSet<String>,
    /// The names that `.loc` refers to.
    pub files: HashMap<u32, String>,
    /// The size of the text.
    pub bytes: usize,
}

/// The highest byte of a function's address. No memory lies there.
const FUNCTION_TAG: u64 = 0x20;

impl Source {
    /// A hash, so that a pointer which comes from another module does not pass for one of this module's. It is a multiple
    /// of 16, since C++ marks pointers to virtual members in the lowest bit.
    pub fn address_of_function(&self, name: &str) -> u64 {
        FUNCTION_TAG << 56 | FixedState::default().hash_one((self.bytes, name)) >> 12 << 4
    }

    /// Whether it looks like that of a function in any module.
    pub fn is_address_of_function(address: u64) -> bool {
        address >> 56 == FUNCTION_TAG && address.is_multiple_of(16)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Variable {
    pub name: String,
    pub space: Space,
    pub element: Type,
    pub alignment: u32,
    /// In bytes; zero for an array of unstated size.
    pub size: u32,
    pub initializer: Vec<Operand>,
}

#[derive(Debug, Default)]
pub(crate) struct Function {
    pub name: String,
    pub is_entry: bool,
    pub results: Vec<Variable>,
    pub parameters: Vec<Variable>,
    pub max_threads: Option<[u32; 3]>,
    pub required_threads: Option<[u32; 3]>,
    pub required_cluster: Option<[u32; 3]>,
    pub max_cluster_blocks: Option<u32>,
    /// `.explicitcluster`
    pub needs_cluster: bool,
    pub body: Vec<Statement>,
}

impl Function {
    pub fn signature(&self) -> Signature {
        Signature::of(&self.results, &self.parameters)
    }
}

/// The sizes in bytes of what a function returns and takes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Signature {
    pub results: Vec<u32>,
    pub parameters: Vec<u32>,
}

impl Signature {
    fn of(results: &[Variable], parameters: &[Variable]) -> Self {
        let [results, parameters] = [results, parameters].map(|all| all.iter().map(|own| own.size).collect());
        Self { results, parameters }
    }
}

#[derive(Debug)]
pub(crate) enum Statement {
    Scope(Vec<Statement>),
    Label(String),
    /// The labels of `.branchtargets`, or the functions of `.calltargets`.
    Targets {
        name: String,
        members: Vec<String>,
    },
    /// `.callprototype`
    Prototype(String, Signature),
    /// One register, or with a count the family `name0`, `name1` and so on.
    Registers {
        name: String,
        count: Option<u32>,
        element: Type,
    },
    Variable(Variable),
    Instruction(Instruction),
}

/// The file number and line of the latest `.loc`, and then those of the calls that it was inlined into.
pub(crate) type Origin = Arc<[(u32, u32)]>;

#[derive(Debug)]
pub(crate) struct Instruction {
    pub line: u32,
    pub text: String,
    pub origin: Origin,
    pub guard: Option<Operand>,
    /// With its modifiers: `ld.global.f32`.
    pub opcode: String,
    pub operands: Vec<Operand>,
}

impl Instruction {
    pub fn is_call(&self) -> bool {
        matches!(self.opcode.as_str(), "call" | "call.uni")
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Operand {
    /// A register, variable or label, plus a byte offset.
    Name(String, i64),
    /// `!p`
    Not(String),
    /// `-a`
    Negative(String),
    Integer(i64),
    /// `0f3F800000`, as bits, which keep a NaN's payload.
    Single(u32),
    Double(f64),
    /// `[a]`, or `[map, {x, y}]` for a tensor copy.
    Address(Vec<Operand>),
    /// `{a, b}` or `(a, b)`
    List(Vec<Operand>),
    /// `d|p`
    Pair(Box<[Operand; 2]>),
}

impl Operand {
    /// The bits of a literal when it is read as `target`.
    pub fn literal(&self, target: Type) -> Option<u64> {
        Some(match (self, target) {
            (&Self::Integer(value), Type::PRED) => (value != 0).into(),
            (&Self::Integer(value), Type::F32) => (value as f32).to_bits().into(),
            (&Self::Integer(value), Type::F64) => (value as f64).to_bits(),
            (&Self::Integer(value), _) => value as u64,
            (&Self::Single(bits), Type { bits: 64, .. }) => f64::from(f32::from_bits(bits)).to_bits(),
            (&Self::Single(bits), Type { bits: 32, .. }) => bits.into(),
            (&Self::Double(value), Type { bits: 64, .. }) => value.to_bits(),
            (&Self::Double(value), Type { bits: 32, .. }) => (value as f32).to_bits().into(),
            _ => return None,
        })
    }
}
