// ldmatrix, mma.m16n8k16, and the stores of its accumulators.
//
// In an 8x8 matrix, lane l holds columns 2 (l % 4) and 2 (l % 4) + 1 of row l / 4. A 16x16 A fragment is four of them:
// top left, bottom left, top right, bottom right. A 16x8 accumulator is two: top, bottom.
#pragma once

#include "common.cuh"

struct Matrices { u32 part[4]; };

// Lanes 8i to 8i + 7 give the addresses of the rows of matrix i.
DEVICE Matrices load_matrices(u32 s_row) {
    Matrices m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.part[0]), "=r"(m.part[1]), "=r"(m.part[2]), "=r"(m.part[3]) : "r"(s_row) : "memory");
    return m;
}

DEVICE Matrices load_matrices_transposed(u32 s_row) {
    Matrices m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.part[0]), "=r"(m.part[1]), "=r"(m.part[2]), "=r"(m.part[3]) : "r"(s_row) : "memory");
    return m;
}

// c [16, 8] += a [16, 16] * b [16, 8], where b0 and b1 are the two halves of b's transpose.
template <class T> DEVICE void mma(Floats<4>& c, const Matrices& a, u32 b0, u32 b1);

#define DEFINE_MMA(T, PTX_TYPE)                                                                           \
    template <> DEVICE void mma<T>(Floats<4>& c, const Matrices& a, u32 b0, u32 b1) {                     \
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." PTX_TYPE "." PTX_TYPE ".f32 "               \
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                    \
                     : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                     \
                     : "r"(a.part[0]), "r"(a.part[1]), "r"(a.part[2]), "r"(a.part[3]), "r"(b0), "r"(b1)); \
    }
DEFINE_MMA(bf16, "bf16")
DEFINE_MMA(fp16, "f16")
#undef DEFINE_MMA

// Rounds two neighbouring accumulators to T, as the A fragment of the next GEMM.
template <class T> DEVICE Matrices as_operand_a(const Floats<4>& left, const Floats<4>& right) {
    return {{pack_pair<T>(left[0], left[1]), pack_pair<T>(left[2], left[3]),
             pack_pair<T>(right[0], right[1]), pack_pair<T>(right[2], right[3])}};
}

// The output rows of a lane's accumulators. The four lanes that share them swap pairs, so that each stores 16 bytes.
template <class Out> struct OutputRows {
    static_assert(sizeof(Out) == 2 || sizeof(Out) == 4, "the shuffles below gather 16 bytes of a 16 or 32-bit type");
    Out* g_rows[2];
    bool exist[2];

    // The whole warp stores columns `first` to `first + 15`, or only the first eight unless `has_right`.
    DEVICE void store_tile(u32 first, Floats<4> left, Floats<4> right, bool has_right = true) const {
        const u32 block = threadIdx.x % 2, upper = threadIdx.x / 2 % 2;
        const bool has_block = has_right || block == 0;
        if constexpr (sizeof(Out) == 4) {
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                Floats<4> vector = {{left[2 * half], left[2 * half + 1], right[2 * half], right[2 * half + 1]}};
                transpose_pair(vector[0], vector[2], 1);
                transpose_pair(vector[1], vector[3], 1);
                if (exist[half] && has_block) store(g_rows[half] + 8 * block + 4 * upper + first, vector);
            }
        } else {
            const Matrices pairs = as_operand_a<Out>(left, right);
            Words<4> vector = {{pairs.part[0], pairs.part[2], pairs.part[1], pairs.part[3]}};
            transpose_pair(vector.words[0], vector.words[1], 1);
            transpose_pair(vector.words[2], vector.words[3], 1);
            transpose_pair(vector.words[0], vector.words[2], 2);
            transpose_pair(vector.words[1], vector.words[3], 2);
            Out* const g_row = upper ? g_rows[1] : g_rows[0];
            if ((upper ? exist[1] : exist[0]) && has_block) store_words(g_row + 8 * block + first, vector);
        }
    }
};

// Rows `row` and `row + 8` of a matrix that has `rows`.
template <class Out> DEVICE OutputRows<Out> output_rows(Out* g_matrix, u64 stride, u32 row, u32 rows) {
    return {{g_matrix + row * stride, g_matrix + (row + 8) * stride}, {row < rows, row + 8 < rows}};
}
