//! The entry points, with the signatures of cuda.h and nvml.h. Trailing arguments that are not needed are left out.
#![allow(unsafe_code, non_snake_case, unused_unsafe, clippy::too_many_arguments)]

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::ptr::copy_nonoverlapping;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use dsconform_emulator::{Argument, TensorMap};
use dsconform_tensor::DType;

use crate::MAX_BUFFER_BYTES;
use crate::gpu::*;

thread_local!(static CONTEXT: Cell<usize> = const { Cell::new(0) });

/// `CUlaunchConfig`.
#[repr(C)]
struct LaunchConfig {
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    stream: usize,
    attribute: *const ClusterAttribute,
    attributes: u32,
}

/// The start of a `CUlaunchAttribute`.
#[repr(C)]
struct ClusterAttribute {
    id: u32,
    _padding: u32,
    sides: [u32; 3],
}

const CLUSTER_DIMENSION: u32 = 4;

fn require(holds: bool, code: Code) -> Result<(), Code> {
    if holds { Ok(()) } else { Err(code) }
}

/// Defines entry points. Those marked `bound` need a current context that no fault has ended.
macro_rules! driver {
    ($($kind:ident $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> Code {
            let call = || {
                if stringify!($kind) == "bound" {
                    require(CONTEXT.get() != 0, INVALID_CONTEXT)?;
                    gpu().wait()?;
                }
                // SAFETY: the caller passes what the header asks for.
                unsafe { $body };
                Ok::<(), Code>(())
            };
            call().err().unwrap_or(0)
        }
    )*};
}

/// The arguments of `function`, from `kernelParams` or else from the packed buffer in `extra`, which must have the
/// cubin's layout.
///
/// # Safety
/// As for `cuLaunchKernelEx`.
unsafe fn arguments(
    function: &Function,
    list: *const *const u8,
    extra: *const [usize; 5],
) -> Result<Vec<Argument>, Code> {
    let layout = &function.parameters;
    // SAFETY: the caller vouches for both.
    unsafe {
        let starts = match extra.as_ref() {
            None if layout.is_empty() => Vec::new(),
            None if !list.is_null() => from_raw_parts(list, layout.len()).to_vec(),
            Some(&[1, buffer, 2, size, 0]) if list.is_null() => {
                require(Some(*(size as *const usize)) == layout.last().map(|last| last.end), INVALID_VALUE)?;
                layout.iter().map(|bytes| (buffer + bytes.start) as *const u8).collect()
            }
            _ => return Err(INVALID_VALUE),
        };
        let values = starts.into_iter().zip(layout).map(|(start, bytes)| from_raw_parts(start, bytes.len()));
        Ok(values.map(|value| Argument::Bytes(value.to_vec())).collect())
    }
}

