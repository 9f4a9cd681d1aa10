//! Tensor maps, which tell a bulk copy how to cut boxes from a tensor.

use crate::FaultKind;
use crate::im2col::{Mode, Span, Window};
use crate::numeric::Format;
use crate::simd::Arithmetic;
use crate::syntax::{Kind, Type};
use crate::tensor_map_fields::{BYTES, Field, Im2colFields, MAX_RANK, is_im2col};

pub(crate) const ALIGNMENT: usize = 64;
/// Bulk copies move memory in aligned pieces of this many bytes.
pub(crate) const CHUNK: usize = 16;
/// What a load that fills with NaN puts in every 16 bits.
pub(crate) const NAN_FILL: u16 = 0x7ff7;
const MAX_BOX: u64 = 256;
/// The width of a swizzled row, by the code of its mode.
pub(crate) const SWIZZLES: [u32; 4] = [0, 32, 64, 128];
/// The bytes that a swizzle keeps together, by the code of its atomicity.
const ATOMS: [u64; 4] = [16, 32, 32, 64];
/// The code of the atomicity that also swaps the halves of each chunk, in every second line of 128 bytes.
const FLIPPING: usize = 2;
/// The types after [`ELEMENTS`], which are packed: the bits of an element, and how many share a chunk of shared memory.
const PACKED: [(u64, u64); 3] = [(4, 32), (4, 16), (6, 16)];
/// The box rows and the coordinates of the types with padding come in multiples of this many elements.
const PADDED_ROW: u64 = 128;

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

/// The bits of an element of the type `code` in global memory, and how many share a chunk of shared memory.
fn packing(code: usize) -> Option<(u64, u64)> {
    match ELEMENTS.get(code) {
        Some(element) => Some((element.bits.into(), 128 / u64::from(element.bits))),
        None => PACKED.get(code - ELEMENTS.len()).copied(),
    }
}

/// A permutation of the atoms in each row of shared memory. Both sizes are in bytes.
#[derive(Clone, Copy)]
pub(crate) struct Swizzle {
    /// 0 for none.
    pub width: u64,
    pub atom: u64,
}

impl Swizzle {
    /// Where it puts the chunk at `address`. The pattern starts `shift` times 128 bytes late.
    #[inline(always)]
    pub fn apply<T: Arithmetic>(self, address: T, shift: u32) -> T {
        address ^ (((address >> 7) + (8 - shift)) * self.atom as u32) & self.width.saturating_sub(1) as u32
    }

    pub fn has_wide_atoms(self) -> bool {
        self.atom > CHUNK as u64
    }
}

struct Axis {
    size: u64,
    /// In bytes. The innermost has none.
    stride: u64,
    /// The elements of a box, and the distance between them.
    count: u64,
    step: u64,
}

/// A valid tensor map.
pub(crate) struct Tiling {
    address: u64,
    axes: Vec<Axis>,
    /// For `im2col`, whose box is one pixel.
    window: Option<Window>,
    /// `None` if it is packed.
    pub element: Option<Type>,
    /// Of an element in global memory.
    pub bits: u64,
    /// The elements in a chunk of shared memory.
    per_chunk: u64,
    swizzle: Swizzle,
    flips: bool,
    pub fills_with_nan: bool,
}

type Invalid = (FaultKind, String);

fn invalid(kind: FaultKind, rule: &str) -> Invalid {
    (kind, format!("the tensor map needs {rule}"))
}

fn require(holds: bool, kind: FaultKind, rule: &str) -> Result<(), Invalid> {
    if holds { Ok(()) } else { Err(invalid(kind, rule)) }
}

fn read_axes(map: &[u8; BYTES], rank: usize) -> Result<Vec<Axis>, Invalid> {
    use FaultKind::{Misaligned, OutOfBounds};
    let mut axes = Vec::new();
    for axis in 0..rank {
        let [size, extent, step] = [Field::Shape, Field::Box, Field::Steps].map(|field| field.get(map, axis));
        require(
            size <= 1 << 32 && (1..=MAX_BOX).contains(&extent),
            OutOfBounds,
            "sizes, and a box of 1 to 256",
        )?;
        require((1..=8).contains(&step), OutOfBounds, "element strides of 1 to 8")?;
        let (stride, step) = if axis == 0 { (0, 1) } else { (Field::Strides.get(map, axis - 1), step) };
        require(stride < 1 << 40, OutOfBounds, "strides below 2^40")?;
        require(stride.is_multiple_of(CHUNK as u64), Misaligned, "strides that are multiples of 16 bytes")?;
        let count = if axis > 0 && is_im2col(map) { 1 } else { extent.div_ceil(step) };
        axes.push(Axis { size, stride, count, step });
    }
    Ok(axes)
}

