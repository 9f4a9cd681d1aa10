//! A kernel that is decoded for execution: most calls are inlined, names are resolved to slots, and modifiers are applied.

mod asynchronous;
mod calls;
mod matrix;
mod memory;
mod shuffle;
mod tensor_memory;

use std::collections::HashMap;

use crate::location::{Location, SourceLine};
use crate::registers::{Computation, LANES, Mask, Place, Registers, Slot};
use crate::syntax::{Origin, Space, Type};
use crate::tensor_map_fields::Field;
pub(crate) use asynchronous::{BulkCopy, End, Signal, Wait};
pub(crate) use calls::{Call, Callee, Routine};
pub(crate) use matrix::{
    ByteMatrices, Fragment, Matrix, Mma, OperandA, RegisterScales, SharedOperand, Sparsity, Wgmma,
};
pub(crate) use memory::{Address, Atomic, CopyAsync, Proxy, Scope, Semantics, Transfer, Update};
pub(crate) use shuffle::{Shuffle, shuffle};
pub(crate) use tensor_memory::{
    Allocation, Kind as MmaKind, Pattern, TensorCopy, TensorCoreWork, TensorMma, TensorOperand,
    TensorTransfer,
};

/// An index into [`Kernel::steps`].
pub(crate) type Pc = u32;

#[derive(Default)]
pub(crate) struct Kernel {
    pub steps: Vec<Step>,
    /// Where each step came from.
    pub sites: Vec<Site>,
    /// The source files, by the numbers that sites have for them.
    pub files: HashMap<u32, String>,
    /// The registers of each step.
    pub operands: Vec<Operands>,
    /// The names under which steps are counted, each with whether it is floating-point arithmetic.
    pub kinds: Vec<(String, bool)>,
    pub slots: u32,
    /// What slots hold before the first step.
    pub presets: Vec<(Place, Preset)>,
    pub parameter_offsets: Vec<u32>,
    pub parameter_bytes: u32,
    pub local_bytes: u32,
    pub stack_start: u32,
    /// Their steps follow the kernel's own.
    pub routines: Vec<Routine>,
    /// The slot of [`Preset::StackPointer`], if there are calls of routines.
    pub stack_pointer: Option<Slot>,
    pub static_shared: Vec<SharedVariable>,
    pub dynamic_shared_start: u32,
    /// Whether any step uses what an atomic or volatile read returns.
    pub reads_flags: bool,
    /// Whether such a read may be of global memory, so that what it returns depends on other blocks.
    pub blocks_communicate: bool,
    pub has_cluster_barrier: bool,
    /// The steps that make strong accesses with `.cta` scope, in order.
    pub block_scoped: Vec<Pc>,
    /// Whether a cluster may cancel later ones, and do their work.
    pub takes_over_work: bool,
    /// The `.cta_group` of its `tcgen05` instructions: 1 or 2, or 0 if it has none.
    pub blocks_per_tensor_op: usize,
}

#[derive(Default)]
pub(crate) struct Operands {
    pub read: Vec<Slot>,
    pub written: Vec<Slot>,
    /// Whether the step is a `mov`, which a compiler may add and an assembler remove at will.
    pub is_move: bool,
    pub dependence: Dependence,
}

/// Which of its operands a computation's result depends on.
#[derive(Clone, Copy, Default)]
pub(crate) enum Dependence {
    #[default]
    All,
    /// `selp`, with its two values and its predicate.
    Selection([Slot; 3]),
    /// `and` or `or`. If all bits of one operand are `absorbing`, the other does not matter.
    Logic { operands: [Place; 2], absorbing: bool },
    /// Each operand fills a part of the result.
    Packing,
}

#[derive(Clone)]
pub(crate) struct SharedVariable {
    pub name: String,
    pub start: u32,
    pub size: u32,
}

#[derive(Clone)]
pub(crate) struct Site {
    pub line: u32,
    pub text: String,
    pub origin: Origin,
}

impl Kernel {
    pub fn location(&self, pc: Pc) -> Location {
        let site = &self.sites[pc as usize];
        let named = |&(file, line): &(u32, u32)| SourceLine {
            file: self.files.get(&file).map_or("source", String::as_str).to_owned(),
            line,
        };
        Location { ptx_line: site.line, source: site.origin.iter().map(named).collect() }
    }