driver! {
    free cuInit() {}
    free cuDriverGetVersion(version: *mut i32) { *version = 12040 }
    free cuDeviceGet(device: *mut i32) { *device = 0 }
    free cuDeviceGetName(name: *mut u8) { copy_nonoverlapping(c"Mock".as_ptr().cast(), name, 5) }
    free cuDeviceGetAttribute(value: *mut u32, attribute: i32) {
        let card = gpu().card;
        // SMs, PCI bus, L2 bytes, compute capability, shared bytes.
        *value = match attribute {
            16 => card.multiprocessors(),
            33 => 0x4e,
            38 => 4096,
            75 => card.architecture() / 10,
            76 => card.architecture() % 10,
            97 => card.shared_bytes_per_block(),
            _ => 0,
        }
    }
    free cuDevicePrimaryCtxRetain(context: *mut usize) { log("context"); *context = 1 }
    free cuDevicePrimaryCtxRelease_v2() {}
    free cuCtxGetCurrent(context: *mut usize) { *context = CONTEXT.get() }
    free cuCtxSetCurrent(context: usize) { CONTEXT.set(context) }
    bound cuCtxSynchronize() { require(gpu().capture.is_none(), CAPTURE_UNSUPPORTED)? }

    bound cuMemAlloc_v2(buffer: *mut u64, bytes: usize) {
        require(bytes > 0, INVALID_VALUE)?;
        require(bytes <= MAX_BUFFER_BYTES, OUT_OF_MEMORY)?;
        *buffer = gpu().emulator.allocate("a buffer", bytes)
    }
    bound cuMemFree_v2(buffer: u64) { gpu().emulator.free(buffer).or(Err(INVALID_VALUE))? }
    bound cuMemsetD8_v2(buffer: u64, byte: u8, bytes: usize) {
        gpu().emulator.write(buffer, &vec![byte; bytes]).or(Err(INVALID_VALUE))?
    }
    bound cuMemsetD8Async(buffer: u64, byte: u8, bytes: usize) {
        require(cuMemsetD8_v2(buffer, byte, bytes) == 0, INVALID_VALUE)?;
        gpu().spend(40)
    }
    bound cuMemcpyHtoD_v2(to: u64, from: *const u8, bytes: usize) {
        gpu().emulator.write(to, from_raw_parts(from, bytes)).or(Err(INVALID_VALUE))?
    }
    bound cuMemcpyDtoH_v2(to: *mut u8, from: u64, bytes: usize) {
        gpu().emulator.read(from, from_raw_parts_mut(to, bytes)).or(Err(INVALID_VALUE))?
    }
    bound cuTensorMapEncodeTiled(
        map: *mut [u8; 128], element: u32, rank: u32, address: u64, shape: *const u64, strides: *const u64,
        box_shape: *const u32, _steps: usize, _interleave: u32, swizzle: u32
    ) {
        require(map.addr().is_multiple_of(64) && rank > 0, INVALID_VALUE)?;
        let rank = rank as usize;
        let outermost_first = |sizes, count| Vec::from_iter(from_raw_parts::<u64>(sizes, count).iter().rev().map(|&size| size as usize));
        /// By `CUtensorMapDataType`.
        const ELEMENTS: [DType; 10] = {
            use DType::{BF16, F16, F32, F64, I32, I64, U8, U16, U32, U64};
            [U8, U16, U32, I32, U64, I64, F16, F32, F64, BF16]
        };
        let tiled = TensorMap {
            address,
            dtype: *ELEMENTS.get(element as usize).ok_or(INVALID_VALUE)?,
            shape: &outermost_first(shape, rank),
            strides: &outermost_first(strides, rank - 1),
            box_shape: &Vec::from_iter(from_raw_parts(box_shape, rank).iter().rev().map(|&size| size as usize)),
            swizzle: *[0, 32, 64, 128].get(swizzle as usize).ok_or(INVALID_VALUE)?,
        };
        *map = tiled.encode().or(Err(INVALID_VALUE))?
    }

    bound cuModuleLoadDataEx(module: *mut usize, ptx: *const c_char, count: u32, options: *const u32, values: *const usize) {
        let options = from_raw_parts(options, count as usize);
        let values = from_raw_parts(values, count as usize);
        let value = |option| options.iter().position(|&own| own == option).map(|index| values[index]);
        *module = gpu().load(CStr::from_ptr(ptx).to_string_lossy().into_owned()).map_err(|log| {
            // The buffer for errors, and its size.
            if let Some((buffer, size)) = value(5).zip(value(6)) {
                let text = [&log.as_bytes()[..log.len().min(size - 1)], &[0]].concat();
                copy_nonoverlapping(text.as_ptr(), buffer as *mut u8, text.len());
            }
            INVALID_PTX
        })?
    }
    bound cuModuleGetFunction(function: *mut usize, module: usize, name: *const c_char) {
        *function = gpu().find(module, &CStr::from_ptr(name).to_string_lossy())?
    }
    bound cuFuncSetAttribute(function: usize, attribute: i32, value: u32) {
        let mut gpu = gpu();
        // The most dynamic shared memory.
        require(attribute == 8 && value <= gpu.card.shared_bytes_per_block(), INVALID_VALUE)?;
        gpu.functions[function].shared_limit = value
    }
    bound cuLaunchKernelEx(config: &LaunchConfig, function: usize, list: *const *const u8, extra: *const [usize; 5]) {
        let mut gpu = gpu();
        let LaunchConfig { grid, block, shared_bytes, stream, attribute, attributes } = *config;
        require(shared_bytes <= gpu.functions[function].shared_limit, INVALID_VALUE)?;
        let cluster = match attributes {
            0 => None,
            1 if (*attribute).id == CLUSTER_DIMENSION => Some((*attribute).sides),
            _ => return Err(INVALID_VALUE),
        };
        let arguments = arguments(&gpu.functions[function], list, extra)?;
        match stream {
            0 => gpu.launch(function, [grid, block], cluster, shared_bytes, &arguments)?,
            _ => gpu.spend(3),
        }
    }

    bound cuEventCreate(event: *mut *mut usize) { *event = Box::into_raw(Box::new(0)) }
    bound cuEventRecord(event: *mut usize) { gpu().spend(2); *event = gpu().now }
    bound cuEventSynchronize() {}
    bound cuEventElapsedTime(milliseconds: *mut f32, start: &usize, end: &usize) { *milliseconds = (end - start) as f32 / 1e3 }
    bound cuEventDestroy_v2(event: *mut usize) { drop(Box::from_raw(event)) }
    bound cuStreamCreate(stream: *mut usize) { *stream = 1 }
    bound cuStreamDestroy_v2() {}
    bound cuStreamBeginCapture_v2(stream: usize) {
        require(stream != 0, CAPTURE_UNSUPPORTED)?;
        gpu().capture = Some(0)
    }
    bound cuStreamEndCapture(_stream: usize, length: *mut usize) { *length = gpu().capture.take().ok_or(INVALID_VALUE)? }
    bound cuGraphInstantiateWithFlags(instance: *mut usize, length: usize) { *instance = length }
    bound cuGraphUpload() {}
    bound cuGraphLaunch(length: usize) { gpu().spend(5 + length) }
    bound cuGraphExecDestroy() {}
    bound cuGraphDestroy() {}

    free nvmlInit_v2() {}
    free nvmlShutdown() {}
    free nvmlSystemGetDriverVersion(text: *mut u8) { copy_nonoverlapping(c"550.54".as_ptr().cast(), text, 7) }
    free nvmlDeviceGetHandleByPciBusId_v2(bus_id: *const c_char, card: *mut usize) {
        require(CStr::from_ptr(bus_id) == c"00000000:4e:00.0", INVALID_VALUE)?;
        *card = 1
    }
    // The power cap.
    free nvmlDeviceGetCurrentClocksThrottleReasons(_card: usize, reasons: *mut u64) { *reasons = 4 }
    free nvmlDeviceGetClockInfo(_card: usize, _clock: u32, megahertz: *mut u32) { *megahertz = 1200 }
}
