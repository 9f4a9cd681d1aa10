//! The description of one kernel run.

/// One kernel argument. A pointer is a `U64`.
#[allow(missing_docs, reason = "the variants are named after their types")]
#[derive(Clone, Debug, PartialEq)]
pub enum Argument {
    I32(i32),
    U32(u32),
    I64(i64),
    U64(u64),
    F32(f32),
    F64(f64),
    /// A structure passed by value, or any scalar as little-endian bytes. Only its size is checked.
    Bytes(Vec<u8>),
}

/// One kernel run.
#[derive(Clone, Copy, Debug)]
pub struct Launch<'a> {
    /// The name of the `.entry`.
    pub entry: &'a str,
    /// Blocks along x, y and z.
    pub grid: [u32; 3],
    /// Threads of a block along x, y and z.
    pub block: [u32; 3],
    /// Dynamic shared memory.
    pub shared_bytes: u32,
    /// The arguments, in the order of the entry's parameters.
    pub args: &'a [Argument],
}
