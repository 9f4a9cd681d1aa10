//! Consumes one instruction's modifiers and operands, and builds computations from them.

use super::scope::{Decoded, Scopes, Symbol};
use crate::kernel::{Address, Op, Preset};
use crate::registers::{Place, Slot, Values, Word, lane_by_lane, vectorized};
use crate::syntax::{Instruction, Operand, Space, Type};

pub(super) struct Reader<'r, 'a> {
    /// Without modifiers.
    pub opcode: &'a str,
    pub scopes: &'r mut Scopes<'a>,
    /// What the instruction is counted as.
    pub kind: String,
    /// Whether a modifier is `.shared::cluster`.
    names_cluster: bool,
    modifiers: Vec<&'a str>,
    operands: &'a [Operand],
}

pub(super) fn unsupported<T>() -> Decoded<T> {
    Err("the emulator lacks this form of the instruction".into())
}

/// Modifiers, taken in any order.
impl<'r, 'a> Reader<'r, 'a> {
    pub fn new(instruction: &'a Instruction, scopes: &'r mut Scopes<'a>) -> Self {
        let mut words = instruction.opcode.split('.');
        let opcode = words.next().unwrap_or_default();
        Self {
            opcode,
            scopes,
            kind: opcode.to_owned(),
            names_cluster: instruction.opcode.contains(".shared::cluster"),
            modifiers: words.collect(),
            operands: &instruction.operands,
        }
    }

    /// Checks that nothing is left over, and returns the instruction's kind.
    pub fn finish(self) -> Decoded<String> {
        match (self.modifiers.first(), self.operands) {
            (Some(modifier), _) => Err(format!("the emulator lacks `.{modifier}` on this instruction")),
            (None, []) => Ok(self.kind),
            (None, _) => Err("there are too many operands".into()),
        }
    }

    /// Takes the first modifier that `convert` accepts.
    pub fn take<T>(&mut self, convert: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let (index, value) =
            self.modifiers.iter().enumerate().find_map(|(index, word)| Some((index, convert(word)?)))?;
        self.modifiers.remove(index);
        Some(value)
    }

    pub fn one_of(&mut self, words: &[&str]) -> Option<&'a str> {
        self.take(|word| words.contains(&word).then_some(word))
    }

    pub fn choose<T: Copy>(&mut self, table: &[(&str, T)]) -> Option<T> {
        self.take(|word| table.iter().find(|(name, _)| *name == word).map(|&(_, value)| value))
    }

    pub fn has(&mut self, word: &str) -> bool {
        self.one_of(&[word]).is_some()
    }

    pub fn require(&mut self, word: &str) -> Decoded<()> {
        if self.has(word) {
            Ok(())
        } else {
            Err(format!("the emulator runs this instruction only with `.{word}`"))
        }
    }

    pub fn require_all(&mut self, words: &[&str]) -> Decoded<()> {
        words.iter().try_for_each(|word| self.require(word))
    }

    /// Takes the next state space. An instruction without one uses generic addresses.
    pub fn space(&mut self) -> Space {
        self.take(Space::parse).unwrap_or(Space::Generic)
    }

    /// Takes the next type.
    pub fn element(&mut self) -> Decoded<Type> {
        self.take(Type::parse).map_or_else(unsupported, Ok)
    }

    /// Takes the type `name`, which [`Type`] lacks, and says whether it came before every other type.
    pub fn take_rare_type(&mut self, name: &str) -> Option<bool> {
        let index = self.modifiers.iter().position(|&word| word == name)?;
        self.modifiers.remove(index);
        Some(self.modifiers[..index].iter().all(|word| Type::parse(word).is_none()))
    }

    pub fn is_float(&self) -> bool {
        self.modifiers
            .iter()
            .find_map(|word| Type::parse(word))
            .is_some_and(|element| element.format().is_some())
    }
}

