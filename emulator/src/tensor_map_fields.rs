//! The 128 bytes of a tensor map, in a GPU's own encoding: CuTe DSL builds maps without the driver.
//!
//! NVIDIA does not document it. These are the bits that ptxas 13 changes for `tensormap.replace`.

use crate::im2col::{Mode, bits_per_axis};

pub(crate) const BYTES: usize = 128;
pub(crate) const MAX_RANK: usize = 5;

/// A GPU drops what a field has no room for. So that a copy can report that, the emulator uses bits that a GPU leaves
/// zero: one from here on for each value that was out of range, and one for each stride that was no multiple of 16.
/// The second half of a map will not do, since CuTe DSL leaves it uninitialised.
const OUT_OF_RANGE: usize = 484;
const MISALIGNED: usize = 480;
/// The bit that makes the two types of `f32` those of tf32.
const ROUNDS_TO_TF32: Bits = Bits::one(80);
const FIRST_TF32: u64 = 11;
const FIRST_F32: u64 = 7;

/// Dimensions go innermost first. The strides leave that one out, and are in bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Field {
    Address,
    Strides,
    Shape,
    Box,
    Steps,
    LastAxis,
    Element,
    Interleave,
    Swizzle,
    Atomicity,
    Fill,
}

/// By their names in `tensormap.replace`, whose codes their values have.
pub(crate) const FIELDS: [(&str, Field); 11] = [
    ("global_address", Field::Address),
    ("global_stride", Field::Strides),
    ("global_dim", Field::Shape),
    ("box_dim", Field::Box),
    ("element_stride", Field::Steps),
    ("rank", Field::LastAxis),
    ("elemtype", Field::Element),
    ("interleave_layout", Field::Interleave),
    ("swizzle_mode", Field::Swizzle),
    ("swizzle_atomicity", Field::Atomicity),
    ("fill_mode", Field::Fill),
];

/// Some neighbouring bits of a map, within one aligned word of 64.
#[derive(Clone, Copy)]
pub(crate) struct Bits {
    pub first: usize,
    pub count: usize,
}

/// The four high bits of a stride.
fn stride_top(index: usize) -> Bits {
    Bits { first: 224 + 4 * index, count: 4 }
}

impl Bits {
    const fn one(first: usize) -> Self {
        Self { first, count: 1 }
    }

    fn mask(self) -> u64 {
        u64::MAX >> (64 - self.count)
    }

    fn get(self, map: &[u8; BYTES]) -> u64 {
        u64::from_le_bytes(map.as_chunks().0[self.first / 64]) >> (self.first % 64) & self.mask()
    }

    pub fn set(self, map: &mut [u8; BYTES], value: u64) {
        let word = &mut map.as_chunks_mut().0[self.first / 64];
        let shift = self.first % 64;
        *word = (u64::from_le_bytes(*word) & !(self.mask() << shift) | (value & self.mask()) << shift)
            .to_le_bytes();
    }
}

const IS_IM2COL: Bits = Bits::one(64);
/// No source gives the rest of such a map. The emulator's driver keeps it in the second half, after a signature, so that
/// a map in a GPU's own encoding is refused and not misread.
const SIGNATURE: (Bits, u64) = (Bits { first: 512, count: 64 }, u64::from_le_bytes(*b"dsim2col"));
const MODE: Bits = Bits { first: 576, count: 2 };
const PIXELS: Bits = Bits { first: 592, count: 10 };
/// Where the lower and the upper corner start.
const CORNERS: [usize; 2] = [608, 624];

pub(crate) fn is_im2col(map: &[u8; BYTES]) -> bool {
    IS_IM2COL.get(map) == 1
}

/// What a map for `im2col` has in place of all but the first size of a box.
pub(crate) struct Im2colFields {
    pub mode: Mode,
    pub pixels: u32,
    /// From W on.
    pub lower: Vec<i64>,
    pub upper: Vec<i64>,
}

impl Im2colFields {
    pub const MAX_PIXELS: u32 = 1 << PIXELS.count;
    const MODES: [Mode; 3] = [Mode::Spatial, Mode::Wide, Mode::Wide128];

    fn corner(first: usize, axes: usize) -> impl Iterator<Item = Bits> {
        let count = bits_per_axis(axes);
        (0..axes).map(move |axis| Bits { first: first + axis * count, count })
    }

    pub fn are_in(map: &[u8; BYTES]) -> bool {
        SIGNATURE.0.get(map) == SIGNATURE.1
    }

