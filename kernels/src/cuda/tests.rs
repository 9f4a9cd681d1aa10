//! Launch planning. What the kernels compute is judged in `dsconform-conformance`.

use dsconform_tensor::DType;

use super::hyper::block_tokens;
use super::launch::threads_for;
use super::split_attention::Problem;
use super::{Architecture, kernels_for};
use crate::KernelError;
use crate::contract::HcHead;
use crate::device::{Card, Properties};

/// An RTX 4090.
const SMALL_GPU: Properties =
    Properties { multiprocessors: 128, shared_bytes_per_block: 99 * 1024, is_hopper: false };

fn decode_grid(batch: usize, rows: usize, capacity: usize, splits: usize) -> [usize; 3] {
    let dtype = DType::BF16;
    let q_stride = 576;
    let out_stride = 512;
    Problem {
        dtype,
        batch,
        rows,
        capacity,
        splits,
        q_stride,
        out_stride,
        softmax_scale: 0.1,
        cache_scale: 1.0,
    }
    .grid(64, 132)
}

#[test]
fn decode_has_a_block_for_each_sm_if_there_is_work_for_it() {
    assert_eq!(decode_grid(128, 128, 8192, 0), [2, 66, 1]);
    assert_eq!(decode_grid(1, 128, 4096, 0), [2, 32, 1]);
    assert_eq!(decode_grid(1, 16, 0, 0), [1, 1, 1]);
    assert_eq!(decode_grid(3, 16, 64, 7), [1, 21, 1]);
}

#[test]
fn a_hopper_kernel_that_has_not_passed_on_a_gpu_runs_only_when_asked() {
    let order = |op, asked| {
        Vec::from_iter(kernels_for(op, Card::H100.into(), asked).map(|kernel| kernel.architecture))
    };
    assert_eq!(order("mla/decode", None), [Architecture::Sm80]);
    assert_eq!(order("mla/decode", Some(Architecture::Sm90a)), [Architecture::Sm90a, Architecture::Sm80]);
    assert_eq!(order("hc/post", Some(Architecture::Sm90a)), [Architecture::Sm80]);
}

#[test]
fn a_block_takes_the_tokens_that_shared_memory_holds() {
    let op = HcHead { dtype: DType::BF16, tokens: 64, hidden: 7168, norm_epsilon: 0.0, hc_epsilon: 0.0 };
    let widest = HcHead { dtype: DType::F32, hidden: 8192, ..op };
    assert_eq!(block_tokens(&op, Card::A100.into()).unwrap(), 2);
    assert_eq!(block_tokens(&op, Card::H100.into()).unwrap(), 4);
    assert_eq!(block_tokens(&HcHead { tokens: 1, ..op }, Card::H100.into()).unwrap(), 1);
    assert_eq!(block_tokens(&widest, Card::A100.into()).unwrap(), 1);
    assert!(matches!(block_tokens(&widest, SMALL_GPU), Err(KernelError::Unsupported(_))));
}

#[test]
fn work_is_spread_evenly_over_whole_warps() {
    assert_eq!([1, 256, 257, 896].map(|items| threads_for(items, 256)), [32, 256, 160, 224]);
}
