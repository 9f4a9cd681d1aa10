// What the kernels for tensor memory share. They write its instructions out, so that a report names their own lines.
#pragma once
#include "hopper.cuh"

// A K-major tile of 16 halves a row, unswizzled: s_tile[chunk][row] holds 8 of them.
template <int ROWS>
__device__ u64 describe(const uint4 (&s_tile)[2][ROWS]) {
    u64 descriptor = (shared(s_tile) & 0x3ffff) >> 4 | u64(ROWS) << 16 | 8ull << 32;
#ifndef HOPPER_DESCRIPTOR
    descriptor |= 1ull << 46;
#endif
    return descriptor;
}

// f16 operands and an f32 accumulator.
__device__ constexpr u32 shape(u32 m, u32 n) { return 1 << 4 | n / 8 << 17 | m / 16 << 24; }
