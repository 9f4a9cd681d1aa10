//! `tcgen05.mma`. In a pair, each block has its own rows of A and D, and half of the columns of B.

use super::tensor_access::Spot;
use super::tensor_operands::{LINE_BYTES, Line, SharedMatrix, fill};
use super::tensor_shape::{Element, Shape, Side, Strip};
use super::tensor_sparsity::Positions;
use super::turn::Turn;
use crate::kernel::{MmaKind, TensorMma, TensorOperand};
use crate::memory::tensor::{BAND, BANDS, Gaps, Mark, POISON};
use crate::memory::{Checked, violation};
use crate::numeric::{
    Accumulators, COLUMNS, Format, MmaOperands, Multiplier, OperandTile, ROWS, Rounding, Scales,
};
use crate::registers::Place;
use crate::{Card, FaultKind, simd};

/// The bits of a scale's address that CUTLASS uses to carry its id.
const SCALE_ID_LANES: usize = 0xc000;

/// One thread's MMA.
struct Job<'j> {
    mma: &'j TensorMma,
    shape: Shape,
    mark: Mark,
    multiplier: Multiplier,
    /// The codes of a line.
    k: usize,
    accumulates: bool,
    /// The first columns of D, and of the scales of A and B.
    d_column: usize,
    scale_columns: [usize; 2],
    /// The first column of the metadata that a sparse A uses.
    metadata_column: Option<usize>,
}

/// A prepared tile of `N` rows or columns.
struct Prepared<const N: usize> {
    scales: Option<Scales<N>>,
    gaps: Gaps,
    /// Only for a sparse A.
    positions: Option<Box<Positions>>,
}

fn multiplier(card: Card, kind: MmaKind, shape: &Shape) -> Multiplier {
    let elements = shape.sides.map(|side| side.element);
    match (elements, shape.accumulator) {
        _ if kind == MmaKind::F4 => Multiplier::Fp4,
        ([Element::Float(a), Element::Float(b)], Some(accumulator)) => {
            Multiplier::native(card, [a, b], accumulator)
        }
        _ => Multiplier::Integers {
            signed: elements.map(|element| element == Element::Integer { is_signed: true }),
            saturates: shape.saturates,
        },
    }
}

impl Job<'_> {
    /// A word of D as an addend.
    fn addend(&self, word: u32) -> u32 {
        let shift = self.mma.addend_shift;
        match self.shape.accumulator {
            Some(format) if format == Format::F16 || shift > 0 => {
                ((format.decode(word.into()) / f64::from(1u32 << shift)) as f32).to_bits()
            }
            _ => word,
        }
    }

    fn word(&self, sum: u32) -> u32 {
        match self.shape.accumulator {
            Some(Format::F16) => {
                Format::F16.encode(Format::F32.decode(sum.into()).into(), Rounding::NearestEven) as u32
            }
            _ => sum,
        }
    }
}

impl Turn<'_, '_> {
    pub fn tensor_mma(&mut self, mma: &TensorMma, lane: usize) -> Checked {
        let ranks = self.tensor_ranks(lane)?;
        let bits = self.warp.registers.get(mma.instruction)[lane];
        let shape = Shape::read(mma, bits, ranks.len()).or_else(|rule| {
            violation(FaultKind::Trap, lane, format!("the instruction descriptor {bits:#010x} needs {rule}"))
        })?;
        let (d_lane, d_column) = self.tensor_address(mma.d, lane);
        let misplaced =
            |what: &str, start: usize| format!("{what} cannot start at lane {start} of tensor memory");
        let Some(strips) = shape.strips(d_lane) else {
            return violation(FaultKind::Misaligned, lane, misplaced("D", d_lane));
        };
        if let TensorOperand::Resident(address) = mma.a
            && let (a_lane, _) = self.tensor_address(address, lane)
            && a_lane != d_lane
        {
            return violation(FaultKind::Misaligned, lane, misplaced("A", a_lane));
        }
        let scale_starts = mma
            .scales
            .map_or([(0, 0); 2], |(addresses, _)| addresses.map(|own| self.tensor_address(own, lane)));
        if let Some(&(start, _)) = scale_starts.iter().find(|(start, _)| start & !SCALE_ID_LANES != 0) {
            return violation(FaultKind::Misaligned, lane, misplaced("scales", start));
        }
        let metadata_start = mma.metadata.map(|address| self.tensor_address(address, lane));
        if let Some((start, column)) = metadata_start {
            if start != d_lane {
                return violation(FaultKind::Misaligned, lane, misplaced("the metadata", start));
            }
            if let Some(what) = self.unknown_sparse_form(mma, &shape, column, lane)? {
                return self.cluster.give_up(self.warp.pc, &format!("the emulator lacks {what}"));
            }
        }
        let job = Job {
            mma,
            mark: self.issue(lane),
            multiplier: multiplier(self.cluster.grid.card, mma.kind, &shape),
            k: LINE_BYTES / shape.sides[0].code_bytes,
            accumulates: self.warp.registers.mask(mma.accumulates) >> lane & 1 == 1,
            d_column,
            scale_columns: scale_starts.map(|(_, column)| column),
            metadata_column: metadata_start.map(|(_, column)| column + shape.selector),
            shape,
        };
        ranks.clone().for_each(|rank| self.use_block(job.mark, rank));

        let mut operands = std::mem::take(&mut self.cluster.operands);
        // The tiles of B's second step along K follow those of its first.
        let steps = 1 + usize::from(mma.metadata.is_some());
        operands.fit(ROWS, steps * job.shape.columns);
        let mut column_gaps = vec![Gaps::default(); job.shape.columns / COLUMNS];
        for (step, tiles) in (0..steps).zip(operands.b_tiles.chunks_mut(column_gaps.len())) {
            let columns = self.read_b(&job, ranks.clone(), step)?;
            for ((lines, tile), gaps) in columns.chunks(COLUMNS).zip(tiles).zip(&mut column_gaps) {
                gaps.merge(&fill(tile, lines, job.shape.sides[1]));
            }
        }
        for rank in ranks.clone() {
            self.multiply_block(&job, rank, &strips, &column_gaps, &mut operands)?;
        }
        self.cluster.operands = operands;
        let depth = steps * if mma.kind == MmaKind::F4 { 2 * job.k } else { job.k };
        self.cluster.counters.tensor_core_flops +=
            (2 * ranks.len() * job.shape.rows * job.shape.columns * depth) as u64;
        match mma.a {
            TensorOperand::Resident(address) if mma.shifts_a => self.shift_rows(job.mark, address),
            _ => Ok(()),
        }
    }