/// Operands, taken from left to right.
impl<'a> Reader<'_, 'a> {
    pub fn remaining(&self) -> &'a [Operand] {
        self.operands
    }

    pub fn operand(&mut self) -> Decoded<&'a Operand> {
        Ok(self.operands.split_off_first().ok_or("an operand is missing")?)
    }

    pub fn input(&mut self, element: Type) -> Decoded<Place> {
        let operand = self.operand()?;
        self.scopes.input(operand, element)
    }

    pub fn output(&mut self, element: Type) -> Decoded<Place> {
        let operand = self.operand()?;
        self.scopes.output(operand, element)
    }

    /// An input that may not be negated.
    pub fn slot(&mut self, element: Type) -> Decoded<Slot> {
        let place = self.input(element)?;
        if place.negated { unsupported() } else { Ok(place.slot) }
    }

    pub fn inputs(&mut self, elements: &[Type]) -> Decoded<Vec<Place>> {
        elements.iter().map(|&element| self.input(element)).collect()
    }

    /// `d`, or `d|p` with a predicate.
    pub fn output_pair(&mut self, element: Type) -> Decoded<Vec<Place>> {
        Ok(match self.operand()? {
            Operand::Pair(pair) => {
                vec![self.scopes.output(&pair[0], element)?, self.scopes.output(&pair[1], Type::PRED)?]
            }
            single => vec![self.scopes.output(single, element)?],
        })
    }

    /// The next operand, a register of 128 bits, as its low and high halves.
    pub fn halves(&mut self, is_output: bool) -> Decoded<Vec<Place>> {
        let operand = self.operand()?;
        self.scopes.halves(operand, is_output)
    }

    fn vector(&mut self, count: usize) -> Decoded<&'a [Operand]> {
        match self.operand()? {
            Operand::List(items) if items.len() == count => Ok(items),
            single if count == 1 => Ok(std::slice::from_ref(single)),
            _ => Err(format!("expected a vector of {count} elements")),
        }
    }

    pub fn input_vector(&mut self, element: Type, count: usize) -> Decoded<Vec<Place>> {
        self.vector(count)?.iter().map(|item| self.scopes.input(item, element)).collect()
    }

    pub fn output_vector(&mut self, element: Type, count: usize) -> Decoded<Vec<Place>> {
        self.vector(count)?.iter().map(|item| self.scopes.output(item, element)).collect()
    }

    pub fn integer(&mut self) -> Decoded<u32> {
        match *self.operand()? {
            Operand::Integer(value) => value.try_into().map_err(|_| format!("{value} is out of range")),
            _ => Err("expected an integer literal".into()),
        }
    }

    fn name(&mut self) -> Decoded<&'a str> {
        match self.operand()? {
            Operand::Name(name, 0) => Ok(name),
            _ => Err("expected a label".into()),
        }
    }

    pub fn label(&mut self) -> Decoded<u32> {
        let name = self.name()?;
        self.scopes.label(name)
    }

    pub fn branch_targets(&mut self) -> Decoded<Vec<u32>> {
        let name = self.name()?;
        match self.scopes.find(name) {
            Some(Symbol::Targets(labels)) => labels.iter().map(|label| self.scopes.label(label)).collect(),
            _ => Err(format!("`{name}` is not a list of branch targets")),
        }
    }

    /// The next operand if there is one, or else a constant.
    pub fn slot_or(&mut self, default: u64) -> Decoded<Slot> {
        if self.operands.is_empty() { Ok(self.literal(default)) } else { self.slot(Type::U32) }
    }

    pub fn literal(&mut self, value: u64) -> Slot {
        self.scopes.preset(Preset::Literal(value), Type::U32).slot
    }

    /// What stands in the next operand's brackets.
    pub fn bracketed(&mut self) -> Decoded<&'a [Operand]> {
        match self.operand()? {
            Operand::Address(parts) => Ok(parts),
            _ => Err("expected an address in brackets".into()),
        }
    }

    pub fn address(&mut self, space: Space) -> Decoded<Address> {
        match self.bracketed()? {
            [operand] => self.address_from(operand, space),
            _ => unsupported(),
        }
    }

    /// The operands of a load, `values, [address]`, or those of a store, `[address], values`.
    pub fn transfer(
        &mut self,
        space: Space,
        stores: bool,
        element: Type,
        count: usize,
    ) -> Decoded<(Address, Vec<Place>)> {
        if stores {
            return Ok((self.address(space)?, self.input_vector(element, count)?));
        }
        let values = self.output_vector(element, count)?;
        Ok((self.address(space)?, values))
    }

    pub fn address_from(&mut self, operand: &'a Operand, space: Space) -> Decoded<Address> {
        let cluster_wide = self.names_cluster || space == Space::Generic;
        let Operand::Name(ref name, offset) = *operand else {
            let base = self.scopes.input(operand, Type::U64)?;
            return Ok(Address { space, base, offset: 0, cluster_wide });
        };
        let (space, base) = match self.scopes.resolve(name)? {
            Symbol::Register(slot, element) if matches!(element.bits, 32 | 64) => {
                self.scopes.operands.read.push(slot);
                (space, Place { slot, element, wide: element.bits == 64, negated: false })
            }
            Symbol::Variable(home, start)
                if home == space
                    || space == Space::Generic
                    || (home, space) == (Space::Local, Space::Param) =>
            {
                (home, self.scopes.preset(start, Type::U64))
            }
            _ => return Err("the address is not one of this state space".into()),
        };
        Ok(Address { space, base, offset, cluster_wide })
    }
}

