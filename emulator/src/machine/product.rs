//! How a matrix product's factors and sums are spread over lanes.
//!
//! A register holds a tile of eight rows. Lane `4 * group + part` has a quarter of its row `group`.

use std::array::from_fn;

use super::warp::Turn;
use crate::kernel::Product;
use crate::numeric::{COLUMNS, Format, MAX_DEPTH, ROWS, Rounding, TensorCore, accumulate_integers};
use crate::registers::{LANES, Mask, Place, Registers, Slot};
use crate::simd;
use crate::syntax::Type;

/// Codes by depth, then by row of `a` or column of `b`. A narrow code may keep junk above it.
pub(super) type Tile<const N: usize> = [[u32; N]; MAX_DEPTH];

/// A factor of `N` rows or columns, or of only `height`, from its registers.
#[inline(always)]
pub(super) fn spread<const N: usize>(
    registers: &Registers,
    slots: &[Slot],
    element: Type,
    height: usize,
) -> Tile<N> {
    let (mut tile, run, halves) = ([[0; N]; MAX_DEPTH], 32 / element.bits as usize, height / 8);
    for (index, &slot) in slots.iter().enumerate() {
        let (words, first) = (registers.get(slot), 8 * (index % halves));
        for (offset, codes) in tile[4 * run * (index / halves)..][..4 * run].iter_mut().enumerate() {
            let (part, shift) = (offset / run % 4, (offset % run) as u32 * element.bits);
            for (group, code) in codes[first..][..8].iter_mut().enumerate() {
                *code = words[4 * group + part] >> shift;
            }
        }
    }
    tile
}

/// Each lane's sums as `f32` or `i32` codes: two columns of its row, then the same eight rows down.
#[inline(always)]
fn read_sums(registers: &Registers, slots: &[Slot], accumulator: Type) -> [[u32; LANES]; 4] {
    let widen = |code: u32| (Format::F16.decode(code.into()) as f32).to_bits();
    from_fn(|index| match accumulator.bits {
        16 => registers.get(slots[index / 2]).map(|pair| widen(pair >> (16 * (index % 2)))),
        _ => *registers.get(slots[index]),
    })
}

#[inline(always)]
fn write_sums(registers: &mut Registers, slots: &[Slot], accumulator: Type, sums: &[[u32; LANES]; 4]) {
    let half =
        |code: u32| Format::F16.encode(Format::F32.decode(code.into()).into(), Rounding::NearestEven) as u32;
    for (index, &slot) in slots.iter().enumerate() {
        let values = match accumulator.bits {
            16 => from_fn(|lane| half(sums[2 * index][lane]) | half(sums[2 * index + 1][lane]) << 16),
            _ => sums[index],
        };
        registers.set(slot, &values, Mask::MAX);
    }
}

impl Turn<'_, '_> {
    pub fn multiply_add(&mut self, product: &Product, a: &[Slot], b: &[Slot]) {
        let &Product { rows, columns, depth, inputs: [left, right], .. } = product;
        if product.accumulator == Type::F64 {
            return self.multiply_doubles(product, a, b);
        }
        let (registers, height) = (&self.warp.registers, rows.min(ROWS));
        let per_tile = depth * left.bits as usize / 128;
        let bands = a.chunks(per_tile * height / 8).take(rows / height);
        let tiles = b.chunks(per_tile).take(columns / COLUMNS);
        let bands: Vec<_> = bands.map(|slots| spread(registers, slots, left, height)).collect();
        let tiles: Vec<_> = tiles.map(|slots| spread(registers, slots, right, COLUMNS)).collect();
        self.multiply(product, &bands, &tiles, true, false);
    }

    /// Multiplies each band of rows by each tile of columns.
    pub fn multiply(
        &mut self,
        product: &Product,
        bands: &[Tile<ROWS>],
        tiles: &[Tile<COLUMNS>],
        accumulates: bool,
        is_wgmma: bool,
    ) {
        let &Product { rows, columns, depth, inputs, accumulator, saturates, .. } = product;
        let core = inputs[0].format().zip(inputs[1].format()).zip(accumulator.format());
        let core =
            core.map(|(formats, sum)| TensorCore::new(self.cluster.grid.card, formats.into(), sum, is_wgmma));
        let (registers, per_tile) = (&mut self.warp.registers, product.d.len() / bands.len() / tiles.len());
        let factors =
            bands.iter().flat_map(|band| tiles.iter().map(move |tile| (&band[..depth], &tile[..depth])));
        for ((a, b), (d, c)) in factors.zip(product.d.chunks(per_tile).zip(product.c.chunks(per_tile))) {
            simd::widest(
                #[inline(always)]
                || {
                    let mut sums = [[0; ROWS]; COLUMNS];
                    if accumulates {
                        // A band of eight rows repeats its sums, and then drops them.
                        let addends = read_sums(
                            registers,
                            &from_fn::<_, 4, _>(|index| c[index % per_tile]),
                            accumulator,
                        );
                        for (column, sums) in sums.iter_mut().enumerate() {
                            for (row, sum) in sums.iter_mut().enumerate() {
                                *sum = addends[row / 8 * 2 + column % 2][row % 8 * 4 + column / 2];
                            }
                        }
                    }
                    match core {
                        Some(core) => core.accumulate(a, b, &mut sums),
                        None => accumulate_integers(inputs.map(Type::is_signed), saturates, a, b, &mut sums),
                    }
                    let mut results = [[0; LANES]; 4];
                    for (index, results) in results.iter_mut().enumerate() {
                        for (lane, result) in results.iter_mut().enumerate() {
                            *result = sums[lane % 4 * 2 + index % 2][index / 2 * 8 + lane / 4];
                        }
                    }
                    write_sums(registers, d, accumulator, &results);
                },
            );
        }
        self.cluster.counters.tensor_core_flops += (2 * rows * columns * depth) as u64;
    }

    /// A chain of fused multiply-adds, in the order of the depth.
    fn multiply_doubles(&mut self, product: &Product, a: &[Slot], b: &[Slot]) {
        let place = |slot| Place { slot, element: Type::F64, wide: true, negated: false };
        let registers = &mut self.warp.registers;
        let [a, b, c] = [a, b, &product.c].map(|slots| {
            Vec::from_iter(slots.iter().map(|&slot| registers.read(place(slot)).map(f64::from_bits)))
        });
        for (index, &slot) in product.d.iter().enumerate() {
            let sum = |lane: usize| {
                let column = lane % 4 * 2 + index % 2;
                (0..product.depth).fold(c[index][lane], |sum, k| {
                    let left = a[k / 4 * (product.rows / 8) + index / 2][lane / 4 * 4 + k % 4];
                    left.mul_add(b[k / 4][4 * column + k % 4], sum)
                })
            };
            registers.write(place(slot), &from_fn(|lane| sum(lane).to_bits()), Mask::MAX);
        }
        self.cluster.counters.tensor_core_flops +=
            (2 * product.rows * product.columns * product.depth) as u64;
    }
}
