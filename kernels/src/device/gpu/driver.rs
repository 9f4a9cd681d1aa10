//! The calls of the CUDA driver, which is loaded at run time.
//!
//! All work but timing goes to the default stream, so copies, fills and kernels happen in the order of the requests.
#![allow(unsafe_code)]

use std::collections::btree_map::{BTreeMap, Entry};
use std::ffi::{CStr, CString, c_void};
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use cudarc::driver::{CudaContext, DriverError, result};
use dsconform_tensor::DType;

use super::protocol::{Cause, Context, Description, Failure, KernelLaunch, Reply, Request, TiledMap};
use crate::device::{Address, HOPPER, Properties};

/// CUDA 12.4, the first to read PTX 8.4.
const OLDEST_DRIVER: i32 = 12040;
/// The PTX targets `sm_80`.
const OLDEST_CAPABILITY: u32 = 80;
const JIT_LOG_BYTES: usize = 16 << 10;
/// CUDA's limit on all parameters of a kernel.
const MAX_PARAMETER_BYTES: usize = 32_764;

/// The primary context of the first visible GPU, and the modules that it has loaded.
pub(super) struct Driver {
    pub context: Arc<CudaContext>,
    description: Description,
    modules: Vec<sys::CUmodule>,
    /// By module and entry, with the dynamic shared memory that each has been granted.
    functions: BTreeMap<(usize, String), (sys::CUfunction, u32)>,
    /// Overwriting this many bytes empties the L2 cache of everything else.
    pub flush_bytes: usize,
    pub flush_buffer: Option<Address>,
}

// SAFETY: handles belong to the context and not to a thread, and every request binds the context first.
unsafe impl Send for Driver {}

pub(super) fn cannot(action: &str) -> impl Fn(DriverError) -> Failure {
    move |DriverError(code)| {
        let cause =
            if code == CUresult::CUDA_ERROR_OUT_OF_MEMORY { Cause::OutOfMemory } else { Cause::Other };
        Failure::new(cause, format!("CUDA cannot {action}: {code:?}"))
    }
}

/// Classifies an error of `launches`. It is the kernels' fault unless the hardware, the memory or a watchdog caused it.
pub(super) fn fault(launches: &[ReadyLaunch], DriverError(code): DriverError) -> Failure {
    let cause = match code {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Cause::OutOfMemory,
        CUresult::CUDA_ERROR_LAUNCH_TIMEOUT => Cause::Timeout,
        CUresult::CUDA_ERROR_ECC_UNCORRECTABLE | CUresult::CUDA_ERROR_NVLINK_UNCORRECTABLE => Cause::Other,
        _ => Cause::Fault,
    };
    let entries = Vec::from_iter(launches.iter().map(|ready| ready.launch.entry.as_str()));
    Failure::new(cause, format!("{code:?} from {}", entries.join(" or ")))
}

fn c_string(text: &[u8]) -> Result<CString, Failure> {
    CString::new(text).map_err(|_| Failure::new(Cause::Other, "the PTX holds a NUL byte"))
}

/// Fails unless this machine has the driver's library. It starts nothing.
pub(super) fn require_library() -> Result<(), Failure> {
    // Under `dsconform emulate` the driver is a stand-in, whose results must not be reported as a GPU's.
    if std::env::var_os("DSCONFORM_EMULATION").is_some() {
        return Err(Failure::new(Cause::Other, "this process has an emulated GPU in place of a real one"));
    }
    // SAFETY: this only tries to load the driver. Every other cudarc call panics without one.
    let is_present = unsafe { sys::is_culib_present() };
    is_present.then_some(()).ok_or_else(|| Failure::new(Cause::Other, "no CUDA driver was found"))
}

