//! The device, its context, errors, and the lookup of entry points.

use std::ffi::{CString, c_char, c_void};

use super::calls::{EntryPoint, LAST_ERROR, entry_points, finish, put, put_text, text};
use crate::device::device;
use crate::error::{Code, INVALID_DEVICE, NOT_FOUND, Result, describe, require};
use crate::hardware::{DRIVER_VERSION, UUID, attribute, name, properties};

/// The primary context, which every thread has.
static CONTEXT: usize = 0;

fn context() -> usize {
    &raw const CONTEXT as usize
}

fn only(ordinal: i32) -> Result {
    require(ordinal == 0, INVALID_DEVICE)
}

/// The driver's stand-in has every name, and reports those that we lack when they are called.
unsafe fn look_up(name: *const c_char, function: *mut *mut c_void, status: *mut i32) -> bool {
    // SAFETY: the caller passes a C string and places for the results.
    unsafe {
        let name = text(name);
        let name =
            CString::new(if name == "cuGetProcAddress" { name + "_v2" } else { name }).unwrap_or_default();
        let found = libc::dlsym(libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY), name.as_ptr());
        put(function, found);
        put(status, found.is_null().into());
        !found.is_null()
    }
}

/// Those that return no status, or that differ between the releases of the runtime.
pub fn find_special(name: &str, release: i32) -> Option<EntryPoint> {
    extern "C" fn last_error() -> Code {
        LAST_ERROR.take()
    }
    extern "C" fn peek() -> Code {
        LAST_ERROR.get()
    }
    extern "C" fn about<const PART: usize>(code: Code) -> *const c_char {
        describe(code)[PART].as_ptr()
    }
    unsafe extern "C" fn version<const RELEASE: i32>(out: *mut i32) -> Code {
        // SAFETY: the caller passes a place for the result.
        unsafe { put(out, if RELEASE == 12 { 12090 } else { DRIVER_VERSION }) };
        0
    }
    unsafe extern "C" fn describe_device<const RELEASE: i32>(out: *mut u8, ordinal: i32) -> Code {
        let bytes = properties(device().settings.card, RELEASE);
        finish(true, || {
            // SAFETY: the caller passes that release's structure.
            only(ordinal).map(|()| unsafe { out.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) })
        })
    }
    Some(match (name, release) {
        ("cudaGetLastError", _) => last_error as _,
        ("cudaPeekAtLastError", _) => peek as _,
        ("cudaGetErrorName", _) => about::<0> as _,
        ("cudaGetErrorString" | "nvmlErrorString", _) => about::<2> as _,
        ("cudaRuntimeGetVersion", 12) => version::<12> as _,
        ("cudaRuntimeGetVersion", _) => version::<13> as _,
        ("cudaGetDeviceProperties_v2", _) | ("cudaGetDeviceProperties", 12) => describe_device::<12> as _,
        ("cudaGetDeviceProperties", _) => describe_device::<13> as _,
        _ => return None,
    })
}

entry_points! {
    // There is nothing to set up, and caches, limits and profilers change no result.
    cublasLtDestroy | cuInit | cuCtxSetCurrent | cuCtxPushCurrent | cuCtxDestroy | cuDevicePrimaryCtxRelease | cuDevicePrimaryCtxSetFlags
        | cudaSetDeviceFlags | cudaDeviceReset | cuCtxSetLimit | cudaDeviceSetLimit | cuCtxSetCacheConfig
        | cudaDeviceSetCacheConfig | cuCtxResetPersistingL2Cache | cudaCtxResetPersistingL2Cache | cuProfilerStart
        | cuProfilerStop | cudaProfilerStart | cudaProfilerStop () {}
    cuDriverGetVersion | cudaDriverGetVersion (version: *mut i32) { put(version, DRIVER_VERSION) }
    cuDeviceGetCount | cudaGetDeviceCount (count: *mut i32) { put(count, 1) }
    cudaGetDevice | cuCtxGetDevice | cudaGetDeviceFlags | cuCtxGetFlags (zero: *mut i32) { put(zero, 0) }
    cudaSetDevice | cudaInitDevice (ordinal: i32) { only(ordinal)? }
    cuDeviceGet (out: *mut i32, ordinal: i32) { only(ordinal)?; put(out, 0) }
    cuDeviceGetName (out: *mut u8, room: u32) { put_text(out, room, name(device().settings.card)) }
    cuDeviceGetUuid (out: *mut [u8; 16]) { put(out, UUID) }
    cuDeviceGetPCIBusId | cudaDeviceGetPCIBusId (out: *mut u8, room: u32) { put_text(out, room, "0000:00:00.0") }
    cuDeviceTotalMem (bytes: *mut usize) { put(bytes, device().memory().0) }
    cuDeviceGetAttribute | cudaDeviceGetAttribute (value: *mut u32, id: i32, ordinal: i32) {
        only(ordinal)?;
        put(value, attribute(device().settings.card, id))
    }
    cuDeviceComputeCapability (major: *mut u32, minor: *mut u32) {
        let card = device().settings.card;
        put(major, attribute(card, 75));
        put(minor, attribute(card, 76))
    }
    cuDeviceCanAccessPeer | cudaDeviceCanAccessPeer (answer: *mut i32) { put(answer, 0) }
    cuCtxGetCurrent | cuCtxPopCurrent | cuCtxCreate | cuDevicePrimaryCtxRetain (out: *mut usize) { put(out, context()) }
    cublasLtCreate (out: *mut usize) { put(out, context()) }
    cuStreamGetCtx (_stream: usize, out: *mut usize) { put(out, context()) }
    cuDevicePrimaryCtxGetState (_ordinal: i32, flags: *mut u32, is_active: *mut i32) { put(flags, 0); put(is_active, 1) }
    // The stack of a thread, the buffer of `printf`, and the heap.
    cuCtxGetLimit | cudaDeviceGetLimit (bytes: *mut usize, limit: usize) {
        put(bytes, [1 << 10, 1 << 20, 8 << 20].get(limit & 0xff).copied().unwrap_or(0))
    }
    cuGetErrorName (code: Code, out: *mut *const c_char) { put(out, describe(code)[1].as_ptr()) }
    cuGetErrorString (code: Code, out: *mut *const c_char) { put(out, describe(code)[2].as_ptr()) }
    cuGetProcAddress (name: *const c_char, function: *mut *mut c_void) {
        require(look_up(name, function, std::ptr::null_mut()), NOT_FOUND)?
    }
    cuGetProcAddress_v2 | cudaGetDriverEntryPointByVersion
        (name: *const c_char, function: *mut *mut c_void, _version: i32, _flags: u64, status: *mut i32) {
        look_up(name, function, status);
    }
    cudaGetDriverEntryPoint (name: *const c_char, function: *mut *mut c_void, _flags: u64, status: *mut i32) {
        look_up(name, function, status);
    }
}
