//! A real card, through the CUDA driver, which is loaded at run time.
//!
//! All work but timing goes to the default stream, so copies, fills and kernels happen in the order of the calls.
#![allow(unsafe_code)]

mod monitor;
mod timing;

use std::collections::btree_map::{BTreeMap, Entry};
use std::ffi::{CString, c_void};
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use cudarc::driver::{CudaContext, DriverError, result};
use dsconform_tensor::Tensor;

pub use monitor::{Monitor, Reading};

use super::{Address, Clock, Code, Device, Launch, Properties, TensorMap};
use crate::{KernelError, ptx};

/// CUDA 12.4, the first to read PTX 8.4.
const OLDEST_DRIVER: i32 = 12040;
/// The PTX targets `sm_80`.
const OLDEST_ARCHITECTURE: i32 = 8;
const HOPPER: i32 = 9;

/// The first visible CUDA device.
///
/// CUDA makes a kernel's fault permanent for the process: after one, every call gives no verdict.
pub struct GpuDevice {
    context: Arc<CudaContext>,
    name: String,
    cuda_version: String,
    properties: Properties,
    /// By the address of their text. Holding the code keeps that address from being used again.
    modules: BTreeMap<usize, (Code, sys::CUmodule)>,
    /// Overwriting this many bytes empties the L2 cache of everything else.
    flush_bytes: usize,
    flush_buffer: Option<Address>,
}

// SAFETY: module handles belong to the context and not to a thread, and every method binds the context first.
unsafe impl Send for GpuDevice {}

fn cannot(action: &str) -> impl Fn(DriverError) -> KernelError {
    move |error| KernelError::Unavailable(format!("CUDA cannot {action}: {:?}", error.0))
}

fn fault(launches: &[Launch], error: DriverError) -> KernelError {
    let entries: Vec<_> = launches.iter().map(|launch| launch.entry.as_str()).collect();
    KernelError::Fault(format!("{:?} from {}", error.0, entries.join(" or ")))
}

fn c_string(text: &str) -> Result<CString, KernelError> {
    CString::new(text).map_err(|_| KernelError::Unavailable("the PTX holds a NUL byte".into()))
}

/// The version of CUDA that the driver is for, if it will do.
fn check_driver() -> Result<String, KernelError> {
    // SAFETY: this only tries to load the driver. Every other cudarc call panics without one.
    if !unsafe { sys::is_culib_present() } {
        return Err(KernelError::Unavailable("no CUDA driver was found".into()));
    }
    let mut version = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result().map_err(cannot("tell its version"))?;
    let text = format!("CUDA {}.{}", version / 1000, version % 1000 / 10);
    if version < OLDEST_DRIVER {
        return Err(KernelError::Unavailable(format!("the driver is for {text}; 12.4 is needed")));
    }
    Ok(text)
}

