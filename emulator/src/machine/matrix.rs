//! Matrix fragments: how `ldmatrix`, `movmatrix` and `mma` spread tiles over lanes.
//!
//! In every fragment, lane `4 * group + part` holds a piece of row `group` of a tile of eight rows.

use std::array::from_fn;

use super::warp::Turn;
use crate::FaultKind;
use crate::kernel::{Address, Matrix};
use crate::memory::{Checked, Manner, violation};
use crate::numeric::{COLUMNS, Format, MAX_DEPTH, ROWS, Rounding, TensorCore};
use crate::registers::{LANES, Mask, Registers, Slot, members};
use crate::syntax::Space;

/// Transposes an 8 by 8 tile of 16-bit elements.
fn transpose(fragment: &[u32; LANES]) -> [u32; LANES] {
    let element = |row: usize, column: usize| fragment[4 * row + column / 2] >> (16 * (column % 2)) & 0xffff;
    from_fn(|lane| element(2 * (lane % 4), lane / 4) | element(2 * (lane % 4) + 1, lane / 4) << 16)
}

/// Stores a fragment of a factor as `tile[k][first_row + group]`. A 16-bit code may keep junk above it.
#[inline(always)]
fn spread<const N: usize>(fragment: &[u32; LANES], input: Format, tile: &mut [[u32; N]], first_row: usize) {
    for (group, parts) in fragment.as_chunks::<4>().0.iter().enumerate() {
        for (part, &word) in parts.iter().enumerate() {
            if input == Format::TF32 {
                tile[part][first_row + group] = word;
            } else {
                tile[2 * part][first_row + group] = word;
                tile[2 * part + 1][first_row + group] = word >> 16;
            }
        }
    }
}

/// Each lane's sums as four `f32` codes: two columns of its row, then the same eight rows down.
fn read_sums(registers: &Registers, slots: &[Slot], accumulator: Format) -> [[u32; LANES]; 4] {
    from_fn(|index| match accumulator {
        Format::F16 => (registers.get(slots[index / 2]))
            .map(|pair| (Format::F16.decode((pair >> (16 * (index % 2))).into()) as f32).to_bits()),
        _ => *registers.get(slots[index]),
    })
}

fn write_sums(registers: &mut Registers, slots: &[Slot], accumulator: Format, sums: &[[u32; LANES]; 4]) {
    let half =
        |code: u32| Format::F16.encode(Format::F32.decode(code.into()).into(), Rounding::NearestEven) as u32;
    for (index, &slot) in slots.iter().enumerate() {
        let values = match accumulator {
            Format::F16 => {
                from_fn(|lane| half(sums[2 * index][lane]) | half(sums[2 * index + 1][lane]) << 16)
            }
            _ => sums[index],
        };
        registers.set(slot, &values, Mask::MAX);
    }
}

impl Turn<'_, '_> {
    /// Executes a matrix operation, for which all 32 lanes are present.
    pub fn matrix(&mut self, matrix: &Matrix) -> Checked {
        match *matrix {
            Matrix::Load { address, ref fragments, transposed } => {
                self.load_matrices(address, fragments, transposed)?
            }
            Matrix::Transpose { result, source } => {
                let transposed = transpose(self.warp.registers.get(source));
                self.warp.registers.set(result, &transposed, Mask::MAX);
            }
            Matrix::MultiplyAdd { input, accumulator, ref d, ref a, ref b, ref c } => {
                self.multiply_add(input, accumulator, [d, a, b, c]);
            }
        }
        self.block.order.converge(self.warp.index);
        Ok(())
    }

    /// Lanes `8 * i` to `8 * i + 7` point at the rows of tile `i`.
    fn load_matrices(&mut self, address: Address, fragments: &[Slot], transposed: bool) -> Checked {
        let pointing = Mask::MAX >> (LANES - 8 * fragments.len());
        let targets = self.targets(address, pointing, 16, "reads")?;
        if let Some(lane) = members(pointing & !targets.lanes_in(Space::Shared)).next() {
            return violation(FaultKind::OutOfBounds, lane, "points outside shared memory".into());
        }
        let rows = self.gather::<16>(&targets, Manner::Plain)?;
        for (tile, &slot) in rows.as_chunks::<8>().0.iter().zip(fragments) {
            let words = tile.as_flattened().as_chunks().0;
            let fragment = from_fn(|lane| u32::from_le_bytes(words[lane]));
            self.warp.registers.set(
                slot,
                &if transposed { transpose(&fragment) } else { fragment },
                Mask::MAX,
            );
        }
        Ok(())
    }

    fn multiply_add(&mut self, input: Format, accumulator: Format, [d, a, b, c]: [&[Slot]; 4]) {
        let registers = &mut self.warp.registers;
        let span = if input == Format::TF32 { 4 } else { 8 };
        let depth = span * b.len();
        let (mut left, mut right) = ([[0; ROWS]; MAX_DEPTH], [[0; COLUMNS]; MAX_DEPTH]);
        for (index, &slot) in a.iter().enumerate() {
            spread(registers.get(slot), input, &mut left[span * (index / 2)..][..span], 8 * (index % 2));
        }
        for (index, &slot) in b.iter().enumerate() {
            spread(registers.get(slot), input, &mut right[span * index..][..span], 0);
        }

        let addends = read_sums(registers, c, accumulator);
        let mut sums =
            from_fn(|column| from_fn(|row| addends[row / 8 * 2 + column % 2][row % 8 * 4 + column / 2]));
        TensorCore::new(self.block.grid.card, input, accumulator).accumulate(
            &left[..depth],
            &right[..depth],
            &mut sums,
        );
        let results =
            from_fn(|index| from_fn(|lane| sums[lane % 4 * 2 + index % 2][index / 2 * 8 + lane / 4]));
        write_sums(registers, d, accumulator, &results);
        self.block.counters.tensor_core_flops += (2 * ROWS * COLUMNS * depth) as u64;
    }
}
