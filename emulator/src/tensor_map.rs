//! Tensor maps, which tell a bulk copy how to cut boxes from a tensor.
//!
//! A GPU's encoding is undocumented, and kernels treat it as opaque, so the emulator has one of its own.

use dsconform_tensor::DType;

use crate::numeric::Format;
use crate::syntax::{Kind, Type};
use crate::{FaultKind, LaunchError};

pub(crate) const BYTES: usize = 128;
pub(crate) const ALIGNMENT: usize = 64;
/// Bulk copies move memory in aligned pieces of this many bytes.
pub(crate) const CHUNK: usize = 16;
const MAX_RANK: usize = 5;
const MAX_BOX: u64 = 256;
/// The width of a swizzled row, by the code of its mode.
const SWIZZLES: [u32; 4] = [0, 32, 64, 128];

/// `count` little-endian values of `bytes` bytes. Dimensions go innermost first.
#[derive(Clone, Copy)]
pub(crate) struct Field {
    pub offset: usize,
    pub bytes: usize,
    pub count: usize,
}

const ADDRESS: Field = Field { offset: 0, bytes: 8, count: 1 };
/// Of all dimensions but the innermost.
const STRIDES: Field = ADDRESS.next(8, MAX_RANK - 1);
const SHAPE: Field = STRIDES.next(4, MAX_RANK);
const BOX: Field = SHAPE.next(4, MAX_RANK);
const STEPS: Field = BOX.next(4, MAX_RANK);
const LAST_AXIS: Field = STEPS.next(4, 1);
const ELEMENT: Field = LAST_AXIS.next(4, 1);
const INTERLEAVE: Field = ELEMENT.next(4, 1);
const SWIZZLE: Field = INTERLEAVE.next(4, 1);
const FILL: Field = SWIZZLE.next(4, 1);

/// By their names in `tensormap.replace`.
pub(crate) const FIELDS: [(&str, Field); 10] = [
    ("global_address", ADDRESS),
    ("global_stride", STRIDES),
    ("global_dim", SHAPE),
    ("box_dim", BOX),
    ("element_stride", STEPS),
    ("rank", LAST_AXIS),
    ("elemtype", ELEMENT),
    ("interleave_layout", INTERLEAVE),
    ("swizzle_mode", SWIZZLE),
    ("fill_mode", FILL),
];

/// By their codes in `tensormap.replace`.
pub(crate) const ELEMENTS: [Type; 13] = {
    const fn of(kind: Kind, bits: u32) -> Type {
        Type { kind, bits }
    }
    let byte = of(Kind::Unsigned, 8);
    let short = of(Kind::Unsigned, 16);
    let long = of(Kind::Signed, 64);
    let f16 = of(Kind::Float(Format::F16), 16);
    let bf16 = of(Kind::Float(Format::BF16), 16);
    let f32 = Type::F32;
    let tf32 = of(Kind::Float(Format::TF32), 32);
    [byte, short, Type::U32, Type::S32, Type::U64, long, f16, f32, f32, Type::F64, bf16, tf32, tf32]
};

impl Field {
    const fn next(self, bytes: usize, count: usize) -> Self {
        Self { offset: self.offset + self.bytes * self.count, bytes, count }
    }

    fn get(self, map: &[u8; BYTES], index: usize) -> u64 {
        let bytes = &map[self.offset + index * self.bytes..][..self.bytes];
        bytes.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte))
    }

    /// A value that is too large becomes one that no check accepts.
    fn set(self, map: &mut [u8; BYTES], values: impl IntoIterator<Item = u64>) {
        for (bytes, value) in map[self.offset..].chunks_mut(self.bytes).zip(values) {
            let value = if self.bytes == 4 { u32::try_from(value).unwrap_or(0).into() } else { value };
            bytes.copy_from_slice(&value.to_le_bytes()[..self.bytes]);
        }
    }
}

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

