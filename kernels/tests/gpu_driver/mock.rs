//! A stand-in for libcuda and for NVML, built by `main.rs`. It computes nothing, but refuses what the real driver refuses.
//!
//! Device memory is host memory. A "kernel" zeroes the byte before its first tensor, and reports an illegal
//! address if that byte is zero already. On a stream of its own it only takes time, as do a fill and an event.
#![allow(non_snake_case)]

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::ptr::copy_nonoverlapping;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

const INVALID_VALUE: i32 = 1;
const INVALID_CONTEXT: i32 = 201;
const CAPTURE_UNSUPPORTED: i32 = 900;
const NOT_FOUND: i32 = 500;
const ILLEGAL_ADDRESS: i32 = 700;

thread_local!(static CONTEXT: Cell<usize> = const { Cell::new(0) });
// In microseconds: the card's clock, and the length of the graph that is being captured.
thread_local!(static NOW: Cell<usize> = const { Cell::new(0) });
thread_local!(static CAPTURE: Cell<Option<usize>> = const { Cell::new(None) });
static SHARED_LIMIT: AtomicI32 = AtomicI32::new(48 * 1024);
static STICKY_ERROR: AtomicI32 = AtomicI32::new(0);

fn spend(microseconds: usize) {
    match CAPTURE.get() {
        Some(length) => CAPTURE.set(Some(length + microseconds)),
        None => NOW.set(NOW.get() + microseconds),
    }
}

/// Defines entry points. Those marked `bound` need a current context that no fault has ended.
macro_rules! driver {
    ($($kind:ident $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> i32 {
            if stringify!($kind) == "bound" {
                if CONTEXT.get() == 0 {
                    return INVALID_CONTEXT;
                }
                if STICKY_ERROR.load(Relaxed) != 0 {
                    return STICKY_ERROR.load(Relaxed);
                }
            }
            unsafe { $body };
            0
        }
    )*};
}

driver! {
    free cuInit() {}
    free cuDriverGetVersion(version: *mut i32) { *version = 12040 }
    free cuDeviceGet(device: *mut i32) { *device = 0 }
    free cuDeviceGetName(name: *mut u8) { copy_nonoverlapping(b"Mock\0".as_ptr(), name, 5) }
    free cuDeviceGetAttribute(value: *mut i32, attribute: i32) {
        // Multiprocessors, L2 bytes, compute capability, shared bytes, PCI bus.
        *value = match attribute { 33 => 0x4e, 16 => 108, 38 => 4096, 75 => 8, 97 => 163 * 1024, _ => 0 }
    }
    free cuDevicePrimaryCtxRetain(context: *mut usize) { *context = 1 }
    free cuDevicePrimaryCtxRelease_v2() {}
    free cuCtxGetCurrent(context: *mut usize) { *context = CONTEXT.get() }
    free cuCtxSetCurrent(context: usize) { CONTEXT.set(context) }
    bound cuCtxSynchronize() { if CAPTURE.get().is_some() { return CAPTURE_UNSUPPORTED; } }
    bound cuMemAlloc_v2(buffer: *mut *mut u8, bytes: usize) {
        if bytes == 0 { return INVALID_VALUE; }
        *buffer = vec![0u8; bytes].leak().as_mut_ptr()
    }
    bound cuMemFree_v2() {}
    bound cuMemsetD8_v2(buffer: *mut u8, byte: u8, bytes: usize) { buffer.write_bytes(byte, bytes) }
    bound cuMemsetD8Async(buffer: *mut u8, byte: u8, bytes: usize) { buffer.write_bytes(byte, bytes); spend(40) }
    bound cuMemcpyHtoD_v2(to: *mut u8, from: *const u8, bytes: usize) { copy_nonoverlapping(from, to, bytes) }
    bound cuMemcpyDtoH_v2(to: *mut u8, from: *const u8, bytes: usize) { copy_nonoverlapping(from, to, bytes) }
    bound cuModuleLoadData(module: *mut *mut String, ptx: *const c_char) {
        *module = Box::into_raw(Box::new(CStr::from_ptr(ptx).to_string_lossy().into_owned()))
    }
    bound cuModuleUnload(module: *mut String) { drop(Box::from_raw(module)) }
    bound cuModuleGetFunction(parameter_bytes: *mut usize, module: &String, name: *const c_char) {
        let parameter = format!(".b8 {}_param_0[", CStr::from_ptr(name).to_string_lossy());
        let Some((_, rest)) = module.split_once(&parameter) else { return NOT_FOUND };
        *parameter_bytes = rest.split(']').next().unwrap().parse().unwrap()
    }
    bound cuFuncSetAttribute(_function: usize, attribute: i32, value: i32) {
        if attribute == 8 { SHARED_LIMIT.store(value, Relaxed) }
    }
    bound cuLaunchKernel(
        parameter_bytes: usize, _x: u32, _y: u32, _z: u32, _threads: u32, _one: u32, _also_one: u32,
        shared_bytes: i32, stream: usize, list: usize, extra: &[usize; 5]
    ) {
        let &[1, parameters, 2, size, 0] = extra else { return INVALID_VALUE };
        if list != 0 || *(size as *const usize) != parameter_bytes || shared_bytes > SHARED_LIMIT.load(Relaxed) {
            return INVALID_VALUE;
        }
        if stream != 0 { spend(3); return 0; }
        let guard_byte = (parameters as *const *mut u8).read_unaligned().sub(1);
        if guard_byte.replace(0) == 0 { STICKY_ERROR.store(ILLEGAL_ADDRESS, Relaxed) }
    }
    bound cuEventCreate(event: *mut *mut usize) { *event = Box::into_raw(Box::new(0)) }
    bound cuEventRecord(event: *mut usize) { spend(2); *event = NOW.get() }
    bound cuEventSynchronize() {}
    bound cuEventElapsedTime(milliseconds: *mut f32, start: &usize, end: &usize) { *milliseconds = (end - start) as f32 / 1e3 }
    bound cuEventDestroy_v2() {}
    bound cuStreamCreate(stream: *mut usize) { *stream = 1 }
    bound cuStreamDestroy_v2() {}
    bound cuStreamBeginCapture_v2(stream: usize) {
        if stream == 0 { return CAPTURE_UNSUPPORTED; }
        CAPTURE.set(Some(0))
    }
    bound cuStreamEndCapture(_stream: usize, length: *mut usize) { *length = CAPTURE.take().unwrap() }
    bound cuGraphInstantiateWithFlags(instance: *mut usize, length: usize) { *instance = length }
    bound cuGraphUpload() {}
    bound cuGraphLaunch(length: usize) { spend(5 + length) }
    bound cuGraphExecDestroy() {}
    bound cuGraphDestroy() {}

    free nvmlInit_v2() {}
    free nvmlShutdown() {}
    free nvmlSystemGetDriverVersion(text: *mut u8) { copy_nonoverlapping(b"550.54\0".as_ptr(), text, 7) }
    free nvmlDeviceGetHandleByPciBusId_v2(bus_id: *const c_char, card: *mut usize) {
        if CStr::from_ptr(bus_id) != c"00000000:4e:00.0" { return INVALID_VALUE; }
        *card = 1
    }
    // The power cap.
    free nvmlDeviceGetCurrentClocksThrottleReasons(_card: usize, reasons: *mut u64) { *reasons = 4 }
    free nvmlDeviceGetClockInfo(_card: usize, _clock: u32, megahertz: *mut u32) { *megahertz = 1200 }
}
