//! Launching kernels, and asking how many blocks fit.

use std::cell::RefCell;
use std::slice::from_raw_parts;

use dsconform_emulator::Argument;

use super::calls::{entry_points, put};
use crate::Event;
use crate::device::{device, report};
use crate::error::{INVALID_VALUE, Result};
use crate::hardware::resident_blocks;
use crate::submission::submit;
use crate::work::{Geometry, KernelCall, Work};

const PORTABLE_CLUSTER_BLOCKS: u32 = 8;
const COOPERATIVE: u32 = 2;
const CLUSTER_DIMENSION: u32 = 4;
/// The keys of `extra`, before the packed parameters and their size.
const BUFFER_POINTER: usize = 1;
const BUFFER_SIZE: usize = 2;

#[repr(C)]
#[derive(Clone, Copy)]
struct Dim3([u32; 3]);

/// `cudaLaunchAttribute` and `CUlaunchAttribute`.
#[repr(C, align(8))]
struct Attribute {
    id: u32,
    padding: u32,
    value: [u32; 16],
}

/// `cudaLaunchConfig_t`, and `CUlaunchConfig`, whose shared memory is a `u32`.
#[repr(C)]
struct Config<Bytes> {
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: Bytes,
    stream: usize,
    attributes: *const Attribute,
    count: u32,
}

impl<Bytes: Copy + Into<u64>> Config<Bytes> {
    unsafe fn geometry(&self) -> Geometry {
        let attributes = if self.count == 0 {
            &[]
        } else {
            // SAFETY: the caller passes so many attributes.
            unsafe { from_raw_parts(self.attributes, self.count as usize) }
        };
        let value =
            |id| attributes.iter().rfind(|own| own.id == id).map(|own| [0, 1, 2].map(|axis| own.value[axis]));
        Geometry {
            cluster: value(CLUSTER_DIMENSION).filter(|sizes| sizes.iter().any(|&size| size > 1)),
            is_cooperative: value(COOPERATIVE).is_some_and(|value| value[0] != 0),
            ..plain(self.grid, self.block, self.shared_bytes.into() as usize)
        }
    }
}

fn plain(grid: [u32; 3], block: [u32; 3], shared_bytes: usize) -> Geometry {
    Geometry { grid, block, shared_bytes, ..Geometry::default() }
}

// What `<<<…>>>` leaves for the kernel's stub. Its arguments may hold launches of their own.
thread_local!(static CONFIGURATIONS: RefCell<Vec<(Geometry, usize)>> = const { RefCell::new(Vec::new()) });

/// `list` points to each parameter. Without it, `extra` leads to all of them, packed.
unsafe fn launch(
    handle: usize,
    geometry: Geometry,
    stream: usize,
    list: *const usize,
    extra: *const [usize; 4],
) -> Result {
    let kernel = device().kernels.get(handle)?.clone();
    let limit = device().shared_limit(handle)?;
    if geometry.shared_bytes > limit as usize {
        let asked = geometry.shared_bytes;
        let name = kernel.shown_name();
        let message = format!(
            "cannot launch `{name}`: it has opted in to {limit} bytes of dynamic shared memory, not {asked}"
        );
        report(&Event::Refused { message });
        return Err(INVALID_VALUE.into());
    }
    let parameters = kernel.code()?.module.parameters(&kernel.name).map_err(|error| kernel.gap(error))?;
    let mut args = Vec::new();
    for (index, parameter) in parameters.iter().enumerate() {
        // SAFETY: the caller passes a value for each of the kernel's parameters.
        args.push(Argument::Bytes(unsafe {
            let start = match extra.as_ref() {
                _ if !list.is_null() => *list.add(index),
                Some(&[BUFFER_POINTER, packed, ..] | &[BUFFER_SIZE, _, BUFFER_POINTER, packed]) => {
                    packed + parameter.bytes.start
                }
                _ => return Err(INVALID_VALUE.into()),
            };
            from_raw_parts(start as *const u8, parameter.bytes.len()).to_vec()
        }));
    }
    submit(stream, Work::Kernel(KernelCall { kernel, geometry, args }))
}