    /// A step's instruction and location, for messages.
    pub fn describe(&self, pc: Pc) -> String {
        let Site { line, text, origin } = &self.sites[pc as usize];
        let source = if origin.is_empty() { String::new() } else { format!(" ({})", self.location(pc)) };
        format!("PTX line {line} `{text}`{source}")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Preset {
    Literal(u64),
    /// The address of the module's variable with this index, plus an offset.
    Global(usize, i64),
    /// The address of this offset in the block's shared memory.
    Shared(u64),
    /// The start of dynamic shared memory, plus an offset.
    DynamicShared(i64),
    /// Where the memory of `alloca` and of the routines' frames starts. Steps move it.
    StackPointer,
    /// The local address of this offset in a routine's frame. Each call of the routine sets it.
    Frame {
        routine: usize,
        offset: u64,
    },
    /// The value at this offset in the kernel's parameters, extended to 64 bits.
    Parameter {
        offset: u32,
        bytes: u32,
        is_signed: bool,
    },
    Thread(usize),
    BlockSize(usize),
    Block(usize),
    GridSize(usize),
    Cluster(usize),
    ClusterSize(usize),
    ClusterCount(usize),
    BlockInCluster(usize),
    Rank,
    Ranks,
    HasClusters,
    /// The seed of the approximate instructions' errors; zero for none.
    Noise,
    Lane,
    Warp,
    /// The lanes below, at and above this one.
    LaneMask([bool; 3]),
    SmId,
    SmCount,
    /// The high or the low half of the address of a cooperative launch's barrier.
    GridBarrier {
        is_high: bool,
    },
    DynamicSharedBytes,
}

pub(crate) struct Step {
    pub guard: Option<Place>,
    pub op: Op,
    /// An index into [`Kernel::kinds`].
    pub kind: usize,
    /// Those of the registers that it reads which a thread may not have written by then.
    pub doubtful: Box<[Slot]>,
    /// Whether lanes may reconverge here.
    pub may_join: bool,
    /// How many of the steps after it compute with no guard, no doubtful register and no reconvergence.
    pub plain_successors: u32,
}

impl Step {
    #[inline(always)]
    pub fn reads_unwritten(&self, registers: &Registers, lanes: Mask) -> bool {
        self.doubtful.iter().any(|&slot| lanes & !registers.written(slot) != 0)
    }
}

pub(crate) enum Op {
    Nothing,
    Compute(Computation),
    Clock(Place),
    Load(Transfer),
    Store(Transfer),
    Atomic(Box<Atomic>),
    Fence(Scope),
    ProxyFence(&'static [Proxy]),
    CopyAsync(Box<CopyAsync>),
    CommitCopies,
    /// Waits until at most this many groups of copies are pending; with `None`, for uncommitted ones too.
    WaitCopies(Option<u32>),
    BulkCopy(Box<BulkCopy>),
    CommitBulk,
    WaitBulk {
        pending: u32,
        only_reads: bool,
    },
    /// `tensormap.replace`, of the value `index` of a field.
    ReplaceField {
        map: Address,
        field: Field,
        index: usize,
        value: Place,
    },
    Mbarrier(Address, Box<Signal>),
    /// `st.bulk` and `discard`: so many bytes, which all get one value.
    Fill {
        address: Address,
        size: Place,
        alignment: usize,
        byte: u8,
    },
    TensorCore(Box<TensorCoreWork>),
    /// `clusterlaunchcontrol.try_cancel`
    CancelCluster {
        response: Box<Address>,
        mbarrier: Box<Address>,
        multicasts: bool,
    },
    ClusterArrive {
        releases: bool,
    },
    Wait(Box<Wait>),
    Matrix(Box<Matrix>),
    Collective(Box<Collective>),
    Barrier(Box<Barrier>),
    Branch(Branch),
    Call(Box<Call>),
    /// The last step of a routine.
    Return,
    Sleep,
    Exit,
    Trap,
    Print(Box<Print>),
    FailAssertion(Box<Assertion>),
    /// A call that the emulator cannot make, or such an instruction of a routine, and why. It is an error only if a thread reaches it.
    Lacking(String),
}

impl Op {
    /// The address of an atomic or volatile read whose value is kept.
    #[inline(always)]
    pub fn flag_read(&self) -> Option<Address> {
        match self {
            Self::Load(load) if load.semantics.strong => Some(load.address),
            Self::Atomic(atomic) if !atomic.results.is_empty() => Some(atomic.address),
            _ => None,
        }
    }

    #[inline(always)]
    pub fn reads_global_flag(&self) -> bool {
        self.flag_read().is_some_and(|address| matches!(address.space, Space::Global | Space::Generic))
    }
}

/// A call of `vprintf`. Each field holds the local address of a `.param` variable.
pub(crate) struct Print {
    pub format: Slot,
    pub arguments: Slot,
    pub result: Option<Slot>,
}

/// A call of `__assertfail`, in the same form.
pub(crate) struct Assertion {
    pub message: Slot,
    pub file: Slot,
    pub line: Slot,
    pub function: Slot,
}

pub(crate) struct Branch {
    pub targets: Vec<Pc>,
    /// Picks among the targets of `brx.idx`.
    pub index: Option<Slot>,
    /// The reconvergence point: the first step that every path from here passes.
    pub join: Option<Pc>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reduction {
    Add,
    Min,
    Max,
    And,
    Or,
    Xor,
}

impl Reduction {
    pub fn apply(self, a: i128, b: i128) -> i128 {
        match self {
            Self::Add => a + b,
            Self::Min => a.min(b),
            Self::Max => a.max(b),
            Self::And => a & b,
            Self::Or => a | b,
            Self::Xor => a ^ b,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exchange {
    /// `bar.warp.sync`, the only exchange that orders writes to memory.
    Sync,
    Shuffle(Shuffle),
    /// `redux`; on predicates, `vote.all` and `vote.any`.
    Reduce(Reduction, Type),
    /// `redux` of floats.
    Extreme {
        larger: bool,
        of_magnitudes: bool,
        propagates_nan: bool,
    },
    Elect,
    Uniform,
    Ballot,
    MatchAny,
    MatchAll,
}

/// A `.sync` instruction among the lanes of a member mask.
pub(crate) struct Collective {
    pub exchange: Exchange,
    pub members: Slot,
    pub inputs: Vec<Place>,
    /// The value, then perhaps a predicate.
    pub outputs: Vec<Place>,
    /// The source of each lane, if it is a shuffle of the whole warp with literal operands and no predicate.
    pub sources: Option<[u32; LANES]>,
}

pub(crate) struct Barrier {
    pub id: Slot,
    pub is_id_literal: bool,
    /// `None` for the whole block.
    pub threads: Option<Slot>,
    /// False for `bar.arrive`.
    pub waits: bool,
    pub vote: Option<BarrierVote>,
}

/// `bar.red`: `Add` counts the predicates, `And` and `Or` combine them.
pub(crate) struct BarrierVote {
    pub reduction: Reduction,
    pub predicate: Place,
    pub result: Place,
}
