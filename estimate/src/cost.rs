//! What a PTX instruction is likely to cost once ptxas has assembled it.

use dsconform_emulator::Rates;
use dsconform_emulator::trace::Instruction;

use crate::Resource;
use crate::speeds::SCHEDULERS;

/// ptxas turns a forward branch over at most this many instructions into predicates.
const PREDICATED_SPAN: usize = 12;
const LANES: f64 = 32.0;
/// Of one scheduler.
const INTEGER_LANES: f64 = 16.0;
const SPECIAL_LANES: f64 = 4.0;
const ARITHMETIC_LATENCY: f64 = 4.5;
const SPECIAL_LATENCY: f64 = 20.0;
const FP64_LATENCY: f64 = 10.0;
const SHARED_LATENCY: f64 = 28.0;
/// Beyond the cycles for which it occupies the tensor core.
const MMA_LATENCY: f64 = 16.0;

/// The work that a warp can start and wait for later, in groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Queue {
    Copies,
    BulkCopies,
    Tensor,
}

/// ptxas knows that these do not overlap. A generic address counts as global.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Space {
    Global,
    OnChip,
}

/// How an instruction holds up its warp.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    /// Only those that read its results wait for it.
    Plain,
    /// It stays behind earlier stores to its space.
    Load(Space),
    Store(Space),
    /// No later instruction runs before it and all earlier ones have been issued.
    Ordering,
    /// The same, and then the warp waits for its stores.
    Fence,
    Start(Queue),
    Commit(Queue),
    /// For all but so many groups, or for all that was started.
    Wait(Queue, Option<usize>),
    /// An arrival that counts once the queue is empty.
    ArriveAfter(Queue),
}

/// What a tensor-core instruction takes besides its FLOPs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Product {
    /// The time of a FLOP, relative to one on 16-bit operands.
    pub slowness: f64,
    /// The SMs whose tensor cores share it, or 0 if it runs on its warp's own.
    pub multiprocessors: usize,
    /// What a warp's `wgmma` reads from shared memory.
    pub shared_bytes: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Cost {
    pub kind: Kind,
    /// Machine instructions.
    pub issues: f64,
    /// The unit that it occupies besides, and for how many cycles.
    pub unit: Option<(Resource, f64)>,
    pub latency: f64,
    /// Whether its reads of global memory may hit in L1.
    pub uses_l1: bool,
    pub product: Product,
}

const FREE: Cost = Cost {
    kind: Kind::Plain,
    issues: 0.0,
    unit: None,
    latency: 0.0,
    uses_l1: false,
    product: Product { slowness: 1.0, multiprocessors: 0, shared_bytes: 0.0 },
};

/// An instruction's text, in parts.
struct Words<'a> {
    name: &'a str,
    modifiers: Vec<&'a str>,
    operands: &'a str,
}

impl<'a> Words<'a> {
    fn of(text: &'a str) -> Self {
        let unguarded = if text.starts_with('@') { text.split_once(' ').unwrap_or_default().1 } else { text };
        let (opcode, operands) = unguarded.split_once(' ').unwrap_or((unguarded, ""));
        let mut parts = opcode.split('.');
        Self { name: parts.next().unwrap_or_default(), modifiers: parts.collect(), operands }
    }

    fn has(&self, words: &str) -> bool {
        words.split(' ').any(|word| self.modifiers.iter().any(|own| own.starts_with(word)))
    }

    fn ends_in_literal(&self) -> bool {
        let last = self.operands.rsplit(',').next().unwrap_or_default();
        last.trim().starts_with(|first: char| first.is_ascii_digit() || first == '-')
    }

    fn count(&self) -> Option<usize> {
        self.operands.trim().parse().ok()
    }
}

fn single(kind: Kind) -> Cost {
    Cost { kind, issues: 1.0, ..FREE }
}

/// So many dependent instructions on a unit with so many lanes for each scheduler.
fn on(unit: Resource, lanes: f64, count: f64) -> Cost {
    Cost {
        issues: count,
        unit: Some((unit, count * LANES / lanes)),
        latency: count * ARITHMETIC_LATENCY,
        ..FREE
    }
}

fn integer(count: f64) -> Cost {
    on(Resource::Integer, INTEGER_LANES, count)
}

/// One special function, and so many instructions that refine it.
fn special(refinements: f64) -> Cost {
    let latency = SPECIAL_LATENCY + refinements * ARITHMETIC_LATENCY;
    Cost { issues: 1.0 + refinements, latency, ..on(Resource::SpecialFunctions, SPECIAL_LANES, 1.0) }
}

