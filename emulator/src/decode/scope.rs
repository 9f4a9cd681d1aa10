//! Name resolution: registers get slots, and variables get addresses.

use std::collections::HashMap;

use crate::kernel::{Kernel, Op, Operands, Preset, Routine, SharedVariable};
use crate::registers::{Place, Slot};
use crate::syntax::{Function, Operand, Signature, Source, Space, Type, Variable};

const MAX_PARAMETER_BYTES: u32 = 32764;
const MAX_LOCAL_BYTES: u32 = 512 * 1024;
/// For `alloca` and the frames of routines. A GPU has 1 KiB, unless the program raises that.
const STACK_BYTES: u32 = 16 * 1024;
const MAX_STATIC_SHARED_BYTES: u32 = 48 * 1024;
/// GPUs reserve the first KiB of shared memory, and kernels count on dynamic memory being as well aligned.
const SHARED_START: u32 = 1024;
/// The least gap between shared variables, and their least alignment.
const SHARED_GAP: u32 = 256;

/// A value, or why the instruction cannot run.
pub(super) type Decoded<T = Op> = Result<T, String>;

#[derive(Clone, Copy)]
pub(super) enum Symbol<'a> {
    Register(Slot, Type),
    /// A variable's space, and its address there.
    Variable(Space, Preset),
    Label(u32),
    Targets(&'a [String]),
    Prototype(&'a Signature),
}

#[derive(Default)]
struct Scope<'a> {
    symbols: HashMap<&'a str, Symbol<'a>>,
    /// Families such as `%r<100>`. A member gets its slot when it is first named.
    families: HashMap<&'a str, (u32, Type)>,
    /// Whether the scopes further out belong to a caller.
    starts_function: bool,
    /// The end of the local memory in use.
    local_end: u32,
}

pub(super) struct Scopes<'a> {
    pub kernel: Kernel,
    /// The registers of the instruction being decoded.
    pub operands: Operands,
    pub source: &'a Source,
    stack: Vec<Scope<'a>>,
    presets: HashMap<(Preset, bool), Slot>,
    /// Shared variables by identity, since each inlined copy of a function must see the same one.
    shared: HashMap<*const Variable, u32>,
    dynamic_alignment: u32,
    carry: Option<Slot>,
    /// The routine being decoded, which is the next of the kernel's. Local variables then lie in its frame.
    routine: Option<Routine>,
}

fn special_register(name: &str) -> Option<Preset> {
    if let Some((vector, axis)) = name.split_once('.') {
        let axis = ["x", "y", "z"].iter().position(|known| *known == axis)?;
        return match vector {
            "%tid" => Some(Preset::Thread(axis)),
            "%ntid" => Some(Preset::BlockSize(axis)),
            "%ctaid" => Some(Preset::Block(axis)),
            "%nctaid" => Some(Preset::GridSize(axis)),
            "%clusterid" => Some(Preset::Cluster(axis)),
            "%nclusterid" => Some(Preset::ClusterCount(axis)),
            "%cluster_ctaid" => Some(Preset::BlockInCluster(axis)),
            "%cluster_nctaid" => Some(Preset::ClusterSize(axis)),
            _ => None,
        };
    }
    Some(match name {
        "%laneid" => Preset::Lane,
        "%warpid" => Preset::Warp,
        "%nwarpid" => Preset::Literal(64),
        "%cluster_ctarank" => Preset::Rank,
        "%cluster_nctarank" => Preset::Ranks,
        "%is_explicit_cluster" => Preset::HasClusters,
        "%gridid" => Preset::Literal(1),
        "%envreg1" => Preset::GridBarrier { is_high: true },
        "%envreg2" => Preset::GridBarrier { is_high: false },
        "%smid" => Preset::SmId,
        "%nsmid" => Preset::SmCount,
        "%dynamic_smem_size" => Preset::DynamicSharedBytes,
        "%lanemask_lt" => Preset::LaneMask([true, false, false]),
        "%lanemask_le" => Preset::LaneMask([true, true, false]),
        "%lanemask_eq" => Preset::LaneMask([false, true, false]),
        "%lanemask_ge" => Preset::LaneMask([false, true, true]),
        "%lanemask_gt" => Preset::LaneMask([false, false, true]),
        _ => return None,
    })
}

