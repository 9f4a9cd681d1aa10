//! Launch planning. What the kernels compute is judged in `dsconform-conformance`.

use dsconform_tensor::DType;

use super::hyper::projection_splits;
use super::indexer::row_parts;
use super::launch::threads_for;
use super::matmul::split_blocks;
use super::split_attention::Problem;
use super::{Architecture, kernels_for};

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
fn a_hopper_kernel_runs_when_asked_and_comes_first() {
    let order = |op, asked| Vec::from_iter(kernels_for(op, asked).map(|kernel| kernel.architecture));
    assert_eq!(order("mla/decode", None), [Architecture::Sm80]);
    assert_eq!(order("mla/decode", Some(Architecture::Sm90a)), [Architecture::Sm90a, Architecture::Sm80]);
    assert_eq!(order("hc/post", Some(Architecture::Sm90a)), [Architecture::Sm80]);
}

#[test]
fn the_projection_is_split_into_full_waves() {
    let splits = |tokens| projection_splits(tokens, 7168, 132);
    assert_eq!([0, 1, 1024, 8192, 132 * 128, 264 * 128].map(splits), [1, 112, 16, 2, 1, 4]);
    // 67 blocks of tokens: two splits would leave a second wave for two blocks.
    assert!(splits(67 * 128) > 2);
}

#[test]
fn k_is_split_only_where_it_is_long_and_the_tiles_are_few() {
    let blocks =
        [(128, 56), (128, 133), (15, 1), (17, 1), (1, 0)].map(|(k, tiles)| split_blocks(k, tiles, 132));
    assert_eq!(blocks, [32, 128, 15, 9, 1]);
}

#[test]
fn few_long_rows_are_shared_by_a_cluster() {
    let parts = [(1, 131_072), (32, 32_768), (256, 8192), (1, 5000), (0, 0)]
        .map(|(rows, width)| row_parts(rows, width, 132));
    assert_eq!(parts, [8, 4, 1, 2, 1]);
}

#[test]
fn work_is_spread_evenly_over_whole_warps() {
    assert_eq!([1, 256, 257, 896].map(|items| threads_for(items, 256)), [32, 256, 160, 224]);
}