fn arithmetic(words: &Words, rates: &Rates) -> Cost {
    let per_scheduler = |lanes: u32| f64::from(lanes) / SCHEDULERS as f64;
    let fp32 = |count| on(Resource::Fp32, per_scheduler(rates.fp32_lanes), count);
    let fp64 = |count| Cost {
        latency: count * FP64_LATENCY,
        ..on(Resource::Fp64, per_scheduler(rates.fp64_lanes), count)
    };
    let is_float = words.has("f16 bf16 f32 tf32 e4m3 e5m2 e2m e3m ue8m0");
    let is_wide = words.has("s64 u64 b64");
    match words.name {
        "mov" | "cvta" => FREE,
        "div" | "rcp" | "sqrt" | "rsqrt" if words.has("f64") => fp64(10.0),
        _ if words.has("f64") => fp64(1.0),
        "ex2" | "lg2" | "sin" | "cos" | "tanh" | "rsqrt" | "popc" | "clz" | "brev" | "bfind" => special(0.0),
        "rcp" | "sqrt" => special(if words.has("approx") { 0.0 } else { 5.0 }),
        "div" if is_float => special(if words.has("approx full") { 1.0 } else { 7.0 }),
        // A multiplication replaces the division by a constant.
        "div" | "rem" if words.ends_in_literal() => integer(3.0),
        "div" | "rem" => special(if is_wide { 25.0 } else { 15.0 }),
        // The halves of a register pair need no instruction.
        "cvt" if !is_float && is_wide => FREE,
        "cvt" if is_float && words.has("s8 u8 s16 u16 s32 u32 s64 u64 rni rzi rmi rpi") => special(0.0),
        "add" | "sub" | "mul" | "fma" | "mad" | "neg" | "abs" if is_float => fp32(1.0),
        "mul" | "mad" => on(Resource::Fp32, INTEGER_LANES, if is_wide { 3.0 } else { 1.0 }),
        // ptxas folds many sums and shifts into addresses, and into instructions that take three operands.
        "add" | "sub" | "shl" | "and" | "or" | "xor" | "not" if !is_wide => integer(0.6),
        _ => integer(1.0),
    }
}

fn product(words: &Words) -> Product {
    let slowness = match () {
        () if words.has("kind::mxf4") || words.name == "mma" && words.has("s4 u4 b1") => 0.25,
        () if words.has("e4m3 e5m2 e2m e3m s8 u8 kind::f8 kind::mxf8 kind::i8") => 0.5,
        () if words.has("tf32 kind::tf32") => 2.0,
        () if words.has("f64") => 16.0,
        () => 1.0,
    };
    let slowness = if words.has("sp") { slowness / 2.0 } else { slowness };
    let multiprocessors = usize::from(words.name == "tcgen05") + usize::from(words.has("cta_group::2"));
    // 32 bytes of K for a quarter of B's columns, and for the warp's 16 rows of A unless those are in registers.
    let columns = words
        .modifiers
        .iter()
        .find_map(|own| own.strip_prefix("m64n")?.split('k').next()?.parse::<f64>().ok());
    let rows = if words.operands.matches('{').count() > 1 { 0.0 } else { 16.0 };
    Product {
        slowness,
        multiprocessors,
        shared_bytes: columns.map_or(0.0, |columns| 32.0 * (columns / 4.0 + rows)),
    }
}

fn asynchronous(words: &Words, queue: Queue) -> Cost {
    single(match () {
        () if words.has("commit_group") => Kind::Commit(queue),
        () if words.has("wait_group wait_all") => Kind::Wait(queue, words.count()),
        () if words.has("arrive commit") => Kind::ArriveAfter(queue),
        () if words.has("prefetch") => Kind::Plain,
        () if words.has("fence wait alloc dealloc relinquish") => Kind::Ordering,
        () => Kind::Start(queue),
    })
}

