//! Safe types over ggml's C API. All of this crate's `unsafe` code is in this module.
//!
//! Shapes are outermost first, as elsewhere in this crate; ggml's own `ne` is the reverse. ggml aborts the process if
//! an operator's operands do not fit each other.

#![allow(unsafe_code, reason = "ggml is a C library")]

mod graph;
mod owned;
mod pool;
mod program;
mod tensor;

use llama_cpp_sys_2 as sys;

pub(crate) use graph::Type;
pub(crate) use program::Program;

/// The widest SIMD instructions that ggml was compiled for.
pub(crate) fn instruction_set() -> &'static str {
    let sets: [(unsafe extern "C" fn() -> std::ffi::c_int, _); 3] = [
        (sys::ggml_cpu_has_avx512, "AVX-512"),
        (sys::ggml_cpu_has_avx2, "AVX2"),
        (sys::ggml_cpu_has_neon, "NEON"),
    ];
    // SAFETY: each of them returns a constant.
    sets.into_iter().find(|(has, _)| unsafe { has() } != 0).map_or("baseline instructions", |(_, name)| name)
}
