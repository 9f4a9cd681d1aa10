//! What all entry points share: their definition, their arguments and their errors.

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::Event;
use crate::device::report;
use crate::error::{Code, Error, NOT_SUPPORTED, Result};

pub type EntryPoint = *const ();

thread_local!(pub static LAST_ERROR: Cell<Code> = const { Cell::new(0) });

/// Defines `find`, which gives the function for a name. Each body may use `?`, and relies on its caller to pass what the
/// header asks for.
macro_rules! entry_points {
    ($($($name:ident)|+ ($($argument:ident: $type:ty),*) $body:block)*) => {
        pub fn find(name: &str) -> Option<super::calls::EntryPoint> {
            let is_runtime = name.trim_start_matches('_').starts_with("cuda");
            Some(match name {
                $($(stringify!($name))|+ => {
                    unsafe extern "C" fn call<const IS_RUNTIME: bool>($($argument: $type),*) -> crate::error::Code {
                        super::calls::finish(IS_RUNTIME, || {
                            // SAFETY: the caller passes what the header asks for.
                            unsafe { $body };
                            Ok(())
                        })
                    }
                    if is_runtime { call::<true> as _ } else { call::<false> as _ }
                })*
                _ => return None,
            })
        }
    };
}
pub(super) use entry_points;

/// Runs a call. A gap is recorded, since the program may swallow its error.
pub fn finish(is_runtime: bool, call: impl FnOnce() -> Result) -> Code {
    let crashed = |_| Err(Error::Gap("the emulated GPU failed with an internal error".into()));
    conclude(is_runtime, catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(crashed))
}

fn conclude(is_runtime: bool, result: Result) -> Code {
    let code = match result {
        Ok(()) => return 0,
        Err(Error::Status(code)) => code,
        Err(Error::Gap(message)) => {
            report(&Event::Gap { message });
            NOT_SUPPORTED
        }
    };
    if is_runtime {
        LAST_ERROR.set(code);
    }
    code
}

/// # Safety
/// `string` is a C string.
pub unsafe fn text(string: *const c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned()
}

/// Stores a result that the caller may have declined with a null pointer.
///
/// # Safety
/// `out` is null or writable.
pub unsafe fn put<T>(out: *mut T, value: T) {
    if !out.is_null() {
        // SAFETY: the caller's promise.
        unsafe { out.write_unaligned(value) };
    }
}

/// # Safety
/// `out` has room for `room` bytes.
pub unsafe fn put_text(out: *mut u8, room: u32, text: &str) {
    let size = text.len().min((room as usize).saturating_sub(1));
    // SAFETY: the caller's promise.
    unsafe {
        out.copy_from_nonoverlapping(text.as_ptr(), size);
        out.add(size).write_bytes(0, (room > 0).into());
    }
}

/// The file that the code at `address` was loaded from.
pub fn file_of(address: EntryPoint) -> Option<String> {
    // SAFETY: `dladdr` takes any address, and fills in a C string when it finds one.
    unsafe {
        let mut found = std::mem::zeroed::<libc::Dl_info>();
        (libc::dladdr(address.cast(), &raw mut found) != 0).then(|| text(found.dli_fname))
    }
}

/// The library or the program that made the current call.
pub fn caller() -> String {
    let mut frames = [std::ptr::null_mut(); 16];
    // SAFETY: the array has that many places.
    let depth = unsafe { libc::backtrace(frames.as_mut_ptr(), frames.len() as i32) };
    let files = frames[..depth as usize].iter().filter_map(|frame| file_of(frame.cast()));
    let mut names = files.map(|file| file.rsplit('/').next().unwrap_or_default().to_owned());
    let is_ours = |name: &String| {
        ["libdsconform_runtime.", "libcuda.", "libcudart."].iter().any(|own| name.starts_with(own))
    };
    names.find(|name| !is_ours(name)).unwrap_or_else(|| "the program".into())
}
