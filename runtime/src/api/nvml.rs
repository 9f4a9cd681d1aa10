//! The part of NVML by which torch and the engines detect a GPU.

use super::calls::{entry_points, put, put_text};
use crate::device::device;
use crate::error::{Code, require};
use crate::hardware::{DRIVER_VERSION, UUID, name};

const INVALID_ARGUMENT: Code = 2;
static HANDLE: usize = 0;

fn uuid() -> String {
    let digits = String::from_iter(UUID.map(|byte| format!("{byte:02x}")));
    format!("GPU-{}", [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &digits[part]).join("-"))
}

entry_points! {
    nvmlInit | nvmlInitWithFlags | nvmlShutdown () {}
    nvmlSystemGetDriverVersion (out: *mut u8, room: u32) { put_text(out, room, "595.00") }
    nvmlSystemGetCudaDriverVersion (version: *mut i32) { put(version, DRIVER_VERSION) }
    nvmlDeviceGetCount (count: *mut u32) { put(count, 1) }
    nvmlDeviceGetHandleByIndex (index: u32, out: *mut *const usize) {
        require(index == 0, INVALID_ARGUMENT)?;
        put(out, &raw const HANDLE)
    }
    nvmlDeviceGetHandleByUUID (_uuid: usize, out: *mut *const usize) { put(out, &raw const HANDLE) }
    nvmlDeviceGetIndex (_gpu: usize, index: *mut u32) { put(index, 0) }
    nvmlDeviceGetName (_gpu: usize, out: *mut u8, room: u32) { put_text(out, room, name(device().settings.card)) }
    nvmlDeviceGetUUID (_gpu: usize, out: *mut u8, room: u32) { put_text(out, room, &uuid()) }
    nvmlDeviceGetCudaComputeCapability (_gpu: usize, major: *mut u32, minor: *mut u32) {
        let architecture = device().settings.card.architecture();
        put(major, architecture / 10);
        put(minor, architecture % 10)
    }
    nvmlDeviceGetMemoryInfo (_gpu: usize, out: *mut [usize; 3]) {
        let (total, free) = device().memory();
        put(out, [total, free, total - free])
    }
    // It starts with its version, and has the reserved bytes second.
    nvmlDeviceGetMemoryInfo_v2 (_gpu: usize, out: *mut usize) {
        let (total, free) = device().memory();
        put(out.add(1).cast(), [total, 0, free, total - free])
    }
}