    /// Of a map that [has them](Self::are_in), and `rank` dimensions.
    pub fn get(map: &[u8; BYTES], rank: usize) -> Option<Self> {
        let mode = *Self::MODES.get(MODE.get(map) as usize)?;
        let spatial = rank.checked_sub(2).filter(|&axes| axes > 0)?;
        let axes = if mode == Mode::Spatial { spatial } else { 1 };
        let signed = |bits: Bits| (bits.get(map) << (64 - bits.count)) as i64 >> (64 - bits.count);
        let [lower, upper] = CORNERS.map(|first| Self::corner(first, axes).map(signed).collect());
        Some(Self { mode, pixels: PIXELS.get(map) as u32 + 1, lower, upper })
    }

    pub fn set(&self, map: &mut [u8; BYTES]) {
        IS_IM2COL.set(map, 1);
        SIGNATURE.0.set(map, SIGNATURE.1);
        MODE.set(map, self.mode as u64);
        PIXELS.set(map, (self.pixels - 1).into());
        for (first, corner) in CORNERS.into_iter().zip([&self.lower, &self.upper]) {
            Self::corner(first, corner.len()).zip(corner).for_each(|(bits, &own)| bits.set(map, own as u64));
        }
    }
}

impl Field {
    /// How many values it has.
    pub fn count(self) -> usize {
        match self {
            Self::Strides => MAX_RANK - 1,
            Self::Shape | Self::Box | Self::Steps => MAX_RANK,
            _ => 1,
        }
    }

    /// Of the operand that replaces a value.
    pub fn operand_bits(self) -> u32 {
        if matches!(self, Self::Address | Self::Strides) { 64 } else { 32 }
    }

    /// What it subtracts from a value.
    fn least(self) -> u64 {
        matches!(self, Self::Shape | Self::Box | Self::Steps).into()
    }

    /// Where a value's main bits lie, and its bit of [`OUT_OF_RANGE`].
    fn places(self, index: usize) -> [Bits; 2] {
        let (first, count) = match self {
            Self::Address => (0, 64),
            Self::LastAxis => (68, 3),
            Self::Element => (71, 4),
            Self::Interleave => (75, 2),
            Self::Swizzle => (77, 2),
            Self::Fill => (79, 1),
            Self::Atomicity => (83, 2),
            Self::Strides => (96, 32),
            Self::Shape => (256, 32),
            Self::Steps => (416, 3),
            Self::Box => (440, 8),
        };
        let before: usize = FIELDS.iter().take_while(|own| own.1 != self).map(|own| own.1.count()).sum();
        [Bits { first: first + index * count, count }, Bits::one(OUT_OF_RANGE + before + index)]
    }

    /// The bits that hold `value`, each with what they then are.
    pub fn encode(self, index: usize, value: u64) -> Vec<(Bits, u64)> {
        let [main, out_of_range] = self.places(index);
        let is_tf32 = (FIRST_TF32..FIRST_TF32 + 2).contains(&value);
        let (stored, mut pieces) = match self {
            Self::Strides => {
                let misaligned = (Bits::one(MISALIGNED + index), u64::from(!value.is_multiple_of(16)));
                return vec![
                    (main, value >> 4),
                    (stride_top(index), value >> 36),
                    misaligned,
                    (out_of_range, (value >> 40 != 0).into()),
                ];
            }
            Self::Element if is_tf32 => (value - FIRST_TF32 + FIRST_F32, vec![(ROUNDS_TO_TF32, 1)]),
            Self::Element => (value - 2 * u64::from(value > FIRST_TF32), vec![(ROUNDS_TO_TF32, 0)]),
            _ => (value.wrapping_sub(self.least()), Vec::new()),
        };
        pieces.extend([(main, stored), (out_of_range, (stored > main.mask()).into())]);
        pieces
    }

    pub fn set(self, map: &mut [u8; BYTES], values: impl IntoIterator<Item = u64>) {
        for (index, value) in values.into_iter().take(self.count()).enumerate() {
            self.encode(index, value).into_iter().for_each(|(bits, value)| bits.set(map, value));
        }
    }

    /// A value that was out of range comes back as `u64::MAX`.
    pub fn get(self, map: &[u8; BYTES], index: usize) -> u64 {
        let [stored, out_of_range] = self.places(index).map(|bits| bits.get(map));
        let rounds = ROUNDS_TO_TF32.get(map) == 1;
        match self {
            _ if out_of_range == 1 => u64::MAX,
            Self::Strides => {
                stride_top(index).get(map) << 36 | stored << 4 | Bits::one(MISALIGNED + index).get(map)
            }
            Self::Element if rounds && (FIRST_F32..FIRST_F32 + 2).contains(&stored) => {
                stored - FIRST_F32 + FIRST_TF32
            }
            Self::Element if stored >= FIRST_TF32 => stored + 2,
            _ => stored + self.least(),
        }
    }
}
