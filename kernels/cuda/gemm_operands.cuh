// The formats of a GEMM's operands on sm_80.
//
// A GEMM may traverse K in any order. So in place of ldmatrix, lane l takes channels 32 (l % 4) to 32 (l % 4) + 31 of
// its row's K block. Those are whole 16-byte chunks in every format, and exactly the group of one FP4 scale.
#pragma once

#include "async_copy.cuh"
#include "narrow_floats.cuh"

// A lane's 32 channels in the mma's input type. Each k16 step takes two pairs.
struct Fragment { u32 pairs[16]; };

// One K block of an operand's rows in shared memory, with LANE_CHUNKS chunks of 16 bytes for each lane.
template <int LANE_CHUNKS> struct OperandTile {
    static constexpr int CHUNKS = 4 * LANE_CHUNKS, ROW_BYTES = 16 * CHUNKS;
    static constexpr bool IS_MX = false;
    static_assert(LANE_CHUNKS == 1 || LANE_CHUNKS == 2 || LANE_CHUNKS == 4, "the swizzle covers 4, 8 and 16-bit types");

    // The swizzle: a quarter warp reads from two rows, and its eight 16-byte loads must hit different banks.
    DEVICE static u32 offset(u32 row, u32 chunk) {
        return row * ROW_BYTES + (LANE_CHUNKS == 1 ? chunk : chunk ^ row % 2 ^ chunk / 8 * 2) * 16;
    }
    DEVICE static Words<4> own_chunk(const char* s_rows, u32 row, int index) {
        return load_words<4>(s_rows + offset(row, threadIdx.x % 4 * LANE_CHUNKS + index));
    }
};

template <class T> struct HalfOperand : OperandTile<4> {
    static constexpr bool HAS_BLOCK_SCALES = false, HAS_ROW_SCALES = false;

    DEVICE static Fragment read(const char* s_rows, u32 row, u32) {
        Fragment fragment;
#pragma unroll
        for (int index = 0; index < 4; ++index) {
            const Words<4> chunk = own_chunk(s_rows, row, index);
#pragma unroll
            for (int i = 0; i < 4; ++i) fragment.pairs[4 * index + i] = chunk.words[i];
        }
        return fragment;
    }
};

template <class T> struct Fp8Operand : OperandTile<2> {
    static constexpr bool HAS_BLOCK_SCALES = true, HAS_ROW_SCALES = false;

    DEVICE static Fragment read(const char* s_rows, u32 row, u32) {
        const Words<4> chunks[2] = {own_chunk(s_rows, row, 0), own_chunk(s_rows, row, 1)};
        Fragment fragment;
#pragma unroll
        for (int i = 0; i < 16; ++i) fragment.pairs[i] = widen_e4m3<T>(chunks[i / 8].words[i / 2 % 4], i % 2);
        return fragment;
    }
};

// Its scales are powers of two, so bfloat16 holds the scaled values exactly.
struct Fp4Operand : OperandTile<1> {
    static constexpr bool HAS_BLOCK_SCALES = false, HAS_ROW_SCALES = true;

    // `exponents` holds this row's four ue8m0 scales for the K block.
    DEVICE static Fragment read(const char* s_rows, u32 row, u32 exponents) {
        const Words<4> chunk = own_chunk(s_rows, row, 0);
        const u32 scale = (exponents >> threadIdx.x % 4 * 8 & 0xff) * (0x10001u << MANTISSA_BITS<bf16>);
        Fragment fragment;
#pragma unroll
        for (int i = 0; i < 16; ++i) {
            fragment.pairs[i] = multiply_pairs<bf16>(widen_e2m1(chunk.words[i / 4], i % 4), scale);
        }
        return fragment;
    }
};

// e4m3 with a ue8m0 scale for each 32 channels, which is as exact in bfloat16.
struct MxFp8Operand : OperandTile<2> {
    static constexpr bool HAS_BLOCK_SCALES = false, HAS_ROW_SCALES = false, IS_MX = true;

    DEVICE static Fragment read(const char* s_rows, u32 row, u32 exponents) {
        const u32 scale = (exponents >> threadIdx.x % 4 * 8 & 0xff) * (0x10001u << MANTISSA_BITS<bf16>);
        Fragment fragment = Fp8Operand<bf16>::read(s_rows, row, 0);
#pragma unroll
        for (u32& pair : fragment.pairs) pair = multiply_pairs<bf16>(pair, scale);
        return fragment;
    }
};