impl Cost {
    /// Of the instruction at `index`.
    pub fn of(index: usize, instruction: &Instruction, rates: &Rates) -> Self {
        let words = Words::of(&instruction.text);
        let through_shared = |kind| Cost { latency: SHARED_LATENCY, ..single(kind) };
        let uses_l1 = !words.has("cg cv volatile relaxed acquire bulk");
        let is_on_chip =
            words.has("shared local") || ["ldmatrix", "stmatrix", "tcgen05"].contains(&words.name);
        let space = if is_on_chip { Space::OnChip } else { Space::Global };
        match words.name {
            "ld" if words.modifiers.contains(&"nc") => Cost { uses_l1, ..through_shared(Kind::Plain) },
            "ld" if words.has("param const") => FREE,
            "ld" | "ldu" | "ldmatrix" => Cost { uses_l1, ..through_shared(Kind::Load(space)) },
            "wmma" if words.has("load") => Cost { uses_l1, ..through_shared(Kind::Load(space)) },
            "tcgen05" if words.has("ld") => through_shared(Kind::Load(space)),
            "st" if words.has("param") => FREE,
            "st" | "stmatrix" | "atom" | "red" | "multimem" => through_shared(Kind::Store(space)),
            "wmma" | "tcgen05" if words.has("st") && !words.has("mma") => through_shared(Kind::Store(space)),
            "shfl" | "redux" | "match" | "movmatrix" => {
                Cost { unit: Some((Resource::SharedMemory, 1.0)), ..through_shared(Kind::Plain) }
            }
            "mma" | "wmma" => Cost { latency: MMA_LATENCY, product: product(&words), ..single(Kind::Plain) },
            "wgmma" | "tcgen05" => Cost { product: product(&words), ..asynchronous(&words, Queue::Tensor) },
            "cp" => {
                let queue = if words.has("bulk") { Queue::BulkCopies } else { Queue::Copies };
                Cost { uses_l1, ..asynchronous(&words, queue) }
            }
            "bra"
                if instruction
                    .target
                    .is_some_and(|target| (index..=index + PREDICATED_SPAN).contains(&target)) =>
            {
                FREE
            }
            "bar" if words.has("warp") => FREE,
            "membar" | "fence" if words.has("gl gpu sys") => single(Kind::Fence),
            "bra" | "brx" | "call" | "bar" | "barrier" | "mbarrier" | "membar" | "fence" => {
                single(Kind::Ordering)
            }
            _ => arithmetic(&words, rates),
        }
    }
}

#[cfg(test)]
mod tests {
    use dsconform_emulator::{Card, Location};

    use super::*;

    fn cost(text: &str) -> Cost {
        let location = Location { ptx_line: 1, source: Vec::new() };
        let instruction =
            Instruction { text: text.into(), location, reads: vec![], writes: vec![], target: None };
        Cost::of(0, &instruction, &Card::H100.datasheet().rates)
    }

    #[test]
    fn an_instruction_loads_its_own_unit() {
        let unit = |text| cost(text).unit;
        assert_eq!(unit("@!%p1 fma.rn.f32 %f1, %f2, %f3, %f4"), Some((Resource::Fp32, 1.0)));
        assert_eq!(unit("ex2.approx.ftz.f32 %f1, %f2"), Some((Resource::SpecialFunctions, 8.0)));
        assert_eq!(unit("add.f64 %fd1, %fd2, %fd3"), Some((Resource::Fp64, 2.0)));
        assert_eq!(unit("mov.b32 %r1, %f1"), None);
        assert!(cost("div.u32 %r1, %r2, %r3").issues > 4.0 * cost("div.u32 %r1, %r2, 24").issues);
    }

    #[test]
    fn asynchronous_work_joins_its_own_queue() {
        let kinds = [
            ("cp.async.cg.shared.global [%r1], [%rd1], 16", Kind::Start(Queue::Copies)),
            ("cp.async.wait_group 2", Kind::Wait(Queue::Copies, Some(2))),
            ("cp.async.wait_all", Kind::Wait(Queue::Copies, None)),
            ("cp.async.bulk.commit_group", Kind::Commit(Queue::BulkCopies)),
            ("wgmma.wait_group.sync.aligned 1", Kind::Wait(Queue::Tensor, Some(1))),
            ("tcgen05.commit.cta_group::1.mbarrier::arrive::one.b64 [%r1]", Kind::ArriveAfter(Queue::Tensor)),
        ];
        assert_eq!(kinds.map(|(text, _)| cost(text).kind), kinds.map(|(_, kind)| kind));
    }

    #[test]
    fn a_wgmma_reads_its_operands_from_shared_memory() {
        let product =
            cost("wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {%f1}, %rd1, %rd2, 1, 1, 1").product;
        assert_eq!((product.slowness, 4.0 * product.shared_bytes), (0.5, 32.0 * (128.0 + 64.0)));
    }
}
