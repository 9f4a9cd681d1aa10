// Swizzled rows in shared memory, and attention's two GEMMs on them. Rows lie a multiple of 128 bytes apart, so without
// the XOR the eight rows of an ldmatrix would all hit the same four banks.
#pragma once

#include "async_copy.cuh"
#include "tensor_core.cuh"

// The byte offset of the 16-byte chunk `chunk` of row `row`.
template <int ROW_BYTES> DEVICE u32 swizzled(u32 row, u32 chunk) {
    static_assert(ROW_BYTES % 128 == 0, "the swizzle permutes eight 16-byte chunks, which must lie in one row");
    return row * ROW_BYTES + (chunk ^ row % 8) * 16;
}

// One lane's ldmatrix addresses along a row, in steps of two chunks. The swizzle repeats every four steps, so four
// registers and constant offsets reach them all.
template <int ROW_BYTES> struct Ldmatrix {
    u32 first[4];
    DEVICE Ldmatrix(u32 s_rows, u32 row, u32 chunk) {
#pragma unroll
        for (int step = 0; step < 4; ++step) first[step] = s_rows + swizzled<ROW_BYTES>(row, chunk + 2 * step);
    }
    // `rows_down` is a multiple of 8.
    DEVICE u32 at(int step, int rows_down = 0) const {
        return first[step % 4] + step / 4 * 128 + rows_down * ROW_BYTES;
    }
};

// logits += Q K^T. `address` starts at row lane / 16 * 8 + lane % 8 and chunk lane / 8 % 2 of K.
template <class T, int BLOCKS, int STEPS, int ROW_BYTES>
DEVICE void gemm_qk(Floats<4> (&logits)[BLOCKS], const Matrices (&q)[STEPS], const Ldmatrix<ROW_BYTES>& address) {
    static_assert(BLOCKS % 2 == 0, "one ldmatrix.x4 loads two n8 blocks of K");
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
#pragma unroll
        for (int block = 0; block < BLOCKS; block += 2) {
            const Matrices rows = load_matrices(address.at(step, block * 8));
            mma<T>(logits[block], q[step], rows.part[0], rows.part[1]);
            mma<T>(logits[block + 1], q[step], rows.part[2], rows.part[3]);
        }
    }
}

// acc += P V, with P rounded to T. `address` starts at row lane % 16 and chunk lane / 16 of V.
template <class T, int BLOCKS, int PROB_BLOCKS, int ROW_BYTES>
DEVICE void gemm_pv(Floats<4> (&acc)[BLOCKS], const Floats<4> (&probs)[PROB_BLOCKS],
                    const Ldmatrix<ROW_BYTES>& address) {
    static_assert(PROB_BLOCKS % 2 == 0, "two n8 blocks of P make one k16 step");
    static_assert(BLOCKS % 2 == 0, "one ldmatrix.x4 loads two n8 blocks of V");
#pragma unroll
    for (int block = 0; block < PROB_BLOCKS; block += 2) {
        const Matrices rounded = as_operand_a<T>(probs[block], probs[block + 1]);
#pragma unroll
        for (int step = 0; step < BLOCKS / 2; ++step) {
            const Matrices rows = load_matrices_transposed(address.at(step, block * 8));
            mma<T>(acc[2 * step], rounded, rows.part[0], rows.part[1]);
            mma<T>(acc[2 * step + 1], rounded, rows.part[2], rows.part[3]);
        }
    }
}

// Where a row starts in global memory. One that is not `present` is never read.
struct RowSource {
    const void* g_row;
    bool present;
};

// Eight threads copy each row, 128 bytes at a time. An absent row is zero-filled, since a probability of 0 would not
// cancel a NaN.
template <int ROWS, int ROW_BYTES, int THREADS, class Locate> DEVICE void fetch_rows(u32 s_rows, Locate locate) {
    static_assert(THREADS % 8 == 0 && ROWS % (THREADS / 8) == 0, "eight threads copy each row, with no bounds check");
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
