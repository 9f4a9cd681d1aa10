//! Allocations, copies and fills.

use dsconform_emulator::Emulator;

use super::calls::{entry_points, put};
use crate::allocations::Kind;
use crate::device::{Device, device};
use crate::error::{Error, INVALID_VALUE, Result, require};
use crate::submission::{submit, synchronize, with_true_values};
use crate::work::{Rows, Work};

/// The stream of a call that has none. Such a call waits for its work if the host can see that work's memory.
const SYNCHRONOUS: Option<usize> = None;

/// `None` for pageable memory.
fn kind_of(address: u64) -> Option<Kind> {
    let found = device().allocations.find(address).map(|(_, allocation)| allocation.kind);
    found.or((!Emulator::is_hosts(address)).then_some(Kind::Device))
}

/// Submits `work`, which writes to the first of its `addresses`.
fn transfer(work: Work, addresses: &[u64], stream: Option<usize>) -> Result {
    submit(stream.unwrap_or(0), work)?;
    let waits = match stream {
        Some(stream) => kind_of(addresses[0]).is_none() && device().streams.capture_of(stream).is_none(),
        None => addresses.iter().any(|&address| kind_of(address) != Some(Kind::Device)),
    };
    if waits { synchronize(stream.or(Some(0))) } else { Ok(()) }
}

fn copy(to: u64, from: u64, width: usize, stream: impl Into<Option<usize>>) -> Result {
    copy_rows([(to, 0), (from, 0)], width, 1, stream)
}

fn copy_rows(
    [to, from]: [(u64, usize); 2],
    width: usize,
    height: usize,
    stream: impl Into<Option<usize>>,
) -> Result {
    let [to, from] = [to, from].map(|(address, pitch)| Rows { address, pitch });
    transfer(Work::Copy { to, from, width, height }, &[to.address, from.address], stream.into())
}

fn fill(address: u64, element: &[u8], count: usize, stream: impl Into<Option<usize>>) -> Result {
    transfer(Work::Fill { address, element: element.to_vec(), count }, &[address], stream.into())
}

fn symbol_address(symbol: usize, offset: u64) -> Result<u64> {
    Ok(device().variable(symbol)?.0.wrapping_add(offset))
}

/// Writes the `CUpointer_attribute` `id` of `address`.
unsafe fn put_attribute(out: *mut u64, id: i32, address: u64) -> Result {
    let found = device().allocations.find(address).map(|(start, own)| (start, own.size, own.kind));
    let (start, size, kind) = found.ok_or(INVALID_VALUE)?;
    // SAFETY: the caller passes a place of the attribute's type.
    unsafe {
        match id {
            2 => put(out.cast(), if kind == Kind::Host { 1u32 } else { 2 }),
            3 => put(out, address),
            4 => require(kind != Kind::Device, INVALID_VALUE).map(|()| put(out, address))?,
            8 => put(out.cast(), u32::from(kind == Kind::Managed)),
            9 => put(out.cast(), 0u32),
            11 => put(out, start),
            12 => put(out, size as u64),
            _ => return Err(Error::Gap(format!("the emulated GPU lacks the pointer attribute {id}"))),
        }
    }
    Ok(())
}

/// `cudaPointerAttributes`, without its reserved end.
#[repr(C)]
struct PointerAttributes {
    kind: i32,
    ordinal: i32,
    on_device: u64,
    on_host: u64,
}