/// What the emulator lacks of a map, whether or not it is valid.
pub(crate) fn unknown_layout(map: &[u8; BYTES]) -> Option<&'static str> {
    let last_axis = Field::LastAxis.get(map, 0).min(MAX_RANK as u64 - 1) as usize;
    match is_im2col(map) {
        _ if matches!(Field::Interleave.get(map, 0), 1 | 2) => Some("tensor maps with an interleave"),
        true if !Im2colFields::are_in(map) => {
            Some("tensor maps for im2col that were made without the driver")
        }
        true if (2..=8).contains(&Field::Steps.get(map, last_axis)) => {
            Some("im2col with an element stride between images")
        }
        _ => None,
    }
}

/// The window of a map for `im2col`, whose axes are the channels, W, H, D and the images.
fn read_window(map: &[u8; BYTES], axes: &[Axis]) -> Result<Window, Invalid> {
    use FaultKind::{OutOfBounds, Uninitialized};
    let Some(Im2colFields { mode, pixels, lower, upper }) = Im2colFields::get(map, axes.len()) else {
        return Err(invalid(Uninitialized, "3 to 5 dimensions and a known mode for im2col"));
    };
    let span = |(axis, (lower, upper)): (usize, (i64, i64))| {
        let Axis { size, step, .. } = axes[axis];
        Span { axis, range: lower..size as i64 + upper, step: step as i64 }
    };
    let spans = Vec::from_iter((1..).zip(lower.into_iter().zip(upper)).map(span));
    require(
        spans.iter().all(|span| !span.range.is_empty()),
        OutOfBounds,
        "a bounding box that is not empty",
    )?;
    Ok(Window { mode, pixels: pixels as usize, spans })
}

impl Tiling {
    pub fn read(map: &[u8; BYTES]) -> Result<Self, Invalid> {
        let [last_axis, element, swizzle, fill, interleave, atomicity] = [
            Field::LastAxis,
            Field::Element,
            Field::Swizzle,
            Field::Fill,
            Field::Interleave,
            Field::Atomicity,
        ]
        .map(|field| field.get(map, 0) as usize);
        let (Some((bits, per_chunk)), Some(&width), Some(&atom), 0, ..MAX_RANK, ..2) =
            (packing(element), SWIZZLES.get(swizzle), ATOMS.get(atomicity), interleave, last_axis, fill)
        else {
            return Err(invalid(FaultKind::Uninitialized, "a known rank, type and modes"));
        };
        let axes = read_axes(map, last_axis + 1)?;
        let tiling = Self {
            address: Field::Address.get(map, 0),
            window: is_im2col(map).then(|| read_window(map, &axes)).transpose()?,
            axes,
            element: ELEMENTS.get(element).copied(),
            bits,
            per_chunk,
            swizzle: Swizzle { width: width.into(), atom },
            flips: atomicity == FLIPPING,
            fills_with_nan: fill == 1,
        };
        tiling.check_layout().map(|()| tiling)
    }

    fn check_layout(&self) -> Result<(), Invalid> {
        use FaultKind::{Misaligned, OutOfBounds};
        let Swizzle { width, atom } = self.swizzle;
        let Axis { size, count, .. } = self.axes[0];
        let row_bytes = self.row_chunks() * CHUNK as u64;
        let is_aligned = |bytes| {
            self.axes
                .iter()
                .map(|axis| axis.stride)
                .chain([self.address])
                .all(|own| own.is_multiple_of(bytes))
        };
        require(
            width == 128 || !self.swizzle.has_wide_atoms(),
            OutOfBounds,
            "the swizzle of 128 bytes for its atoms",
        )?;
        require(
            self.element.is_some() || !self.fills_with_nan,
            OutOfBounds,
            "packed elements to be filled with zeros",
        )?;
        require(is_aligned(CHUNK as u64), Misaligned, "an address that is a multiple of 16")?;
        require(
            count.is_multiple_of(self.per_chunk),
            Misaligned,
            "box rows that are a multiple of 16 bytes",
        )?;
        require(width == 0 || row_bytes <= width, OutOfBounds, "box rows no wider than its swizzle")?;
        if self.mode().is_some_and(|mode| mode != Mode::Spatial) {
            let is_known = width >= 64 && atom <= 32 && !self.flips;
            require(is_known, OutOfBounds, "the swizzle 64B, 128B or 128B_ATOM_32B for wide im2col")?;
        }
        if self.is_padded() {
            let is_whole = count == PADDED_ROW && size.is_multiple_of(PADDED_ROW);
            require(
                is_whole,
                OutOfBounds,
                "box rows of 128 padded elements, and rows that are a multiple of that",
            )?;
            require(
                is_aligned(32),
                Misaligned,
                "an address and strides that are multiples of 32 for padded elements",
            )?;
            require(!self.flips, OutOfBounds, "a swizzle that does not flip for padded elements")?;
        }
        Ok(())
    }

