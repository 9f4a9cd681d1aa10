//! Reads a pickle as data. Nothing is imported or called: a name is only compared with those of the constructors
//! of tensors, and a call of one is only recorded.

use std::collections::HashMap;

use dsconform_tensor::DType;

use crate::cause::{Cause, bail, ensure};

/// A forward pass of the largest model has about 100,000.
const MAX_VALUES: usize = 1 << 22;

/// A value's index in [`Pickle::values`]. Values may refer to each other in any way, even in a cycle.
pub(super) type Id = usize;

/// What a pickle may name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Global {
    /// `(storage, offset, shape, strides, …)`, and in its third version a type as the seventh.
    Tensor,
    /// `(tensor, …)`.
    Parameter,
    OrderedDict,
    Size,
    Storage(DType),
    Type(DType),
}

#[derive(Debug)]
pub(super) enum Value {
    /// `None`, a float, bytes, a set or a huge integer.
    Other,
    Integer(i64),
    Text(String),
    /// A list or a tuple.
    Sequence(Vec<Id>),
    /// Keys and values in turn.
    Dictionary(Vec<Id>),
    Global(Global),
    /// The key by which the archive knows a storage.
    Persistent(Id),
    /// The arguments of a call of [`Global::Tensor`].
    Tensor(Id),
}

pub(super) struct Pickle {
    pub values: Vec<Value>,
    pub root: Id,
}

const STORAGES: [(&str, DType); 11] = [
    ("Double", DType::F64),
    ("Float", DType::F32),
    ("Half", DType::F16),
    ("BFloat16", DType::BF16),
    ("Long", DType::I64),
    ("Int", DType::I32),
    ("Short", DType::I16),
    ("Char", DType::I8),
    ("Byte", DType::U8),
    ("Bool", DType::Bool),
    ("Untyped", DType::U8),
];

fn global(module: &str, name: &str) -> Result<Global, Cause> {
    let storage = STORAGES.iter().find(|(own, _)| name.strip_suffix("Storage") == Some(own));
    let known = match (module, name) {
        ("torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_tensor_v3") => {
            Some(Global::Tensor)
        }
        ("torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state") => Some(Global::Parameter),
        ("collections", "OrderedDict") => Some(Global::OrderedDict),
        ("torch", "Size") => Some(Global::Size),
        ("torch" | "torch.cuda" | "torch.storage", _) => {
            storage.map(|&(_, dtype)| Global::Storage(dtype)).or_else(|| name.parse().ok().map(Global::Type))
        }
        _ => None,
    };
    let Some(known) = known else {
        let name = format!("{module:.100}.{name:.100}").escape_debug().to_string();
        bail!("its pickle names `{name}`, which is not a tensor constructor; nothing was executed");
    };
    Ok(known)
}

#[derive(Default)]
struct Machine<'a> {
    input: &'a [u8],
    values: Vec<Value>,
    stack: Vec<Id>,
    /// Heights of the stack.
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

const MALFORMED: &str = "its pickle is malformed";

impl Pickle {
    pub fn parse(input: &[u8]) -> Result<Self, Cause> {
        let mut machine = Machine { input, ..Machine::default() };
        loop {
            match machine.take(1)?[0] {
                b'.' => return Ok(Self { root: machine.pop()?, values: machine.values }),
                opcode => machine.step(opcode)?,
            }
            let Machine { values, stack, marks, memo, .. } = &machine;
            let most = values.len().max(stack.len()).max(marks.len()).max(memo.len());
            ensure!(most <= MAX_VALUES, "its pickle has more than the limit of {MAX_VALUES} values");
        }
    }
}

