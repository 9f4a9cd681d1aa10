//! The instruction descriptor of `tcgen05.mma`, and where its shapes put D in tensor memory.

use crate::kernel::{MmaKind, TensorMma};
use crate::memory::tensor::{BAND, BANDS, LANES};
use crate::numeric::{Format, ScaleFormat};

/// The type of an operand's elements.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Element {
    Float(Format),
    Integer { is_signed: bool },
}

#[derive(Clone, Copy)]
pub(super) struct Side {
    pub element: Element,
    /// The bytes that a code takes in a tile: an element, or two of dense FP4.
    pub code_bytes: usize,
    /// The bits of each such byte that shared memory stores: 4 or 6 where 16 codes are followed by padding, or else 8.
    pub stored_bits: usize,
    /// What negates a code when it is flipped, or 0.
    pub negation: u32,
    pub is_transposed: bool,
    /// The first byte of its scales in a word.
    pub scale_id: usize,
}

/// An instruction descriptor that is valid for its instruction.
pub(super) struct Shape {
    /// The rows that each block has.
    pub rows: usize,
    pub columns: usize,
    /// Into how many parts N is cut, which lie in different lanes.
    pub parts: usize,
    /// A and B.
    pub sides: [Side; 2],
    /// `None` for `s32`.
    pub accumulator: Option<Format>,
    pub saturates: bool,
    pub scale_format: ScaleFormat,
    /// Which column of the metadata a sparse A uses.
    pub selector: usize,
}

/// Sixteen rows of D in one block.
pub(super) struct Strip {
    pub band: usize,
    pub first_row: usize,
    /// Along N. It lies in D's first column of tensor memory.
    pub first_column: usize,
}

const SPARSE: u32 = 1 << 2;

impl Side {
    fn read(mma: &TensorMma, bits: u32, side: u32) -> Result<Self, &'static str> {
        use Format::{BF16, E2M1, E2M3, E3M2, E4M3, E5M2, F16, TF32};
        let (element, code_bytes) = match (mma.kind, bits >> (7 + 3 * side) & 7) {
            (MmaKind::F16, code @ (0 | 1)) => (Element::Float([F16, BF16][code as usize]), 2),
            (MmaKind::Tf32, 2) => (Element::Float(TF32), 4),
            (MmaKind::I8, code @ (0 | 1)) => (Element::Integer { is_signed: code == 1 }, 1),
            (MmaKind::F8F6F4, code @ (0 | 1)) => (Element::Float([E4M3, E5M2][code as usize]), 1),
            (MmaKind::F8F6F4, code @ 3..=5) => (Element::Float([E2M3, E3M2, E2M1][code as usize - 3]), 1),
            (MmaKind::F4, 1) => (Element::Float(E2M1), 1),
            _ => return Err("types of A and B that its kind has"),
        };
        let negates = bits >> (13 + side) & 1 == 1;
        let (stored_bits, sign) = match element {
            Element::Integer { .. } if negates => return Err("integers not to be negated"),
            Element::Integer { .. } => (8, 0),
            Element::Float(_) if mma.kind == MmaKind::F4 => (8, 0x88),
            Element::Float(format) => (format.code_bits().min(8) as usize, 1 << (format.code_bits() - 1)),
        };
        let is_transposed = bits >> (15 + side) & 1 == 1;
        if is_transposed && mma.kind == MmaKind::F4 {
            return Err("dense FP4 not to be transposed");
        }
        let scale_id = (bits >> [29, 4][side as usize] & 3) as usize;
        if mma.scales.is_some_and(|(_, count)| !scale_id.is_multiple_of(count)) {
            return Err("scale ids that are multiples of the number of scales");
        }
        Ok(Self {
            element,
            code_bytes,
            stored_bits,
            negation: if negates { sign } else { 0 },
            is_transposed,
            scale_id,
        })
    }
}