    fn mode(&self) -> Option<Mode> {
        self.window.as_ref().map(|window| window.mode)
    }

    fn row_chunks(&self) -> u64 {
        self.axes[0].count / self.per_chunk
    }

    /// Where the chunk `index` of a copy lies in shared memory, if the copy starts at `start`.
    #[inline]
    pub fn place(&self, start: u64, index: u64) -> u64 {
        let chunks = self.row_chunks();
        // A row that is narrower than its swizzle still takes that whole width.
        let offset = match chunks * CHUNK as u64 >= self.swizzle.width {
            true => index * CHUNK as u64,
            false => index / chunks * self.swizzle.width + index % chunks * CHUNK as u64,
        };
        self.swizzle.apply((start + offset) as u32, 0).into()
    }

    /// Whether the chunk at `address` in shared memory has its halves swapped.
    #[inline]
    pub fn flips_at(&self, address: u64) -> bool {
        self.flips && address >> 7 & 1 == 1
    }

    /// The bytes that a chunk of shared memory has in global memory.
    pub fn payload(&self) -> usize {
        (self.per_chunk * self.bits / 8) as usize
    }

    fn is_padded(&self) -> bool {
        self.payload() < CHUNK
    }

    /// The chunks of shared memory that a box takes.
    pub fn box_chunks(&self) -> u64 {
        self.axes.iter().map(|axis| axis.count).product::<u64>() / self.per_chunk
    }

    /// What no source describes of a copy with this map, if anything.
    pub fn unknown_form(&self, im2col: Option<(Mode, &[i64])>, stores: bool) -> Option<&'static str> {
        match im2col {
            Some((Mode::Wide128, [1..=i64::MAX, _])) => Some("halos in `.im2col::w::128`"),
            _ if self.flips && stores => Some("stores with the swizzle that flips 8 bytes"),
            _ => None,
        }
    }

    /// The corner of each box of a copy. `corners` are the instruction's: one, or the rows of a gather or a scatter.
    /// `im2col` has the instruction's mode, and its [operands](Window::pixels).
    pub fn boxes(
        &self,
        corners: Vec<Vec<i64>>,
        im2col: Option<(Mode, &[i64])>,
        stores: bool,
    ) -> Result<Vec<Vec<i64>>, Invalid> {
        use FaultKind::OutOfBounds;
        require(
            self.mode() == im2col.map(|(mode, _)| mode),
            OutOfBounds,
            "the instruction's mode, tiled or im2col",
        )?;
        self.check(&corners, stores)?;
        let Some((window, (_, operands))) = self.window.as_ref().zip(im2col) else { return Ok(corners) };
        let is_inside =
            |span: &Span| span.range.start >= 0 && span.range.end <= self.axes[span.axis].size as i64;
        require(
            !stores || window.spans.iter().all(is_inside),
            OutOfBounds,
            "a store's bounding box to lie within the tensor",
        )?;
        window.pixels(&corners[0], operands).map_err(|rule| invalid(OutOfBounds, rule))
    }

    fn check(&self, corners: &[Vec<i64>], stores: bool) -> Result<(), Invalid> {
        use FaultKind::{Misaligned, OutOfBounds};
        require(corners[0].len() == self.axes.len(), OutOfBounds, "a coordinate for each dimension")?;
        require(
            corners.len() == 1 || self.axes[1].count == 1,
            OutOfBounds,
            "a box of one row to gather or scatter",
        )?;
        require(
            corners[0][0] % self.per_chunk as i64 == 0,
            Misaligned,
            "boxes that start at a multiple of 16 bytes",
        )?;
        if self.is_padded() {
            require(
                corners[0][0] % PADDED_ROW as i64 == 0,
                Misaligned,
                "boxes that start at a multiple of 128 elements",
            )?;
            require(!stores || self.bits == 6, OutOfBounds, "another type for a store than padded FP4")?;
        }
        let is_inside = !stores || corners.iter().flatten().all(|&coordinate| coordinate >= 0);
        require(is_inside, OutOfBounds, "a store's coordinates not to be negative")
    }

    /// The address of the chunk `index` of the box at `corner`, and how many of its bytes are in the tensor.
    pub fn chunk(&self, corner: &[i64], index: u64) -> (u64, usize) {
        let mut rest = index * self.per_chunk;
        let mut address = self.address;
        let mut length = self.payload() as u64;
        for (number, (axis, start)) in self.axes.iter().zip(corner).enumerate() {
            let position = (rest % axis.count * axis.step).wrapping_add_signed(*start);
            if position >= axis.size {
                return (0, 0);
            }
            if number == 0 {
                length = length.min((axis.size - position) * self.bits / 8);
                address = address.wrapping_add(position * self.bits / 8);
            }
            address = address.wrapping_add(position.wrapping_mul(axis.stride));
            rest /= axis.count;
        }
        (address, length as usize)
    }
}
