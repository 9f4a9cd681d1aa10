//! Moving matrix fragments: `ldmatrix`, `stmatrix`, `movmatrix` and the loads and stores of `wmma`.

use std::array::from_fn;

use super::turn::Turn;
use crate::kernel::{Address, Fragment, Matrix, Semantics};
use crate::memory::Checked;
use crate::registers::{LANES, Mask, Slot, little_endian};

/// Rows of matrices start at multiples of this many bytes, or of a lane's fragment if that is smaller.
const ROW_ALIGNMENT: usize = 16;

/// Transposes an 8 by 8 tile of 16-bit elements.
#[inline(always)]
fn transpose(fragment: &[u32; LANES]) -> [u32; LANES] {
    let mut transposed = [0; LANES];
    for (pair, rows) in fragment.as_chunks::<8>().0.iter().enumerate() {
        for part in 0..4 {
            let upper = rows[part];
            let lower = rows[4 + part];
            transposed[8 * part + pair] = upper & 0xffff | lower << 16;
            transposed[8 * part + 4 + pair] = upper >> 16 | lower & 0xffff_0000;
        }
    }
    transposed
}

impl Turn<'_, '_> {
    /// Executes a matrix operation, for which all 32 lanes are present.
    pub fn matrix(&mut self, matrix: &Matrix) -> Checked {
        self.cluster.order.gather(self.warp.index);
        match matrix {
            &Matrix::Move { address, ref fragments, transposed, stores } => {
                self.move_matrices(address, fragments, transposed, stores)?
            }
            &Matrix::Transpose { result, source } => {
                let transposed = transpose(self.warp.registers.get(source));
                self.warp.registers.set(result, &transposed, Mask::MAX);
            }
            Matrix::Fragment(fragment) => match fragment.element.bytes() {
                1 => self.move_fragment::<1>(fragment)?,
                2 => self.move_fragment::<2>(fragment)?,
                4 => self.move_fragment::<4>(fragment)?,
                _ => self.move_fragment::<8>(fragment)?,
            },
            Matrix::MoveBytes(matrices) => self.move_byte_matrices(matrices)?,
            Matrix::MultiplyAdd { mma, a, b, sparsity: Some(sparsity), .. } => {
                self.multiply_sparse(mma, a, b, sparsity)?
            }
            Matrix::MultiplyAdd { mma, a, b, scales, .. } => {
                let scales = scales.as_ref().map(|scales| self.register_scales(scales)).transpose()?;
                self.multiply_add(mma, a, b, scales.as_ref())
            }
            Matrix::MultiplyPacked { mma, a, b, differs } => self.multiply_packed(mma, a, b, *differs),
            Matrix::Tensor(transfer) => self.transfer_tensor(transfer)?,
            &Matrix::TensorWait { for_stores } => self.wait_for_tensor(for_stores),
            Matrix::RelinquishAllocation => {
                self.cluster.tensor.memories[self.warp.rank].is_relinquished = true
            }
            Matrix::Wgmma(wgmma) => self.wgmma(wgmma)?,
            Matrix::WgmmaFence => self.warp.wgmma.fence(),
            Matrix::WgmmaCommit => self.commit_wgmma(),
            &Matrix::CopyTensorMap { destination, source } => self.copy_tensor_map(destination, source)?,
        }
        self.cluster.order.converge(self.warp.index);
        Ok(())
    }

    /// Lanes `8 * i` to `8 * i + 7` point at the rows of tile `i`.
    fn move_matrices(
        &mut self,
        address: Address,
        fragments: &[Slot],
        transposed: bool,
        stores: bool,
    ) -> Checked {
        let pointing = Mask::MAX >> (LANES - 8 * fragments.len());
        let targets =
            self.shared_targets(address, pointing, ROW_ALIGNMENT, if stores { "writes" } else { "reads" })?;
        let access = self.access(Semantics::default());
        let turned = |tile| if transposed { transpose(&tile) } else { tile };
        if stores {
            let tiles: [[u32; LANES]; 4] = from_fn(|index| {
                fragments.get(index).map_or([0; LANES], |&slot| turned(*self.warp.registers.get(slot)))
            });
            self.scatter::<16>(&targets, access, &bytemuck::cast(tiles))?;
            let has_undefined = !self.warp.undefined.is_empty();
            for (rows, &slot) in targets.addresses.chunks(8).zip(fragments).filter(|_| has_undefined) {
                // A lane holds two neighbouring elements of its row.
                let element = |row: usize, column: usize| {
                    let (row, column) = if transposed { (column, row) } else { (row, column) };
                    (rows[row] + 2 * column as u64, 2)
                };
                self.spoil_shared(slot, Mask::MAX, |lane| {
                    [0, 1].map(|half| element(lane / 4, lane % 4 * 2 + half))
                });
            }
            return Ok(());
        }
        let tiles: [[u32; LANES]; 4] = bytemuck::cast(self.gather::<16>(&targets, access)?);
        for (tile, &slot) in tiles.into_iter().zip(fragments) {
            self.warp.registers.set(slot, &turned(tile), Mask::MAX);
        }
        Ok(())
    }

    /// Moves a `wmma` fragment, an element of `SIZE` bytes at a time.
    fn move_fragment<const SIZE: usize>(&mut self, fragment: &Fragment) -> Checked {
        let verb = if fragment.stores { "writes" } else { "reads" };
        let alignment = ROW_ALIGNMENT.min(1 << (fragment.elements.len() * SIZE).ilog2());
        let mut targets = self.targets(fragment.address, Mask::MAX, alignment, verb)?;
        let starts = targets.addresses;
        let stride = self.warp.registers.get(fragment.stride)[0] as usize;
        let second_row = Address {
            offset: fragment.address.offset.wrapping_add((stride * SIZE) as i64),
            ..fragment.address
        };
        self.targets(second_row, Mask::MAX, alignment, verb)?;

        let access = self.access(Semantics::default());
        let mut elements = fragment.elements.iter().cycle();
        for &register in &fragment.registers {
            let mut words = if fragment.stores { self.warp.registers.read(register) } else { [0; LANES] };
            for (shift, [across, along]) in (0..register.element.bits).step_by(8 * SIZE).zip(&mut elements) {
                targets.addresses = from_fn(|lane| {
                    let across = across + lane / 4;
                    let along = along + lane % 4 * fragment.run;
                    let index = if fragment.groups_are_strided {
                        across * stride + along
                    } else {
                        along * stride + across
                    };
                    starts[lane].wrapping_add((index * SIZE) as u64)
                });
                if fragment.stores {
                    let data = words.map(|word| from_fn(|byte| (word >> shift >> (8 * byte)) as u8));
                    self.scatter::<SIZE>(&targets, access, &data)?;
                } else {
                    let data = self.gather::<SIZE>(&targets, access)?;
                    words
                        .iter_mut()
                        .zip(&data)
                        .for_each(|(word, bytes)| *word |= little_endian(bytes) << shift);
                }
            }
            if !fragment.stores {
                self.warp.registers.write(register, &words, Mask::MAX);
            }
        }
        Ok(())
    }
}
