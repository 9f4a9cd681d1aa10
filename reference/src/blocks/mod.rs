//! One file per block, each to be read against the equations at its top.
//!
//! `T` is the number of tokens in the chunk, `S` the number of keys, `d` the hidden size and `H` the head count.
//! `[a; b]` concatenates, `⊙` is elementwise and `σ` is the logistic function.

pub mod attention;
pub mod candidates;
pub mod compressed_attention;
pub mod compressor;
pub mod engram;
pub mod hyper;
pub mod indexer;
pub mod late_hyper;
pub mod mha;
pub mod mla;
pub mod moe;
pub mod ngram_hash;
pub mod norm;
pub mod overflow;
pub mod quantize;
pub mod rope;
pub mod routing;
pub mod shared_entries;
pub mod softmax;
pub mod swiglu;