/// The CUDA version that the driver supports, if that is new enough.
fn cuda_version() -> Result<String, Failure> {
    require_library()?;
    let mut version = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result().map_err(cannot("tell its version"))?;
    let text = format!("CUDA {}.{}", version / 1000, version % 1000 / 10);
    if version < OLDEST_DRIVER {
        return Err(Failure::new(Cause::Other, format!("the driver is for {text}; 12.4 is needed")));
    }
    Ok(text)
}

fn bus_id(context: &CudaContext) -> Option<String> {
    let [domain, bus, device] = [
        Attribute::CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID,
        Attribute::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID,
        Attribute::CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID,
    ]
    .map(|attribute| context.attribute(attribute).ok());
    Some(format!("{:08x}:{:02x}:{:02x}.0", domain?, bus?, device?))
}

impl Driver {
    /// Opens the GPU, or says why there is none that can run the kernels.
    pub fn open() -> Result<Self, Failure> {
        let cuda_version = cuda_version()?;
        let context = CudaContext::new(0).map_err(cannot("open a GPU"))?;
        let name = context.name().map_err(cannot("name the GPU"))?;
        let attribute =
            |which| context.attribute(which).map(|value| value as usize).map_err(cannot("describe the GPU"));
        let compute_capability = (10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?)
            as u32;
        if compute_capability < OLDEST_CAPABILITY {
            return Err(Failure::new(Cause::Other, format!("{name} is older than compute capability 8.0")));
        }
        let properties = Properties {
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes_per_block: attribute(
                Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            )?,
            is_hopper: compute_capability == HOPPER,
        };
        Ok(Self {
            description: Description {
                name,
                cuda_version,
                compute_capability,
                properties,
                bus_id: bus_id(&context),
            },
            flush_bytes: 2 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?,
            context,
            modules: Vec::new(),
            functions: BTreeMap::new(),
            flush_buffer: None,
        })
    }

    pub fn allocate(&mut self, bytes: usize, fill: u8) -> Result<Address, Failure> {
        let action = format!("allocate {bytes} bytes");
        let bytes = bytes.max(1); // The driver refuses an empty buffer.
        // SAFETY: the host never dereferences the address.
        let buffer = unsafe { result::malloc_sync(bytes) }.map_err(cannot(&action))?;
        // SAFETY: the range is the buffer just allocated.
        unsafe { result::memset_d8_sync(buffer, fill, bytes) }.map_err(cannot(&action))?;
        Ok(buffer)
    }

    fn load(&mut self, ptx: &[u8]) -> Result<usize, Failure> {
        use sys::CUjit_option::{CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
        let ptx = c_string(ptx)?;
        let mut log = vec![0u8; JIT_LOG_BYTES];
        let mut module = ptr::null_mut();
        let mut options = [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
        let mut values = [log.as_mut_ptr().cast::<c_void>(), ptr::without_provenance_mut(log.len() - 1)];
        // SAFETY: the image is NUL-terminated PTX, which the driver copies, and the log is as long as it is told.
        let code = unsafe {
            sys::cuModuleLoadDataEx(
                &mut module,
                ptx.as_ptr().cast(),
                2,
                options.as_mut_ptr(),
                values.as_mut_ptr(),
            )
        };
        if let Err(error) = code.result() {
            let mut failure = cannot("compile the PTX")(error);
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
            log.lines().for_each(|line| failure.message += &format!("\n| {line}"));
            if code == CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION {
                let version = &self.description.cuda_version;
                failure.message += &format!("\nThe driver is for {version}: use a toolkit that is no newer");
            }
            return Err(failure);
        }
        self.modules.push(module);
        Ok(self.modules.len() - 1)
    }

    fn function(&mut self, launch: &KernelLaunch) -> Result<sys::CUfunction, Failure> {
        let (function, granted) = match self.functions.entry((launch.module, launch.entry.clone())) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let module = self.modules[launch.module];
                let entry = c_string(launch.entry.as_bytes())?;
                // SAFETY: modules stay loaded as long as the context.
                let function = unsafe { result::module::get_function(module, entry) };
                place.insert((function.map_err(cannot(&format!("find {}", launch.entry)))?, 0))
            }
        };
        // Without this opt-in a block gets at most 48 KiB. The limit only grows, since earlier launches may still need
        // theirs.
        if launch.shared_bytes > *granted {
            let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the function's module is loaded.
            unsafe { result::function::set_function_attribute(*function, limit, launch.shared_bytes as i32) }
                .map_err(cannot(&format!("give {} its shared memory", launch.entry)))?;
            *granted = launch.shared_bytes;
        }
        Ok(*function)
    }

