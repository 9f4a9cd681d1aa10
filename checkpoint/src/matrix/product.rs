//! `y = x Wᵀ` in float64, without expanding `W`.
//!
//! A thread takes a band of `W`'s rows. It decodes one tile of 6 rows by 512 columns (24 KB, so it stays in L1),
//! multiplies it with up to 128 rows of `x` (512 KB, in L2), and moves on. A product's summation order depends on the
//! instruction set alone, so a row's result is the same in any batch and on any number of threads.

use bytemuck::cast_slice;
use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;

use super::Matrix;

const TILE_ROWS: usize = 6;
const TILE_COLUMNS: usize = 512;
/// The rows of `x` that one decoding of a tile serves.
const BATCH: usize = 128;
/// The tiles of a band, which share each fetch of `x` from beyond L2.
const BAND_TILES: usize = 16;
/// An `x` of this many values stays in L2 whole, so bands can be thin and `W` is read in file order.
const RESIDENT_VALUES: usize = 1 << 16;

/// A tile's width of one row. The spare cache line keeps rows from sharing L1 sets.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Run([f64; TILE_COLUMNS + 8]);

impl Run {
    const ZERO: Self = Self([0.0; _]);
}

/// `x` is `[inputs, columns]`, and the result `[inputs, rows]`.
pub(super) fn multiply(matrix: &Matrix, x: &[f64]) -> Vec<f64> {
    let mut y = vec![0.0; x.len() / matrix.columns.max(1) * matrix.rows];
    if y.is_empty() {
        return y;
    }
    let height = TILE_ROWS * if x.len() <= RESIDENT_VALUES { 1 } else { BAND_TILES };
    for (x, y) in x.chunks(BATCH * matrix.columns).zip(y.chunks_mut(BATCH * matrix.rows)) {
        let inputs = x.len() / matrix.columns;
        let runs = cut_into_runs(x, matrix.columns);
        let mut transposed = vec![0.0; matrix.rows.next_multiple_of(TILE_ROWS) * inputs];
        transposed.par_chunks_mut(height * inputs).enumerate().for_each_init(
            || Box::new([Run::ZERO; TILE_ROWS]),
            |tile, (band, sums)| {
                let sums = sums.as_chunks_mut().0;
                Arch::new().dispatch(Band {
                    matrix,
                    first_row: band * height,
                    runs: &runs,
                    inputs,
                    tile,
                    sums,
                });
            },
        );
        for (tile, sums) in transposed.as_chunks::<TILE_ROWS>().0.chunks(inputs).enumerate() {
            for (y, sums) in y.chunks_mut(matrix.rows).zip(sums) {
                y[tile * TILE_ROWS..].iter_mut().zip(sums).for_each(|(y, sum)| *y = *sum);
            }
        }
    }
    y
}

/// `[column tile][input]`, padded with zeros.
fn cut_into_runs(x: &[f64], columns: usize) -> Vec<Run> {
    let inputs = x.len() / columns;
    let mut runs = vec![Run::ZERO; columns.div_ceil(TILE_COLUMNS) * inputs];
    for (input, row) in x.chunks(columns).enumerate() {
        for (tile, values) in row.chunks(TILE_COLUMNS).enumerate() {
            runs[tile * inputs + input].0[..values.len()].copy_from_slice(values);
        }
    }
    runs
}

struct Band<'a> {
    matrix: &'a Matrix,
    first_row: usize,
    runs: &'a [Run],
    inputs: usize,
    tile: &'a mut [Run; TILE_ROWS],
    /// `[row tile][input]`. Rows past the matrix's last get values that nobody reads.
    sums: &'a mut [[f64; TILE_ROWS]],
}

impl WithSimd for Band<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { matrix, first_row, runs, inputs, tile, sums } = self;
        for (column_tile, x) in runs.chunks(inputs).enumerate() {
            let first_column = column_tile * TILE_COLUMNS;
            let width = TILE_COLUMNS.min(matrix.columns - first_column);
            let vectors = width.div_ceil(S::F64_LANES);
            for (row_tile, sums) in sums.chunks_mut(inputs).enumerate() {
                for (row, run) in (first_row + row_tile * TILE_ROWS..matrix.rows).zip(tile.iter_mut()) {
                    let (decoded, padding) = run.0[..vectors * S::F64_LANES].split_at_mut(width);
                    matrix.decode(row, first_column, decoded);
                    padding.fill(0.0);
                }
                // 6 by 4 sums take 24 of 32 registers, and 6 by 2 take 12 of 16.
                let mut done = 0;
                if S::REGISTER_COUNT >= 32 {
                    done += accumulate::<S, 4>(simd, tile, x, vectors, sums);
                }
                done += accumulate::<S, 2>(simd, tile, &x[done..], vectors, &mut sums[done..]);
                accumulate::<S, 1>(simd, tile, &x[done..], vectors, &mut sums[done..]);
            }
        }
    }
}

/// Adds the tile's products with `x` to `sums`, `N` inputs at a time. Returns how many inputs that covered.
#[inline(always)]
fn accumulate<S: Simd, const N: usize>(
    simd: S,
    tile: &[Run; TILE_ROWS],
    x: &[Run],
    vectors: usize,
    sums: &mut [[f64; TILE_ROWS]],
) -> usize {
    let weights = as_vectors::<S, TILE_ROWS>(tile, vectors);
    for (x, sums) in x.as_chunks::<N>().0.iter().zip(sums.as_chunks_mut::<N>().0) {
        let x = as_vectors::<S, N>(x, vectors);
        let mut lanes = [[simd.splat_f64s(0.0); TILE_ROWS]; N];
        for vector in 0..vectors {
            for row in 0..TILE_ROWS {
                for input in 0..N {
                    lanes[input][row] =
                        simd.mul_add_e_f64s(weights[row][vector], x[input][vector], lanes[input][row]);
                }
            }
        }
        for (sums, lanes) in sums.iter_mut().zip(lanes) {
            for (sum, lanes) in sums.iter_mut().zip(lanes) {
                *sum += simd.reduce_sum_f64s(lanes);
            }
        }
    }
    x.len() / N * N
}

#[inline(always)]
fn as_vectors<S: Simd, const N: usize>(runs: &[Run; N], vectors: usize) -> [&[S::f64s]; N] {
    let mut slices = [&[][..]; N];
    for (slice, run) in slices.iter_mut().zip(runs) {
        *slice = &cast_slice(&run.0)[..vectors];
    }
    slices
}