impl TensorMap<'_> {
    /// The 128 bytes to pass to an emulated kernel, or why a driver would refuse the map.
    pub fn encode(&self) -> Result<[u8; BYTES], String> {
        let rank = self.shape.len();
        if !(1..=MAX_RANK).contains(&rank) || self.box_shape.len() != rank || self.strides.len() != rank - 1 {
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
            DType::F64 => 9,
            DType::BF16 => 10,
            DType::F8E4M3 | DType::F8E5M2 | DType::F8E8M0 | DType::I8 | DType::U8 | DType::Bool => 0,
        };
        let mut map = [0; BYTES];
        for (field, sizes) in [(STRIDES, self.strides), (SHAPE, self.shape), (BOX, self.box_shape)] {
            field.set(&mut map, sizes.iter().rev().map(|&size| size as u64));
        }
        STEPS.set(&mut map, [1; MAX_RANK]);
        for (field, value) in [
            (ADDRESS, self.address),
            (LAST_AXIS, rank as u64 - 1),
            (ELEMENT, element),
            (SWIZZLE, swizzle as u64),
        ] {
            field.set(&mut map, [value]);
        }
        Tiling::read(&map).map(|_| map).map_err(|(_, flaw)| flaw)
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

impl DriverTensorMap<'_> {
    /// The 128 bytes to pass to an emulated kernel. A driver would return an error for a [`LaunchError::Refused`].
    pub fn encode(&self) -> Result<[u8; BYTES], LaunchError> {
        // The driver numbers f64, bf16 and flushed f32 in another order than PTX does.
        let element = match self.element {
            8 | 9 => self.element + 1,
            10 => 8,
            same => same,
        };
        let lacks = |what: &str| LaunchError::Invalid(format!("the emulator lacks tensor maps with {what}"));
        let bytes = ELEMENTS.get(element as usize).ok_or_else(|| lacks("packed elements"))?.bytes();
        let width = *SWIZZLES.get(self.swizzle as usize).ok_or_else(|| lacks("swizzle atoms"))?;
        if self.interleave != 0 {
            return Err(lacks("an interleave"));
        }
        if self
            .box_shape
            .first()
            .is_some_and(|&row| (CHUNK as u32..width).contains(&row.saturating_mul(bytes)))
        {
            return Err(lacks("a box that is narrower than its swizzle"));
        }
        let mut map = [0; BYTES];
        STRIDES.set(&mut map, self.strides.iter().copied().take(STRIDES.count));
        SHAPE.set(&mut map, self.shape.iter().copied().take(MAX_RANK));
        for (field, values) in [(BOX, self.box_shape), (STEPS, self.steps)] {
            field.set(&mut map, values.iter().map(|&value| value.into()).take(MAX_RANK));
        }
        ADDRESS.set(&mut map, [self.address]);
        let last_axis = (self.shape.len() as u32).wrapping_sub(1);
        for (field, value) in
            [(LAST_AXIS, last_axis), (ELEMENT, element), (SWIZZLE, self.swizzle), (FILL, self.fill)]
        {
            field.set(&mut map, [value.into()]);
        }
        Tiling::read(&map).map(|_| map).map_err(|(_, flaw)| LaunchError::Refused(flaw))
    }
}

/// Where the swizzle of rows of `width` bytes, if not zero, puts the chunk at `address` in shared memory.
/// The pattern starts `shift` times 128 bytes late.
#[inline(always)]
pub(crate) fn swizzled(address: u64, width: u64, shift: u64) -> u64 {
    let chunks = (width / CHUNK as u64).max(1);
    address ^ ((address >> 7).wrapping_sub(shift) & (chunks - 1)) << 4
}

struct Axis {
    size: u64,
    stride: u64,
    /// The elements of a box, and the distance between them.
    count: u64,
    step: u64,
}

/// A valid tensor map.
pub(crate) struct Tiling {
    address: u64,
    axes: Vec<Axis>,
    pub element: Type,
    pub swizzle: u64,
    pub fills_with_nan: bool,
}

type Invalid = (FaultKind, String);

