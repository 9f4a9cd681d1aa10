//! The metadata of `tcgen05.mma.sp`, which says where along K the stored elements of A stand.
//!
//! The manual has the layouts only as figures. These are those of `tmem_e_frg` in CUTLASS.

use super::tensor_access::Spot;
use super::tensor_operands::LINE_BYTES;
use super::tensor_shape::Side;
use super::turn::Turn;
use crate::FaultKind;
use crate::memory::tensor::{BAND, Gaps, Mark};
use crate::memory::{Checked, violation};

/// Each chunk of a row has four bits of metadata.
const CHUNKS_PER_WORD: usize = 8;
/// What the manual allows for two of four: the rising pairs, and one that falls.
const PAIRS: [usize; 7] = [0b0100, 0b1000, 0b1100, 0b1001, 0b1101, 0b1110, 0b0110];

/// For each of 16 rows and each code that it stores, the code of B's column that it multiplies.
pub(super) type Positions = [[u8; LINE_BYTES]; BAND];

impl Turn<'_, '_> {
    /// Reads the metadata of 16 rows of A, which starts at `first`. Rows that have none join those in `gaps`.
    pub fn read_positions(
        &mut self,
        mark: Mark,
        first: Spot,
        side: Side,
        gaps: &mut Gaps,
    ) -> Checked<Positions> {
        let kept = if side.code_bytes == 4 { 1 } else { 2 };
        let chunks = LINE_BYTES / side.code_bytes / kept;
        let columns = (first.column..).take(chunks / CHUNKS_PER_WORD);
        let cells = columns
            .map(|column| self.read_cell(mark, Spot { column, ..first }))
            .collect::<Checked<Vec<_>>>()?;
        let mut positions = Positions::default();
        for (row, chunk) in (0..BAND).flat_map(|row| (0..chunks).map(move |chunk| (row, chunk))) {
            // A row of bytes has its own lane. Wider rows share two lanes with the row that is 8 further on.
            let (lane, nibble) = match side.code_bytes {
                1 => (row, chunk % CHUNKS_PER_WORD),
                _ => (row % 8 + 8 * (chunk / 4), 4 * (row / 8) + chunk % 4),
            };
            let (words, missing) = &cells[chunk / CHUNKS_PER_WORD];
            gaps.merge(&Gaps { lanes: (missing.lanes >> lane & 1) << row, cause: missing.cause.clone() });
            let code = (words[lane] >> (4 * nibble) & 15) as usize;
            let within = match (kept, code) {
                _ if gaps.lanes >> row & 1 == 1 => continue,
                (1, 0b0100 | 0b1110) => [code >> 3, 0],
                (2, _) if PAIRS.contains(&code) => [code & 3, code >> 2],
                _ => {
                    let place =
                        self.describe_spot(Spot { column: first.column + chunk / CHUNKS_PER_WORD, ..first });
                    let detail = format!("reads the invalid metadata {code:#06b} in {place}");
                    return violation(FaultKind::Trap, mark.stamp.lane(), detail);
                }
            };
            for (position, within) in positions[row][kept * chunk..][..kept].iter_mut().zip(within) {
                *position = (2 * kept * chunk + within) as u8;
            }
        }
        Ok(positions)
    }
}
