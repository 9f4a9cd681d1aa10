// The formats of a product's operands on sm_80.
//
// A sum may run over its channels in any order. So in place of ldmatrix, lane l takes channels 32 (l % 4) to
// 32 (l % 4) + 31 of a slab of its row: whole chunks in every format, and exactly the reach of an FP4 scale.
#pragma once

#include "async_copy.cuh"
#include "narrow_floats.cuh"

// A lane's 32 channels in the type of the product. Each step of the product takes two pairs.
struct Strip { u32 pairs[16]; };

// A slab of rows in shared memory, with LANE_CHUNKS chunks of 16 bytes for each lane.
template <int LANE_CHUNKS> struct SlabRows {
    static constexpr int CHUNKS = 4 * LANE_CHUNKS, ROW_BYTES = 16 * CHUNKS;

    // The eight lanes that read together have two rows, and must have eight different banks of 16 bytes.
    DEVICE static u32 offset(u32 row, u32 chunk) {
        return row * ROW_BYTES + (LANE_CHUNKS == 1 ? chunk : chunk ^ row % 2 ^ chunk / 8 * 2) * 16;
    }
    DEVICE static Words<4> own_chunk(const char* s_rows, u32 row, int index) {
        return load_words<4>(s_rows + offset(row, threadIdx.x % 4 * LANE_CHUNKS + index));
    }
};

template <class T> struct HalfOperand : SlabRows<4> {
    static constexpr bool HAS_BLOCK_SCALES = false, HAS_ROW_SCALES = false;

    DEVICE static Strip read(const char* s_rows, u32 row, u32) {
        Strip strip;
#pragma unroll
        for (int index = 0; index < 4; ++index) {
            const Words<4> chunk = own_chunk(s_rows, row, index);
#pragma unroll
            for (int i = 0; i < 4; ++i) strip.pairs[4 * index + i] = chunk.words[i];
        }
        return strip;
    }
};

template <class T> struct Fp8Operand : SlabRows<2> {
    static constexpr bool HAS_BLOCK_SCALES = true, HAS_ROW_SCALES = false;

    DEVICE static Strip read(const char* s_rows, u32 row, u32) {
        const Words<4> chunks[2] = {own_chunk(s_rows, row, 0), own_chunk(s_rows, row, 1)};
        Strip strip;
#pragma unroll
        for (int i = 0; i < 16; ++i) strip.pairs[i] = widen_e4m3<T>(chunks[i / 8].words[i / 2 % 4], i % 2);
        return strip;
    }
};

// Its scales are powers of two, so bfloat16 holds the scaled values exactly.
struct Fp4Operand : SlabRows<1> {
    static constexpr bool HAS_BLOCK_SCALES = false, HAS_ROW_SCALES = true;

    // `exponents` has the slab's four ue8m0 scales of this row.
    DEVICE static Strip read(const char* s_rows, u32 row, u32 exponents) {
        const Words<4> chunk = own_chunk(s_rows, row, 0);
        const u32 scale = (exponents >> threadIdx.x % 4 * 8 & 0xff) * (0x10001u << FRACTION_BITS<bf16>);
        Strip strip;
#pragma unroll
        for (int i = 0; i < 16; ++i) {
            strip.pairs[i] = multiply_pairs<bf16>(widen_e2m1(chunk.words[i / 4], i % 4), scale);
        }
        return strip;
    }
};