fn require(holds: bool, kind: FaultKind, rule: &str) -> Result<(), Invalid> {
    if holds { Ok(()) } else { Err((kind, format!("the tensor map needs {rule}"))) }
}

impl Tiling {
    pub fn read(map: &[u8; BYTES]) -> Result<Self, Invalid> {
        use FaultKind::{Misaligned, OutOfBounds, Uninitialized};
        let [last_axis, element, swizzle, fill, interleave] =
            [LAST_AXIS, ELEMENT, SWIZZLE, FILL, INTERLEAVE].map(|field| field.get(map, 0) as usize);
        let is_known =
            last_axis < MAX_RANK && element < ELEMENTS.len() && swizzle < SWIZZLES.len() && fill < 2;
        require(
            is_known && interleave == 0,
            Uninitialized,
            "a known rank, type and modes, and no interleave",
        )?;
        let address = ADDRESS.get(map, 0);
        let element = ELEMENTS[element];
        let swizzle = SWIZZLES[swizzle].into();
        let is_aligned = |bytes: u64| bytes.is_multiple_of(CHUNK as u64);
        let mut axes = Vec::new();
        for axis in 0..=last_axis {
            let [size, extent, step] = [SHAPE, BOX, STEPS].map(|field| field.get(map, axis));
            require(
                size > 0 && (1..=MAX_BOX).contains(&extent),
                OutOfBounds,
                "sizes, and a box of 1 to 256",
            )?;
            require((1..=8).contains(&step), OutOfBounds, "element strides of 1 to 8")?;
            let (stride, step) =
                if axis == 0 { (element.bytes().into(), 1) } else { (STRIDES.get(map, axis - 1), step) };
            require(axis == 0 || is_aligned(stride), Misaligned, "strides that are multiples of 16 bytes")?;
            require(stride < 1 << 40, OutOfBounds, "strides below 2^40")?;
            axes.push(Axis { size, stride, count: extent.div_ceil(step), step });
        }
        let row = axes[0].count * axes[0].stride;
        require(is_aligned(address), Misaligned, "an address that is a multiple of 16")?;
        require(is_aligned(row), Misaligned, "box rows that are a multiple of 16 bytes")?;
        require(swizzle == 0 || row == swizzle, OutOfBounds, "box rows as wide as its swizzle")?;
        Ok(Self { address, axes, element, swizzle, fills_with_nan: fill == 1 })
    }

    pub fn box_bytes(&self) -> u64 {
        self.axes.iter().map(|axis| axis.count).product::<u64>() * u64::from(self.element.bytes())
    }

    /// Checks the coordinates of a box.
    pub fn check(&self, corner: &[i64], stores: bool) -> Result<(), Invalid> {
        require(corner.len() == self.axes.len(), FaultKind::OutOfBounds, "a coordinate for each dimension")?;
        let is_aligned = corner[0] * i64::from(self.element.bytes()) % CHUNK as i64 == 0;
        require(is_aligned, FaultKind::Misaligned, "boxes that start at a multiple of 16 bytes")?;
        let is_inside = !stores || corner.iter().all(|&coordinate| coordinate >= 0);
        require(is_inside, FaultKind::OutOfBounds, "a store's coordinates not to be negative")
    }

    /// The address of the chunk `index` of the box at `corner`, and how many of its bytes are in the tensor.
    pub fn chunk(&self, corner: &[i64], index: u64) -> (u64, usize) {
        let mut rest = index * CHUNK as u64 / self.axes[0].stride;
        let mut address = self.address;
        let mut length = CHUNK as u64;
        for (number, (axis, start)) in self.axes.iter().zip(corner).enumerate() {
            let position = (rest % axis.count * axis.step).wrapping_add_signed(*start);
            if position >= axis.size {
                return (0, 0);
            }
            if number == 0 {
                length = length.min((axis.size - position) * axis.stride);
            }
            address = address.wrapping_add(position.wrapping_mul(axis.stride));
            rest /= axis.count;
        }
        (address, length as usize)
    }
}
