//! The reference against the traces of upstream engines, area by area.

mod casts;
mod judgement;

pub use casts::check_cast;
pub use judgement::{Judgement, WHOLE_MODEL};