    /// What no source describes of a sparse MMA whose metadata starts at `column`, if anything.
    fn unknown_sparse_form(
        &self,
        mma: &TensorMma,
        shape: &Shape,
        column: usize,
        lane: usize,
    ) -> Checked<Option<&'static str>> {
        let swizzle = self.tensor_descriptor(mma.b, lane)?.swizzle;
        Ok([
            (column % 2 == 1, "sparse metadata that starts at an odd column"),
            (shape.selector > 1, "the sparsity selectors 2 and 3"),
            (mma.shifts_a && shape.rows < 128, "`.ashift` of a sparse A with fewer than 128 rows in a block"),
            (
                swizzle.width == LINE_BYTES as u64 && !shape.sides[1].is_transposed,
                "a sparse MMA whose B is K-major with the swizzle of 32 bytes",
            ),
        ]
        .into_iter()
        .find_map(|(holds, what)| holds.then_some(what)))
    }

    fn shared_matrix(
        &self,
        job: &Job,
        index: usize,
        operand: Place,
        rank: usize,
        lines: usize,
    ) -> Checked<SharedMatrix> {
        let lane = job.mark.stamp.lane();
        let descriptor = self.tensor_descriptor(operand, lane)?;
        let side @ Side { is_transposed, code_bytes, .. } = job.shape.sides[index];
        if descriptor.swizzle.has_wide_atoms() != (is_transposed && code_bytes == 4) {
            let detail = "transposed tf32 needs the swizzle of 32-byte atoms, and nothing else may have it";
            return violation(FaultKind::Trap, lane, detail.into());
        }
        Ok(SharedMatrix { index, side, descriptor, rank, lines, step: 0 })
    }

    /// All N columns, in one `step` along K.
    fn read_b(&mut self, job: &Job, ranks: std::ops::Range<usize>, step: usize) -> Checked<Vec<Line>> {
        let mask = job.mma.zero_columns.map(|mask| self.warp.registers.read(mask)[job.mark.stamp.lane()]);
        let sources = mask.map(|mask| {
            Vec::from_iter((0..job.shape.columns).map(|column| job.shape.source_of(mask, column)))
        });
        let count = sources
            .as_ref()
            .map_or(job.shape.columns, |own| own.iter().flatten().max().map_or(0, |last| last + 1));
        let mut lines = Vec::new();
        for rank in ranks.clone() {
            let matrix = self.shared_matrix(job, 1, job.mma.b, rank, count / ranks.len())?;
            lines.extend(self.read_lines(job.mark, &SharedMatrix { step, ..matrix })?);
        }
        Ok(match sources {
            Some(sources) => sources
                .iter()
                .map(|source| source.map_or_else(Line::default, |index| lines[index].clone()))
                .collect(),
            None => lines,
        })
    }

    /// Prepares a filled tile of A (`index` 0) or of B, whose scales are those of the lines from `first` on.
    fn prepare_tile<const N: usize>(
        &mut self,
        job: &Job,
        index: usize,
        (quarter, first): (Spot, usize),
        tile: &mut OperandTile<N>,
        mut gaps: Gaps,
    ) -> Checked<Prepared<N>> {
        let mut scales = None;
        if let Some((_, count)) = job.mma.scales {
            let quarter = Spot { column: job.scale_columns[index], ..quarter };
            let (words, missing) = self.read_scales(job.mark, quarter, first, job.shape.sides[index])?;
            gaps.merge(&missing);
            scales = Some(Scales { format: job.shape.scale_format, count, words });
        }
        let mut positions = None;
        if let (0, Some(column)) = (index, job.metadata_column) {
            let first = Spot { column, ..quarter };
            positions = Some(self.read_positions(job.mark, first, job.shape.sides[0], &mut gaps)?.into());
        }
        simd::widest!(job.multiplier.prepare(index, tile, job.k, scales.as_ref()));
        Ok(Prepared { scales, gaps, positions })
    }

    fn multiply_block(
        &mut self,
        job: &Job,
        rank: usize,
        strips: &[Strip],
        column_gaps: &[Gaps],
        operands: &mut MmaOperands,
    ) -> Checked {
        let lane = job.mark.stamp.lane();
        let side = job.shape.sides[0];
        let shared_rows = match job.mma.a {
            TensorOperand::Descriptor(operand) => {
                let matrix = self.shared_matrix(job, 0, operand, rank, job.shape.rows)?;
                self.read_lines(job.mark, &matrix)?
            }
            TensorOperand::Resident(_) => Vec::new(),
        };
        let tiles = job.shape.columns / job.shape.parts / COLUMNS;
        let mut columns = Vec::new();
        for (number, strip) in strips.iter().enumerate() {
            let first = Spot { rank, band: strip.band, column: job.d_column };
            let a = &mut operands.a_tiles[0];
            let row_gaps = match job.mma.a {
                TensorOperand::Descriptor(_) => fill(a, &shared_rows[strip.first_row..][..ROWS], side),
                TensorOperand::Resident(address) => {
                    let spot = Spot { column: self.tensor_address(address, lane).1, ..first };
                    fill(a, &self.read_resident_lines(job.mark, spot, side)?, side)
                }
            };
            let rows = self.prepare_tile(job, 0, (first, strip.first_row), a, row_gaps)?;
            let first_tile = strip.first_column / COLUMNS;
            let b_tiles = &mut operands.b_tiles[first_tile..][..tiles];
            // Each quarter of the lanes has its own copy of B's scales.
            if strip.first_row == 0 || job.mma.scales.is_some() && number % 2 == 0 {
                columns.clear();
                for (index, (tile, gaps)) in b_tiles.iter_mut().zip(&column_gaps[first_tile..]).enumerate() {
                    columns.push(self.prepare_tile(job, 1, (first, index * COLUMNS), tile, gaps.clone())?);
                }
            }
            let bit =
                rank % job.mma.disabled_lanes.len().div_ceil(4).max(1) * BANDS * BAND + strip.band * BAND;
            let disabled = job
                .mma
                .disabled_lanes
                .get(bit / 32)
                .map_or(0, |&slot| self.warp.registers.get(slot)[lane] >> (bit % 32));
            for (index, prepared) in columns.iter().enumerate() {
                let second = if rows.positions.is_some() { column_gaps.len() } else { 0 };
                let b = [0, second].map(|offset| &operands.b_tiles[offset + first_tile + index]);
                let spot = Spot { column: first.column + index * COLUMNS, ..first };
                self.multiply_tile(
                    job,
                    spot,
                    !disabled as u16,
                    (&operands.a_tiles[0], &rows),
                    (b, prepared),
                )?;
            }
        }
        Ok(())
    }

    /// Updates the `lanes` of eight cells from `first` on. `b` has both steps along K of a sparse MMA, or else its only one twice.
    fn multiply_tile(
        &mut self,
        job: &Job,
        first: Spot,
        lanes: u16,
        (a, rows): (&OperandTile<ROWS>, &Prepared<ROWS>),
        (b, columns): ([&OperandTile<COLUMNS>; 2], &Prepared<COLUMNS>),
    ) -> Checked {
        if lanes == 0 {
            return Ok(());
        }
        let spot = |index: usize| Spot { column: first.column + index, ..first };
        let mut acc = Accumulators::default();
        let mut gaps: [Gaps; COLUMNS] = std::array::from_fn(|index| match columns.gaps.lanes >> index & 1 {
            0 => rows.gaps.clone(),
            _ => Gaps { lanes: u16::MAX, ..columns.gaps.clone() },
        });
        for index in (0..COLUMNS).filter(|_| job.accumulates) {
            let (words, missing) = self.read_cell(job.mark, spot(index))?;
            gaps[index].merge(&missing);
            acc[index] =
                std::array::from_fn(
                    |row| if missing.lanes >> row & 1 == 1 { 0 } else { job.addend(words[row]) },
                );
        }
        if gaps.iter().any(|own| own.lanes != u16::MAX) {
            let scales = rows.scales.as_ref().zip(columns.scales.as_ref());
            match &rows.positions {
                Some(positions) => {
                    job.multiplier.accumulate_sparse((a, positions), b, job.k, scales, &mut acc)
                }
                None => {
                    simd::widest!(simd => job.multiplier.accumulate(simd, a, b[0], job.k, scales, &mut acc))
                }
            }
        }
        for (index, (sums, gaps)) in acc.iter().zip(gaps).enumerate() {
            let words =
                std::array::from_fn(
                    |row| if gaps.lanes >> row & 1 == 1 { POISON } else { job.word(sums[row]) },
                );
            self.write_cell(job.mark, spot(index), lanes, &words, gaps)?;
        }
        Ok(())
    }
}
