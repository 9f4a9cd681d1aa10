//! Sends the calls of a library that is already loaded to a stand-in. A script imports torch, and with it NVIDIA's
//! runtime, before it asks for the emulated GPU, and CuTe DSL carries a runtime of its own.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_void};

/// Functions start at multiples of this, so so many bytes can be overwritten.
const ALIGNMENT: usize = 16;
const PAGE: usize = 4096;
/// `jmp [rip]`, which the address follows.
const JUMP: [u8; 6] = [0xff, 0x25, 0, 0, 0, 0];

fn symbol(library: *mut c_void, name: &str) -> Option<usize> {
    let name = CString::new(name).ok()?;
    // SAFETY: `library` is a handle from `dlopen`.
    Some(unsafe { libc::dlsym(library, name.as_ptr()) } as usize).filter(|&address| address != 0)
}

/// # Safety
/// `from` is the start of a function that no thread is running, and `to` one with the same signature.
unsafe fn jump(from: usize, to: usize) -> bool {
    let page = (from - from % PAGE) as *mut c_void;
    let code = [&JUMP[..], &to.to_le_bytes()].concat();
    let runnable = libc::PROT_READ | libc::PROT_EXEC;
    // SAFETY: the jump fits before the next function, and within the page.
    unsafe {
        from.is_multiple_of(ALIGNMENT) && libc::mprotect(page, PAGE, runnable | libc::PROT_WRITE) == 0 && {
            (from as *mut u8).copy_from_nonoverlapping(code.as_ptr(), code.len());
            libc::mprotect(page, PAGE, runnable) == 0
        }
    }
}

/// Makes each function of `library` that is named `prefix` and one of CUDA's names jump to that one of `stand_in`.
///
/// # Safety
/// Those functions have CUDA's signatures, and no thread is running them.
pub unsafe fn redirect(library: &CStr, prefix: &str, stand_in: &CStr) -> Result<(), String> {
    let refusal =
        || format!("{} cannot be redirected to the emulated GPU on this machine", library.to_string_lossy());
    // SAFETY: both are C strings.
    let [from, to] = [library, stand_in].map(|path| unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY) });
    if from.is_null() || to.is_null() || !cfg!(target_arch = "x86_64") {
        return Err(refusal());
    }
    let lists = [include_str!("../stand_ins/cuda.txt"), include_str!("../stand_ins/cudart.txt")];
    let names = lists.into_iter().flat_map(str::split_whitespace).map(|name| (name, name));
    // CuTe DSL names this one as C++ does.
    for (own, name) in names.chain([("cudaLaunchKernelEx", "cudaLaunchKernelExC")]) {
        if let (Some(from), Some(to)) = (symbol(from, &format!("{prefix}{own}")), symbol(to, name)) {
            // SAFETY: the caller's promise.
            (from == to || unsafe { jump(from, to) }).then_some(()).ok_or_else(refusal)?;
        }
    }
    Ok(())
}
