//! One file per block, each to be read against the equations at its top.
//!
//! `T` is the number of tokens in the chunk, `S` the number of keys, `d` the hidden size and `H` the head count.
//! `[a; b]` concatenates, `⊙` is elementwise and `σ` is the logistic function.

pub mod attention;
pub mod compressed_attention;
pub mod compressor;
pub mod hyper;
pub mod indexer;
pub mod mha;
pub mod mla;
pub mod moe;
pub mod norm;
pub mod overflow;
pub mod quantize;
pub mod rope;
pub mod routing;
pub mod softmax;
pub mod swiglu;
