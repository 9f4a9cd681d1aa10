//! The operations that kernels compute. `docs/ops.md` has their contracts.
//!
//! One module states an operation's domain, fixed cases, reference and work. It drives checks, property tests and
//! benchmarks, so a new kernel needs no new test code.

mod add_norm;
mod attention;
mod builder;
mod case;
mod compressor;
mod engram_gate;
mod engram_hash;
mod engram_lookup;
mod fp8_cache;
mod fp8_quantize;
mod hadamard;
mod hyper;
mod indexer_scores;
mod indexer_topk;
mod layer;
mod matmul;
mod matrices;
mod mla_decode;
mod mla_merge;
mod mla_prefill;
mod model_call;
mod model_parts;
mod moe_combine;
mod moe_dispatch;
mod op;
mod paging;
mod picker;
mod prelude;
mod reading;
mod rings;
mod rope;
mod rope_append;
mod rope_heads;
mod routing;
mod scaled_rows;
mod score_rows;
pub(crate) mod slices;
mod slot_lists;
mod sparse_attention;
mod store;
mod two_levels;
mod v41_cache;
mod v41_compressor;
mod workloads;

pub(crate) use builder::{GUARD, run_starts};
pub use case::Case;
pub(crate) use indexer_scores::PAGE_SIZE as INDEXER_PAGE_SIZE;
pub(crate) use layer::{LAYER, forward_calls};
pub(crate) use model_call::{WEIGHT_PREFIX, model_settings};
pub use op::Op;
pub(crate) use picker::RowPicker;
pub(crate) use reading::first_page;
pub(crate) use rope::{rotary, set_rotary};
pub(crate) use routing::router;
pub(crate) use store::write_rows;
pub use workloads::Profile;

/// The operations that kernels compute, alone or together.
pub const OPS: &[&dyn Op] = &[
    &mla_decode::MlaDecode,
    &mla_prefill::Prefill,
    &mla_merge::Merge,
    &slot_lists::SparseAttention::Sparse,
    &rope_append::RopeAppend,
    &rope_heads::RopeHeads,
    &add_norm::AddNorm,
    &routing::TopK,
    &hyper::Step::Pre,
    &hyper::Step::Post,
    &hyper::Step::PostPre,
    &hyper::Step::Head,
    &fp8_quantize::Quantize,
    &fp8_cache::CacheWrite,
    &matmul::Matmul::Fp8,
    &moe_dispatch::Dispatch,
    &matmul::Matmul::Grouped,
    &moe_combine::Combine,
    &hadamard::Hadamard,
    &indexer_scores::Scores::Fp8,
    &indexer_topk::TopK,
    &compressor::Compress,
    &slot_lists::SparseAttention::V4,
    &v41_cache::CacheWrite,
    &slot_lists::SparseAttention::V41,
    &v41_compressor::Compress,
    &indexer_scores::Scores::Fp4,
    &two_levels::Level::Blocks,
    &two_levels::Level::Within,
    &matmul::Matmul::V41,
    &hyper::Step::LatePre,
    &hyper::Step::LatePostPre,
    &engram_hash::Hash,
    &engram_lookup::Lookup,
    &engram_gate::Gate,
    &matmul::Matmul::Linear,
    &layer::Layers,
];

/// The operation called `name`.
pub fn op_named(name: &str) -> Option<&'static dyn Op> {
    OPS.iter().copied().find(|op| op.name() == name)
}
