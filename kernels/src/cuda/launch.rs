//! The helpers that launchers share: parameter structs, limits and launch geometry.

use dsconform_tensor::DType;

use crate::KernelError;
use crate::device::{Address, Code, Launch};

pub(super) const WARP: usize = 32;
/// The threads of a warp-specialised Hopper kernel: two consumer warpgroups and one producer.
pub(super) const SPECIALIZED_THREADS: usize = 12 * WARP;
/// CUDA's limit on a grid's second and third axes.
pub(super) const MAX_GRID_SIDE: usize = 65535;

/// The launches that compute a call, in order.
pub(super) type Launches = Result<Vec<Launch>, KernelError>;

/// Returns the bytes of a C struct with these fields and values. A struct that needs padding does not compile.
macro_rules! params {
    ($($field:ident: $type:ty = $value:expr,)+) => {{
        #[derive(Clone, Copy, bytemuck::NoUninit)]
        #[repr(C)]
        struct Params {
            $($field: $type),+
        }
        bytemuck::bytes_of(&Params { $($field: $value),+ }).to_vec()
    }};
}
pub(super) use params;

/// Converts a count to a kernel argument. Kernels may treat it as signed, so it must be below 2^31.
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

/// Refuses a call whose two head dimensions are not those that the kernel was `compiled` for.
pub(super) fn require_head_dims(
    [a, b]: [usize; 2],
    compiled @ [x, y]: [usize; 2],
) -> Result<(), KernelError> {
    let reason = || format!("head dimensions {a}/{b}; the kernel is built for {x}/{y}");
    if [a, b] == compiled { Ok(()) } else { Err(KernelError::Unsupported(reason())) }
}

/// The value of the kernels' `Element` enum for `dtype`.
pub(super) fn element(dtype: DType) -> u32 {
    match dtype {
        DType::BF16 => 0,
        DType::F16 => 1,
        _ => 2,
    }
}

/// The address that page 0 of a KV cache would have, if `first_page` is at `held`. Nothing is allocated there, so a
/// kernel reaches its KV entries only if its offsets do not overflow.
pub fn pool_start(held: Address, first_page: usize, page_bytes: usize) -> Address {
    held.wrapping_sub((first_page as u64).wrapping_mul(page_bytes as u64))
}

/// The block size, in whole warps, that spreads `items` evenly over passes of at most `most` threads.
pub(super) fn threads_for(items: usize, most: usize) -> usize {
    items.div_ceil(items.div_ceil(most)).next_multiple_of(WARP)
}

impl Launch {
    pub(super) fn new(
        module: &'static str,
        entry: impl Into<String>,
        [x, y, z]: [usize; 3],
        threads: usize,
        params: &[u8],
    ) -> Result<Self, KernelError> {
        let side = |blocks| at_most("blocks along one side of the grid", blocks, MAX_GRID_SIDE);
        Ok(Self {
            code: Code::Own(module),
            entry: entry.into(),
            grid: [count("blocks", x)?, side(y)?, side(z)?],
            block: [threads as u32, 1, 1],
            cluster: None,
            shared_bytes: 0,
            params: params.to_vec(),
        })
    }

    /// A launch of the kernel that is named after its module and type.
    pub(super) fn typed(
        module: &'static str,
        dtype: DType,
        grid: [usize; 3],
        threads: usize,
        params: &[u8],
    ) -> Result<Self, KernelError> {
        Self::new(module, format!("{module}_{}", dtype.short_name()), grid, threads, params)
    }

    /// The same with a one-dimensional grid.
    pub(super) fn simple(
        module: &'static str,
        dtype: DType,
        blocks: usize,
        threads: usize,
        params: &[u8],
    ) -> Result<Self, KernelError> {
        Self::typed(module, dtype, [blocks, 1, 1], threads, params)
    }

    pub(super) fn with_shared(self, bytes: usize) -> Self {
        Self { shared_bytes: bytes.try_into().unwrap_or(u32::MAX), ..self }
    }

    /// Puts tensor maps ahead of the parameters, and pads the struct to the maps' alignment.
    pub(super) fn with_maps(self, maps: &[[u8; 128]]) -> Self {
        let mut params = [maps.as_flattened(), &self.params].concat();
        params.resize(params.len().next_multiple_of(64), 0);
        Self { params, ..self }
    }
}