    /// Does the slow host work in advance, so that [`enqueue`] is quick.
    pub fn make_ready<'l>(&mut self, launches: &'l [KernelLaunch]) -> Result<Vec<ReadyLaunch<'l>>, Failure> {
        let ready = |launch: &'l KernelLaunch| {
            let mut arguments = launch.arguments.clone();
            arguments.resize(arguments.len() + MAX_PARAMETER_BYTES, 0);
            let start_of =
                |bytes: &std::ops::Range<usize>| arguments[bytes.start..].as_ptr().cast_mut().cast();
            let pointers = launch.parameters.iter().map(start_of).collect();
            Ok(ReadyLaunch { function: self.function(launch)?, launch, pointers, _arguments: arguments })
        };
        launches.iter().map(ready).collect()
    }

    fn work(&mut self, request: &Request, input: &[u8], output: &mut [u8]) -> Result<Reply, Failure> {
        self.context.bind_to_thread().map_err(cannot("use its context"))?;
        // No earlier error may be blamed on what comes next.
        result::ctx::synchronize().map_err(cannot("go on after an earlier error"))?;
        match *request {
            Request::Describe => return Ok(Reply::Described(self.description.clone())),
            Request::Allocate { bytes, fill } => return self.allocate(bytes, fill).map(Reply::Allocated),
            Request::Load => return self.load(input).map(Reply::Loaded),
            Request::Time { ref launches, clock, calls } => {
                return self.time(launches, clock, calls).map(Reply::Timed);
            }
            // SAFETY: no kernel is running, and the driver refuses an address that it did not hand out.
            Request::Free(buffer) => unsafe { result::free_sync(buffer) }.map_err(cannot("free a buffer")),
            Request::Upload(target) => {
                // SAFETY: the driver checks the device's range, and is done with `input` when it returns.
                unsafe { result::memcpy_htod_sync(target, input) }.map_err(cannot("copy to the GPU"))
            }
            Request::Download(source) => {
                // SAFETY: the driver checks the device's range, and is done with `output` when it returns.
                unsafe { result::memcpy_dtoh_sync(output, source) }.map_err(cannot("copy from the GPU"))
            }
            Request::EncodeMap(ref map) => encode(map).map(|encoded| output.copy_from_slice(&encoded)),
            Request::Launch(ref launches) => {
                let ready = self.make_ready(launches)?;
                let ran = enqueue(&ready, result::stream::null()).and_then(|()| result::ctx::synchronize());
                ran.map_err(|error| fault(&ready, error))
            }
        }
        .map(|()| Reply::Done)
    }
}

impl Context for Driver {
    fn perform(
        &mut self,
        request: &Request,
        input: &[u8],
        output: &mut [u8],
        _: Duration,
    ) -> Result<Reply, Failure> {
        // An error is sticky if the next call has it too.
        self.work(request, input, output)
            .map_err(|failure| Failure { is_fatal: result::ctx::synchronize().is_err(), ..failure })
    }
}

/// A launch with its function, and with a pointer to each argument.
pub(super) struct ReadyLaunch<'l> {
    function: sys::CUfunction,
    launch: &'l KernelLaunch,
    pointers: Vec<*mut c_void>,
    /// What they point into. Zeros follow the arguments, since the driver reads as many bytes as the kernel declares.
    _arguments: Vec<u8>,
}

