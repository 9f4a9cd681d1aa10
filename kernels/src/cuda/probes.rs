//! Launches `probes.cu` and `probes_sm90a.cu`.

use bytemuck::{NoUninit, cast_slice, cast_slice_mut};
use dsconform_tensor::{Call, DType};

use super::Memory;
use super::launch::WARP;
use crate::KernelError;
use crate::device::{Address, Device, Launch};

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct Params {
    a: Address,
    b: Address,
    c: Address,
    d: Address,
}

/// One instruction, to be run on operands of one's choice.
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

    /// Gives `d`, for operands of a whole number of blocks.
    pub fn run(
        self,
        device: &mut dyn Device,
        a: &[u8],
        b: &[u8],
        c: &[f32],
    ) -> Result<Vec<f32>, KernelError> {
        let blocks = c.len() / self.block_sizes()[2];
        assert_eq!([a.len(), b.len(), c.len()], self.block_sizes().map(|size| size * blocks));
        let spelling = |dtype| match dtype {
            DType::BF16 => "bf16",
            DType::F16 => "fp16",
            _ => "e4m3",
        };
        let (module, entry, threads) = match self {
            Self::Approximation(name) => ("probes", name.replace('.', "_"), WARP),
            Self::Mma(dtype) => ("probes", format!("mma_{}", spelling(dtype)), WARP),
            Self::Wgmma(dtype) => ("probes_sm90a", format!("wgmma_{}", spelling(dtype)), 4 * WARP),
        };
        let mut memory = Memory::new(device, &Call::default());
        let params = Params {
            a: memory.constant("a", a)?,
            b: memory.constant("b", b)?,
            c: memory.constant("c", cast_slice(c))?,
            d: memory.workspace(&Call::default(), "d", size_of_val(c))?,
        };
        memory.device.launch(&[Launch::new(
            module,
            format!("probe_{entry}"),
            [blocks, 1, 1],
            threads,
            &params,
        )?])?;
        let mut d = vec![0.0; c.len()];
        memory.device.download(params.d, cast_slice_mut(&mut d))?;
        Ok(d)
    }
}
