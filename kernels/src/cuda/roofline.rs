//! Launches `roofline.cu` and `roofline_sm90a.cu`.

use dsconform_tensor::Call;

use super::launch::{WARP, count, params};
use super::{Memory, Prepared};
use crate::KernelError;
use crate::device::{Address, Device, Launch};

const THREADS: usize = 8 * WARP;
/// `UNROLL * CHAINS`.
const STEPS: usize = 128;
const BOXES_PER_ROUND: usize = 4;
/// The 16-byte vectors that each thread copies.
const COPIES: usize = 4;

/// A roofline peak of a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RooflinePeak {
    /// The bandwidth of its memory.
    Memory,
    /// Multiply-adds outside the tensor cores.
    Float32,
    /// Its tensor cores, on 16-bit operands.
    Tensor16,
    /// Its tensor cores on FP8 operands, which a GPU before Hopper widens to 16 bits.
    Tensor8,
}

impl RooflinePeak {
    /// Prepares a loop that only this peak bounds, and returns it with its bytes or FLOPs. Those grow with `rounds`, of
    /// which a thousand take a few milliseconds. The loop fills at most `multiprocessors` SMs.
    pub fn prepare(
        self,
        device: &mut dyn Device,
        multiprocessors: usize,
        rounds: usize,
    ) -> Result<(Prepared<'_>, u64), KernelError> {
        let mut memory = Memory::new(device, &Call::default());
        let blocks = 8 * memory.card.multiprocessors.min(multiprocessors);
        let wgmma = 2 * BOXES_PER_ROUND * 64 * 128 * THREADS / (4 * WARP);
        // The work of a block in a round.
        let (module, entry, work) = match self {
            Self::Memory => return copy(memory, blocks * rounds.div_ceil(16)),
            Self::Float32 => ("roofline", "roof_float32", 2 * STEPS * THREADS),
            Self::Tensor16 if memory.card.is_hopper => ("roofline_sm90a", "roof_wgmma_bf16", 64 * wgmma),
            Self::Tensor8 if memory.card.is_hopper => ("roofline_sm90a", "roof_wgmma_e4m3", 128 * wgmma),
            Self::Tensor16 | Self::Tensor8 => {
                ("roofline", "roof_tensor", 2 * STEPS * 16 * 8 * 16 * THREADS / WARP)
            }
        };
        let sink = memory.workspace(&Call::default(), "sink", 4 * blocks * THREADS)?;
        let params = loop_params(sink, 0, count("rounds", rounds)?);
        let launches = vec![Launch::new(module, entry, [blocks, 1, 1], THREADS, &params)?];
        Ok((Prepared { memory, launches }, (work * blocks * rounds) as u64))
    }
}

fn loop_params(sink: Address, source: Address, rounds: u32) -> Vec<u8> {
    params! {
        sink: Address = sink,
        source: Address = source,
        rounds: u32 = rounds,
        seed: f32 = 0.5,
    }
}

fn copy(mut memory: Memory, blocks: usize) -> Result<(Prepared, u64), KernelError> {
    let bytes = 16 * COPIES * THREADS * blocks;
    let source = memory.constant("source", &Vec::from_iter((0..bytes).map(|byte| (byte % 251) as u8)))?;
    let sink = memory.workspace(&Call::default(), "sink", bytes)?;
    let params = loop_params(sink, source, COPIES as u32);
    let launches = vec![Launch::new("roofline", "roof_copy", [blocks, 1, 1], THREADS, &params)?];
    Ok((Prepared { memory, launches }, 2 * bytes as u64))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::{Card, EmulatedDevice};

    #[test]
    fn each_loop_does_the_work_that_it_claims() {
        for card in [Card::A100, Card::H100] {
            for peak in
                [RooflinePeak::Memory, RooflinePeak::Float32, RooflinePeak::Tensor16, RooflinePeak::Tensor8]
            {
                let mut device = EmulatedDevice::new(Some(card), 0);
                let (mut prepared, claimed) = peak.prepare(&mut device, 1, 2).unwrap();
                prepared.run().unwrap();
                drop(prepared);
                let counters = &device.launched()[0].counters;
                let done = match peak {
                    RooflinePeak::Memory => counters.distinct_bytes_read + counters.distinct_bytes_written,
                    RooflinePeak::Float32 => 2 * WARP as u64 * counters.instructions["fma"],
                    RooflinePeak::Tensor16 | RooflinePeak::Tensor8 => counters.tensor_core_flops,
                };
                assert_eq!(done, claimed, "{peak:?} on {card}");
            }
        }
    }
}
