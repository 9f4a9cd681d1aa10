//! The GPU's arithmetic, apart from any instruction or register.

pub(crate) mod approximation;
mod float;
mod tensor_core;

pub(crate) use float::{Format, Inexact, Rounding};
pub(crate) use tensor_core::{COLUMNS, MmaOperands, OperandTile, ROWS, TensorCore, accumulate_integers};

/// The largest error that the emulator lets `opcode.approx.f32` make on `inputs`, whose exact result is `exact`.
pub fn approximation_bound(opcode: &str, inputs: [f64; 2], exact: f64) -> f64 {
    approximation::bound(opcode, Format::F32)(inputs, exact)
}
