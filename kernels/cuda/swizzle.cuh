// Rows in shared memory for ldmatrix. They lie a multiple of 128 bytes apart, so without the XOR the eight rows of
// a matrix would share four banks.
#pragma once

#include "async_copy.cuh"
#include "tensor_core.cuh"

// Where 16-byte chunk `chunk` of row `row` lies.
template <int ROW_BYTES> DEVICE u32 swizzled(u32 row, u32 chunk) {
    static_assert(ROW_BYTES % 128 == 0);
    return row * ROW_BYTES + (chunk ^ row % 8) * 16;
}

// One lane's ldmatrix addresses along a row, in steps of two chunks. The swizzle repeats every four steps, so four
// registers and constant offsets reach them all.
template <int ROW_BYTES> struct Walk {
    u32 first[4];
    DEVICE Walk(u32 s_rows, u32 row, u32 chunk) {
#pragma unroll
        for (int step = 0; step < 4; ++step) first[step] = s_rows + swizzled<ROW_BYTES>(row, chunk + 2 * step);
    }
    // `rows_down` is a multiple of 8.
    DEVICE u32 at(int step, int rows_down = 0) const {
        return first[step % 4] + step / 4 * 128 + rows_down * ROW_BYTES;
    }
};

// products += left * the transpose of the rows. `walk` starts at row lane / 16 * 8 + lane % 8 and chunk lane / 8 % 2.
template <class T, int BLOCKS, int STEPS, int ROW_BYTES>
DEVICE void multiply_by_rows(Floats<4> (&products)[BLOCKS], const Matrices (&left)[STEPS],
                             const Walk<ROW_BYTES>& walk) {
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
#pragma unroll
        for (int block = 0; block < BLOCKS; block += 2) {
            const Matrices rows = load_matrices(walk.at(step, block * 8));
            mma<T>(products[block], left[step], rows.part[0], rows.part[1]);
            mma<T>(products[block + 1], left[step], rows.part[2], rows.part[3]);
        }
    }
}

// sums += weights, rounded to T, * the rows. `walk` starts at row lane % 16 and chunk lane / 16.
template <class T, int BLOCKS, int WEIGHT_BLOCKS, int ROW_BYTES>
DEVICE void add_weighted_rows(Floats<4> (&sums)[BLOCKS], const Floats<4> (&weights)[WEIGHT_BLOCKS],
                              const Walk<ROW_BYTES>& walk) {
#pragma unroll
    for (int block = 0; block < WEIGHT_BLOCKS; block += 2) {
        const Matrices rounded = as_left_operand<T>(weights[block], weights[block + 1]);
#pragma unroll
        for (int step = 0; step < BLOCKS / 2; ++step) {
            const Matrices rows = load_matrices_transposed(walk.at(step, block * 8));
            mma<T>(sums[2 * step], rounded, rows.part[0], rows.part[1]);
            mma<T>(sums[2 * step + 1], rounded, rows.part[2], rows.part[3]);
        }
    }
}

// Where a row starts in global memory. One that is not `present` is never read.
struct RowSource {
    const void* g_row;
    bool present;
};

// Eight threads copy each row, 128 bytes at a time. An absent row becomes zeros, since a weight of 0 would not
// cancel a NaN.
template <int ROWS, int ROW_BYTES, int THREADS, class Locate> DEVICE void fetch_rows(u32 s_rows, Locate locate) {
#pragma unroll
    for (int first = 0; first < ROWS; first += THREADS / 8) {
        const u32 row = first + threadIdx.x / 8, chunk = threadIdx.x % 8;
        const RowSource source = locate(row);
#pragma unroll
        for (int offset = 0; offset < ROW_BYTES; offset += 128) {
            copy_async(s_rows + swizzled<ROW_BYTES>(row, chunk) + offset,
                       static_cast<const char*>(source.g_row) + chunk * 16 + offset, source.present ? 16 : 0);
        }
    }
}