/// Places `variable` at `end` or after it, moves `end` past it, and returns its address.
fn append(end: &mut u32, variable: &Variable, limit: u32, what: &str) -> Decoded<u32> {
    let start = end.next_multiple_of(variable.alignment);
    *end = start + variable.size;
    if *end > limit {
        return Err(format!("`{}` takes {what} past the limit of {limit} bytes", variable.name));
    }
    Ok(start)
}

/// Declarations.
impl<'a> Scopes<'a> {
    pub fn new(source: &'a Source) -> Self {
        Self {
            kernel: Kernel::default(),
            operands: Operands::default(),
            source,
            stack: Vec::new(),
            presets: HashMap::new(),
            shared: HashMap::new(),
            dynamic_alignment: SHARED_START,
            carry: None,
            routine: None,
        }
    }

    pub fn finish(mut self) -> Kernel {
        if self.presets.contains_key(&(Preset::StackPointer, false)) {
            self.kernel.stack_start = self.kernel.local_bytes;
            self.kernel.local_bytes += STACK_BYTES;
        }
        self.kernel.dynamic_shared_start = self.next_shared_address(self.dynamic_alignment);
        self.kernel
    }

    pub fn open(&mut self, starts_function: bool) {
        let local_end = self.stack.last().map_or(0, |outer| outer.local_end);
        self.stack.push(Scope { starts_function, local_end, ..Scope::default() });
    }

    pub fn close(&mut self) {
        self.stack.pop();
    }

    /// Starts a routine at the next step, and returns the variables of its results and parameters.
    pub fn open_routine(&mut self, function: &'a Function) -> Decoded<Vec<Symbol<'a>>> {
        let start = self.kernel.steps.len() as u32;
        self.routine = Some(Routine {
            start,
            results: function.results.len(),
            frame_alignment: 1,
            ..Routine::default()
        });
        self.carry = None;
        self.open(true);
        let formals = function.results.iter().chain(&function.parameters);
        let declare = |formal| {
            let (start, symbol) = self.local_variable(formal)?;
            self.routine.iter_mut().for_each(|routine| routine.formals.push((start, formal.size)));
            Ok(symbol)
        };
        formals.map(declare).collect()
    }

    pub fn close_routine(&mut self) {
        self.close();
        self.kernel.routines.extend(self.routine.take());
    }

    fn innermost(&mut self) -> &mut Scope<'a> {
        self.stack.last_mut().expect("declarations stand within a function")
    }

    pub fn define(&mut self, name: &'a str, symbol: Symbol<'a>) {
        self.innermost().symbols.insert(name, symbol);
    }

    pub fn lay_out_parameters(&mut self, entry: &Function) -> Decoded<Vec<Symbol<'a>>> {
        let place = |parameter| {
            let offset =
                append(&mut self.kernel.parameter_bytes, parameter, MAX_PARAMETER_BYTES, "the parameters")?;
            self.kernel.parameter_offsets.push(offset);
            Ok(Symbol::Variable(Space::Param, Preset::Literal(offset.into())))
        };
        entry.parameters.iter().map(place).collect()
    }

    pub fn declare_registers(&mut self, name: &'a str, count: Option<u32>, element: Type) {
        if let Some(count) = count {
            self.innermost().families.insert(name, (count, element));
        } else {
            let slot = self.new_slot(element);
            self.define(name, Symbol::Register(slot, element));
        }
    }

    pub fn declare(&mut self, variable: &'a Variable) -> Decoded<()> {
        let symbol = match variable.space {
            Space::Shared => self.shared_variable(variable)?,
            // The arguments of calls live in local memory too.
            Space::Local | Space::Param => self.local_variable(variable)?.1,
            _ => return Err(format!("`{}` must be declared outside any function", variable.name)),
        };
        self.define(&variable.name, symbol);
        Ok(())
    }

    /// Its offset in local memory or in the routine's frame, and its symbol.
    fn local_variable(&mut self, variable: &Variable) -> Decoded<(u32, Symbol<'a>)> {
        let start = append(&mut self.innermost().local_end, variable, MAX_LOCAL_BYTES, "local memory")?;
        let (bytes, address) = match &mut self.routine {
            Some(routine) => {
                routine.frame_alignment = routine.frame_alignment.max(variable.alignment);
                (
                    &mut routine.frame_bytes,
                    Preset::Frame { routine: self.kernel.routines.len(), offset: start.into() },
                )
            }
            None => (&mut self.kernel.local_bytes, Preset::Literal(start.into())),
        };
        *bytes = (start + variable.size).max(*bytes);
        Ok((start, Symbol::Variable(Space::Local, address)))
    }

    /// Each shared variable starts a page, after a gap, so that an overrun faults.
    fn next_shared_address(&self, alignment: u32) -> u32 {
        let end =
            self.kernel.static_shared.last().map_or(SHARED_START, |last| last.start + last.size + SHARED_GAP);
        end.next_multiple_of(alignment.max(SHARED_GAP))
    }

    fn shared_variable(&mut self, variable: &Variable) -> Decoded<Symbol<'a>> {
        if variable.size == 0 {
            self.dynamic_alignment = self.dynamic_alignment.max(variable.alignment);
            return Ok(Symbol::Variable(Space::Shared, Preset::DynamicShared(0)));
        }
        let next = self.next_shared_address(variable.alignment);
        let start = *self.shared.entry(variable).or_insert(next);
        if start == next {
            let mut used = self.kernel.static_shared.iter().map(|known| known.size).sum();
            append(&mut used, variable, MAX_STATIC_SHARED_BYTES, "static shared memory")?;
            self.kernel.static_shared.push(SharedVariable {
                name: variable.name.clone(),
                start,
                size: variable.size,
            });
        }
        Ok(Symbol::Variable(Space::Shared, Preset::Shared(start.into())))
    }

    /// A slot that belongs to the routine being decoded, if there is one.
    fn new_slot(&mut self, element: Type) -> Slot {
        let slot = self.new_common_slot(element);
        self.routine
            .iter_mut()
            .for_each(|routine| routine.slots.extend((slot.0..self.kernel.slots).map(Slot)));
        slot
    }

    fn new_common_slot(&mut self, element: Type) -> Slot {
        let slot = Slot(self.kernel.slots);
        self.kernel.slots += element.bits.div_ceil(32);
        slot
    }
}