entry_points! {
    cudaMalloc | cudaMallocAsync | cuMemAlloc | cuMemAllocAsync (out: *mut u64, size: usize) {
        put(out, device().allocate(size, Kind::Device)?)
    }
    cudaMallocManaged | cuMemAllocManaged (out: *mut u64, size: usize) { put(out, device().allocate(size, Kind::Managed)?) }
    cudaMallocHost | cudaHostAlloc | cuMemAllocHost | cuMemHostAlloc (out: *mut u64, size: usize) {
        put(out, device().allocate(size, Kind::Host)?)
    }
    cudaHostRegister | cuMemHostRegister (address: u64, size: usize) {
        let Device { allocations, emulator, .. } = &mut *device();
        allocations.add(emulator, address, size, Kind::Host, None)?
    }
    cudaFree | cudaFreeAsync | cudaFreeHost | cudaHostUnregister | cuMemFree | cuMemFreeAsync | cuMemFreeHost
        | cuMemHostUnregister (address: u64) {
        match kind_of(address) {
            Some(Kind::Host | Kind::Managed) => with_true_values(|| device().free(address))?,
            _ => device().free(address)?,
        }
    }
    cudaHostGetDevicePointer | cuMemHostGetDevicePointer (out: *mut u64, address: u64) { put_attribute(out, 4, address)? }
    cudaMemPrefetchAsync | cudaMemAdvise | cuMemPrefetchAsync | cuMemAdvise () {}
    cudaMemGetInfo | cuMemGetInfo (free: *mut usize, total: *mut usize) {
        put(free, device().memory().1);
        put(total, device().memory().0)
    }

    cuPointerGetAttribute (out: *mut u64, id: i32, address: u64) { put_attribute(out, id, address)? }
    cuMemGetAddressRange (start: *mut u64, size: *mut u64, address: u64) {
        put_attribute(start, 11, address)?;
        put_attribute(size, 12, address)?
    }
    cudaPointerGetAttributes (out: *mut PointerAttributes, address: u64) {
        let kind = device().allocations.find(address).map(|(_, allocation)| allocation.kind);
        put(out, PointerAttributes {
            kind: kind.map_or(0, |kind| kind as i32),
            ordinal: kind.map_or(-2, |_| 0),
            on_device: kind.map_or(0, |_| address),
            on_host: if kind == Some(Kind::Device) { 0 } else { address },
        })
    }

    cudaMemcpy | cuMemcpy | cuMemcpyHtoD | cuMemcpyDtoH | cuMemcpyDtoD (to: u64, from: u64, size: usize) {
        copy(to, from, size, SYNCHRONOUS)?
    }
    cudaMemcpyAsync (to: u64, from: u64, size: usize, _kind: i32, stream: usize) { copy(to, from, size, stream)? }
    cuMemcpyAsync | cuMemcpyHtoDAsync | cuMemcpyDtoHAsync | cuMemcpyDtoDAsync
        (to: u64, from: u64, size: usize, stream: usize) { copy(to, from, size, stream)? }
    cudaMemcpy2D (to: u64, to_pitch: usize, from: u64, from_pitch: usize, width: usize, height: usize) {
        copy_rows([(to, to_pitch), (from, from_pitch)], width, height, SYNCHRONOUS)?
    }
    cudaMemcpy2DAsync
        (to: u64, to_pitch: usize, from: u64, from_pitch: usize, width: usize, height: usize, _kind: i32, stream: usize) {
        copy_rows([(to, to_pitch), (from, from_pitch)], width, height, stream)?
    }
    cudaMemcpyToSymbol (symbol: usize, from: u64, size: usize, offset: u64) {
        copy(symbol_address(symbol, offset)?, from, size, SYNCHRONOUS)?
    }
    cudaMemcpyToSymbolAsync (symbol: usize, from: u64, size: usize, offset: u64, _kind: i32, stream: usize) {
        copy(symbol_address(symbol, offset)?, from, size, stream)?
    }
    cudaMemcpyFromSymbol (to: u64, symbol: usize, size: usize, offset: u64) {
        copy(to, symbol_address(symbol, offset)?, size, SYNCHRONOUS)?
    }
    cudaMemcpyFromSymbolAsync (to: u64, symbol: usize, size: usize, offset: u64, _kind: i32, stream: usize) {
        copy(to, symbol_address(symbol, offset)?, size, stream)?
    }
    cudaGetSymbolAddress (out: *mut u64, symbol: usize) { put(out, symbol_address(symbol, 0)?) }
    cudaGetSymbolSize (out: *mut usize, symbol: usize) { put(out, device().variable(symbol)?.1) }

    cudaMemset | cuMemsetD8 (to: u64, value: u32, count: usize) { fill(to, &[value as u8], count, SYNCHRONOUS)? }
    cuMemsetD16 (to: u64, value: u16, count: usize) { fill(to, &value.to_le_bytes(), count, SYNCHRONOUS)? }
    cuMemsetD32 (to: u64, value: u32, count: usize) { fill(to, &value.to_le_bytes(), count, SYNCHRONOUS)? }
    cudaMemsetAsync | cuMemsetD8Async (to: u64, value: u32, count: usize, stream: usize) {
        fill(to, &[value as u8], count, stream)?
    }
    cuMemsetD16Async (to: u64, value: u16, count: usize, stream: usize) { fill(to, &value.to_le_bytes(), count, stream)? }
    cuMemsetD32Async (to: u64, value: u32, count: usize, stream: usize) { fill(to, &value.to_le_bytes(), count, stream)? }
}