impl Shape {
    /// An error says what the descriptor needs. `blocks` is the instruction's `.cta_group`.
    pub fn read(mma: &TensorMma, bits: u32, blocks: usize) -> Result<Self, &'static str> {
        let is_sparse = mma.metadata.is_some();
        if is_sparse != (bits & SPARSE != 0) {
            return Err("to be sparse exactly if the instruction is");
        }
        let sides = [Side::read(mma, bits, 0)?, Side::read(mma, bits, 1)?];
        let is_scaled = mma.scales.is_some();
        let all_rows = 16 * (bits >> 24 & 31) as usize;
        let rows = all_rows / blocks;
        let parts = match (rows, mma.is_weight_stationary, blocks) {
            (128, ..) => 1,
            (64, false, 1) if !is_scaled => 1,
            (64, false, 2) if is_sparse && !is_scaled => 1,
            (64, false, 2) | (32 | 64, true, _) if !(is_sparse && is_scaled) => LANES / rows,
            _ => return Err("an M that this form has"),
        };
        let columns = 8 * (bits >> 17 & 63) as usize;
        let is_coarse = mma.kind == MmaKind::I8 && (blocks == 2 || columns > 32)
            || sides[1].is_transposed && sides[1].code_bytes == 1;
        let is_known = match mma.is_weight_stationary {
            true => matches!(columns, 64 | 128) || columns == 256 && !is_sparse,
            false => {
                (1..=256).contains(&columns) && columns.is_multiple_of((8 * blocks) << usize::from(is_coarse))
            }
        };
        if !is_known {
            return Err("an N that this form has");
        }
        let has_halves = |side: &Side| side.element != Element::Float(Format::BF16) && side.code_bytes < 4;
        let accumulator = match (mma.kind, bits >> 4 & 3) {
            _ if is_scaled => Some(Format::F32),
            (MmaKind::I8, 2) => None,
            (MmaKind::I8, _) => return Err("a type of D that its kind has"),
            (_, 1) => Some(Format::F32),
            (_, 0) if sides.iter().all(has_halves) => Some(Format::F16),
            _ => return Err("a type of D that its kind has"),
        };
        let scale_format = if bits >> 23 & 1 == 1 { ScaleFormat::Ue8m0 } else { ScaleFormat::Ue4m3 };
        if mma.scales.is_some_and(|(_, count)| scale_format == ScaleFormat::Ue4m3 && count != 4) {
            return Err("ue8m0 scales, unless a row has four");
        }
        if is_scaled && bits >> 31 == 1 {
            return Err("a K of 64, since only sm_103 has 96");
        }
        let selector = if is_sparse && !is_scaled { bits as usize & 3 } else { 0 };
        if selector != 0 && sides[0].code_bytes == 1 {
            return Err("the sparsity selector 0 for its kind");
        }
        Ok(Self {
            rows,
            columns,
            parts,
            sides,
            accumulator,
            saturates: bits >> 3 & 1 == 1,
            scale_format,
            selector,
        })
    }

    /// The strips of a D that starts at `lane`, if it may start there. Only 64 rows in one part leave bands unused.
    pub fn strips(&self, lane: usize) -> Option<Vec<Strip>> {
        let strips_per_part = self.rows / BAND;
        let step = BANDS / (strips_per_part * self.parts);
        let strip = |index: usize| Strip {
            band: index * step + lane / BAND,
            first_row: index % strips_per_part * BAND,
            first_column: index / strips_per_part * (self.columns / self.parts),
        };
        (lane.is_multiple_of(BAND) && lane / BAND < step).then(|| (0..BANDS / step).map(strip).collect())
    }

    /// The column of B that the zero-column mask `bits` makes `column` read, or `None` if it reads zeros.
    pub fn source_of(&self, bits: u64, column: usize) -> Option<usize> {
        let width = self.columns / self.parts;
        let part = column / width;
        let field = |shift: usize| (bits >> shift & 0xff) as usize;
        // As in the manual's examples. Its table has the two spans the other way round.
        let zeros = field(40) + 1;
        let used = field(48) + 1;
        let starts_with_zeros = bits >> (32 + part) & 1 == 1;
        let first_span = if starts_with_zeros { zeros } else { used };
        let position = (column % width + field(8 * part).min(first_span - 1)) % (zeros + used);
        let is_zero = bits >> 39 & 1 == 1 && (position < first_span) == starts_with_zeros;
        (!is_zero).then_some(column + field(56) % 64)
    }
}
