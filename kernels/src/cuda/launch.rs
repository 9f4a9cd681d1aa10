//! What launchers build their launches with.

use bytemuck::NoUninit;
use dsconform_tensor::DType;

use crate::KernelError;
use crate::device::{Address, Code, Launch};

pub(super) const WARP: usize = 32;
/// The threads of a Hopper kernel: two warpgroups that compute, and one that loads.
pub(super) const SPECIALIZED_THREADS: usize = 12 * WARP;
/// CUDA's limit on a grid's second and third axes.
pub(super) const MAX_GRID_SIDE: usize = 65535;

/// A count as a kernel takes it. Kernels may treat it as signed.
pub(super) fn count(what: &str, value: usize) -> Result<u32, KernelError> {
    at_most(what, value, i32::MAX as usize)
}

pub(super) fn at_most(what: &str, value: usize, limit: usize) -> Result<u32, KernelError> {
    if value > limit {
        return Err(KernelError::Unsupported(format!("{value} {what}; the kernel takes up to {limit}")));
    }
    Ok(value as u32)
}

pub(super) fn require_16_bits(dtype: DType) -> Result<(), KernelError> {
    match dtype {
        DType::F32 => Err(KernelError::Unsupported("fp32; the tensor cores take bf16 or fp16".into())),
        _ => Ok(()),
    }
}

/// The kernels' `Element`.
pub(super) fn element(dtype: DType) -> u32 {
    match dtype {
        DType::BF16 => 0,
        DType::F16 => 1,
        _ => 2,
    }
}

/// Where page 0 of a cache would lie, if `first_page` is at `held`. Nothing is allocated there, so a kernel reaches
/// its entries only if its offsets do not wrap.
pub fn pool_start(held: Address, first_page: usize, page_bytes: usize) -> Address {
    held.wrapping_sub((first_page as u64).wrapping_mul(page_bytes as u64))
}

/// Threads, in whole warps, for `items` pieces of work in equal passes of at most `most` threads.
pub(super) fn threads_for(items: usize, most: usize) -> usize {
    items.div_ceil(items.div_ceil(most)).next_multiple_of(WARP)
}

impl Launch {
    pub(super) fn new(
        module: &'static str,
        entry: impl Into<String>,
        [x, y, z]: [usize; 3],
        threads: usize,
        params: &impl NoUninit,
    ) -> Result<Self, KernelError> {
        let side = |blocks| at_most("blocks along one side of the grid", blocks, MAX_GRID_SIDE);
        Ok(Self {
            code: Code::Own(module),
            entry: entry.into(),
            grid: [count("blocks", x)?, side(y)?, side(z)?],
            block: [threads as u32, 1, 1],
            shared_bytes: 0,
            params: bytemuck::bytes_of(params).to_vec(),
        })
    }

    /// A grid of the entry that is named after its module and type.
    pub(super) fn typed(
        module: &'static str,
        dtype: DType,
        grid: [usize; 3],
        threads: usize,
        params: &impl NoUninit,
    ) -> Result<Self, KernelError> {
        Self::new(module, format!("{module}_{}", dtype.short_name()), grid, threads, params)
    }

    /// The same with one row of blocks.
    pub(super) fn simple(
        module: &'static str,
        dtype: DType,
        blocks: usize,
        threads: usize,
        params: &impl NoUninit,
    ) -> Result<Self, KernelError> {
        Self::typed(module, dtype, [blocks, 1, 1], threads, params)
    }

    pub(super) fn with_shared(self, bytes: usize) -> Self {
        Self { shared_bytes: bytes.try_into().unwrap_or(u32::MAX), ..self }
    }

    /// Puts tensor maps ahead of the parameters, whose structure then takes their alignment.
    pub(super) fn with_maps(self, maps: &[[u8; 128]]) -> Self {
        let mut params = [maps.as_flattened(), &self.params].concat();
        params.resize(params.len().next_multiple_of(64), 0);
        Self { params, ..self }
    }
}
