//! Loading code, and what a program asks and says about its kernels.

use std::ffi::{CStr, CString, c_char};
use std::slice::from_raw_parts;

use super::calls::{EntryPoint, entry_points, put, text};
use crate::device::device;
use crate::error::{Code, INVALID_VALUE, Result, require};
use crate::hardware::{max_threads, registers, shared_bytes_for};
use crate::image::{ELF_MAGIC, FAT_MAGIC, elf_size, fat_size, ptx_of};

/// Starts nvcc's wrapper of a fat binary, whose second word points to it.
const WRAPPER_MAGIC: [u8; 4] = 0x4662_43b1_u32.to_le_bytes();
const FILE_NOT_FOUND: Code = 301;
/// The `CUfunction_attribute` that opts in to more shared memory.
const MAX_DYNAMIC_SHARED: i32 = 8;
const LAST_ATTRIBUTE: i32 = 15;

/// The bytes of the image at `start`. Programs do not pass its size.
unsafe fn image_at<'a>(start: *const u8) -> &'a [u8] {
    // SAFETY: the caller passes a whole image, whose header gives its size.
    unsafe {
        let size = match start.cast::<[u8; 4]>().read() {
            WRAPPER_MAGIC => return image_at(start.cast::<*const u8>().add(1).read_unaligned()),
            FAT_MAGIC => fat_size(from_raw_parts(start, 16)),
            ELF_MAGIC => elf_size(from_raw_parts(start, 64)),
            _ => Some(CStr::from_ptr(start.cast()).count_bytes()),
        };
        from_raw_parts(start, size.unwrap_or(0))
    }
}

fn load(image: Vec<u8>) -> usize {
    let mut device = device();
    let architecture = device.settings.card.architecture();
    device.kernels.load(move || ptx_of(&image, architecture))
}

fn load_file(path: &str) -> Result<usize> {
    Ok(load(std::fs::read(path).or(Err(FILE_NOT_FOUND))?))
}

/// By its `CUfunction_attribute`.
fn attribute(kernel: usize, id: i32) -> Result<u32> {
    let mut device = device();
    let resources = device.kernels.get(kernel)?.resources()?;
    Ok(match id {
        0 => max_threads(resources),
        1 => resources.static_shared_bytes,
        4 => registers(resources),
        5 | 6 => device.settings.card.architecture(),
        MAX_DYNAMIC_SHARED => device.shared_limit(kernel)?,
        11..=13 => resources.cluster.map_or(0, |sizes| sizes[id as usize - 11]),
        _ => 0,
    })
}

fn set_attribute(kernel: usize, id: i32, value: u32) -> Result {
    // Triton tries a newer attribute for its shared memory first, and relies on a refusal.
    require(id <= LAST_ATTRIBUTE, INVALID_VALUE)?;
    let mut device = device();
    if id == MAX_DYNAMIC_SHARED {
        require(value <= device.settings.card.shared_bytes_per_block(), INVALID_VALUE)?;
        // A library may prepare kernels that it loaded before the emulated GPU was there, and never launch them.
        device.kernels.get(kernel).into_iter().for_each(|kernel| kernel.shared_limit = Some(value));
    }
    Ok(())
}

/// The one that returns no status.
pub fn find_special(name: &str) -> Option<EntryPoint> {
    extern "C" fn register(wrapper: usize) -> usize {
        let mut device = device();
        let architecture = device.settings.card.architecture();
        // SAFETY: the image is part of a library, which stays loaded while its kernels are in use.
        device.kernels.load(move || ptx_of(unsafe { image_at(wrapper as *const u8) }, architecture))
    }
    (name == "__cudaRegisterFatBinary").then_some(register as _)
}

entry_points! {
    __cudaRegisterFatBinaryEnd | __cudaUnregisterFatBinary | __cudaRegisterHostVar | __cudaInitModule
        | cuFuncSetCacheConfig | cudaFuncSetCacheConfig | cuKernelSetCacheConfig | cuFuncLoad () {}
    __cudaRegisterFunction | __cudaRegisterVar (module: usize, address: usize, _mangled: usize, name: *const c_char) {
        device().kernels.register(module, address, text(name))?
    }
    cuModuleLoadData | cuModuleLoadDataEx | cuModuleLoadFatBinary | cuLibraryLoadData | cudaLibraryLoadData
        (out: *mut usize, image: *const u8) { put(out, load(image_at(image).to_vec())) }
    cuModuleLoad | cuLibraryLoadFromFile | cudaLibraryLoadFromFile (out: *mut usize, path: *const c_char) {
        put(out, load_file(&text(path))?)
    }
    cuModuleUnload | cuLibraryUnload | cudaLibraryUnload (module: usize) { device().kernels.unload(module) }
    // A library is its module, and a kernel its function and the address of its stub.
    cuLibraryGetModule | cuKernelGetFunction | __cudaGetKernel | cudaGetKernel | cudaGetFuncBySymbol
        (out: *mut usize, same: usize) { put(out, same) }
    cuModuleGetFunction | cuLibraryGetKernel | cudaLibraryGetKernel (out: *mut usize, module: usize, name: *const c_char) {
        put(out, device().kernels.kernel(module, &text(name))?)
    }
    cuModuleGetFunctionCount | cuLibraryGetKernelCount | cudaLibraryGetKernelCount (count: *mut u32, module: usize) {
        put(count, device().kernels.entries(module)?.len() as u32)
    }
    cuModuleEnumerateFunctions | cuLibraryEnumerateKernels | cudaLibraryEnumerateKernels
        (out: *mut usize, room: u32, module: usize) {
        let kernels = &mut device().kernels;
        for (index, name) in kernels.entries(module)?.iter().take(room as usize).enumerate() {
            put(out.add(index), kernels.handle(module, name)?)
        }
    }
    cuModuleGetGlobal | cuLibraryGetGlobal | cudaLibraryGetGlobal
        (address: *mut u64, size: *mut usize, module: usize, name: *const c_char) {
        let mut device = device();
        let handle = device.kernels.handle(module, &text(name))?;
        let found = device.variable(handle)?;
        put(address, found.0);
        put(size, found.1)
    }
    cuFuncGetName | cuKernelGetName | cudaFuncGetName (out: *mut *const c_char, kernel: usize) {
        put(out, CString::new(device().kernels.get(kernel)?.name.clone()).unwrap_or_default().into_raw())
    }
    cuFuncGetAttribute | cuKernelGetAttribute (out: *mut u32, id: i32, kernel: usize) { put(out, attribute(kernel, id)?) }
    // Three sizes, and then the other attributes in the driver's order.
    cudaFuncGetAttributes (out: *mut [usize; 3], kernel: usize) {
        put(out, [attribute(kernel, 1)? as usize, 0, 0]);
        for (index, id) in [0].into_iter().chain(4..=15).enumerate() {
            put(out.add(1).cast::<u32>().add(index), attribute(kernel, id)?)
        }
    }
    cuFuncSetAttribute | cudaFuncSetAttribute | cudaKernelSetAttributeForDevice (kernel: usize, id: i32, value: u32) {
        set_attribute(kernel, id, value)?
    }
    cuOccupancyAvailableDynamicSMemPerBlock | cudaOccupancyAvailableDynamicSMemPerBlock
        (out: *mut usize, kernel: usize, blocks: u32) {
        let mut device = device();
        put(out, shared_bytes_for(device.settings.card, device.kernels.get(kernel)?.resources()?, blocks) as usize)
    }
    cuKernelSetAttribute (id: i32, value: u32, kernel: usize) { set_attribute(kernel, id, value)? }
}
