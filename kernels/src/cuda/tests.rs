//! Launch planning. What the kernels compute is judged in `dsconform-conformance`.

use dsconform_tensor::DType;

use super::hyper::block_tokens;
use super::mla::Plan;
use super::threads_for;
use crate::KernelError;
use crate::contract::{HcHead, MlaDecode};
use crate::device::{Card, Properties};

/// An RTX 4090.
const SMALL_CARD: Properties = Properties { multiprocessors: 128, shared_bytes_per_block: 99 * 1024 };

fn decode(batch: usize, heads: usize, context: usize) -> MlaDecode {
    MlaDecode {
        dtype: DType::BF16,
        batch,
        queries: 1,
        heads,
        entry_width: 576,
        latent_width: 512,
        page_size: 64,
        first_page: 0,
        max_pages: context / 64,
        q_stride: 576,
        out_stride: 512,
        softmax_scale: 0.1,
        splits: 0,
    }
}

fn grid(op: MlaDecode) -> [u32; 3] {
    Plan::new(&op, Card::H100.into()).unwrap().grid
}

#[test]
fn decode_blocks_cover_every_row_and_fit_an_a100() {
    for (queries, heads) in (1..=4).flat_map(|queries| (1..=128).map(move |heads| (queries, heads))) {
        let plan = Plan::new(&MlaDecode { queries, ..decode(2, heads, 256) }, Card::A100.into()).unwrap();
        let covered = plan.grid[0] as usize * plan.block_rows;
        assert!((queries * heads..queries * heads + plan.block_rows).contains(&covered), "{plan:?}");
    }
}

#[test]
fn decode_splits_only_to_fill_the_card() {
    assert_eq!(grid(decode(128, 128, 8192)), [2, 1, 128]);
    assert_eq!(grid(decode(1, 128, 4096)), [2, 64, 1]);
    assert_eq!(grid(decode(1, 16, 0)), [1, 1, 1]);
    assert_eq!(grid(MlaDecode { splits: 7, ..decode(128, 16, 64) }), [1, 7, 128]);
}

#[test]
fn decode_refuses_what_it_was_not_built_for() {
    let (op, a100) = (decode(1, 16, 64), Card::A100.into());
    for (op, card, reason) in [
        (MlaDecode { dtype: DType::F32, ..op }, a100, "fp32"),
        (MlaDecode { entry_width: 320, latent_width: 256, ..op }, a100, "widths 320/256"),
        (MlaDecode { splits: 1025, ..op }, a100, "1025 splits"),
        (MlaDecode { batch: 65536, ..op }, a100, "65536 sequences"),
        (op, SMALL_CARD, "shared memory"),
    ] {
        let plan = Plan::new(&op, card);
        assert!(matches!(&plan, Err(KernelError::Unsupported(text)) if text.contains(reason)), "{plan:?}");
    }
}

#[test]
fn a_block_takes_the_tokens_that_shared_memory_holds() {
    let op = HcHead { dtype: DType::BF16, tokens: 64, hidden: 7168, norm_epsilon: 0.0, hc_epsilon: 0.0 };
    let widest = HcHead { dtype: DType::F32, hidden: 8192, ..op };
    assert_eq!(block_tokens(&op, Card::A100.into()).unwrap(), 2);
    assert_eq!(block_tokens(&op, Card::H100.into()).unwrap(), 4);
    assert_eq!(block_tokens(&HcHead { tokens: 1, ..op }, Card::H100.into()).unwrap(), 1);
    assert_eq!(block_tokens(&widest, Card::A100.into()).unwrap(), 1);
    assert!(matches!(block_tokens(&widest, SMALL_CARD), Err(KernelError::Unsupported(_))));
}

#[test]
fn work_is_spread_evenly_over_whole_warps() {
    assert_eq!([1, 256, 257, 896].map(|items| threads_for(items, 256)), [32, 256, 160, 224]);
}