impl GpuDevice {
    /// Opens the card, or says why there is none that can run the kernels.
    pub fn open() -> Result<Self, KernelError> {
        let cuda_version = check_driver()?;
        let context = CudaContext::new(0).map_err(cannot("open a card"))?;
        let name = context.name().map_err(cannot("name the card"))?;
        let attribute = |attribute| context.attribute(attribute).map_err(cannot("describe the card"));
        let architecture = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        if architecture < OLDEST_ARCHITECTURE {
            return Err(KernelError::Unavailable(format!("{name} is older than compute capability 8.0")));
        }
        let size = |which| attribute(which).map(|value| value as usize);
        let properties = Properties {
            multiprocessors: size(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes_per_block: size(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            is_hopper: architecture == HOPPER,
        };
        let flush_bytes = 2 * size(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?;
        Ok(Self {
            context,
            name,
            cuda_version,
            properties,
            modules: BTreeMap::new(),
            flush_bytes,
            flush_buffer: None,
        })
    }

    /// Such as `CUDA 12.4`.
    pub fn cuda_version(&self) -> &str {
        &self.cuda_version
    }

    /// Makes the context current, and sees that no earlier fault is blamed on what comes next.
    fn enter(&self) -> Result<(), KernelError> {
        let entered = self.context.bind_to_thread().and_then(|()| result::ctx::synchronize());
        entered.map_err(cannot("go on after an earlier error"))
    }

    fn function(&mut self, launch: &Launch) -> Result<sys::CUfunction, KernelError> {
        let text = match &launch.code {
            Code::Own(name) => ptx::load(name)?,
            Code::Foreign(ptx) => &ptx.text,
        };
        let key = text.as_ptr().addr();
        if let Entry::Vacant(place) = self.modules.entry(key) {
            let text = c_string(text)?;
            // SAFETY: the image is NUL-terminated PTX, which the driver copies.
            let module = unsafe { result::module::load_data(text.as_ptr().cast()) };
            place.insert((launch.code.clone(), module.map_err(cannot(&format!("load {}", launch.code)))?));
        }
        let entry = c_string(&launch.entry)?;
        // SAFETY: modules stay loaded until the device is dropped.
        let function = unsafe { result::module::get_function(self.modules[&key].1, entry) };
        let function = function.map_err(cannot(&format!("find {}", launch.entry)))?;
        // Without this a block gets at most 48 KiB.
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the function's module is loaded.
        unsafe { result::function::set_function_attribute(function, limit, launch.shared_bytes as i32) }
            .map_err(cannot(&format!("give {} its shared memory", launch.entry)))?;
        Ok(function)
    }

    /// Does all that is slow on the host, so that [`enqueue`] is quick.
    fn functions(&mut self, launches: &[Launch]) -> Result<Vec<sys::CUfunction>, KernelError> {
        self.enter()?;
        launches.iter().map(|launch| self.function(launch)).collect()
    }
}

fn enqueue(
    functions: &[sys::CUfunction],
    launches: &[Launch],
    stream: sys::CUstream,
) -> Result<(), DriverError> {
    // Markers of cuda.h for passing all parameters as one buffer, whose size the driver then knows.
    const BUFFER_POINTER: *mut c_void = ptr::without_provenance_mut(1);
    const BUFFER_SIZE: *mut c_void = ptr::without_provenance_mut(2);
    for (&function, launch) in functions.iter().zip(launches) {
        let mut size = launch.params.len();
        let buffer = launch.params.as_ptr().cast_mut().cast();
        let mut extra = [BUFFER_POINTER, buffer, BUFFER_SIZE, (&raw mut size).cast(), ptr::null_mut()];
        let ([x, y, z], [tx, ty, tz], shared) = (launch.grid, launch.block, launch.shared_bytes);
        let no_list = ptr::null_mut();
        // SAFETY: the function's module is loaded, and the driver only copies the buffer, before it returns.
        unsafe {
            sys::cuLaunchKernel(function, x, y, z, tx, ty, tz, shared, stream, no_list, extra.as_mut_ptr())
        }
        .result()?;
    }
    Ok(())
}

impl Device for GpuDevice {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn properties(&self) -> Properties {
        self.properties
    }

    fn allocate(&mut self, label: &str, bytes: usize) -> Result<Address, KernelError> {
        self.enter()?;
        let action = format!("allocate {bytes} bytes for `{label}`");
        let bytes = bytes.max(1); // The driver refuses an empty buffer.
        // SAFETY: the host never dereferences the address.
        let buffer = unsafe { result::malloc_sync(bytes) }.map_err(cannot(&action))?;
        // SAFETY: the range is the buffer just allocated.
        unsafe { result::memset_d8_sync(buffer, Tensor::POISON, bytes) }.map_err(cannot(&action))?;
        Ok(buffer)
    }

    fn allocate_zeroed(&mut self, label: &str, bytes: usize) -> Result<Address, KernelError> {
        self.enter()?;
        let bytes = bytes.max(1);
        // SAFETY: the host never dereferences the address.
        let buffer = unsafe { result::malloc_sync(bytes) }.map_err(|_| {
            KernelError::Unsupported(format!("the GPU has no room for the {} GiB of `{label}`", bytes >> 30))
        })?;
        // SAFETY: the range is the buffer just allocated.
        unsafe { result::memset_d8_sync(buffer, 0, bytes) }.map_err(cannot("clear a buffer"))?;
        Ok(buffer)
    }

    fn free(&mut self, buffer: Address) -> Result<(), KernelError> {
        self.enter()?;
        // SAFETY: no kernel is running, and the driver refuses an address that it did not hand out.
        unsafe { result::free_sync(buffer) }.map_err(cannot("free a buffer"))
    }

    fn upload(&mut self, target: Address, bytes: &[u8]) -> Result<(), KernelError> {
        self.enter()?;
        // SAFETY: the driver checks the device's range, and is done with `bytes` when it returns.
        unsafe { result::memcpy_htod_sync(target, bytes) }.map_err(cannot("copy to the card"))
    }

    fn download(&mut self, source: Address, bytes: &mut [u8]) -> Result<(), KernelError> {
        self.enter()?;
        // SAFETY: the driver checks the device's range, and is done with `bytes` when it returns.
        unsafe { result::memcpy_dtoh_sync(bytes, source) }.map_err(cannot("copy from the card"))
    }

    fn tensor_map(&mut self, map: &TensorMap) -> Result<[u8; 128], KernelError> {
        #[repr(C, align(128))]
        struct Encoded([u8; 128]);

        // The emulator's encoder holds the map to the driver's rules, and says which one it breaks.
        map.encode().map_err(KernelError::Unsupported)?;
        self.enter()?;
        let innermost_first = |sizes: &[usize]| Vec::from_iter(sizes.iter().rev().map(|&size| size as u64));
        let (shape, strides) = (innermost_first(map.shape), innermost_first(map.strides));
        let box_shape = Vec::from_iter(map.box_shape.iter().rev().map(|&size| size as u32));
        let element = match map.dtype.size() {
            1 => sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT8,
            _ => sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
        };
        let (mut encoded, steps) = (Encoded([0; 128]), vec![1; shape.len()]);
        // SAFETY: `encoded` has a map's size and alignment, and each array has the length that the rank implies.
        unsafe {
            sys::cuTensorMapEncodeTiled(
                (&raw mut encoded).cast(),
                element,
                shape.len() as u32,
                ptr::without_provenance_mut(map.address as usize),
                shape.as_ptr(),
                strides.as_ptr(),
                box_shape.as_ptr(),
                steps.as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        }
        .result()
        .map_err(cannot("encode a tensor map"))?;
        Ok(encoded.0)
    }

    fn launch(&mut self, launches: &[Launch]) -> Result<(), KernelError> {
        let functions = self.functions(launches)?;
        enqueue(&functions, launches, result::stream::null())
            .and_then(|()| result::ctx::synchronize())
            .map_err(|error| fault(launches, error))
    }

    fn time(&mut self, launches: &[Launch], clock: Clock, calls: u64) -> Result<Duration, KernelError> {
        self.time_calls(launches, clock, calls)
    }
}

/// Errors are dropped: they mean that the context, and all that it held, is lost already.
impl Drop for GpuDevice {
    fn drop(&mut self) {
        if let Some(buffer) = self.flush_buffer {
            let _ = self.free(buffer);
        }
        if self.enter().is_ok() {
            for &(_, module) in self.modules.values() {
                // SAFETY: no kernel is running, and no function handle outlives the call that got it.
                let _ = unsafe { result::module::unload(module) };
            }
        }
    }
}
