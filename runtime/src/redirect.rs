//! Sends the calls of code that is already loaded to a stand-in. A script imports torch, and with it NVIDIA's runtime,
//! before it asks for the emulated GPU, and CuTe DSL and cuda-python each carry a runtime of their own.
#![allow(unsafe_code)]

use std::ffi::c_void;

/// Functions start at multiples of this, so so many bytes can be overwritten.
const ALIGNMENT: usize = 16;
const PAGE: usize = 4096;
/// `jmp [rip]`, which the address follows.
const FAR_JUMP: [u8; 6] = [0xff, 0x25, 0, 0, 0, 0];
/// `jmp`, which the distance from its own end follows.
const NEAR_JUMP: u8 = 0xe9;

/// Every name that the stand-ins have.
pub fn names() -> impl Iterator<Item = &'static str> {
    let lists = [
        include_str!("../stand_ins/cuda.txt"),
        include_str!("../stand_ins/cudart.txt"),
        include_str!("../stand_ins/cublas.txt"),
    ];
    lists.into_iter().flat_map(str::split_whitespace)
}

/// The function that the one at `address` is another name for, if all that it does is to jump there.
///
/// # Safety
/// `address` is the start of a function.
pub unsafe fn alias_target(address: usize) -> Option<usize> {
    // SAFETY: the caller's promise.
    let [opcode, distance @ ..] = unsafe { (address as *const [u8; 5]).read() };
    (opcode == NEAR_JUMP).then(|| (address + 5).wrapping_add_signed(i32::from_le_bytes(distance) as isize))
}

/// Makes the function at `from` jump to `to`. False if that cannot be done on this machine.
///
/// # Safety
/// No thread is running `from`, and both have the same signature.
pub unsafe fn redirect(from: usize, to: usize) -> bool {
    let page = (from - from % PAGE) as *mut c_void;
    let code = [&FAR_JUMP[..], &to.to_le_bytes()].concat();
    let runnable = libc::PROT_READ | libc::PROT_EXEC;
    if !cfg!(target_arch = "x86_64") || !from.is_multiple_of(ALIGNMENT) {
        return false;
    }
    // SAFETY: the jump fits before the next function, and within the page.
    unsafe {
        if libc::mprotect(page, PAGE, runnable | libc::PROT_WRITE) != 0 {
            return false;
        }
        (from as *mut u8).copy_from_nonoverlapping(code.as_ptr(), code.len());
        libc::mprotect(page, PAGE, runnable) == 0
    }
}
