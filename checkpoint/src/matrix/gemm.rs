//! The GEMM `y = x Wᵀ` in float64, which dequantises `W` a tile at a time.
//!
//! Each thread takes a panel of `W`'s rows. It dequantises a tile of N = 6 by K = 512 (24 KB, so it stays in L1) and
//! multiplies it with up to M = 128 rows of `x` (512 KB, in L2). The order of accumulation depends only on the
//! instruction set, so the result is batch-invariant and the same on any number of threads.

use bytemuck::cast_slice;
use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;

use super::Matrix;

const TILE_N: usize = 6;
const TILE_K: usize = 512;
/// The rows of `x` that reuse one dequantised tile.
const TILE_M: usize = 128;
/// The tiles of a panel, which share each fetch of `x` from beyond L2.
const PANEL_TILES: usize = 16;
/// An `x` of this many values stays in L2 whole, so panels can be thin and `W` is read in file order.
const RESIDENT_VALUES: usize = 1 << 16;

/// `TILE_K` values of one row. The extra cache line keeps rows from sharing L1 sets.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct PackedRow([f64; TILE_K + 8]);

impl PackedRow {
    const ZERO: Self = Self([0.0; _]);
}

/// `x` is `[inputs, columns]`, and the result `[inputs, rows]`.
pub(super) fn multiply(matrix: &Matrix, x: &[f64]) -> Vec<f64> {
    let mut y = vec![0.0; x.len() / matrix.columns.max(1) * matrix.rows];
    if y.is_empty() {
        return y;
    }
    let height = TILE_N * if x.len() <= RESIDENT_VALUES { 1 } else { PANEL_TILES };
    for (x, y) in x.chunks(TILE_M * matrix.columns).zip(y.chunks_mut(TILE_M * matrix.rows)) {
        let inputs = x.len() / matrix.columns;
        let packed = pack(x, matrix.columns);
        let mut transposed = vec![0.0; matrix.rows.next_multiple_of(TILE_N) * inputs];
        transposed.par_chunks_mut(height * inputs).enumerate().for_each_init(
            || Box::new([PackedRow::ZERO; TILE_N]),
            |tile, (panel, accumulators)| {
                let accumulators = accumulators.as_chunks_mut().0;
                let first_row = panel * height;
                let panel = Panel { matrix, first_row, packed: &packed, inputs, tile, accumulators };
                Arch::new().dispatch(panel);
            },
        );
        for (tile, accumulators) in transposed.as_chunks::<TILE_N>().0.chunks(inputs).enumerate() {
            for (y, accumulators) in y.chunks_mut(matrix.rows).zip(accumulators) {
                y[tile * TILE_N..].iter_mut().zip(accumulators).for_each(|(y, sum)| *y = *sum);
            }
        }
    }
    y
}

/// Packs `x` as `[K tile][row]`, padded with zeros.
fn pack(x: &[f64], columns: usize) -> Vec<PackedRow> {
    let inputs = x.len() / columns;
    let mut packed = vec![PackedRow::ZERO; columns.div_ceil(TILE_K) * inputs];
    for (input, row) in x.chunks(columns).enumerate() {
        for (tile, values) in row.chunks(TILE_K).enumerate() {
            packed[tile * inputs + input].0[..values.len()].copy_from_slice(values);
        }
    }
    packed
}

struct Panel<'a> {
    matrix: &'a Matrix,
    first_row: usize,
    packed: &'a [PackedRow],
    inputs: usize,
    tile: &'a mut [PackedRow; TILE_N],
    /// `[N tile][row of x]`. Rows past the matrix's last get values that nobody reads.
    accumulators: &'a mut [[f64; TILE_N]],
}

impl WithSimd for Panel<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { matrix, first_row, packed, inputs, tile, accumulators } = self;
        for (column_tile, x) in packed.chunks(inputs).enumerate() {
            let first_column = column_tile * TILE_K;
            let width = TILE_K.min(matrix.columns - first_column);
            let vectors = width.div_ceil(S::F64_LANES);
            for (row_tile, accumulators) in accumulators.chunks_mut(inputs).enumerate() {
                for (row, run) in (first_row + row_tile * TILE_N..matrix.rows).zip(tile.iter_mut()) {
                    let (decoded, padding) = run.0[..vectors * S::F64_LANES].split_at_mut(width);
                    matrix.decoder.decode(row, first_column, decoded);
                    padding.fill(0.0);
                }
                // 6 by 4 accumulators take 24 of 32 registers, and 6 by 2 take 12 of 16.
                let mut done = 0;
                if S::REGISTER_COUNT >= 32 {
                    done += accumulate::<S, 4>(simd, tile, x, vectors, accumulators);
                }
                done += accumulate::<S, 2>(simd, tile, &x[done..], vectors, &mut accumulators[done..]);
                accumulate::<S, 1>(simd, tile, &x[done..], vectors, &mut accumulators[done..]);
            }
        }
    }
}

/// The microkernel: adds `x tileᵀ` to `accumulators`, `M` rows of `x` at a time. Returns how many rows it did.
#[inline(always)]
fn accumulate<S: Simd, const M: usize>(
    simd: S,
    tile: &[PackedRow; TILE_N],
    x: &[PackedRow],
    vectors: usize,
    accumulators: &mut [[f64; TILE_N]],
) -> usize {
    let weights = as_vectors::<S, TILE_N>(tile, vectors);
    for (x, accumulators) in x.as_chunks::<M>().0.iter().zip(accumulators.as_chunks_mut::<M>().0) {
        let x = as_vectors::<S, M>(x, vectors);
        let mut lanes = [[simd.splat_f64s(0.0); TILE_N]; M];
        for vector in 0..vectors {
            for row in 0..TILE_N {
                for input in 0..M {
                    lanes[input][row] =
                        simd.mul_add_e_f64s(weights[row][vector], x[input][vector], lanes[input][row]);
                }
            }
        }
        for (accumulators, lanes) in accumulators.iter_mut().zip(lanes) {
            for (sum, lanes) in accumulators.iter_mut().zip(lanes) {
                *sum += simd.reduce_sum_f64s(lanes);
            }
        }
    }
    x.len() / M * M
}

#[inline(always)]
fn as_vectors<S: Simd, const M: usize>(packed: &[PackedRow; M], vectors: usize) -> [&[S::f64s]; M] {
    let mut slices = [&[][..]; M];
    for (slice, run) in slices.iter_mut().zip(packed) {
        *slice = &cast_slice(&run.0)[..vectors];
    }
    slices
}