/// The arguments go as `kernelParams`, so that the driver places each one. Only the cubin knows where: ptxas aligns a
/// parameter within the constant bank, and on Hopper the bank's first free byte is not a multiple of 64.
pub(super) fn enqueue(launches: &[ReadyLaunch], stream: sys::CUstream) -> Result<(), DriverError> {
    for ReadyLaunch { function, launch, pointers, .. } in launches {
        let mut cluster = launch.cluster.map(|[x, y, z]| {
            let mut value = sys::CUlaunchAttributeValue { pad: [0; 64] };
            value.clusterDim = sys::CUlaunchAttributeValue_union__bindgen_ty_1 { x, y, z };
            let id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
            sys::CUlaunchAttribute { id, pad: [0; 4], value }
        });
        let config = sys::CUlaunchConfig {
            gridDimX: launch.grid[0],
            gridDimY: launch.grid[1],
            gridDimZ: launch.grid[2],
            blockDimX: launch.block[0],
            blockDimY: launch.block[1],
            blockDimZ: launch.block[2],
            sharedMemBytes: launch.shared_bytes,
            hStream: stream,
            numAttrs: cluster.is_some().into(),
            attrs: cluster.as_mut_slice().as_mut_ptr(),
        };
        let no_extra = ptr::null_mut();
        // SAFETY: the function's module is loaded, and there is a pointer for each parameter that its PTX declares.
        // The driver only copies what they and the configuration point to, before it returns.
        unsafe { sys::cuLaunchKernelEx(&config, *function, pointers.as_ptr().cast_mut(), no_extra) }
            .result()?;
    }
    Ok(())
}

fn encode(map: &TiledMap) -> Result<[u8; 128], Failure> {
    #[repr(C, align(128))]
    struct Encoded([u8; 128]);

    use sys::{CUtensorMapDataType as Element, CUtensorMapSwizzle as Swizzle};
    // The type matters to a reduction. The driver has no signed 16-bit type and no FP8.
    let element = match map.dtype.parse() {
        Ok(DType::I16 | DType::U16) => Element::CU_TENSOR_MAP_DATA_TYPE_UINT16,
        Ok(DType::U32) => Element::CU_TENSOR_MAP_DATA_TYPE_UINT32,
        Ok(DType::I32) => Element::CU_TENSOR_MAP_DATA_TYPE_INT32,
        Ok(DType::U64) => Element::CU_TENSOR_MAP_DATA_TYPE_UINT64,
        Ok(DType::I64) => Element::CU_TENSOR_MAP_DATA_TYPE_INT64,
        Ok(DType::F16) => Element::CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
        Ok(DType::F32) => Element::CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
        Ok(DType::F64) => Element::CU_TENSOR_MAP_DATA_TYPE_FLOAT64,
        Ok(DType::BF16) => Element::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
        _ => Element::CU_TENSOR_MAP_DATA_TYPE_UINT8,
    };
    let swizzle = match map.swizzle {
        0 => Swizzle::CU_TENSOR_MAP_SWIZZLE_NONE,
        32 => Swizzle::CU_TENSOR_MAP_SWIZZLE_32B,
        64 => Swizzle::CU_TENSOR_MAP_SWIZZLE_64B,
        _ => Swizzle::CU_TENSOR_MAP_SWIZZLE_128B,
    };
    let mut encoded = Encoded([0; 128]);
    let steps = vec![1; map.shape.len()];
    // SAFETY: `encoded` has a map's size and alignment, and each array has the length that the rank implies.
    unsafe {
        sys::cuTensorMapEncodeTiled(
            (&raw mut encoded).cast(),
            element,
            map.shape.len() as u32,
            ptr::without_provenance_mut(map.address as usize),
            map.shape.as_ptr(),
            map.strides.as_ptr(),
            map.box_shape.as_ptr(),
            steps.as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzle,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    }
    .result()
    .map_err(cannot("encode a tensor map"))?;
    Ok(encoded.0)
}
