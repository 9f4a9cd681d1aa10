//! The operands of the operations that are written both for an `Array` and as a graph, as dense float32.

mod attention;
mod experts;
mod indexer;

pub(super) use attention::Attention;
pub(super) use experts::Experts;
pub(super) use indexer::Indexer;
