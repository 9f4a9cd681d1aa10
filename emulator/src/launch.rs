//! The description of one kernel run, and the checks that a driver would make on it.

use crate::Card;
use crate::kernel::{Kernel, SharedVariable};
use crate::syntax::{Function, Kind, Variable};

const MAX_THREADS: u64 = 1024;
const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
/// The most blocks that every GPU with clusters gives a cluster.
const MAX_CLUSTER_BLOCKS: u64 = 8;
const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];

/// One kernel argument. A pointer is a `U64`.
#[allow(missing_docs, reason = "the variants are named after their types")]
#[derive(Clone, Debug, PartialEq)]
pub enum Argument {
    I32(i32),
    U32(u32),
    I64(i64),
    U64(u64),
    F32(f32),
    F64(f64),
    /// A structure passed by value, or any scalar as little-endian bytes. Only its size is checked.
    Bytes(Vec<u8>),
}

/// One kernel run.
#[derive(Clone, Copy, Debug)]
pub struct Launch<'a> {
    /// The name of the `.entry`.
    pub entry: &'a str,
    /// Blocks along x, y and z.
    pub grid: [u32; 3],
    /// Threads of a block along x, y and z.
    pub block: [u32; 3],
    /// Blocks of a cluster along x, y and z. `None` follows the entry, or else means no clusters.
    pub cluster: Option<[u32; 3]>,
    /// Dynamic shared memory.
    pub shared_bytes: u32,
    /// The arguments, in the order of the entry's parameters.
    pub args: &'a [Argument],
}

impl Argument {
    /// The bytes to pass, if the argument suits `parameter`.
    fn bytes_for(&self, parameter: &Variable) -> Option<Vec<u8>> {
        let (bytes, is_float) = match self {
            Self::I32(value) => (value.to_le_bytes().to_vec(), Some(false)),
            Self::U32(value) => (value.to_le_bytes().to_vec(), Some(false)),
            Self::I64(value) => (value.to_le_bytes().to_vec(), Some(false)),
            Self::U64(value) => (value.to_le_bytes().to_vec(), Some(false)),
            Self::F32(value) => (value.to_le_bytes().to_vec(), Some(true)),
            Self::F64(value) => (value.to_le_bytes().to_vec(), Some(true)),
            Self::Bytes(bytes) => (bytes.clone(), None),
        };
        let element = parameter.element;
        let kind_fits =
            element.kind == Kind::Bits || is_float.is_none_or(|float| float == element.format().is_some());
        (kind_fits && bytes.len() == parameter.size as usize).then_some(bytes)
    }
}

fn volume(sizes: [u32; 3]) -> u64 {
    sizes.iter().fold(1, |volume, &size| volume.saturating_mul(size.into()))
}

impl Launch<'_> {
    pub(crate) fn check_dimensions(&self, function: &Function) -> Result<(), String> {
        let Self { grid, block, .. } = *self;
        for (name, sizes, limits) in [("grid", grid, MAX_GRID), ("block", block, MAX_BLOCK)] {
            if sizes.iter().zip(limits).any(|(size, limit)| !(1..=limit).contains(size)) {
                return Err(format!("the {name} {sizes:?} must lie between [1, 1, 1] and {limits:?}"));
            }
        }
        let most = function.max_threads.map_or(MAX_THREADS, volume).min(MAX_THREADS);
        match function.required_threads {
            Some(required) if required != block => {
                Err(format!("the block must be {required:?}, not {block:?}"))
            }
            _ if volume(block) > most => Err(format!("the block {block:?} has more than {most} threads")),
            _ => Ok(()),
        }
    }

    /// Checks that a block fits on an SM if each of its threads has so many `registers`.
    pub(crate) fn check_registers(&self, registers: u32) -> Result<(), String> {
        let most = Card::threads_with(registers);
        match volume(self.block) {
            threads if threads > most.into() => Err(format!(
                "its threads need {registers} registers each, so a block has room for {most} of them, not {threads}"
            )),
            _ => Ok(()),
        }
    }

    /// The size of a cluster, if the launch has clusters.
    pub(crate) fn cluster_size(&self, function: &Function, card: Card) -> Result<Option<[u32; 3]>, String> {
        let Some(cluster) = self.cluster.or(function.required_cluster) else {
            return if function.needs_cluster { Err("it needs a cluster size".into()) } else { Ok(None) };
        };
        let most = function.max_cluster_blocks.map_or(MAX_CLUSTER_BLOCKS, u64::from).min(MAX_CLUSTER_BLOCKS);
        if let Some(required) = function.required_cluster.filter(|&required| required != cluster) {
            Err(format!("the cluster must be {required:?}, not {cluster:?}"))
        } else if !(1..=most).contains(&volume(cluster)) {
            Err(format!("the cluster {cluster:?} must have 1 to {most} blocks"))
        } else if self.grid.iter().zip(cluster).any(|(blocks, size)| !blocks.is_multiple_of(size)) {
            Err(format!("the grid {:?} is no multiple of the cluster {cluster:?}", self.grid))
        } else if !card.has_clusters() && volume(cluster) > 1 {
            Err(format!("the {card} has no clusters"))
        } else {
            Ok(Some(cluster))
        }
    }

    /// The kernel's static shared variables, and then this launch's dynamic memory.
    pub(crate) fn shared_layout(&self, kernel: &Kernel, card: Card) -> Result<Vec<SharedVariable>, String> {
        let mut variables = kernel.static_shared.clone();
        variables.push(SharedVariable {
            name: "dynamic".into(),
            start: kernel.dynamic_shared_start,
            size: self.shared_bytes,
        });
        let total: u64 = variables.iter().map(|variable| u64::from(variable.size)).sum();
        let limit = card.shared_bytes_per_block();
        if total > limit.into() {
            return Err(format!(
                "{total} bytes of shared memory exceed the {limit} that a block has on the {card}"
            ));
        }
        Ok(variables)
    }

    /// The content of the parameter space.
    pub(crate) fn parameters(&self, function: &Function, kernel: &Kernel) -> Result<Vec<u8>, String> {
        if self.args.len() != function.parameters.len() {
            return Err(format!("it takes {} arguments, not {}", function.parameters.len(), self.args.len()));
        }
        let mut space = vec![0; kernel.parameter_bytes as usize];
        for (index, (argument, parameter)) in self.args.iter().zip(&function.parameters).enumerate() {
            let bytes = argument.bytes_for(parameter).ok_or_else(|| {
                let kind = match parameter.element.kind {
                    Kind::Bits => "a value",
                    Kind::Float(_) => "a float",
                    _ => "an integer",
                };
                format!(
                    "args[{index}] is {argument:?}, but `{}` is {kind} of {} bytes",
                    parameter.name, parameter.size
                )
            })?;
            space[kernel.parameter_offsets[index] as usize..][..bytes.len()].copy_from_slice(&bytes);
        }
        Ok(space)
    }
}