fn blocks_per_sm(kernel: usize, threads: u32, shared_bytes: usize) -> Result<u32> {
    let mut device = device();
    Ok(resident_blocks(device.settings.card, device.kernels.get(kernel)?.resources()?, threads, shared_bytes))
}

fn resident_clusters(kernel: usize, geometry: Geometry) -> Result<u32> {
    let blocks = blocks_per_sm(kernel, geometry.block.iter().product(), geometry.shared_bytes)?;
    let mut device = device();
    let cluster = geometry.cluster.or(device.kernels.get(kernel)?.resources()?.cluster).unwrap_or([1; 3]);
    Ok(blocks * device.settings.card.multiprocessors() / cluster.iter().product::<u32>().max(1))
}

entry_points! {
    __cudaPushCallConfiguration (grid: Dim3, block: Dim3, shared_bytes: usize, stream: usize) {
        CONFIGURATIONS.with_borrow_mut(|stack| stack.push((plain(grid.0, block.0, shared_bytes), stream)))
    }
    __cudaPopCallConfiguration (grid: *mut [u32; 3], block: *mut [u32; 3], shared_bytes: *mut usize, stream: *mut usize) {
        let (geometry, own) = CONFIGURATIONS.with_borrow_mut(Vec::pop).ok_or(INVALID_VALUE)?;
        put(grid, geometry.grid);
        put(block, geometry.block);
        put(shared_bytes, geometry.shared_bytes);
        put(stream, own)
    }
    cudaLaunchKernel | __cudaLaunchKernel
        (kernel: usize, grid: Dim3, block: Dim3, list: *const usize, shared_bytes: usize, stream: usize) {
        launch(kernel, plain(grid.0, block.0, shared_bytes), stream, list, std::ptr::null())?
    }
    cudaLaunchCooperativeKernel (kernel: usize, grid: Dim3, block: Dim3, list: *const usize, shared_bytes: usize, stream: usize) {
        let geometry = Geometry { is_cooperative: true, ..plain(grid.0, block.0, shared_bytes) };
        launch(kernel, geometry, stream, list, std::ptr::null())?
    }
    cudaLaunchKernelExC (config: &Config<u64>, kernel: usize, list: *const usize) {
        launch(kernel, config.geometry(), config.stream, list, std::ptr::null())?
    }
    cuLaunchKernel (
        kernel: usize, x: u32, y: u32, z: u32, width: u32, height: u32, depth: u32, shared_bytes: u32, stream: usize,
        list: *const usize, extra: *const [usize; 4]
    ) {
        launch(kernel, plain([x, y, z], [width, height, depth], shared_bytes as usize), stream, list, extra)?
    }
    cuLaunchCooperativeKernel (
        kernel: usize, x: u32, y: u32, z: u32, width: u32, height: u32, depth: u32, shared_bytes: u32, stream: usize,
        list: *const usize
    ) {
        let geometry = Geometry { is_cooperative: true, ..plain([x, y, z], [width, height, depth], shared_bytes as usize) };
        launch(kernel, geometry, stream, list, std::ptr::null())?
    }
    cuLaunchKernelEx (config: &Config<u32>, kernel: usize, list: *const usize, extra: *const [usize; 4]) {
        launch(kernel, config.geometry(), config.stream, list, extra)?
    }

    cudaOccupancyMaxActiveBlocksPerMultiprocessor | cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags
        | cuOccupancyMaxActiveBlocksPerMultiprocessor | cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags
        (out: *mut u32, kernel: usize, threads: u32, shared_bytes: usize) {
        put(out, blocks_per_sm(kernel, threads, shared_bytes)?)
    }
    cudaOccupancyMaxPotentialClusterSize | cuOccupancyMaxPotentialClusterSize (blocks: *mut u32) {
        put(blocks, PORTABLE_CLUSTER_BLOCKS)
    }
    cudaOccupancyMaxActiveClusters (out: *mut u32, kernel: usize, config: &Config<u64>) {
        put(out, resident_clusters(kernel, config.geometry())?)
    }
    cuOccupancyMaxActiveClusters (out: *mut u32, kernel: usize, config: &Config<u32>) {
        put(out, resident_clusters(kernel, config.geometry())?)
    }
}
