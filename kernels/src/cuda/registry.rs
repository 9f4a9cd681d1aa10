//! The table of CUDA kernels, and the choice among an operation's kernels.

use dsconform_tensor::Call;

use super::launch::Launches;
use super::*;
use crate::KernelError;
use crate::device::{Card, Device};

/// Checks a call, moves its tensors to the device, and returns the launches that compute it.
type Launcher = fn(&Call, &mut Memory) -> Launches;

/// What a kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Architecture {
    /// Ampere and everything after it.
    Sm80,
    /// Hopper alone.
    Sm90a,
}

impl Architecture {
    /// As case names and reports spell it.
    pub fn name(self) -> &'static str {
        ["sm80", "sm90a"][self as usize]
    }

    /// The GPU that the emulator models when it runs such kernels.
    pub fn card(self) -> Card {
        [Card::A100, Card::H100][self as usize]
    }
}

/// A CUDA implementation of one operation.
#[derive(Clone, Copy, Debug)]
pub struct CudaKernel {
    /// The operation's name in `docs/ops.md`.
    pub op: &'static str,
    /// The architecture that it is compiled for.
    pub architecture: Architecture,
    launcher: Launcher,
}

impl CudaKernel {
    /// Declares in `call` how the kernel rounds: Hopper's FP8 tensor cores accumulate with reduced precision.
    pub fn declare(&self, call: &mut Call) {
        if self.architecture == Architecture::Sm90a {
            call.settings.set("fp8_sums", true);
        }
    }

    /// Computes `call` on `device`. Inputs and padding come back too, so that any stray write shows.
    pub fn run(&self, device: &mut dyn Device, call: &mut Call) -> Result<(), KernelError> {
        self.declare(call);
        let mut prepared = self.prepare(device, call)?;
        prepared.run()?;
        prepared.download(call)
    }

    /// Moves `call` to `device`, to be run any number of times.
    pub fn prepare<'d>(&self, device: &'d mut dyn Device, call: &Call) -> Result<Prepared<'d>, KernelError> {
        if self.architecture == Architecture::Sm90a && !device.properties().is_hopper {
            return Err(KernelError::Unsupported("it needs a Hopper GPU".into()));
        }
        Prepared::new(device, call, |memory| (self.launcher)(call, memory))
    }
}

const fn sm80(op: &'static str, launcher: Launcher) -> CudaKernel {
    CudaKernel { op, architecture: Architecture::Sm80, launcher }
}

const fn sm90a(op: &'static str, launcher: Launcher) -> CudaKernel {
    CudaKernel { op, architecture: Architecture::Sm90a, launcher }
}

/// Every CUDA kernel.
pub const KERNELS: &[CudaKernel] = &[
    sm80("mla/decode", split_attention::decode),
    sm90a("mla/decode", split_attention::decode_sm90a),
    sm80("mla/prefill", prefill::prefill),
    sm90a("mla/prefill", prefill::prefill_sm90a),
    sm80("mla/merge", prefill::merge),
    sm80("mla/sparse", split_attention::sparse),
    sm90a("mla/sparse", split_attention::sparse_sm90a),
    sm80("rope/append", rope::append),
    sm80("rope/heads", rope::heads),
    sm80("fp16/add_norm", add_norm::add_norm),
    sm80("routing/topk", routing::topk),
    sm80("hc/pre", hyper::pre),
    sm80("hc/post", hyper::post),
    sm80("hc/post_pre", hyper::post_pre),
    sm80("hc/head", hyper::head),
    sm80("fp8/quantize", fp8::quantize),
    sm80("fp8/cache", fp8::write_cache),
    sm80("fp8/matmul", matmul::fp8),
    sm80("moe/dispatch", moe::dispatch),
    sm80("moe/matmul", matmul::grouped),
    sm90a("moe/matmul", matmul::grouped_sm90a),
    sm80("moe/combine", moe::combine),
    sm80("indexer/hadamard", indexer::hadamard),
    sm80("indexer/scores", indexer::scores),
    sm90a("indexer/scores", indexer::scores_sm90a),
    sm80("indexer/topk", indexer::top_k),
    sm90a("indexer/topk", indexer::top_k_sm90a),
    sm80("v4/compress", compressor::compress),
    sm80("v4/attention", split_attention::v4),
    sm90a("v4/attention", split_attention::v4_sm90a),
    sm80("v41/cache", fp8::write_v41_cache),
    sm80("v41/attention", split_attention::v41),
    sm80("v41/compress", compressor::compress_pairs),
    sm80("v41/scores", indexer::fp4_scores),
    sm80("v41/blocks", indexer::blocks),
    sm80("v41/topk", indexer::top_k_within),
    sm80("v41/matmul", matmul::v41),
    sm80("hc/late_pre", hyper::late_pre),
    sm80("hc/late_post_pre", hyper::late_post_pre),
    sm80("engram/hash", engram::hash),
    sm80("engram/lookup", engram::lookup),
    sm80("engram/gate", engram::gate),
    sm80("layer/linear", matmul::linear),
];

/// The kernels of `op`, to be tried in order until one supports the call: that of the architecture `asked`, and then
/// the one that runs on every GPU.
pub fn kernels_for(op: &str, asked: Option<Architecture>) -> impl Iterator<Item = &'static CudaKernel> {
    KERNELS.iter().rev().filter(move |kernel| {
        kernel.op == op && [asked, Some(Architecture::Sm80)].contains(&Some(kernel.architecture))
    })
}
