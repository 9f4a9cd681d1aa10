//! Fetches the operands of `tcgen05.mma`: matrices in shared or tensor memory, and block scales.
//!
//! The least M is 64 or 128, so kernels with fewer rows let the tensor core run past their tile, and drop those results.
//! A row or a column without data therefore only makes its results undefined.

use std::array::from_fn;
use std::sync::Arc;

use super::descriptor::Descriptor;
use super::mma::place;
use super::tensor_access::Spot;
use super::tensor_core::STEP_COLUMNS;
use super::tensor_shape::Side;
use super::turn::Turn;
use crate::FaultKind;
use crate::memory::tensor::{BAND, BadRead, Gaps, Mark};
use crate::memory::traffic::Spread;
use crate::memory::{Checked, in_block};
use crate::numeric::{OperandTile, unpacked};
use crate::registers::{self, LANES};
use crate::simd::{self, Aligned};
use crate::syntax::Type;
use crate::tensor_map::CHUNK;

/// The bytes of a row or a column in one step along K.
pub(super) const LINE_BYTES: usize = 32;
/// Lines are found to be spare in groups of this many.
const GROUP: usize = 8;

/// One row of A or column of B, with FP4 and FP6 in the low bits of a byte each unless they are dense.
#[derive(Clone, Default)]
pub(super) struct Line {
    pub bytes: [u8; LINE_BYTES],
    /// Why it is undefined, if it is.
    pub cause: Option<Arc<BadRead>>,
}

/// An operand in one block's shared memory.
#[derive(Clone, Copy)]
pub(super) struct SharedMatrix {
    /// 0 for A, and 1 for B.
    pub index: usize,
    pub side: Side,
    pub descriptor: Descriptor,
    pub rank: usize,
    pub lines: usize,
    /// The step along K. Only the B of a sparse MMA has a second.
    pub step: usize,
}

impl SharedMatrix {
    /// The lines that one chunk spans.
    fn lines_per_chunk(&self) -> usize {
        if self.side.is_transposed { CHUNK / self.side.code_bytes } else { 1 }
    }

    /// The chunks along K that hold a line.
    fn depth(&self) -> usize {
        self.lines_per_chunk() * LINE_BYTES / CHUNK
    }

    /// The address of the chunk `along` of those that hold `line`.
    fn chunk(&self, line: usize, along: usize) -> u64 {
        let across = line / self.lines_per_chunk();
        let along = self.step * self.depth() + along;
        in_block(
            self.descriptor.chunk(self.side.is_transposed, across as u32, along as u32).into(),
            self.rank,
        )
    }
}

/// Puts `lines` in a tile, and returns those that are undefined. They get zeros, which are quick to multiply.
pub(super) fn fill<const N: usize>(tile: &mut OperandTile<N>, lines: &[Line], side: Side) -> Gaps {
    let mut gaps = Gaps::default();
    let negation = side.negation * (u32::MAX / (u32::MAX >> (32 - 8 * side.code_bytes)));
    // By chunk along K, and then by group of 8 lines.
    let Aligned(fragments) = &mut Aligned([[[0; LANES]; 2]; 2]);
    for (index, Line { bytes, cause }) in lines.iter().enumerate() {
        let negated =
            bytemuck::cast::<_, [[u32; 4]; 2]>(*bytes).map(|words| words.map(|word| word ^ negation));
        for (fragments, words) in fragments.iter_mut().zip(negated).filter(|_| cause.is_none()) {
            fragments[index / 8].as_chunks_mut().0[index % 8] = words;
        }
        gaps.merge(&Gaps { lanes: u16::from(cause.is_some()) << index, cause: cause.clone() });
    }
    let code = Type { bits: 8 * side.code_bytes as u32, ..Type::U32 };
    simd::widest!(simd => for ([first, second], by_k) in fragments.iter().zip(tile.by_k.chunks_mut(CHUNK / side.code_bytes)) {
        place(simd, [first, second], code, by_k);
    });
    gaps
}

impl Turn<'_, '_> {
    /// Why the group of lines from `first` on is not this MMA's to read, if another operation is writing it or once was.
    fn find_spare_lines(&mut self, mark: Mark, matrix: &SharedMatrix, first: usize) -> Option<Arc<BadRead>> {
        let key = (self.warp.pc, 3 * matrix.rank + matrix.index + matrix.step, first);
        if let Some(cause) = self.warp.tensor.spare_lines.get(&key) {
            return Some(cause.clone());
        }
        let bytes = &mut [0; CHUNK][..2 * matrix.side.stored_bits];
        let read = self.cluster.shared.read::<false>(
            &self.cluster.order,
            &mark.in_shared_memory(),
            matrix.chunk(first, 0),
            bytes,
        );
        // The real read reports a missing proxy fence.
        self.cluster.order.unfenced.take();
        let violation = read.err().filter(|own| own.kind == FaultKind::Race)?;
        let cause = Arc::new(BadRead { read: mark.stamp, violation: violation.into() });
        Some(self.warp.tensor.spare_lines.entry(key).or_insert(cause).clone())
    }

