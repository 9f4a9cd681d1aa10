//! How a matrix product's factors and sums are spread over lanes.
//!
//! A register holds a tile of eight rows. Lane `4 * group + part` has a quarter of its row `group`.

use std::array::from_fn;

use super::warp::Turn;
use crate::kernel::Product;
use crate::numeric::{COLUMNS, Codes, Format, ROWS, Rounding, TensorCore, accumulate_integers};
use crate::registers::{LANES, Mask, Place, Registers, Slot};
use crate::simd;
use crate::syntax::Type;

/// The factors of the current product. They are kept, since clearing new ones would cost as much as using them.
#[derive(Default)]
pub(super) struct Factors {
    pub bands: Vec<Codes<ROWS>>,
    pub tiles: Vec<Codes<COLUMNS>>,
}

impl Factors {
    /// Makes room for the factors of `product`.
    pub fn fit(&mut self, product: &Product) {
        self.bands.resize_with(self.bands.len().max(product.rows.div_ceil(ROWS)), Codes::default);
        self.tiles.resize_with(self.tiles.len().max(product.columns / COLUMNS), Codes::default);
    }
}

/// Puts 16 bytes of each of eight lines in `by_depth`, from the line `first` on.
#[inline(always)]
pub(super) fn place_words<const N: usize>(
    lines: &[[u32; 4]; 8],
    element: Type,
    by_depth: &mut [[u32; N]],
    first: usize,
) {
    let mut parts = [[0; 8]; 4];
    for (line, words) in lines.iter().enumerate() {
        for (part, &word) in parts.iter_mut().zip(words) {
            part[line] = word;
        }
    }
    let mut k = 0;
    for words in &parts {
        let mut shift = 0;
        while shift < 32 {
            let mut codes = *words;
            for code in &mut codes {
                *code >>= shift;
            }
            by_depth[k][first..][..8].copy_from_slice(&codes);
            (k, shift) = (k + 1, shift + element.bits);
        }
    }
}

/// Fills a factor of `N` rows or columns, or of only `height`, from its registers.
pub(super) fn spread<const N: usize>(
    registers: &Registers,
    slots: &[Slot],
    element: Type,
    height: usize,
    codes: &mut Codes<N>,
) {
    let run = 32 / element.bits as usize;
    let halves = height / 8;
    simd::widest(
        #[inline(always)]
        || {
            for (index, &slot) in slots.iter().enumerate() {
                // There are one or two halves.
                let words = registers.get(slot);
                let first = 8 * (index & (halves - 1));
                let along = index >> (halves - 1);
                place_words(
                    bytemuck::cast_ref(words),
                    element,
                    &mut codes.by_depth[4 * run * along..],
                    first,
                );
            }
        },
    );
}

/// Each lane's sums as `f32` or `i32` codes: two columns of its row, then the same eight rows down.
#[inline(always)]
fn read_sums(registers: &Registers, slots: &[Slot], accumulator: Type) -> [[u32; LANES]; 4] {
    let widen = |code: u32| (Format::F16.decode(code.into()) as f32).to_bits();
    // A band of eight rows repeats its sums, and then drops them.
    let mut sums = [[0; LANES]; 4];
    let wrap = slots.len() - 1;
    for (index, sums) in sums.iter_mut().enumerate() {
        *sums = match accumulator.bits {
            16 => registers.get(slots[(index / 2) & wrap]).map(|pair| widen(pair >> (16 * (index % 2)))),
            _ => *registers.get(slots[index & wrap]),
        };
    }
    sums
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
        let registers = &self.warp.registers;
        let height = rows.min(ROWS);
        let per_tile = depth * left.bits as usize / 128;
        let factors = &mut self.cluster.factors;
        factors.fit(product);
        for (slots, band) in a.chunks(per_tile * height / 8).take(rows / height).zip(&mut factors.bands) {
            spread(registers, slots, left, height, band);
        }
        for (slots, tile) in b.chunks(per_tile).take(columns / COLUMNS).zip(&mut factors.tiles) {
            spread(registers, slots, right, COLUMNS, tile);
        }
        self.multiply(product, true, false);
    }

    /// Multiplies each band of rows of the cluster's [`Factors`] by each tile of columns.
    pub fn multiply(&mut self, product: &Product, accumulates: bool, is_wgmma: bool) {
        let &Product { rows, columns, depth, inputs, accumulator, saturates, .. } = product;
        let core = inputs[0].format().zip(inputs[1].format()).zip(accumulator.format());
        let core =
            core.map(|(formats, sum)| TensorCore::new(self.cluster.grid.card, formats.into(), sum, is_wgmma));
        let Factors { bands, tiles } = &mut self.cluster.factors;
        let bands = &mut bands[..rows.div_ceil(ROWS)];
        let tiles = &mut tiles[..columns / COLUMNS];
        let registers = &mut self.warp.registers;
        let per_tile = product.d.len() / (bands.len() * tiles.len());
        if let Some(core) = core {
            simd::widest(
                #[inline(always)]
                || {
                    for band in &mut *bands {
                        core.prepare(0, band, depth);
                    }
                    for tile in &mut *tiles {
                        core.prepare(1, tile, depth);
                    }
                },
            );
        }
        let factors = bands.iter().flat_map(|band| tiles.iter().map(move |tile| (band, tile)));
        for ((a, b), (d, c)) in factors.zip(product.d.chunks(per_tile).zip(product.c.chunks(per_tile))) {
            simd::widest(
                #[inline(always)]
                || {
                    let mut sums = [[0; ROWS]; COLUMNS];
                    if accumulates {
                        let addends = read_sums(registers, c, accumulator);
                        for (column, sums) in sums.iter_mut().enumerate() {
                            for (row, sum) in sums.iter_mut().enumerate() {
                                *sum = addends[row / 8 * 2 + column % 2][row % 8 * 4 + column / 2];
                            }
                        }
                    }
                    match core {
                        Some(core) => core.accumulate(a, b, depth, &mut sums),
                        None => {
                            let a = &a.by_depth[..depth];
                            let b = &b.by_depth[..depth];
                            accumulate_integers(inputs.map(Type::is_signed), saturates, a, b, &mut sums);
                        }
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