fn place(slot: Slot, element: Type) -> Place {
    Place { slot, element, wide: element.bits == 64, negated: false }
}

/// Uses.
impl<'a> Scopes<'a> {
    /// Looks `name` up in the current function.
    pub fn find(&mut self, name: &'a str) -> Option<Symbol<'a>> {
        let family = name.trim_end_matches(|last: char| last.is_ascii_digit());
        let index = name[family.len()..].parse::<u32>().ok();
        for depth in (0..self.stack.len()).rev() {
            let scope = &self.stack[depth];
            if let Some(&symbol) = scope.symbols.get(name) {
                return Some(symbol);
            }
            if let Some(&(count, element)) = scope.families.get(family)
                && index.is_some_and(|index| index < count)
            {
                let symbol = Symbol::Register(self.new_slot(element), element);
                self.stack[depth].symbols.insert(name, symbol);
                return Some(symbol);
            }
            if scope.starts_function {
                break;
            }
        }
        None
    }

    /// Looks `name` up in the current function, and then in the module.
    pub fn resolve(&mut self, name: &'a str) -> Decoded<Symbol<'a>> {
        if let Some(symbol) = self.find(name) {
            return Ok(symbol);
        }
        match self.source.variables.iter().enumerate().rfind(|(_, variable)| variable.name == name) {
            Some((_, variable)) if variable.space == Space::Shared => self.shared_variable(variable),
            Some((index, variable)) => Ok(Symbol::Variable(variable.space, Preset::Global(index, 0))),
            None if self.source.callable.contains(name) => {
                Ok(Symbol::Variable(Space::Generic, Preset::Literal(self.source.address_of_function(name))))
            }
            None => Err(format!(
                "`{name}` is no declared register or variable, nor a special register of the emulator"
            )),
        }
    }

    pub fn label(&mut self, name: &'a str) -> Decoded<u32> {
        match self.find(name) {
            Some(Symbol::Label(label)) => Ok(label),
            _ => Err(format!("there is no label `{name}`")),
        }
    }

    pub fn preset(&mut self, preset: Preset, element: Type) -> Place {
        let wide = element.bits == 64;
        if let Some(&slot) = self.presets.get(&(preset, wide)) {
            return place(slot, element);
        }
        let is_in_frame = matches!(preset, Preset::Frame { .. });
        let slot = if is_in_frame { self.new_slot(element) } else { self.new_common_slot(element) };
        let whole = place(slot, if wide { Type::U64 } else { Type::U32 });
        if let (Preset::Frame { offset, .. }, Some(routine)) = (preset, &mut self.routine) {
            routine.addresses.push((whole, offset));
        }
        self.presets.insert((preset, wide), slot);
        self.kernel.presets.push((whole, preset));
        place(slot, element)
    }

    pub fn literal_in(&self, slot: Slot) -> Option<u64> {
        let presets = &self.kernel.presets;
        match presets[presets.binary_search_by_key(&slot.0, |(place, _)| place.slot.0).ok()?] {
            (_, Preset::Literal(value)) => Some(value),
            _ => None,
        }
    }

    pub fn is_in_routine(&self) -> bool {
        self.routine.is_some()
    }

    pub fn stack_pointer(&mut self) -> Place {
        self.preset(Preset::StackPointer, Type::U32)
    }

    /// A register that has no name.
    pub fn scratch(&mut self, element: Type) -> Place {
        place(self.new_slot(element), element)
    }

    /// The flag that `add.cc` sets and `addc` reads.
    pub fn carry(&mut self) -> Place {
        let slot = self.carry.unwrap_or_else(|| self.new_slot(Type::PRED));
        place(*self.carry.insert(slot), Type::PRED)
    }

    fn register(&mut self, name: &'a str, element: Type) -> Decoded<Place> {
        match self.resolve(name)? {
            Symbol::Register(slot, declared)
                if (element.bits..=64).contains(&declared.bits)
                    && (declared == Type::PRED) == (element == Type::PRED) =>
            {
                Ok(Place { wide: declared.bits == 64, ..place(slot, element) })
            }
            _ if element == Type::PRED => Err(format!("`{name}` is not a predicate")),
            _ => Err(format!("`{name}` is not a register of {} bits", element.bits)),
        }
    }

    /// A register that the instruction writes or reads.
    pub fn named_register(&mut self, name: &'a str, element: Type, is_output: bool) -> Decoded<Place> {
        let register = self.register(name, element)?;
        if is_output { &mut self.operands.written } else { &mut self.operands.read }.push(register.slot);
        Ok(register)
    }

    pub fn input(&mut self, operand: &'a Operand, element: Type) -> Decoded<Place> {
        let preset = match *operand {
            Operand::Not(ref name) if element == Type::PRED => {
                return Ok(Place { negated: true, ..self.named_register(name, element, false)? });
            }
            Operand::Name(ref name, offset) => match special_register(name) {
                Some(special) if offset == 0 => special,
                _ => match self.resolve(name)? {
                    Symbol::Variable(_, Preset::Literal(start)) => {
                        Preset::Literal(start.wrapping_add_signed(offset))
                    }
                    Symbol::Variable(_, Preset::Shared(start)) => {
                        Preset::Shared(start.wrapping_add_signed(offset))
                    }
                    Symbol::Variable(_, Preset::Frame { routine, offset: start }) => {
                        Preset::Frame { routine, offset: start.wrapping_add_signed(offset) }
                    }
                    Symbol::Variable(_, Preset::Global(index, _)) => Preset::Global(index, offset),
                    Symbol::Variable(..) => Preset::DynamicShared(offset),
                    _ if offset == 0 => return self.named_register(name, element, false),
                    _ => return Err(format!("an offset cannot be added to `{name}` here")),
                },
            },
            Operand::List(ref items) if items.len() == 1 => return self.input(&items[0], element),
            _ => Preset::Literal(operand.literal(element).ok_or("an operand has the wrong form")?),
        };
        Ok(self.preset(preset, element))
    }

    /// The low and the high half of a register of 128 bits.
    pub fn halves(&mut self, operand: &'a Operand, is_output: bool) -> Decoded<Vec<Place>> {
        let symbol = match operand {
            Operand::Name(name, 0) => self.find(name),
            Operand::List(items) if items.len() == 1 => return self.halves(&items[0], is_output),
            _ => None,
        };
        let Some(Symbol::Register(slot, Type::B128)) = symbol else {
            return Err("expected a register of 128 bits".into());
        };
        let slots = [slot, slot.high().high()];
        if is_output { &mut self.operands.written } else { &mut self.operands.read }.extend(slots);
        Ok(slots.map(|half| place(half, Type::U64)).into())
    }

    pub fn output(&mut self, operand: &'a Operand, element: Type) -> Decoded<Place> {
        match operand {
            Operand::Name(name, 0) if name == "_" => Ok(self.scratch(element)),
            Operand::Name(name, 0) => self.named_register(name, element, true),
            Operand::List(items) if items.len() == 1 => self.output(&items[0], element),
            _ => Err("the result must go to a register".into()),
        }
    }
}
