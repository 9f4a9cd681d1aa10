//! The sparse indexer of V3.2 and V4.

mod bf16_query;
mod scores;
mod top_k;
