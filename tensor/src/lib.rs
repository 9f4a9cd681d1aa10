//! Strided tensors, number formats, safetensors files and the seeded generator.
//!
//! Internal to `dsconform`: this API may change in any release.

mod atomic;
mod call;
mod cleanup;
mod dtype;
mod file;
mod fp8_cache;
mod header;
mod minifloat;
mod quantize;
mod quantized_matrix;
mod random;
mod storage;
mod tensor;
mod text;
mod user_cache;

pub use atomic::{replace_atomically, write_atomically};
pub use call::{Call, CallError, Setting, Settings, Tensors};
pub use cleanup::{Cleanup, Scratch, clean_up_for_exit};
pub use dtype::{DType, UnknownDType};
pub use file::{FileError, TensorFile};
pub use fp8_cache::{EntryOffsets, Fp8Cache};
pub use header::{Header, HeaderEntry, HeaderError};
pub use minifloat::FloatFormat;
pub use quantize::{Quantizer, ScaleRule};
pub use quantized_matrix::QuantizedMatrix;
pub use random::Generator;
pub use storage::untouched_zeros;
pub use tensor::{Tensor, TensorError};
pub use text::{decode_text, read_text};
pub use user_cache::user_cache_folder;
