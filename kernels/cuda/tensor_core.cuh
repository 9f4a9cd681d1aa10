// ldmatrix and the m16n8k16 product.
//
// In an 8x8 matrix, lane l holds columns 2 (l % 4) and 2 (l % 4) + 1 of row l / 4. A 16x16 left operand is four
// of them: top left, bottom left, top right, bottom right. A 16x8 result is two: top, bottom.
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

#define DEFINE_MMA(T, PTX_TYPE)                                                                          \
    template <> DEVICE void mma<T>(Floats<4>& c, const Matrices& a, u32 b0, u32 b1) {                    \
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." PTX_TYPE "." PTX_TYPE ".f32 "              \
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                   \
                     : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                    \
                     : "r"(a.part[0]), "r"(a.part[1]), "r"(a.part[2]), "r"(a.part[3]), "r"(b0), "r"(b1)); \
    }
DEFINE_MMA(bf16, "bf16")
DEFINE_MMA(fp16, "f16")
#undef DEFINE_MMA