    /// Reads 16 lines at a time, if they are of whole bytes and plainly there. It may fail halfway.
    fn read_lines_together(&mut self, mark: Mark, matrix: &SharedMatrix, lines: &mut [Line]) -> bool {
        const BATCH: usize = LANES * CHUNK / LINE_BYTES;
        let Side { code_bytes, stored_bits, is_transposed, .. } = matrix.side;
        if stored_bits < 8 || lines.len() != matrix.lines || !self.warp.tensor.spare_lines.is_empty() {
            return false;
        }
        let span = matrix.lines_per_chunk();
        let depth = matrix.depth();
        let Aligned(chunks) = &mut Aligned([[0; CHUNK]; LANES]);
        for (first, lines) in (0..).step_by(BATCH).zip(lines.chunks_mut(BATCH)) {
            let is_read = simd::widest!(simd => {
                let across = (simd.lane_numbers() >> depth.ilog2()) + (first / span) as u32;
                let along = (simd.lane_numbers() & (depth as u32 - 1)) + (matrix.step * depth) as u32;
                let offsets = matrix.descriptor.chunk(is_transposed, across, along);
                let addresses = Aligned((offsets + in_block(0, matrix.rank) as u32).to_array());
                let spread = Spread::new(simd, &addresses.0, registers::span(0, lines.len() * LINE_BYTES / CHUNK));
                self.cluster.shared.gather(&self.cluster.order, &mark.in_shared_memory(), self.warp.rank, spread, chunks)
            });
            if !is_read {
                return false;
            }
            for (lines, chunks) in lines.chunks_mut(span).zip(chunks.chunks(depth)) {
                for (index, line) in lines.iter_mut().enumerate() {
                    line.bytes = match is_transposed {
                        true => from_fn(|at| {
                            chunks[at >> code_bytes.ilog2()][index * code_bytes + (at & (code_bytes - 1))]
                        }),
                        false => bytemuck::cast([chunks[0], chunks[1]]),
                    };
                }
            }
        }
        true
    }

    pub fn read_lines(&mut self, mark: Mark, matrix: &SharedMatrix) -> Checked<Vec<Line>> {
        let stored_bits = matrix.side.stored_bits;
        let span = matrix.lines_per_chunk();
        let mut lines = vec![Line::default(); matrix.lines.next_multiple_of(span)];
        if self.read_lines_together(mark, matrix, &mut lines) {
            return Ok(lines);
        }
        let mut spare = None;
        for (first, lines) in (0..).step_by(span).zip(lines.chunks_mut(span)) {
            // The first group is always the kernel's own.
            if first > 0 && first % GROUP == 0 {
                spare = self.find_spare_lines(mark, matrix, first);
            }
            let mut cause = spare.clone();
            for along in (0..matrix.depth()).filter(|_| spare.is_none()) {
                let mut stored = [0; CHUNK];
                let found = self.read_for_tensor_core(
                    mark,
                    matrix.chunk(first, along),
                    &mut stored[..2 * stored_bits],
                )?;
                cause = cause.or(found);
                let size = CHUNK / span;
                for (line, part) in lines.iter_mut().zip(unpacked(stored, stored_bits).chunks_exact(size)) {
                    line.bytes[along * size..][..size].copy_from_slice(part);
                }
            }
            lines.iter_mut().for_each(|line| line.cause.clone_from(&cause));
        }
        lines.truncate(matrix.lines);
        Ok(lines)
    }

    /// The 16 rows of A that lie in tensor memory from `first` on. FP4 that takes a byte lies in its middle there.
    pub fn read_resident_lines(&mut self, mark: Mark, first: Spot, side: Side) -> Checked<Vec<Line>> {
        let mut lines = vec![Line::default(); BAND];
        for index in 0..STEP_COLUMNS {
            let (words, gaps) = self.read_cell(mark, Spot { column: first.column + index, ..first })?;
            for (lane, (line, word)) in lines.iter_mut().zip(words).enumerate() {
                let codes = if side.stored_bits == 4 { word >> 2 } else { word };
                line.bytes[4 * index..][..4].copy_from_slice(&codes.to_le_bytes());
                if gaps.lanes >> lane & 1 == 1 && line.cause.is_none() {
                    line.cause.clone_from(&gaps.cause);
                }
            }
        }
        Ok(lines)
    }

    /// The scales of `N` lines from `first` on, and those that are undefined. Line `i` has its scales in lane `i % 32` of
    /// each quarter and in column `i / 32`. `quarter` is any spot in the quarter that multiplies them.
    pub fn read_scales<const N: usize>(
        &mut self,
        mark: Mark,
        quarter: Spot,
        first: usize,
        side: Side,
    ) -> Checked<([u32; N], Gaps)> {
        let spot = Spot {
            band: quarter.band & !1 | (first / BAND % 2),
            column: quarter.column + first / (2 * BAND),
            ..quarter
        };
        let (words, gaps) = self.read_cell(mark, spot)?;
        let lanes = gaps.lanes >> (first % BAND) & u16::MAX >> (BAND - N);
        Ok((
            std::array::from_fn(|line| words[first % BAND + line] >> (8 * side.scale_id)),
            Gaps { lanes, ..gaps },
        ))
    }
}