/// Computations. `types` are those of the result and then of the inputs, in the operands' order.
impl Reader<'_, '_> {
    pub fn slots(&mut self, types: &[Type]) -> Decoded<(Slot, [Slot; 3])> {
        let output = self.output(types[0])?;
        if output.wide != (types[0].bits == 64) {
            return Err("the result's register is wider than its type".into());
        }
        let mut inputs = [output.slot; 3];
        for (slot, &element) in inputs.iter_mut().zip(&types[1..]) {
            *slot = self.slot(element)?;
        }
        Ok((output.slot, inputs))
    }

    pub fn map1<A: Word, D: Word>(
        &mut self,
        types: [Type; 2],
        function: impl Fn(A) -> D + Send + Sync + 'static,
    ) -> Decoded {
        let (output, inputs) = self.slots(&types)?;
        Ok(Op::Compute(vectorized(
            output,
            inputs,
            #[inline(always)]
            move |a, (), ()| function(a),
        )))
    }

    pub fn map2<A: Word, B: Word, D: Word>(
        &mut self,
        types: [Type; 3],
        function: impl Fn(A, B) -> D + Send + Sync + 'static,
    ) -> Decoded {
        let (output, inputs) = self.slots(&types)?;
        Ok(Op::Compute(vectorized(
            output,
            inputs,
            #[inline(always)]
            move |a, b, ()| function(a, b),
        )))
    }

    pub fn map3<A: Word, B: Word, C: Word, D: Word>(
        &mut self,
        types: [Type; 4],
        function: impl Fn(A, B, C) -> D + Send + Sync + 'static,
    ) -> Decoded {
        let (output, inputs) = self.slots(&types)?;
        Ok(Op::Compute(vectorized(output, inputs, function)))
    }

    /// For what is rare or does not vectorise: see [`lane_by_lane`].
    pub fn general(
        &mut self,
        types: &[Type],
        function: impl Fn(&Values) -> i128 + Send + Sync + 'static,
    ) -> Decoded {
        let output = self.output(types[0])?;
        let inputs = self.inputs(&types[1..])?;
        Ok(general(vec![output], inputs, move |values| [function(values), 0, 0, 0]))
    }
}

pub(super) fn general(
    outputs: Vec<Place>,
    inputs: Vec<Place>,
    function: impl Fn(&Values) -> Values + Send + Sync + 'static,
) -> Op {
    Op::Compute(lane_by_lane(outputs, inputs, Box::new(function)))
}

/// Evaluates `$body` with `$word` as `u64` or `u32`: enough where signs and high bits do not matter.
macro_rules! by_width {
    ($element:expr, $word:ident => $body:expr) => {
        if $element.bits == 64 {
            type $word = u64;
            $body
        } else {
            type $word = u32;
            $body
        }
    };
}

/// Evaluates `$body` with `$word` as the host's integer type for `$element`.
macro_rules! by_integer {
    ($element:expr, $word:ident => $body:expr) => {
        by_integer!($element, $word => $body; (16, false, u16) (16, true, i16) (32, false, u32) (32, true, i32)
            (64, false, u64) (64, true, i64))
    };
    ($element:expr, $word:ident => $body:expr; $(($bits:literal, $signed:literal, $host:ty))*) => {
        match ($element.bits, $element.is_signed()) {
            $(($bits, $signed) => {
                type $word = $host;
                $body
            })*
            _ => unsupported(),
        }
    };
}

pub(super) use {by_integer, by_width};
