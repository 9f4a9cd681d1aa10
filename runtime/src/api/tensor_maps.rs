//! Tensor maps.

use std::slice::from_raw_parts;

use dsconform_emulator::{DriverIm2col, DriverTensorMap, LaunchError};

use super::calls::{entry_points, put};
use crate::Event;
use crate::device::{device, report};
use crate::error::{Error, INVALID_VALUE, NOT_SUPPORTED, Result, require};

type Map = [u8; 128];

/// The first architecture that has wide im2col.
const BLACKWELL: u32 = 100;

/// What all kinds of map have, with an empty box.
///
/// # Safety
/// The arrays have a value for each dimension, and `strides` for all but one.
unsafe fn describe<'a>(
    [element, rank, interleave, swizzle, promotion, fill]: [u32; 6],
    address: u64,
    [shape, strides]: [*const u64; 2],
    steps: *const u32,
) -> Result<DriverTensorMap<'a>> {
    require((1..=5).contains(&rank) && promotion <= 3, INVALID_VALUE)?;
    let rank = rank as usize;
    // SAFETY: the caller's promise.
    let (shape, strides, steps) =
        unsafe { (array(shape, rank)?, array(strides, rank - 1)?, array(steps, rank)?) };
    Ok(DriverTensorMap { element, address, shape, strides, box_shape: &[], steps, interleave, swizzle, fill })
}

/// # Safety
/// `start` is null, or has `count` values.
unsafe fn array<'a, T>(start: *const T, count: usize) -> Result<&'a [T]> {
    require(count == 0 || !start.is_null(), INVALID_VALUE)?;
    // SAFETY: the caller's promise.
    Ok(if count == 0 { &[] } else { unsafe { from_raw_parts(start, count) } })
}

fn accepted(encoded: std::result::Result<Map, LaunchError>) -> Result<Map> {
    encoded.map_err(|error| match error {
        LaunchError::Refused(message) => {
            report(&Event::Refused { message });
            INVALID_VALUE.into()
        }
        error => Error::Gap(error.to_string()),
    })
}

entry_points! {
    cuTensorMapEncodeTiled (
        out: *mut Map, element: u32, rank: u32, address: u64, shape: *const u64, strides: *const u64,
        box_shape: *const u32, steps: *const u32, interleave: u32, swizzle: u32, promotion: u32, fill: u32
    ) {
        let map = describe([element, rank, interleave, swizzle, promotion, fill], address, [shape, strides], steps)?;
        put(out, accepted(DriverTensorMap { box_shape: array(box_shape, map.shape.len())?, ..map }.encode())?)
    }
    cuTensorMapEncodeIm2col (
        out: *mut Map, element: u32, rank: u32, address: u64, shape: *const u64, strides: *const u64,
        lower: *const i32, upper: *const i32, channels: u32, pixels: u32, steps: *const u32, interleave: u32,
        swizzle: u32, promotion: u32, fill: u32
    ) {
        let map = describe([element, rank, interleave, swizzle, promotion, fill], address, [shape, strides], steps)?;
        let axes = map.shape.len().saturating_sub(2);
        let im2col = DriverIm2col { lower: array(lower, axes)?, upper: array(upper, axes)?, channels, pixels, wide: None };
        put(out, accepted(map.encode_im2col(&im2col))?)
    }
    cuTensorMapEncodeIm2colWide (
        out: *mut Map, element: u32, rank: u32, address: u64, shape: *const u64, strides: *const u64,
        lower: i32, upper: i32, channels: u32, pixels: u32, steps: *const u32, interleave: u32, mode: u32,
        swizzle: u32, promotion: u32, fill: u32
    ) {
        require(device().settings.card.architecture() >= BLACKWELL, NOT_SUPPORTED)?;
        let map = describe([element, rank, interleave, swizzle, promotion, fill], address, [shape, strides], steps)?;
        let im2col = DriverIm2col { lower: &[lower], upper: &[upper], channels, pixels, wide: Some(mode) };
        put(out, accepted(map.encode_im2col(&im2col))?)
    }
    // The emulator's maps start with their address.
    cuTensorMapReplaceAddress (map: *mut u64, address: u64) { put(map, address) }
}