impl<'a> Machine<'a> {
    fn take(&mut self, count: u64) -> Result<&'a [u8], Cause> {
        let taken = usize::try_from(count).ok().and_then(|count| self.input.split_off(..count));
        Ok(taken.ok_or("its pickle is truncated")?)
    }

    fn unsigned(&mut self, bytes: u64) -> Result<u64, Cause> {
        Ok(self.take(bytes)?.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// Bytes with a length prefix of `width` bytes.
    fn counted(&mut self, width: u64) -> Result<&'a [u8], Cause> {
        self.unsigned(width).and_then(|count| self.take(count))
    }

    fn line(&mut self) -> Result<String, Cause> {
        let length = self.input.iter().position(|&byte| byte == b'\n').unwrap_or(self.input.len());
        Ok(String::from_utf8_lossy(&self.take(length as u64 + 1)?[..length]).into_owned())
    }

    fn pop(&mut self) -> Result<Id, Cause> {
        Ok(self.stack.pop().ok_or(MALFORMED)?)
    }

    fn top(&self) -> Result<Id, Cause> {
        Ok(*self.stack.last().ok_or(MALFORMED)?)
    }

    /// The last `count` on the stack, or with `None` all since the last mark.
    fn pop_many(&mut self, count: Option<usize>) -> Result<Vec<Id>, Cause> {
        let height = count.map_or_else(|| self.marks.pop(), |count| self.stack.len().checked_sub(count));
        Ok(self.stack.split_off(height.filter(|&height| height <= self.stack.len()).ok_or(MALFORMED)?))
    }

    fn extend_top(&mut self, count: Option<usize>) -> Result<(), Cause> {
        let items = self.pop_many(count)?;
        let top = self.top()?;
        match &mut self.values[top] {
            Value::Sequence(own) | Value::Dictionary(own) => own.extend(items),
            _ => return Err(MALFORMED.into()),
        }
        Ok(())
    }

    fn step(&mut self, opcode: u8) -> Result<(), Cause> {
        match opcode {
            // PROTO and FRAME.
            0x80 => _ = self.take(1)?,
            0x95 => _ = self.take(8)?,
            b'(' => self.marks.push(self.stack.len()),
            // POP, BUILD and ADDITEMS. A state or a set holds no tensor's values.
            b'0' | b'b' => _ = self.pop()?,
            0x90 => _ = self.pop_many(None)?,
            // BINPUT, LONG_BINPUT and MEMOIZE.
            b'q' | b'r' => {
                let key = self.unsigned(if opcode == b'q' { 1 } else { 4 })?;
                self.memo.insert(key, self.top()?);
            }
            0x94 => _ = self.memo.insert(self.memo.len() as u64, self.top()?),
            // BINGET and LONG_BINGET.
            b'h' | b'j' => {
                let key = self.unsigned(if opcode == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key).ok_or(MALFORMED)?);
            }
            // APPEND, SETITEM, APPENDS and SETITEMS.
            b'a' => self.extend_top(Some(1))?,
            b's' => self.extend_top(Some(2))?,
            b'e' | b'u' => self.extend_top(None)?,
            b'R' => self.call()?,
            _ => self.value(opcode).map(|value| self.push(value))?,
        }
        Ok(())
    }

    fn push(&mut self, value: Value) {
        self.stack.push(self.values.len());
        self.values.push(value);
    }

    /// The value that `opcode` makes.
    fn value(&mut self, opcode: u8) -> Result<Value, Cause> {
        let text = |bytes| Value::Text(String::from_utf8_lossy(bytes).into_owned());
        Ok(match opcode {
            // NONE, EMPTY_SET, BINFLOAT, and bytes of three lengths.
            b'N' | 0x8f => Value::Other,
            b'G' => self.take(8).map(|_| Value::Other)?,
            b'C' => self.counted(1).map(|_| Value::Other)?,
            b'B' => self.counted(4).map(|_| Value::Other)?,
            0x8e => self.counted(8).map(|_| Value::Other)?,
            0x88 | 0x89 => Value::Integer((opcode == 0x88).into()),
            b'K' => Value::Integer(self.unsigned(1)? as i64),
            b'M' => Value::Integer(self.unsigned(2)? as i64),
            b'J' => Value::Integer((self.unsigned(4)? as i32).into()),
            // LONG1, in two's complement.
            0x8a => match self.counted(1)? {
                bytes if bytes.len() > 8 => Value::Other,
                bytes => {
                    let sign = -i64::from(bytes.last().is_some_and(|&byte| byte >= 0x80));
                    let integer =
                        bytes.iter().rev().fold(sign, |number, &byte| number << 8 | i64::from(byte));
                    Value::Integer(integer)
                }
            },
            b'U' | 0x8c => text(self.counted(1)?),
            b'T' | b'X' => text(self.counted(4)?),
            b']' | b')' => Value::Sequence(Vec::new()),
            b'}' => Value::Dictionary(Vec::new()),
            b't' => Value::Sequence(self.pop_many(None)?),
            0x85..=0x87 => Value::Sequence(self.pop_many(Some(usize::from(opcode - 0x84)))?),
            b'Q' => Value::Persistent(self.pop()?),
            b'c' => Value::Global(global(&self.line()?, &self.line()?)?),
            // STACK_GLOBAL.
            0x93 => match [self.pop()?, self.pop()?].map(|id| &self.values[id]) {
                [Value::Text(name), Value::Text(module)] => Value::Global(global(module, name)?),
                _ => return Err(MALFORMED.into()),
            },
            _ => bail!(
                "its pickle has the opcode {opcode:#04x}, which no saved tensor needs; nothing was executed"
            ),
        })
    }

    /// REDUCE.
    fn call(&mut self) -> Result<(), Cause> {
        let arguments = self.pop()?;
        let callee = self.pop()?;
        match (&self.values[callee], &self.values[arguments]) {
            (Value::Global(Global::Tensor), Value::Sequence(_)) => self.push(Value::Tensor(arguments)),
            (Value::Global(Global::OrderedDict), Value::Sequence(own)) if own.is_empty() => {
                self.push(Value::Dictionary(Vec::new()))
            }
            (Value::Global(Global::Parameter | Global::Size), Value::Sequence(own)) if !own.is_empty() => {
                self.stack.push(own[0])
            }
            _ => bail!("its pickle calls something that is not a tensor constructor; nothing was executed"),
        }
        Ok(())
    }
}
