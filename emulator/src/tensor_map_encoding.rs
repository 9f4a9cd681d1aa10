//! How the host makes a tensor map.

use std::convert::identity;

use dsconform_tensor::DType;
use serde::Deserialize;

use crate::LaunchError;
use crate::im2col::{Mode, bits_per_axis};
use crate::tensor_map::{ELEMENTS, SWIZZLES, Tiling, unknown_layout};
use crate::tensor_map_fields::{BYTES, Field, Im2colFields, MAX_RANK};

/// What `cuTensorMapEncodeTiled` takes, with the dimensions outermost first. Loads fill with zeros.
#[derive(Clone, Copy, Debug)]
pub struct TensorMap<'a> {
    /// Where the tensor starts.
    pub address: u64,
    /// The type of its elements.
    pub dtype: DType,
    /// Its one to five dimensions.
    pub shape: &'a [usize],
    /// In bytes, for all dimensions but the last, which is contiguous.
    pub strides: &'a [usize],
    /// The elements that one copy moves along each dimension.
    pub box_shape: &'a [usize],
    /// 0, 32, 64 or 128 bytes.
    pub swizzle: u32,
}

/// What makes a [`TensorMap`] one for `im2col`. Each list goes from the outermost spatial axis to W.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Im2col {
    lower: Vec<i32>,
    upper: Vec<i32>,
    /// The convolution's strides, or none for ones.
    #[serde(default)]
    steps: Vec<u32>,
}

fn reversed<T: Copy, U>(values: &[T], convert: impl Fn(T) -> U) -> Vec<U> {
    values.iter().rev().map(|&value| convert(value)).collect()
}

impl TensorMap<'_> {
    /// The 128 bytes to pass to an emulated kernel, or why a driver would refuse the map.
    pub fn encode(&self) -> Result<[u8; BYTES], String> {
        self.encode_as(None)
    }

    /// For `im2col`, the box has the pixels and the channels of a copy.
    pub(crate) fn encode_as(&self, im2col: Option<&Im2col>) -> Result<[u8; BYTES], String> {
        let rank = self.shape.len();
        let has_box = im2col.is_some() || self.box_shape.len() == rank;
        if !(1..=MAX_RANK).contains(&rank) || !has_box || self.strides.len() != rank - 1 {
            return Err(format!("the tensor map needs 1 to {MAX_RANK} dimensions, and a box of as many"));
        }
        let swizzle = SWIZZLES.iter().position(|&width| width == self.swizzle);
        let swizzle =
            swizzle.ok_or_else(|| format!("the tensor map's swizzle must be one of {SWIZZLES:?}"))?;
        let element = match self.dtype {
            DType::I16 | DType::U16 => 1,
            DType::U32 => 2,
            DType::I32 => 3,
            DType::U64 => 4,
            DType::I64 => 5,
            DType::F16 => 6,
            DType::F32 => 7,
            DType::F64 => 8,
            DType::BF16 => 9,
            DType::F8E4M3 | DType::F8E5M2 | DType::F8E8M0 | DType::I8 | DType::U8 | DType::Bool => 0,
        };
        let map = DriverTensorMap {
            element,
            address: self.address,
            shape: &reversed(self.shape, |size| size as u64),
            strides: &reversed(self.strides, |stride| stride as u64),
            box_shape: &reversed(self.box_shape, |size| size.try_into().unwrap_or(u32::MAX)),
            steps: &[1; MAX_RANK],
            interleave: 0,
            swizzle: swizzle as u32,
            fill: 0,
        };
        let encoded = match (im2col, map.box_shape) {
            (None, _) => map.encode(),
            (Some(Im2col { lower, upper, steps }), &[channels, pixels])
                if steps.is_empty() || steps.len() == lower.len() =>
            {
                let [lower, upper] = &[lower, upper].map(|corner| reversed(corner, identity));
                let steps = &[&[1], &reversed(steps, identity)[..], map.steps].concat();
                DriverTensorMap { steps, ..map }.encode_im2col(&DriverIm2col {
                    lower,
                    upper,
                    channels,
                    pixels,
                    wide: None,
                })
            }
            _ => refuse("a box of pixels and channels for im2col, and as many steps as corners"),
        };
        encoded.map_err(|error| error.to_string())
    }
}

/// The arguments of `cuTensorMapEncodeTiled` as they are: dimensions innermost first, and modes by the driver's codes.
#[allow(missing_docs, reason = "the driver's manual has them")]
#[derive(Clone, Copy, Debug)]
pub struct DriverTensorMap<'a> {
    pub element: u32,
    pub address: u64,
    pub shape: &'a [u64],
    pub strides: &'a [u64],
    pub box_shape: &'a [u32],
    pub steps: &'a [u32],
    pub interleave: u32,
    pub swizzle: u32,
    pub fill: u32,
}

