//! Launches `probes.cu` and `probes_sm90a.cu`.

use bytemuck::{cast_slice, cast_slice_mut};
use dsconform_tensor::{Call, DType};

use super::Memory;
use super::launch::{WARP, params};
use crate::KernelError;
use crate::device::{Address, Device, Launch};

/// One PTX instruction, to be run on the caller's operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probe {
    /// `d = f(a)` or `f(a, b)` in float32, by its name in PTX, such as `ex2.approx.f32`.
    Approximation(&'static str),
    /// `d = a · b + c` by `mma.sync` on operands of this type.
    Mma(DType),
    /// The same by a chain of four `wgmma`.
    Wgmma(DType),
}

impl Probe {
    /// The bytes of `a` and of `b`, and the elements of `c` and `d`, that one block takes.
    pub fn block_sizes(self) -> [usize; 3] {
        match self {
            Self::Approximation(_) => [4 * WARP, 4 * WARP, WARP],
            Self::Mma(_) => [16 * 16 * 2, 8 * 16 * 2, 16 * 8],
            Self::Wgmma(_) => [64 * 128, 64 * 128, 64 * 64],
        }
    }

    /// Returns `d`, for operands of a whole number of blocks.
    pub fn run(
        self,
        device: &mut dyn Device,
        a: &[u8],
        b: &[u8],
        c: &[f32],
    ) -> Result<Vec<f32>, KernelError> {
        let blocks = c.len() / self.block_sizes()[2];
        assert_eq!([a.len(), b.len(), c.len()], self.block_sizes().map(|size| size * blocks));
        let (module, entry, threads) = match self {
            Self::Approximation(name) => ("probes", name.replace('.', "_"), WARP),
            Self::Mma(dtype) => ("probes", format!("mma_{}", dtype.short_name()), WARP),
            Self::Wgmma(dtype) => ("probes_sm90a", format!("wgmma_{}", dtype.short_name()), 4 * WARP),
        };
        let mut memory = Memory::new(device, &Call::default());
        let result = memory.workspace(&Call::default(), "d", size_of_val(c))?;
        let params = params! {
            a: Address = memory.constant("a", a)?,
            b: Address = memory.constant("b", b)?,
            c: Address = memory.constant("c", cast_slice(c))?,
            d: Address = result,
        };
        let launch = Launch::new(module, format!("probe_{entry}"), [blocks, 1, 1], threads, &params)?;
        memory.device.launch(&[launch])?;
        let mut d = vec![0.0; c.len()];
        memory.device.download(result, cast_slice_mut(&mut d))?;
        Ok(d)
    }
}
