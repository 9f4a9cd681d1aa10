//! Frees what ggml allocates.

use anyhow::{Result, ensure};
use llama_cpp_sys_2 as sys;

/// One of ggml's objects, which is freed when this is dropped.
pub(super) struct Owned<T> {
    raw: *mut T,
    free: unsafe extern "C" fn(*mut T),
}

impl<T> Owned<T> {
    /// # Safety
    ///
    /// `raw` is null, or an object that `free` frees and that nothing else owns.
    pub unsafe fn new(raw: *mut T, free: unsafe extern "C" fn(*mut T)) -> Result<Self> {
        ensure!(!raw.is_null(), "ggml is out of memory");
        Ok(Self { raw, free })
    }

    pub fn raw(&self) -> *mut T {
        self.raw
    }
}

impl Owned<sys::ggml_context> {
    /// An arena for the descriptions of tensors and graphs. The tensors' data lies elsewhere.
    pub fn context(bytes: usize) -> Result<Self> {
        let params =
            sys::ggml_init_params { mem_size: bytes, mem_buffer: std::ptr::null_mut(), no_alloc: true };
        // SAFETY: given no buffer, `ggml_init` allocates its own, and `ggml_free` frees both.
        unsafe { Self::new(sys::ggml_init(params), sys::ggml_free) }
    }
}

impl Owned<sys::ggml_backend_buffer> {
    /// Memory that is aligned as ggml's kernels expect.
    pub fn buffer(bytes: usize) -> Result<Self> {
        // SAFETY: the buffer type is static, and the buffer is new.
        unsafe {
            let buffer = sys::ggml_backend_buft_alloc_buffer(sys::ggml_backend_cpu_buffer_type(), bytes);
            Self::new(buffer, sys::ggml_backend_buffer_free)
        }
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the caller of `new` promised this.
        unsafe { (self.free)(self.raw) }
    }
}
