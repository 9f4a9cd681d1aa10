//! The reference against the traces of upstream engines, area by area.

mod casts;
mod coverage;
mod judgement;

pub(crate) use casts::check_cast;
pub use coverage::engine_table;
pub use judgement::Judgement;
pub(crate) use judgement::WHOLE_MODEL;
