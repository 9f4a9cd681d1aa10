//! The card's arithmetic, apart from any instruction or register.

pub(crate) mod approximation;
mod float;
mod tensor_core;

pub(crate) use float::{Format, Inexact, Rounding};
pub(crate) use tensor_core::{COLUMNS, MAX_DEPTH, ROWS, TensorCore, accumulate_integers};