/// What `cuTensorMapEncodeIm2col` and `cuTensorMapEncodeIm2colWide` take in place of a box.
#[allow(missing_docs, reason = "the driver's manual has them")]
#[derive(Clone, Copy, Debug)]
pub struct DriverIm2col<'a> {
    /// The corners start with W. A wide map has only that.
    pub lower: &'a [i32],
    pub upper: &'a [i32],
    pub channels: u32,
    pub pixels: u32,
    /// The mode of a wide map.
    pub wide: Option<u32>,
}

fn refuse<T>(rule: &str) -> Result<T, LaunchError> {
    Err(LaunchError::Refused(format!("the tensor map needs {rule}")))
}

fn checked(map: [u8; BYTES]) -> Result<[u8; BYTES], LaunchError> {
    if let Some(what) = unknown_layout(&map) {
        return Err(LaunchError::Invalid(format!("the emulator lacks {what}")));
    }
    Tiling::read(&map).map(|_| map).map_err(|(_, flaw)| LaunchError::Refused(flaw))
}

impl DriverTensorMap<'_> {
    /// The 128 bytes to pass to an emulated kernel. A driver would return an error for a [`LaunchError::Refused`].
    pub fn encode(&self) -> Result<[u8; BYTES], LaunchError> {
        checked(self.fields()?)
    }

    /// The same for `im2col`, which ignores `box_shape`.
    pub fn encode_im2col(&self, im2col: &DriverIm2col) -> Result<[u8; BYTES], LaunchError> {
        let &DriverIm2col { lower, upper, channels, pixels, wide } = im2col;
        let mode = match wide {
            None => Mode::Spatial,
            Some(0) => Mode::Wide,
            Some(1) => Mode::Wide128,
            Some(_) => return refuse("a known wide mode"),
        };
        let axes = if mode == Mode::Spatial { self.shape.len().saturating_sub(2) } else { 1 };
        if !(3..=MAX_RANK).contains(&self.shape.len()) || lower.len() != axes || upper.len() != axes {
            return refuse("3 to 5 dimensions for im2col, and corners for the spatial ones");
        }
        let limit = 1 << (bits_per_axis(axes) - 1);
        if lower.iter().chain(upper).any(|corner| !(-limit..limit).contains(corner)) {
            return refuse(&format!("corners from -{limit} to {}", limit - 1));
        }
        let pixels = if mode == Mode::Wide128 { 1 } else { pixels };
        if !(1..=Im2colFields::MAX_PIXELS).contains(&pixels) {
            return refuse(&format!("1 to {} pixels", Im2colFields::MAX_PIXELS));
        }
        let mut map = DriverTensorMap { box_shape: &[channels], ..*self }.fields()?;
        let [lower, upper] = [lower, upper].map(|corner| corner.iter().map(|&own| own.into()).collect());
        Im2colFields { mode, pixels, lower, upper }.set(&mut map);
        checked(map)
    }

    fn fields(&self) -> Result<[u8; BYTES], LaunchError> {
        // The driver numbers f64, bf16 and flushed f32 in another order than PTX does.
        let element = match self.element {
            8 | 9 => self.element + 1,
            10 => 8,
            same => same,
        };
        // The driver numbers the widest swizzle with each of its larger atoms after the others.
        let swizzle = self.swizzle.min(3);
        let atomicity = self.swizzle - swizzle;
        if element > 15 || atomicity > 3 {
            return Err(LaunchError::Invalid(
                "the emulator lacks tensor maps with this type or swizzle".into(),
            ));
        }
        if self.fill == 1 && ELEMENTS.get(element as usize).is_some_and(|own| own.format().is_none()) {
            return refuse("integers to be filled with zeros");
        }
        let mut map = [0; BYTES];
        Field::Strides.set(&mut map, self.strides.iter().copied());
        Field::Shape.set(&mut map, self.shape.iter().copied());
        for (field, values) in [(Field::Box, self.box_shape), (Field::Steps, self.steps)] {
            field.set(&mut map, values.iter().map(|&value| value.into()));
        }
        Field::Address.set(&mut map, [self.address]);
        let last_axis = (self.shape.len() as u32).wrapping_sub(1);
        for (field, value) in [
            (Field::LastAxis, last_axis),
            (Field::Element, element),
            (Field::Interleave, self.interleave),
            (Field::Swizzle, swizzle),
            (Field::Atomicity, atomicity),
            (Field::Fill, self.fill),
        ] {
            field.set(&mut map, [value.into()]);
        }
        Ok(map)
    }
}
